"""Flax's own multi-head attention, run packed."""

from collections.abc import Callable
from typing import Any, TypeVar

from flax import linen, nnx
from flax.linen.dtypes import promote_dtype
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpack._jax.attention.api import checked_attention
from jaxpack._jax.attention.mask import make_jax_mask
from jaxpack.nn._layers import check_keeps_tokens_apart
from jaxpack.nn._mask import SegmentMask
from jaxpack.nn._self_attention import check_is_self_attention

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: SegmentMask | Array | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: linen.Module | nnx.Module | None = None,
    is_causal: bool = False,
    force_fp32_for_softmax: bool | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
) -> Array:
    """An `attention_fn` for NNX and Linen: packed under a `SegmentMask`, else Flax's own.

    The layer calls it, with the arguments of Flax's `dot_product_attention`.

    >>> layer = linen.MultiHeadAttention(num_heads=2, attention_fn=attention)
    >>> x = jnp.ones((4, 8))
    >>> mask = SegmentMask(jnp.array([1, 1, 2, 0]))
    >>> layer.init_with_output(jax.random.key(0), x, mask=mask)[0].shape
    (4, 8)

    Args:
        query: `(*rows, tokens, heads, dim)`.
        key: `(*rows, key_tokens, key_heads, dim)`.
        value: `(*rows, key_tokens, key_heads, value_dim)`.
        bias: added to the scores. Refused when packed.
        mask: a `SegmentMask`, or any mask that Flax takes.
        broadcast_dropout: whether all heads share their dropout.
        dropout_rng: the key for dropout.
        dropout_rate: the chance that each attention weight is dropped.
        deterministic: turns dropout off.
        dtype: the dtype of the computation.
        precision: that of the matrix products.
        module: where to sow the attention weights. Refused when packed.
        is_causal: hide the tokens to a query's right. Only NNX passes it.
        force_fp32_for_softmax: only Linen passes it. A packed softmax is always at least float32.
        qk_attn_weights_einsum: Linen's custom product for the scores. Refused when packed.
        attn_weights_value_einsum: Linen's custom product for the output. Refused when packed.

    Returns:
        `(*rows, tokens, heads, value_dim)`.

    Raises:
        ValueError: if a packed call asks for something that needs the attention weights, or the
            layer takes its keys from another array and the mask has no `key_segment_ids`.
    """
    if not isinstance(mask, SegmentMask):
        options: dict[str, Any] = {
            "broadcast_dropout": broadcast_dropout,
            "dropout_rng": dropout_rng,
            "dropout_rate": dropout_rate,
            "deterministic": deterministic,
            "dtype": dtype,
            "precision": precision,
            "module": module,
        }
        # Only Linen passes force_fp32_for_softmax, and only NNX passes is_causal.
        if force_fp32_for_softmax is None:
            return nnx.dot_product_attention(
                query, key, value, bias, mask, is_causal=is_causal, **options
            )
        return linen.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            force_fp32_for_softmax=force_fp32_for_softmax,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
            **options,
        )
    refused = {
        "a bias": bias is not None,
        "sow_weights": module is not None,
        "a custom einsum": qk_attn_weights_einsum or attn_weights_value_einsum,
    }
    for feature, is_asked in refused.items():
        if is_asked:
            raise ValueError(
                f"packed attention never builds the attention weights, so it cannot honour "
                f"{feature}. Drop it, or pass the dense mask=jaxpack.segment_mask(segment_ids)."
            )
    if mask.key_segment_ids is None and query.shape[:-2] == key.shape[:-2]:
        check_is_self_attention()
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    ids = mask.segment_ids, mask.key_segment_ids, mask.block_ids
    return checked_attention(
        (query, key, value),
        make_jax_mask(*ids, mask.causal or is_causal, mask.window),
        mask.implementation,
        scale=None,
        soft_cap=mask.soft_cap,
        sinks=mask.sinks,
        dropout=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )


def enable_packing(model: ModuleT) -> ModuleT:
    """Let every `nnx.MultiHeadAttention` in `model` take a `SegmentMask`.

    The parameters do not change, nor the results under any other mask. Every other Flax layer in
    `model` must work on each token alone. What a module of your own computes cannot be seen from
    here: check it with `jaxpack.testing.assert_packed_matches_padded`.

    >>> layer = nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))
    >>> enable_packing(layer).attention_fn is attention
    True

    Args:
        model: any NNX module. It is changed in place.

    Returns:
        `model`.

    Raises:
        ValueError: if it holds no such layer, or one has an `attention_fn` of its own, or it holds
            a layer that may mix tokens, such as a convolution, a recurrence or batch norm.
    """
    layers = [(p, m) for p, m in nnx.iter_modules(model) if isinstance(m, nnx.MultiHeadAttention)]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no nnx.MultiHeadAttention. "
            "Call jaxpack.segment_attention in your own attention layer."
        )
    for path, layer in layers:
        if layer.attention_fn not in (nnx.dot_product_attention, attention):
            raise ValueError(
                f"the layer at {path} has its own attention_fn, which would be lost. "
                "Have that function call jaxpack.nn.attention."
            )
    check_keeps_tokens_apart(model)
    for _, layer in layers:
        layer.attention_fn = attention
    return model
