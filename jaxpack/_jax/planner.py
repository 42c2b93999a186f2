"""`plan`: from a mask to a `Layout`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Shaped

from jaxpack._core import masks
from jaxpack._core.arrays import AnyArray, ArrayT, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.layout import Layout
from jaxpack._core.masks import Capacity
from jaxpack._core.planner import Planner
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.runs import find_runs
from jaxpack._core.sizes import (
    round_up,
    static_count,
)
from jaxpack._jax.arrays import as_numbers
from jaxpack._jax.checks import verify
from jaxpack._jax.routes import fetched, on_host_or_jitted


class Request(NamedTuple):
    """The static side of a plan. `check` is what remains to be checked at run time."""

    name: str
    align: int
    capacity: int
    check: bool


def plan(
    mask: Shaped[ArrayLike, "batch seq_len"],
    *,
    capacity: int | Buckets | None = None,
    align: int = 1,
    check: bool = True,
) -> Layout[jax.Array]:
    """Work out where each real token of a padded batch goes in a packed buffer.

    >>> layout = plan([[0, 1, 0], [1, 1, 1]], capacity=8, align=2)
    >>> layout.segment_ids
    Array([1, 0, 2, 2, 2, 0, 0, 0], dtype=int32)

    Args:
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total. The
            last two read the mask's values, so they cannot be used under `jit`.
        align: each row starts at a multiple of this.
        check: stop on a mask that is not 0/1 or does not fit. Unchecked, an overflow drops the
            tail, clips the lengths and is counted in `layout.overflow`.

    Returns:
        A `Layout`, for `pack` and `unpack`. Its `segment_ids` and `positions` go to the model.

    Raises:
        ValueError: if the mask is not 2-D, holds other values than 0 and 1, or does not fit.
        TypeError: if the mask is traced and `capacity` is not an int.
    """
    mask, request = read_mask("mask", mask, capacity, static_count("align", align), check)
    return _plan(mask, request)


def read_mask(
    name: str, value: object, capacity: Capacity, align: int, check: bool
) -> tuple[AnyArray, Request]:
    """Settle the capacity, and make on the host every check that can be made there."""
    mask = as_numbers(name, value, copy=False)
    masks.check_grid(name, mask.shape, align)
    sized_by_values = capacity is None or isinstance(capacity, Buckets)
    if is_traced(mask):
        if sized_by_values:
            raise TypeError(
                f"capacity={capacity} is worked out from the values of {name}, which is traced. "
                "Pass an int as a static argument, or plan outside jit."
            )
        return mask, Request(name, align, masks.fixed_capacity(capacity), check)
    if not check and not sized_by_values:
        size = masks.fixed_capacity(capacity)
        if isinstance(mask, np.ndarray):
            mask = mask != 0
            # Only the jitted planner allows for an overflow.
            if round_up(mask.sum(1), align).sum() > size:
                mask = jnp.asarray(mask)
        return mask, Request(name, align, size, False)
    values = np.asarray(mask)
    if check:
        raise_first(masks.mask_faults(name, values))
    real = values.astype(bool)
    size = masks.choose_capacity(masks.row_lengths(real), align, capacity)
    mask = real if isinstance(fetched(mask), np.ndarray) else mask
    return mask, Request(name, align, size, False)


def make_plan(mask: ArrayT, request: Request) -> tuple[Layout[ArrayT], Planner[ArrayT]]:
    name, align, capacity, check = request
    runs = None if isinstance(mask, np.ndarray) else find_runs(mask)
    lengths = masks.row_lengths(mask) if runs is None else runs.lengths
    if check and runs:

        def faults(mask: ArrayT, is_binary: ArrayT, lengths: ArrayT) -> Faults:
            yield ~is_binary, lambda: masks.not_binary(name, mask)
            yield from masks.capacity_faults(lengths, align, capacity)

        verify(faults, mask, runs.is_binary, lengths)
    room = capacity - int32_offsets(round_up(lengths, align))[:-1]
    kept = room.clip(0, lengths)
    planner = Planner(mask, kept, capacity, align, runs)
    layout = Layout(
        indices=planner.indices.astype("int32"),
        segment_ids=planner.segment_ids,
        positions=planner.positions,
        seqlens=kept,
        cu_seqlens=planner.cu_seqlens,
        cu_seqlens_padded=planner.cu_seqlens_padded,
        overflow=(lengths - kept).sum(dtype="int32"),
        batch=mask.shape[0],
        seq_len=mask.shape[1],
        capacity=capacity,
    )
    return layout, planner


@on_host_or_jitted("plan", 1)
def _plan(mask: ArrayT, request: Request) -> Layout[ArrayT]:
    return make_plan(mask, request)[0]
