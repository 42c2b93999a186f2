"""Functions with a custom derivative, whose rule runs packed too."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform.analysis import Analysis
from jaxpack._transform.rules.calls import Custom
from jaxpack._transform.rules.rule import EXACT, ZERO
from jaxpack._transform.run.calls import Boundary, receive, value_like
from jaxpack._transform.run.faults import Taint, attributed, fault_in, reads_padding
from jaxpack._transform.run.frame import Frame, Interpret, refit
from jaxpack._transform.run.taint import everywhere, taint_of, worst
from jaxpack._transform.trace.graph import Body, Node


class CustomBoundary(Boundary):
    """The rule runs later, so it closes over no array.

    Beside the inputs it gets the `rest`: the grid, their taints, and the extra parameters' taints.
    """

    op: Custom

    def __init__(self, op: Custom, interpret: Interpret, analysis: Analysis) -> None:
        super().__init__(op, interpret)
        assert op.derivative
        self.rule = op.derivative
        self.analysis = analysis

    def call(self, frame: Frame) -> None:
        op = self.op
        given = self.entering(frame)
        # Unless it is probing, only the taints of this pass are used.
        is_idle = op.has_own_gradient and not frame.is_probing
        crossed = self.through(frame, op.bodies[0], lax.stop_gradient(given) if is_idle else given)
        if frame.is_probing and op.has_own_gradient:
            receive(frame, op.outputs, crossed)
            return
        found = [taint for _, taint in crossed]
        function: Any
        if op.has_own_gradient:
            found = [None if taint is None else jnp.maximum(taint, EXACT) for taint in found]
            of_extra = [
                _of_cotangent(frame, x, out, found[out.index or 0]) for out, x, *_ in op.extra
            ]
            function = jax.custom_vjp(self._primal)
            function.defvjp(self._forward, self._backward)
        else:
            inner = receive(frame.nested(), op.bodies[0].params, given)
            of_extra = [self.taint_like(inner, partner, x) for partner, x, *_ in op.extra]
            function = jax.custom_jvp(self._primal)
            function.defjvp(self._jvp)
        outputs = function([x for x, _ in given], (frame.grid, [x for _, x in given], of_extra))
        receive(frame, op.outputs, list(zip(outputs, found, strict=True)))

    def _run(self, body: Body, primals: Any, extra: Sequence[Array] = ()) -> Frame:
        values, (grid, taints, of_extra) = primals
        given = list(zip([*values, *extra], taints + of_extra, strict=False))
        frame = receive(Frame(self.analysis, grid), self.rule.params[: len(given)], given)
        self.interpret(frame, body)
        return frame

    def _outputs(self, frame: Frame, body: Body) -> list[Array]:
        return [value_like(frame, *x) for x in zip(body.results, self.op.outputs, strict=False)]

    def _primal(self, values: list[Array], rest: Any) -> list[Array]:
        return self._outputs(self._run(self.op.bodies[0], (values, rest)), self.op.bodies[0])

    def _forward(self, values: list[Array], rest: Any) -> tuple[list[Array], Any]:
        body = self.op.bodies[1]
        return self._outputs(self._run(body, (values, rest)), body), (values, rest)

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        frame = self._run(self.rule, primals, [tangents[0][i] for i in self.op.varied])
        outputs = self._outputs(frame, self.rule)
        found = list(map(jax.custom_derivatives.zero_from_primal, outputs))
        fault = EXACT
        for tangent, out in self.op.derivatives:
            index = out.index or 0
            found[index] = value_like(frame, tangent, out)
            result = self.rule.results[index]
            if taint_of(frame, tangent) is not taint_of(frame, result):
                own, allowed = (self.taint_like(frame, x, out) for x in (tangent, result))
                fault = worst(fault, self._fault_in_tangent(own, allowed))
        return frame.checked(outputs, fault), found

    def _fault_in_tangent(self, own: Taint, allowed: Taint) -> Taint:
        """A tangent must be exact where its output is, and zero where that is."""
        code = reads_padding(self.op)
        own = jnp.where((allowed == ZERO) & (own == EXACT), code, own)
        return fault_in(attributed(jnp.where(allowed > EXACT, EXACT, own), code))

    def _backward(self, saved: Any, cotangents: list[Array]) -> tuple[list[Any], None]:
        pairs = self.op.derivatives
        given = [cotangents[link.outer.index or 0] for link in self.op.extra]
        frame = self._run(self.rule.for_results([x for x, _ in pairs]), saved, given)
        found = {param: value_like(frame, x, param) for x, param in pairs}
        for param in found:
            if view := frame.packed_view(param):
                found[param] = frame.grid.tokens_only(found[param], view)
        fault = worst(EXACT, *(self._fault_in_gradient(frame, *pair) for pair in pairs))
        return frame.checked([found.get(link.inner) for link in self.op.entries], fault), None

    def _fault_in_gradient(self, frame: Frame, cotangent: Node, param: Node) -> Taint:
        """A gradient must be exact where its input is, and zero where that is not known."""
        own = refit(taint_of(frame, cotangent), *map(frame.axes.tracked, (cotangent, param)))
        theirs = taint_of(frame, param)
        code = reads_padding(self.op)
        if frame.placement[param].is_inexact and not frame.packed_view(cotangent):
            is_zero = everywhere(frame, frame.whole(cotangent) == 0, param)
            own = jnp.where((theirs > EXACT) & ~is_zero, code, own)
        return fault_in(attributed(jnp.where(theirs == ZERO, EXACT, own), code))


def _of_cotangent(frame: Frame, param: Node, out: Node, taint: Array | None) -> Array:
    """No result reads an entry that is not known, so its cotangent is zero."""
    tracked = frame.axes.tracked(out)
    is_unread = jnp.zeros([1] * len(tracked), bool) if taint is None else taint > EXACT
    return refit(jnp.where(is_unread, jnp.int32(ZERO), EXACT), tracked, frame.axes.tracked(param))
