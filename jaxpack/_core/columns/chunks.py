"""Cut a padded, flattened or vision batch into chunks of rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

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

Pieces = list[Any]
_ABSENT = object()

_PER_IMAGE = ("image_sizes", "image_position_ids")
# The pixels, their grid, the number of items in each sample, and other entries with a row an item.
_MEDIA = (
    ("pixel_values", "image_grid_thw", "num_images_per_sample", _PER_IMAGE),
    ("pixel_values_videos", "video_grid_thw", "num_videos_per_sample", ("second_per_grid_ts",)),
)
# With one of these, the processor has already padded the images of each sample into its row.
_IMAGES_BY_SAMPLE = ("pixel_attention_mask", "aspect_ratio_ids")


class _Whole(Exception):
    """The reason why it is not known where to cut a batch."""


def chunk(
    backend: ColumnBackend[ShapedT], features: Features, size: int | None, buckets: Buckets | None
) -> list[Features]:
    """Batches of `size` rows each. A batch that needs no cut, or allows none, comes back as is."""
    if size is None or (rows := entries.count_rows(backend, features)) <= size:
        return [features]
    cuts = [*range(0, rows, size), rows]
    try:
        pieces = _cut_media(backend, features, cuts)
        if OFFSETS in features:
            _cut_flattened(backend, features, cuts, pieces)
        else:
            _cut_padded(backend, features, cuts, pieces, buckets)
    except _Whole as reason:
        entries.log_once(
            f"A batch runs in one forward pass instead of in chunks, because {reason}."
        )
        return [features]
    chunks = [dict(features) for _ in cuts[1:]]
    for key, values in pieces.items():
        for part, value in zip(chunks, values, strict=True):
            if value is _ABSENT:
                del part[key]
            else:
                part[key] = value
    return [*chunks]


def _cut_padded(
    backend: ColumnBackend[ShapedT],
    features: Features,
    cuts: list[int],
    pieces: dict[str, Pieces],
    buckets: Buckets | None,
) -> None:
    rows = cuts[-1]
    width = entries.mask_width(backend, features)
    arrays = _uncut_arrays(backend, features, pieces)
    if width and not any(entries.spans_token_pairs(key, shape, width) for key, _, shape in arrays):
        widths = _used_widths(backend, features, cuts, width)
        if buckets is not None and width <= buckets.sizes[-1]:
            widths = [min(buckets.size_for(needed), width) for needed in widths]
    else:
        widths = [width or 0] * (len(cuts) - 1)
    spans = list(zip(cuts, cuts[1:], widths, strict=False))
    for key, value, shape in arrays:
        has_tokens = key != PROMPT_LENGTH and entries.token_axis(features, key, shape, width)
        if entries.has_leading_axes(features, key, shape):
            pieces[key] = [value[:, a:b, : w if has_tokens else None] for a, b, w in spans]
        elif shape[0] == rows:
            pieces[key] = [
                value[a:b, :w] if has_tokens and w != width else value[a:b] for a, b, w in spans
            ]
        elif shape[0] != 1 and key != PROMPT_LENGTH:
            raise _Whole(f"it is not known which rows of {key!r} belong to which sample")
        elif has_tokens:
            pieces[key] = [value[:, :w] for w in widths]


def _used_widths(
    backend: ColumnBackend[ShapedT], features: Features, cuts: list[int], width: int
) -> list[int]:
    """Each chunk's width without its trailing padding. A chunk of only padding keeps it all."""
    masks = [features[MASK]]
    # ColBERT scores the expansion slots of a query, although its mask hides them.
    if backend.is_array(expansion := features.get("query_expansion_positions")):
        masks.append(expansion)
    if is_traced(*masks):
        return [width] * (len(cuts) - 1)
    used = np.zeros((len(cuts) - 1, cuts[1], width), bool)
    by_row = used.reshape(-1, width)[: cuts[-1]]
    for mask in masks:
        by_row |= backend.to_host(backend.to_bool(mask))
    return (width - np.flip(used.any(axis=1), axis=1).argmax(axis=1)).tolist()


