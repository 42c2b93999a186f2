"""Finding the prefix tree of a batch: the index arithmetic of `plan_shared`, on both backends.

Sorted as words in a dictionary, a row shares more with the row above it than with any other before
it. So each row adds only the tokens that follow what it has in common with that neighbour. Packed
one row after another, those tokens list the tree depth first.
"""

from typing import Generic, NamedTuple

import numpy as np

from jaxpack._core import masks
from jaxpack._core.arrays import AnyArray, ArrayT
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.grids import carried_down, dictionary_order, rearranged
from jaxpack._core.planner import Planner
from jaxpack._core.primitives import int32_offsets, lookup, namespace, true_indices
from jaxpack._core.shared_layout import Branches, SharedLayout


class Tree(NamedTuple, Generic[ArrayT]):
    real: ArrayT
    """`(batch, seq_len)` bool, the mask."""
    seqlens: ArrayT
    order: ArrayT
    """The rows, sorted."""
    common: ArrayT
    """For each sorted row, how many of its first tokens the row above it has too."""

    @property
    def own(self) -> ArrayT:
        """For each sorted row, how many tokens it adds to the tree."""
        return self.seqlens[self.order] - self.common


def find_tree(input_ids: ArrayT, real: ArrayT) -> Tree[ArrayT]:
    xp, seqlens = namespace(real), masks.measure_rows(real).lengths
    if not real.size:
        return Tree(real, seqlens, xp.arange(len(real), dtype="int32"), seqlens)
    tokens = rearranged(input_ids, real, _left_of(seqlens, real), 0)
    order = dictionary_order(tokens, seqlens)
    tokens, lengths = tokens[order], seqlens[order]
    differs = tokens[1:] != tokens[:-1]
    first = xp.where(differs.any(axis=1), differs.argmax(axis=1), real.shape[1])
    common = xp.minimum(first, xp.minimum(lengths[1:], lengths[:-1]))
    return Tree(real, seqlens, order, xp.pad(common.astype("int32"), (1, 0)))


def lay_out(tree: Tree[ArrayT], capacity: int) -> SharedLayout[ArrayT]:
    """Tokens past `capacity` are counted in `overflow`, and become padding."""
    real, seqlens, order, common = tree
    xp, (batch, width) = namespace(real), real.shape
    if not real.size or not capacity:
        nowhere, zeros = xp.full(capacity, capacity, "int32"), xp.zeros(capacity, "int32")
        slots, lost = xp.full(real.shape, capacity, "int32"), tree.own.sum(dtype="int32")
        branches = Branches(zeros, zeros, zeros)
        indices = zeros + real.size
        return SharedLayout(
            indices, slots, nowhere, branches, seqlens, lost, batch, width, capacity
        )
    starts = int32_offsets(tree.own)[:-1]
    kept = (capacity - starts).clip(0, tree.own)
    planner = Planner(real, masks.RowStats(kept), 1, capacity)
    spread, with_filler = planner.slots.spread, planner.slots.with_filler
    positions = planner.slots.ranks + spread(common)

    # These grids have the sorted rows, and a column for each position.
    rows, columns = planner.row_numbers - 1, xp.arange(width, dtype="int32")[None]
    slots = carried_down((starts - common)[:, None] + columns, common)
    common_below = xp.pad(common[1:], (0, 1))
    numbers = xp.broadcast_to(rows[:, None] + 1, real.shape)
    last_ids = carried_down(numbers[::-1], common_below[::-1])[::-1]

    cells = spread(rows * width) + positions
    parents = xp.where(positions > 0, lookup(slots.ravel(), xp.maximum(cells - 1, 0)), capacity)
    ranks = spread(int32_offsets(seqlens)[order]) + positions
    indices = lookup(true_indices(real, real.size), ranks)
    slots = xp.minimum(slots, capacity)[xp.argsort(order)]
    return SharedLayout(
        indices=with_filler(indices, real.size).astype("int32"),
        slots=rearranged(slots, _left_of(seqlens, real), real, capacity),
        parents=with_filler(parents, capacity),
        branches=Branches(
            planner.segment_ids,
            with_filler(lookup(last_ids.ravel(), cells), 0),
            with_filler(positions, 0),
        ),
        seqlens=seqlens,
        overflow=(tree.own - kept).sum(dtype="int32"),
        batch=batch,
        seq_len=width,
        capacity=capacity,
    )


def _left_of(lengths: ArrayT, real: ArrayT) -> ArrayT:
    """The mask of the same rows, padded on the right."""
    return namespace(real).arange(real.shape[1], dtype="int32")[None] < lengths[:, None]


def capacity_faults(capacity: int, own: AnyArray) -> Faults:
    yield (
        own.sum() > capacity,
        lambda: (
            f"the batch has {own.sum()} distinct tokens, but capacity is {capacity}. Raise "
            "capacity, or split the batch by jaxpack.data.shared_lengths."
        ),
    )


def plan_on_host(
    input_ids: np.ndarray, mask: np.ndarray, capacity: masks.Capacity, check: bool
) -> SharedLayout[np.ndarray]:
    if check:
        raise_first(masks.mask_faults("mask", mask))
    tree = find_tree(input_ids, mask.astype(bool, copy=False))
    if isinstance(capacity, Buckets):
        capacity, check = capacity.size_for(min(int(tree.own.sum()), capacity.sizes[-1])), True
    size = masks.choose_capacity(tree.own, 1, capacity, check=False)
    if check:
        raise_first(capacity_faults(size, tree.own))
    return lay_out(tree, size)
