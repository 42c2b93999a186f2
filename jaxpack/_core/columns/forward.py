"""Run a model on merged or chunked columns, and hand each column its rows."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Generic

from jaxpack._core.arrays import HasShape, ShapedT
from jaxpack._core.buckets import Buckets
from jaxpack._core.columns.chunks import chunk
from jaxpack._core.columns.entries import (
    MASK,
    ColumnBackend,
    Features,
    Model,
    as_columns,
    count_rows,
)
from jaxpack._core.columns.merge import merge, round_width
from jaxpack._core.sizes import static_int


@dataclasses.dataclass
class Runner(Generic[ShapedT]):
    """A model, and how its columns are filled and rounded."""

    backend: ColumnBackend[ShapedT]
    model: Model
    pad_token_id: int = 0
    buckets: Buckets | None = None

    def sentences(self, features_list: Iterable[Features], separate_first: bool) -> list[ShapedT]:
        def embed(features: Features) -> ShapedT:
            return sentence_embedding(self.backend, self.model, self._rounded(features))

        columns = as_columns(features_list)
        apart = columns[:1] if separate_first else []
        if (merged := self._merged(rest := columns[len(apart) :])) is None:
            return [embed(column) for column in columns]
        return [*map(embed, apart), *self._split(embed(merged), rest)]

    def tokens(
        self, features: Features, task: str | None, size: int | None
    ) -> tuple[ShapedT, ShapedT]:
        size = _chunk_size(size)
        keywords = {} if task is None else {"task": task}
        embeddings = list[ShapedT]()
        masks = list[ShapedT]()
        for part in chunk(self.backend, self._rounded(features), size, self.buckets):
            output = self.model(self.backend.for_model(part), **keywords)
            embeddings.append(_entry(output, "token_embeddings"))
            masks.append(_entry(output, MASK))
        if len(embeddings) == 1:
            return embeddings[0], masks[0]
        width = max([part.shape[1] for part in embeddings])
        return self.backend.join(embeddings, width), self.backend.join(masks, width)

    def token_columns(
        self, features_list: Iterable[Features], size: int | None, task: str | None
    ) -> tuple[list[ShapedT], list[ShapedT]]:
        def embed(features: Features) -> tuple[ShapedT, ShapedT]:
            embeddings, mask = self.tokens(features, features.get("task", task), size)
            return embeddings, self.backend.to_bool(mask)

        size = _chunk_size(size)
        columns = as_columns(features_list)
        if (merged := self._merged(columns)) is None:
            results = [embed(column) for column in columns]
            return [embeddings for embeddings, _ in results], [mask for _, mask in results]
        embeddings, mask = embed(merged)
        return self._split(embeddings, columns), self._split(mask, columns)

    def _rounded(self, features: Features) -> Features:
        return round_width(self.backend, features, self.buckets, self.pad_token_id)

    def _merged(self, columns: list[Features]) -> Features | None:
        return merge(self.backend, columns, self.pad_token_id) if len(columns) > 1 else None

    def _split(self, merged: ShapedT, columns: list[Features]) -> list[ShapedT]:
        rows = [count_rows(self.backend, columns[0])] * len(columns)
        return split_rows(self.backend, merged, rows)


def sentence_embedding(
    backend: ColumnBackend[ShapedT], model: Model, features: Features
) -> ShapedT:
    output = model(backend.for_model(features))
    return output if backend.is_array(output) else _entry(output, "sentence_embedding")


def split_rows(backend: ColumnBackend[ShapedT], array: ShapedT, rows: list[int]) -> list[ShapedT]:
    check_row_count(array, sum(rows))
    return list(backend.split(array, rows))


def check_row_count(array: HasShape, rows: int) -> None:
    if not array.ndim or array.shape[0] != rows:
        raise ValueError(
            f"model returned shape {tuple(array.shape)} for {rows} sequences. "
            "Make it return one row for each sequence."
        )


def _chunk_size(size: int | None) -> int | None:
    return None if size is None else static_int("mini_batch_size", size, minimum=1)


def _entry(output: Mapping[str, ShapedT], key: str) -> ShapedT:
    try:
        return output[key]
    except (KeyError, IndexError, TypeError):
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        raise TypeError(f"model must return a dict with {key!r}, but returned {got}.") from None
