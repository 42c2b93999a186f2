"""The operations on `(batch, seq_len)` grids that the prefix tree needs, in NumPy and in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpack._core.arrays import ArrayT
from jaxpack._core.primitives import lookup, true_indices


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
        keys[:, :-1], keys[:, -1] = tokens, lengths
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
