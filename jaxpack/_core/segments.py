"""Index arithmetic on segment ids, for both backends.

Every function reads ids by one rule. An id of 0 or below is filler. The tokens of a row that have
one positive id are one segment, in the order of their slots, whether or not they are adjacent.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayT, HasShape, Shape
from jaxpack._core.checks import Faults, check_choice, check_leading
from jaxpack._core.primitives import count_passed, extreme_by_id, namespace, running_max, sorted_by
from jaxpack._core.sizes import (
    check_size,
    static_int,
)

PoolMode = Literal["sum", "mean", "max", "first", "last"]
AnyArrayT = TypeVar("AnyArrayT", bound=AnyArray)


def check_tokens_axis(name: str, shape: Shape) -> None:
    if not len(shape):
        raise ValueError(f"{name} must have shape (..., tokens), got a scalar.")


def with_zero_filler(segment_ids: AnyArrayT) -> AnyArrayT:
    """The same segments, with 0 on all filler."""
    return namespace(segment_ids).maximum(segment_ids, 0)


def widened(segment_ids: ArrayT) -> ArrayT:
    """The same segments in 32 bits or more, with 0 on filler. Narrowing could join two ids."""
    dtype = "int64" if segment_ids.dtype.itemsize > 4 else "int32"
    return with_zero_filler(segment_ids).astype(dtype)


def is_start(segment_ids: ArrayT) -> ArrayT:
    """True where a run of equal ids starts."""
    xp = namespace(segment_ids)
    changes = segment_ids[..., 1:] != segment_ids[..., :-1]
    return xp.concatenate([xp.ones_like(segment_ids[..., :1], bool), changes], axis=-1)


def _slot_numbers(like: ArrayT) -> ArrayT:
    # Adding the zeros gives it the sharding of `like`, which an explicit mesh needs.
    xp = namespace(like)
    slots = xp.broadcast_to(xp.arange(like.shape[-1], dtype="int32"), like.shape)
    return slots + xp.zeros_like(like, "int32")


def _by_segment(segment_ids: ArrayT, function: Callable[[ArrayT, ArrayT], ArrayT]) -> ArrayT:
    """A value for each token, and 0 on filler.

    `function(starts, slots)` gives the values with the tokens sorted by segment. `starts` is true
    on each segment's first token, and `slots` says where each token came from.
    """
    ids, slots = sorted_by(segment_ids, _slot_numbers(segment_ids))
    _, values = sorted_by(slots, function(is_start(ids), slots))
    return namespace(segment_ids).where(segment_ids > 0, values, 0)


def ranks(segment_ids: ArrayT) -> ArrayT:
    """How many tokens of its segment come before each token."""

    def since_start(starts: ArrayT, _: ArrayT) -> ArrayT:
        places = _slot_numbers(starts)
        return places - running_max(namespace(starts).where(starts, places, 0))

    return _by_segment(segment_ids, since_start)


def successors(segment_ids: ArrayT) -> ArrayT:
    """The slot of the next token in each token's segment. With none it is 0, which follows none."""

    def following(starts: ArrayT, slots: ArrayT) -> ArrayT:
        xp = namespace(slots)
        return xp.roll(xp.where(starts, 0, slots), -1, axis=-1)

    return _by_segment(segment_ids, following)


def renumbered(segment_ids: ArrayT) -> ArrayT:
    """The same segments, with ids that are at most the number of tokens in a row."""
    return _by_segment(segment_ids, lambda starts, _: starts.cumsum(axis=-1, dtype="int32"))


def ids_from_positions(positions: ArrayT) -> ArrayT:
    is_real = positions >= 0
    starts = is_start(positions.astype("int32") - _slot_numbers(positions)) | is_start(is_real)
    ids = (starts & is_real).cumsum(axis=-1, dtype="int32")
    return namespace(positions).where(is_real, ids, 0)


def ids_from_cu_seqlens(cu_seqlens: ArrayT, capacity: int) -> ArrayT:
    passed = count_passed(cu_seqlens, capacity)
    return namespace(cu_seqlens).where(passed < len(cu_seqlens), passed, 0)


def check_cu_seqlens_shape(shape: Shape) -> None:
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"cu_seqlens must have shape (segments + 1,), got {tuple(shape)}.")


def cu_seqlens_faults(capacity: int, cu_seqlens: AnyArray) -> Faults:
    yield (
        (cu_seqlens[0] != 0) | (cu_seqlens[1:] < cu_seqlens[:-1]).any(),
        lambda: f"cu_seqlens must start at 0 and never fall, got {cu_seqlens}.",
    )
    yield (
        cu_seqlens[-1] > np.int32(capacity),
        lambda: f"cu_seqlens ends at {cu_seqlens[-1]}, but capacity is {capacity}. Raise capacity.",
    )


def segment_count_faults(num_segments: int, segment_ids: AnyArray) -> Faults:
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
    ids = widened(segment_ids).reshape(rows, segment_ids.shape[-1])
    targets = xp.arange(rows, dtype="int32")[:, None] * num_segments + ids.astype("int32") - 1
    return xp.where((ids > 0) & (ids <= num_segments), targets, rows * num_segments).ravel()


def end_tokens(targets: ArrayT, size: int, *, last: bool) -> ArrayT:
    """The first or last token of each of `size` pooled rows; `len(targets)` for an empty one."""
    xp = namespace(targets)
    tokens = len(targets)
    slots = xp.arange(tokens, dtype="int32")
    found = extreme_by_id(slots, targets, size + 1, largest=last, empty=-1 if last else tokens)
    return xp.where(found < 0, tokens, found)[:size]


def check_pooling(x: HasShape, ids: HasShape, num_segments: int, mode: PoolMode) -> int:
    """Return `num_segments` as an int."""
    num_segments = static_int("num_segments", num_segments, minimum=min(math.prod(ids.shape), 1))
    rows = math.prod(ids.shape[:-1])
    check_size("rows * num_segments", rows * num_segments)
    check_choice("mode", mode, get_args(PoolMode))
    check_leading("x", x.shape, ids.shape, "the shape of segment_ids")
    return num_segments
