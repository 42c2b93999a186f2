"""What an attention kernel is given, and what it provides.

A kernel gets q, k and v as `(tokens, heads, dim)`, in one dtype, holding one segment after another
and no filler. There is at least one token. k and v may have fewer heads. Their segments may also
have other lengths than q's, and then a causal mask or a window lines up their ends.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_bridge._ops.attention.placed import PlacedSegments


class AttentionOptions(NamedTuple):
    """What the caller asked for. A query sees `left` and `right` slots around it; `None` is all."""

    left: int | None
    right: int | None
    scale: float | None
    dropout: float
    soft_cap: float | None = None
    sinks: Tensor | None = None
    seed: int | None = None
    """Makes dropout repeatable, for a backward pass that runs the kernel again."""


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """`AttentionOptions` for one batch. A side of the window that hides nothing in it is `None`."""

    segments: PlacedSegments
    left: int | None
    right: int | None
    scale: float
    dropout: float
    soft_cap: float | None
    sinks: Tensor | None
    seed: int | None

    @classmethod
    def of(cls, segments: PlacedSegments, options: AttentionOptions, dim: int) -> "AttentionCall":
        span = segments.keys.max_seqlen if segments.adjacent else segments.tokens
        left, right = (None if side and side >= span - 1 else side for side in options[:2])
        scale = dim**-0.5 if options.scale is None else options.scale
        return cls(segments, left, right, scale, *options[3:])

    @property
    def is_causal(self) -> bool:
        return self.right == 0

    @property
    def has_window(self) -> bool:
        return self.left is not None or bool(self.right)

    @property
    def has_gaps_in_window(self) -> bool:
        """A window counts slots. Once the gaps are closed, counting tokens gives another one."""
        return self.has_window and not self.segments.adjacent

    @property
    def extras(self) -> list[str]:
        """The options of this call that only some kernels have."""
        blocks = None if self.right is None else self.segments.blocks
        asked = {"block_ids": blocks, "soft_cap": self.soft_cap, "sinks": self.sinks}
        return [name for name, value in asked.items() if value is not None]


Attend = Callable[[AttentionCall, Tensor, Tensor, Tensor], Tensor]
GAPS_IN_WINDOW = "it cannot apply a window to segments whose tokens are not adjacent"


class TorchKernel(NamedTuple):
    why_unsupported: Callable[[AttentionCall, Tensor, Tensor], str | None]
    """`(call, q, v) ->` why the kernel cannot run this call, or `None` if it can."""
    attend: Attend
    """`(call, q, k, v) -> out`, with autograd."""
    extras: tuple[str, ...] = ()
    """Which of a call's `extras` it takes."""
    takes_tree: bool = False
    """Whether it gets k and v in the queries' order, with a shared prefix only once."""


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values with one head for each query head, for a kernel that cannot share them."""
    if x.shape[1] == heads:
        return x
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


def aligned(x: Tensor, dim: int) -> Tensor:
    """`x` as CUDA's kernels read it, 8 elements at a time: `dim` wide, with zeros at the end."""
    if x.shape[-1] != dim:
        x = torch.nn.functional.pad(x, (0, dim - x.shape[-1]))
    *strides, last = x.stride()
    if last != 1 or any(step % 8 for step in (*strides, x.storage_offset())):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def trimmed(x: Tensor, dim: int) -> Tensor:
    """Undo `aligned`. A slice that cuts nothing would still cost a copy in the backward pass."""
    return x if x.shape[-1] == dim else x[..., :dim]
