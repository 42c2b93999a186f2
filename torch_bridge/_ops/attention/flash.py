"""torch's variable-length flash attention on CUDA.

`torch.nn.attention.activate_flash_attention_impl` puts FlashAttention 3 or 4 behind this operator.
"""

import functools

import torch
from torch import Tensor

from jaxpack._core.sizes import round_up
from torch_bridge._interop import compat
from torch_bridge._ops.attention.kernel import (
    GAPS_IN_WINDOW,
    AttentionCall,
    TorchKernel,
    aligned,
    trimmed,
)
from torch_bridge._ops.attention.parts import attend_in_parts, is_one_call

MAX_SEGMENTS = 65_535
"""Each segment takes one step along an axis of CUDA's grid."""
# The backward pass keeps float32 scratch space for the tokens, and for this many more slots in each
# segment. In one call those may double the batch's tokens, unless the segments are this few.
_SPARE_SLOTS = 128
_FEW_SEGMENTS = 1024


def why_not_on_device(q: Tensor) -> str | None:
    if not compat.is_cuda(q):
        return f"it needs CUDA tensors, and these are on {q.device}"
    return "it needs an NVIDIA GPU" if torch.version.hip else None


def _why_unsupported(call: AttentionCall, q: Tensor, v: Tensor) -> str | None:
    if reason := why_not_on_device(q):
        return reason
    if not compat.can_use_flash(q.device, q.dtype, _dim(q, v), bool(call.dropout)):
        return f"torch has no flash kernel for heads of {_dim(q, v)} in {q.dtype} here"
    if call.dropout and (name := compat.replacement_of_flash()):
        return f"{name} has no dropout"
    if call.has_window and not compat.flash_has_windows():
        return "this torch gives FA4 no window in the backward pass"
    return GAPS_IN_WINDOW if call.has_gaps_in_window else None


def _fits(call: AttentionCall, segments: int, tokens: int, max_seqlen: int) -> bool:
    most = max(_FEW_SEGMENTS, call.segments.total // _SPARE_SLOTS)
    return segments <= min(most, MAX_SEGMENTS)


def takes_whole(call: AttentionCall) -> bool:
    """Whether `forward` and `backward` may be given this batch in one call."""
    return is_one_call(call.segments, functools.partial(_fits, call))


def _dim(q: Tensor, v: Tensor) -> int:
    return round_up(max(q.shape[2], v.shape[2]), 8)


def _settings(call: AttentionCall) -> compat.FlashSettings:
    # At a max_seqlen of 1 the kernel takes a shortcut for decoding, which cannot train.
    queries = call.segments
    keys = call.segments.keys
    varlen = compat.Varlen(
        queries.cu_seqlens, keys.cu_seqlens, max(queries.max_seqlen, 2), max(keys.max_seqlen, 2)
    )
    window = (call.left, call.right) if call.has_window else (None, None)
    is_causal = call.is_causal and not call.has_window
    return compat.FlashSettings(varlen, call.dropout, is_causal, call.scale, *window)


def forward(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, with autograd, and the logs of the softmax's denominators."""
    dim = _dim(q, v)
    out, logsumexp = compat.flash_forward(_settings(call), *(aligned(x, dim) for x in (q, k, v)))
    return trimmed(out, v.shape[2]), logsumexp


def backward(call: AttentionCall, logsumexp: Tensor, *tensors: Tensor) -> list[Tensor]:
    """From `d_out, q, k, v, out` to the gradients of q, k and v, for a call without dropout."""
    _, q, k, v, _ = tensors
    widened = (aligned(x, _dim(q, v)) for x in tensors)
    gradients = compat.flash_backward(_settings(call), logsumexp, *widened)
    return [trimmed(d, x.shape[2]) for d, x in zip(gradients, (q, k, v), strict=True)]


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    fits = functools.partial(_fits, call)
    return attend_in_parts(lambda *part: forward(*part)[0], fits, call, q, k, v)


KERNEL = TorchKernel(_why_unsupported, _attend)
