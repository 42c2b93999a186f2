"""`scaled_dot_product_attention`, called once for each run of segments that have one length."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jaxpack._core.attention import in_window
from torch_bridge._interop import compat
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.kernel import AttentionCall, TorchKernel, repeat_heads
from torch_bridge._ops.attention.tiled import DEVICE_SCORES

# With up to this many queries a segment may hold its whole matrix of scores, or a mask.
MAX_UNFUSED_LENGTH = 512
# One kernel call costs about as much as gathering this many elements of q, k, v and the output.
_ELEMENTS_PER_CALL = 25_000
_MAX_MPS_LENGTH = 2048
_cudnn_lock = threading.Lock()


def in_best_order(segments: Segments, q: Tensor) -> Segments:
    """The segments sorted by length, if the calls that this saves outweigh moving them."""
    if segments.keys is not None or segments.blocks is not None:
        return segments
    saved_calls = len(segments.batches) - len(set(segments.lengths))
    return segments.by_length if saved_calls * _ELEMENTS_PER_CALL > q.numel() else segments


def _why_unsupported(call: AttentionCall, q: Tensor, v: Tensor) -> str | None:
    if call.seed is not None and q.is_cpu:
        return "its dropout draws from a generator that every thread shares"
    if call.segments.max_seqlen <= MAX_UNFUSED_LENGTH:
        return None
    # Gradient checkpointing runs a layer with gradients off and then on. Both must drop the same.
    trains = torch.is_grad_enabled() or bool(call.dropout)
    long = [shape for shape in call.segments.on_host.batches if shape[1] > MAX_UNFUSED_LENGTH]
    if q.is_mps and not trains and all(_suits_mps(q.shape[1], *shape) for shape in long):
        return None
    needs_mask = any(_needs_mask(call, queries, keys) for _, queries, keys in long)
    if q.shape[2] == v.shape[2] and not needs_mask and _is_fused(q, bool(call.dropout), trains):
        return None
    return "its memory would grow with the square of a segment's length"


def _is_fused(q: Tensor, dropout: bool, trains: bool) -> bool:
    if compat.is_cuda(q):
        return compat.can_use_efficient(q.device, q.dtype, q.shape[2], dropout)
    if q.is_xpu:
        return compat.sdpa_is_fused(q.device, q.dtype, q.shape[2], dropout, trains)
    return q.is_cpu and not dropout


def _suits_mps(heads: int, count: int, queries: int, keys: int) -> bool:
    """Apple's kernel has no backward pass, and may form all the scores of a call at once."""
    return queries <= _MAX_MPS_LENGTH and heads * count * queries * keys <= DEVICE_SCORES


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    attend = functools.partial(
        scaled_dot_product_attention, dropout_p=call.dropout, scale=call.scale
    )
    # With shared heads torch may form all the scores. Beside a long segment, a copy costs little.
    if q.shape[1] != k.shape[1] and q.is_cpu and call.segments.max_seqlen <= MAX_UNFUSED_LENGTH:
        attend = functools.partial(attend, enable_gqa=True)
    else:
        k = repeat_heads(k, q.shape[1])
        v = repeat_heads(v, q.shape[1])
    batches = call.segments.on_host.batches
    sizes = [count * queries for count, queries, _ in batches]
    key_sizes = [count * keys for count, _, keys in batches]
    # One split, where a slice for each batch would fill a whole gradient for each batch.
    q, k, v = map(_fused_layout, (q, k, v))
    parts = q.split_with_sizes(sizes), *(x.split_with_sizes(key_sizes) for x in (k, v))
    outputs = []
    start = 0
    with _without_cudnn() if compat.is_cuda(q) else contextlib.nullcontext():
        for shape, *qkv in zip(batches, *parts, strict=True):
            mask = _mask(call, start, *shape)
            query, key, value = (x.unflatten(0, (shape[0], -1)).transpose(1, 2) for x in qkv)
            out = attend(query, key, value, mask, is_causal=mask is None and call.is_causal)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
            start += len(outputs[-1])
    return torch.cat(outputs)


def _fused_layout(x: Tensor) -> Tensor:
    """A last stride other than 1 gets torch's quadratic kernel.

    With a stride of 0 between heads, its CUDA kernel can give the last query the first one's mask.
    """
    is_plain = x.stride(2) == 1 and x.stride(1) != 0
    return x if is_plain else x.clone(memory_format=torch.contiguous_format)


def _needs_mask(call: AttentionCall, queries: int, keys: int) -> bool:
    """The operator's own causal mask lines up the first query with the first key."""
    hides = any(side is not None and side < keys - 1 for side in (call.left, call.right or None))
    return hides or call.has_gaps_in_window or (call.is_causal and queries != keys)


def _mask(call: AttentionCall, start: int, count: int, queries: int, keys: int) -> Tensor | None:
    """Who sees whom in `count` segments from token `start`, if the operator needs to be told."""
    segments = call.segments
    if not _needs_mask(call, queries, keys):
        return None
    if call.has_gaps_in_window and segments.order is not None:
        slots = segments.order[start : start + count * keys].view(count, 1, keys)
    else:
        slots = torch.arange(keys, device=segments.device).view(1, 1, keys)
    rows = slots[..., keys - queries :, None]
    return cast(Tensor, in_window(rows, slots[..., None, :], call.left, call.right))


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN would build a plan for each new length. Its switch is the whole process's."""
    with _cudnn_lock:
        was_on = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_on)


KERNEL = TorchKernel(_why_unsupported, _attend)
