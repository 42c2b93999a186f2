"""Ascend NPUs. Importing this does not import `torch_npu`.

`segment_attention` calls `npu_fusion_attention` with at most 1,000 sequences and 1,000,000 tokens
at a time. In these cases it uses torch's ordinary attention, or raises with `implementation="npu"`:

- The chip lacks the kernel, as the first Ascend 910 and the 310 series do.
- There are over 256 heads, a head is wider than 768, or the values are wider than the keys.
- One sequence alone is past the limit of tokens.
- There is a window, and a segment's tokens are not adjacent.
- The call has `block_ids` or `soft_cap`, or `sinks` with a CANN or `torch_npu` from before 8.5.

The kernel keeps its output for the backward pass, so do not write to that in place while training.
Full attention is `sparse_mode` 0. Causal attention is 3 and a window 4, both with the 2048 x 2048
upper triangle as `atten_mask`, where true means hidden.
"""

from typing import Any

from torch import Tensor

from jaxpack._core.attention import read_window
from jaxpack._core.layout import Layout
from torch_bridge._ops.attention import npu
from torch_bridge._ops.packing import check_tensor_layout

__all__ = ["fusion_attention_args"]


def fusion_attention_args(
    layout: Layout[Tensor], *, causal: bool = False, window: tuple[int, int] | None = None
) -> dict[str, Any]:
    """The arguments that run Ascend's fused attention on a packed buffer.

    The kernel's own `scale` defaults to 1, so pass one. It must be given exactly the layout's
    `capacity` tokens, so a tail of filler is one more sequence. Its output on filler is not zero.

    >>> from torch_bridge import plan
    >>> fusion_attention_args(plan([[1, 0, 0], [1, 1, 1]]))["actual_seq_qlen"]
    [1, 4]

    Args:
        layout: the result of `torch_bridge.plan`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own.

    Returns:
        The keywords for `torch_npu.npu_fusion_attention(q, k, v, heads, scale=..., **this)`.

    Raises:
        ValueError: if the kernel would attend to alignment filler, or the layout is past its
            limits. `segment_attention` handles both.
    """
    check_tensor_layout(layout)
    sides = read_window(window, causal)
    offsets = layout.cu_seqlens_padded.tolist()
    if sides[1] != 0 and offsets != layout.cu_seqlens.tolist():
        raise ValueError(
            "this layout has alignment filler, which the kernel would attend to when "
            "causal=False. Plan with align=1, or use torch_bridge.segment_attention."
        )
    ends = [*offsets[1:], layout.capacity]
    lengths = [end - start for start, end in zip(offsets, ends, strict=True) if end > start]
    if not 1 <= len(lengths) <= npu.MAX_SEQUENCES or layout.capacity > npu.MAX_TOKENS:
        raise ValueError(
            f"npu_fusion_attention takes 1 to {npu.MAX_SEQUENCES} sequences and at most "
            f"{npu.MAX_TOKENS} tokens, but the layout has {len(lengths)} and "
            f"{layout.capacity}. Use torch_bridge.segment_attention, which splits the batch."
        )
    return npu.arguments(lengths, lengths, sides, layout.indices.device)
