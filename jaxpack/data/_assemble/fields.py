"""One field of a batch: each example's value as an array, written into filler."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpack._core.fills import IGNORED_LABEL, fill_for, fill_of
from jaxpack.data._options import Options
from jaxpack.data._read.dtypes import Dtypes, as_numbers, is_unchanged_in
from jaxpack.data._read.examples import Record

# Where each value goes: its row, and an index or a slice within that row. A grid has both.
Places = Sequence[tuple[int | slice, ...]]


class Segment(NamedTuple):
    """`length` tokens from `start` of an example that has `total`."""

    example: int
    record: Record
    start: int
    length: int
    total: int


def is_scalar(value: object) -> bool:
    return np.isscalar(value) or value is None or getattr(value, "ndim", None) == 0


def per_example(values: list[object], are_objects: bool) -> list[np.ndarray]:
    """Numbers as arrays. If any value is something else, such as text, all stay objects."""
    arrays = [array for value in values if (array := as_numbers(value)) is not None]
    if len(arrays) == len(values) and not are_objects:
        return arrays
    boxed = np.fromiter(values, object)
    return [boxed[at, ...] for at in range(len(values))]


def per_token(name: str, segment: Segment) -> np.ndarray:
    array = numbers(name, segment)
    if array.shape[:1] != (segment.total,):
        raise ValueError(
            f"{name!r} of example {segment.example} has shape {array.shape}, but the example has "
            f"{segment.total} tokens. Put the token axis first, or name the field in per_example=, "
            "images= or targets=. To leave it out, list the others in fields=."
        )
    if not segment.total and isinstance(segment.record[name], list):
        return array.astype(np.int64)
    if segment.length == segment.total:
        return array
    return array[segment.start : segment.start + segment.length]


def spread(name: str, segment: Segment) -> np.ndarray:
    """The example's one value, for each token of the segment."""
    if (value := as_numbers(segment.record[name])) is None:
        raise TypeError(
            f"{name!r} of example {segment.example} must be a number or an array to be spread, got "
            f"{segment.record[name]!r:.60}. Convert it, or filter the example out."
        )
    return np.broadcast_to(value, (segment.length, *value.shape))


def numbers(name: str, segment: Segment) -> np.ndarray:
    array = as_numbers(segment.record[name])
    if array is None:
        raise TypeError(
            f"{name!r} of example {segment.example} must be numbers of one shape, got "
            f"{segment.record[name]!r:.60}. Convert it, name it in per_example=, or leave it "
            "out by listing the others in fields=."
        )
    return array


def write(
    name: str,
    arrays: list[np.ndarray],
    segments: list[Segment],
    places: Places,
    shape: tuple[int, ...],
    options: Options,
    dtypes: Dtypes,
) -> np.ndarray:
    """Each array in its place, and filler elsewhere. With no places, `arrays` holds a template."""
    skip = 0 if name in options.per_example else 1
    trailing = arrays[0].shape[skip:]
    dtype = dtypes.settle(name, arrays)
    packed = np.full(shape + trailing, _filler(name, dtype, trailing, options), dtype)
    for array, segment, place in zip(arrays, segments, places, strict=False):
        if array.shape[skip:] != trailing:
            can_be_ragged = name in options.images.keys() - options.ragged - set(options.targets)
            advice = f", or pass ragged={name!r}" * can_be_ragged
            advice += ", or do not spread it if it is per token" * (name in options.spread)
            raise ValueError(
                f"{name!r} has entries of shape {trailing} in example {segments[0].example}, but "
                f"{array.shape[skip:]} in example {segment.example}. "
                f"Resize or pad them to match{advice}."
            )
        if array.dtype != dtype and not is_unchanged_in(dtype, array):
            raise ValueError(
                f"{name!r} of example {segment.example} holds integers that would change in "
                f"{dtype}, which other examples need. Give the field one type in every example."
            )
        packed[place] = array if array.ndim else array[()]
    return packed


def _filler(
    name: str, dtype: np.dtype, trailing: tuple[int, ...], options: Options
) -> np.ndarray | None:
    if dtype.kind == "O":
        return None
    fill = fill_of([name], options.fill, trailing, options.class_fields)
    if fill == IGNORED_LABEL and dtype.kind in "bu":
        raise ValueError(
            f"as for any label, the fill for {name!r} is -100, which {dtype} cannot hold. Give it "
            f"a signed dtype, or pass fill={{{name!r}: 0}} and keep the filler out of the loss."
        )
    return fill_for(f"fill for {name!r}", fill, dtype)
