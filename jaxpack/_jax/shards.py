"""Running a function on each device's own shard, whether the mesh's axes are explicit or automatic.

The compiler cannot split a loop well: it gathers what the loop slices, and communicates at every
step. Here the arrays are placed once, and the function makes its own collectives.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpack._core.arrays import HasShape
from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import Arrays, vary_together
from jaxpack._jax.partitioned import where_partitioned

MeshAxes = tuple[str, ...]
Placement = Mapping[str, MeshAxes]
"""The mesh axes that split each named axis. One that is left out is whole on every device."""


class Split(NamedTuple):
    """A function of arrays, and how its work may be divided."""

    local: Callable[..., Arrays]
    """Takes a `Placement`, and then one device's shard of each array."""
    names: Sequence[Sequence[str | None]]
    """For each array, the names of its leading axes. An axis with no name is never split."""
    like: Sequence[int]
    """For each result, the array whose leading axes it has."""
    place: Callable[[Placement, Callable[[MeshAxes], int]], Placement]
    """The placement to run in, from the one that the arrays have and the size of some mesh axes."""


def on_shards(split: Split, *arrays: Array) -> Arrays:
    """The results of `split.local`, each sharded as the array that it is like."""
    types = [jax.typeof(x).sharding for x in arrays]
    if mesh := next((x.mesh for x in types if any(x.spec)), None):
        return _on_explicit_shards(split, mesh, [x.spec for x in types], arrays)
    # The compiler cannot call back into a manual region.
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return split.local({}, *arrays)
    return _on_automatic_shards(split, arrays)


def _placed(
    split: Split, mesh: Mesh | AbstractMesh, specs: Sequence[Any], arrays: Sequence[HasShape]
) -> tuple[Placement, tuple[PartitionSpec, ...], tuple[PartitionSpec, ...]]:
    """The placement, and the specs of the arrays and the results in it.

    Where the arrays disagree, the first has its way.
    """

    def count(axes: MeshAxes) -> int:
        return math.prod(mesh.shape[axis] for axis in axes)

    found: dict[str, MeshAxes] = {}
    for names, spec, array in zip(split.names, specs, arrays, strict=True):
        for name, entry, size in zip(names, spec, array.shape, strict=False):
            taken = [axis for axes in found.values() for axis in axes]
            axes = tuple(axis for axis in jax.tree.leaves(entry) if axis not in taken)
            if name and name not in found and count(axes) > 1 and not size % count(axes):
                found[name] = axes
    placement = {name: axes for name, axes in split.place(found, count).items() if axes}
    ins = tuple(PartitionSpec(*(placement.get(x or "") for x in names)) for names in split.names)
    return placement, ins, tuple(ins[i] for i in split.like)


def _on_explicit_shards(
    split: Split, mesh: AbstractMesh, specs: Sequence[PartitionSpec], arrays: Arrays
) -> Arrays:
    placement, ins, outs = _placed(split, mesh, specs, arrays)
    results = jax.shard_map(
        lambda *shards: split.local(placement, *shards),
        mesh=mesh,
        in_specs=ins,
        out_specs=outs,
        # An axis that no spec names may belong to a `vmap` around this.
        axis_names={axis for spec in specs for axis in jax.tree.leaves(tuple(spec))},
        check_vma=False,
    )(*jax.sharding.reshard(arrays, tuple(NamedSharding(mesh, spec) for spec in ins)))
    # Unchecked, they have lost the axes over which they vary in a caller's own `shard_map`.
    varying = vary_together(*results, *arrays)[: len(results)]
    return tuple(
        jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*specs[i][: x.ndim])))
        for x, i in zip(varying, split.like, strict=True)
    )


def _on_automatic_shards(split: Split, arrays: Arrays) -> Arrays:
    def whole(*arrays: Array) -> Arrays:
        return split.local({}, *arrays)

    def partition(mesh: Mesh, inputs: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple[Any, ...]:
        specs = [_spec_in(mesh, x) for x in inputs]
        placement, *in_and_out = _placed(split, mesh, specs, inputs)
        ins, outs = (tuple(NamedSharding(mesh, spec) for spec in each) for each in in_and_out)
        return mesh, functools.partial(_outside_any_mesh, split.local, placement), outs, ins

    def sharding_rule(
        mesh: object, inputs: Sequence[mlir.ir.ShapedType], outputs: Sequence[mlir.ir.ShapedType]
    ) -> str:
        names = [*split.names, *(split.names[i] for i in split.like)]
        terms = [
            " ".join(dict(enumerate(own)).get(i) or f"axis{at}_{i}" for i in range(x.rank))
            for at, (own, x) in enumerate(zip(names, [*inputs, *outputs], strict=True))
        ]
        return f"{', '.join(terms[: len(inputs)])} -> {', '.join(terms[len(inputs) :])}"

    partitioned = compat.custom_partitioning(whole)
    partitioned.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=sharding_rule,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
    )
    return where_partitioned(partitioned, whole, *arrays)


def _outside_any_mesh(local: Callable[..., Arrays], placement: Placement, *shards: Array) -> Arrays:
    """The compiler traces this once it has partitioned the program, perhaps inside `jax.set_mesh`.

    With explicit axes there, each operation would get a sharding that nothing is left to apply.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return local(placement, *shards)


def _spec_in(mesh: Mesh, array: jax.ShapeDtypeStruct) -> list[list[str]]:
    """For each axis of the array, the mesh axes that move its slice, the farthest first."""
    if array.sharding is None:  # GSPMD asks before it has placed every operand.
        return []
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps = np.eye(mesh.devices.ndim, dtype=int)
    moved = {name: slices[mesh.devices[*x]] for name, x in zip(mesh.axis_names, steps, strict=True)}
    starts = [
        {name: x[i].start for name, x in moved.items() if x[i].start} for i in range(array.ndim)
    ]
    return [sorted(each, key=each.__getitem__, reverse=True) for each in starts]
