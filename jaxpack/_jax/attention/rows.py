"""Running a kernel over leading axes, `vmap` and sharded arrays, with no collective.

A kernel loops for as long as a row's segments need. Batching such a loop would run every row to
the longest bound, and sharding it would have the devices agree on that bound at every step.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxpack._core.arrays import HasShape

Function = Callable[..., tuple[Array, ...]]


def over_rows(function: Function, *arguments: PyTree) -> tuple[Array, ...]:
    """Map over `rows`, given q first, then any `(*rows, tokens, key_heads, ...)` and ids."""
    arrays, structure = jax.tree.flatten(arguments)
    return _mapped(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)), *arrays)


def _depth(q: HasShape) -> int:
    """How many axes of rows there are."""
    return q.ndim - 4


def _mapped(function: Function, *arrays: Array) -> tuple[Array, ...]:
    @custom_vmap
    def mapped(*arrays: Array) -> tuple[Array, ...]:
        if any(jax.typeof(arrays[0]).sharding.spec):
            return _on_explicit_shards(function, arrays)
        return _on_automatic_shards(function, arrays)

    @mapped.def_vmap
    def one_more_axis(
        size: int, batched: Sequence[bool], *arrays: Array
    ) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
        stacked = (
            x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            for x, is_batched in zip(arrays, batched, strict=True)
        )
        results = _mapped(function, *stacked)
        return results, (True,) * len(results)

    return mapped(*arrays)


def _on_one_axis_of_rows(function: Function, arrays: Sequence[Array]) -> tuple[Array, ...]:
    rows = arrays[0].shape[: _depth(arrays[0])]
    results = function(*(x.reshape(math.prod(rows), *x.shape[len(rows) :]) for x in arrays))
    return tuple(x.reshape(*rows, *x.shape[1:]) for x in results)


def _specs(q_spec: Iterable[str | None], arrays: Sequence[HasShape]) -> tuple[PartitionSpec, ...]:
    """Each array is sharded as q shards its rows and key heads, and no further."""
    depth = _depth(arrays[0])
    axes = (*q_spec, *[None] * (depth + 2))
    for_ids = PartitionSpec(*axes[:depth])
    other = PartitionSpec(*axes[:depth], None, axes[depth + 1])
    return tuple(for_ids if x.ndim == depth + 1 else other for x in arrays)


def _on_explicit_shards(function: Function, arrays: Sequence[Array]) -> tuple[Array, ...]:
    sharding = jax.typeof(arrays[0]).sharding
    specs = _specs(sharding.spec, arrays)
    placed = jax.sharding.reshard(arrays, tuple(NamedSharding(sharding.mesh, s) for s in specs))
    return jax.shard_map(
        lambda *arrays: _on_automatic_shards(function, arrays),
        mesh=sharding.mesh,
        in_specs=specs,
        out_specs=specs[0],
        axis_names=set(sharding.mesh.explicit_axes),
        check_vma=False,
    )(*placed)


def _on_automatic_shards(function: Function, arrays: Sequence[Array]) -> tuple[Array, ...]:
    def local(*arrays: Array) -> tuple[Array, ...]:
        return _on_one_axis_of_rows(function, arrays)

    # The compiler places a single row well itself, and cannot call back into a manual region.
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    depth = _depth(arrays[0])
    if jax.device_count() == 1 or is_manual or math.prod(arrays[0].shape[:depth]) == 1:
        return local(*arrays)

    def partition(
        mesh: Mesh, inputs: Sequence[jax.ShapeDtypeStruct], outputs: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[object, ...]:
        q_spec = getattr(inputs[0].sharding, "spec", ())
        shardings = tuple(NamedSharding(mesh, spec) for spec in _specs(q_spec, inputs))
        return mesh, local, shardings[:1] * len(outputs), shardings

    def sharding_rule(
        mesh: object, inputs: Sequence[mlir.ir.ShapedType], outputs: Sequence[mlir.ir.ShapedType]
    ) -> str:
        def axes(array: int, rank: int) -> str:
            shared = [*(f"row{i}" for i in range(depth)), f"tokens{array}", "heads"]
            return " ".join((shared + [f"axis{array}_{i}" for i in range(rank)])[:rank])

        terms = [axes(i, len(x.shape)) for i, x in enumerate([*inputs, *outputs])]
        return f"{', '.join(terms[: len(inputs)])} -> {', '.join(terms[len(inputs) :])}"

    partitioned = custom_partitioning(local)
    partitioned.def_partition(partition, sharding_rule=sharding_rule)
    # The TPU compiler has no custom partitioning, and fails on a program that asks for it.
    return lax.platform_dependent(*arrays, tpu=local, default=partitioned)
