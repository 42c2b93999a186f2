"""Running a check on values: now if they are concrete, and at run time if they are traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jaxtyping import Array, ArrayLike

from jaxpack._core.arrays import is_traced
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.runtime import compat

Report = Callable[..., None]
"""Raises the error, given the evidence as NumPy arrays."""

_CHECK_BEFORE = "Check before the call, on concrete arrays, and pass check=False inside it."


def verify(check: Callable[..., Faults], *arrays: ArrayLike, advice: str = _CHECK_BEFORE) -> None:
    """Raise the first fault of `check(*arrays)`: now if they are concrete, else at run time.

    A program that cannot stop at run time is refused when it is compiled, with `advice`.
    """

    def report(*arrays: ArrayLike) -> None:
        raise_first(check(*map(np.asarray, arrays)))

    if not is_traced(*arrays):
        return report(*arrays)
    evidence = [lax.stop_gradient(jnp.asarray(array)) for array in arrays]
    if flags := [is_faulty for is_faulty, _ in check(*evidence)]:
        stop_if(jnp.stack(flags).any(), report, *evidence, advice=advice, is_effect=True)
    return None


def stop_if(
    is_faulty: Array,
    report: Report | None,
    *evidence: ArrayLike,
    advice: str | None = None,
    is_effect: bool = False,
) -> Array:
    """Stop the program on all its devices if `is_faulty`, which is returned.

    Args:
        is_faulty: a scalar.
        report: `None` stops nothing, for a fault that an earlier call reports.
        evidence: the arguments of `report`.
        advice: refuse to compile a program that cannot stop, and say this. Without it, such a
            program goes on, and the caller must make the fault show in its results.
        is_effect: keep the check even if nothing uses what it returns. `jit` then takes longer to
            start each call.
    """
    return _check_p.bind(
        is_faulty,
        *evidence,
        report=report,
        advice=advice,
        is_effect=is_effect,
        may_diverge=compat.is_in_branch_of_shard_map(),
    )


def _report_first(report: Report | None, flags: ArrayLike, *evidence: ArrayLike) -> None:
    """Under `vmap` there is a flag for each lane, and the evidence begins with the same axes."""
    if report and np.any(flags):
        lane = np.unravel_index(np.argmax(flags), np.shape(flags))
        report(*(np.asarray(array)[lane] for array in evidence))


def _run_now(flags: Array, *evidence: Array, report: Report | None, **_: object) -> Array:
    _report_first(report, np.asarray(flags), *evidence)
    return flags


def _why_it_cannot_stop(ctx: mlir.LoweringRuleContext, may_diverge: bool) -> str | None:
    if compat.is_exported(ctx):
        return "an exported program, which cannot call back into Python"
    if may_diverge and compat.device_count(ctx) > 1:
        return "a cond, while_loop or fori_loop under shard_map, which some devices may not enter"
    return None


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    report: Report | None,
    advice: str | None,
    is_effect: bool,
    may_diverge: bool,
) -> Sequence[mlir.ir.Value]:
    obstacle = _why_it_cannot_stop(ctx, may_diverge)
    if obstacle and advice:
        raise ValueError(f"a check on values cannot stop {obstacle}. {advice}")
    if obstacle or not report:
        return operands[:1]
    call_back = functools.partial(jax.debug.callback, functools.partial(_report_first, report))
    # Only here is the number of devices known, whichever way the program was sharded.
    devices = compat.device_count(ctx)

    def check(flags: Array, *evidence: Array) -> Array:
        if devices == 1:
            lax.cond(flags.any(), call_back, lambda *_: None, flags, *evidence)
        else:
            _stop_together(_mesh_of(ctx, devices), call_back, flags, *evidence)
        return flags

    with compat.without_varying_axes_check():
        return mlir.lower_fun(check, multiple_results=False)(ctx, *operands)


def _mesh_of(ctx: mlir.LoweringRuleContext, devices: int) -> AbstractMesh:
    """If only `jit`'s `in_shardings` name a mesh, any other with as many devices will do."""
    types: Sequence[Any] = ctx.avals_in
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types)]
    unnamed = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
    return next((mesh for mesh in meshes if not mesh.empty), unnamed)


def _stop_together(mesh: AbstractMesh, call_back: Report, flags: Array, *evidence: Array) -> None:
    """Every device raises the same error. If one went on, it would wait for the others for ever."""
    manual = mesh.manual_axes
    others = {*mesh.axis_names} - {*manual}

    def on_each_device(*arrays: Array) -> None:
        # A branch that holds a collective also keeps a CPU from starting the next one meanwhile.
        device = lax.axis_index(mesh.axis_names)
        first = lax.pmin(jnp.where(arrays[0].any(), device, mesh.size), mesh.axis_names)
        own = [jnp.where(device == first, x, jnp.zeros_like(x)) for x in arrays]
        call_back(*(lax.psum(x, mesh.axis_names).astype(x.dtype) for x in own))

    def stop(*arrays: Array) -> None:
        if not others:
            return on_each_device(*arrays)
        whole = PartitionSpec()
        # Without a step in between, the compiler would gather the arrays before the branch.
        arrays = lax.optimization_barrier(arrays)
        arrays = jax.sharding.reshard(arrays, whole) if mesh.explicit_axes else arrays
        options: dict[str, Any] = {"in_specs": whole, "out_specs": None, "check_vma": False}
        return jax.shard_map(on_each_device, axis_names=others, **options)(*arrays)

    with jax.sharding.use_abstract_mesh(mesh):
        is_faulty = lax.pmax(flags.any().astype(np.int32), manual) > 0
        lax.cond(is_faulty, stop, lambda *_: None, flags, *evidence)


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    """One check for all lanes: a batched `cond` would run its callback every time."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _check_p.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), **params), 0


def _type_and_effects(flags: Any, *_: Any, is_effect: bool, **__: object) -> tuple[Any, set[Any]]:
    return flags, {compat.callback_effect()} if is_effect else set()


_check_p = Primitive("jaxpack_check")
_check_p.def_impl(_run_now)
_check_p.def_effectful_abstract_eval(_type_and_effects)
# On a TPU each callback needs a channel of its own, so no two checks may share their lowering.
mlir.register_lowering(_check_p, _lower, cacheable=False)
batching.primitive_batchers[_check_p] = _batch
