"""Ascend's `npu_fusion_attention` in the TND layout: its limits, its arguments, and the call."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jaxpack._core.extras import require
from jaxpack._core.sight import Reach
from torch_bridge._ops.attention.kernel import GAPS_IN_WINDOW, Call, Kernel

# The documentation says "1K" and "1M". These are the smaller readings of both.
MAX_SEQUENCES = 1000
MAX_TOKENS = 1_000_000
_MAX_HEADS = 256
_MAX_DIM = 768
_MASK_SIDE = 2048
_FULL, _CAUSAL, _BAND = 0, 3, 4


def _obstacle(call: Call, q: Tensor, v: Tensor) -> str | None:
    if q.device.type != "npu":
        return f"it needs npu tensors, and these are on {q.device}"
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it needs float16, bfloat16 or float32, got {q.dtype}"
    if q.shape[1] > _MAX_HEADS or q.shape[2] > _MAX_DIM or q.shape[2] != v.shape[2]:
        return f"it takes at most {_MAX_HEADS} heads, of one dim up to {_MAX_DIM}"
    if max(call.segments.longest, call.segments.keys.longest) > MAX_TOKENS:
        return f"it takes at most {MAX_TOKENS} tokens in a sequence"
    return GAPS_IN_WINDOW if call.has_gaps_in_window else None


def arguments(
    lengths: list[int], key_lengths: list[int], reach: Reach, device: torch.device
) -> dict[str, Any]:
    """Both the causal and the band mode line up the last query with the last key."""
    found: dict[str, Any] = {
        "input_layout": "TND",
        "actual_seq_qlen": list(itertools.accumulate(lengths)),
        "actual_seq_kvlen": list(itertools.accumulate(key_lengths)),
        "sparse_mode": _FULL,
    }
    if reach != (None, None):
        found.update(atten_mask=_hidden_triangle(device), sparse_mode=_CAUSAL)
        if reach != (None, 0):
            longest = max(key_lengths)
            left, right = (longest if side is None else min(side, longest) for side in reach)
            found.update(sparse_mode=_BAND, pre_tockens=left, next_tockens=right)
    return found


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    kernel = require("torch_npu", "npu").npu_fusion_attention
    queries, keys = call.segments.lengths, call.segments.keys.lengths
    parts = list(_within_limits(list(map(max, queries, keys))))
    sizes, key_sizes = ([sum(lengths[part]) for part in parts] for lengths in (queries, keys))
    pieces = q.split_with_sizes(sizes), *(x.split_with_sizes(key_sizes) for x in (k, v))
    outputs = []
    for part, *qkv in zip(parts, *pieces, strict=True):
        options = arguments(queries[part], keys[part], (call.left, call.right), q.device)
        options.update(scale=call.scale, keep_prob=1 - call.dropout)
        outputs.append(kernel(*(x.contiguous() for x in qkv), q.shape[1], **options)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _within_limits(lengths: list[int]) -> Iterator[slice]:
    start = tokens = 0
    for at, length in enumerate(lengths):
        if at - start == MAX_SEQUENCES or tokens + length > MAX_TOKENS:
            yield slice(start, at)
            start, tokens = at, 0
        tokens += length
    yield slice(start, None)


@functools.cache
def _hidden_triangle(device: torch.device) -> Tensor:
    """The kernel's compressed mask, the same for every length. True means hidden."""
    # A tensor cached under inference_mode could never be saved for a later backward pass.
    with torch.inference_mode(False):
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu").triu(1).to(device)


KERNEL = Kernel(_obstacle, _attend)
