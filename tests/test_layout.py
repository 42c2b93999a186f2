"""The import rules of docs/architecture.md."""

import ast
import graphlib
import re

import pytest

from tests.processes import ROOT

CORE, JAX, INTEROP, OPS = (
    "jaxpack._core",
    "jaxpack._jax",
    "torch_bridge._interop",
    "torch_bridge._ops",
)
ON_JAX, ON_TORCH = {CORE, JAX, "jaxpack.data"}, {CORE, "jaxpack", INTEROP, OPS}
MAY_IMPORT = {
    CORE: set(),
    JAX: {CORE},
    "jaxpack.data": {CORE},
    "jaxpack.nn": ON_JAX,
    "jaxpack.plot": ON_JAX,
    "jaxpack.testing": ON_JAX,
    # The commands call both packages as a user would, by their public names.
    "jaxpack.demo": ON_JAX | {"jaxpack", "jaxpack.nn", "torch_bridge"},
    "jaxpack.__main__": {"jaxpack.demo"},
    "jaxpack": {CORE, JAX},
    INTEROP: {CORE, "jaxpack"},
    OPS: {CORE, "jaxpack", INTEROP},
    "torch_bridge.hf": ON_TORCH,
    "torch_bridge.bert_padding": ON_TORCH,
    "torch_bridge.npu": ON_TORCH,
    "torch_bridge.collate": ON_TORCH | {"torch_bridge.hf"},
    "torch_bridge": ON_TORCH | {"torch_bridge.hf"},
}
PRIVATE = re.compile(r"^(jax|torch|nn|transformers|sentence_transformers|splash)\b.*\._[^_]")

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


def private_uses(tree):
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [name for name in (*imported_names(tree), *attributes) if PRIVATE.match(name)]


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


def test_private_interfaces_are_used_only_inside_the_functions_of_compat():
    for module, tree in TREES.items():
        outside = tree.body
        if module.endswith(".compat"):
            outside = [node for node in outside if not isinstance(node, ast.FunctionDef)]
        assert [use for node in outside for use in private_uses(node)] == [], module


@pytest.mark.parametrize("code", ["from jax._src import core", "torch.ops.aten._softmax(x)"])
def test_a_private_interface_is_noticed(code):
    assert private_uses(ast.parse(code))
