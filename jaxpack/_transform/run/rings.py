"""Reading from a table of which each device holds one share, by passing the shares round."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.primitives import lookup
from jaxpack._jax.arrays import vary_together


def take_from_ring(
    axes: tuple[str, ...],
    devices: int,
    reach: int | None,
    share: Array,
    indices: Array,
    device: Array,
) -> Array:
    """The entries at `indices`, under `shard_map`. They lie on the devices within `reach`."""
    share, indices, device = vary_together(share, indices, device)
    first = 0 if reach is None or 2 * reach >= devices else -reach
    stop = -first + 1 if first else devices

    def passed(share: Array, by: int) -> Array:
        return lax.ppermute(share, axes, [(i, (i + by) % devices) for i in range(devices)])

    # The backward pass would otherwise keep each hop's choice, for every feature.
    @jax.checkpoint
    def read(share: Array, number: Array | int, found: Array) -> Array:
        inside = indices - (device - number) % devices * len(share)
        is_here = jnp.expand_dims((inside >= 0) & (inside < len(share)), range(1, share.ndim))
        return jnp.where(is_here, lookup(share, inside), found)

    def hop(carry: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        share = passed(carry[0], 1)
        return (share, read(share, number, carry[1])), None

    share = passed(share, first) if first else share
    found = read(share, first, jnp.zeros((), share.dtype))
    return lax.scan(hop, (share, found), jnp.arange(first + 1, stop, dtype=jnp.int32))[0][1]
