"""The import rules of docs/architecture.md."""

import ast
import collections
import copy
import graphlib
import re

import pytest

from tests.processes import ROOT

CORE = "jaxpack._core"
JAX = "jaxpack._jax"
TRANSFORM = "jaxpack._transform"
INTEROP = "torch_bridge._interop"
OPS = "torch_bridge._ops"
ON_JAX = {CORE, JAX, "jaxpack.data"}
ON_TORCH = {CORE, "jaxpack", INTEROP, OPS}
MAY_IMPORT = {
    CORE: set(),
    JAX: {CORE},
    TRANSFORM: {CORE, JAX},
    "jaxpack.data": {CORE},
    "jaxpack.nn": ON_JAX,
    "jaxpack.plot": ON_JAX,
    "jaxpack.testing": ON_JAX,
    "jaxpack.trainers": {CORE, JAX, TRANSFORM},
    # The commands call both packages as a user would, by their public names.
    "jaxpack._cli": ON_JAX | {"jaxpack", "jaxpack.nn", "torch_bridge"},
    "jaxpack.__main__": {"jaxpack._cli"},
    "jaxpack": {CORE, JAX, TRANSFORM},
    INTEROP: {CORE, "jaxpack"},
    OPS: {CORE, "jaxpack", INTEROP},
    "torch_bridge.hf": ON_TORCH,
    "torch_bridge.bert_padding": ON_TORCH,
    "torch_bridge.npu": ON_TORCH,
    "torch_bridge": ON_TORCH | {"torch_bridge.hf"},
}
PRIVATE = re.compile(r"^(jax|torch|nn|transformers|sentence_transformers|splash)\b.*\._[^_]")
EXPERIMENTAL = re.compile(r"\.experimental\b")
# What a user may import without asking for a kernel.
ENTRY_POINTS = [name for name in MAY_IMPORT if "._" not in name] + ["jaxpack.__main__"]

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for package in ("jaxpack", "torch_bridge")
    for path in (ROOT / package).rglob("*.py")
}


def part(module):
    return ".".join(module.split(".")[:2])


def imported_names(tree):
    """Inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(tree):
    modules = (name if name in TREES else name.rpartition(".")[0] for name in imported_names(tree))
    return {module for module in modules if module in TREES}


def used_names(tree):
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [*imported_names(tree), *attributes]


def private_uses(tree):
    return [name for name in used_names(tree) if PRIVATE.match(name)]


class _AtImport(ast.NodeTransformer):
    """Leaves the code that an import runs."""

    def visit_FunctionDef(self, node):
        return ast.Tuple(node.decorator_list)

    def visit_If(self, node):
        return None if ast.unparse(node.test) == "TYPE_CHECKING" else self.generic_visit(node)


def used_at_import(module):
    """Each name that importing `module` uses, with the module of ours that uses it."""
    modules = [module]
    for each in modules:
        tree = _AtImport().visit(copy.deepcopy(TREES[each]))
        yield from ((each, name) for name in used_names(tree))
        packages = {each.rpartition(".")[0]} - {""}
        modules.extend((our_imports(tree) | packages) - set(modules))


def test_each_part_imports_only_what_it_may_and_no_modules_form_a_cycle():
    imports = {module: our_imports(tree) for module, tree in TREES.items()}
    assert {part(module) for module in TREES} == MAY_IMPORT.keys()
    forbidden = [
        (module, other)
        for module, others in imports.items()
        for other in others
        if part(other) not in {part(module), *MAY_IMPORT[part(module)]}
    ]
    assert forbidden == []
    graphlib.TopologicalSorter(imports).prepare()


def test_each_stage_of_packed_imports_only_those_before_it():
    stages = [f"{TRANSFORM}.{name}" for name in ("trace", "rules", "analysis", "run")]
    for at, stage in enumerate(stages):
        own = [tree for module, tree in TREES.items() if f"{module}.".startswith(f"{stage}.")]
        used = {other for tree in own for other in our_imports(tree) if part(other) == TRANSFORM}
        assert used
        assert [other for other in used if not other.startswith((*stages[: at + 1],))] == []


def test_only_the_table_of_rules_and_the_messages_know_a_primitives_name():
    knowing = {
        module.removeprefix(f"{TRANSFORM}.")
        for module, tree in TREES.items()
        for name in used_names(tree)
        if part(module) == TRANSFORM and name.endswith(("primitive.name", ".name_of", "_p"))
    }
    assert knowing == {"rules", "run.faults", "explain"}


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_private_interfaces_are_used_only_inside_the_functions_of_compat():
    for module, tree in TREES.items():
        outside = tree.body
        if module.endswith("compat"):
            outside = [node for node in outside if not isinstance(node, ast.FunctionDef)]
        assert [use for node in outside for use in private_uses(node)] == [], module


@pytest.mark.parametrize("module", ENTRY_POINTS)
def test_an_import_loads_no_experimental_interface(module):
    assert [use for use in used_at_import(module) if EXPERIMENTAL.search(use[1])] == []


def test_an_experimental_interface_is_noticed_through_other_modules(monkeypatch):
    code = "from jax.experimental.shard_alike import shard_alike"
    monkeypatch.setitem(TREES, "jaxpack._jax.packed_columns", ast.parse(code))
    assert any(EXPERIMENTAL.search(name) for _, name in used_at_import("torch_bridge.npu"))


def test_only_the_layers_the_demo_and_the_adapter_for_tunix_import_flax():
    users = {
        part(module)
        for module, tree in TREES.items()
        if any(name.partition(".")[0] == "flax" for name in imported_names(tree))
    }
    assert users == {"jaxpack.nn", "jaxpack._cli", "jaxpack.trainers"}


@pytest.mark.parametrize("code", ["from jax._src import core", "torch.ops.aten._softmax(x)"])
def test_a_private_interface_is_noticed(code):
    assert private_uses(ast.parse(code))
