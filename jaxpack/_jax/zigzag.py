"""Splitting a packed buffer for context parallelism, and joining it again."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.shared_layout import buffer_axis
from jaxpack._core.zigzag import alignment_faults, check_parts, shard_slots
from jaxpack._jax.checks import verify
from jaxpack._jax.packing import map_jax_leaves

_shard_slots = jax.jit(shard_slots, static_argnums=(1, 2))


def zigzag_split(tree: PyTree, layout: Layout[Array], *, parts: int, check: bool = True) -> PyTree:
    """Cut a packed buffer into Megatron's shards for context parallelism.

    Make positions and labels first, because a shard does not hold whole sequences.

    >>> layout = jaxpack.plan([[1, 0, 0, 0, 0], [1, 1, 1, 1, 1]], align=4)
    >>> zigzag_split([5, 0, 0, 0, 6, 7, 8, 9, 3, 0, 0, 0], layout, parts=2)
    Array([[5, 0, 6, 7, 0, 0],
           [0, 0, 8, 9, 3, 0]], dtype=int32)

    Args:
        tree: an array `(capacity, ...)`, or any nested container of them.
        layout: a plan whose `align` is a multiple of `2 * parts`.
        parts: the number of ranks.
        check: stop on a sequence that cannot be cut evenly.

    Returns:
        The same container, with each array as `(parts, capacity // parts, ...)`. Index it with a
        rank.

    Raises:
        ValueError: if the capacity does not divide into `parts`, or a sequence cannot be cut
            evenly.
    """
    slots = _slots(layout, parts, check)
    return map_jax_leaves(
        lambda _name, leaf, _fill: jnp.asarray(leaf)[slots], tree, None, buffer_axis(layout)
    )


def zigzag_join(tree: PyTree, layout: Layout[Array], *, parts: int, check: bool = True) -> PyTree:
    """Put the shards of `zigzag_split` together again.

    >>> zigzag_join([[1, 4], [2, 3]], jaxpack.plan([[1, 1, 1, 1]]), parts=2)
    Array([1, 2, 3, 4], dtype=int32)

    Args:
        tree: an array `(parts, capacity // parts, ...)` with the shards in rank order, or any
            nested container of them.
        layout: the layout that they were split by.
        parts: the number of ranks.
        check: stop on a sequence that cannot be cut evenly.

    Returns:
        The same container, with each array as `(capacity, ...)`.

    Raises:
        ValueError: if the capacity does not divide into `parts`, or a sequence cannot be cut
            evenly.
    """
    slots = _slots(layout, parts, check)
    order = jnp.arange(slots.size, dtype=jnp.int32)
    sources = order.at[slots.ravel()].set(order)
    return map_jax_leaves(
        lambda _name, leaf, _fill: jnp.asarray(leaf).reshape(slots.size, *leaf.shape[2:])[sources],
        tree,
        None,
        (slots.shape, "(parts, capacity // parts)"),
    )


def _slots(layout: Layout[Array], parts: int, check: bool) -> Array:
    check_layout(layout)
    parts = check_parts(parts, layout.capacity)
    offsets = layout.cu_seqlens_padded
    if check:
        verify(functools.partial(alignment_faults, parts), offsets)
    return _shard_slots(offsets, parts, layout.capacity)
