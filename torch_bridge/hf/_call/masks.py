"""Who sees whom, read from the rule that the model hands to transformers' mask functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.runtime.extras import require
from torch_bridge._interop.exchange import to_host
from torch_bridge.hf import _compat
from torch_bridge.hf._patches import replaced, route, routed

_MASKS = "masks"
_PAIRS_AT_A_TIME = 1 << 24


class SegmentRule(NamedTuple):
    """A rule in the terms of `segment_attention`, for the real tokens in one row."""

    segment_ids: np.ndarray
    causal: bool
    window: tuple[int, int] | None


class MaskRule:
    """One of a model's masks, for a grid with these `real` tokens."""

    def __init__(
        self, make: Callable[..., Any], arguments: dict[str, Any], real: np.ndarray
    ) -> None:
        self._make = make
        self._arguments = arguments
        self._real = real

    @functools.cached_property
    def dense(self) -> Any:
        """The mask that the model asked for."""
        return self._make(**self._arguments)

    @functools.cached_property
    def by_segments(self) -> SegmentRule | None:
        """`None` if no segments and window give this rule, as with an image in causal text."""
        real = self._real
        columns = np.flatnonzero(real.any(0))
        real = real[:, columns[0] : columns[-1] + 1]
        seen = self._seen_by_distance(real.shape[1])
        if seen is None:
            seen = self._seen_pair_by_pair(int(columns[0]), real.shape[1])
        first, last, count = np.broadcast_to(seen, (3, *real.shape))
        if (count != last - first + 1)[real].any():
            return None
        # From columns to slots of the packed row, which has no padding.
        through = real.cumsum().reshape(real.shape)
        first = np.take_along_axis(through - real, first, 1)[real]
        last = np.take_along_axis(through - 1, last, 1)[real]
        slots = np.arange(len(first))
        # A segment starts where nothing looks across, in either direction.
        starts = np.minimum.accumulate(first[::-1])[::-1] == slots
        starts[1:] &= np.maximum.accumulate(last)[:-1] < slots[1:]
        ids = starts.cumsum(dtype=np.int32)
        edges = np.append(slots[starts], len(slots))
        start = edges[ids - 1]
        end = edges[ids] - 1
        left = int((slots - first).max())
        right = int((last - slots).max())
        in_window = np.maximum(start, slots - left), np.minimum(end, slots + right)
        if min(left, right) < 0 or not np.array_equal((first, last), in_window):
            return None
        hides = (first != start).any() or (right and (last != end).any())
        return SegmentRule(ids, not right, (left, right) if hides else None)

    def _seen_by_distance(self, width: int) -> np.ndarray | None:
        """Each query's first key, last key and number of keys: `(3, 1, width)`.

        One query shows all of a rule that depends only on distance. It is `None` for any other.
        """
        rule: Any = self._arguments.get("mask_function")
        if not _compat.depends_only_on_distance(rule):
            return None
        keys = torch.arange(2 * width - 1, device="cpu")
        query = torch.full_like(keys, width - 1)
        distances = np.flatnonzero(to_host(rule(0, 0, query, keys))) - (width - 1)
        if 0 not in distances or (np.diff(distances) > 1).any():
            return None
        first, last = (np.arange(width) + distances[[0, -1], None]).clip(0, width - 1)
        return np.stack([first, last, last - first + 1])[:, None]

    def _seen_pair_by_pair(self, offset: int, width: int) -> np.ndarray:
        """The same for any rule, as `(3, batch or 1, width)`, a few queries at a time."""
        evaluate = require("transformers.masking_utils", "transformers").sdpa_mask
        step = max(1, _PAIRS_AT_A_TIME // (len(self._real) * width))
        found = []
        keys = {"kv_offset": offset, "kv_length": width, "attention_mask": None}
        whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        for start in range(0, width, step):
            queries = {"q_offset": offset + start, "q_length": min(step, width - start)}
            seen: Tensor = evaluate(**self._arguments | whole | keys | queries)[:, 0]
            # Ascend has no fast argmax of bytes.
            dtype = torch.uint8 if seen.is_cpu else torch.int32
            seen = (seen if seen.stride(0) else seen[:1]).to(dtype)
            last = width - 1 - seen.flip(2).argmax(2)
            found.append(torch.stack([seen.argmax(2), last, seen.sum(2)]))
        return to_host(torch.cat(found, 2))


@contextlib.contextmanager
def making_masks(config: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Have this thread's masks made by `handler(the stock function, **arguments)`."""
    name = _compat.attention_implementation(config)
    stock = require("transformers", "transformers").AttentionMaskInterface().get(name)
    if stock is None:
        yield
        return

    def override(previous: Callable[..., Any] | None) -> Callable[..., Any]:
        return functools.partial(_make_mask, previous or stock)

    with replaced(_compat.mask_overrides(), name, override), routed({_MASKS: handler}):
        yield


def _make_mask(stock: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
    handler = route(_MASKS)
    return stock(*args, **arguments) if handler is None or args else handler(stock, **arguments)
