"""The private and experimental interfaces of JAX and Flax. Each is looked up when it is needed."""

import contextlib
import inspect
import sys
from typing import Any

import jax
from jax.interpreters import mlir


def jax_has_started() -> bool:
    return sys.modules["jax._src.xla_bridge"].backends_are_initialized()


def without_varying_axes_check() -> contextlib.AbstractContextManager[None]:
    """Inside `shard_map`, stop checking which mesh axes each value varies over."""
    return sys.modules["jax._src.config"]._check_vma(False)


def splash_backward(**arguments: Any) -> tuple[Any, ...]:
    """dq, dk and dv. The public route, `jax.vjp`, would run the forward kernel a second time."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

    return splash_attention_kernel._splash_attention_bwd(save_residuals=False, **arguments)[3:6]


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """The devices of the program that is being lowered, whichever way it was sharded."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler may still split this call between devices."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return bool({*context.mesh.axis_names} - {*context.manual_axes, *context.mesh.manual_axes})
    return device_count(ctx) > 1


def custom_partitioning(function: Any) -> Any:
    from jax.experimental.custom_partitioning import custom_partitioning

    return custom_partitioning(function)


def on_mesh(ctx: mlir.LoweringRuleContext, mesh: jax.sharding.Mesh) -> mlir.LoweringRuleContext:
    """`ctx` with the devices and the mesh that custom partitioning asks for."""
    context = mlir.ShardingContext(mesh.size, tuple(mesh.devices.flat), mesh.abstract_mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def platform(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def is_exported(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def inputs_of_calling_layer() -> tuple[jax.Array, jax.Array] | None:
    """What the Flax layer that is now attending makes its queries and its keys from.

    Neither NNX nor Linen tells an `attention_fn`, so this reads the layer's own call.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in ("flax.nnx.nn.attention", "flax.linen.attention"):
            names = frame.f_locals
            return (names["inputs_q"], names["inputs_k"]) if "inputs_k" in names else None
    return None
