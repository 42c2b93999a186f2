"""`segment_attention`."""

import torch
from torch import Tensor

from jaxpack._core.attention import (
    check_attention_shapes,
    check_sinks,
    make_mask,
    read_dropout,
    read_soft_cap,
)
from jaxpack._core.checks import check_choice
from jaxpack._core.shared_layout import PrefixTree
from torch_bridge._interop import compat
from torch_bridge._interop.operators import on_values
from torch_bridge._ops.arrays import tensor
from torch_bridge._ops.attention import compiled
from torch_bridge._ops.attention.choice import KERNELS, Implementation, attend
from torch_bridge._ops.attention.kernel import AttentionOptions
from torch_bridge._ops.attention.known_ids import segments_of
from torch_bridge._ops.segments import read_ids


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segment_ids: Tensor | PrefixTree[Tensor],
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | Tensor | None = None,
    key_segment_ids: Tensor | None = None,
    block_ids: Tensor | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    implementation: Implementation | None = None,
) -> Tensor:
    """Attention in which a token sees only its own segment. Filler gives zeros.

    On CUDA and on Ascend it is one fused call, except with `block_ids`, `soft_cap`, or on CUDA
    `sinks`. It works under `torch.compile(fullgraph=True)`.

    >>> v = torch.tensor([2.0, 4.0, 10.0]).view(3, 1, 1)
    >>> segment_attention(0 * v, 0 * v, v, torch.tensor([1, 1, 2])).flatten()
    tensor([ 3.,  3., 10.])

    Args:
        q: `(*rows, tokens, heads, dim)`.
        k: `(*rows, key_tokens, key_heads, dim)`, where `key_heads` divides `heads`.
        v: `(*rows, key_tokens, key_heads, value_dim)`.
        segment_ids: `(*rows, tokens)` integers, 0 or below on filler. Or a `SharedLayout` or its
            `branches`, with `causal`. The call does not wait for the device if all ids are on the
            CPU, or on CUDA and come from a plan.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own. On branches it
            counts positions.
        scale: multiplies the scores; `dim ** -0.5` by default. A tensor of one element gets a
            gradient.
        key_segment_ids: `(*rows, key_tokens)`, for cross-attention to another packed buffer. A
            query whose segment has no key gives zeros.
        block_ids: `(*rows, tokens)`. Tokens of one segment that have the same positive id
            see each other both ways, but no further to the left than `window` allows.
        soft_cap: the scaled scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks: `(heads,)` logits that join the softmax's denominator. They get a gradient.
        dropout: the chance that each attention weight is dropped.
        implementation: `"varlen"` insists on a fused CUDA kernel, `"npu"` on Ascend's, and
            `"sdpa"` uses neither. By default the first of these that can run is taken.

    Returns:
        `(*rows, tokens, heads, value_dim)`, in the dtype of the inputs or of autocast.

    Raises:
        ValueError: if the shapes or the options do not fit together, or the named implementation
            cannot run.
        TypeError: if `q` does not hold floats, or `segment_ids` integers.
    """
    q = tensor("q", q)
    k = tensor("k", k)
    v = tensor("v", v)
    mask = make_mask(read_ids, segment_ids, key_segment_ids, block_ids, causal, window)
    check_attention_shapes(q, k, v, mask.ids, mask.key_ids)
    if not q.is_floating_point():
        raise TypeError(f"q, k and v must be floats, got dtype {q.dtype}.")
    check_choice("implementation", implementation, tuple(KERNELS))
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must be one number, got shape {tuple(scale.shape)}.")
        # The kernels take a plain number, which would lose the derivative.
        q = q * scale.reshape(())
        scale = 1.0
    if sinks is not None:
        check_sinks(sinks := tensor("sinks", sinks).to(q.device), q)
    scale = None if scale is None else float(scale)
    options = AttentionOptions(
        *mask.window, scale, read_dropout(dropout), read_soft_cap(soft_cap), sinks
    )
    ids = mask.ids, mask.key_ids, mask.last_ids, mask.block_ids
    flat = in_one_dtype(*(x.flatten(0, -3) for x in (q, k, v)))
    if torch.compiler.is_compiling():
        out = compiled.attend(*flat, ids, options, implementation)
    else:
        segments = on_values(segments_of, *ids)
        out = attend(*flat, segments, options, implementation).contiguous()
        if compat.is_cuda(out) and out.requires_grad and sum(segments.lengths) == segments.tokens:
            # The kernel keeps its output for the backward pass, and callers may write to theirs.
            out = out.clone()
    return out.view(*q.shape[:-1], v.shape[-1])


def in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The widest of the three dtypes, or autocast's where that is on."""
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    device = q.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)
