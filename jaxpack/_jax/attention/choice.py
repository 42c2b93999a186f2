"""Choosing the code that runs an attention call."""

import functools
import importlib
from types import ModuleType
from typing import Literal, get_args

import jax
from jax.lax import Precision
from jaxtyping import Array

from jaxpack._core.checks import check_choice
from jaxpack._core.runtime.warn import warn_once
from jaxpack._jax.attention import kernel
from jaxpack._jax.attention.dense import dense
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions
from jaxpack._jax.attention.lowering import Target, chosen_when_lowered
from jaxpack._jax.attention.tiled import TILED

Implementation = Literal["xla", "dense", "splash", "cudnn", "pallas"]

PLATFORMS: dict[Implementation, str] = {"splash": "tpu", "cudnn": "cuda", "pallas": "cuda"}
"""Where each fused kernel runs, in the order in which they are tried. The module of its name has a
`KERNEL`, its `EXTRAS` and a `why_unsupported`."""


def attend(
    name: Implementation | None, options: KernelOptions, inputs: Inputs, sinks: Array | None
) -> Array:
    """The arrays are as `kernel.run` takes them, with any leading axes."""
    check_choice("implementation", name, (None, *get_args(Implementation)))
    if name == "dense":
        return dense(options, inputs, sinks)
    if options.precision is None:
        # A `default_matmul_precision` block may have ended by the time the kernel is traced.
        precision = jax.default_matmul_precision.value or Precision.DEFAULT
        options = options._replace(precision=precision)
    return kernel.run(TILED if name == "xla" else _kernel_for(name), options, inputs, sinks)


@functools.cache
def _kernel_for(name: Implementation | None) -> kernel.Kernel:
    return chosen_when_lowered(_fastest if name is None else functools.partial(_by_name, name))


def first_fused(
    target: Target, options: KernelOptions, inputs: Inputs
) -> tuple[kernel.Kernel | None, list[str]]:
    """The first fused kernel that can run a call, if any, and why those before it cannot."""
    # jax.export refuses cuDNN and Triton code unless its caller waives a check.
    if target.platform == "cuda" and target.is_exported:
        return None, []
    reasons: list[str] = []
    for name, platform in PLATFORMS.items():
        if platform != target.platform:
            continue
        if not (reason := _why_unsupported(name, target, options, inputs)):
            if (error := target.lowering_error(_module(name).KERNEL)) is None:
                return _module(name).KERNEL, reasons
            first_line = str(error).partition("\n")[0]
            reason = f"failed to lower ({type(error).__name__}: {first_line})"
        reasons.append(f'"{name}" {reason}')
    return None, reasons


def _fastest(target: Target, options: KernelOptions, inputs: Inputs) -> kernel.Kernel:
    found, reasons = first_fused(target, options, inputs)
    if reasons and found is None:
        why = ", and ".join(reasons)
        warn_once(
            f'segment_attention falls back to the slower "xla", because {why}. '
            'Pass implementation="xla" to silence this.'
        )
    return found or TILED


def _by_name(
    name: Implementation, target: Target, options: KernelOptions, inputs: Inputs
) -> kernel.Kernel:
    if reason := _why_unsupported(name, target, options, inputs):
        raise ValueError(
            f'implementation="{name}" {reason}. Leave implementation out to get one that runs.'
        )
    return _module(name).KERNEL


def _why_unsupported(
    name: Implementation, target: Target, options: KernelOptions, inputs: Inputs
) -> str | None:
    if target.platform != PLATFORMS[name]:
        return f"runs on {PLATFORMS[name]}, but this program is for {target.platform}"
    if target.is_partitioned:
        return (
            "cannot be split between devices by the compiler: "
            "call it in a jax.shard_map over every mesh axis"
        )
    try:
        module = _module(name)
        if lacking := [extra for extra in _extras(options, inputs) if extra not in module.EXTRAS]:
            return f"does not take {' or '.join(lacking)}"
        return module.why_unsupported(inputs.q, inputs.v)
    except (ImportError, AttributeError) as error:
        return f"needs a part of JAX that release {jax.__version__} lacks ({error})"


def _extras(options: KernelOptions, inputs: Inputs) -> list[str]:
    """What a call asks for besides segments, a causal window and sinks, which every kernel has."""
    asked = {
        "branches": inputs.mask.last_ids,
        "key_segment_ids": inputs.mask.key_ids,
        "block_ids": inputs.mask.block_ids,
        "a window to the right": inputs.mask.window[1] or None,
        "a traced window": inputs.mask.lefts,
        "soft_cap": options.soft_cap,
        "dropout": inputs.seeds,
        "tokens on more devices than the key heads can be split over": inputs.first_query,
    }
    return [name for name, value in asked.items() if value is not None]


def _module(name: str) -> ModuleType:
    """Imported on first use, since Pallas is slow to load."""
    return importlib.import_module(f"{__package__}.{name}")
