"""Finding the prefix tree of a batch: the index arithmetic of `plan_shared`, on both backends.

Sorted as words in a dictionary, a row shares more with the row above it than with any other before
it. So each row adds only the tokens that follow what it has in common with that neighbour. Packed
one row after another, those tokens list the tree depth first.
"""

import dataclasses
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpack._core import masks
from jaxpack._core.arrays import AnyArray, ArrayT
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.planner import Slots
from jaxpack._core.primitives import int32_offsets, lookup, namespace, true_indices, written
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
    xp = namespace(real)
    seqlens = masks.row_lengths(real)
    if not real.size:
        return Tree(real, seqlens, xp.arange(len(real), dtype="int32"), seqlens)
    tokens = rearranged(input_ids, real, _left_of(seqlens, real), 0)
    order = dictionary_order(tokens, seqlens)
    tokens = tokens[order]
    lengths = seqlens[order]
    differs = tokens[1:] != tokens[:-1]
    first = xp.where(differs.any(axis=1), differs.argmax(axis=1), real.shape[1])
    common = xp.minimum(first, xp.minimum(lengths[1:], lengths[:-1]))
    return Tree(real, seqlens, order, xp.pad(common.astype("int32"), (1, 0)))


def lay_out(tree: Tree[ArrayT], capacity: int) -> SharedLayout[ArrayT]:
    """Tokens past `capacity` are counted in `overflow`, and become padding."""
    real, seqlens, order, common = tree
    xp = namespace(real)
    starts = int32_offsets(tree.own)[:-1]
    kept = (capacity - starts).clip(0, tree.own)
    sizes = seqlens, (tree.own - kept).sum(dtype="int32"), len(real), real.shape[1], capacity
    if not real.size or not capacity:
        zeros = xp.zeros(capacity, "int32")
        padding = xp.full(real.shape, capacity, "int32")
        branches = Branches(zeros, zeros, zeros)
        return SharedLayout(zeros + real.size, padding, zeros + capacity, branches, *sizes)
    slots = Slots(kept, capacity)
    shifts = starts - common
    unmasked = slots.numbers - slots.per_slot(shifts)
    ids = slots.segment_ids
    positions = slots.with_filler(unmasked, 0)
    by_position = prefix_slots(shifts, common, order, real.shape[1], capacity)

    # A token's parent is in the slot before it, except where a row leaves the tree.
    forks = xp.where(common > 0, by_position[order, xp.maximum(common - 1, 0)], capacity)
    before = slots.with_filler(slots.numbers - 1, capacity)
    parents = written(before, xp.where(kept > 0, starts, capacity), forks)

    # Between one fork and the next, the same rows hold every token.
    runs = xp.sort(xp.minimum(xp.concatenate([starts, forks + 1]), capacity))
    by_run = Slots(xp.diff(runs, append=capacity), capacity)
    last_ids = by_run.per_slot(_last_rows(common, lookup(ids, runs), lookup(positions, runs)))

    ranks = slots.per_slot(int32_offsets(seqlens)[order]) + unmasked
    cells = lookup(true_indices(real, real.size), ranks).astype("int32")
    indices = slots.with_filler(cells, real.size)
    on_grid = rearranged(by_position, _left_of(seqlens, real), real, capacity)
    branches = Branches(ids, slots.with_filler(last_ids, 0), positions)
    return SharedLayout(indices, on_grid, parents, branches, *sizes)


def _last_rows(common: ArrayT, rows: ArrayT, positions: ArrayT) -> ArrayT:
    """For a token of each of `rows`, which count from 1, the last row that has it too."""
    xp = namespace(common)
    # least[n][i] is the least of the 2 ** n entries from common[i] on, or 0 past the end.
    least = [xp.pad(common, (0, 1))]
    for n in range(len(common).bit_length() - 1):
        least.append(xp.minimum(least[n], xp.pad(least[n][2**n :], (0, 2**n))))
    for n in reversed(range(len(least))):
        rows = xp.where(lookup(least[n], rows) > positions, rows + 2**n, rows)
    return rows


def _left_of(lengths: ArrayT, real: ArrayT) -> ArrayT:
    """The mask of the same rows, padded on the right."""
    return namespace(real).arange(real.shape[1], dtype="int32")[None] < lengths[:, None]


def capacity_faults(capacity: int, own: AnyArray) -> Faults:
    yield (
        own.sum() > capacity,
        lambda: (
            f"the batch has {own.sum()} distinct tokens, but capacity is {capacity}. Raise "
            "capacity, or split the batch with plan_micro_batches."
        ),
    )


