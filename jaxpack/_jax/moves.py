"""Moving rows by a plan."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Shaped


def take_rows(
    rows: Shaped[Array, " rows *features"], indices: Int[Array, " slots"], fill: ArrayLike
) -> Shaped[Array, " slots *features"]:
    """`rows[indices]`, with `fill` wherever an index is past the end."""
    if not len(rows):
        return jnp.full((len(indices), *rows.shape[1:]), fill, rows.dtype)
    taken = rows.at[indices].get(mode="clip", wrap_negative_indices=False)
    inside = jnp.expand_dims(indices < len(rows), range(1, rows.ndim))
    return jnp.where(inside, taken, fill)


@jax.jit
def gather_grid(grid: Array, indices: Array, fill: ArrayLike) -> Array:
    return take_rows(grid.reshape(math.prod(grid.shape[:2]), *grid.shape[2:]), indices, fill)


@jax.jit(static_argnums=3)
def scatter_grid(packed: Array, indices: Array, fill: ArrayLike, grid: tuple[int, int]) -> Array:
    # Inverting the plan lets one gather write each byte once, where a scatter fills and overwrites.
    slots = jnp.arange(len(indices), dtype=jnp.int32)
    sources = jnp.full(math.prod(grid), len(indices), jnp.int32)
    sources = sources.at[indices].set(slots, mode="drop", wrap_negative_indices=False)
    return take_rows(packed, sources, fill).reshape(*grid, *packed.shape[1:])
