"""Running a kernel over leading axes, `vmap` and sharded arrays.

A kernel loops for as long as a row's segments need. Batching such a loop would run every row to
the longest bound, and sharding it would have the devices agree on that bound at every step.

Sharded rows and key heads need no collective. Sharded tokens are traded for sharded heads, by an
all-to-all. Where the heads are too few, each device keeps its queries and gathers the keys.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.shards import MeshAxes, Placement, Split, on_shards


def over_rows(half: Callable[..., Arrays], inputs: Inputs, *of_queries: Array) -> Arrays:
    """Either half of a kernel, on arrays with any number of leading axes.

    Only the backward half has `of_queries`, whose leading axes are those of q.
    """
    arrays, structure = jax.tree.flatten((inputs, *of_queries))
    return _mapped(half, structure, *arrays)


def _mapped(half: Callable[..., Arrays], structure: PyTreeDef, *arrays: Array) -> Arrays:
    @custom_vmap
    def mapped(*arrays: Array) -> Arrays:
        return on_shards(_split(half, structure, arrays), *arrays)

    @mapped.def_vmap
    def one_more_axis(
        size: int, batched: Sequence[bool], *arrays: Array
    ) -> tuple[Arrays, tuple[bool, ...]]:
        stacked = (
            x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            for x, is_batched in zip(arrays, batched, strict=True)
        )
        results = _mapped(half, structure, *stacked)
        return results, (True,) * len(results)

    return mapped(*arrays)


def _split(half: Callable[..., Arrays], structure: PyTreeDef, arrays: Arrays) -> Split:
    inputs, *of_queries = jax.tree.unflatten(structure, arrays)
    rows = [f"row{i}" for i in range(inputs.q.ndim - 4)]
    queries = [*rows, "queries", "heads", "group"]
    keys = [*rows, "keys", "heads"]
    names: list[Sequence[str | None]] = [
        queries,
        keys,
        keys,
        *(rows for _ in jax.tree.leaves(inputs.mask)),
        *([*rows, None, "heads", "group"] for _ in jax.tree.leaves(inputs.seeds)),
        *(queries for _ in of_queries),
    ]
    local = functools.partial(_on_one_device, half, structure)
    place = functools.partial(_place, inputs.q.shape[-3])
    return Split(local, names, (0, 1, 2) if of_queries else (0, 0), place)


def _place(key_heads: int, found: Placement, count: Callable[[MeshAxes], int]) -> Placement:
    heads = (*found.get("heads", ()), *found.get("queries", ()))
    traded = {} if key_heads % count(heads) else {"heads": heads, "queries": ()}
    return {**found, **traded, "keys": ()}


def _on_one_device(
    half: Callable[..., Arrays], structure: PyTreeDef, placement: Placement, *arrays: Array
) -> Arrays:
    rows = arrays[0].shape[:-4]
    flat = (x.reshape(math.prod(rows), *x.shape[len(rows) :]) for x in arrays)
    inputs, *of_queries = jax.tree.unflatten(structure, flat)
    if parts := placement.get("queries", ()):
        first = lax.axis_index(parts) * inputs.q.shape[1]
        inputs = inputs._replace(first_query=jnp.full(len(inputs.q), first, jnp.int32))
    results = half(inputs, *of_queries)
    if of_queries:
        results = (results[0], *lax.psum(results[1:], (*parts, *placement.get("group", ()))))
    return tuple(x.reshape(*rows, *x.shape[1:]) for x in results)
