"""`jax.nn.dot_product_attention`, run packed."""

from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxpack._core.arrays import is_traced
from jaxpack._jax.attention.api import segment_attention
from jaxpack._jax.attention.mask import WindowLike, read_traced_side
from jaxpack.nn._mask import SegmentMask


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: SegmentMask | ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, which runs packed if the mask is a `SegmentMask`.

    A key is then seen only if both the mask and the other arguments allow it, except that a token
    of a block sees the rest of it to its right. With any other mask, this calls JAX's own function.

    >>> v = jnp.array([2.0, 4.0, 10.0, 20.0]).reshape(4, 1, 1)
    >>> mask = SegmentMask(jnp.array([1, 1, 2, 2]))
    >>> dot_product_attention(0 * v, 0 * v, v, mask=mask, is_causal=True).ravel()
    Array([ 2.,  3., 10., 15.], dtype=float32)

    Args:
        query: `(*rows, tokens, heads, dim)`.
        key: `(*rows, key_tokens, key_heads, dim)`, where `key_heads` divides `heads`.
        value: `(*rows, key_tokens, key_heads, dim)`.
        bias: added to the scores. Refused when packed.
        mask: a `SegmentMask`, or any mask that JAX takes. If the keys lie in another buffer, a
            `SegmentMask` must have their `key_segment_ids`.
        scale: multiplies the scores; `dim ** -0.5` by default.
        is_causal: hide the tokens to a query's right.
        query_seq_lengths: the real queries of each row. Refused when packed.
        key_value_seq_lengths: the real keys of each row. Refused when packed.
        local_window_size: how many tokens a query sees to its `(left, right)`, besides its own, or
            one number for both.
        implementation: JAX's kernel. When packed, the mask's `implementation` is used instead.
        return_residual: also return the log of each softmax's denominator. Refused when packed.

    Returns:
        `(*rows, tokens, heads, dim)`, with zeros on filler.

    Raises:
        ValueError: if a packed call has an argument that is refused, or the shapes do not fit.
    """
    unpacked: dict[str, Any] = {
        "bias": bias,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    if not isinstance(mask, SegmentMask):
        unpacked |= {"implementation": implementation, "return_residual": return_residual}
        unpacked |= {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}
        return jax.nn.dot_product_attention(query, key, value, mask=mask, **unpacked)
    for name, given in (unpacked | {"return_residual": return_residual or None}).items():
        if given is not None:
            raise ValueError(
                f"{name} cannot be used with a SegmentMask. Leave it out, or pass the dense "
                "mask=jaxpack.segment_mask(segment_ids)."
            )
    if scale is not None and is_traced(scale):
        query = (jnp.asarray(query) * scale).astype(jnp.result_type(query))
        scale = 1.0
    return segment_attention(
        query,
        key,
        value,
        mask.segment_ids,
        causal=mask.causal or is_causal,
        window=_narrower(mask.window, local_window_size),
        scale=scale,
        key_segment_ids=mask.key_segment_ids,
        block_ids=mask.block_ids,
        soft_cap=mask.soft_cap,
        sinks=mask.sinks,
        implementation=mask.implementation,
    )


def _narrower(window: WindowLike | None, size: Any) -> WindowLike | None:
    if size is None or not isinstance(window, Iterable | None):
        return window
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if window is None:
        return sides
    smaller = _smaller_traced if is_traced(*jax.tree.leaves((window, sides))) else min
    left, right = (smaller(*pair) for pair in zip(window, sides, strict=True))
    return left, right


def _smaller_traced(side: object, other: object) -> jax.Array:
    return jnp.minimum(read_traced_side(side), read_traced_side(other))
