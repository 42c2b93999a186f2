"""Work along an axis that an explicit mesh has split, where JAX refuses to shift or scatter."""

from collections.abc import Callable, Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxpack._core.runtime.compiling import ResultT


def across_shards(
    function: Callable[..., ResultT], arrays: Sequence[object], axis: int, *, kept: int
) -> ResultT:
    """`function(*arrays)`, which the compiler partitions if any of them has `axis` split.

    The results are then sharded as the first `kept` axes of that array are.
    """
    for array in arrays:
        if isinstance(array, jax.Array) and array.ndim > axis:
            mesh = jax.typeof(array).sharding.mesh
            spec = jax.typeof(array).sharding.spec
            if spec[axis]:
                placed = NamedSharding(mesh, PartitionSpec(*spec[:kept]))
                return jax.sharding.auto_axes(function, out_sharding=placed)(*arrays)
    return function(*arrays)
