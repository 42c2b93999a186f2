"""jaxtyping's run-time checks, for the tests only: a call that succeeds must fit its annotations.

The check comes after the call, so that bad input still meets jaxpack's own errors first.
"""

import functools
import inspect
from typing import Any

import numpy as np
from beartype import beartype


def after_the_call(function):
    """jaxtyping hands over each signature twice: without its result, and then with it."""
    signature = inspect.signature(function)
    if signature.return_annotation in (signature.empty, Any):
        return function
    checked = beartype(function)
    hints = {name: str(parameter.annotation) for name, parameter in signature.parameters.items()}
    arrays = {name for name, hint in hints.items() if "ndarray" in hint and hint[:5] != "list["}

    @functools.wraps(function)
    def with_lists_as_arrays(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        for name in arrays & bound.arguments.keys():
            if _is_plain_list(value := bound.arguments[name]):
                bound.arguments[name] = np.asarray(value) if np.size(value) else np.int32(value)
        return checked(*bound.args, **bound.kwargs)

    return with_lists_as_arrays


def _is_plain_list(value):
    return isinstance(value, list) and all(
        isinstance(item, int | float) or _is_plain_list(item) for item in value
    )
