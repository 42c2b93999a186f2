"""The functions of `flash_attn.bert_padding`, with its arguments and results, on any device.

That module also passes on einops' `rearrange` and `repeat`, and verl imports the first from it.
"""

import numpy as np
import torch
from einops import rearrange as rearrange
from einops import repeat as repeat
from torch import Tensor

from jaxpack._core.checks import check_leading, check_same_shape
from jaxpack._core.masks import check_grid
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.sizes import (
    check_size,
    static_int,
)
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.arrays import integers, tensor
from torch_bridge._ops.moves import take_rows, take_tokens, write_rows
from torch_bridge._ops.planner import planned
from torch_bridge._ops.unpadding import unpadding_plan

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drop the padding of a batch.

    >>> ids = torch.tensor([[5, 0], [6, 7]])
    >>> unpad_input(ids, ids != 0)[:4]
    (tensor([5, 6, 7]), tensor([0, 2, 3]), tensor([0, 1, 3], dtype=torch.int32), 2)

    Args:
        hidden_states: `(batch, seqlen, ...)`.
        attention_mask: `(batch, seqlen)`, bool or 0/1 in any dtype, with 1 on the real tokens.
        unused_mask: the same shape, with 1 on further slots to keep, which hold no token yet.

    Returns:
        The kept slots as `(total, ...)`, their int64 indices in the flat grid, each row's int32
        offset `(batch + 1,)`, the most slots in a row as an int, and each row's real tokens as
        int32 `(batch,)`.

    Raises:
        ValueError: if the shapes differ, or the masks, alone or added, are not 0/1.
    """
    states = tensor("hidden_states", hidden_states)
    mask = tensor("attention_mask", attention_mask)
    name = "attention_mask"
    kept = mask
    if unused_mask is not None:
        unused = tensor("unused_mask", unused_mask)
        check_same_shape("unused_mask", unused.shape, "attention_mask", mask.shape)
        name = "attention_mask + unused_mask"
        kept = mask + unused
    indices, offsets, lengths, longest = unpadding_plan(name, kept)
    check_leading("hidden_states", states.shape, mask.shape, "the shape of attention_mask")
    (used,) = [lengths] if unused_mask is None else planned("attention_mask", mask, ["seqlens"])
    return take_tokens(states, indices), indices, offsets, longest, used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Drop the padding of a batch in which each row holds several sequences, from its left end.

    >>> ids = torch.tensor([[5, 6, 7], [8, 0, 0]])
    >>> lengths = torch.tensor([[2, 1, 0], [1, 0, 0]])
    >>> unpad_input_for_concatenated_sequences(ids, lengths)[2]
    tensor([0, 2, 3, 4], dtype=torch.int32)

    Args:
        hidden_states: `(batch, seqlen, ...)`.
        attention_mask_in_length: `(batch, seqlen)`. Each row lists the lengths of its sequences,
            and its zeros are skipped.

    Returns:
        The tokens as `(total, ...)`, their int64 indices in the flat grid, each sequence's int32
        offset `(sequences + 1,)`, and the longest length as an int.

    Raises:
        ValueError: if the shapes differ, a length is negative, or a row's lengths pass `seqlen`.
    """
    name = "attention_mask_in_length"
    states = tensor("hidden_states", hidden_states)
    given = integers(name, attention_mask_in_length)
    check_grid(name, given.shape, 1)
    check_leading("hidden_states", states.shape, given.shape, f"the shape of {name}")
    table = to_host(given)
    width = given.shape[1]
    totals = table.sum(1)
    if (is_wrong := (totals > width) | (table < 0).any(1)).any():
        row = is_wrong.argmax()
        raise ValueError(
            f"row {row} of {name} has the lengths {table[row][table[row] != 0].tolist()!s:.200}, "
            f"but they must be positive, and add up to at most {width}."
        )
    (indices,) = planned(name, torch.from_numpy(np.arange(width) < totals[:, None]), ["indices"])
    indices = indices.to(given.device)
    lengths = table[table > 0].astype(np.int32)
    offsets = from_host(int32_offsets(lengths), given)
    return take_tokens(states, indices), indices, offsets, int(lengths.max(initial=0))


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Put the padding back. The inverse of `unpad_input`.

    >>> pad_input(torch.tensor([5, 6, 7]), torch.tensor([0, 2, 3]), 2, 2)
    tensor([[5, 0],
            [6, 7]])

    Args:
        hidden_states: `(total, ...)`.
        indices: `(total,)`, each token's flat index in the grid.
        batch: the rows of the grid.
        seqlen: the width of the grid.

    Returns:
        `(batch, seqlen, ...)`, with zeros on padding.

    Raises:
        ValueError: if there is not one row for each index.
        IndexError: if an index lies outside the grid. An accelerator reports that in its own way.
    """
    batch = static_int("batch", batch)
    seqlen = static_int("seqlen", seqlen)
    padded = _put("hidden_states", hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Take rows of a tensor.

    >>> index_first_axis(torch.tensor([[5], [6], [7]]), torch.tensor([2, 0])).tolist()
    [[7], [5]]

    Args:
        input: `(rows, ...)`.
        indices: `(total,)` integers.

    Returns:
        `(total, ...)`.

    Raises:
        IndexError: if an index lies outside `input`. An accelerator reports that in its own way.
    """
    rows = tensor("input", input)
    slots = _read_indices(indices)
    if slots.shape[0] and not rows.shape[0]:
        raise IndexError("input has no rows to take.")
    return take_rows(rows, slots)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Take rows of a tensor, and pass the whole of it on too.

    >>> index_first_axis_residual(torch.tensor([5, 6, 7]), torch.tensor([2]))
    (tensor([7]), tensor([5, 6, 7]))

    Args:
        input: `(rows, ...)`.
        indices: `(total,)` integers.

    Returns:
        The rows as `(total, ...)`, and `input`. Both carry gradients back.

    Raises:
        IndexError: if an index lies outside `input`. An accelerator reports that in its own way.
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Write rows into a tensor of zeros. The inverse of `index_first_axis`.

    >>> index_put_first_axis(torch.tensor([7, 5]), torch.tensor([2, 0]), 3)
    tensor([5, 0, 7])

    Args:
        values: `(total, ...)`.
        indices: `(total,)`, the row that each goes to.
        first_axis_dim: the rows of the result.

    Returns:
        `(first_axis_dim, ...)`.

    Raises:
        ValueError: if there is not one row for each index.
        IndexError: if an index lies outside the result. An accelerator reports that in its own way.
    """
    return _put("values", values, indices, static_int("first_axis_dim", first_axis_dim))


def _read_indices(indices: Tensor) -> Tensor:
    slots = integers("indices", indices)
    if slots.ndim != 1:
        raise ValueError(f"indices must have shape (total,), got {tuple(slots.shape)}.")
    return slots.long()


def _put(name: str, values: Tensor, indices: Tensor, size: int) -> Tensor:
    rows = tensor(name, values)
    slots = _read_indices(indices)
    check_leading(name, rows.shape, slots.shape, "the shape of indices")
    check_size("the number of rows in the result", size)
    result = rows.new_zeros(size, *rows.shape[1:])
    write_rows(result, slots, rows)
    return result
