"""Dropout that any tile can draw for itself: each weight's fate is a hash of its two slots."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Array


def draw_seeds(key: Array, q: Array, is_broadcast: bool) -> Array:
    """Two words for each row and head of q, or the same two for all of them."""
    shape = (*q.shape[:-4], 1, *q.shape[-3:-1], 2)
    drawn = (1,) * (len(shape) - 1) + (2,) if is_broadcast else shape
    return jnp.broadcast_to(jax.random.bits(key, drawn, jnp.uint32), shape)


def dropout_factors(rate: float, seeds: Array, queries: Array, keys: Array) -> Array:
    """`(*rows, key_heads, group, queries, keys)`: 0 on a dropped weight, and a gain elsewhere."""
    words = (seeds[..., 0, :, :, i, None, None] for i in range(2))
    slots = (x.astype(jnp.uint32) for x in (queries[:, None], keys[None]))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*words, *slots))
    return jnp.where(bits < np.uint32(rate * 2**32), 0.0, 1 / (1 - rate))
