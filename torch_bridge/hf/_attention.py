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

    def __init__(self, places: Places, mask: object, groups: Groups | None = None) -> None:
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
    notes = [x for x in given if isinstance(x, PadAgain)]
    if not notes:
        return usual(mixer, *args, **kwargs)
    places = notes[0].places
    hidden = args[0] if args else kwargs["hidden_states"]
    if (
        not torch.compiler.is_compiling()
        and (groups := notes[0].groups)
        and _may_split(hidden, args, kwargs)
    ):
        return _in_groups(functools.partial(usual, mixer), groups, hidden, args, kwargs)
    grid = places.spread(hidden)

    def padded(x: object) -> object:
        if isinstance(x, PadAgain):
            return x.mask
        # Such as a residual that the module adds.
        if isinstance(x, Tensor) and x.ndim == 3 and x.dtype == hidden.dtype:
            return grid if x is hidden else places.spread(x) if x.shape == hidden.shape else x
        return x

    output = usual(mixer, *map(padded, args), **{name: padded(x) for name, x in kwargs.items()})
    if isinstance(output, Tensor):
        return places.take(output)
    return type(output)([places.take(output[0]), *output[1:]])


def _may_split(hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether nothing else that the module is given can depend on the rows or the columns."""
    others = (x for x in (*args, *kwargs.values()) if x is not hidden)
    return all(isinstance(x, PadAgain | None) or is_option(x) for x in others)


def _in_groups(
    mix: Callable[..., Any],
    groups: Groups,
    hidden: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    parts = groups.places.spread(hidden).squeeze(0).split([mask.numel() for mask in groups.masks])
    outputs = []
    for part, mask in zip(parts, groups.masks, strict=True):
        own = functools.partial(_for_group, hidden, part.unflatten(0, mask.shape), mask)
        output = mix(*map(own, args), **{name: own(x) for name, x in kwargs.items()})
        outputs.append((output if isinstance(output, Tensor) else output[0]).flatten(0, 1))
    joined = groups.places.take(torch.cat(outputs)[None])
    return joined if isinstance(output, Tensor) else type(output)([joined, *output[1:]])


def _for_group(hidden: Tensor, grid: Tensor, mask: Tensor, x: object) -> object:
    return grid if x is hidden else mask if isinstance(x, PadAgain) else x
