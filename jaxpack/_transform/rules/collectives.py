"""`shard_map`, and the operations between its devices."""

import math
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxpack._core.runtime import compat
from jaxpack._transform.rules.calls import Call, Link
from jaxpack._transform.rules.rule import Across, Aligned, Zeros, define
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Node


def _own_axes(equation: JaxprEqn) -> frozenset[str]:
    """The mesh axes that it makes manual, if it is a `shard_map`."""
    return frozenset(equation.params.get("newly_manual_axes", ()))


class OnShards(Call):
    """Its body has the shapes of one device's share."""

    @property
    def mesh_axes(self) -> frozenset[str]:
        return _own_axes(self.equation)

    @property
    def settings(self) -> Hashable:
        specs = self.params["in_specs"], self.params["out_specs"]
        return self.equation.primitive, self.mesh_settings, specs

    @property
    def mesh_settings(self) -> Hashable:
        return self.params["mesh"], self.mesh_axes, self.params["check_vma"]

    @classmethod
    def rounds(cls, params: dict[str, Any]) -> int:
        """Devices that get the same inputs count once, as they would outside."""
        used = {axis for spec in params["in_specs"] for axis in jax.tree.leaves(tuple(spec))}
        return math.prod(params["mesh"].shape[axis] for axis in used)

    def open(self, builder: Builder) -> bool:
        specs = *self.params["in_specs"], *self.params["out_specs"]
        if any(map(_own_axes, self.callers)) or any(x.unreduced or x.reduced for x in specs):
            return False
        body = self.params[self.program]
        params = [builder.add(Node(var.aval, self)) for var in body.invars]
        triples = zip(self.inputs, params, self.params["in_specs"], strict=True)
        self.entries = [self._link(*each) for each in triples]
        sizes = {name: self.params["mesh"].shape[name] for name in self.mesh_axes}
        with compat.as_in_shard_map(sizes, self.params["check_vma"]):
            self.bodies = [builder.body_of(self, body, params, params)]
        return True

    @property
    def exits(self) -> list[Link]:
        triples = zip(self.outputs, self.bodies[0].results, self.params["out_specs"], strict=True)
        return [self._link(*each) for each in triples]

    def _link(self, outer: Node, inner: Node, spec: Any) -> Link:
        sizes = self.params["mesh"].shape
        names = map(jax.tree.leaves, (*spec, *[None] * (outer.ndim - len(spec))))
        splits = (tuple((name, sizes[name]) for name in each if sizes[name] > 1) for each in names)
        return Link(outer, inner, splits=tuple(splits))


class Collective(Aligned):
    """
    Attributes:
        dimension: the parameter that names the axis which it gathers or scatters, if any.
        is_uniform: all devices along its mesh axes get the same.
    """

    zeros = Zeros.ALL
    dimension = ""
    is_uniform = True

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.mesh_axes = _names(self.equation)
        self.is_uniform &= self.params.get("axis_index_groups") is None

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        is_named = not any(isinstance(name, int) for name in _names(equation))
        is_tiled = equation.params.get("tiled", True)
        return is_named and is_tiled and len(equation.invars) == 1 and super().applies(equation)

    @property
    def is_traced_with_mesh(self) -> bool:
        """Whether its `shard_map` is in the graph. If not, each device has a layout of its own."""
        return any(_own_axes(x).issuperset(self.mesh_axes) for x in self.callers)

    def mixes(self, axis: int) -> bool:
        return axis == self.params.get(self.dimension)


def _names(equation: JaxprEqn) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(equation.params.get("axes", equation.params.get("axis_name"))))


define("shard_map", OnShards)
define("psum psum_invariant", Collective, across=Across.NONE, is_linear=True)
define("pmax pmin", Collective, across=Across.NONE)
define("all_gather all_gather_invariant", Collective, dimension="all_gather_dimension")
define("reduce_scatter", Collective, dimension="scatter_dimension", is_uniform=False)
