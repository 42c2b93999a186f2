"""Drop-ins for ModernBERT's unpadding."""

import contextlib

import torch
from torch import Tensor

from jaxpack._core.checks import raise_first
from jaxpack._core.fills import IGNORED_LABEL, Scalar
from jaxpack._core.masks import check_grid, row_lengths
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.unpadding import (
    as_grid,
    check_pad_shapes,
    check_unpad_shapes,
    index_faults,
)
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._interop.operators import on_values, opaque
from torch_bridge._ops.arrays import fill_for, integers, tensor
from torch_bridge._ops.moves import scatter_rows, take_rows, take_tokens
from torch_bridge._ops.planner import planned, real_tokens, uses_jit


def unpad_input(
    inputs: Tensor,
    attention_mask: Tensor,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, int, Tensor | None, Tensor | None]:
    """Drop the padding of a batch, in the shapes that ModernBERT uses.

    >>> ids = torch.tensor([[5, 0], [6, 7]])
    >>> unpad_input(ids, ids != 0)[:4]
    (tensor([5, 6, 7]), tensor([0, 2, 3]), tensor([0, 1, 3], dtype=torch.int32), 2)

    Args:
        inputs: `(batch, seq_len, ...)`.
        attention_mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on
            the right or in holes.
        position_ids: `(batch, seq_len)` or `(1, seq_len)`, with any further axes in front; or
            flat, as `(batch * seq_len,)`.
        labels: `(batch, seq_len)`, or flat.

    Returns:
        `(inputs, indices, cu_seqlens, max_seqlen, position_ids, labels)`, where the `batch` and
        `seq_len` axes have become one axis of real tokens. `indices` is int64, `cu_seqlens` is
        int32 `(batch + 1,)`, and `max_seqlen` is an int.

    Raises:
        ValueError: if the shapes differ, the mask is not 0/1, or `position_ids` is flash-attn's
            `unused_mask`.
    """
    inputs = tensor("inputs", inputs)
    mask = tensor("attention_mask", attention_mask)
    position_ids = None if position_ids is None else tensor("position_ids", position_ids)
    labels = None if labels is None else tensor("labels", labels)
    indices, offsets, _, longest = unpadding_plan("attention_mask", mask)
    position_ids = as_grid(position_ids, mask.shape)
    labels = as_grid(labels, mask.shape)
    check_unpad_shapes(mask.shape, inputs, position_ids, labels)
    if position_ids is not None:
        grids = position_ids.expand(*position_ids.shape[:-2], *mask.shape)
        (indices,) = _unless_unused_mask(indices, grids.detach(), mask.detach())
        position_ids = take_rows(grids.flatten(-2).movedim(-1, 0), indices).movedim(0, -1)
        position_ids = position_ids.contiguous()
    if labels is not None:
        labels = take_tokens(labels, indices)
    return take_tokens(inputs, indices), indices, offsets, longest, position_ids, labels


def unpadding_plan(name: str, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """A mask's `indices`, `cu_seqlens` and `seqlens`, and its longest length."""
    if torch.compiler.is_compiling() or uses_jit():
        indices, offsets, lengths = planned(name, mask, ["indices", "cu_seqlens", "seqlens"])
        return indices, offsets, lengths, max([0, *lengths.tolist()])
    check_grid(name, mask.shape, 1)
    return on_values(_without_filler, name, mask)


def _without_filler(name: str, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """With no filler to place, a `Planner` would take longer than moving a small batch does."""
    real = real_tokens(name, mask)
    lengths = row_lengths(real)
    return (
        from_host(real.ravel().nonzero()[0], mask),
        from_host(int32_offsets(lengths), mask),
        from_host(lengths, mask),
        max([0, *lengths.tolist()]),
    )


@opaque(
    "unless_unused_mask",
    "(Tensor indices, Tensor positions, Tensor mask)",
    lambda indices, *_: [torch.empty_like(indices)],
)
def _unless_unused_mask(indices: Tensor, positions: Tensor, mask: Tensor) -> list[Tensor]:
    """`indices`, unless the call was meant for flash-attn's function of the same name."""
    is_set = positions.bool()
    is_real = mask.to(positions.device).bool().expand(positions.shape)
    # A sequence's second token has a position above 0, where an unused_mask marks only padding.
    if is_set.any() & ~(is_set & is_real).any() & (is_real.sum(-1) > 1).any():
        raise ValueError(
            "position_ids is 0 on every real token, and not on padding, so it looks like "
            "flash-attn's unused_mask. Call torch_bridge.bert_padding.unpad_input, which has "
            "flash-attn's arguments and results."
        )
    return [indices]


def pad_input(
    inputs: Tensor,
    indices: Tensor,
    batch: int,
    seqlen: int,
    labels: Tensor | None = None,
    ignore_index: Scalar = IGNORED_LABEL,
) -> tuple[Tensor, Tensor | None]:
    """Put the padding back. The inverse of `unpad_input`.

    >>> pad_input(torch.tensor([5, 6, 7]), torch.tensor([0, 2, 3]), 2, 2)[0]
    tensor([[5, 0],
            [6, 7]])

    Args:
        inputs: `(tokens, ...)`.
        indices: `(tokens,)`, each token's flat index in the grid. The index `batch * seqlen` marks
            filler, which is dropped.
        batch: the rows of the grid.
        seqlen: the width of the grid.
        labels: `(tokens,)`.
        ignore_index: what the labels hold on padding.

    Returns:
        The inputs as `(batch, seqlen, ...)` with zeros on padding, and the labels or `None`.

    Raises:
        ValueError: if there is not one row for each index, or an index lies outside the grid.
    """
    inputs = tensor("inputs", inputs)
    indices = integers("indices", indices).long()
    labels = None if labels is None else tensor("labels", labels)
    grid = check_pad_shapes(inputs, indices, batch, seqlen, labels)
    if labels is not None:
        ignore_index = fill_for("ignore_index", ignore_index, labels.dtype)
    if torch.compiler.is_compiling():
        (indices,) = _inside_grid(indices, grid[0] * grid[1])
        padded = scatter_rows(inputs, indices, grid)
    else:
        padded = _scatter_checked(inputs, indices, grid)
    return padded, None if labels is None else scatter_rows(labels, indices, grid, ignore_index)


@opaque(
    "inside_grid", "(Tensor indices, SymInt slots)", lambda indices, _: [torch.empty_like(indices)]
)
def _inside_grid(indices: Tensor, slots: int) -> list[Tensor]:
    raise_first(index_faults(slots, to_host(indices)))
    return [indices]


def _scatter_checked(inputs: Tensor, indices: Tensor, grid: tuple[int, int]) -> Tensor:
    """A CPU checks each index as it writes. A device may not, so its indices are read first."""
    if inputs.is_cpu:
        with contextlib.suppress(IndexError):
            return scatter_rows(inputs, indices, grid)
    (indices,) = _inside_grid(indices, grid[0] * grid[1])
    return scatter_rows(inputs, indices, grid)
