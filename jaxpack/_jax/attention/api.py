"""`segment_attention`."""

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.attention import (
    Mask,
    check_attention_shapes,
    check_sinks,
    read_dropout,
    read_soft_cap,
)
from jaxpack._core.shared_layout import PrefixTree
from jaxpack._jax.arrays import in_jax_dtype, tree_varying_together
from jaxpack._jax.attention.choice import Implementation, attend
from jaxpack._jax.attention.dropout import draw_seeds
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions
from jaxpack._jax.attention.mask import WindowLike, make_jax_mask
from jaxpack._jax.routes import jitted


def segment_attention(
    q: Float[ArrayLike, "*rows tokens heads dim"],
    k: Float[ArrayLike, "*rows key_tokens key_heads dim"],
    v: Float[ArrayLike, "*rows key_tokens key_heads value_dim"],
    segment_ids: Integer[ArrayLike, "*rows tokens"] | PrefixTree[jax.Array],
    *,
    causal: bool = False,
    window: WindowLike | None = None,
    scale: float | None = None,
    key_segment_ids: Integer[ArrayLike, "*rows key_tokens"] | None = None,
    block_ids: Integer[ArrayLike, "*rows tokens"] | None = None,
    soft_cap: float | None = None,
    sinks: Float[ArrayLike, " heads"] | None = None,
    dropout: float = 0.0,
    dropout_key: Array | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*rows tokens heads value_dim"]:
    """Attention in which a token sees only its own segment. Filler gives zeros.

    The cost follows the segments' lengths, not the square of the buffer's, and one compilation
    serves every mix of lengths. Half precision is accumulated in float32.

    >>> v = jnp.array([2.0, 4.0, 6.0, 10.0, 20.0]).reshape(5, 1, 1)
    >>> segment_attention(0 * v, 0 * v, v, [1, 1, 1, 2, 2], causal=True, window=(1, 0)).ravel()
    Array([ 2.,  3.,  5., 10., 15.], dtype=float32)

    Args:
        q: `(*rows, tokens, heads, dim)`.
        k: `(*rows, key_tokens, key_heads, dim)`, where `key_heads` divides `heads`.
        v: `(*rows, key_tokens, key_heads, value_dim)`.
        segment_ids: `(*rows, tokens)` integers, 0 on filler. A segment whose tokens are not
            adjacent is right, but slower. Or a `SharedLayout` or its `branches`, with `causal`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own. On branches it
            counts positions. It may be traced, and then a side below 0 has no limit.
        scale: multiplies the scores; `dim ** -0.5` by default.
        key_segment_ids: `(*rows, key_tokens)`, for cross-attention to another packed buffer. A
            query whose segment has no key gives zeros.
        block_ids: `(*rows, tokens)`. Tokens of one segment that have the same id, other than 0,
            see each other both ways, but no further to the left than `window` allows.
        soft_cap: the scaled scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks: `(heads,)` logits that join the softmax's denominator. They get a gradient.
        dropout: the chance that each attention weight is dropped.
        dropout_key: the random key that dropout needs.
        implementation: by default `"splash"` on a TPU and `"cudnn"` or else `"pallas"` on CUDA,
            where they can run. Otherwise `"xla"`, which runs anywhere and has every option.
            `"dense"` is the quadratic reference, and the only one with forward-mode and higher
            derivatives.

    Returns:
        `(*rows, tokens, heads, value_dim)`.

    Raises:
        ValueError: if the shapes or the options do not fit together, or the named implementation
            cannot run.
        TypeError: if q, k and v are not floats, or `causal`, `scale`, `soft_cap` or `dropout` is
            traced.
    """
    mask = make_jax_mask(segment_ids, key_segment_ids, block_ids, causal, window)
    return checked_attention(
        (q, k, v), mask, implementation, scale, soft_cap, sinks, dropout, dropout_key
    )


def checked_attention(
    qkv: tuple[object, object, object],
    mask: Mask[Array],
    implementation: Implementation | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: object,
    dropout: float,
    dropout_key: Array | None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
) -> Array:
    """`segment_attention`, with the last two arguments that a Flax layer adds."""
    q, k, v = map(in_jax_dtype, "qkv", qkv)
    check_attention_shapes(q, k, v, mask.ids, mask.key_ids)
    if not jnp.issubdtype(jnp.result_type(q, k, v), jnp.floating):
        raise TypeError(f"q, k and v must be floats, got dtype {q.dtype}.")
    if is_traced(scale, soft_cap, dropout):
        raise TypeError(
            "scale, soft_cap and dropout must be static. To learn a scale, multiply q by it."
        )
    if sinks is not None:
        check_sinks(sinks := in_jax_dtype("sinks", sinks), q)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    options = KernelOptions(scale, precision, read_soft_cap(soft_cap), read_dropout(dropout))
    if dropout and dropout_key is None:
        raise ValueError(f"dropout={dropout} needs a dropout_key. Pass a new one at each step.")
    key = dropout_key if dropout else None
    return _attention((q, k, v), mask, sinks, key, options, implementation, broadcast_dropout)


@jitted("segment_attention", (4, 5, 6))
def _attention(
    qkv: tuple[AnyArray, ...],
    mask: Mask[Array],
    sinks: Array | None,
    key: Array | None,
    options: KernelOptions,
    name: Implementation | None,
    broadcast_dropout: bool,
) -> Array:
    dtype = jnp.result_type(*qkv)
    q, k, v = (jnp.asarray(x, dtype) for x in qkv)
    shape = (*q.shape[:-1], v.shape[-1])
    if 0 in shape or not k.size:
        return jnp.zeros(shape, dtype)
    q = q.reshape(*q.shape[:-2], k.shape[-2], -1, q.shape[-1])
    if sinks is not None:
        totals = jnp.zeros_like(q[..., 0], jnp.promote_types(dtype, jnp.float32))
        sinks = totals + sinks.astype(totals.dtype).reshape((1,) * (q.ndim - 3) + q.shape[-3:-1])
    seeds = None if key is None else draw_seeds(key, q, broadcast_dropout)
    inputs, sinks = tree_varying_together(
        jax.tree.map(jnp.asarray, (Inputs(q, k, v, mask, seeds), sinks))
    )
    return attend(name, options, inputs, sinks).reshape(shape)
