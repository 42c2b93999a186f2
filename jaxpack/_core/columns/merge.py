"""The decision to merge columns into one padded batch, and the merge itself."""

from collections.abc import Sequence
from typing import Any

from jaxpack._core.arrays import ShapedT, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.columns import entries
from jaxpack._core.columns.entries import (
    MASK,
    OFFSETS,
    PROMPT_LENGTH,
    ColumnBackend,
    Features,
    Role,
)
from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.sizes import static_int


class _Apart(Exception):
    """The reason, one that the caller can fix, why columns cannot share a batch."""


def merge(
    backend: ColumnBackend[ShapedT], columns: Sequence[Features], pad_token_id: int
) -> dict[str, Any] | None:
    """One batch with the rows of each column in turn, or None if it could change a result."""
    pad_token_id = static_int("pad_token_id", pad_token_id, minimum=None)
    if not columns or backend.merging_disabled(columns):
        return None
    first = columns[0]
    try:
        keys = first.keys()
        for column in columns:
            if column.keys() != keys:
                raise _Apart(f"only some of them have {sorted(set(column) ^ set(keys), key=str)}")
        rows = None if OFFSETS in first else _padded_rows(backend, first)
        if rows is None:
            return None
        return {key: _merge_entry(backend, columns, key, rows, pad_token_id) for key in keys}
    except _Apart as reason:
        entries.log_once(
            f"Each column gets a forward pass of its own, because {reason}. The results are the "
            "same, but columns that are prepared alike can share a pass."
        )
        return None


def round_width(
    backend: ColumnBackend[ShapedT], features: Features, buckets: Buckets | None, pad_token_id: int
) -> Features:
    """`features`, filled on the right up to a bucket wherever the model cannot read the fill."""
    if buckets is None:
        return features
    if not isinstance(buckets, Buckets):
        raise TypeError(f"buckets must be a Buckets, got {buckets!r}. Try Buckets([64, 128]).")
    pad_token_id = static_int("pad_token_id", pad_token_id, minimum=None)
    width = entries.mask_width(backend, features)
    try:
        if width is None or OFFSETS in features:
            raise _Apart(f"it has no {MASK!r} of shape (batch, seq_len)")
        if width > buckets.sizes[-1]:
            raise ValueError(
                f"a column is {width} tokens wide, but the largest of buckets is "
                f"{buckets.sizes[-1]}. Add a larger bucket, or truncate the text."
            )
        bucket = buckets.size_for(width)
        if bucket == width:
            return features
        rounded = dict(features)
        for key, value in features.items():
            axis = backend.is_array(value) and entries.token_axis(features, key, value.shape, width)
            if axis == 2 or (
                backend.is_array(value) and entries.spans_token_pairs(key, value.shape, width)
            ):
                raise _Apart(f"{key!r} has tokens on an axis other than 1")
            if axis and key != PROMPT_LENGTH:
                fill = _fill(backend, key, [value], pad_token_id)
                rounded[key] = backend.join([value], bucket, fill)
        return rounded
    except _Apart as reason:
        entries.log_once(f"A batch keeps its width instead of a bucket's, because {reason}.")
        return features


def _padded_rows(backend: ColumnBackend[ShapedT], features: Features) -> int | None:
    for key in ("input_ids", MASK):
        value = features.get(key)
        if backend.is_array(value) and value.ndim >= 2:
            return value.shape[0]
    return None


def _merge_entry(
    backend: ColumnBackend[ShapedT],
    columns: Sequence[Features],
    key: str,
    rows: int,
    pad_token_id: int,
) -> object:
    values = [column[key] for column in columns]
    first = values[0]
    if key == PROMPT_LENGTH or not backend.is_array(first):
        return _shared(backend, key, values)
    try:
        shapes = [value.shape for value in values]
    except AttributeError:
        raise _Apart(f"{key!r} is an array in only some of them") from None
    shape = shapes[0]
    # jit turns a Python number into a traced scalar.
    if not shape and is_traced(first):
        return _shared(backend, key, values)
    if not shape or shape[0] != rows or entries.has_leading_axes(columns[0], key, shape):
        raise _Apart(f"{key!r} does not have one row for each sample")
    if shapes.count(shape) == len(shapes):
        return backend.join(values)

    rank = len(shape)
    tail = tuple(shape)[2:]
    for other in shapes:
        if rank < 2 or len(other) != rank or other[0] != rows or (tail and other[2:] != tail):
            raise _Apart(f"they differ in the rows or the trailing axes of {key!r}")
    fill = _fill(backend, key, values, pad_token_id)
    if None in (widths := [entries.mask_width(backend, column) for column in columns]):
        raise _Apart(f"they differ in width, and no {MASK!r} would hide the padding")
    own = [other[1] for other in shapes]
    is_masked = own == widths and entries.token_axis(columns[0], key, shape, widths[0]) == 1
    if not is_masked and entries.role(key) is not Role.LABELS:
        raise _Apart(f"they differ in the width of {key!r}, which {MASK!r} does not cover")
    return backend.join(values, max(own), fill)


def _shared(backend: ColumnBackend[ShapedT], key: str, values: Sequence[object]) -> object:
    first = values[0]
    for value in values[1:]:
        if not entries.same_metadata(backend, first, value):
            raise _Apart(f"they differ in {key!r}, or its values cannot be compared")
    return first


def _fill(backend: ColumnBackend[ShapedT], key: str, values: list[Any], pad_token_id: int) -> int:
    if any(map(backend.is_inexact, values)):
        raise _Apart(f"{key!r} holds floats that would need padding")
    if entries.role(key) is Role.LABELS:
        if not all(backend.holds(value, IGNORED_LABEL) for value in values):
            raise _Apart(f"the dtype of {key!r} cannot hold {IGNORED_LABEL}")
        return IGNORED_LABEL
    if key != "input_ids" or not pad_token_id:
        return 0
    for value in values:
        if not backend.holds(value, pad_token_id):
            raise ValueError(
                f"pad_token_id is {pad_token_id}, which 'input_ids' of dtype {value.dtype} cannot "
                "hold. Pass the tokenizer's own id, or use a wider dtype."
            )
    return pad_token_id
