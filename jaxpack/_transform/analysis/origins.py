"""The first pass: which arrays come from a product, from random bits, or from a tangent."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.collectives import Collective, OnShards
from jaxpack._transform.rules.kernels import PerToken
from jaxpack._transform.rules.rule import Rule, is_product
from jaxpack._transform.rules.shapes import RandomBits
from jaxpack._transform.trace.graph import Body, Graph, Node, Op


class Origins(NamedTuple):
    """
    Attributes:
        learned: what comes from a matrix product, as masks and positions do not.
        tangents: what comes from a tangent in a custom rule, so all work on it must be linear.
        varying: for each mesh axis of a `shard_map`, what may differ between its devices.
    """

    learned: frozenset[Node]
    random: frozenset[Node]
    tangents: frozenset[Node]
    varying: Mapping[str, frozenset[Node]]


def find_origins(graph: Graph) -> Origins:
    forward = (op for op in graph.ops if isinstance(op, Call) and not op.has_own_gradient)
    names = {name for op in graph.ops if isinstance(op, OnShards) for name in op.mesh_axes}
    return Origins(
        descendants(graph.body, made_by=lambda op: is_product(op) or isinstance(op, PerToken)),
        descendants(graph.body, made_by=lambda op: isinstance(op, RandomBits)),
        descendants(graph.body, (link.inner for op in forward for link in op.extra)),
        {name: _varying(graph, name) for name in names},
    )


def _varying(graph: Graph, name: str) -> frozenset[Node]:
    """The types cannot say: without `check_vma` they are silent, and with it weights vary too."""
    links = (link for op in graph.ops if isinstance(op, OnShards) for link in op.entries)
    split = (x.inner for x in links if any(name in dict(each) for each in x.splits or ()))

    def may_vary(op: Op) -> bool:
        if isinstance(op, Rule):
            return name in op.mesh_axes
        # A custom gradient sees each device's part of a weight's gradient, which packing changes.
        return not isinstance(op, Call) or op.has_own_gradient

    def is_uniform(op: Op) -> bool:
        return isinstance(op, Collective) and op.is_uniform and name in op.mesh_axes

    found: set[Node] = set()
    given = set(split)
    for op in graph.ops:
        if isinstance(op, OnShards):
            body = op.bodies[0]
            found |= descendants(body, given.intersection(body.params), may_vary, is_uniform)
    return frozenset(found)


def descendants(
    body: Body,
    nodes: Iterable[Node] = (),
    made_by: Callable[[Op], bool] = lambda op: False,
    ends_at: Callable[[Op], bool] = lambda op: False,
) -> frozenset[Node]:
    found = set(nodes)

    def visit(body: Body) -> None:
        for op in body.ops:
            if isinstance(op, Call):
                enter(op)
            if (made_by(op) or not found.isdisjoint(op.inputs)) and not ends_at(op):
                found.update(op.outputs)

    def enter(op: Call) -> None:
        found.update(link.inner for link in op.entries if link.outer in found)
        while True:
            for body in op.bodies:
                visit(body)
            if not (new := {param for param, result in op.carries if result in found} - found):
                break
            found.update(new)
        found.update(link.outer for link in op.exits if link.inner in found)
        found.update(link.inner for link in op.extra if link.outer in found)
        if op.derivative:
            visit(op.derivative)

    visit(body)
    return frozenset(found)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        is_new = node not in found
        found.add(node)
        if is_new and (op := node.op):
            if not isinstance(op, Call):
                pending += op.inputs
            elif node.index is not None:
                pending += [body.results[node.index] for body in op.bodies]
            else:
                pending += [link.outer for link in op.entries if link.inner is node]
                pending += [result for param, result in op.carries if param is node]
    return found
