"""The few array operations that NumPy and JAX spell differently.

The index arithmetic is written on these, so that the same code runs under `jit` and, where a
dispatch would cost more than the work or JAX cannot run (a forked worker), on NumPy arrays.
"""

from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpack._core.arrays import AnyArray, ArrayT


def namespace(array: AnyArray) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def int32_offsets(lengths: ArrayT) -> ArrayT:
    """Running totals, with a leading zero. The caller has made sure that they fit."""
    if isinstance(lengths, np.ndarray):
        offsets = np.zeros(len(lengths) + 1, np.int32)
        np.add.accumulate(lengths, out=offsets[1:])
        return offsets
    return jnp.pad(jnp.cumsum(lengths, dtype=jnp.int32), (1, 0))


def lookup(table: ArrayT, indices: ArrayT) -> ArrayT:
    """`table[indices]`, with indices past the end reading the last entry."""
    if isinstance(indices, np.ndarray):
        return table.take(indices, mode="clip")
    return jnp.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)


def written(table: ArrayT, indices: ArrayT, rows: ArrayT, unique: bool = False) -> ArrayT:
    """A copy of `table` with `rows` at `indices`. An index outside the table writes nothing."""
    if isinstance(table, np.ndarray):
        inside = (indices >= 0) & (indices < len(table))
        table = table.copy()
        table[indices[inside]] = rows[inside]
        return table
    at = table.at[indices]
    return at.set(rows, mode="drop", unique_indices=unique, wrap_negative_indices=False)


def running_max(values: ArrayT) -> ArrayT:
    if isinstance(values, np.ndarray):
        return np.maximum.accumulate(values, axis=-1)
    return lax.cummax(values, axis=values.ndim - 1)


def sorted_by(keys: ArrayT, values: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Both arrays, in the stable order of `keys` along their last axis."""
    if isinstance(keys, np.ndarray):
        order = keys.argsort(axis=-1, kind="stable")
        return np.take_along_axis(keys, order, -1), np.take_along_axis(values, order, -1)
    return lax.sort_key_val(keys, values, is_stable=True)


def true_indices(flags: ArrayT, size: int) -> ArrayT:
    """The flat indices of the first `size` true flags, then `flags.size` for each one missing."""
    if isinstance(flags, np.ndarray):
        found = flags.ravel().nonzero()[0][:size]
        missing = size - len(found)
        return np.append(found, np.full(missing, flags.size)) if missing else found
    flags = flags.astype(bool).ravel()
    slots = jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, size)
    indices = jnp.arange(flags.size, dtype=jnp.int32)
    return jnp.full(size, flags.size, jnp.int32).at[slots].set(indices, mode="drop")


def spans_of_slots(starts: Array, size: int, longest: int | None) -> Array:
    """For each of `size` slots, the last span that has started. The starts rise from 0.

    `longest` bounds the distance from one start to the next, if that is known.
    """

    def by_counting() -> Array:
        return count_passed(starts, size) - 1

    if longest is None:
        return by_counting()
    width = min(longest, size)

    def overwrite(span: Array, slots: Array) -> Array:
        return lax.dynamic_update_slice(slots, jnp.full(width, span, "int32"), [starts[span]])

    def by_overwriting() -> Array:
        """Each span is written too long, and the next one overwrites the excess."""
        tail = jnp.full_like(starts, len(starts) - 1, shape=size + width)
        return lax.fori_loop(0, len(starts), overwrite, tail)[:size]

    # XLA's running sum is ten times slower on a CPU, and on an accelerator the loop would be.
    return lax.platform_dependent(cpu=by_overwriting, default=by_counting)


def with_shortcut(
    applies: Array, shortcut: Callable[[], Array], general: Callable[[], Array]
) -> Array:
    """The result of `general`, which a CPU gets sooner from `shortcut` if that `applies`.

    An accelerator would wait for the host at the branch.
    """
    return lax.platform_dependent(cpu=lambda: lax.cond(applies, shortcut, general), default=general)


def count_passed(marks: ArrayT, size: int) -> ArrayT:
    """For each of `size` slots, how many of the sorted `marks` are at or before it."""
    if isinstance(marks, np.ndarray):
        return np.bincount(marks, minlength=size)[:size].cumsum(dtype=np.int32)
    return jnp.zeros(size, jnp.int32).at[marks].add(1, mode="drop").cumsum(dtype=jnp.int32)


def extreme_by_id(values: ArrayT, ids: ArrayT, size: int, *, largest: bool, empty: int) -> ArrayT:
    """The largest or smallest of `values` for each id below `size`, starting from `empty`."""
    if isinstance(ids, np.ndarray):
        found = np.full(size, empty, values.dtype)
        (np.maximum if largest else np.minimum).at(found, ids, values)
        return found
    at = jnp.full(size, empty, values.dtype).at[ids]
    return (at.max if largest else at.min)(values, mode="drop")
