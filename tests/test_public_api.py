"""The public names are a promise: `public_api.txt` may gain names and arguments, but lose none."""

import importlib
import inspect
from pathlib import Path

from flax import nnx

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    *("jaxpack", "jaxpack.data", "jaxpack.nn", "jaxpack.plot"),
    *("torch_bridge", "torch_bridge.collate", "torch_bridge.hf", "torch_bridge.npu"),
]


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield module.__name__, name, getattr(module, name)


def signature(function):
    # Flax's metaclass hides a module's arguments behind *args.
    is_module = inspect.isclass(function) and issubclass(function, nnx.Module)
    found = list(
        inspect.signature(function.__init__ if is_module else function).parameters.values()
    )
    found = found[1:] if is_module else found
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in found]))


def lines():
    for module, name, value in public_names():
        yield f"{module}.{name}{signature(value)}"
        if inspect.isclass(value):
            for member in sorted({*vars(value), *inspect.get_annotations(value)}):
                if member == "__call__" or not member.startswith("_"):
                    found = getattr(value, member, None)
                    arguments = (
                        signature(found) if inspect.isroutine(found) and callable(found) else ""
                    )
                    yield f"{module}.{name}.{member}{arguments}"


def test_names_and_signatures_are_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_every_public_name_is_documented():
    assert [name for _, name, value in public_names() if not value.__doc__] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
