"""A prefix tree on a CPU, with no copy of a prefix's keys for each branch, and no mask.

The tokens come depth first, so the queries that see a run of keys lie in one stretch: that run and
all below it. A causal call serves each run, and the logsumexps say how to weigh the results.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_bridge._interop import compat
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.kernel import AttentionCall, TorchKernel, repeat_heads

Span = tuple[slice, slice]
"""The queries that see a run, and that run."""


def _why_unsupported(call: AttentionCall, q: Tensor, v: Tensor) -> str | None:
    if not (call.segments.on_host.is_tree and q.is_cpu) or compat.is_inside_torch_func():
        return "it runs prefix trees on a CPU, outside torch.func"
    if call.has_window or call.dropout or q.shape[2] != v.shape[2]:
        return "it takes no window, no dropout, and no values of another width than the keys"
    return None


def _spans(segments: Segments) -> list[Span]:
    assert segments.keys is not None
    spans: list[Span] = []
    # Each run above the one at hand: its slots, and how many keys its last token sees.
    above: list[tuple[slice, int]] = []
    start = 0
    for length, seen in zip([*segments.lengths, 0], [*segments.keys.lengths, 0], strict=True):
        while above and above[-1][1] > seen - length:
            run, _ = above.pop()
            spans.append((slice(run.start, start), run))
        above.append((slice(start, start + length), seen))
        start += length
    return spans


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


class _ByRun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spans: list[Span], scale: float, *qkv: Tensor) -> Tensor:
        q, k, v = qkv
        attend, _ = compat.cpu_flash_attention()
        out = q.new_zeros(q.shape, dtype=torch.promote_types(q.dtype, torch.float32))
        logsumexp = out.new_full(q.shape[:2], -torch.inf)
        for queries, keys in spans:
            inputs = map(_by_head, (q[queries], k[keys], v[keys]))
            part, added = (x[0].transpose(0, 1) for x in attend(*inputs, 0.0, True, scale=scale))
            logsumexp[queries] = total = logsumexp[queries].logaddexp(added)
            out[queries].lerp_(part.to(out.dtype), (added - total).exp()[..., None])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, logsumexp)
        ctx.spans = spans
        ctx.scale = scale
        # The caller may write to its result.
        return out.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp = ctx.saved_tensors
        _, pull = compat.cpu_flash_attention()
        d_out = d_out.contiguous()
        dq = torch.zeros_like(q, dtype=logsumexp.dtype)
        dk, dv = map(torch.empty_like, (k, v))
        for queries, keys in ctx.spans:
            arrays = d_out[queries], q[queries], k[keys], v[keys], out[queries], logsumexp[queries]
            found = pull(*map(_by_head, arrays), 0.0, True, scale=ctx.scale)
            added, dk[keys], dv[keys] = (x[0].transpose(0, 1) for x in found)
            dq[queries] += added
        return None, None, dq.to(q.dtype), dk, dv


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    qkv = (repeat_heads(x, q.shape[1]).contiguous() for x in (q, k, v))
    return _ByRun.apply(_spans(call.segments.on_host), call.scale, *qkv)


KERNEL = TorchKernel(_why_unsupported, _attend, takes_tree=True)
