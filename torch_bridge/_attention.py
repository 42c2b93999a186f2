"""Attention within segments, by torch's own kernels."""

import itertools
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jaxpack._attention.shapes import check_attention_shapes
from jaxpack._boundaries import check_choice, read_window, within_reach
from jaxpack._groups import Segments
from torch_bridge import _fusion
from torch_bridge._exchange import from_host, to_host
from torch_bridge._moves import spread_rows
from torch_bridge._segments import read_ids
from torch_bridge._tensors import tensor

Implementation = Literal["sdpa", "varlen", "npu"]

# One kernel call costs about as much as gathering this many elements of q, k, v and the output.
_ELEMENTS_PER_CALL = 25_000


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segment_ids: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    implementation: Implementation | None = None,
) -> Tensor:
    """As `jaxpack.segment_attention`, with autograd and attention `dropout`.

    `implementation` is `"sdpa"` (one call for each length), `"npu"` (Ascend's fused kernel, the
    default on `npu` tensors) or `"varlen"` (torch's variable-length CUDA kernel, by name only).
    Under `torch.compile` the call is a graph break.

    >>> v = torch.tensor([2.0, 4.0, 10.0]).view(3, 1, 1)
    >>> segment_attention(0 * v, 0 * v, v, torch.tensor([1, 1, 2])).flatten()
    tensor([ 3.,  3., 10.])
    """
    options: Any = {"causal": causal, "window": window, "scale": scale, "dropout": dropout}
    run = torch.compiler.disable(_by_ids) if torch.compiler.is_compiling() else _by_ids
    return run(q, k, v, segment_ids, implementation=implementation, **options)


def _by_ids(q: Tensor, k: Tensor, v: Tensor, segment_ids: Tensor, **options: Any) -> Tensor:
    q, k, v, ids = tensor("q", q), tensor("k", k), tensor("v", v), read_ids(segment_ids)
    check_attention_shapes(q, k, v, ids)
    if not q.is_floating_point():
        raise TypeError(f"q, k and v must be floats, got dtype {q.dtype}.")
    flat_q, flat_k, flat_v = (x.flatten(0, -3) for x in (q, k, v))
    out = attend(flat_q, flat_k, flat_v, Segments.from_ids(to_host(ids)), **options)
    return out.view(*q.shape[:-1], v.shape[-1])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    implementation: Implementation | None = None,
) -> Tensor:
    """Attention on `(tokens, heads, dim)`, for callers that reuse `segments` in every layer."""
    reach = read_window(window, causal)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    if (
        q.device.type != "meta"
        and torch.is_autocast_enabled(q.device.type)
        and dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    kernel = _choose(implementation, q, v, segments, window, dropout)
    if kernel is _sdpa:
        saved_calls = len(segments.batches) - len(set(segments.lengths))
        if saved_calls * _ELEMENTS_PER_CALL > q.numel():
            segments = segments.by_length
    total = sum(segments.lengths)
    if not total:
        nothing = (q[:0].sum() + k[:0].sum() + v[:0].sum()).to(dtype)
        return nothing + q.new_zeros(*q.shape[:-1], v.shape[-1])
    if segments.order is not None:
        order = from_host(segments.order, q)
        q, k, v = (x.index_select(0, order) for x in (q, k, v))
        return spread_rows(
            kernel(q, k, v, segments, reach, scale, dropout), order, (segments.tokens,)
        )
    if total == segments.tokens:
        return kernel(q, k, v, segments, reach, scale, dropout)
    out = kernel(q[:total], k[:total], v[:total], segments, reach, scale, dropout)
    return torch.cat([out, out.new_zeros(segments.tokens - total, *out.shape[1:])])


def _choose(
    name: Any, q: Tensor, v: Tensor, segments: Segments, window: Any, dropout: float
) -> Any:
    check_choice("implementation", name, (None, "sdpa", "varlen", "npu"))
    if name == "sdpa" or (name is None and q.device.type != "npu"):
        return _sdpa
    obstacle = (
        _varlen_obstacle(q, v, dropout) if name == "varlen" else _fusion.obstacle(q, v, segments)
    )
    if window is not None and not segments.adjacent:
        obstacle = "it cannot apply a window to segments whose tokens are not adjacent"
    if obstacle is None:
        return _varlen if name == "varlen" else _fusion.attend
    if name is None:
        return _sdpa
    raise ValueError(f'implementation="{name}" cannot run here: {obstacle}. Use "sdpa".')


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, reach: Any, scale: float, dropout: float
) -> Tensor:
    left, right = reach
    grouped: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    if grouped and torch.__version__ < "2.5":
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        grouped = {}
    sizes = [count * length for count, length in segments.batches]
    # One split, where a slice for each batch would fill a whole gradient for each batch.
    pieces = zip(*(x.split_with_sizes(sizes) for x in (q, k, v)), strict=True)
    outputs, start = [], 0
    for (count, length), qkv in zip(segments.batches, pieces, strict=True):
        slots = np.arange(length)[None]
        if not segments.adjacent and segments.order is not None:
            slots = segments.order[start : start + count * length].reshape(count, length)
        span = length - 1 if segments.adjacent else segments.tokens
        is_plain = (left is None or left >= span) and (not right or right >= span)
        mask = None
        if not is_plain:
            on_device = from_host(slots, q)[:, None]
            mask = within_reach(on_device[..., None], on_device[..., None, :], left, right)
        query, key, value = (x.unflatten(0, (count, length)).transpose(1, 2) for x in qkv)
        out = scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=is_plain and right == 0,
            scale=scale,
            **grouped,
        )
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        start += count * length
    return torch.cat(outputs)


def _varlen_obstacle(q: Tensor, v: Tensor, dropout: float) -> str | None:
    if not q.is_cuda:
        return f"it needs CUDA tensors, and these are on {q.device}"
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, got {q.dtype}"
    if q.shape[-1] != v.shape[-1] or q.shape[-1] % 8 or q.shape[-1] > 256:
        return "it needs one head dim, a multiple of 8 up to 256"
    return "it has no dropout" if dropout else None


def _varlen(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, reach: Any, scale: float, dropout: float
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    ends = [0, *itertools.accumulate(segments.lengths)]
    offsets, longest = torch.tensor(ends, dtype=torch.int32, device=q.device), max(segments.lengths)
    left, right = (-1 if side is None else side for side in reach)
    out: Any = varlen_attn(
        *(q, k, v, offsets, offsets, longest, longest),
        scale=scale,
        window_size=(left, right),
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return out
