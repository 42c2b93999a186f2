"""The arguments of a multimodal merge, and which embedding goes where, for both backends.

To match embeddings within segments, both sides are described by their owners: a segment id, or 0
for what takes no part. A count for each row is the case of one segment a row.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayOrTensorT, ArrayT, HasShape, Shape, ShapedT
from jaxpack._core.checks import Faults
from jaxpack._core.primitives import lookup, namespace, written
from jaxpack._core.segments import widened

TokenIds = HasShape | int | Collection[int]
Count = int | Sequence[int] | HasShape
Number = AnyArray | int | None
ByTokenId = Count | Mapping[int, Count] | None
"""One value, or with several modalities a dict of them by placeholder id."""


class Modality(NamedTuple, Generic[ShapedT]):
    """One set of embeddings, as a flat list of arrays, and the tokens that they replace."""

    token_ids: TokenIds | None
    parts: list[ShapedT]
    num_embeddings: ByTokenId
    offset: ByTokenId
    counts_per_row: ByTokenId
    embedding_segment_ids: ByTokenId


def read_modalities(
    embeddings: object,
    token_ids: TokenIds | None,
    flatten: Callable[[object], list[ShapedT]],
    **options: ByTokenId,
) -> list[Modality[ShapedT]]:
    """`options` are the other fields of `Modality`."""
    if isinstance(token_ids, set | frozenset | tuple | range):
        token_ids = list(token_ids)
    if not isinstance(embeddings, Mapping):
        return [Modality(token_ids, flatten(embeddings), **options)]
    if token_ids is not None:
        raise TypeError(
            "multimodal_embeddings is a dict, whose keys are the placeholder ids. "
            "Leave placeholder_token_id out."
        )
    for key in embeddings:
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise TypeError(f"the keys of multimodal_embeddings must be token ids, got {key!r}.")
    by_id: dict[str, Mapping[int, Count]] = {}
    for name, value in options.items():
        if value is not None and not (isinstance(value, Mapping) and set(value) <= set(embeddings)):
            raise TypeError(f"{name} must be a dict with keys among {list(embeddings)}.")
        by_id[name] = value or {}
    return [
        Modality(key, flatten(parts), **{name: values.get(key) for name, values in by_id.items()})
        for key, parts in embeddings.items()
    ]


def check_merge_shapes(
    embeds: HasShape, input_ids: HasShape | None, mask: HasShape | None, modality: Modality[ShapedT]
) -> None:
    if modality.token_ids is None and mask is None:
        raise TypeError("pass placeholder_token_id or mask, to say which tokens to replace.")
    if modality.token_ids is not None and input_ids is None:
        raise TypeError("input_ids is None, so no placeholder id can be found. Pass it, or a mask.")
    if embeds.ndim < 2:
        raise ValueError(
            f"inputs_embeds must have shape (..., tokens, hidden), got {tuple(embeds.shape)}."
        )
    tokens = embeds.shape[:-1]
    hidden = embeds.shape[-1:]
    for name, value in (("input_ids", input_ids), ("mask", mask)):
        if value is not None and value.shape != tokens:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but inputs_embeds has "
                f"{tuple(tokens)} tokens."
            )
    for part in modality.parts:
        if part.shape[-1:] != hidden:
            raise ValueError(
                f"multimodal_embeddings holds an array of shape {tuple(part.shape)}, but the "
                f"hidden size of inputs_embeds is {hidden[0]}. Project it to that size."
            )


def check_counts_shape(counts: HasShape, embeds: HasShape) -> None:
    if counts.shape != embeds.shape[:-2]:
        raise ValueError(
            f"counts_per_row has shape {tuple(counts.shape)}, but must have one count for each "
            f"row of inputs_embeds, {tuple(embeds.shape[:-2])}."
        )


def count_faults(
    shapes: list[Shape], placeholders: AnyArray | int, num_embeddings: Number, offset: Number
) -> Faults:
    """`shapes` are those of the embeddings, and `placeholders` counts those of all rows."""
    rows = sum(math.prod(shape[:-1]) for shape in shapes)
    valid = rows if num_embeddings is None else num_embeddings

    def mismatch() -> str:
        terms = (" x ".join(map(str, shape[:-1])) or "1" for shape in shapes)
        source = (" + ".join(terms) or "0") if num_embeddings is None else "num_embeddings"
        return (
            f"Attempted to assign {source} = {valid} multimodal tokens "
            f"to {placeholders} placeholders"
        )

    if num_embeddings is not None:
        yield (
            (valid < 0) | (valid > rows),
            lambda: f"num_embeddings is {valid}, but multimodal_embeddings has {rows} rows.",
        )
    if offset is None:
        yield placeholders != valid, mismatch
    else:
        yield offset < 0, lambda: f"offset must be at least 0, got {offset}."
        yield placeholders > valid - offset, lambda: f"{mismatch()} after an offset of {offset}"


def row_faults(found: AnyArray, counts: Number) -> Faults:
    """`found` counts the placeholders of each row."""
    if counts is not None:
        wrong = (found != counts).ravel()
        yield (
            wrong.any(),
            lambda: (
                f"row {wrong.argmax()} has {found.ravel()[wrong][0]} placeholders, but "
                f"counts_per_row expects {np.ravel(counts)[wrong][0]}. "
                "Its embeddings would spill into another row."
            ),
        )


def flatten_batches(
    x: ArrayOrTensorT | list[ArrayOrTensorT] | tuple[ArrayOrTensorT, ...],
    concat: bool,
    concatenate: Callable[..., ArrayOrTensorT],
) -> ArrayOrTensorT | list[ArrayOrTensorT]:
    """`flatten_bn`, given the backend's `concatenate`."""
    if isinstance(x, list | tuple):
        if concat and not x:
            raise ValueError("x is empty, so there is nothing to concatenate.")
        return concatenate(x) if concat else [item for batch in x for item in batch]
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"x must have shape (B, N, ...), got {tuple(shape)}.")
    return x.reshape(shape[0] * shape[1], *shape[2:])


