"""torch's memory-efficient attention on CUDA, for what flash cannot take, such as float32.

Given `cu_seqlens`, this kernel has only causal windows, and its backward pass draws another
dropout mask than its forward pass. For those calls it gets padded tiles instead, still in one call.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from jaxpack._core.sizes import INT32_MAX, round_up
from torch_bridge._interop import compat
from torch_bridge._ops.attention.flash import MAX_SEGMENTS, why_not_on_device
from torch_bridge._ops.attention.kernel import (
    AttentionCall,
    TorchKernel,
    aligned,
    repeat_heads,
    trimmed,
)
from torch_bridge._ops.attention.parts import attend_in_parts
from torch_bridge._ops.attention.tiles import take
from torch_bridge._ops.moves import scatter_rows

_SMALLEST_TILE = 128
# The kernel keeps scratch space for each sequence as if it were the longest. In one call that may
# come to this many times the tokens, or to this many slots, whichever is more.
_MOST_PADDING = 8
_FEW_SLOTS = 1 << 17


def _takes_cu_seqlens(call: AttentionCall) -> bool:
    return not (call.dropout or call.has_gaps_in_window or (call.has_window and not call.is_causal))


def _tile_size(call: AttentionCall, max_seqlen: int) -> int:
    """A whole segment, unless a window makes smaller tiles cheaper."""
    if _takes_cu_seqlens(call) or call.left is None or call.right is None:
        return max_seqlen
    return min(max_seqlen, max(_SMALLEST_TILE, call.left + call.right))


def _fits_one_call(
    call: AttentionCall, heads: int, segments: int, tokens: int, max_seqlen: int
) -> bool:
    size = _tile_size(call, max_seqlen)
    tiles = segments if size == max_seqlen else segments + tokens // size
    # The kernel's dropout counts the scores in 32 bits.
    scores = tiles * heads * size * round_up(min(2 * size, max_seqlen), 16) if call.dropout else 0
    is_small = tiles * size <= max(_MOST_PADDING * tokens, _FEW_SLOTS)
    return is_small and tiles <= MAX_SEGMENTS and scores <= INT32_MAX


def _why_unsupported(call: AttentionCall, q: Tensor, v: Tensor) -> str | None:
    if reason := why_not_on_device(q):
        return reason
    if not compat.can_use_efficient(q.device, q.dtype, round_up(q.shape[2], 8), bool(call.dropout)):
        return f"torch has no memory-efficient kernel for {q.dtype} here"
    if call.segments.has_other_keys and (call.dropout or call.has_window):
        return "it has no dropout or window where queries and keys differ"
    max_seqlen = call.segments.max_seqlen
    if not _fits_one_call(call, q.shape[1], 1, max_seqlen, max_seqlen):
        return f"its dropout cannot count the scores of {max_seqlen} tokens in 32 bits"
    return None


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = q.shape[1]
    widened = (aligned(repeat_heads(x, heads), round_up(x.shape[2], 8)) for x in (q, k, v))
    attend = _by_cu_seqlens if _takes_cu_seqlens(call) else _by_tiles
    fits = functools.partial(_fits_one_call, call, heads)
    return trimmed(attend_in_parts(attend, fits, call, *widened), v.shape[2])


def _by_cu_seqlens(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries = call.segments
    keys = call.segments.keys
    settings = compat.EfficientSettings(
        call.scale,
        call.is_causal * (2 if queries.has_other_keys else 1),
        varlen=compat.Varlen(
            queries.cu_seqlens, keys.cu_seqlens, queries.max_seqlen, keys.max_seqlen
        ),
        window=None if call.left is None else call.left + 1,
    )
    return _Efficient.apply(settings, q[None], k[None], v[None])[0].squeeze(0)


def _by_tiles(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Without a window a tile is a whole segment, and the kernel's own causal mask serves.
    is_causal = call.is_causal and not call.has_window
    size = _tile_size(call, call.segments.max_seqlen)
    tiles = call.segments.tiles(size, call.left, None if is_causal else call.right)
    grid = tiles.grid(multiple=16)
    bias = None
    if not is_causal:
        bias = q.new_zeros(grid.hidden.shape).masked_fill_(grid.hidden, -torch.inf)
        bias = bias[:, None].expand(-1, q.shape[1], grid.queries.shape[1], -1)
    settings = compat.EfficientSettings(call.scale, int(is_causal), call.dropout, bias)
    out = _Efficient.apply(settings, take(q, grid.queries), take(k, grid.keys), take(v, grid.keys))
    targets = grid.queries.masked_fill(grid.repeated, len(q))
    return scatter_rows(out[0].flatten(0, 1), targets.flatten(), (len(q),))


class _Efficient(torch.autograd.Function):
    """torch's own derivative of this operator leaves out the window."""

    @staticmethod
    def forward(settings: compat.EfficientSettings, *qkv: Tensor) -> tuple[Tensor, ...]:
        return compat.efficient_forward(settings, *qkv)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        settings, *qkv = inputs
        # As a saved tensor, the bias is freed under gradient checkpointing.
        ctx.settings = settings._replace(bias=None)
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(settings.bias, *qkv, *results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return None, None, None, None
        bias, *saved = ctx.saved_tensors
        d_out = aligned(d_out, d_out.shape[-1])
        return None, *compat.efficient_backward(ctx.settings._replace(bias=bias), d_out, *saved)


KERNEL = TorchKernel(_why_unsupported, _attend)
