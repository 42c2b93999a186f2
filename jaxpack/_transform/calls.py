"""Calls whose bodies run packed: `remat`, `cond`, `scan` and custom derivatives.

An array crosses a call as its value, packed or not, and its state.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform import axes, sharing, states
from jaxpack._transform.faults import EXACT, ZERO, reads_padding
from jaxpack._transform.graph import Body, Node, Op, differentiable, floats
from jaxpack._transform.grid import Grid
from jaxpack._transform.meshes import varying_over
from jaxpack._transform.run import Run, State

Crossing = tuple[Array, Array | None]


def run_call(run: Run, op: Op) -> None:
    # What a body reads from outside is made there, once, and is what `remat` saves.
    for x in op.inputs:
        if x.is_inexact or not x.home:
            run.compute(x)
    CALLS[op.name](run, op)


def _value(run: Run, node: Node, like: Node) -> Array:
    """The value of `node` in the form of `like`, which may have one leading axis more or less."""
    return run.at(node, _view(node, like)) if like.is_packed else run.whole(node)


def _view(node: Node, like: Node) -> Any:
    view = like.home
    added = node.ndim - like.ndim
    assert view
    return view._replace(
        row=None if view.row is None else view.row + added, column=view.column + added
    )


def _state(run: Run, op: Op, node: Node, like: Node) -> Array | None:
    if not like.is_inexact:
        return None
    added = node.ndim - like.ndim
    wanted = (0,) * (added > 0) + tuple(a + added for a in like.tracked if a + added >= 0)
    state = states.refit(run.state(node), node.tracked, wanted)
    view = _view(node, like) if like.is_packed else None
    if view and not (node.is_packed and node.home == view):
        state = sharing.doubted(run, state, node, view, wanted, op)
        state = states.settled(state, run.real(view, wanted), node.may_be_zero)
    state = states.in_full(state, [node.shape[axis] for axis in wanted])
    # Under `shard_map`, a loop's carry must vary over the same axes in every round.
    return varying_over(state, jax.sharding.get_abstract_mesh().manual_axes)


def _cross(run: Run, op: Op, nodes: Sequence[Node], likes: Sequence[Node]) -> list[Crossing]:
    pairs = zip(nodes, likes, strict=True)
    return [(_value(run, *pair), _state(run, op, *pair)) for pair in pairs]


def _receive(run: Run, nodes: Sequence[Node], crossed: Sequence[Crossing]) -> None:
    for node, (value, state) in zip(nodes, crossed, strict=True):
        run.give(node, value, state)


def _run_body(run: Run, op: Op, body: Body) -> list[Crossing]:
    run.run(body)
    return _cross(run, op, body.results, op.outputs)


def _remat(run: Run, op: Op) -> None:
    def body() -> list[Crossing]:
        inner = run.nested()
        if op.params["differentiated"] and op.params["prevent_cse"]:
            # The compiler would otherwise reuse the forward pass, and keep all its arrays.
            held = [x for x in dict.fromkeys(op.inputs) if x.is_packed]
            values = lax.optimization_barrier([run.at(x, x.home) for x in held])
            _receive(inner, held, list(zip(values, map(run.state, held), strict=True)))
        return _run_body(inner, op, op.bodies[0])

    prevent_cse = op.params["prevent_cse"] is not False
    _receive(
        run, op.outputs, jax.checkpoint(body, prevent_cse=prevent_cse, policy=op.params["policy"])()
    )


def _cond(run: Run, op: Op) -> None:
    index = op.inputs[0]
    branches = [lambda body=body: _run_body(run.nested(), op, body) for body in op.bodies]
    crossed = lax.switch(run.whole(index), branches)
    if index.is_inexact:
        doubt = run.state(index)
        crossed = [(x, jnp.where(doubt > EXACT, doubt, state)) for x, state in crossed]
    _receive(run, op.outputs, crossed)


def _scan(run: Run, op: Op) -> None:
    body = op.bodies[0]
    count = op.carried

    def step(carry: list[Crossing], sliced: list[Crossing]) -> tuple[Any, Any]:
        inner = run.nested()
        _receive(inner, body.params, carry + sliced)
        inner.run(body)
        crossed = _cross(inner, op, body.results, body.params[:count] + op.outputs[count:])
        return crossed[:count], crossed[count:]

    given = _cross(run, op, [x for _, x in op.entries], body.params)
    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, given[:count], given[count:], **options)
    owns = [param.tracked for param in body.params[:count]]
    owns += [tuple(sorted({0, *out.tracked})) for out in op.outputs[count:]]
    for out, own, (value, state) in zip(op.outputs, owns, carry + stacked, strict=True):
        if state is not None:
            state = states.refit(state, own, out.tracked)
            state = (
                states.States(run).blame(op, out, state) if axes.loops_over_tokens(op) else state
            )
        run.give(out, value, state)


class _Custom:
    """A function with a custom derivative. Its rule runs later, so it closes over no array."""

    def __init__(self, run: Run, op: Op) -> None:
        assert op.derivative
        self.op = op
        self.rule = op.derivative
        self.params = [param for param, _ in op.entries]
        self.varied = differentiable(op)
        interpreter: Any = type(run)
        self.start = functools.partial(interpreter, ops=run.ops)

    def entered(self, grid: Grid, values: Sequence[Array], known: Sequence[State]) -> Run:
        run = self.start(grid)
        _receive(run, self.params, list(zip(values, known, strict=True)))
        return run

    def outputs(self, run: Run, body: Body) -> list[Array]:
        run.run(body)
        return [_value(run, *pair) for pair in zip(body.results, self.op.outputs, strict=False)]

    def primal(self, values: list[Array], rest: Any) -> list[Array]:
        grid, known, _ = rest
        return self.outputs(self.entered(grid, values, known), self.op.bodies[0])

    def jvp(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        values, (grid, known, of_extra) = primals
        run = self.entered(grid, values, known)
        varied = [tangents[0][i] for i in self.varied]
        _receive(run, [x for x, _ in self.op.extra], list(zip(varied, of_extra, strict=True)))
        outputs = self.outputs(run, self.rule)
        found = {}
        fault = EXACT
        for tangent, out in axes.derivatives(self.op):
            found[out] = _value(run, tangent, out)
            result = self.rule.results[out.index or 0]
            if run.state(tangent) is not run.state(result):
                own, theirs = (_state(run, self.op, x, _inexact(out)) for x in (tangent, result))
                fault = states.worst(fault, states.fault_in(self._beyond(own, theirs)))
        zeros = (jax.custom_derivatives.zero_from_primal(x) for x in outputs)
        tangents = [found.get(out, zero) for out, zero in zip(self.op.outputs, zeros, strict=True)]
        return run.checked(outputs, fault), tangents

    def _beyond(self, own: State, allowed: State) -> State:
        """A tangent must be exact where its output is, and zero where that is."""
        code = reads_padding(self.op)
        own = jnp.where((allowed == ZERO) & (own == EXACT), code, own)
        return states.blamed(jnp.where(allowed > EXACT, EXACT, own), code)

    def forward(self, values: list[Array], rest: Any) -> tuple[list[Array], Any]:
        grid, known, _ = rest
        return self.outputs(self.entered(grid, values, known), self.op.bodies[1]), (values, rest)

    def backward(self, saved: Any, cotangents: list[Array]) -> tuple[list[Any], None]:
        values, (grid, known, of_extra) = saved
        run = self.entered(grid, values, known)
        given = [cotangents[out.index or 0] for out in floats(self.op.outputs)]
        _receive(run, [x for x, _ in self.op.extra], list(zip(given, of_extra, strict=True)))
        pairs = axes.derivatives(self.op)
        run.run(self.rule.for_results([x for x, _ in pairs]))
        found = {param: _value(run, x, param) for x, param in pairs}
        found |= {x: grid.tokens_only(found[x], x.home) for x in found if x.is_packed}
        fault = states.worst(EXACT, *(self._leak(run, *pair) for pair in pairs))
        return run.checked([found.get(param) for param in self.params], fault), None

    def _leak(self, run: Run, cotangent: Node, param: Node) -> State:
        """A gradient must be exact where its input is, and zero where that is not known."""
        own = states.refit(run.state(cotangent), cotangent.tracked, param.tracked)
        theirs = run.state(param)
        code = reads_padding(self.op)
        if param.is_inexact and not cotangent.is_packed:
            is_zero = states.holds_everywhere(run.whole(cotangent) == 0, param)
            own = jnp.where((theirs > EXACT) & ~is_zero, code, own)
        return states.fault_in(states.blamed(jnp.where(theirs == ZERO, EXACT, own), code))


def _inexact(node: Node) -> Node:
    like = Node(node.aval, home=node.home, is_inexact=True, is_packed=node.is_packed)
    like.labels = node.labels
    return like


def run_primal(run: Run, op: Op) -> None:
    """Run a function without its custom derivative."""
    _receive(run, op.outputs, _run_body(_with_inputs(run, op)[0], op, op.bodies[0]))


def _with_inputs(run: Run, op: Op) -> tuple[Run, list[Crossing]]:
    params = [param for param, _ in op.entries]
    given = _cross(run, op, op.inputs, params)
    inner = run.nested()
    _receive(inner, params, given)
    return inner, given


def _custom(run: Run, op: Op) -> None:
    custom = _Custom(run, op)
    inner, given = _with_inputs(run, op)
    values, known = map(list, zip(*given, strict=True))
    found = [state for _, state in _run_body(inner, op, op.bodies[0])]
    function: Any
    if op.name == "custom_jvp_call":
        pairs = zip(custom.varied, op.extra, strict=True)
        of_extra = [_state(inner, op, custom.params[i], param) for i, (param, _) in pairs]
        function = jax.custom_jvp(custom.primal)
        function.defjvp(custom.jvp)
    else:
        found = [None if state is None else jnp.maximum(state, EXACT) for state in found]
        of_extra = [_of_cotangent(x, out, found[out.index or 0]) for x, out in op.extra]
        function = jax.custom_vjp(custom.primal)
        function.defvjp(custom.forward, custom.backward)
    outputs = function(values, (run.grid, known, of_extra))
    _receive(run, op.outputs, list(zip(outputs, found, strict=True)))


def _of_cotangent(param: Node, out: Node, state: Array | None) -> Array:
    """No result reads an entry that is not known, so its cotangent is zero."""
    is_unread = jnp.zeros([1] * len(out.tracked), bool) if state is None else state > EXACT
    return states.refit(jnp.where(is_unread, jnp.int32(ZERO), EXACT), out.tracked, param.tracked)


CALLS = {
    "remat2": _remat,
    "cond": _cond,
    "scan": _scan,
    "custom_jvp_call": _custom,
    "custom_vjp_call": _custom,
}
