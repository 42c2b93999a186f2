"""Static sizes: checking them, and rounding them."""

import operator
from typing import SupportsIndex, TypeVar, cast

import jax
import numpy as np

INT32_MAX = 2**31 - 1
SizeT = TypeVar("SizeT", int, np.ndarray, jax.Array)


def static_int(name: str, value: object, *, minimum: int | None = 0) -> int:
    """Return `value` as a Python int, or raise an error that calls it `name`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        value = operator.index(cast(SupportsIndex, value))
    except TypeError:
        raise TypeError(
            f"{name} must be an int, got {value!r}. Under jit, make it a static argument."
        ) from None
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value


def round_up(size: SizeT, multiple: int) -> SizeT:
    """Round an int, or each int of an array, up to a multiple."""
    return size if multiple == 1 else (size + (multiple - 1)) // multiple * multiple


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def refuse_past_int32(what: str, slots: int) -> None:
    """Offsets are int32, and one value past the last slot marks filler."""
    if slots >= INT32_MAX:
        raise ValueError(
            f"{what} spans {slots} slots, but int32 offsets reach only {INT32_MAX - 1}. "
            "Split the batch."
        )
