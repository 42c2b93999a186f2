"""Custom partitioning, only in the programs and under the transformations that can take it.

JAX's own has no rule for `vmap` or for derivatives. Once it is in a traced program, that program
cannot be exported, be compiled for a TPU, or name two meshes. So it is added only while lowering.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh
from jaxtyping import Array

from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import Arrays


def where_partitioned(
    partitioned: Callable[..., Arrays], whole: Callable[..., Arrays], *arrays: Array
) -> Arrays:
    """`partitioned(*arrays)` where it is of use, and elsewhere `whole`, which gives the same."""
    traced = jax.make_jaxpr(whole)(*arrays)
    return tuple(_either_p.bind(*arrays, partitioned=partitioned, whole=traced))


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    partitioned: Callable[..., Arrays],
    whole: ClosedJaxpr,
) -> Sequence[mlir.ir.Value]:
    count = compat.device_count(ctx)
    is_refused = compat.is_exported(ctx)
    if is_refused or compat.platform(ctx) == "tpu" or not 1 < count <= jax.device_count():
        return mlir.lower_fun(jaxpr_as_fun(whole))(ctx, *operands)
    meshes = (x.sharding.mesh for x in cast(list[ShapedArray], ctx.avals_in))
    sizes = next((mesh.axis_sizes for mesh in meshes if mesh.size == count), (count,))
    return mlir.lower_fun(partitioned)(compat.on_mesh(ctx, _in_prime_axes(sizes)), *operands)


def _in_prime_axes(sizes: Sequence[int]) -> Mesh:
    """After a reshape, the compiler may spread one axis of a mesh over two of an array.

    The devices stand only for their places in the program's own.
    """
    primes = []
    for rest in sizes:
        for factor in range(2, rest + 1):
            while not rest % factor:
                primes.append(factor)
                rest //= factor
    devices = np.array(jax.devices()[: np.prod(primes)]).reshape(primes)
    return Mesh(devices, [f"axis{i}" for i in range(len(primes))])


def _run_whole(*arrays: Array, whole: ClosedJaxpr, **_: object) -> Sequence[Array]:
    return jaxpr_as_fun(whole)(*arrays)


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, whole: ClosedJaxpr, **_: object
) -> tuple[Sequence[Array], list[int]]:
    results = jax.vmap(jaxpr_as_fun(whole), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, whole: ClosedJaxpr, **_: object
) -> tuple[Any, ...]:
    return jax.jvp(jaxpr_as_fun(whole), tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


_either_p = Primitive("jaxpack_where_partitioned")
_either_p.multiple_results = True
_either_p.def_impl(_run_whole)
_either_p.def_abstract_eval(lambda *_, whole, **__: whole.out_avals)
mlir.register_lowering(_either_p, _lower)
batching.primitive_batchers[_either_p] = _batch
ad.primitive_jvps[_either_p] = _jvp
