"""Pack the real tokens of every column into one buffer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxpack._core.arrays import ShapedT
from jaxpack._core.columns import entries
from jaxpack._core.columns.entries import (
    MASK,
    OFFSETS,
    PROMPT_LENGTH,
    ColumnBackend,
    Features,
    Model,
    Role,
)
from jaxpack._core.columns.forward import check_row_count, sentence_embedding
from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.layout import Layout

Plan = Callable[..., Layout[Any]]
Pack = Callable[..., Features]

_LAYOUT_FIELDS = ("segment_ids", "positions", "seqlens")
_ALWAYS_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def embed_packed(
    backend: ColumnBackend[ShapedT],
    model: Model,
    features_list: Iterable[Features],
    plan: Plan,
    pack: Pack,
    place: Callable[[ShapedT, ShapedT], ShapedT] = lambda _, packed: packed,
    finish: Callable[[ShapedT, ShapedT, Layout[Any]], ShapedT] = lambda embeddings, *_: embeddings,
) -> list[ShapedT]:
    """One embedding array for each column. `plan` and `pack` are the backend's own.

    `place` gets the mask and each packed array. `finish` gets the embeddings of one pass, with
    their mask and layout.
    """
    columns = entries.as_columns(features_list)
    for column in columns:
        check_packable(backend, column)
    groups = _groups(backend, columns)
    batches = [_pack(backend, [columns[i] for i in group], plan, pack, place) for group in groups]
    embedded: dict[int, ShapedT] = {}
    for group, (batch, mask, layout) in zip(groups, batches, strict=True):
        rows = [len(columns[i][MASK]) for i in group]
        embeddings = sentence_embedding(backend, model, batch)
        check_row_count(embeddings, sum(rows))
        parts = backend.split(finish(embeddings, mask, layout), rows)
        embedded.update(zip(group, parts, strict=True))
    return [embedded[i] for i in range(len(columns))]


def check_packable(backend: ColumnBackend[ShapedT], column: Features) -> None:
    """Raise unless `column` is a padded batch whose masked slots are only padding."""
    if OFFSETS in column:
        raise ValueError(
            f"a column is already flattened (it has {OFFSETS!r}), but padded columns are needed. "
            "In sentence-transformers, set model[0].unpad_inputs = False."
        )
    if entries.mask_width(backend, column) is None:
        raise ValueError(
            f"each column needs an {MASK!r} of shape (batch, seq_len) to say which tokens are "
            f"real, but one has {getattr(column.get(MASK), 'shape', None)}. Add the mask."
        )
    for key in _ALWAYS_PER_TOKEN:
        value = column.get(key)
        if value is not None and (shape := tuple(np.shape(value)))[:2] != tuple(column[MASK].shape):
            raise ValueError(
                f"{key!r} has shape {shape}, but {MASK!r} has {tuple(column[MASK].shape)}. "
                "Give one value for each slot of the mask, with any other axes last."
            )
    if "query_expansion_positions" in column:
        raise ValueError(
            "a column has 'query_expansion_positions', so its masked slots are scored and cannot "
            "be dropped. Use embed_columns_padded."
        )
    if taken := [key for key in _LAYOUT_FIELDS if key in column]:
        raise ValueError(
            f"a column has the keys {taken}, which packing would overwrite. Rename them."
        )


def _groups(backend: ColumnBackend[ShapedT], columns: Sequence[Features]) -> list[list[int]]:
    """The columns that can share each pass: all of them, unless their metadata differs."""
    if backend.merging_disabled(columns):
        return [[i] for i in range(len(columns))]
    groups: list[list[int]] = []
    for i, column in enumerate(columns):
        for group in groups:
            if not (conflicts := _conflicts(backend, columns[group[0]], column)):
                group.append(i)
                break
        else:
            if groups:
                entries.log_once(
                    f"The columns take more than one packed pass, because they differ in "
                    f"{conflicts}. Remove what the model does not read, or give it for each row."
                )
            groups.append([i])
    return groups


def _conflicts(backend: ColumnBackend[ShapedT], first: Features, other: Features) -> list[str]:
    def agree(key: str) -> bool:
        if key not in first or key not in other:
            return False
        if _has_rows(backend, first[key]) and _has_rows(backend, other[key]):
            return _row_shape(first, key) == _row_shape(other, key)
        return entries.same_metadata(backend, first[key], other[key])

    return [key for key in {**first, **other} if key != PROMPT_LENGTH and not agree(key)]


def _has_rows(backend: ColumnBackend[ShapedT], value: object) -> bool:
    return backend.is_array(value) and value.ndim > 0


def _row_shape(column: Features, key: str) -> tuple[int | None, ...]:
    """The shape of one row of an entry, with None for its token axis."""
    shape = tuple(column[key].shape)
    per_token = entries.token_axis(column, key, shape, column[MASK].shape[1]) == 1
    return (None, *shape[2:]) if per_token else shape[1:]


def _pack(
    backend: ColumnBackend[ShapedT],
    columns: Sequence[Features],
    plan: Plan,
    pack: Pack,
    place: Callable[[ShapedT, ShapedT], ShapedT],
) -> tuple[dict[str, Any], ShapedT, Layout[Any]]:
    batch = dict(columns[0])
    tokens = {}
    width = max(column[MASK].shape[1] for column in columns)
    for key, value in columns[0].items():
        if key != PROMPT_LENGTH and _has_rows(backend, value):
            for column in columns:
                _check_rows(column, key)
            values = [column[key] for column in columns]
            if _row_shape(columns[0], key)[:1] == (None,):
                tokens[key] = backend.join(values, width)
            else:
                batch[key] = backend.join(values)
    if any(PROMPT_LENGTH in column for column in columns):
        batch[PROMPT_LENGTH] = backend.join([_prompt_lengths(backend, each) for each in columns])
    del batch[MASK]
    mask = tokens.pop(MASK)
    layout = plan(mask)
    fill = {
        key: IGNORED_LABEL
        for key, value in tokens.items()
        if entries.role(key) is Role.LABELS and backend.holds(value, IGNORED_LABEL)
    }
    packed = pack(tokens, layout, fill=fill or 0)
    packed = {**packed, "segment_ids": layout.segment_ids, "positions": layout.positions}
    placed = {key: place(mask, value) for key, value in packed.items()}
    return {**batch, **placed, "seqlens": layout.seqlens}, mask, layout


def _check_rows(column: Features, key: str) -> None:
    shape = tuple(column[key].shape)
    rows, width = column[MASK].shape
    if entries.role(key) is Role.MEDIA:
        return
    if shape[0] != rows or entries.has_leading_axes(column, key, shape):
        raise ValueError(
            f"{key!r} has shape {shape}, but its column has {rows} rows of {width} tokens. Give it "
            "a row for each sequence, with any axes of positions last."
        )
    if entries.spans_token_pairs(key, shape, width):
        raise ValueError(
            f"{key!r} has shape {shape}, with two token axes, and cannot be packed. "
            "Use embed_columns."
        )


def _prompt_lengths(backend: ColumnBackend[ShapedT], column: Features) -> ShapedT:
    value = column.get(PROMPT_LENGTH, 0)
    rows = len(column[MASK])
    if (shape := tuple(np.shape(value))) not in ((), (1,), (rows,)):
        raise ValueError(
            f"{PROMPT_LENGTH!r} has shape {shape}, but its column has {rows} rows. "
            "Give one int, or one for each row."
        )
    return backend.per_row(value, column[MASK])
