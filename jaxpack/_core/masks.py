"""Reading a padding mask: its shape, its values, and the capacity that it needs."""

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayT, Shape
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.sizes import (
    INT32_MAX,
    MAX_SLOTS,
    check_size,
    round_up,
    static_int,
)

Capacity = int | Buckets | None


def check_grid(name: str, shape: Shape, align: int) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must have shape (batch, seq_len), got {tuple(shape)}.")
    # Offsets are int32, and one value past the last slot marks filler.
    check_size(f"the size of {name}", shape[0] * round_up(shape[1], align), INT32_MAX - 1)


def mask_faults(name: str, mask: AnyArray) -> Faults:
    if mask.dtype == bool or not mask.size:
        return
    if isinstance(mask, np.ndarray) and mask.dtype.kind in "iu":
        yield not 0 <= np.bitwise_or.reduce(mask, None) <= 1, lambda: not_binary(name, mask)
    else:
        yield ((mask != 0) & (mask != 1)).any(), lambda: not_binary(name, mask)


def not_binary(name: str, mask: AnyArray) -> str:
    value = float(mask[(mask != 0) & (mask != 1)][0])
    if value < 0:
        advice = "It looks additive: pass `mask == 0`."
    elif value.is_integer():
        advice = "It looks like segment ids, so its rows are already packed: use them as they are."
    else:
        advice = "Pass a boolean mask."
    return f"{name} must hold only 0 and 1, but holds {value:g}. {advice}"


def capacity_faults(lengths: ArrayT, align: int, capacity: int) -> Faults:
    needed = round_up(lengths, align).sum()
    aligned = f" aligned to {align}" if align > 1 else ""
    yield (
        needed > capacity,
        lambda: (
            f"the batch needs {needed} slots ({lengths.sum()} tokens{aligned}), but capacity is "
            f"{capacity}. Raise capacity, or split the batch with jaxpack.data.bin_pack."
        ),
    )


def choose_capacity(lengths: np.ndarray, align: int, capacity: Capacity, check: bool = True) -> int:
    """The size of the buffer for rows of these concrete lengths."""
    if capacity is None or isinstance(capacity, Buckets):
        needed = int(np.add.reduce(round_up(lengths, align)))
        if capacity is None:
            if needed > MAX_SLOTS:
                check_size("the filler of this alignment", needed - int(lengths.sum()))
            return needed
        capacity = capacity.size_for(min(needed, capacity.sizes[-1]))
        check = True
    capacity = fixed_capacity(capacity)
    if check:
        raise_first(capacity_faults(lengths, align, capacity))
    return capacity


def fixed_capacity(capacity: object) -> int:
    if isinstance(capacity, list | tuple):
        raise TypeError(
            f"capacity must be an int, got {capacity}. Try jaxpack.Buckets({capacity})."
        )
    capacity = static_int("capacity", capacity)
    check_size("capacity", capacity)
    return capacity


def row_lengths(mask: ArrayT) -> ArrayT:
    return mask.astype(bool, copy=False).sum(1, dtype="int32")
