"""Which keys each tile of queries has to read."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxpack._core.primitives import extreme_by_id


def key_ranges(
    segment_ids: Int[Array, " tokens"], tile: int, left: int | None, right: int | None
) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"]]:
    """For each `tile` of queries, the first slot that it may see, and one past the last.

    A tile of filler gets a range that ends before it starts.
    """
    segment_ids = jnp.pad(segment_ids, (0, -len(segment_ids) % tile))
    tokens = len(segment_ids)
    slots = jnp.arange(tokens, dtype=jnp.int32)
    real = segment_ids != 0
    # Ids that collide here share a range, which can only widen it.
    bins = jnp.where(real, segment_ids.astype(jnp.int32) % tokens, tokens)
    first = extreme_by_id(slots, bins, tokens + 1, largest=False, empty=tokens)[bins]
    last = extreme_by_id(slots, bins, tokens + 1, largest=True, empty=0)[bins]
    if left is not None:
        first = jnp.maximum(first, slots - left)
    if right is not None:
        last = slots + jnp.minimum(last - slots, right)
    starts = jnp.where(real, first, tokens).reshape(-1, tile).min(axis=1)
    stops = jnp.where(real, last + 1, 0).reshape(-1, tile).max(axis=1)
    return starts, stops
