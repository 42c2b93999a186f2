"""The reference: attention under a whole `(tokens, tokens)` mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._core.attention import dense_mask
from jaxpack._jax.attention.kernel import Options
from jaxpack._jax.attention.masking import cleaned, on_real


def dense(options: Options, segment_ids: Array, q: Array, k: Array, v: Array) -> Array:
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def dot(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(wide), b.astype(wide), precision=options.precision)

    q, k, v = cleaned(segment_ids, q, k, v)
    slots = jnp.arange(segment_ids.shape[-1])
    seen = dense_mask(segment_ids, slots, options.left, options.right)[..., None, :, :]
    scores = dot("...qhgd,...khd->...hgqk", q, k) * options.scale
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    return on_real(segment_ids, dot("...hgqk,...khd->...qhgd", weights, v).astype(q.dtype))
