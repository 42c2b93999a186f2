"""`pack` and `unpack`: moving data by a plan."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree, Shaped

from jaxpack._core.fills import Fill, fill_for, fills_by_leaf
from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.masks import check_leading
from jaxpack._jax.arrays import exact, is_number_list


def pack(tree: PyTree, layout: Layout[jax.Array], *, fill: Fill = 0) -> PyTree:
    """Gather each leaf from `(batch, seq_len, ...)` into `(capacity, ...)`.

    `fill` is what filler holds: a number, or a dict by key in which omitted keys get 0.

    >>> ids = np.array([[0, 11, 12], [21, 0, 0]])
    >>> layout = jaxpack.plan(ids != 0, capacity=4)
    >>> pack({"ids": ids, "labels": ids}, layout, fill={"labels": -100})["labels"]
    Array([  11,   12,   21, -100], dtype=int32)
    """
    check_layout(layout)
    grid = (layout.batch, layout.seq_len)
    return map_leaves(
        lambda leaf, fill: gather_grid(leaf, layout.indices, fill),
        tree,
        fill,
        grid,
        "the layout's (batch, seq_len); move any other axis last",
    )


def unpack(tree: PyTree, layout: Layout[jax.Array], *, fill: Fill = 0) -> PyTree:
    """The inverse of `pack`: each token returns to its own column, and padding holds `fill`.

    >>> unpack(jnp.array([11, 12, 21]), jaxpack.plan([[0, 1, 1], [1, 0, 0]]))
    Array([[ 0, 11, 12],
           [21,  0,  0]], dtype=int32)
    """
    check_layout(layout)
    grid = (layout.batch, layout.seq_len)
    return map_leaves(
        lambda leaf, fill: scatter_grid(leaf, layout.indices, fill, grid),
        tree,
        fill,
        (layout.capacity,),
        "the layout's capacity",
    )


def map_leaves(
    move: Callable[..., Array], tree: Any, fill: Fill, leading: Any, meaning: str
) -> Any:
    found, structure = jax.tree.flatten_with_path(tree, is_leaf=is_number_list)
    fills = fills_by_leaf(fill, [path for path, _ in found])
    ready = []
    for (path, leaf), value in zip(found, fills, strict=True):
        name = "tree" + jax.tree_util.keystr(path)
        leaf = exact(name, leaf)
        check_leading(name, leaf.shape, leading, meaning)
        ready.append((leaf, fill_for(f"the fill of {name}", value, leaf.dtype)))
    return jax.tree.unflatten(structure, [move(*pair) for pair in ready])


def take_rows(
    rows: Shaped[Array, " rows *features"], indices: Int[Array, " slots"], fill: Any
) -> Shaped[Array, " slots *features"]:
    """`rows[indices]`, with `fill` wherever an index is past the end."""
    if not len(rows):
        return jnp.full((len(indices), *rows.shape[1:]), fill, rows.dtype)
    taken = rows.at[indices].get(mode="clip", wrap_negative_indices=False)
    inside = jnp.expand_dims(indices < len(rows), range(1, rows.ndim))
    return jnp.where(inside, taken, fill)


@jax.jit
def gather_grid(grid: Array, indices: Array, fill: Any) -> Array:
    return take_rows(grid.reshape(math.prod(grid.shape[:2]), *grid.shape[2:]), indices, fill)


@jax.jit(static_argnums=3)
def scatter_grid(packed: Array, indices: Array, fill: Any, grid: tuple[int, int]) -> Array:
    # Inverting the plan lets one gather write each byte once, where a scatter fills and overwrites.
    slots = jnp.arange(len(indices), dtype=jnp.int32)
    sources = jnp.full(math.prod(grid), len(indices), jnp.int32)
    sources = sources.at[indices].set(slots, mode="drop", wrap_negative_indices=False)
    return take_rows(packed, sources, fill).reshape(*grid, *packed.shape[1:])
