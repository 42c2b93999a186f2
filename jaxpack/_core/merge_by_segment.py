"""Matching each embedding to a placeholder of its own segment, for both backends.

Both sides are described by their owners: a segment id, or 0 for what takes no part. A count for
each row is the case of one segment a row.
"""

import itertools
import math
import operator
from collections import Counter

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayT, HasShape, Shape
from jaxpack._core.checks import Faults
from jaxpack._core.primitives import lookup, namespace, written
from jaxpack._core.segments import widened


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
    xp, rows = namespace(like), len(like)
    owners = xp.ones((rows, size), "int32")
    if ids is not None and owners.size:
        owners = widened(ids).reshape(rows, -1).repeat(owners.size // ids.size, axis=1)
    return owners if counts is None else owners * (xp.arange(size)[None] < counts.reshape(-1, 1))


def segment_faults(
    placeholders: AnyArray, embeddings: AnyArray, counts: AnyArray | None, has_segments: bool
) -> Faults:
    """The arguments are the owners on each side, and `num_embeddings`."""
    xp, size = namespace(placeholders), embeddings.shape[1]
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
        slots, found = Counter(wanted[row].tolist()), Counter(given[row].tolist())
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
    xp, tokens = namespace(placeholders), len(placeholders)
    numbers = xp.arange(len(embeddings), dtype="int32")
    if not tokens:
        return numbers
    slots, order = xp.argsort(placeholders, stable=True), xp.argsort(embeddings, stable=True)
    wanted, given = placeholders[slots], embeddings[order]
    at = xp.searchsorted(wanted, given) + numbers - xp.searchsorted(given, given)
    is_matched = (given != 0) & (at < tokens) & (lookup(wanted, at) == given)
    targets = xp.where(is_matched, lookup(slots, at), tokens + numbers).astype("int32")
    return written(numbers, order, targets, unique=True)
