"""What `embed_columns_packed` adds in JAX: a buffer split between devices, and loud faults."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxpack._core.arrays import AnyArray
from jaxpack._core.layout import Layout
from jaxpack._jax.arrays import as_array


def gathered(tree: PyTree) -> PyTree:
    """With no explicit sharding, since any row's tokens may go to any device's slots."""

    def whole(x: AnyArray) -> AnyArray:
        if not isinstance(x, jax.Array) or not any(jax.typeof(x).sharding.spec):
            return x
        return jax.sharding.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()))

    return jax.tree.map(whole, tree)


def split_like_rows(mask: AnyArray, packed: AnyArray) -> AnyArray:
    """`packed`, with its slots split between the devices that hold the rows of `mask`."""
    if not isinstance(mask, jax.Array) or not mask.size or not packed.size:
        return packed
    mesh = jax.typeof(mask).sharding.mesh
    rows = jax.typeof(mask).sharding.spec[0]
    if rows:
        is_even = not len(packed) % math.prod(mesh.shape[axis] for axis in jax.tree.leaves(rows))
        placed = NamedSharding(mesh, PartitionSpec(rows if is_even else None))
        return jax.sharding.reshard(packed, placed)
    if jax.device_count() == 1 or mesh.manual_axes:
        return packed
    # Only the compiler knows an automatic sharding. It gives the operands of an elementwise
    # operation the same one, before it sees that this `where` changes no value.
    parts = math.gcd(len(mask), len(packed))
    # Under `vmap` over an explicit axis, JAX cannot tell how some of these reshapes are sharded.
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    by_part = jnp.reshape(packed, (parts, -1), out_sharding=whole)
    like_rows = jnp.reshape(mask, (parts, -1), out_sharding=whole).any(1, keepdims=True)
    return jnp.where(like_rows, by_part, by_part).reshape(packed.shape, out_sharding=whole)


def with_faults_marked(embeddings: AnyArray, mask: AnyArray, layout: Layout[Array]) -> Array:
    """NaN for each sequence that lost a token, or whose mask is not all 0 and 1."""
    embeddings = as_array("sentence_embedding", embeddings)
    mask = gathered(mask)
    is_sound = ((mask != 0).sum(1) == layout.seqlens) & ((mask == 0) | (mask == 1)).all(1)
    # This is what a gather fills with: NaN, or the extreme value of a dtype that has none.
    loud = jnp.zeros(1, embeddings.dtype).at[1].get(mode="fill")
    return jnp.where(jnp.expand_dims(is_sound, range(1, embeddings.ndim)), embeddings, loud)
