"""Code that is traced only when a program is lowered for a platform that has fused kernels.

So a program for a CPU spends no time on it, whichever machine traces that program.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType
from jaxtyping import Array

from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import vary_together
from jaxpack._jax.attention.choice import PLATFORMS
from jaxpack._jax.attention.lowering import Target


class _Deferred(NamedTuple):
    """
    Attributes:
        types: the shape and the dtype of each result.
        lanes: the sizes of the leading axes that `vmap` has given to all the arrays.
        is_test: its one result is a flag, which is set only if it is for every lane.
    """

    function: Callable[..., Any]
    static: Hashable
    structure: Any
    types: tuple[tuple[tuple[int, ...], Any], ...]
    is_test: bool
    lanes: tuple[int, ...] = ()


def on_accelerators(function: Callable[..., Any], static: Hashable, like: Any, *given: Any) -> Any:
    """`function(target, static, *given)`, whose results have the shapes and dtypes of `like`.

    They are zeros on any other platform, if it gives `None`, and where the call is differentiated.
    """
    leaves, structure = jax.tree.flatten(like)
    types = tuple((x.shape, x.dtype) for x in leaves)
    return jax.tree.unflatten(structure, _bind(function, static, types, False, given))


def holds_on_accelerators(test: Callable[..., Any], static: Hashable, *given: Any) -> Array:
    """As `on_accelerators`, for one flag. The lanes of `vmap` share it, and so take one branch."""
    return _bind(test, static, (((), jnp.dtype(bool)),), True, given)[0]


def _bind(function: Any, static: Hashable, types: Any, is_test: bool, given: Any) -> list[Array]:
    arrays, structure = jax.tree.flatten(given)
    call = _Deferred(function, static, structure, types, is_test)
    return _deferred_p.bind(*vary_together(*arrays), call=call)


def _result_types(first: ShapedArray, *_: ShapedArray, call: _Deferred) -> list[ShapedArray]:
    lanes = () if call.is_test else call.lanes
    whole = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=(*lanes, *shape), dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in call.types
    ]


def _zeros(*arrays: Array, call: _Deferred) -> list[Array]:
    types = _result_types(jax.typeof(arrays[0]), call=call)
    return vary_together(arrays[0], *(jnp.zeros(x.shape, x.dtype) for x in types))[1:]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: _Deferred) -> Sequence[Any]:
    platform = compat.platform(ctx)
    target = Target(platform, compat.is_partitioned(ctx), compat.is_exported(ctx), lambda _: None)

    def in_lanes(count: int, arrays: Sequence[Array]) -> list[Array]:
        if count:
            return lax.map(functools.partial(in_lanes, count - 1), arrays)
        given = jax.tree.unflatten(call.structure, arrays)
        return jax.tree.leaves(call.function(target, call.static, *given))

    def function(*arrays: Array) -> list[Array]:
        found = []
        if platform in PLATFORMS.values():
            with compat.without_varying_axes_check():
                found = in_lanes(len(call.lanes), arrays)
        if not found:
            return _zeros(*arrays, call=call)
        return [found[0].all()] if call.is_test else found

    # It runs no collective, so it need not know which mesh axes its inputs vary over.
    local = [x.update(manual_axis_type=ManualAxisType()) for x in ctx.avals_in]
    return mlir.lower_fun(function)(ctx.replace(avals_in=local), *operands)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, call: _Deferred) -> tuple[Any, ...]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in pairs)
    found = _deferred_p.bind(
        *vary_together(*stacked), call=call._replace(lanes=(size, *call.lanes))
    )
    return found, [None if call.is_test else 0] * len(found)


def _jvp(arrays: Sequence[Array], _: Any, *, call: _Deferred) -> tuple[Any, ...]:
    found = _zeros(*arrays, call=call)
    return found, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in found]


_deferred_p = Primitive("jaxpack_on_accelerators")
_deferred_p.multiple_results = True
_deferred_p.def_impl(_zeros)
_deferred_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_deferred_p] = _batch
ad.primitive_jvps[_deferred_p] = _jvp
mlir.register_lowering(_deferred_p, _lower)
for _platform in {*PLATFORMS.values()}:
    # A rule of its own gives each its own code in a program exported for several platforms.
    mlir.register_lowering(_deferred_p, functools.partial(_lower), platform=_platform)
