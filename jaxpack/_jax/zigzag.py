"""Splitting a packed buffer for context parallelism, and joining it again."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.zigzag import alignment_faults, check_parts, shard_slots
from jaxpack._jax.checks import verify
from jaxpack._jax.packing import map_jax_leaves

_shard_slots = jax.jit(shard_slots, static_argnums=(1, 2))


def zigzag_split(tree: PyTree, layout: Layout[Array], *, parts: int, check: bool = True) -> PyTree:
    """Cut each leaf `(capacity, ...)` into Megatron's shards, `(parts, capacity // parts, ...)`.

    Plan with an `align` that is a multiple of `2 * parts`. Make positions and labels first: a
    shard does not hold whole sequences.

    >>> layout = jaxpack.plan([[1, 0, 0, 0, 0], [1, 1, 1, 1, 1]], align=4)
    >>> zigzag_split([5, 0, 0, 0, 6, 7, 8, 9, 3, 0, 0, 0], layout, parts=2)
    Array([[5, 0, 6, 7, 0, 0],
           [0, 0, 8, 9, 3, 0]], dtype=int32)
    """
    slots = _slots(layout, parts, check)
    return map_jax_leaves(
        lambda leaf, _: jnp.asarray(leaf)[slots], tree, 0, (slots.size,), "the layout's capacity"
    )


def zigzag_join(tree: PyTree, layout: Layout[Array], *, parts: int, check: bool = True) -> PyTree:
    """The inverse of `zigzag_split`: from the stacked shards back to `(capacity, ...)`.

    >>> zigzag_join([[1, 4], [2, 3]], jaxpack.plan([[1, 1, 1, 1]]), parts=2)
    Array([1, 2, 3, 4], dtype=int32)
    """
    slots = _slots(layout, parts, check)
    order = jnp.arange(slots.size, dtype=jnp.int32)
    sources = order.at[slots.ravel()].set(order)
    return map_jax_leaves(
        lambda leaf, _: jnp.asarray(leaf).reshape(slots.size, *leaf.shape[2:])[sources],
        tree,
        0,
        slots.shape,
        "(parts, capacity // parts)",
    )


def _slots(layout: Layout[Array], parts: int, check: bool) -> Array:
    check_layout(layout)
    parts, offsets = check_parts(parts, layout.capacity), layout.cu_seqlens_padded
    if check:
        verify(functools.partial(alignment_faults, parts), offsets)
    return _shard_slots(offsets, parts, layout.capacity)
