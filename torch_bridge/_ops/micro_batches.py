"""`plan_micro_batches` on tensors."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.buckets import Buckets
from jaxpack._core.micro_batches import Backend, MicroBatches, plan_parts
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.arrays import integers, tensor
from torch_bridge._ops.moves import filled_unless, scatter_rows, take_rows
from torch_bridge._ops.packing import plan
from torch_bridge._ops.prefixes import plan_shared


@torch.compiler.disable
def plan_micro_batches(
    mask: Tensor,
    *,
    capacity: int | Buckets,
    input_ids: Tensor | None = None,
    groups: Any = None,
    num_ranks: int = 1,
    rank: int = 0,
) -> MicroBatches[Tensor]:
    """Cut a padded batch into few, evenly filled micro-batches that each fit a budget of tokens.

    >>> ids = torch.tensor([[5, 6, 7], [9, 8, 7], [5, 6, 8], [9, 0, 0]])
    >>> micro_batches = plan_micro_batches(ids != 0, capacity=4, input_ids=ids)
    >>> [micro_batch.rows.tolist() for micro_batch in micro_batches]
    [[0, 2], [1, 3]]

    Args:
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the length of each micro-batch's buffer. With `Buckets`, the largest is the
            budget, and each micro-batch gets the smallest that holds it.
        input_ids: `(batch, seq_len)` integers, for a causal model. Rows that begin alike then stay
            together, and that beginning counts once, as in `plan_shared`.
        groups: `(batch,)` ints or strings. Rows with the same key lie side by side in one
            micro-batch.
        num_ranks: how many ranks share the batch. Each passes the whole batch, and gets as many
            micro-batches as the others, with about as much work.
        rank: whose micro-batches to return.

    Returns:
        A `jaxpack.MicroBatches` of tensors on the mask's device. Each micro-batch has its `rows`,
        a `layout`, and `take` to pick those rows. None has empty rows, except on a rank that has
        too few rows to fill all its micro-batches.

    Raises:
        ValueError: if a row or a group is longer than the capacity, the shapes do not fit together,
            or the mask holds other values than 0 and 1.
    """
    mask = tensor("mask", mask)
    ids = None if input_ids is None else to_host(integers("input_ids", input_ids))
    plan_part = functools.partial(_plan_part, mask.new_empty(0))
    return plan_parts(_BACKEND, plan_part, to_host(mask), ids, capacity, groups, num_ranks, rank)


def _plan_part(
    like: Tensor, arrays: Any, ids: np.ndarray | None, real: np.ndarray, size: int | Buckets
) -> tuple[Any, Any]:
    placed = [from_host(array.astype(np.int64), like) for array in arrays]
    mask = from_host(real, like)
    if ids is None:
        return placed, plan(mask, capacity=size)
    return placed, plan_shared(torch.from_numpy(ids), mask, capacity=size)


def _take(name: str, leaf: Tensor, rows: Tensor, fill: int, padding: Tensor | None) -> Tensor:
    is_whole = not (leaf.is_floating_point() or leaf.is_complex())
    is_held = (rows >= 0).view(-1, *[1] * (leaf.ndim - 1))
    taken = take_rows(leaf, rows.clamp(min=0))
    fill *= is_whole and leaf.dtype.is_signed
    if padding is None or not is_whole:
        return filled_unless(is_held, taken, fill)
    row, column = padding[:1], padding[1:] % leaf.shape[1]
    empty = take_rows(take_rows(leaf, row.clamp(min=0))[0], column)
    empty = filled_unless((row >= 0).view(()), empty, fill).expand(1, *leaf.shape[1:])
    return take_rows(torch.cat([taken, empty]), _or_last(rows))


def _or_last(rows: Tensor) -> Tensor:
    """The place of each row, and for an empty one the place after them all."""
    return torch.arange(len(rows), device=rows.device).where(rows >= 0, len(rows))


def _join(name: str, leaves: list[Tensor], rows: list[Tensor], batch: int) -> Tensor:
    targets = torch.cat(rows)
    return scatter_rows(torch.cat(leaves), targets.where(targets >= 0, batch), (batch,))


def _flatten(tree: Any, is_leaf: Any) -> Any:
    return compat.pytree().tree_flatten_with_path(tree, is_leaf=is_leaf)


def _unflatten(structure: Any, leaves: list[Any]) -> Any:
    return compat.pytree().tree_unflatten(leaves, structure)


_BACKEND = Backend(_flatten, _unflatten, tensor, _take, _join, has_fixed_shapes=False)
