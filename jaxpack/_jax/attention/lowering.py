"""A kernel that is chosen, and traced, only once the program's platform and devices are known.

`lax.platform_dependent` would trace every platform's kernel, and so import Pallas, on each call.
Nor can its branches tell whether the compiler is going to partition them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters.mlir import LoweringRuleContext, ir
from jax.sharding import AbstractMesh, ManualAxisType, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpack._core.arrays import Shape
from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions

Half = Literal["forward", "backward"]


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str
    is_partitioned: bool
    """Whether the compiler may still split this call between devices."""
    is_exported: bool
    lowering_error: Callable[[Kernel], Exception | None]
    """Try a kernel in a program of its own, which a failure cannot leave half written."""


Choose = Callable[[Target, KernelOptions, Inputs], Kernel]
"""The arrays of the inputs have a shape and a dtype, but no values."""


def chosen_when_lowered(choose: Choose) -> Kernel:
    def bind(half: Half, options: KernelOptions, *arguments: Inputs | Array) -> Arrays:
        arrays, structure = jax.tree.flatten(arguments)
        params = {"choose": choose, "half": half, "options": options, "structure": structure}
        return tuple(_attention_p.bind(*arrays, **params))

    return Kernel(functools.partial(bind, "forward"), functools.partial(bind, "backward"))


def _result_types(*arrays: ShapedArray, half: Half, **_: object) -> list[ShapedArray]:
    q, k, v = arrays[:3]

    def like_q(shape: Shape, dtype: DTypeLike) -> ShapedArray:
        whole = q.sharding.update(spec=PartitionSpec())
        return q.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)

    if half == "backward":
        return [like_q(x.shape, q.dtype) for x in (q, k, v)]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    return [like_q((*q.shape[:-1], v.shape[-1]), q.dtype), like_q(q.shape[:-1], wide)]


def _lower(
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    choose: Choose,
    half: Half,
    options: KernelOptions,
    structure: PyTreeDef,
) -> Sequence[ir.Value]:
    platform = compat.platform(ctx)
    avals = cast(list[ShapedArray], ctx.avals_in)

    def bound(kernel: Kernel) -> Callable[..., Arrays]:
        function: Callable[..., Arrays] = kernel.forward if half == "forward" else kernel.backward
        return lambda *arrays: function(options, *jax.tree.unflatten(structure, arrays))

    def lowering_error(kernel: Kernel) -> Exception | None:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
        device = jax.sharding.get_abstract_mesh().abstract_device
        try:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
                jax.jit(bound(kernel)).trace(*shapes).lower(lowering_platforms=(platform,))
        except Exception as error:
            return error
        return None

    target = Target(platform, compat.is_partitioned(ctx), compat.is_exported(ctx), lowering_error)
    function = bound(choose(target, options, jax.tree.unflatten(structure, avals)[0]))
    # A kernel runs no collective, so it need not know which mesh axes its inputs vary over.
    local = [x.update(manual_axis_type=ManualAxisType()) for x in avals]
    if platform == "cuda" and not target.is_partitioned:
        ctx = compat.on_one_device(ctx)
    return mlir.lower_fun(function)(ctx.replace(avals_in=local), *operands)


def _run_now(*arrays: Array, **params: object) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _bind_jitted(*arrays, **params)


@jax.jit(static_argnames=("choose", "half", "options", "structure"))
def _bind_jitted(*arrays: Array, **params: object) -> Sequence[Array]:
    return _attention_p.bind(*arrays, **params)


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "segment_attention has only a first, reverse-mode derivative. "
        'For others, pass implementation="dense".'
    )


_attention_p = Primitive("segment_attention")
_attention_p.multiple_results = True
_attention_p.def_impl(_run_now)
_attention_p.def_abstract_eval(_result_types)
ad.primitive_jvps[_attention_p] = _refuse_derivative
mlir.register_lowering(_attention_p, _lower)
for _platform in ("cuda", "tpu"):
    # A rule of its own gives each its own kernel in a program exported for several platforms.
    mlir.register_lowering(_attention_p, functools.partial(_lower), platform=_platform)
