"""Packing on several devices. It runs with automatic axes, whatever axes the function was given."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpack._transform.trace.graph import Node, Op, explicit_mesh


def split_of_rows(
    arrays: Sequence[Any], batch: int, among: Sequence[str] | None = None
) -> tuple[Any, tuple[str, ...]]:
    """The mesh, with no explicit axes, and the axes over which the marked arrays' rows are split.

    Under `jit`, an automatic axis does not show what it splits. So those count as far as they
    divide the rows, and the packed buffer is split over them. A caller that knows better says
    `among` which they are.
    """
    shardings = [jax.typeof(x).sharding for x in arrays]
    meshes = [jax.sharding.get_abstract_mesh(), *(x.mesh for x in shardings)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return None, ()
    named = [tuple(jax.tree.leaves(x.spec[0])) for x in shardings if len(x.spec)]
    found = max(named, key=len, default=())
    candidates = [axis for axis in mesh.auto_axes if among is None or axis in among]
    for axis in () if found else candidates:
        if not batch % math.prod(mesh.shape[each] for each in (*found, axis)):
            found += (axis,)
    return automatic(mesh), tuple(axis for axis in found if mesh.shape[axis] > 1)


def automatic(mesh: Any) -> Any:
    if not mesh.explicit_axes:
        return mesh
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def moved_to(mesh: Any, x: Any, spec: PartitionSpec | None = None) -> Any:
    """`x` as an array of this mesh, which differs from its own only in the kinds of its axes."""
    if not isinstance(jax.typeof(x), jax.core.ShapedArray):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, spec or PartitionSpec()))


def constant(node: Node) -> Any:
    if 0 in node.shape:
        return jnp.zeros(node.shape, node.dtype)
    if isinstance(node.constant, jax.Array) and explicit_mesh([node]):
        return moved_to(jax.sharding.get_abstract_mesh(), node.constant)
    return node.constant


def bind_unknown(op: Op, inputs: Sequence[Any], instead: Any = None) -> list[Array]:
    """Apply an operation that has no rule, or a version of it, to arrays of the current mesh."""
    bind = instead or op.bind
    mesh = jax.sharding.get_abstract_mesh()
    with op.equation.ctx.manager:
        own = jax.sharding.get_abstract_mesh()
        typed = own if own.explicit_axes else explicit_mesh([*op.inputs, *op.outputs])
        if not typed or not mesh.auto_axes:
            return bind(*inputs)
        # It may hold a traced program, whose types name the explicit axes.
        pairs = zip(inputs, op.inputs, strict=True)
        found = bind(*(moved_to(typed, x, spec_of(node)) for x, node in pairs))
    return [moved_to(mesh, x) for x in found]


def spec_of(node: Node) -> PartitionSpec | None:
    return node.aval.sharding.spec if hasattr(node.aval, "sharding") else None
