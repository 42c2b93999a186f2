"""Route the attention of a packed call to segment attention, without touching the model.

The boundaries travel with the call, as a keyword that transformers hands down to every attention
layer. So they are still there when gradient checkpointing reruns a layer, and another thread
can run the same model padded meanwhile. Neither holds if the model's config is switched instead.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from jaxpack._core.attention import read_dropout
from jaxpack._core.extras import require
from jaxpack._core.host_segments import Segments
from jaxpack._core.sight import read_window
from torch_bridge._ops.attention.api import in_one_dtype
from torch_bridge._ops.attention.choice import attend
from torch_bridge._ops.attention.kernel import Options

KEYWORD = "jaxpack_row"
_lock = threading.Lock()


class Row:
    """The sequences of one packed row, and what has attended within them: layers, and dtype."""

    def __init__(
        self, lengths: list[int], tokens: int | None = None, segments: Segments | None = None
    ) -> None:
        """`segments` is for a row that holds the common prefixes of its sequences once."""
        self.lengths = lengths
        self.tokens = tokens
        self._segments = segments
        self.layers = 0
        self.dtype = torch.float32

    @functools.cached_property
    def segments(self) -> Segments:
        return self._segments or Segments.from_lengths(self.lengths, tokens=self.tokens)

    def keywords(self, device: torch.device | None = None) -> dict[str, Any]:
        """What a model needs besides its tokens and positions.

        transformers passes a 4-D mask on as it is, and so builds no (tokens, tokens) one. This
        one is empty: any attention but ours fails on it, where `None` would mix the sequences.
        """
        mask = torch.empty((1, 1, 0, 0), dtype=torch.bool, device=device)
        return {"attention_mask": mask, KEYWORD: self}


def install() -> None:
    """Put `_route` in front of transformers' attention functions, once for the process."""
    interface = require("transformers", "transformers").AttentionInterface
    with _lock:
        _wrap_lookup(interface)


@functools.cache
def _wrap_lookup(interface: Any) -> None:
    look_up = interface.get_interface

    def get_interface(self: object, *args: object, **kwargs: object) -> Callable[..., Any]:
        return functools.partial(_route, look_up(self, *args, **kwargs))

    interface.get_interface = get_interface


def _route(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    row = kwargs.pop(KEYWORD, None)
    # A vision tower is handed the call's keywords too, but not its mask.
    if row is None or len(args) < 5 or args[4] is None or args[4].numel():
        return usual(*args, **kwargs)
    return _attend_row(row, *args[:4], **kwargs), None


@torch.compiler.disable
def _attend_row(
    row: Row,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> torch.Tensor:
    """Attend on (1, heads, tokens, dim), and return (1, tokens, heads, dim)."""
    for name in ("softcap", "s_aux", "position_bias"):
        if others.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name} to its attention, which packed attention "
                "does not apply. Run this model padded."
            )
    causal = bool(module.is_causal if is_causal is None else is_causal)
    if not causal and row.segments.keys is not None:
        raise ValueError(
            f"{type(module).__name__} is not causal, so a prefix depends on what follows it and "
            "cannot be shared. Leave out share_prefixes."
        )
    window = None
    if sliding_window is not None:
        window = (sliding_window - 1, 0 if causal else sliding_window - 1)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    row.layers += 1
    row.dtype = value.dtype
    options = Options(
        *read_window(window, causal), scaling and float(scaling), read_dropout(dropout)
    )
    return attend(*in_one_dtype(q, k, v), row.segments, options).unsqueeze(0)
