"""The column functions for JAX arrays. A model is any callable, such as a Flax module."""

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.columns.features import Features, Model, as_columns
from jaxpack._core.columns.forward import embed_sentences, embed_token_columns, embed_tokens
from jaxpack._core.columns.merge import merge, round_width
from jaxpack._core.columns.packed import embed_packed
from jaxpack._core.columns.switch import merging_disabled, traces_keep_columns_apart
from jaxpack._jax.arrays import as_array
from jaxpack._jax.packing import pack
from jaxpack._jax.planner import plan


def merge_feature_batches(
    features_list: Iterable[Features], *, pad_token_id: int = 0, buckets: Buckets | None = None
) -> dict[str, Any] | None:
    """Stack `n` columns of `(batch, width_i)` features into one batch of `(n * batch, width)`.

    Narrow columns are filled on the right: ids with `pad_token_id`, labels with -100, the rest
    with 0. `width` is the widest column's, or its bucket. The result is None where one batch could
    give other numbers than separate ones, and the reason is logged once if it can be fixed.

    >>> short = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> long = {"input_ids": jnp.array([[6, 7]]), "attention_mask": jnp.array([[1, 1]])}
    >>> merge_feature_batches([short, long], pad_token_id=9)["input_ids"]
    Array([[5, 9],
           [6, 7]], dtype=int32)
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
    """Run `model` on `mini_batch_size` rows at a time. Return its token embeddings and its mask.

    `model(features)`, or `model(features, task=task)`, returns a dict with `token_embeddings` and
    `attention_mask`. If the mask is concrete, each chunk drops its trailing padding, down to a
    width of `buckets` if those are given. The results are as wide as the widest chunk.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> ids = jnp.array([[5, 0, 0], [6, 7, 0]])
    >>> features = {"input_ids": ids, "attention_mask": ids > 0}
    >>> embeddings, mask = chunked_padded_forward(model, features, mini_batch_size=1)
    >>> embeddings.shape, mask.tolist()
    ((2, 2, 1), [[True, False], [True, True]])
    """
    embeddings, mask = embed_tokens(
        _JAX, model, features, task, mini_batch_size, pad_token_id, buckets
    )
    return as_array("token_embeddings", embeddings), as_array("attention_mask", mask)


def embed_columns(
    model: Model,
    features_list: Iterable[Features],
    separate_first: bool = True,
    *,
    pad_token_id: int = 0,
    buckets: Buckets | None = None,
) -> list[Shaped[Array, "_batch ..."]]:
    """One `(batch, dim)` embedding for each column, from one padded pass where they can merge.

    `model(features)` returns the embeddings, or a dict with them under `sentence_embedding`. With
    `separate_first`, the first column, usually a short query, runs apart from the wide documents.

    >>> column = {"input_ids": jnp.array([[5, 6]])}
    >>> embed_columns(lambda features: features["input_ids"].sum(axis=1), [column] * 3)
    [Array([11], dtype=int32), Array([11], dtype=int32), Array([11], dtype=int32)]
    """
    embeddings = embed_sentences(_JAX, model, features_list, separate_first, pad_token_id, buckets)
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
    """Token embeddings `(batch, tokens, dim)` and a bool mask `(batch, tokens)` for each column.

    All columns merge if they can, and run through `chunked_padded_forward`. A column's task is its
    `task` entry, or else `task_default`.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> short = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> long = {"input_ids": jnp.array([[6, 7]]), "attention_mask": jnp.array([[1, 1]])}
    >>> embeddings, masks = embed_columns_padded(model, [short, long])
    >>> embeddings[0].shape, masks[0].tolist()
    ((1, 2, 1), [[True, False]])
    """
    embeddings, masks = embed_token_columns(
        _JAX, model, features_list, mini_batch_size, task_default, pad_token_id, buckets
    )
    return _as_arrays("token_embeddings", embeddings), _as_arrays("attention_mask", masks)


def embed_columns_packed(
    model: Model,
    features_list: Iterable[Features],
    *,
    capacity: int | Buckets | None = None,
    check: bool = True,
) -> list[Shaped[Array, "_batch ..."]]:
    """One `(batch, dim)` embedding for each column, from one pass over only the real tokens.

    `model` gets a dict with each per-token feature as `(capacity, ...)`, and with the layout's
    `segment_ids`, `positions` and `seqlens` in place of the mask. It returns a row for each of the
    `len(seqlens)` sequences, as `embed_columns` expects. `capacity` and `check` are as in `plan`.

    >>> def model(packed):
    ...     ids, count = packed["input_ids"] * 1.0, len(packed["seqlens"])
    ...     return jaxpack.segment_pool(ids, packed["segment_ids"], num_segments=count)
    >>> query = {"input_ids": jnp.array([[5]]), "attention_mask": jnp.array([[1]])}
    >>> text = {"input_ids": jnp.array([[6, 8, 0]]), "attention_mask": jnp.array([[1, 1, 0]])}
    >>> embed_columns_packed(model, [query, text], capacity=4)
    [Array([5.], dtype=float32), Array([7.], dtype=float32)]
    """
    planner = functools.partial(plan, capacity=capacity, check=check)
    return _as_arrays("sentence_embedding", embed_packed(_JAX, model, features_list, planner, pack))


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
