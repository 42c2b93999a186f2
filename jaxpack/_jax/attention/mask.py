"""Reading who sees whom from a caller's arguments, and `segment_mask`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Integer

from jaxpack._core.arrays import is_traced
from jaxpack._core.attention import MAX_WINDOW, Mask, make_mask, read_window
from jaxpack._core.shared_layout import PrefixTree
from jaxpack._jax.arrays import integers
from jaxpack._jax.segments import read_ids

WindowLike = tuple[int | Array, int | Array] | Array


def make_jax_mask(
    segment_ids: object, key_segment_ids: object, block_ids: object, causal: bool, window: object
) -> Mask[Array]:
    if is_traced(causal):
        raise TypeError("causal must be static. A window may be traced.")

    def read(window: object) -> Mask[Array]:
        return make_mask(_read_ids, segment_ids, key_segment_ids, block_ids, causal, window)

    if not is_traced(*jax.tree.leaves(window)):
        return read(jax.tree.map(_as_python, window))
    sides = list(window) if isinstance(window, jax.Array) and window.ndim else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise ValueError(f"window must be (left, right), got {window!r}.")
    mask = read((0, 0))
    left, right = map(read_traced_side, sides)
    right = jnp.minimum(right, 0) if causal else right
    zeros = jnp.zeros_like(mask.ids, jnp.int32)
    return dataclasses.replace(mask, lefts=zeros + left, rights=zeros + right)


def _read_ids(value: object, name: str) -> Array:
    ids = read_ids(value, name)
    return ids if isinstance(ids, jax.Array) else jax.device_put(ids)


def read_traced_side(side: object) -> Array:
    """One side of a traced window, cut before any change of dtype could wrap it.

    An exported program could not refuse a value below 0. So that means no limit, as in flash-attn.
    """
    if not is_traced(side):
        return jnp.int32(read_window((_as_python(side), 0), False)[0])
    value = integers("window", side)
    if value.ndim:
        raise ValueError(f"each side of window must be one int, got shape {value.shape}.")
    cut = jnp.minimum(value, min(MAX_WINDOW, jnp.iinfo(value.dtype).max)).astype(jnp.int32)
    return jnp.where(value < 0, MAX_WINDOW, cut)


def _as_python(side: object) -> object:
    return side.tolist() if isinstance(side, jax.Array | np.ndarray) else side


def segment_mask(
    segment_ids: Integer[ArrayLike, "*rows tokens"] | PrefixTree[jax.Array],
    *,
    causal: bool = False,
    window: WindowLike | None = None,
    key_segment_ids: Integer[ArrayLike, "*rows key_tokens"] | None = None,
    block_ids: Integer[ArrayLike, "*rows tokens"] | None = None,
) -> Bool[Array, "*rows 1 tokens key_tokens"]:
    """A dense attention mask, for models that take nothing else. It gives up packing's speed.

    >>> segment_mask([1, 1, 0], causal=True).astype(int)
    Array([[[1, 0, 0],
            [1, 1, 0],
            [0, 0, 1]]], dtype=int32)

    Args:
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 marks filler. Or
            a `SharedLayout` or its `branches`, with `causal`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own. On branches it
            counts positions.
        key_segment_ids: `(*rows, key_tokens)`, for cross-attention to another packed buffer.
        block_ids: `(*rows, tokens)`. Tokens of one segment that have the same id, other than 0,
            see each other both ways, but no further to the left than `window` allows.

    Returns:
        `(*rows, 1, tokens, key_tokens)` bool, true where the query may see the key. Filler sees
        only itself, so no row is empty. With `key_segment_ids`, filler and a query whose segment
        has no key see nothing, and the model decides what that gives.

    Raises:
        ValueError: if `window` is not two ints from 0 up, or the options do not fit together.
    """
    mask = make_jax_mask(segment_ids, key_segment_ids, block_ids, causal, window)
    return mask.dense_mask(jnp.arange)
