"""Run a model on merged or chunked columns, and hand each column its rows."""

from collections.abc import Iterable, Mapping

from jaxpack._core.arrays import ShapedT
from jaxpack._core.buckets import Buckets
from jaxpack._core.columns.chunks import chunk
from jaxpack._core.columns.features import MASK, Backend, Features, Model, as_columns, count_rows
from jaxpack._core.columns.merge import merge, round_width
from jaxpack._core.sizes import static_int


def embed_sentences(
    backend: Backend[ShapedT],
    model: Model,
    features_list: Iterable[Features],
    separate_first: bool,
    pad_token_id: int,
    buckets: Buckets | None = None,
) -> list[ShapedT]:
    def embed(features: Features) -> ShapedT:
        features = round_width(backend, features, buckets, pad_token_id)
        return sentence_embedding(backend, model, features)

    columns = as_columns(features_list)
    apart = columns[:1] if separate_first else []
    rest = columns[len(apart) :]
    merged = merge(backend, rest, pad_token_id) if len(rest) > 1 else None
    if merged is None:
        return [embed(column) for column in columns]
    rows = [count_rows(backend, rest[0])] * len(rest)
    return [*map(embed, apart), *split_rows(backend, embed(merged), rows)]


def embed_tokens(
    backend: Backend[ShapedT],
    model: Model,
    features: Features,
    task: str | None,
    mini_batch_size: int | None,
    pad_token_id: int = 0,
    buckets: Buckets | None = None,
) -> tuple[ShapedT, ShapedT]:
    size = _chunk_size(mini_batch_size)
    features = round_width(backend, features, buckets, pad_token_id)
    keywords = {} if task is None else {"task": task}
    embeddings, masks = [], []
    for part in chunk(backend, features, size, buckets):
        output = model(backend.for_model(part), **keywords)
        embeddings.append(_entry(output, "token_embeddings"))
        masks.append(_entry(output, MASK))
    if len(embeddings) == 1:
        return embeddings[0], masks[0]
    width = max([part.shape[1] for part in embeddings])
    return backend.join(embeddings, width), backend.join(masks, width)


def embed_token_columns(
    backend: Backend[ShapedT],
    model: Model,
    features_list: Iterable[Features],
    mini_batch_size: int | None,
    task_default: str | None,
    pad_token_id: int,
    buckets: Buckets | None = None,
) -> tuple[list[ShapedT], list[ShapedT]]:
    def embed(features: Features) -> tuple[ShapedT, ShapedT]:
        task = features.get("task", task_default)
        embeddings, mask = embed_tokens(backend, model, features, task, size, pad_token_id, buckets)
        return embeddings, backend.to_bool(mask)

    size, columns = _chunk_size(mini_batch_size), as_columns(features_list)
    merged = merge(backend, columns, pad_token_id) if len(columns) > 1 else None
    if merged is None:
        results = [embed(column) for column in columns]
        return [embeddings for embeddings, _ in results], [mask for _, mask in results]
    rows = [count_rows(backend, columns[0])] * len(columns)
    embeddings, mask = embed(merged)
    return split_rows(backend, embeddings, rows), split_rows(backend, mask, rows)


def sentence_embedding(backend: Backend[ShapedT], model: Model, features: Features) -> ShapedT:
    output = model(backend.for_model(features))
    return output if backend.is_array(output) else _entry(output, "sentence_embedding")


def split_rows(backend: Backend[ShapedT], array: ShapedT, rows: list[int]) -> list[ShapedT]:
    if not array.ndim or array.shape[0] != sum(rows):
        raise ValueError(
            f"model returned shape {tuple(array.shape)} for {sum(rows)} sequences. "
            "Make it return one row for each sequence."
        )
    return list(backend.split(array, rows))


def _chunk_size(size: int | None) -> int | None:
    return None if size is None else static_int("mini_batch_size", size, minimum=1)


def _entry(output: Mapping[str, ShapedT], key: str) -> ShapedT:
    try:
        return output[key]
    except (KeyError, IndexError, TypeError):
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        raise TypeError(f"model must return a dict with {key!r}, but returned {got}.") from None
