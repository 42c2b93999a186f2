"""The private and experimental interfaces of other libraries, each looked up when it is needed."""

import contextlib
import functools
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
from jax.interpreters import mlir


def jax_has_started() -> bool:
    return sys.modules["jax._src.xla_bridge"].backends_are_initialized()


def without_varying_axes_check() -> contextlib.AbstractContextManager[None]:
    """Inside `shard_map`, stop checking which mesh axes each value varies over."""
    return sys.modules["jax._src.config"]._check_vma(False)


@contextlib.contextmanager
def as_in_shard_map(sizes: dict[str, int], check_vma: bool) -> Iterator[None]:
    """Bind these mesh axes, to trace a piece of a `shard_map`'s body again."""
    core, config = sys.modules["jax._src.core"], sys.modules["jax._src.config"]
    with core.extend_axis_env_nd(list(sizes.items())), config._check_vma(check_vma):
        yield


def named_axes(equation: Any) -> set[Any]:
    """The mesh axes that an operation, or any inside it, names. JAX lists them as effects."""
    return {x.name for x in equation.effects if type(x).__name__ == "NamedAxisEffect"}


def splash_backward(**arguments: Any) -> tuple[Any, ...]:
    """dq, dk and dv. The public route, `jax.vjp`, would run the forward kernel a second time."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

    return splash_attention_kernel._splash_attention_bwd(save_residuals=False, **arguments)[3:6]


def pallas_triton() -> ModuleType:
    """Raises `ImportError` from JAX 0.12.2 on."""
    return importlib.import_module("jax.experimental.pallas.triton")


def cudnn_version() -> int | None:
    """91002 for 9.10.2, or `None` if JAX has not found cuDNN."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    try:
        return cudnn.check_cudnn_version()
    except RuntimeError:
        return None


def cudnn_attention(
    lengths: tuple[jax.Array, ...], scale: float, causal: bool, window: int | None
) -> Callable[..., tuple[jax.Array, ...]]:
    """From padded q, k and v to the output and the `(rows, heads, tokens)` logsumexp.

    `lengths` are those of the queries and of the keys. `window` counts the query's own token.
    `jax.nn.dot_product_attention` calls the same function, but rounds the logsumexp to 16 bits.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return functools.partial(
        cudnn.dot_product_attention,
        q_seqlen=lengths[0],
        kv_seqlen=lengths[1],
        scale=scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if causal else cudnn.MaskType.PADDING,
        sliding_window_length=window,
        return_residual=True,
    )


def cudnn_backward(
    attend: Callable[..., tuple[jax.Array, ...]],
    qkv: tuple[jax.Array, ...],
    out: jax.Array,
    logsumexp: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, ...]:
    """dq, dk and dv, given the forward results. The arguments of JAX's own rule change by release.

    So this puts them in place of those that `jax.vjp` saves, and XLA drops the unused forward call.
    """
    results, pull = jax.vjp(attend, *qkv)
    given = {id(results[0]): out, id(results[1]): logsumexp}
    if not given.keys() <= set(map(id, jax.tree.leaves(pull))):
        raise NotImplementedError("JAX no longer saves cuDNN's results for its backward pass.")
    pull = jax.tree.map(lambda saved: given.get(id(saved), saved), pull)
    return pull((d_out, jax.numpy.zeros_like(logsumexp)))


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


def on_one_device(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`ctx` for one device's work, in which custom partitioning finds nothing to split.

    JAX wraps cuDNN in that, and names a program's devices only if it saw cuDNN while tracing.
    """
    context = mlir.ShardingContext(1, (jax.local_devices()[0],))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def platform(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def is_exported(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def callback_effect() -> Any:
    """The effect of `jax.debug.callback`, which loops, `remat` and custom derivatives all allow."""
    return sys.modules["jax._src.debugging"].debug_effect


def is_in_branch_of_shard_map() -> bool:
    """Whether the code being traced is in a branch or a loop, but `scan`, in `shard_map`."""
    trace = sys.modules["jax._src.core"].trace_ctx.trace
    calls = []
    while trace is not None:
        if frame := getattr(trace, "frame", None):
            calls.append(frame.debug_info.traced_for)
        trace = getattr(trace, "parent_trace", None)
    while calls and calls.pop() != "shard_map":
        pass
    return any(call.startswith(("cond", "switch", "while", "fori")) for call in calls)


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


def is_in_grain_loader(frame: Any) -> bool:
    """Whether this is the code of `grain.DataLoader`, which stores and compares a source's repr."""
    return frame.f_globals.get("__name__") == "grain._src.python.data_loader"


def is_split_by_node(dataset: object) -> bool:
    """Whether `split_dataset_by_node` has left a Hugging Face stream with one rank's share."""
    return getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a traced scan's inputs are constants, and how many are its carry."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def is_of_backward_pass(equation: Any) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def frames_of(equation: Any) -> list[Any]:
    """The Python frames that made a traced operation, from the innermost to where tracing began."""
    traceback = equation.source_info.traceback
    frames = traceback.frames if traceback else []
    return list(itertools.takewhile(lambda x: "trace_to_jaxpr" not in x.function_name, frames))


def nnx() -> ModuleType | None:
    """Flax's NNX, if the program has loaded it."""
    return sys.modules.get("flax.nnx")


def without_dead_code(closed: Any) -> tuple[Any, list[Any]]:
    """A traced program without what no output needs, and the constants that precede its inputs."""
    from jax._src.interpreters import partial_eval

    jaxpr, kept, _ = partial_eval.dce_jaxpr_consts(
        closed.jaxpr, [True] * len(closed.out_avals), True
    )
    return jaxpr, list(itertools.compress(closed.consts, kept))


def source_of(closed: Any) -> tuple[str, str]:
    """The name of the Python function that was traced, and its file, with forward slashes."""
    name, _, place = closed.jaxpr.debug_info.func_src_info.partition(" at ")
    return name, place.rpartition(":")[0].replace("\\", "/")


def is_tokamax_attention(closed: Any) -> bool:
    """Whether this is the body of tokamax's attention, on floats. All its operations have one name.

    Each describes itself in JSON, which newer releases give to XLA, and older ones to the profiler.
    """
    if not source_of(closed)[1].endswith("/tokamax/_src/ops/op.py"):
        return False
    bodies = [each.params["call"] for each in closed.jaxpr.eqns if "call" in each.params]
    for equation in (each for body in bodies for each in body.jaxpr.eqns):
        text = f"{equation.ctx.xla_metadata}{equation.source_info.name_stack}"
        if kind := text.partition('"__type":"')[2]:
            return kind.startswith("tokamax._src.ops.attention.") and "QArray" not in kind
    return False


def is_jax_softmax(closed: Any) -> bool:
    """Whether this is the traced body of `jax.nn.softmax`, which newer JAX gives a custom rule."""
    name, file = source_of(closed)
    return name == "_softmax" and "/jax/_src/" in file


@contextlib.contextmanager
def with_plain_calls() -> Iterator[None]:
    """Turn off the flags under which JAX hides the programs of `checkpoint` and custom rules."""
    config = sys.modules["jax._src.config"]
    with contextlib.ExitStack() as stack:
        for name in ("remat3", "custom_vjp3", "custom_jvp3"):
            if (flag := getattr(config, name, None)) is not None and flag.value:
                stack.enter_context(flag(False))
        yield
