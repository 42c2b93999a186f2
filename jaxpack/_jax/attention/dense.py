"""The reference: attention under a whole `(tokens, tokens)` mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._jax.attention.dropout import dropout_factors
from jaxpack._jax.attention.filler import cleaned, on_real
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions


def dense(options: KernelOptions, inputs: Inputs, sinks: Array | None) -> Array:
    q, k, v, mask, seeds, _ = cleaned(inputs)
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def dot(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(wide), b.astype(wide), precision=options.precision)

    seen = mask.dense_mask(jnp.arange)[..., None, :, :]
    scores = jnp.where(seen, options.capped(dot("...qhgd,...khd->...hgqk", q, k)), -jnp.inf)
    # One more column holds the sink, and all the weight of a query that has no key.
    spare = jnp.full_like(scores[..., :1], -jnp.inf)
    if sinks is not None:
        spare = jnp.moveaxis(sinks, -3, -1)[..., None]
    spare = jnp.where(seen.any(-1, keepdims=True), spare, 0)
    weights = jax.nn.softmax(jnp.concatenate([scores, spare], axis=-1))[..., :-1]
    if seeds is not None:
        weights *= dropout_factors(options.dropout, seeds, *map(jnp.arange, scores.shape[-2:]))
    return on_real(mask.ids, dot("...hgqk,...khd->...qhgd", weights, v).astype(q.dtype))
