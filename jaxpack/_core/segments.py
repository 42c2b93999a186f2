"""Where segments start and end: index arithmetic on segment ids, for both backends."""

import math
from typing import Any

import numpy as np

from jaxpack._core.primitives import count_passed, extreme_by_id, namespace, running_max
from jaxpack._jax.checks import Faults

Window = tuple[int, int] | None

POOL_MODES = ("sum", "mean", "max", "first", "last")


def check_tokens_axis(name: str, shape: Any) -> None:
    if not len(shape):
        raise ValueError(f"{name} must have shape (..., tokens), got a scalar.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def is_start(segment_ids: Any) -> Any:
    """True where a run of equal ids starts."""
    xp = namespace(segment_ids)
    changes = segment_ids[..., 1:] != segment_ids[..., :-1]
    return xp.concatenate([xp.ones_like(segment_ids[..., :1], bool), changes], axis=-1)


def has_next(segment_ids: Any) -> Any:
    """True on a real token whose right-hand neighbour is in its segment."""
    return ~namespace(segment_ids).roll(is_start(segment_ids), -1, axis=-1) & (segment_ids != 0)


def ranks(segment_ids: Any) -> Any:
    xp = namespace(segment_ids)
    slots = xp.broadcast_to(xp.arange(segment_ids.shape[-1], dtype="int32"), segment_ids.shape)
    starts = running_max(xp.where(is_start(segment_ids), slots, 0))
    return xp.where(segment_ids != 0, slots - starts, 0)


def ids_from_positions(positions: Any) -> Any:
    xp = namespace(positions)
    slots = xp.broadcast_to(xp.arange(positions.shape[-1], dtype="int32"), positions.shape)
    return is_start(positions.astype("int32") - slots).cumsum(axis=-1, dtype="int32")


def ids_from_offsets(offsets: Any, capacity: int) -> Any:
    passed = count_passed(offsets, capacity)
    return namespace(offsets).where(passed < len(offsets), passed, 0)


def check_offsets_shape(shape: Any) -> None:
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"cu_seqlens must have shape (segments + 1,), got {tuple(shape)}.")


def offset_faults(capacity: int, offsets: Any) -> Faults:
    yield (
        (offsets[0] != 0) | (offsets[1:] < offsets[:-1]).any(),
        lambda: f"cu_seqlens must start at 0 and never fall, got {offsets}.",
    )
    yield (
        offsets[-1] > np.int32(capacity),
        lambda: f"cu_seqlens ends at {offsets[-1]}, but capacity is {capacity}. Raise capacity.",
    )


def segment_count_faults(num_segments: int, segment_ids: Any) -> Faults:
    yield (
        (segment_ids < 0).any(),
        lambda: f"segment_ids holds {segment_ids.min()}. Segments count from 1, and 0 is filler.",
    )
    yield (
        (segment_ids > np.int32(num_segments)).any(),
        lambda: (
            f"segment_ids holds {segment_ids.max()}, but num_segments is {num_segments}. "
            "Raise num_segments."
        ),
    )


def pool_targets(segment_ids: Any, num_segments: int) -> Any:
    """Each token's row among all pooled rows, flattened. Filler gets one spare row, the last."""
    xp = namespace(segment_ids)
    rows = math.prod(segment_ids.shape[:-1])
    ids = segment_ids.reshape(rows, segment_ids.shape[-1]).astype("int32")
    targets = xp.arange(rows, dtype="int32")[:, None] * num_segments + ids - 1
    return xp.where((ids > 0) & (ids <= num_segments), targets, rows * num_segments).ravel()


def end_tokens(targets: Any, size: int, *, last: bool) -> Any:
    """The first or last token of each of `size` pooled rows; `len(targets)` for an empty one."""
    xp, tokens = namespace(targets), len(targets)
    slots = xp.arange(tokens, dtype="int32")
    found = extreme_by_id(slots, targets, size + 1, largest=last, empty=-1 if last else tokens)
    return xp.where(found < 0, tokens, found)[:size]


def read_window(window: Any, causal: bool) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right; `None` for no limit."""
    left = right = None
    if window is not None:
        pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not pair or not all(isinstance(n, (int, np.integer)) and n >= 0 for n in window):
            raise ValueError(f"window must be (left, right), two ints from 0 up, got {window!r}.")
        left, right = (min(int(n), 2**30) for n in window)
    return left, 0 if causal else right


def within_reach(queries: Any, keys: Any, left: int | None, right: int | None) -> Any:
    """Whether a query at one slot may see a key at another. The two broadcast."""
    seen = True
    if left is not None:
        seen = seen & (queries - keys <= left)
    if right is not None:
        seen = seen & (keys - queries <= right)
    return seen


def dense_mask(segment_ids: Any, slots: Any, left: int | None, right: int | None) -> Any:
    """`(..., 1, tokens, tokens)`, given `slots = arange(tokens)` of any array library."""
    queries, keys = segment_ids[..., None, :, None], segment_ids[..., None, None, :]
    slots = slots.reshape((1,) * (segment_ids.ndim - 1) + (1, 1, len(slots)))
    rows = slots.swapaxes(-1, -2)
    together = (queries == keys) & ((queries != 0) | (rows == slots))
    return together & within_reach(rows, slots, left, right)
