"""`plan_micro_batches` on JAX and NumPy arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Integer, Shaped

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.micro_batches import Backend, MicroBatches, plan_parts
from jaxpack._core.prefixes import plan_on_host
from jaxpack._core.primitives import namespace
from jaxpack._jax.arrays import as_numbers, in_jax_dtype, integers
from jaxpack._jax.moves import take_rows
from jaxpack._jax.planner import plan
from jaxpack._jax.routes import fetched_for, jitted


def plan_micro_batches(
    mask: Shaped[ArrayLike, "batch seq_len"],
    *,
    capacity: int | Buckets,
    input_ids: Integer[ArrayLike, "batch seq_len"] | None = None,
    groups: Any = None,
    num_ranks: int = 1,
    rank: int = 0,
) -> MicroBatches[jax.Array]:
    """Cut a padded batch into few, evenly filled micro-batches that each fit a budget of tokens.

    >>> ids = np.array([[5, 6, 7], [9, 8, 7], [5, 6, 8], [9, 0, 0]])
    >>> micro_batches = plan_micro_batches(ids != 0, capacity=4, input_ids=ids)
    >>> [micro_batch.rows.tolist() for micro_batch in micro_batches]
    [[0, 2, -1, -1], [1, 3, -1, -1]]
    >>> jaxpack.pack(micro_batches[0].take(ids), micro_batches[0].layout)
    Array([5, 6, 7, 8], dtype=int32)

    Args:
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the length of each micro-batch's buffer. With `Buckets`, the largest is the
            budget, and each micro-batch gets the smallest that holds it.
        input_ids: `(batch, seq_len)` integers, for a causal model. Rows that begin alike then stay
            together, and that beginning counts once, as in `plan_shared`.
        groups: `(batch,)` ints or strings. Rows with the same key lie side by side in one
            micro-batch.
        num_ranks: how many ranks share the batch. Each passes the whole batch, and gets as many
            micro-batches as the others, with about as much work.
        rank: whose micro-batches to return.

    Returns:
        A `MicroBatches`. Each micro-batch has its `rows`, a `layout`, and `take` to pick those
        rows.

    Raises:
        ValueError: if a row or a group is longer than the capacity, the shapes do not fit together,
            or the mask holds other values than 0 and 1.
        TypeError: under `jit`, since the number of micro-batches depends on the values.
    """
    real = as_numbers("mask", mask, copy=False)
    ids = None if input_ids is None else integers("input_ids", input_ids)
    if is_traced(real, ids, groups):
        raise TypeError(
            "the number of micro-batches depends on the values of the batch, which is traced. Call "
            "plan_micro_batches outside jit, and pass each micro-batch in."
        )
    ids = None if ids is None else np.asarray(ids)
    return plan_parts(BACKEND, _plan_part, np.asarray(real), ids, capacity, groups, num_ranks, rank)


def _plan_part(
    arrays: Any, ids: np.ndarray | None, mask: np.ndarray, capacity: int | Buckets
) -> tuple[Any, Any]:
    if ids is None:
        return jax.device_put(arrays), plan(mask, capacity=capacity)
    return jax.device_put((arrays, plan_on_host(ids, mask, capacity, check=True)))


def _take(name: str, leaf: AnyArray, rows: Array, fill: int, padding: Array | None) -> Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = _take(name, jax.random.key_data(leaf), rows, 0, None)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    fill *= jnp.issubdtype(leaf.dtype, jnp.signedinteger)
    cell = None if padding is None or jnp.issubdtype(leaf.dtype, jnp.inexact) else padding
    if isinstance(numbers := fetched_for(leaf, rows), np.ndarray):
        on_host = None if cell is None else np.asarray(cell)
        return jax.device_put(in_jax_dtype(name, _taken(leaf, numbers, fill, on_host)))
    return _jitted_taken(_with_whole_rows(in_jax_dtype(name, leaf)), rows, fill, cell)


def _taken(leaf: Any, rows: Any, fill: int, padding: Any) -> Any:
    xp = namespace(rows)

    def picked(array: Any, places: Any, empty: Any) -> Any:
        return take_rows(array, xp.where(places < 0, len(array), places), empty)

    empty = np.array(fill, leaf.dtype)
    if padding is not None:
        tokens = _with_whole_rows(picked(leaf, padding[:1], empty).swapaxes(0, 1))
        empty = picked(tokens, padding[1:] % len(tokens), empty)
    return picked(leaf, rows, empty)


_jitted_taken = jitted("take", 2)(_taken)


def _join(name: str, leaves: list[AnyArray], rows: list[Array], batch: int) -> Array:
    """One at a time, in place, so that one program serves any number of micro-batches."""
    leaves = [_with_whole_rows(in_jax_dtype(name, leaf)) for leaf in leaves]
    joined = _zeros(leaves[0], batch)
    for leaf, held in zip(leaves, rows, strict=True):
        joined = _written(joined, held, leaf)
    return joined


@jax.jit(static_argnums=1)
def _zeros(like: Array, rows: int) -> Array:
    return jnp.broadcast_to(jnp.zeros_like(like[:1]), (rows, *like.shape[1:]))


@jax.jit(donate_argnums=0)
def _written(joined: Array, rows: Array, leaf: Array) -> Array:
    return joined.at[rows].set(leaf, mode="drop", wrap_negative_indices=False)


def _with_whole_rows(x: Any) -> Any:
    """An explicit mesh cannot pick rows from an axis that it has split."""
    if isinstance(x, np.ndarray):
        return x
    sharding = jax.typeof(x).sharding
    if not sharding.spec[0]:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(None, *sharding.spec[1:])))


def _uncopied(name: str, leaf: object) -> AnyArray:
    return as_numbers(name, leaf, copy=False)


BACKEND = Backend(
    jax.tree.flatten_with_path, jax.tree.unflatten, _uncopied, _take, _join, has_fixed_shapes=True
)
