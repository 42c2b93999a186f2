"""How tunix splits the rows of a batch between devices."""

from typing import Any

import jax


def row_axes(trainer: Any) -> list[str]:
    """The packed tokens are split over these axes alone, since the others split the weights."""
    return jax.tree.leaves(trainer.config.data_sharding_axis[:1])


def on_the_mesh(x: jax.Array, weights: Any) -> jax.Array:
    """tunix scores some batches before it shards them, and `packed` must still find the mesh."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(weights))
    mesh = next((mesh for mesh in meshes if mesh.auto_axes), None)
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
