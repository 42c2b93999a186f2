"""What travels down a packed layer in place of its mask, and the two kinds of module that read it.

Being an argument, it is still there when gradient checkpointing reruns the layer, and
`torch.compile` traces it like any other.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jaxpack._core.shared_layout import Branches
from torch_bridge._ops.attention.api import segment_attention
from torch_bridge.hf._groups import Groups
from torch_bridge.hf._inputs import is_option
from torch_bridge.hf._places import Places


class BySegment:
    """Has the attention function work within each sequence. The ids stay on the CPU."""

    def __init__(
        self, ids: Tensor | Branches[Tensor], causal: bool, window: tuple[int, int] | None
    ) -> None:
        self.ids, self.causal, self.window = ids, causal, window


class PadAgain:
    """Has a module that mixes tokens work on the padded grid, under the model's own `mask`."""

    def __init__(self, places: Places, mask: object, groups: Groups | None) -> None:
        self.places, self.mask, self.groups = places, mask, groups


def look_up_attention(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The handler of `AttentionInterface.get_interface`."""
    return functools.partial(_attend, usual(*args, **kwargs))


def _attend(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    if not isinstance(mask, BySegment):
        return usual(*args, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise ValueError(
            f"{type(args[0]).__name__} is given a position_bias, which packed attention does not "
            "apply. Run this model padded."
        )
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in args[1:4])
    out = segment_attention(
        *(q, k, v, mask.ids),
        causal=mask.causal,
        window=mask.window,
        scale=kwargs.get("scaling"),
        soft_cap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        dropout=kwargs.get("dropout", 0.0),
    )
    return out[None], None


def pad_again(usual: Callable[..., Any], mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The handler of a module that mixes tokens."""
    given = [*args, *kwargs.values()]
    note = next((x for x in given if isinstance(x, PadAgain)), None)
    if note is None:
        return usual(mixer, *args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]

    def mix(grid: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """The states that the module makes of `grid`, and its whole output."""

        def padded(x: object) -> object:
            if isinstance(x, PadAgain):
                return x.mask if mask is None else mask
            if x is hidden:
                return grid
            # Such as a residual that the module adds.
            if isinstance(x, Tensor) and x.dtype == hidden.dtype and x.shape == hidden.shape:
                return note.places.spread(x)
            return x

        output = usual(mixer, *map(padded, args), **{k: padded(x) for k, x in kwargs.items()})
        return output if isinstance(output, Tensor) else output[0], output

    groups = None if torch.compiler.is_compiling() else note.groups
    # The rows can be split only if nothing else that the module gets depends on them.
    if groups and all(x is hidden or isinstance(x, PadAgain | None) or is_option(x) for x in given):
        places, flat = groups.places, []
        parts = places.spread(hidden).squeeze(0).split([mask.numel() for mask in groups.masks])
        for part, mask in zip(parts, groups.masks, strict=True):
            states, output = mix(part.unflatten(0, mask.shape), mask)
            flat.append(states.flatten(0, 1))
        states = torch.cat(flat)[None]
    else:
        places = note.places
        states, output = mix(places.spread(hidden))
    packed = places.take(states)
    return packed if isinstance(output, Tensor) else type(output)([packed, *output[1:]])
