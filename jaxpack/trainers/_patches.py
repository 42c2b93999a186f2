"""Changing one object of another package, and no class, in a way that can be undone."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any, NoReturn


@contextlib.contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    """It goes past `__setattr__`, by which Keras would track the values and save them."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def require_attributes(target: object, package: str, *names: str) -> None:
    for name in names:
        if not hasattr(target, name):
            cannot_enter(package, f"its {type(target).__name__} has no {name}")


def cannot_enter(package: str, why: str) -> NoReturn:
    try:
        release = f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        release = f"this copy of {package}"
    raise NotImplementedError(
        f"jaxpack cannot pack the steps of {release}, because {why}. docs/trainers.md lists the "
        "releases that are tested. Use one of those, or put jaxpack.packed around your own loss."
    )
