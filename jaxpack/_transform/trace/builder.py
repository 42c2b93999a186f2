"""Building a graph from a jaxpr."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxpack._transform.trace.graph import Body, Graph, Identity, Node, Op, hashable

Ops = dict[Hashable, Op]
"""A body's operations in order, by what each computes."""


class Builder:
    def __init__(self, rule_for: Callable[[JaxprEqn], type[Op]]) -> None:
        self._rule_for = rule_for
        self._ops: list[Op] = []
        self._key: list[Hashable] = []
        self._numbers: dict[Node, int] = {}
        self._constants: dict[Hashable, Node] = {}
        self._derivatives = 0

    def graph(self, jaxpr: Any) -> Graph:
        variables = (*jaxpr.constvars, *jaxpr.invars)
        params = [self.add(Node(var.aval, is_argument=True)) for var in variables]
        ops: Ops = {}
        body = self._body(params, ops, self._run(jaxpr, params, ops, ()))
        return Graph(body, self._ops, list(self._numbers), tuple(self._key))

    def apart(self, closed: Any, derivatives: int = 0) -> Graph:
        """The graph of a program that an operation holds, but that is not interpreted."""
        builder = Builder(self._rule_for)
        builder._derivatives = derivatives
        params = [builder.add(Node(aval, is_argument=True)) for aval in closed.in_avals]
        ops: Ops = {}
        body = builder._body(params, ops, builder._inline(closed, params, ops, ()))
        return Graph(body, builder._ops, list(builder._numbers), tuple(builder._key))

    def add(self, node: Node) -> Node:
        self._numbers[node] = len(self._numbers)
        self._key.append(node.aval)
        return node

    def body_of(
        self,
        op: Op,
        closed: Any,
        given: Sequence[Node],
        params: Sequence[Node] = (),
        is_derivative: bool = False,
    ) -> Body:
        """`given` are the jaxpr's inputs. Those that are not in `params` are read from outside."""
        ops: Ops = {}
        self._derivatives += is_derivative
        results = self._inline(closed, given, ops, (op.equation, *op.callers))
        self._derivatives -= is_derivative
        return self._body(params, ops, results)

    def _body(self, params: Sequence[Node], ops: Ops, results: list[Node]) -> Body:
        self._key.append(tuple(self._numbers[node] for node in results))
        return Body(params, [*ops.values()], results).for_results(results)

    def _constant(self, value: Any, aval: Any) -> Node:
        # A NumPy array may be changed between two calls.
        is_fixed = isinstance(value, jax.Array)
        key = aval, Identity(value) if is_fixed else np.asarray(value).tobytes()
        if key not in self._constants:
            self._constants[key] = self.add(Node(aval, constant=value))
            self._key.append(key)
        return self._constants[key]

    def _inline(self, closed: Any, given: Sequence[Node], ops: Ops, callers: Any) -> list[Node]:
        constants = [self._constant(x, jax.typeof(x)) for x in getattr(closed, "consts", ())]
        return self._run(getattr(closed, "jaxpr", closed), [*constants, *given], ops, callers)

    def _run(self, jaxpr: Any, given: Sequence[Node], ops: Ops, callers: Any) -> list[Node]:
        nodes = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(var: Any) -> Node:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else nodes[var]

        for equation in jaxpr.eqns:
            outputs = self._outputs(equation, list(map(read, equation.invars)), ops, callers)
            nodes.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _outputs(
        self, equation: JaxprEqn, inputs: list[Node], ops: Ops, callers: Any
    ) -> list[Node]:
        avals = [var.aval for var in equation.outvars]
        if not equation.effects and all(0 in getattr(x, "shape", ()) for x in avals):
            return [self.add(Node(aval)) for aval in avals]
        rule = self._rule_for(equation)
        if (inner := rule.replacement(equation, self._derivatives)) is not None:
            return self._inline(inner, inputs, ops, (equation, *callers))
        if simpler := rule.simplified(equation, inputs):
            return self._inline(*simpler, ops, (equation, *callers))
        # Each layer makes the same masks and rotations again.
        key: Hashable = equation.primitive, hashable(equation.params), *inputs
        if equation.effects or list(jaxprs_in_params(equation.params)):
            key = object()
        if key not in ops:
            op = self._op(rule, equation, inputs, callers)
            ops[key] = op if op.open(self) else self._op(Op, equation, inputs, callers)
            self._key.append((ops[key].settings, tuple(self._numbers[x] for x in inputs)))
        return ops[key].outputs

    def _op(self, rule: type[Op], equation: JaxprEqn, inputs: list[Node], callers: Any) -> Op:
        op = rule(equation, inputs, callers, len(self._ops))
        self._ops.append(op)
        for node in op.outputs:
            self.add(node)
        return op
