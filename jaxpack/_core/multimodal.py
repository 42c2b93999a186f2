"""Reading and checking the arguments of a multimodal merge, for both backends."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayOrTensorT, HasShape, Shape, ShapedT
from jaxpack._core.checks import Faults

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
    tokens, hidden = embeds.shape[:-1], embeds.shape[-1:]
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
    shapes: list[Shape], found: AnyArray, num_embeddings: Number, offset: Number, counts: Number
) -> Faults:
    """`shapes` are those of the embeddings, and `found` counts the placeholders of each row."""
    rows, placeholders = sum(math.prod(shape[:-1]) for shape in shapes), found.sum()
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
    yield from row_faults(found, counts)


def row_faults(found: AnyArray, counts: Number) -> Faults:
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
