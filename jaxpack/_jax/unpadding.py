"""Removing and restoring padding, in the shapes that ModernBERT and flash-attn use."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Shaped

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import IGNORED_LABEL, Scalar, fill_for
from jaxpack._core.masks import check_leading, check_same_shape
from jaxpack._core.sizes import refuse_past_int32, static_int
from jaxpack._jax.arrays import exact, integers, is_traced
from jaxpack._jax.checks import Faults, verify
from jaxpack._jax.packing import gather_grid, pack, scatter_grid
from jaxpack._jax.planner import Request, plan_traced, read_mask


def unpad_input(
    inputs: Shaped[ArrayLike, "batch seq_len *features"],
    attention_mask: Shaped[ArrayLike, "batch seq_len"],
    position_ids: Shaped[ArrayLike, "*axes #batch seq_len"] | None = None,
    labels: Shaped[ArrayLike, "batch seq_len"] | None = None,
    *,
    capacity: int | Buckets | None = None,
    check: bool = True,
) -> tuple[Array, Array, Array, int, Array | None, Array | None]:
    """Drop the padding of a batch.

    Returns `(inputs, indices, cu_seqlens, max_seqlen, position_ids, labels)`. Filler holds 0, and
    -100 in the labels. `max_seqlen` is exact for a concrete mask, and `min(seq_len, capacity)` for
    a traced one. `capacity` and `check` are as in `plan`.

    >>> tokens, indices, cu_seqlens, longest, _, _ = unpad_input([[5, 0], [6, 7]], [[1, 0], [1, 1]])
    >>> print(tokens, indices, cu_seqlens, longest)
    [5 6 7] [0 2 3] [0 1 3] 2
    """
    mask, request = read_mask("attention_mask", attention_mask, capacity, 1, check)
    values = exact("inputs", inputs)
    positions = None if position_ids is None else exact("position_ids", position_ids)
    targets = None if labels is None else exact("labels", labels)
    check_unpad_shapes(mask.shape, values, positions, targets)
    fill = None
    if targets is not None:
        ignored = 0 if capacity is None else IGNORED_LABEL
        fill = fill_for("the label on filler", ignored, targets.dtype)
    longest = mask.shape[1]
    if not is_traced(mask):
        longest = int(np.count_nonzero(np.asarray(mask), axis=1).max(initial=0))
    values, indices, offsets, *rest = _unpad(values, positions, targets, fill, mask, request)
    return values, indices, offsets, min(longest, request.capacity), rest[0], rest[1]


@jax.jit(static_argnums=5)
def _unpad(
    inputs: Array, positions: Any, labels: Any, fill: Any, mask: Array, request: Request
) -> Any:
    layout, _ = plan_traced(mask, request)
    if positions is not None:
        grids = jnp.broadcast_to(positions, positions.shape[:-2] + mask.shape)
        positions = jnp.moveaxis(pack(jnp.moveaxis(grids, (-2, -1), (0, 1)), layout), 0, -1)
    if labels is not None:
        labels = gather_grid(labels, layout.indices, fill)
    return pack(inputs, layout), layout.indices, layout.cu_seqlens, positions, labels


def pad_input(
    inputs: Shaped[ArrayLike, " tokens *features"],
    indices: Int[ArrayLike, " tokens"],
    batch: int,
    seqlen: int,
    labels: Shaped[ArrayLike, " tokens"] | None = None,
    ignore_index: Scalar = IGNORED_LABEL,
    *,
    check: bool = True,
) -> tuple[Array, Array | None]:
    """The inverse of `unpad_input`. Padding holds 0, and `ignore_index` in the labels.

    The filler index, `batch * seqlen`, is dropped. Any other index outside the grid is an error.

    >>> pad_input([5, 6, 7, 9], [0, 2, 3, 4], 2, 2)[0]
    Array([[5, 0],
           [6, 7]], dtype=int32)
    """
    values, slots = exact("inputs", inputs), integers("indices", indices)
    targets = None if labels is None else exact("labels", labels)
    grid = check_pad_shapes(values, slots, batch, seqlen, targets)
    fill = None if targets is None else fill_for("ignore_index", ignore_index, targets.dtype)
    if check:
        verify(functools.partial(index_faults, grid[0] * grid[1]), slots)
    padded = scatter_grid(values, slots, np.zeros((), values.dtype), grid)
    return padded, None if targets is None else scatter_grid(targets, slots, fill, grid)


def check_unpad_shapes(grid: Any, inputs: Any, position_ids: Any, labels: Any) -> None:
    check_leading("inputs", inputs.shape, grid, "the shape of attention_mask")
    if labels is not None:
        check_same_shape("labels", labels.shape, "attention_mask", grid)
    if position_ids is not None and position_ids.shape[-2:] not in (grid, (1, grid[1])):
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}, but must end with "
            f"{tuple(grid)}, the shape of attention_mask, or with (1, {grid[1]})."
        )


def check_pad_shapes(
    inputs: Any, indices: Any, batch: Any, seqlen: Any, labels: Any
) -> tuple[int, int]:
    grid = static_int("batch", batch), static_int("seqlen", seqlen)
    refuse_past_int32("batch * seqlen", grid[0] * grid[1])
    if indices.ndim != 1:
        raise ValueError(f"indices must have shape (tokens,), got {tuple(indices.shape)}.")
    check_leading("inputs", inputs.shape, indices.shape, "one row for each index")
    if labels is not None:
        check_same_shape("labels", labels.shape, "indices", indices.shape)
    return grid


def index_faults(filler: int, indices: Any) -> Faults:
    outside = (indices < 0) | (indices > np.int32(filler))
    yield (
        outside.any(),
        lambda: (
            f"indices holds {indices[outside][0]}, outside a grid of {filler} slots. "
            "Pass the batch and seqlen that unpad_input was given."
        ),
    )