def is_by_segment(segment_ids: object, owners: object, count: Shape) -> bool:
    """`count` is the shape of `num_embeddings`."""
    return segment_ids is not None or owners is not None or math.prod(count) != 1


def check_one_count(name: str, rows: Shape, parts: list[Shape]) -> None:
    """`num_embeddings` or `offset` as one number counts from the start, through all the rows.

    So it cannot go with embeddings that are laid out by row: it would run on into a row's filler.
    """
    count = math.prod(rows)
    if count < 2 or not parts:
        return
    if len(parts) > 1 or count in itertools.accumulate(parts[0][:-2], operator.mul):
        raise ValueError(
            f"{name} is one number, which counts through all {count} rows, but "
            "multimodal_embeddings may have a part for each row. If it has, pass one array with "
            "num_embeddings for each row, or merge one row at a time. If the embeddings follow "
            "each other without filler in between, join them into one array (count, hidden)."
        )


def embeddings_per_row(
    tokens: Shape,
    parts: list[Shape],
    segment_ids: HasShape | None,
    owners: HasShape | None,
    counts: HasShape | None,
    offset: object,
) -> int:
    """Check the shapes of a merge by segment. `tokens` is the shape of the token ids."""
    rows = tuple(tokens[:-1])
    if offset is not None:
        raise TypeError("offset counts over all rows and segments. Merge one prompt at a time.")
    if (segment_ids is None) != (owners is None) and parts:
        raise TypeError("pass both segment_ids and embedding_segment_ids, or neither.")
    if segment_ids is not None and segment_ids.shape != tokens:
        raise ValueError(
            f"segment_ids has shape {tuple(segment_ids.shape)}, but inputs_embeds has "
            f"{tuple(tokens)} tokens."
        )
    if counts is not None and counts.shape != rows:
        raise ValueError(
            f"num_embeddings has shape {tuple(counts.shape)}, but must have one count for each row "
            f"of inputs_embeds, {rows}."
        )
    if rows and parts and (len(parts) > 1 or parts[0][:-2][: len(rows)] != rows):
        raise ValueError(
            f"to merge by row, multimodal_embeddings must be one array that starts with the rows "
            f"{rows}, and then has two or more axes, got {', '.join(map(str, parts))}."
        )
    size = sum(math.prod(part[len(rows) : -1]) for part in parts)
    if owners is not None and (shape := tuple(owners.shape)) != (*rows, size):
        is_prefix = len(parts) == 1 and parts[0][:-1][: len(shape)] == shape
        if not is_prefix or len(shape) <= len(rows):
            raise ValueError(
                f"embedding_segment_ids has shape {shape}, but the embeddings need "
                f"{(*rows, size)}, or one id for each image."
            )
    return size


