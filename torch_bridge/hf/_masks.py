"""Who sees whom, read from the rule that the model hands to transformers' mask functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.extras import require
from torch_bridge._interop.exchange import to_host
from torch_bridge.hf._routes import route

MASKS = "masks"
"""The key of the route that is asked for a mask."""

_PAIRS_AT_A_TIME = 1 << 24


class Reach(NamedTuple):
    """A rule in the terms of `segment_attention`, for the real tokens in one row."""

    segment_ids: np.ndarray
    causal: bool
    window: tuple[int, int] | None


class Rule:
    """One of a model's masks, for a grid whose `real` tokens are padded on the right."""

    def __init__(
        self, make: Callable[..., Any], arguments: dict[str, Any], real: np.ndarray
    ) -> None:
        self._make, self._arguments, self._real = make, arguments, real

    @functools.cached_property
    def dense(self) -> Any:
        """The mask that the model asked for."""
        return self._make(**self._arguments)

    @functools.cached_property
    def reach(self) -> Reach | None:
        """`None` if no segments and window give this rule, as with an image in causal text."""
        real, lengths = self._real, self._real.sum(1, keepdims=True)
        first, last, count = np.broadcast_to(self._seen(), (3, *real.shape))
        if (count != last - first + 1)[real].any():
            return None
        offsets = lengths.cumsum(0) - lengths
        first, last = (first + offsets)[real], (np.minimum(last, lengths - 1) + offsets)[real]
        slots = np.arange(len(first))
        # A segment starts where nothing looks across, in either direction.
        starts = np.minimum.accumulate(first[::-1])[::-1] == slots
        starts[1:] &= np.maximum.accumulate(last)[:-1] < slots[1:]
        ids, edges = starts.cumsum(dtype=np.int32), np.append(slots[starts], len(slots))
        start, end = edges[ids - 1], edges[ids] - 1
        left, right = int((slots - first).max()), int((last - slots).max())
        in_window = np.maximum(start, slots - left), np.minimum(end, slots + right)
        if min(left, right) < 0 or not np.array_equal((first, last), in_window):
            return None
        hides = (first != start).any() or (right and (last != end).any())
        return Reach(ids, not right, (left, right) if hides else None)

    def _seen(self) -> np.ndarray:
        """Each query's first key, last key and number of keys: `(3, batch or 1, width)`.

        Every pair is tried, a few queries at a time, so that no rule can be misread.
        """
        evaluate = require("transformers.masking_utils", "transformers").sdpa_mask
        rows, width = self._real.shape
        step, found = max(1, _PAIRS_AT_A_TIME // (rows * width)), []
        whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        for start in range(0, width, step):
            part = {"q_offset": start, "q_length": min(step, width - start), "attention_mask": None}
            seen: Tensor = evaluate(**{**self._arguments, **whole, **part})[:, 0]
            seen = (seen if seen.stride(0) else seen[:1]).to(torch.uint8)
            last = width - 1 - seen.flip(2).argmax(2)
            found.append(torch.stack([seen.argmax(2), last, seen.sum(2)]))
        return to_host(torch.cat(found, 2))


def look_up_mask(usual: Callable[..., Any], /, *args: Any) -> Callable[..., Any]:
    """The handler of `AttentionMaskInterface[name]`."""
    if torch.compiler.is_compiling() or (handler := route(MASKS)) is None:
        return usual(*args)
    return functools.partial(handler, usual(*args))
