"""The fields of a batch that have a capacity of their own: images, and targets."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from jaxpack._core.columns.entries import MASK
from jaxpack.data._assemble.fields import Segment, numbers, write
from jaxpack.data._assemble.grid import on_grid
from jaxpack.data._lengths import ranges
from jaxpack.data._options import Options
from jaxpack.data._read.dtypes import Dtypes, as_numbers
from jaxpack.data._read.examples import has_ragged_images


def image_keys(name: str, options: Options) -> list[str]:
    """What a batch holds for this field, besides its values."""
    if name in options.widths:
        return [f"{name}_{MASK}"]
    keys = [f"num_{name}", f"{name}_segment_ids", f"{name}_positions", f"{name}_image_ids"]
    return keys[: 4 if name in options.ragged else 3 if name in options.targets else 2]


def image_fields(
    name: str,
    rows: list[list[Segment]],
    capacity: int,
    options: Options,
    template: Callable[[str], Segment],
    dtypes: Dtypes,
) -> dict[str, np.ndarray]:
    shape = len(rows), capacity
    read = _reader_for(name, options)
    owners, image_ids, positions = (np.zeros(shape, np.int32) for _ in range(3))
    used = np.zeros(len(rows), np.int32)
    arrays = []
    holders = []
    places = []
    for at, row in enumerate(rows):
        row_sizes: list[int] = []
        for number, segment in enumerate(row, start=1):
            if (value := segment.record.get(name)) is not None and len(value):
                array, sizes = read(name, segment)
                arrays.append(array)
                holders.append(segment)
                places.append((at, slice(used[at], used[at] + len(array))))
                owners[places[-1]] = number
                used[at] += len(array)
                row_sizes += sizes
        if row_sizes:
            counts = np.array(row_sizes)
            image_ids[at, : used[at]] = np.arange(1, len(counts) + 1).repeat(counts)
            positions[at, : used[at]] = ranges(np.zeros_like(counts), counts)
    if not holders:
        if (entries := _entries_of(name, template(name), options)) is None:
            raise ValueError(
                f"images names {name!r}, but no example so far has any, so their shape is unknown. "
                "Check the name, or give examples with none an array of shape (0, ...)."
            )
        arrays = [entries]
    packed = write(name, arrays, holders, places, shape, options, dtypes)
    described = zip(image_keys(name, options), (used, owners, positions, image_ids), strict=False)
    return {name: packed, **dict(described)}


def target_grid(
    name: str,
    rows: list[list[Segment]],
    max_segments: int,
    options: Options,
    template: Callable[[str], Segment],
    dtypes: Dtypes,
) -> dict[str, np.ndarray]:
    """A target with `pad_to`: each example's lies in the row that its tokens have."""
    lengths = [[len(segment.record[name]) for segment in row] for row in rows]
    mask, places = on_grid(lengths, max_segments, options.widths[name])
    holders = [segment for row in rows for segment in row if len(segment.record[name])]
    arrays = [_target(name, segment)[0] for segment in holders or [template(name)]]
    (key,) = image_keys(name, options)
    return {name: write(name, arrays, holders, places, mask.shape, options, dtypes), key: mask}


def describe_entries(name: str, template: Segment, options: Options) -> dict[str, Any] | None:
    """What a batch with none of this field takes from a template, as JSON."""
    entries = _entries_of(name, template, options)
    return None if entries is None else {"shape": [*entries.shape[1:]], "dtype": entries.dtype.name}


def template_from(name: str, described: dict[str, Any] | None, options: Options) -> Segment:
    if described is None:
        return Segment(0, {}, 0, 0, 0)
    leading = [0, 0] if name in options.ragged else [0]
    return Segment(0, {name: np.zeros(leading + described["shape"], described["dtype"])}, 0, 0, 0)


def _entries_of(name: str, template: Segment, options: Options) -> np.ndarray | None:
    if name in options.targets or _shows_shape(template.record.get(name)):
        return _reader_for(name, options)(name, template)[0]
    return None


def _reader_for(
    name: str, options: Options
) -> Callable[[str, Segment], tuple[np.ndarray, list[int]]]:
    return _ragged if name in options.ragged else _target if name in options.targets else _regular


def _regular(name: str, segment: Segment) -> tuple[np.ndarray, list[int]]:
    if has_ragged_images(segment.record[name]):
        raise ValueError(
            f"{name!r} of example {segment.example} holds images of different sizes, which could "
            f"not be seen ahead. Pass ragged={name!r}."
        )
    return numbers(name, segment), []


def _target(name: str, segment: Segment) -> tuple[np.ndarray, list[int]]:
    array = numbers(name, segment)
    has_dtype = len(array) or not isinstance(segment.record[name], list)
    return array if has_dtype else array.astype(np.int64), [len(array)]


def _ragged(name: str, segment: Segment) -> tuple[np.ndarray, list[int]]:
    """The patches of the example's images end to end, and how many each image has."""
    value: Any = segment.record[name]
    if not len(value):
        return (empty := numbers(name, segment)).reshape(0, *empty.shape[2:]), []
    images = [array for image in value if (array := as_numbers(image)) is not None and array.ndim]
    if len(images) < len(value) or len({image.shape[1:] for image in images}) > 1:
        raise ValueError(
            f"the images in {name!r} of example {segment.example} must be arrays that differ only "
            f"in their first axis, got shapes {[image.shape for image in images]!s:.200}. "
            "Cut each into patches of one size, as (patches, ...)."
        )
    return np.concatenate(images), [len(image) for image in images]


def _shows_shape(images: Sized | None) -> bool:
    return images is not None and (len(images) > 0 or hasattr(images, "dtype"))
