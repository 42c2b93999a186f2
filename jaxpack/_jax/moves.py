"""Moving rows by a plan, in JAX or in NumPy."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxpack._core.arrays import ArrayT
from jaxpack._core.primitives import namespace, written


def take_rows(rows: ArrayT, indices: ArrayT, fill: ArrayLike | None = None) -> ArrayT:
    """`rows[indices]`, with `fill`, or zero, wherever an index is past the end."""
    fill = np.zeros((), rows.dtype) if fill is None else fill
    if isinstance(rows, np.ndarray):
        if not len(rows):
            return np.full((len(indices), *rows.shape[1:]), fill, rows.dtype)
        found = rows.take(indices, axis=0, mode="clip")
        found[indices >= len(rows)] = fill
        return found
    if not len(rows):
        return jnp.full((len(indices), *rows.shape[1:]), fill, rows.dtype)
    taken = rows.at[indices].get(mode="clip", wrap_negative_indices=False)
    inside = jnp.expand_dims(indices < len(rows), range(1, rows.ndim))
    return jnp.where(inside, taken, fill)


def gather_grid(grid: ArrayT, indices: ArrayT, fill: ArrayLike | None = None) -> ArrayT:
    return take_rows(grid.reshape(math.prod(grid.shape[:2]), *grid.shape[2:]), indices, fill)


def scatter_grid(
    packed: ArrayT, indices: ArrayT, fill: ArrayLike | None, grid: tuple[int, int]
) -> ArrayT:
    # Inverting the plan lets one gather write each byte once, where a scatter fills and overwrites.
    xp = namespace(packed)
    nowhere = xp.full(math.prod(grid), len(indices), "int32")
    sources = written(nowhere, indices, xp.arange(len(indices), dtype="int32"))
    return take_rows(packed, sources, fill).reshape(*grid, *packed.shape[1:])


def repeat_slots(packed: ArrayT, slots: ArrayT, fill: ArrayT) -> ArrayT:
    """A grid that holds some slots many times. Their gradients add up in at least float32."""
    is_narrow = jnp.issubdtype(packed.dtype, jnp.floating) and packed.dtype.itemsize < 4
    wide = np.float32 if is_narrow else packed.dtype
    rows = take_rows(packed.astype(wide), slots.ravel(), fill.astype(wide))
    return rows.astype(packed.dtype).reshape(*slots.shape, *packed.shape[1:])