def placeholder_owners(is_placeholder: ArrayT, segment_ids: ArrayT | None) -> ArrayT:
    """`(rows, tokens)`."""
    if segment_ids is None:
        owners = is_placeholder.astype("int32")
    else:
        owners = is_placeholder * widened(segment_ids)
    return owners.reshape(math.prod(owners.shape[:-1]), owners.shape[-1])


def embedding_owners(like: ArrayT, size: int, ids: ArrayT | None, counts: ArrayT | None) -> ArrayT:
    """`(rows, size)`, for as many rows as `like` has."""
    xp = namespace(like)
    rows = len(like)
    owners = xp.ones((rows, size), "int32")
    if ids is not None and owners.size:
        owners = widened(ids).reshape(rows, -1).repeat(owners.size // ids.size, axis=1)
    return owners if counts is None else owners * (xp.arange(size)[None] < counts.reshape(-1, 1))


def segment_faults(
    placeholders: AnyArray, embeddings: AnyArray, counts: AnyArray | None, has_segments: bool
) -> Faults:
    """The arguments are the owners on each side, and `num_embeddings`."""
    xp = namespace(placeholders)
    size = embeddings.shape[1]
    if counts is not None:
        yield (
            ((counts < 0) | (counts > size)).any(),
            lambda: f"num_embeddings is {counts.tolist()}, but each row has {size} embeddings.",
        )
    width = max(size, placeholders.shape[1])
    wanted, given = (
        xp.sort(xp.pad(owners, ((0, 0), (0, width - owners.shape[1]))), axis=1)
        for owners in (placeholders, embeddings)
    )
    is_wrong = (wanted != given).any(1)

    def mismatch() -> str:
        row = int(np.argmax(is_wrong))
        slots = Counter(wanted[row].tolist())
        found = Counter(given[row].tolist())
        segment = min(at for at in slots | found if at and slots[at] != found[at])
        where = [f"segment {segment}"] * has_segments + [f"row {row}"] * (len(is_wrong) > 1)
        return (
            f"Attempted to assign {found[segment]} multimodal tokens to {slots[segment]} "
            f"placeholders in {' of '.join(where) or 'the row'}"
        )

    yield is_wrong.any(), mismatch


def row_targets(placeholders: ArrayT, embeddings: ArrayT) -> ArrayT:
    """For one row, the token of each embedding. One that has none gets its own index past the end.

    The n-th embedding of a segment goes to that segment's n-th placeholder, so a wrong count that
    nobody checked stays inside its segment.
    """
    xp = namespace(placeholders)
    tokens = len(placeholders)
    numbers = xp.arange(len(embeddings), dtype="int32")
    if not tokens:
        return numbers
    slots = xp.argsort(placeholders, stable=True)
    order = xp.argsort(embeddings, stable=True)
    wanted = placeholders[slots]
    given = embeddings[order]
    at = xp.searchsorted(wanted, given) + numbers - xp.searchsorted(given, given)
    is_matched = (given != 0) & (at < tokens) & (lookup(wanted, at) == given)
    targets = xp.where(is_matched, lookup(slots, at), tokens + numbers).astype("int32")
    return written(numbers, order, targets, unique=True)
