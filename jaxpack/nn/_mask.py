"""`SegmentMask`, which carries the arguments of `segment_attention` through a Flax layer."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Integer

from jaxpack._core.shared_layout import PrefixTree
from jaxpack._jax.attention.choice import Implementation
from jaxpack._jax.attention.mask import WindowLike

_Static = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]


class _NotAnArrayError(TypeError, AttributeError):
    """An `AttributeError` too, so that `hasattr` on a mask still answers."""


@dataclasses.dataclass(frozen=True, eq=False)
class SegmentMask:
    """The `mask=` that runs a Flax attention layer, or `dot_product_attention`, packed.

    >>> from flax import nnx
    >>> layer = enable_packing(nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))
    >>> layer(jnp.ones((4, 8)), mask=SegmentMask(jnp.array([1, 1, 2, 0]), causal=True)).shape
    (4, 8)

    Args:
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 marks filler. Or
            a `SharedLayout` or its `branches`, with `causal`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own. On branches it
            counts positions. It may be traced.
        key_segment_ids: `(*rows, key_tokens)`, for a layer that takes its keys from another array.
        block_ids: `(*rows, tokens)`. Tokens of one segment that have the same id, other than 0,
            see each other both ways, but no further to the left than `window` allows.
        soft_cap: the scaled scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks: `(heads,)` logits that join the softmax's denominator. They get a gradient.
        implementation: a kernel of `jaxpack.segment_attention`, or `None` for the fastest.
    """

    __module__ = "jaxpack.nn"

    segment_ids: Integer[ArrayLike, "*rows tokens"] | PrefixTree[jax.Array]
    _: dataclasses.KW_ONLY
    causal: bool = False
    window: WindowLike | None = None
    key_segment_ids: Integer[ArrayLike, "*rows key_tokens"] | None = None
    block_ids: Integer[ArrayLike, "*rows tokens"] | None = None
    soft_cap: float | None = None
    sinks: Float[ArrayLike, " heads"] | None = None
    implementation: Implementation | None = None

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("ndim", "shape", "dtype", "astype"):
            raise AttributeError(name)
        raise _NotAnArrayError(
            "a SegmentMask was used as an array. Hand it unchanged to "
            "jaxpack.nn.dot_product_attention, or to a Flax layer that has "
            "attention_fn=jaxpack.nn.attention (see enable_packing) and decode=False: a packed "
            "batch cannot be decoded, nor its mask combined with another."
        )


def _flatten(mask: SegmentMask) -> tuple[list[tuple[Any, object]], _Static]:
    """A window of Python ints stays static, since the fused kernels take no other."""
    static = ["causal", "soft_cap", "implementation"]
    are_ints = all(isinstance(side, int | np.integer) for side in jax.tree.leaves(mask.window))
    if are_ints and not vars(mask).get("_window_is_leaf"):
        static.append("window")
    fields = {field.name: vars(mask)[field.name] for field in dataclasses.fields(mask)}
    settings = tuple((name, fields.pop(name)) for name in static)
    children = [(jax.tree_util.GetAttrKey(name), x) for name, x in fields.items()]
    return children, (tuple(fields), settings)


def _unflatten(static: _Static, children: Iterable[Any]) -> SegmentMask:
    names, settings = static
    mask = SegmentMask(**dict(zip(names, children, strict=True)), **dict(settings))
    # Mapping the leaves to ints, as for vmap's in_axes, must not change the tree's structure.
    vars(mask)["_window_is_leaf"] = "window" in names
    return mask


jax.tree_util.register_pytree_with_keys(SegmentMask, _flatten, _unflatten)
