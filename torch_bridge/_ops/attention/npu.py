"""Ascend's `npu_fusion_attention` in the TND layout: its limits, its arguments, and the call."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from jaxpack._core.attention import Window
from jaxpack._core.runtime.extras import require
from torch_bridge._interop import compat
from torch_bridge._ops.attention.kernel import GAPS_IN_WINDOW, AttentionCall, TorchKernel
from torch_bridge._ops.attention.parts import attend_in_parts

# The documentation says "1K" and "1M". These are the smaller readings of both.
MAX_SEQUENCES = 1000
MAX_TOKENS = 1_000_000
_MAX_HEADS = 256
# CANN 8.2 and later, so every one that goes with a supported torch_npu.
_MAX_DIM = 768
_MASK_SIDE = 2048
_FULL = 0
_CAUSAL = 3
_BAND = 4


def _why_unsupported(call: AttentionCall, q: Tensor, v: Tensor) -> str | None:
    if q.device.type != "npu":
        return f"it needs npu tensors, and these are on {q.device}"
    torch_npu = require("torch_npu", "npu")
    if not _has_kernel(torch_npu.npu.get_soc_version()):
        return "it needs an Atlas A2, an Atlas A3 or a later chip"
    if call.sinks is not None and not compat.npu_has_sinks(torch_npu):
        return "its sinks need CANN 8.5 or later, and a torch_npu made for that"
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it needs float16, bfloat16 or float32, got {q.dtype}"
    if q.shape[1] > _MAX_HEADS or q.shape[2] > _MAX_DIM:
        return f"it takes at most {_MAX_HEADS} heads, each up to {_MAX_DIM} wide"
    if v.shape[2] > q.shape[2]:
        return "it takes no values that are wider than the keys"
    if max(call.segments.max_seqlen, call.segments.keys.max_seqlen) > MAX_TOKENS:
        return f"it takes at most {MAX_TOKENS} tokens in a sequence"
    return GAPS_IN_WINDOW if call.has_gaps_in_window else None


def _has_kernel(chip: int) -> bool:
    """torch_npu numbers the first 910 from 100, 310P from 200, A2 220, 310B 240 and A3 250."""
    return 220 <= chip < 240 or chip >= 250


def arguments(
    lengths: list[int], key_lengths: list[int], window: Window, device: torch.device
) -> dict[str, Any]:
    """Both the causal and the band mode line up the last query with the last key."""
    found: dict[str, Any] = {
        "input_layout": "TND",
        "actual_seq_qlen": list(itertools.accumulate(lengths)),
        "actual_seq_kvlen": list(itertools.accumulate(key_lengths)),
        "sparse_mode": _FULL,
    }
    if window != (None, None):
        found.update(atten_mask=_hidden_triangle(device), sparse_mode=_CAUSAL)
        if window != (None, 0):
            max_seqlen = max(key_lengths)
            left, right = (max_seqlen if side is None else min(side, max_seqlen) for side in window)
            found.update(sparse_mode=_BAND, pre_tockens=left, next_tockens=right)
    return found


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend_in_parts(_one_call, _fits, call, q, k, v)


def _fits(segments: int, tokens: int, max_seqlen: int) -> bool:
    return segments <= MAX_SEQUENCES and tokens <= MAX_TOKENS


def _one_call(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    window = call.left, call.right
    options = arguments(call.segments.lengths, call.segments.keys.lengths, window, q.device)
    options.update(scale=call.scale, keep_prob=1 - call.dropout)
    if call.sinks is not None:
        options.update(sink=call.sinks.float().contiguous())
    kernel = require("torch_npu", "npu").npu_fusion_attention
    return kernel(*(x.contiguous() for x in (q, k, v)), q.shape[1], **options)[0]


@functools.cache
def _hidden_triangle(device: torch.device) -> Tensor:
    """The kernel's compressed mask, the same for every length. True means hidden."""
    # A tensor cached under inference_mode could never be saved for a later backward pass.
    with torch.inference_mode(False):
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu").triu(1).to(device)


KERNEL = TorchKernel(_why_unsupported, _attend, extras=("sinks",))
