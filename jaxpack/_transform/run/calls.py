"""Calls whose bodies run packed. An array crosses one as its value and its taint."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform.analysis.labels import View
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.elementwise import varying_over
from jaxpack._transform.rules.rule import EXACT
from jaxpack._transform.run.faults import Taint
from jaxpack._transform.run.frame import Frame, Interpret, refit
from jaxpack._transform.run.sharing import taint_in_view
from jaxpack._transform.run.taint import in_full, once_packed, read_by, taint_of, worst_over
from jaxpack._transform.trace.graph import Body, Node

Crossing = tuple[Array, Taint]


def value_like(frame: Frame, node: Node, like: Node) -> Array:
    """The value of `node` in the form of `like`, which may have one leading axis more or less."""
    return frame.at(node, view) if (view := _view_like(frame, node, like)) else frame.whole(node)


def _view_like(frame: Frame, node: Node, like: Node) -> View | None:
    view = frame.packed_view(like)
    return view and view.moved({axis: axis + node.ndim - like.ndim for axis in view.axes})


def receive(frame: Frame, nodes: Sequence[Node], crossed: Sequence[Crossing]) -> Frame:
    for node, (value, taint) in zip(nodes, crossed, strict=True):
        frame.give(node, value, taint)
    return frame


class Boundary:
    """The edge of one call."""

    def __init__(self, op: Call, interpret: Interpret) -> None:
        self.op = op
        self.interpret = interpret

    def taint_like(self, frame: Frame, node: Node, like: Node) -> Array:
        added = node.ndim - like.ndim
        shifted = [axis + added for axis in frame.axes.tracked(like) if axis + added >= 0]
        wanted = (0, *shifted) if added > 0 else tuple(shifted)
        view = _view_like(frame, node, like)
        if view and view != frame.packed_view(node):
            taint = taint_in_view(frame, node, view, wanted, self.op, self.interpret)
            taint = once_packed(taint, frame.real(view, wanted), frame.placement[node].may_be_zero)
        else:
            taint = refit(taint_of(frame, node), frame.axes.tracked(node), wanted)
        taint = in_full(taint, [node.shape[axis] for axis in wanted])
        # Under `shard_map`, a loop's carry must vary over the same axes in every round.
        axes = set(jax.sharding.get_abstract_mesh().manual_axes).difference(frame.grid.alike)
        return varying_over(worst_over(taint, frame.grid.alike), tuple(axes))

    def cross(self, frame: Frame, nodes: Sequence[Node], likes: Sequence[Node]) -> list[Crossing]:
        return [
            (
                value_like(frame, node, like),
                self.taint_like(frame, node, like) if frame.placement[like].is_inexact else None,
            )
            for node, like in zip(nodes, likes, strict=True)
        ]

    def entering(self, frame: Frame) -> list[Crossing]:
        entries = self.op.entries
        return self.cross(frame, [x.outer for x in entries], [x.inner for x in entries])

    def through(self, frame: Frame, body: Body, given: list[Crossing]) -> list[Crossing]:
        op = self.op
        inner = receive(frame.nested(), body.params, given)
        if op.must_recompute:
            # The compiler would otherwise reuse the forward pass, and keep all its arrays.
            held = [x for x in dict.fromkeys(op.inputs) if frame.packed_view(x)]
            values = lax.optimization_barrier([frame.own(x) for x in held])
            inner.given.update(zip(held, values, strict=True))
        self.interpret(inner, body)
        likes = [*body.params[: op.carried], *op.outputs[op.carried :]]
        return self.cross(inner, body.results, likes)

    def call(self, frame: Frame) -> None:
        op = self.op
        bodies = [functools.partial(self.through, frame, body) for body in op.bodies]
        selector = frame.whole(op.selector) if op.selector else None
        crossed = op.run(bodies, self.entering(frame), selector)
        for i, (out, (value, taint)) in enumerate(zip(op.outputs, crossed, strict=True)):
            tracked = frame.axes.tracked(out)
            if taint is not None and op.is_loop:
                is_carried = i < op.carried
                own = frame.axes.tracked(op.entries[i].inner) if is_carried else {0, *tracked}
                taint = refit(taint, sorted(own), tracked)
                if frame.axes.loops_over_tokens(op):
                    taint = read_by(frame, op, out, taint)
            if op.selector and frame.placement[op.selector].is_inexact:
                of_selector = taint_of(frame, op.selector)
                taint = jnp.where(of_selector > EXACT, of_selector, taint)
            frame.give(out, value, taint)
