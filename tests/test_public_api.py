"""Each public name is documented, and reports the module that users import it from."""

import doctest
import importlib.metadata
import inspect
import pickle
import re

import pytest

import jaxpack
from tests.absent import ABSENT
from tests.processes import output_of

MODULES = [
    "jaxpack",
    "jaxpack.data",
    "jaxpack.nn",
    "jaxpack.plot",
    "jaxpack.testing",
    "jaxpack.trainers",
    "torch_bridge",
    "torch_bridge.bert_padding",
    "torch_bridge.hf",
    "torch_bridge.npu",
]
NEEDS = {"torch": "torch_bridge", "flax": "jaxpack.nn"}
IMPORTABLE = [name for name in MODULES if not any(name.startswith(NEEDS[x]) for x in ABSENT)]


def public_names():
    for module in map(importlib.import_module, IMPORTABLE):
        for name in sorted(module.__all__):
            yield module.__name__, name, getattr(module, name)


def parameters(function):
    # Flax's metaclass hides a module's arguments behind *args.
    is_module = inspect.isclass(function) and type(function).__module__.startswith("flax.")
    found = list(
        inspect.signature(function.__init__ if is_module else function).parameters.values()
    )
    return found[1:] if is_module else found


def documented():
    """Each public function, class and method."""
    for module, name, value in public_names():
        yield f"{module}.{name}", value
        if inspect.isclass(value):
            for member in vars(value):
                found = getattr(value, member) if member == "__call__" or member[0] != "_" else None
                if inspect.isfunction(found) or inspect.ismethod(found):
                    yield f"{module}.{name}.{member}", found


DOCUMENTED = dict(documented())
IN_CLASSES = [name for name, value in DOCUMENTED.items() if value.__qualname__[0].isupper()]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_is_enough_on_its_own(name):
    """The text that a dataclass or a named tuple generates describes no argument, so it fails."""
    value = DOCUMENTED[name]
    described = re.findall(r"^ {4}\**(\w+): \S", inspect.cleandoc(value.__doc__), re.M)
    assert {p.name for p in parameters(value)} - {"self", *described} == set()
    gives_result = inspect.signature(value).return_annotation is not None
    assert inspect.isclass(value) or not gives_result or "Returns:" in value.__doc__


@pytest.mark.parametrize("name", [name for name in IN_CLASSES if ">>>" in DOCUMENTED[name].__doc__])
def test_the_examples_of_a_class(name, doctest_namespace):
    """pytest misses these, since a public class reports another module than the one it is in."""
    value = DOCUMENTED[name]
    names = {**vars(inspect.getmodule(value)), **doctest_namespace}
    example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
    report = []
    assert not doctest.DocTestRunner().run(example, out=report.append).failed, "".join(report)


def test_public_classes_report_their_public_module():
    classes = {(m, value) for m, _, value in public_names() if inspect.isclass(value)}
    assert [value for module, value in classes if value.__module__ != module] == []


def test_buckets_that_the_first_release_pickled_still_load():
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(cjaxpack._buckets\nBuckets\np1\nc__builtin__\nobject\np2\n"
        b"Ntp3\nRp4\n(dp5\nVsizes\np6\n(I8\nI16\ntp7\nsb."
    )
    program = f"import pickle; print(pickle.loads({stored!r}))"
    assert output_of("-c", program) == "Buckets([8, 16])\n"


@pytest.mark.parametrize(
    ("module", "name"),
    [("jaxpack.data._options", "Options"), ("jaxpack.data._order.schedule", "Schedule")],
)
def test_the_classes_in_pickled_batches_keep_their_names(module, name):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__module__ == module


def test_the_version_is_the_installed_one():
    import torch_bridge

    assert jaxpack.__version__ == torch_bridge.__version__ == importlib.metadata.version("jaxpack")
