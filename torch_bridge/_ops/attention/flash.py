"""torch's variable-length flash attention on CUDA.

`torch.nn.attention.activate_flash_attention_impl` puts FlashAttention 3 or 4 behind this operator.
"""

import torch
from torch import Tensor

from jaxpack._core.sizes import round_up
from torch_bridge._interop import compat
from torch_bridge._ops.attention.kernel import GAPS_IN_WINDOW, Call, Kernel, aligned, trimmed

MAX_SEGMENTS = 65_535
"""Each segment takes one step along an axis of CUDA's grid."""


def device_obstacle(q: Tensor) -> str | None:
    if not q.is_cuda:
        return f"it needs CUDA tensors, and these are on {q.device}"
    return "it needs an NVIDIA GPU" if torch.version.hip else None


def _obstacle(call: Call, q: Tensor, v: Tensor) -> str | None:
    if reason := device_obstacle(q):
        return reason
    if not compat.can_use_flash(q.device, q.dtype, _dim(q, v), bool(call.dropout)):
        return f"torch has no flash kernel for heads of {_dim(q, v)} in {q.dtype} here"
    if call.dropout and (name := compat.replacement_of_flash()):
        return f"{name} has no dropout"
    if len(call.segments.lengths) > MAX_SEGMENTS:
        return f"it takes at most {MAX_SEGMENTS} segments"
    return GAPS_IN_WINDOW if call.has_gaps_in_window else None


def _dim(q: Tensor, v: Tensor) -> int:
    return round_up(max(q.shape[2], v.shape[2]), 8)


def _settings(call: Call) -> compat.FlashSettings:
    # At a longest of 1 the kernel takes a shortcut for decoding, which is not meant for training.
    queries, keys = call.segments, call.segments.keys
    spans = compat.Spans(
        queries.offsets, keys.offsets, max(queries.longest, 2), max(keys.longest, 2)
    )
    window = (call.left, call.right) if call.has_window else (None, None)
    is_causal = call.is_causal and not call.has_window
    return compat.FlashSettings(spans, call.dropout, is_causal, call.scale, *window)


def forward(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, with autograd, and the logs of the softmax's denominators."""
    dim = _dim(q, v)
    out, log_totals = compat.flash_forward(_settings(call), *(aligned(x, dim) for x in (q, k, v)))
    return trimmed(out, v.shape[2]), log_totals


def backward(call: Call, log_totals: Tensor, *tensors: Tensor) -> list[Tensor]:
    """From `d_out, q, k, v, out` to the gradients of q, k and v, for a call without dropout."""
    _, q, k, v, _ = tensors
    widened = (aligned(x, _dim(q, v)) for x in tensors)
    gradients = compat.flash_backward(_settings(call), log_totals, *widened)
    return [trimmed(d, x.shape[2]) for d, x in zip(gradients, (q, k, v), strict=True)]


KERNEL = Kernel(_obstacle, lambda call, q, k, v: forward(call, q, k, v)[0])
