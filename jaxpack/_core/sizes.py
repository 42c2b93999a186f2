"""Static sizes: checking them, and rounding them."""

import operator
from typing import SupportsIndex, TypeVar, cast

import jax
import numpy as np

INT32_MAX = 2**31 - 1
MAX_SLOTS = 2**28
"""The most slots of an array that an argument asks for. One int32 array of them takes 1 GiB."""
MAX_COUNT = 2**20
"""The most ranks, parts or other things that are counted one by one, and the largest alignment."""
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


def static_count(name: str, value: object) -> int:
    """As `static_int`, for a value from 1 to `MAX_COUNT`."""
    count = static_int(name, value, minimum=1)
    check_size(name, count, MAX_COUNT)
    return count


def check_size(what: str, size: int, limit: int = MAX_SLOTS) -> None:
    """Refuse at once a size that would hang, exhaust the memory, or overflow an int32 offset."""
    if size > limit:
        raise ValueError(
            f"{what} is {size:,}, but the limit is {limit:,}. Check that value, or split the batch."
        )