def plan_on_host(
    input_ids: np.ndarray, mask: np.ndarray, capacity: masks.Capacity, check: bool
) -> SharedLayout[np.ndarray]:
    if check:
        raise_first(masks.mask_faults("mask", mask))
    real = mask.astype(bool, copy=False)
    # Up to half of a micro-batch is empty rows, and each would cost as much as a full one.
    rows = np.flatnonzero(real.any(1)).max(initial=-1) + 1
    tree = find_tree(input_ids[:rows], real[:rows])
    if isinstance(capacity, Buckets):
        capacity = capacity.size_for(min(int(tree.own.sum()), capacity.sizes[-1]))
        check = True
    size = masks.choose_capacity(tree.own, 1, capacity, check=False)
    if check:
        raise_first(capacity_faults(size, tree.own))
    return _with_empty_rows(lay_out(tree, size), len(real))


def _with_empty_rows(layout: SharedLayout[np.ndarray], batch: int) -> SharedLayout[np.ndarray]:
    """The plan of the same grid with empty rows below it. They would have been sorted first."""
    if not (extra := batch - layout.batch):
        return layout
    tree = layout.branches
    is_token = tree.ids > 0
    ids, last_ids = (np.where(is_token, x + extra, 0) for x in (tree.ids, tree.last_ids))
    padding = np.broadcast_to(np.int32(layout.capacity), (extra, layout.seq_len))
    return dataclasses.replace(
        layout,
        indices=np.where(is_token, layout.indices, batch * layout.seq_len),
        slots=np.concatenate([layout.slots, padding]),
        branches=Branches(ids, last_ids, tree.positions),
        seqlens=np.concatenate([layout.seqlens, np.zeros(extra, np.int32)]),
        batch=batch,
    )


def rearranged(values: ArrayT, sources: ArrayT, targets: ArrayT, fill: int) -> ArrayT:
    """The values that one mask marks, in order, at the places that another marks."""
    if isinstance(values, np.ndarray):
        moved = np.full(targets.shape, fill, values.dtype)
        if np.array_equal(sources, targets):
            np.copyto(moved, values, where=targets)
        else:
            moved[targets] = values[sources]
        return moved
    listed = lookup(values.ravel(), true_indices(sources, sources.size))
    ranks = targets.ravel().cumsum(dtype=jnp.int32).reshape(targets.shape) - 1
    return jnp.where(targets, lookup(listed, jnp.maximum(ranks, 0)), fill)


def prefix_slots(shifts: ArrayT, common: ArrayT, order: ArrayT, width: int, most: int) -> ArrayT:
    """`(batch, width)`: the slot of each row's token at each position, cut to at `most`.

    Row `order[i]` takes its first `common[i]` from row `order[i - 1]`, and adds `shifts[i]` to
    its other positions.
    """
    if isinstance(shifts, np.ndarray):
        slots = shifts[order.argsort()][:, None] + np.arange(width, dtype=np.int32)
        for at in np.flatnonzero(common).tolist():
            slots[order[at], : common[at]] = slots[order[at - 1], : common[at]]
        return np.minimum(slots, most, out=slots)
    columns = jnp.arange(width, dtype=jnp.int32)[None]
    own = jnp.where(columns < common[:, None], 0, shifts[:, None] + columns)
    return jnp.minimum(lax.cummax(own, axis=0), most)[jnp.argsort(order)]


def dictionary_order(tokens: ArrayT, lengths: ArrayT) -> ArrayT:
    """The stable order of rows that are padded on the right with 0. Ids compare as unsigned."""
    size = max(4, tokens.dtype.itemsize)
    if isinstance(tokens, np.ndarray):
        # Big-endian bytes compare as their numbers do.
        keys = np.empty((len(tokens), tokens.shape[1] + 1), f">u{size}")
        keys[:, :-1] = tokens
        keys[:, -1] = lengths
        return keys.view(f"V{keys.strides[0]}")[:, 0].argsort(kind="stable").astype(np.int32)
    ranks = jnp.concatenate([x.astype(f"u{size}") for x in (tokens, lengths[:, None])], axis=1)
    while ranks.shape[1] > 1:
        ranks = _ranks_of_pairs(jnp.pad(ranks, ((0, 0), (0, ranks.shape[1] % 2))))
    return jnp.argsort(ranks[:, 0], stable=True).astype(jnp.int32)


def _ranks_of_pairs(values: jax.Array) -> jax.Array:
    """Half as many columns, which order the rows as each pair of neighbouring columns does."""
    pairs = values[:, 0::2], values[:, 1::2]
    rows = lax.broadcasted_iota(jnp.int32, pairs[0].shape, 0)
    first, second, rows = lax.sort((*pairs, rows), dimension=0, num_keys=2, is_stable=False)
    is_new = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    ranks = jnp.pad(is_new.cumsum(axis=0, dtype=jnp.int32), ((1, 0), (0, 0)))
    return jnp.put_along_axis(ranks, rows, ranks, axis=0, inplace=False)
