"""Reading a padding mask: its shape, its values, and the capacity that it needs."""

from typing import Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpack._core.arrays import AnyArray, ArrayT, Shape
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.sizes import refuse_past_int32, round_up, static_int

Capacity = int | Buckets | None


class RowStats(NamedTuple, Generic[ArrayT]):
    """What one pass over a mask finds. On the host, `find_runs` adds the runs only if needed."""

    lengths: ArrayT
    runs: tuple[ArrayT, ArrayT] | None = None


def check_grid(name: str, shape: Shape, align: int) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must have shape (batch, seq_len), got {tuple(shape)}.")
    refuse_past_int32(name, shape[0] * round_up(shape[1], align))


def mask_faults(name: str, mask: AnyArray) -> Faults:
    if mask.dtype == bool or not mask.size:
        return
    if isinstance(mask, np.ndarray) and mask.dtype.kind in "iu":
        yield not 0 <= np.bitwise_or.reduce(mask, None) <= 1, lambda: _not_binary(name, mask)
    else:
        yield ((mask != 0) & (mask != 1)).any(), lambda: _not_binary(name, mask)


def _not_binary(name: str, mask: AnyArray) -> str:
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
    refuse_past_int32("capacity", capacity)
    return capacity


def find_runs(real: ArrayT, rows: RowStats[ArrayT]) -> tuple[ArrayT, ArrayT | bool]:
    """The column of each row's first token, and whether no row has a hole."""
    if rows.runs is not None:
        return rows.runs
    if not real.size:
        return rows.lengths, True
    first = real.argmax(axis=1).astype(np.int32)
    return first, np.count_nonzero(real[:, 1:] > real[:, :-1]) == np.count_nonzero(first)


def measure_rows(real: ArrayT) -> RowStats[ArrayT]:
    if isinstance(real, np.ndarray):
        return RowStats(np.add.reduce(real, axis=1, dtype=np.int32))
    real, width = real.astype(bool), np.int32(real.shape[1])
    columns = lax.broadcasted_iota(jnp.int32, real.shape, 1)
    lengths, first, end = lax.reduce(
        (real.astype(jnp.int32), jnp.where(real, columns, width), jnp.where(real, columns + 1, 0)),
        (np.int32(0), width, np.int32(0)),
        lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1]), jnp.maximum(a[2], b[2])),
        (1,),
    )
    return RowStats(lengths, (first, (end - first <= lengths).all()))
