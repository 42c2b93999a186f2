"""Taking back what a faulty attempt has written to NNX modules."""

import contextlib
from collections.abc import Iterator
from typing import Any

from flax import nnx

from jaxpack._transform.attempts import Attempt


@contextlib.contextmanager
def undone_if_faulty(attempt: Attempt, modules: Any) -> Iterator[None]:
    before = {path: x.get_raw_value() for path, x in _variables(modules).items()}
    yield
    for path, variable in _variables(modules).items():
        if path in before:
            variable.set_raw_value(attempt.undone_if_faulty(before[path], variable.get_raw_value()))


def _variables(modules: Any) -> dict[Any, Any]:
    return {path: x for path, x in nnx.iter_graph(modules) if isinstance(x, nnx.Variable)}
