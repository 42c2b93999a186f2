"""The first pass: which arrays come from a product, from random bits, or from a tangent."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.rule import is_product
from jaxpack._transform.rules.shapes import RandomBits
from jaxpack._transform.trace.graph import Body, Graph, Node, Op


class Origins(NamedTuple):
    """
    Attributes:
        learned: what comes from a matrix product, as masks and positions do not.
        tangents: what comes from a tangent in a custom rule, so all work on it must be linear.
    """

    learned: frozenset[Node]
    random: frozenset[Node]
    tangents: frozenset[Node]


def find_origins(graph: Graph) -> Origins:
    forward = (op for op in graph.ops if isinstance(op, Call) and not op.has_own_gradient)
    return Origins(
        descendants(graph.body, made_by=is_product),
        descendants(graph.body, made_by=lambda op: isinstance(op, RandomBits)),
        descendants(graph.body, (link.inner for op in forward for link in op.extra)),
    )


def descendants(
    body: Body, nodes: Iterable[Node] = (), made_by: Callable[[Op], bool] = lambda op: False
) -> frozenset[Node]:
    found = set(nodes)

    def visit(body: Body) -> None:
        for op in body.ops:
            if isinstance(op, Call):
                enter(op)
            if made_by(op) or not found.isdisjoint(op.inputs):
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