def _cut_flattened(
    backend: ColumnBackend[ShapedT], features: Features, cuts: list[int], pieces: dict[str, Pieces]
) -> None:
    for side in "qk":
        name = f"cu_seq_lens_{side}"
        source = name if name in features else OFFSETS
        offsets = _counts(backend, features, source).tolist()
        lengths = [end - start for start, end in pairwise(offsets)]
        if len(lengths) != cuts[-1] or offsets[0] or min(lengths) < 0:
            raise ValueError(
                f"{source!r} must be {cuts[-1] + 1} offsets that rise from 0, got {offsets}. "
                "Give the cumulative lengths of the sequences, after a leading 0."
            )
        if name in features:
            pieces[name] = [features[name][a : b + 1] - offsets[a] for a, b in pairwise(cuts)]
        if f"max_length_{side}" in features:
            pieces[f"max_length_{side}"] = [max(lengths[a:b]) for a, b in pairwise(cuts)]
        if side == "q":
            starts = [offsets[cut] for cut in cuts]

    ids = features.get("input_ids")
    width = ids.shape[-1] if backend.is_array(ids) else starts[-1]
    if width < starts[-1]:
        raise ValueError(
            f"{OFFSETS!r} ends at {starts[-1]}, but 'input_ids' has only {width} tokens. "
            "Give the offsets of this batch."
        )
    for key, value, shape in _uncut_arrays(backend, features, pieces):
        per_token = key != PROMPT_LENGTH and entries.role(key) is not Role.MEDIA
        if entries.spans_token_pairs(key, shape, width):
            raise _Whole(f"{key!r} has two token axes")
        if per_token and shape[0] == 1 and entries.token_axis(features, key, shape, width) == 1:
            pieces[key] = [value[:, a:b] for a, b in pairwise(starts)]
        elif per_token and shape[-1] == width:
            pieces[key] = [value[..., a:b] for a, b in pairwise(starts)]
        elif shape[0] == cuts[-1]:
            pieces[key] = [value[a:b] for a, b in pairwise(cuts)]
        elif shape[0] != 1:
            raise _Whole(f"it is not known which part of {key!r} belongs to which sample")
    for key in ("seq_idx", "segment_ids"):
        if key in pieces:
            pieces[key] = [piece - cut for piece, cut in zip(pieces[key], cuts, strict=False)]


def _cut_media(
    backend: ColumnBackend[ShapedT], features: Features, cuts: list[int]
) -> dict[str, Pieces]:
    """Cut the entries that have a row for each image, video or patch."""
    pieces = {}
    for pixels, grid, per_sample, companions in _MEDIA:
        if not backend.is_array(features.get(pixels)):
            continue
        has_grid = backend.is_array(features.get(grid))
        length = len(features[pixels])
        items = len(features[grid]) if has_grid else length
        if features.get(per_sample) is not None:
            counts = _counts(backend, features, per_sample)
            if not has_grid and length == cuts[-1]:
                padded = pixels == "pixel_values" and any(k in features for k in _IMAGES_BY_SAMPLE)
                if padded or counts.sum() != length:
                    continue
            if not has_grid and counts.sum() < length:
                raise _Whole(f"{pixels!r} has more rows than {per_sample!r} counts, and no grid")
            if counts.shape != (cuts[-1],) or counts.sum() != items or counts.min() < 0:
                raise ValueError(
                    f"{per_sample!r} is {counts.tolist()}, but there are {cuts[-1]} samples and "
                    f"{grid if has_grid else pixels!r} has {items} rows. Give one count for each "
                    "sample, adding up to those rows."
                )
            item_cuts = _running_total(counts, cuts)
        elif items == cuts[-1]:
            item_cuts = cuts
        else:
            raise _Whole(f"it has no {per_sample!r} to say which sample owns which {pixels!r}")

        pixel_cuts = item_cuts
        if has_grid and length != items:
            patches = _counts(backend, features, grid).prod(axis=1)
            if patches.sum() != length:
                raise ValueError(
                    f"{grid!r} describes {patches.sum()} patches, but {pixels!r} has {length} "
                    "rows. Give the grid that the processor returned with these pixels."
                )
            pixel_cuts = _running_total(patches, item_cuts)
        pieces[pixels] = _slices(features[pixels], pixel_cuts)
        for key in (grid, *companions):
            if features.get(key) is not None and len(features[key]) == items:
                pieces[key] = _slices(features[key], item_cuts)
    return pieces


def _uncut_arrays(
    backend: ColumnBackend[ShapedT], features: Features, pieces: dict[str, Pieces]
) -> list[tuple[str, Any, tuple[int, ...]]]:
    return [
        (key, value, value.shape)
        for key, value in features.items()
        if key not in pieces and backend.is_array(value) and value.ndim
    ]


def _counts(backend: ColumnBackend[ShapedT], features: Features, key: str) -> np.ndarray:
    value = features[key]
    if is_traced(value):
        raise _Whole(f"{key!r} is traced, and a chunk needs a static size")
    return backend.to_host(value) if backend.is_array(value) else np.asarray(value)


def _running_total(counts: np.ndarray, cuts: list[int]) -> list[int]:
    totals = [0, *counts.cumsum().tolist()]
    return [totals[cut] for cut in cuts]


def _slices(value: Sequence[object], cuts: list[int]) -> Pieces:
    """Models expect no pixels at all, rather than an empty array, in a chunk with only text."""
    return [value[a:b] if b > a else _ABSENT for a, b in pairwise(cuts)]
