"""Checking the lengths that a caller gives."""

import numpy as np

from jaxpack._core.sizes import INT32_MAX, round_up


def as_lengths(name: str, values: object) -> np.ndarray:
    """Return `values` as a vector of int64 counts, or raise an error that calls it `name`."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} is ragged. Give one int for each sequence: its len().") from None
    if array.ndim != 1:
        came = f"shape {array.shape}" if array.ndim else f"a {type(values).__name__}"
        raise ValueError(f"{name} must be a list with one int for each sequence, got {came}.")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold ints, got {array.dtype}. Convert it to ints first.")
    if array.size and (array.min() < 0 or array.max() >= INT32_MAX):
        at = np.argmax((array < 0) | (array >= np.int64(INT32_MAX)))
        raise ValueError(f"{name}[{at}] is {array[at]}, but must be from 0 to {INT32_MAX - 1}.")
    return array.astype(np.int64, copy=False)


def aligned_within(lengths: np.ndarray, capacity: int, align: int) -> np.ndarray:
    """The slots that each sequence takes, or an error that names one that passes `capacity`."""
    slots = round_up(lengths, align)
    if slots.size and slots.max() > capacity:
        at = np.argmax(slots > capacity)
        raise ValueError(
            f"sequence {at} needs {describe_slots(lengths[at], slots[at], align)}, but capacity "
            f"is {capacity}. Raise capacity, or shorten the sequence."
        )
    return slots


def describe_slots(tokens: int, slots: int, align: int) -> str:
    return f"{slots} slots" + (f" ({tokens} tokens aligned to {align})" if slots != tokens else "")


def int64_offsets(counts: np.ndarray) -> np.ndarray:
    """Where each run of `counts` starts, and where the last ends. A dataset can pass 32 bits."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    joined = np.repeat(starts - int64_offsets(counts)[:-1], counts)
    joined += np.arange(len(joined))
    return joined
