"""Where segments start and end: index arithmetic on segment ids, for both backends."""

import math
import warnings
from typing import Literal, get_args

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayT, HasShape, Shape
from jaxpack._core.checks import Faults, check_choice, check_leading
from jaxpack._core.primitives import count_passed, extreme_by_id, namespace, running_max
from jaxpack._core.sizes import refuse_past_int32, static_int

PoolMode = Literal["sum", "mean", "max", "first", "last"]


def check_tokens_axis(name: str, shape: Shape) -> None:
    if not len(shape):
        raise ValueError(f"{name} must have shape (..., tokens), got a scalar.")


def warn_of_negative_ids(segment_ids: np.ndarray, name: str = "segment_ids") -> None:
    if segment_ids.size and (lowest := segment_ids.min()) < 0:
        warnings.warn(
            f"{name} holds {lowest}, but only 0 marks filler. If negative ids mean padding, "
            "make them 0, and count the real segments from 1.",
            stacklevel=4,
        )


def is_start(segment_ids: ArrayT) -> ArrayT:
    """True where a run of equal ids starts."""
    xp = namespace(segment_ids)
    changes = segment_ids[..., 1:] != segment_ids[..., :-1]
    return xp.concatenate([xp.ones_like(segment_ids[..., :1], bool), changes], axis=-1)


def has_next(segment_ids: ArrayT) -> ArrayT:
    """True on a real token whose right-hand neighbour is in its segment."""
    return ~namespace(segment_ids).roll(is_start(segment_ids), -1, axis=-1) & (segment_ids != 0)


def ranks(segment_ids: ArrayT) -> ArrayT:
    xp = namespace(segment_ids)
    slots = xp.broadcast_to(xp.arange(segment_ids.shape[-1], dtype="int32"), segment_ids.shape)
    starts = running_max(xp.where(is_start(segment_ids), slots, 0))
    return xp.where(segment_ids != 0, slots - starts, 0)


def ids_from_positions(positions: ArrayT) -> ArrayT:
    xp = namespace(positions)
    slots = xp.broadcast_to(xp.arange(positions.shape[-1], dtype="int32"), positions.shape)
    return is_start(positions.astype("int32") - slots).cumsum(axis=-1, dtype="int32")


def ids_from_offsets(offsets: ArrayT, capacity: int) -> ArrayT:
    passed = count_passed(offsets, capacity)
    return namespace(offsets).where(passed < len(offsets), passed, 0)


def check_offsets_shape(shape: Shape) -> None:
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"cu_seqlens must have shape (segments + 1,), got {tuple(shape)}.")


def offset_faults(capacity: int, offsets: AnyArray) -> Faults:
    yield (
        (offsets[0] != 0) | (offsets[1:] < offsets[:-1]).any(),
        lambda: f"cu_seqlens must start at 0 and never fall, got {offsets}.",
    )
    yield (
        offsets[-1] > np.int32(capacity),
        lambda: f"cu_seqlens ends at {offsets[-1]}, but capacity is {capacity}. Raise capacity.",
    )


def segment_count_faults(num_segments: int, segment_ids: AnyArray) -> Faults:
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


def pool_targets(segment_ids: ArrayT, num_segments: int) -> ArrayT:
    """Each token's row among all pooled rows, flattened. Filler gets one spare row, the last."""
    xp = namespace(segment_ids)
    rows = math.prod(segment_ids.shape[:-1])
    ids = segment_ids.reshape(rows, segment_ids.shape[-1]).astype("int32")
    targets = xp.arange(rows, dtype="int32")[:, None] * num_segments + ids - 1
    return xp.where((ids > 0) & (ids <= num_segments), targets, rows * num_segments).ravel()


def end_tokens(targets: ArrayT, size: int, *, last: bool) -> ArrayT:
    """The first or last token of each of `size` pooled rows; `len(targets)` for an empty one."""
    xp, tokens = namespace(targets), len(targets)
    slots = xp.arange(tokens, dtype="int32")
    found = extreme_by_id(slots, targets, size + 1, largest=last, empty=-1 if last else tokens)
    return xp.where(found < 0, tokens, found)[:size]


def check_pooling(x: HasShape, ids: HasShape, num_segments: int, mode: PoolMode) -> int:
    """Return `num_segments` as an int."""
    num_segments = static_int("num_segments", num_segments, minimum=min(math.prod(ids.shape), 1))
    rows = math.prod(ids.shape[:-1])
    refuse_past_int32(f"the result, with num_segments={num_segments},", rows * num_segments)
    check_choice("mode", mode, get_args(PoolMode))
    check_leading("x", x.shape, ids.shape, "the shape of segment_ids")
    return num_segments
