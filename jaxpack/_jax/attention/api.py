"""`segment_attention`."""

import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.attention import check_attention_shapes, read_window
from jaxpack._jax.arrays import in_jax_dtype, vary_together
from jaxpack._jax.attention.choice import Implementation, attend
from jaxpack._jax.attention.kernel import Options
from jaxpack._jax.routes import jitted
from jaxpack._jax.segments import read_ids


def segment_attention(
    q: Float[ArrayLike, "*rows tokens heads dim"],
    k: Float[ArrayLike, "*rows tokens key_heads dim"],
    v: Float[ArrayLike, "*rows tokens key_heads value_dim"],
    segment_ids: Integer[ArrayLike, "*rows tokens"],
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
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
        k: `(*rows, tokens, key_heads, dim)`, where `key_heads` divides `heads`.
        v: `(*rows, tokens, key_heads, value_dim)`.
        segment_ids: `(*rows, tokens)` integers, 0 on filler. A segment whose tokens are not
            adjacent is right, but slower.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own.
        scale: multiplies the scores; `dim ** -0.5` by default.
        implementation: by default `"splash"` on a TPU and `"pallas"` on CUDA where they can run,
            else `"xla"`, which runs anywhere. `"dense"` is the quadratic reference, and the only
            one with forward-mode and higher derivatives.

    Returns:
        `(*rows, tokens, heads, value_dim)`.

    Raises:
        ValueError: if the shapes do not fit together, or the named implementation cannot run.
        TypeError: if q, k and v are not floats, or `causal` or `scale` is traced.
    """
    return checked_attention((q, k, v), segment_ids, causal, window, scale, implementation)


def checked_attention(
    qkv: tuple[object, object, object],
    segment_ids: object,
    causal: bool,
    window: tuple[int, int] | None,
    scale: float | None,
    implementation: Implementation | None,
    precision: PrecisionLike = None,
) -> Array:
    """`segment_attention`, with the `precision` that a Flax layer may ask for."""
    (q, k, v), ids = map(in_jax_dtype, "qkv", qkv), read_ids(segment_ids)
    check_attention_shapes(q, k, v, ids)
    if not jnp.issubdtype(jnp.result_type(q, k, v), jnp.floating):
        raise TypeError(f"q, k and v must be floats, got dtype {q.dtype}.")
    if is_traced(causal, scale):
        raise TypeError("causal and scale must be static. To learn a scale, multiply q by it.")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    options = Options(*read_window(window, causal), scale, precision)
    return _attention(ids, q, k, v, options, implementation)


@jitted("segment_attention", (4, 5))
def _attention(
    ids: AnyArray,
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    options: Options,
    name: Implementation | None,
) -> Array:
    dtype, shape = jnp.result_type(q, k, v), (*q.shape[:-1], v.shape[-1])
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    ids, q, k, v = vary_together(*map(jnp.asarray, (ids, q, k, v)))
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    grouped = q.reshape(*k.shape[:-1], -1, q.shape[-1])
    return attend(name, options, ids, grouped, k, v).reshape(shape)
