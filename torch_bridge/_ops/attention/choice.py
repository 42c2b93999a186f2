"""Choosing the kernel for a call, and running it on the real tokens."""

from typing import Literal

from torch import Tensor

from torch_bridge._ops.attention import branches, efficient, flash, npu, sdpa, tiled
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.kernel import AttentionCall, AttentionOptions, TorchKernel
from torch_bridge._ops.attention.placed import place

Implementation = Literal["sdpa", "varlen", "npu"]

_ANYWHERE = branches.KERNEL, sdpa.KERNEL, tiled.KERNEL
KERNELS: dict[str | None, tuple[TorchKernel, ...]] = {
    None: (flash.KERNEL, efficient.KERNEL, npu.KERNEL, *_ANYWHERE),
    "sdpa": _ANYWHERE,
    "varlen": (flash.KERNEL, efficient.KERNEL),
    "npu": (npu.KERNEL,),
}
"""The kernels that each `implementation` tries, in order."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    options: AttentionOptions,
    name: str | None = None,
) -> Tensor:
    """Attention on `(tokens, heads, dim)` in one dtype, by the implementation of this `name`."""
    return run(choose(name, q, v, segments, options), q, k, v, segments, options)


def choose(
    name: str | None, q: Tensor, v: Tensor, segments: Segments, options: AttentionOptions
) -> TorchKernel:
    call = make_call(q, segments, options)
    reasons = []
    for kernel in KERNELS[name]:
        lacking = " or ".join(extra for extra in call.extras if extra not in kernel.extras)
        reason = f"it does not take {lacking}" if lacking else kernel.why_unsupported(call, q, v)
        if not reason:
            return kernel
        reasons.append(reason)
    why = ", and ".join(dict.fromkeys(reasons))
    raise ValueError(f'implementation="{name}" cannot run here: {why}. Use "sdpa".')


def run(
    kernel: TorchKernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    options: AttentionOptions,
) -> Tensor:
    if not (segments.lengths and q.shape[1] and v.shape[2]):
        # Zeros that still depend on the inputs, so that each gets a gradient.
        nothing = sum(x[:0].sum().to(q.dtype) for x in (q, k, v, options.sinks) if x is not None)
        return nothing + q.new_zeros(*q.shape[:-1], v.shape[-1])
    if kernel is sdpa.KERNEL:
        segments = sdpa.in_best_order(segments, q)
    call = make_call(q, segments, options)
    placed = call.segments
    keys = map(placed.gather if kernel.takes_tree else placed.gather_keys, (k, v))
    return placed.scatter(kernel.attend(call, placed.gather(q), *keys))


def make_call(q: Tensor, segments: Segments, options: AttentionOptions) -> AttentionCall:
    return AttentionCall.of(place(segments, q), options, q.shape[2])
