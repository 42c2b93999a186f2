"""Context-parallel shards of packed tensors."""

import torch
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.checks import raise_first
from jaxpack._core.layout import Layout
from jaxpack._core.shared_layout import buffer_axis
from jaxpack._core.zigzag import alignment_faults, check_parts, shard_slots
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._interop.operators import opaque
from torch_bridge._ops.moves import scatter_rows, take_rows
from torch_bridge._ops.packing import check_tensor_layout, map_torch_leaves


def zigzag_split(tree: PyTree, layout: Layout[Tensor], *, parts: int) -> PyTree:
    """Cut a packed buffer into Megatron's shards for context parallelism.

    Make positions and labels first, because a shard does not hold whole sequences.

    >>> from torch_bridge import plan
    >>> zigzag_split(torch.tensor([1, 2, 3, 4]), plan(torch.ones(1, 4)), parts=2)[0]
    tensor([1, 4])

    Args:
        tree: an array `(capacity, ...)`, or any nested container of them.
        layout: a plan whose `align` is a multiple of `2 * parts`.
        parts: the number of ranks.

    Returns:
        The same container, with each array as `(parts, capacity // parts, ...)`. Index it with a
        rank.

    Raises:
        ValueError: if the capacity does not divide into `parts`, or a sequence cannot be cut
            evenly.
    """
    slots = _slots(layout, parts)
    return map_torch_leaves(
        lambda _name, leaf, _fill: take_rows(leaf, slots.flatten()).unflatten(0, slots.shape),
        tree,
        None,
        buffer_axis(layout),
    )


def zigzag_join(tree: PyTree, layout: Layout[Tensor], *, parts: int) -> PyTree:
    """Put the shards of `zigzag_split` together again.

    >>> from torch_bridge import plan
    >>> zigzag_join(torch.tensor([[1, 4], [2, 3]]), plan(torch.ones(1, 4)), parts=2)
    tensor([1, 2, 3, 4])

    Args:
        tree: an array `(parts, capacity // parts, ...)` with the shards in rank order, or any
            nested container of them.
        layout: the layout that they were split by.
        parts: the number of ranks.

    Returns:
        The same container, with each array as `(capacity, ...)`.

    Raises:
        ValueError: if the capacity does not divide into `parts`, or a sequence cannot be cut
            evenly.
    """
    slots = _slots(layout, parts)
    return map_torch_leaves(
        lambda _name, leaf, _fill: scatter_rows(
            leaf.flatten(0, 1), slots.flatten(), (layout.capacity,)
        ),
        tree,
        None,
        (slots.shape, "(parts, capacity // parts)"),
    )


def _slots(layout: Layout[Tensor], parts: int) -> Tensor:
    check_tensor_layout(layout)
    parts = check_parts(parts, layout.capacity)
    return _shard_slots(layout.cu_seqlens_padded, parts, layout.capacity)[0]


@opaque(
    "shard_slots",
    "(Tensor offsets, SymInt parts, SymInt capacity)",
    lambda offsets, parts, size: [offsets.new_empty(parts, size // parts, dtype=torch.int64)],
)
def _shard_slots(offsets: Tensor, parts: int, capacity: int) -> list[Tensor]:
    values = to_host(offsets)
    raise_first(alignment_faults(parts, values))
    return [from_host(shard_slots(values, parts, capacity), offsets).long()]
