"""Packing on several devices. It runs with automatic axes, whatever axes the function was given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpack._jax.arrays import vary_together
from jaxpack._transform import rules
from jaxpack._transform.graph import Node, Op

PLACING = ("reshard", "sharding_constraint")


def split_of_rows(arrays: Sequence[Any], batch: int) -> tuple[Any, tuple[str, ...]]:
    """The mesh, with no explicit axes, and the axes over which the marked arrays' rows are split.

    Under `jit`, an automatic axis does not show what it splits. So those count as far as they
    divide the rows, and the packed buffer is split over them.
    """
    shardings = [jax.typeof(x).sharding for x in arrays]
    meshes = [jax.sharding.get_abstract_mesh(), *(x.mesh for x in shardings)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return None, ()
    named = [tuple(jax.tree.leaves(x.spec[0])) for x in shardings if len(x.spec)]
    found = max(named, key=len, default=())
    for axis in () if found else mesh.auto_axes:
        if not batch % math.prod(mesh.shape[each] for each in (*found, axis)):
            found += (axis,)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    return automatic, tuple(axis for axis in found if mesh.shape[axis] > 1)


def moved_to(mesh: Any, x: Any, spec: PartitionSpec | None = None) -> Any:
    """`x` as an array of this mesh, which differs from its own only in the kinds of its axes."""
    if not isinstance(jax.typeof(x), jax.core.ShapedArray):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, spec or PartitionSpec()))


def varying_over(x: Array, axes: Sequence[str]) -> Array:
    missing = {*axes} - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def constant(node: Node) -> Any:
    if 0 in node.shape:
        return jnp.zeros(node.shape, node.dtype)
    has_explicit_axes = hasattr(node.aval, "sharding") and node.aval.sharding.mesh.explicit_axes
    if has_explicit_axes and isinstance(node.constant, jax.Array):
        return moved_to(jax.sharding.get_abstract_mesh(), node.constant)
    return node.constant


def bind(op: Op, inputs: Sequence[Any], changes: Mapping[str, Any]) -> list[Array]:
    mesh = jax.sharding.get_abstract_mesh()
    own = op.equation.ctx.cur_abstract_mesh
    is_typed = any(
        _mesh_of(x).explicit_axes for x in (*op.inputs, *op.outputs) if hasattr(x.aval, "sharding")
    )
    if op.name == "reshard" or (op.name == "sharding_constraint" and is_typed):
        spec = op.params["dst_sharding" if op.name == "reshard" else "sharding"].spec
        is_split = any(spec) and not mesh.empty
        return [lax.with_sharding_constraint(inputs[0], spec) if is_split else inputs[0]]
    if op.name == "pvary":
        return [varying_over(inputs[0], op.params["axes"])]
    if rules.rule_of(op) or op.name == "iota":
        placed = {name: None for name in ("sharding", "out_sharding") if name in op.params}
        return op.bind(*vary_together(*inputs), **changes, **({} if op.name in PLACING else placed))
    if not is_typed:
        with op.equation.ctx.manager:
            return op.bind(*inputs, **changes)
    # It may hold a traced program, whose types name the explicit axes.
    own = (
        next(_mesh_of(x) for x in (*op.outputs, *op.inputs) if _mesh_of(x).explicit_axes)
        if own.empty
        else own
    )
    typed = [
        moved_to(own, x, node.aval.sharding.spec) for x, node in zip(inputs, op.inputs, strict=True)
    ]
    with op.equation.ctx.manager:
        found = op.bind(*typed, **changes)
    return [moved_to(mesh, x) for x in found]


def _mesh_of(node: Node) -> Any:
    return node.aval.sharding.mesh
