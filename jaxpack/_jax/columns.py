"""The column functions for JAX arrays. A model is any callable, such as a Flax module."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.columns.entries import Features, Model, as_columns
from jaxpack._core.columns.forward import Runner
from jaxpack._core.columns.merge import merge, round_width
from jaxpack._core.columns.packed import embed_packed
from jaxpack._core.columns.switch import merging_disabled, traces_keep_columns_apart
from jaxpack._jax.arrays import as_array
from jaxpack._jax.packed_columns import gathered, split_like_rows, with_faults_marked
from jaxpack._jax.packing import pack
from jaxpack._jax.planner import plan


def merge_feature_batches(
    features_list: Iterable[Features], *, pad_token_id: int = 0, buckets: Buckets | None = None
) -> dict[str, Any] | None:
    """Stack columns of features into one batch, so that one forward pass serves them all.

    Narrow columns are filled on the right: ids with `pad_token_id`, labels with -100, and the rest
    with 0.

    The fill is on the right even in a left-padded column, so that no position changes. Columns do
    not merge if they differ in their keys, rows or metadata, if floats would need padding, if their
    widths differ with no mask, or if a batch is flattened or an array lacks a row for each sample.
    Inside `jit`, metadata counts as equal only if it is the very same object. A batch keeps its
    width, and not a bucket's, if the model could read the fill.

    >>> short = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> long = {"input_ids": jnp.array([[6, 7]]), "attention_mask": jnp.array([[1, 1]])}
    >>> merge_feature_batches([short, long], pad_token_id=9)["input_ids"]
    Array([[5, 9],
           [6, 7]], dtype=int32)

    Args:
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        pad_token_id: the id that fills a narrow column.
        buckets: widths to round up to, so that few shapes are compiled.

    Returns:
        A dict of `(columns * batch, width)` features, one column after another. It is `None` where
        one batch could give other numbers than separate ones, and the reason is logged once if you
        can fix it.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the ids' dtype cannot hold `pad_token_id`.
    """
    merged = merge(_JAX, as_columns(features_list), pad_token_id)
    if merged is None:
        return None
    return dict(_JAX.for_model(round_width(_JAX, merged, buckets, pad_token_id)))


def chunked_padded_forward(
    model: Model,
    features: Features,
    task: str | None = None,
    mini_batch_size: int | None = None,
    *,
    pad_token_id: int = 0,
    buckets: Buckets | None = None,
) -> tuple[Shaped[Array, "batch tokens dim"], Shaped[Array, "batch tokens"]]:
    """Run `model` on a few rows at a time, each chunk without its trailing padding.

    Padding can be dropped only where the mask is concrete.

    A padded chunk ends after its last real token, or the last of `query_expansion_positions`. A
    flattened one gets its own tokens, offsets, `seq_idx` and `max_length_q`. Images and videos go
    by `num_images_per_sample` and `num_videos_per_sample`, and a chunk with none has no pixel keys.
    If the offsets or those counts are traced, the batch runs in one pass. Chunks save time and not
    memory, since all their activations are kept for the backward pass.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> ids = jnp.array([[5, 0, 0], [6, 7, 0]])
    >>> features = {"input_ids": ids, "attention_mask": ids > 0}
    >>> embeddings, mask = chunked_padded_forward(model, features, mini_batch_size=1)
    >>> embeddings.shape, mask.tolist()
    ((2, 2, 1), [[True, False], [True, True]])

    Args:
        model: called as `model(features)`, or with `task=` if there is one. It returns a dict with
            `token_embeddings` and `attention_mask`.
        features: a padded, flattened or vision batch.
        task: handed to the model.
        mini_batch_size: the rows of one forward pass, or `None` for all.
        pad_token_id: the id that fills a batch up to its bucket.
        buckets: widths to round up to, so that few shapes are compiled.

    Returns:
        The token embeddings `(batch, tokens, dim)` and the model's mask `(batch, tokens)`, as wide
        as the widest chunk.

    Raises:
        ValueError: if `mini_batch_size` is below 1, or the batch's offsets or image counts are
            wrong.
        TypeError: if the model does not return both entries.
    """
    runner = Runner(_JAX, model, pad_token_id, buckets)
    embeddings, mask = runner.tokens(features, task, mini_batch_size)
    return as_array("token_embeddings", embeddings), as_array("attention_mask", mask)


def embed_columns(
    model: Model,
    features_list: Iterable[Features],
    separate_first: bool = True,
    *,
    pad_token_id: int = 0,
    buckets: Buckets | None = None,
) -> list[Shaped[Array, "_batch ..."]]:
    """One embedding for each sequence, from one padded pass where the columns can merge.

    >>> column = {"input_ids": jnp.array([[5, 6]])}
    >>> embed_columns(lambda features: features["input_ids"].sum(axis=1), [column] * 3)
    [Array([11], dtype=int32), Array([11], dtype=int32), Array([11], dtype=int32)]

    Args:
        model: returns `(rows, dim)` embeddings, or a dict with them under `sentence_embedding`.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        separate_first: run the first column, usually a short query, apart from the wide documents.
        pad_token_id: the id that fills a narrow column.
        buckets: widths to round up to, so that few shapes are compiled.

    Returns:
        A list with a `(batch, dim)` array for each column.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the model does not return a row for each sequence.
    """
    runner = Runner(_JAX, model, pad_token_id, buckets)
    embeddings = runner.sentences(features_list, separate_first)
    return _as_arrays("sentence_embedding", embeddings)


def embed_columns_padded(
    model: Model,
    features_list: Iterable[Features],
    mini_batch_size: int | None = None,
    task_default: str | None = None,
    *,
    pad_token_id: int = 0,
    buckets: Buckets | None = None,
) -> tuple[list[Shaped[Array, "_batch _tokens dim"]], list[Bool[Array, "_batch _tokens"]]]:
    """Token embeddings for each column, from merged and chunked padded passes.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> short = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> long = {"input_ids": jnp.array([[6, 7]]), "attention_mask": jnp.array([[1, 1]])}
    >>> embeddings, masks = embed_columns_padded(model, [short, long])
    >>> embeddings[0].shape, masks[0].tolist()
    ((1, 2, 1), [[True, False]])

    Args:
        model: called as `model(features)`, or with `task=` if there is one. It returns a dict with
            `token_embeddings` and `attention_mask`.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        mini_batch_size: the rows of one forward pass, or `None` for all.
        task_default: the task of a column that has no `task` entry.
        pad_token_id: the id that fills a narrow column.
        buckets: widths to round up to, so that few shapes are compiled.

    Returns:
        Two lists with an entry for each column: the embeddings `(batch, tokens, dim)`, and bool
        masks `(batch, tokens)`.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the model does not return a row for each sequence.
    """
    runner = Runner(_JAX, model, pad_token_id, buckets)
    embeddings, masks = runner.token_columns(features_list, mini_batch_size, task_default)
    return _as_arrays("token_embeddings", embeddings), _as_arrays("attention_mask", masks)


def embed_columns_packed(
    model: Model,
    features_list: Iterable[Features],
    *,
    capacity: int | Buckets | None = None,
    check: bool = True,
) -> list[Shaped[Array, "_batch ..."]]:
    """One embedding for each sequence, from one pass over only the real tokens of all columns.

    If the columns' rows are sharded, the buffer's slots are split between the same devices.

    >>> def model(packed):
    ...     ids, count = packed["input_ids"] * 1.0, len(packed["seqlens"])
    ...     return jaxpack.segment_pool(ids, packed["segment_ids"], num_segments=count)
    >>> query = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> text = {"input_ids": jnp.array([[6, 8, 0]]), "attention_mask": jnp.array([[1, 1, 0]])}
    >>> embed_columns_packed(model, [query, text], capacity=4)
    [Array([5.], dtype=float32), Array([7.], dtype=float32)]

    Args:
        model: gets a dict with each per-token feature as `(capacity, ...)`, and with `segment_ids`,
            `positions` and `seqlens` in place of the mask. It returns a row for each of the
            `len(seqlens)` sequences.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total. The
            last two read the mask's values, so they cannot be used under `jit`.
        check: stop on a mask that is not 0/1 or does not fit. Unchecked, each sequence with such a
            mask, or that lost a token, gets NaN.

    Returns:
        A list with a `(batch, dim)` array for each column.

    Raises:
        ValueError: if a column has no 2-D mask or cannot be packed, or the model does not return a
            row for each sequence.
    """
    embeddings = embed_packed(
        _JAX,
        model,
        features_list,
        plan=lambda mask: plan(gathered(mask), capacity=capacity, check=check),
        pack=lambda tokens, layout, fill: pack(gathered(tokens), layout, fill=fill),
        place=split_like_rows,
        finish=(lambda embeddings, *_: embeddings) if check else with_faults_marked,
    )
    return _as_arrays("sentence_embedding", embeddings)


def _as_arrays(name: str, values: Iterable[AnyArray]) -> list[Array]:
    return [as_array(name, value) for value in values]


class _Jax:
    """NumPy arrays stay on the host until the model needs them, so a new width compiles nothing."""

    def is_array(self, value: object) -> TypeGuard[AnyArray]:
        return isinstance(value, jax.Array) or (
            isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
        )

    def is_inexact(self, array: AnyArray) -> bool:
        return jnp.issubdtype(array.dtype, jnp.inexact)

    def holds(self, array: AnyArray, value: int) -> bool:
        if not jnp.issubdtype(array.dtype, jnp.integer):
            return self.is_inexact(array)
        return jnp.iinfo(array.dtype).min <= value <= jnp.iinfo(array.dtype).max

    def equal(self, left: AnyArray, right: AnyArray) -> bool:
        return np.array_equal(left, right)

    def to_host(self, array: AnyArray) -> np.ndarray:
        return np.asarray(array)

    def to_bool(self, array: AnyArray) -> AnyArray:
        with jax.ensure_compile_time_eval():
            return array.astype(bool)

    def join(self, arrays: Sequence[AnyArray], width: int | None = None, fill: int = 0) -> AnyArray:
        if all(isinstance(array, np.ndarray) for array in arrays):
            return _join(np, arrays, width, fill)
        arrays = _as_arrays("a feature", arrays)
        # A mask that a jitted function closes over stays concrete, so its chunks can be trimmed.
        with jax.ensure_compile_time_eval():
            return _join_on_device(jnp, arrays, width, fill)

    def split(self, array: AnyArray, rows: list[int]) -> Sequence[AnyArray]:
        return jnp.split(as_array("the model's output", array), np.cumsum(rows[:-1], dtype=int))

    def per_row(self, value: AnyArray | int, mask: AnyArray) -> AnyArray:
        return jnp.broadcast_to(as_array("prompt_length", value), (len(mask),))

    def for_model(self, features: Features) -> Features:
        converted = {
            key: as_array(repr(key), value)
            for key, value in features.items()
            if isinstance(value, np.ndarray) and self.is_array(value)
        }
        return {**features, **converted} if converted else features

    def merging_disabled(self, columns: Sequence[Features]) -> bool:
        return merging_disabled() or (
            traces_keep_columns_apart() and any(is_traced(*each.values()) for each in columns)
        )


def _join(xp: ModuleType, arrays: Sequence[AnyArray], width: int | None, fill: int) -> AnyArray:
    def widen(array: AnyArray, width: int) -> AnyArray:
        margins = [(0, 0)] * array.ndim
        margins[1] = (0, width - array.shape[1])
        return xp.pad(array, margins, constant_values=np.asarray(fill).astype(array.dtype))

    return xp.concatenate(arrays if width is None else [widen(array, width) for array in arrays])


_join_on_device = jax.jit(_join, static_argnums=(0, 2, 3))
_JAX = _Jax()
