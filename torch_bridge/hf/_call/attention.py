"""What travels down a packed layer in place of its mask, and how a module that mixes tokens acts.

Being an argument, it is still there when gradient checkpointing reruns the layer, and
`torch.compile` traces it like any other.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jaxpack._core.shared_layout import Branches
from torch_bridge._ops.attention.api import segment_attention
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf import _compat
from torch_bridge.hf._call.groups import RowGroups
from torch_bridge.hf._call.inputs import is_option
from torch_bridge.hf._call.rows import (
    AnyLayout,
    to_grid,
    to_row,
)
from torch_bridge.hf._patches import route

ATTENTION = "jaxpack"
"""The name of `attend` in transformers' `AttentionInterface`."""

IN_PACKED_LAYER = "in a packed layer"
"""The key of a route that is set while a layer works on one packed row."""


class PackedMask:
    """`lease` keeps the mixers patched for as long as a checkpoint may rerun the layer."""

    lease: object


class BySegment(PackedMask):
    """Has the attention function work within each sequence. The ids stay on the CPU."""

    def __init__(
        self,
        ids: Tensor | Branches[Tensor],
        causal: bool,
        window: tuple[int, int] | None,
        implementation: Implementation | None,
    ) -> None:
        self.ids = ids
        self.causal = causal
        self.window = window
        self.implementation = implementation


class PadAgain(PackedMask):
    """Has a module that mixes tokens work on the padded grid, under the model's own `mask`."""

    def __init__(self, layout: AnyLayout, mask: object, groups: RowGroups | None) -> None:
        self.layout = layout
        self.mask = mask
        self.groups = groups


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, BySegment):
        raise ValueError(f"The attention function {ATTENTION!r} is only for hf's own calls.")
    if kwargs.get("position_bias") is not None:
        raise ValueError(
            f"{module.__class__.__name__} is given a position_bias, which packed attention does "
            "not apply. Run this model padded."
        )
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = segment_attention(
        q,
        k,
        v,
        attention_mask.ids,
        causal=attention_mask.causal,
        window=attention_mask.window,
        scale=kwargs.get("scaling"),
        soft_cap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        dropout=kwargs.get("dropout", 0.0),
        implementation=attention_mask.implementation,
    )
    return out[None], None


def mix(mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The handler of a module that mixes tokens."""
    for x in (*args, *kwargs.values()):
        if isinstance(x, BySegment):
            return type(mixer).forward(_Attending(mixer), *args, **kwargs)
        if isinstance(x, PadAgain):
            return _pad_again(x, forward, args, kwargs)
    if route(IN_PACKED_LAYER):
        raise ValueError(
            f"{type(mixer).__name__} did not get its layer's mask, so packed sequences would see "
            "each other. Remove the hook or the patch that replaces it, or run the model padded."
        )
    return forward(*args, **kwargs)


class _Attending:
    """The `self` of one call of an attention module, whose config names our function."""

    # The compiler looks attributes up before `__init__` has run.
    _module: Any = None

    def __init__(self, module: Any) -> None:
        self._module = module
        self.config = _compat.WithAttention(module.config, ATTENTION)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _pad_again(
    note: PadAgain, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]

    def on_grid(grid: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """The states that the module makes of `grid`, and its whole output."""

        def padded(x: object) -> object:
            if isinstance(x, PadAgain):
                return x.mask if mask is None else mask
            if x is hidden:
                return grid
            # Such as a residual that the module adds.
            if isinstance(x, Tensor) and x.dtype == hidden.dtype and x.shape == hidden.shape:
                return to_grid(x, note.layout)
            return x

        output = forward(*map(padded, args), **{k: padded(x) for k, x in kwargs.items()})
        return output if isinstance(output, Tensor) else output[0], output

    given = [*args, *kwargs.values()]
    groups = None if torch.compiler.is_compiling() else note.groups
    # The rows can be split only if nothing else that the module gets depends on them.
    if groups and all(x is hidden or isinstance(x, PadAgain | None) or is_option(x) for x in given):
        layout = groups.layout
        parts = to_grid(hidden, layout).squeeze(0).split([mask.numel() for mask in groups.masks])
        flat = []
        for part, mask in zip(parts, groups.masks, strict=True):
            states, output = on_grid(part.unflatten(0, mask.shape), mask)
            flat.append(states.flatten(0, 1))
        states = torch.cat(flat)[None]
    else:
        layout = note.layout
        states, output = on_grid(to_grid(hidden, layout))
    packed = to_row(states, layout)
    return packed if isinstance(output, Tensor) else type(output)([packed, *output[1:]])
