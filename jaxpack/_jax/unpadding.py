"""Removing and restoring padding, in the shapes that ModernBERT and flash-attn use."""

import functools

import numpy as np
from jaxtyping import Array, ArrayLike, Integer, Shaped

from jaxpack._core.arrays import ArrayT, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import IGNORED_LABEL, Scalar, fill_for
from jaxpack._core.primitives import namespace
from jaxpack._core.unpadding import (
    as_grid,
    check_pad_shapes,
    check_unpad_shapes,
    index_faults,
)
from jaxpack._jax.arrays import in_jax_dtype, integers
from jaxpack._jax.checks import verify
from jaxpack._jax.moves import gather_grid, scatter_grid
from jaxpack._jax.planner import Request, make_plan, read_mask
from jaxpack._jax.routes import fetched_for, on_host_or_jitted

_pad = on_host_or_jitted("pad_input", 3)(scatter_grid)


def unpad_input(
    inputs: Shaped[ArrayLike, "batch seq_len *features"],
    attention_mask: Shaped[ArrayLike, "batch seq_len"],
    position_ids: Shaped[ArrayLike, "..."] | None = None,
    labels: Shaped[ArrayLike, "..."] | None = None,
    *,
    capacity: int | Buckets | None = None,
    check: bool = True,
) -> tuple[Array, Array, Array, int, Array | None, Array | None]:
    """Drop the padding of a batch, in the shapes that ModernBERT uses.

    >>> tokens, indices, cu_seqlens, longest, _, _ = unpad_input([[5, 0], [6, 7]], [[1, 0], [1, 1]])
    >>> print(tokens, indices, cu_seqlens, longest)
    [5 6 7] [0 2 3] [0 1 3] 2

    Args:
        inputs: `(batch, seq_len, ...)`.
        attention_mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on
            the right or in holes.
        position_ids: `(batch, seq_len)` or `(1, seq_len)`, with any further axes in front; or
            flat, as `(batch * seq_len,)`.
        labels: `(batch, seq_len)`, or flat.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total. The
            last two read the mask's values, so they cannot be used under `jit`.
        check: stop on a mask that is not 0/1 or does not fit.

    Returns:
        `(inputs, indices, cu_seqlens, max_seqlen, position_ids, labels)`, where the `batch` and
        `seq_len` axes have become one axis of `capacity` slots. Filler holds 0, and -100 in the
        labels. `max_seqlen` is an int: exact for a concrete mask, and `min(seq_len, capacity)` for
        a traced one.

    Raises:
        ValueError: if the shapes differ, or the mask is not 0/1 or does not fit.
    """
    mask, request = read_mask("attention_mask", attention_mask, capacity, 1, check)
    values = in_jax_dtype("inputs", inputs)
    positions = None if position_ids is None else in_jax_dtype("position_ids", position_ids)
    targets = None if labels is None else in_jax_dtype("labels", labels)
    positions = as_grid(positions, mask.shape)
    targets = as_grid(targets, mask.shape)
    check_unpad_shapes(mask.shape, values, positions, targets)
    fill = None
    if targets is not None:
        ignored = 0 if capacity is None else IGNORED_LABEL
        fill = fill_for("the label on filler", ignored, targets.dtype)
    longest = mask.shape[1]
    if not is_traced(mask):
        longest = int(np.count_nonzero(np.asarray(mask), axis=1).max(initial=0))
    values, indices, offsets, *rest = _unpad(request, mask, values, positions, targets, fill)
    return values, indices, offsets, min(longest, request.capacity), rest[0], rest[1]


@on_host_or_jitted("unpad_input", 0)
def _unpad(
    request: Request,
    mask: ArrayT,
    inputs: ArrayT,
    positions: ArrayT | None,
    labels: ArrayT | None,
    fill: ArrayLike | None,
) -> tuple[ArrayT, ArrayT, ArrayT, ArrayT | None, ArrayT | None]:
    layout = make_plan(mask, request)[0]
    xp = namespace(mask)
    if positions is not None:
        grids = xp.broadcast_to(positions, positions.shape[:-2] + mask.shape)
        tokens = gather_grid(xp.moveaxis(grids, (-2, -1), (0, 1)), layout.indices)
        positions = xp.moveaxis(tokens, 0, -1)
    if labels is not None:
        labels = gather_grid(labels, layout.indices, fill)
    return gather_grid(inputs, layout.indices), layout.indices, layout.cu_seqlens, positions, labels


def pad_input(
    inputs: Shaped[ArrayLike, " tokens *features"],
    indices: Integer[ArrayLike, " tokens"],
    batch: int,
    seqlen: int,
    labels: Shaped[ArrayLike, " tokens"] | None = None,
    ignore_index: Scalar = IGNORED_LABEL,
    *,
    check: bool = True,
) -> tuple[Array, Array | None]:
    """Put the padding back. The inverse of `unpad_input`.

    >>> pad_input([5, 6, 7, 9], [0, 2, 3, 4], 2, 2)[0]
    Array([[5, 0],
           [6, 7]], dtype=int32)

    Args:
        inputs: `(tokens, ...)`.
        indices: `(tokens,)`, each token's flat index in the grid. The index `batch * seqlen` marks
            filler, which is dropped.
        batch: the rows of the grid.
        seqlen: the width of the grid.
        labels: `(tokens,)`.
        ignore_index: what the labels hold on padding.
        check: stop on an index outside the grid. Unchecked, its token is left out.

    Returns:
        The inputs as `(batch, seqlen, ...)` with zeros on padding, and the labels or `None`.

    Raises:
        ValueError: if there is not one row for each index, or an index lies outside the grid.
    """
    values = in_jax_dtype("inputs", inputs)
    slots = integers("indices", indices)
    targets = None if labels is None else in_jax_dtype("labels", labels)
    grid = check_pad_shapes(values, slots, batch, seqlen, targets)
    fill = None if targets is None else fill_for("ignore_index", ignore_index, targets.dtype)
    if check:
        verify(functools.partial(index_faults, grid[0] * grid[1]), slots)
    slots = fetched_for(values, slots)
    padded = _pad(values, slots, None, grid)
    return padded, None if targets is None else _pad(targets, slots, fill, grid)
