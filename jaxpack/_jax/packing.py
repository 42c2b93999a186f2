"""`pack` and `unpack`: moving data by a plan."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxpack._core.arrays import AnyArray, ArrayT, as_dicts, is_number_list
from jaxpack._core.checks import check_leading
from jaxpack._core.fills import Fill, fill_for, fill_of, keys_by_leaf
from jaxpack._core.layout import Layout
from jaxpack._core.shared_layout import (
    Leading,
    SharedLayout,
    buffer_axis,
    check_any_layout,
    grid_axes,
    lost_tokens,
    sharing_faults,
)
from jaxpack._jax.arrays import in_jax_dtype
from jaxpack._jax.checks import verify
from jaxpack._jax.moves import gather_grid, repeat_slots, scatter_grid, take_rows
from jaxpack._jax.routes import fetched_for, jitted, on_host_or_jitted

_pack = on_host_or_jitted("pack")(gather_grid)
_unpack = on_host_or_jitted("unpack", 3)(scatter_grid)
_unpack_shared = on_host_or_jitted("unpack")(repeat_slots)


def pack(
    tree: PyTree,
    layout: Layout[jax.Array] | SharedLayout[jax.Array],
    *,
    fill: Fill = 0,
    check: bool = True,
) -> PyTree:
    """Gather the real tokens of a padded batch into a packed buffer.

    >>> ids = np.array([[0, 11, 12], [21, 0, 0]])
    >>> layout = jaxpack.plan(ids != 0, capacity=4)
    >>> pack({"ids": ids, "labels": ids}, layout)["labels"]
    Array([  11,   12,   21, -100], dtype=int32)

    Args:
        tree: an array `(batch, seq_len, ...)`, or any nested container of them.
        layout: the result of `plan` or `plan_shared` for this batch.
        fill: what filler holds: a number, or a dict by key in which omitted keys get 0. `labels`
            and `shift_labels` get -100, unless a dict names them. So do `label` and `label_ids`, if
            they hold one number for each token.
        check: with a shared layout, stop on values that differ between rows that share a token.
            Unchecked, the token is taken from one of its rows.

    Returns:
        The same container, with each array as `(capacity, ...)`.

    Raises:
        ValueError: if an array does not start with the layout's `(batch, seq_len)`, its dtype
            cannot hold its fill, or rows differ on a shared token.
    """
    check_any_layout(layout)

    def move(name: str, leaf: AnyArray, fill: AnyArray) -> Array:
        indices = fetched_for(leaf, layout.indices)
        if check and isinstance(layout, SharedLayout):
            arrays = leaf, indices, fetched_for(leaf, layout.slots)
            is_on_host = all(isinstance(array, np.ndarray) for array in arrays)
            find: Callable[..., AnyArray] = _lost_tokens if is_on_host else _jitted_lost_tokens
            verify(functools.partial(sharing_faults, name), find(*arrays))
        return _pack(leaf, indices, fill)

    return map_jax_leaves(move, tree, fill, grid_axes(layout))


def _lost_tokens(grid: ArrayT, indices: ArrayT, slots: ArrayT) -> ArrayT:
    restored = take_rows(gather_grid(grid, indices), slots.ravel()).reshape(grid.shape)
    return lost_tokens(grid, restored, slots < len(indices))


_jitted_lost_tokens = jitted("pack")(_lost_tokens)


def unpack(
    tree: PyTree, layout: Layout[jax.Array] | SharedLayout[jax.Array], *, fill: Fill = 0
) -> PyTree:
    """Return each token of a packed buffer to its own place in the grid. The inverse of `pack`.

    >>> unpack(jnp.array([11, 12, 21]), jaxpack.plan([[0, 1, 1], [1, 0, 0]]))
    Array([[ 0, 11, 12],
           [21,  0,  0]], dtype=int32)

    Args:
        tree: an array `(capacity, ...)`, or any nested container of them.
        layout: the layout that packed this batch. Every row gets a shared token, so their
            gradients add up on it.
        fill: what padding holds: a number, or a dict by key in which omitted keys get 0. `labels`
            and `shift_labels` get -100, unless a dict names them. So do `label` and `label_ids`, if
            they hold one number for each token.

    Returns:
        The same container, with each array as `(batch, seq_len, ...)`.

    Raises:
        ValueError: if an array does not start with the layout's capacity, or its dtype cannot hold
            its fill.
    """
    check_any_layout(layout)

    def move(_: str, leaf: AnyArray, fill: AnyArray) -> Array:
        if isinstance(layout, SharedLayout):
            return _unpack_shared(leaf, fetched_for(leaf, layout.slots), fill)
        grid = (layout.batch, layout.seq_len)
        return _unpack(leaf, fetched_for(leaf, layout.indices), fill, grid)

    return map_jax_leaves(move, tree, fill, buffer_axis(layout))


def map_jax_leaves(
    move: Callable[..., Array], tree: PyTree, fill: Fill | None, leading: Leading
) -> PyTree:
    """`move(its name, leaf, its fill)` for each leaf of a pytree, once all are checked.

    `fill` is `None` for a move that fills nothing.
    """
    found, structure = jax.tree.flatten_with_path(tree, is_leaf=is_number_list)
    if any(isinstance(leaf, Mapping) for _, leaf in found):
        return map_jax_leaves(
            move, jax.tree.unflatten(structure, as_dicts(leaf for _, leaf in found)), fill, leading
        )
    keys = keys_by_leaf(fill, [path for path, _ in found])
    ready = []
    for (path, leaf), own in zip(found, keys, strict=True):
        name = "tree" + jax.tree_util.keystr(path)
        leaf = in_jax_dtype(name, leaf)
        check_leading(name, leaf.shape, *leading)
        value = 0 if fill is None else fill_of(own, fill, leaf.shape[len(leading[0]) :])
        ready.append((name, leaf, fill_for(f"the fill of {name}", value, leaf.dtype)))
    return jax.tree.unflatten(structure, [move(*arguments) for arguments in ready])
