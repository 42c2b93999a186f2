"""How tunix splits the rows of a batch between devices."""

from typing import Any

import jax
from jax.interpreters import pxla


def row_axes(trainer: Any) -> list[str]:
    """The packed tokens are split over these axes alone, since the others split the weights."""
    return jax.tree.leaves(trainer.config.data_sharding_axis[:1])


def on_the_mesh(x: jax.Array) -> jax.Array:
    """tunix scores some batches before it shards them, and `packed` must still find the mesh."""
    mesh = pxla.thread_resources.env.physical_mesh
    if mesh.empty:
        return x
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
