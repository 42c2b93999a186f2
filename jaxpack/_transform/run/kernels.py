"""Running a fused attention kernel on the grid, and asking it who sees whom.

With queries and keys of zero, a kernel gives each query the mean of the values that it sees. So
values of 1 on the keys that are not known show which queries those reach, whatever the mask is.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform.analysis.labels import View
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.kernels import FusedAttention
from jaxpack._transform.rules.rule import EXACT, ZERO, broadcast
from jaxpack._transform.run import meshes, sharing
from jaxpack._transform.run.faults import Taint, differs_between_rows
from jaxpack._transform.run.frame import Frame, Interpret, on_cells, refit
from jaxpack._transform.run.grid import Grid, scrambled
from jaxpack._transform.run.shards import ShardBoundary
from jaxpack._transform.run.taint import in_full, once_packed, read_by, taint_of, worst
from jaxpack._transform.trace.graph import Node

HEAD_START = 2048.0
"""A product of a query and a key that outweighs any ordinary bias, but no mask."""
ROUNDING = 1e-5
"""By how much of its size a shared token's output may differ between rows, in float32."""


class Reach(NamedTuple):
    """For each query and head: whether it sees a marked key, and whether it sees none at all."""

    is_reached: Array
    is_blind: Array


class Answers(NamedTuple):
    """What the layers that have the same mask have in common."""

    padding: Array
    reach: Reach
    is_unshared: Array | None


def run_kernel(frame: Frame, op: FusedAttention, interpret: Interpret) -> None:
    out = op.outputs[0]
    tracked = frame.axes.tracked(out)
    value = meshes.bind_unknown(op, list(map(frame.whole, op.inputs)))[0]
    of_queries, *of_keys = (_taint(frame, op, x, interpret) for x in op.tokens)
    by_key = in_full(worst(*of_keys), op.tokens[2].shape[:-1])
    answers = _answers(frame, op, interpret)
    reach = answers.reach
    if not frame.analysis.is_counted:
        # Other keys than the padding's are tainted only if a result is, or if a mask hides them.
        is_new = ((by_key > EXACT) != answers.padding).any()
        probe = _Probe(frame, op)
        reach = lax.cond(is_new, lambda: probe.reach(by_key > EXACT), lambda: answers.reach)
    lead = range(out.ndim - 1)
    own = [axis if axis < op.shared_axes(out) else None for axis in range(op.tokens[0].ndim - 1)]
    taint = worst(refit(of_queries, own, lead), jnp.where(reach.is_reached, by_key.max(), EXACT))
    taint = refit(jnp.where(reach.is_blind, ZERO, taint), lead, tracked)
    taint = read_by(frame, op, out, taint)
    if view := frame.packed_view(out):
        assert answers.is_unshared is not None
        differs = answers.is_unshared | _differs(frame.grid, lax.stop_gradient(value), view)
        fault = jnp.where(on_cells(differs, view, tracked), differs_between_rows(op), ZERO)
        taint = once_packed(worst(taint, fault), frame.real(view, tracked), True)
        value = frame.grid.pack(value, view)
    frame.give(out, value, taint)


def ask_before(frame: Frame, call: Call, interpret: Interpret) -> None:
    """Probe the kernels of a call outside it, if their masks are made outside."""
    masks = frame.analysis.kernels
    for body in call.bodies if masks else ():
        ops = list(body.walk())
        kernels = [op for op in ops if isinstance(op, FusedAttention) and op in masks]
        inside = set(body.nodes() if kernels else ())
        for op in kernels:
            number, sources, host, *_ = masks[op]
            if number in frame.answers or not inside.isdisjoint(sources):
                continue
            answer = functools.partial(_answers, op=op, interpret=interpret)
            if host and (host is call or host in ops):
                frame.answers[number] = ShardBoundary(host, interpret).ask(
                    frame.nested(), op, answer
                )
            else:
                frame.answers[number] = answer(frame.nested())


def _taint(frame: Frame, op: FusedAttention, x: Node, interpret: Interpret) -> Taint:
    """On all the axes but the features."""
    axes = tuple(range(x.ndim - 1))
    if frame.grid.sizes.is_shared:
        return sharing.taint_in_view(frame, x, frame.axes.views[x], axes, op, interpret)
    return refit(taint_of(frame, x), frame.axes.tracked(x), axes)


def _answers(frame: Frame, op: FusedAttention, interpret: Interpret) -> Answers:
    number = frame.analysis.kernels[op].number
    if number not in frame.answers:
        values = op.tokens[2]
        view = frame.axes.views.get(values)
        padding = jnp.zeros(values.shape[:-1], bool)
        if view and max(view.axes) < padding.ndim:
            padding |= on_cells(~frame.grid.real(view), view, range(padding.ndim))
        probe = _Probe(frame, op)
        is_unshared = probe.is_unshared(interpret) if frame.grid.sizes.is_shared else None
        frame.answers[number] = Answers(padding, probe.reach(padding), is_unshared)
    return frame.answers[number]


class _Probe:
    """The kernel with its own mask, on other queries, keys and values."""

    def __init__(self, frame: Frame, op: FusedAttention) -> None:
        self.frame = frame
        self.op = op
        self.others = {x: lax.stop_gradient(frame.whole(x)) for x in op.others}
        # A declared kernel may divide its queries and keys by their norms.
        self.blank = 2.0**-6 if op.promise else 0.0
        self.is_even = _features(op.tokens[2]) % 2 == 0

    def _call(self, *qkv: Array | float) -> Array:
        given = {}
        for place, node, x in zip(self.op.token_places, self.op.tokens, qkv, strict=True):
            whole = broadcast(jnp.asarray(x, node.dtype), node.shape)
            given[place] = self.frame.grid.placed_like(whole, node, self.frame.axes.views.get(node))
        inputs = [given[i] if i in given else self.others[x] for i, x in enumerate(self.op.inputs)]
        return jnp.float32(meshes.bind_unknown(self.op, inputs)[0])

    def reach(self, is_marked: Array) -> Reach:
        """The even features of the values hold the marks, and the odd ones hold 1."""
        queries, _, values = self.op.tokens
        is_marked = is_marked[..., None]
        marks = is_marked | ~self.is_even
        found = self._call(self.blank, self.blank, marks)
        is_reached, is_seeing = ((x != 0).any(-1) for x in _halves(found, values))
        if self.frame.analysis.kernels[self.op].may_fade:
            root = math.sqrt(HEAD_START / queries.shape[-1])
            other = self._call(root, jnp.where(is_marked, root, -self.blank), marks)
            is_reached |= (_halves(other, values)[0] != 0).any(-1)
            if not self.op.promise:
                # A key that dropout removes is still in the softmax's sum.
                is_reached |= ~(jnp.abs(other - found) <= jnp.abs(found) / 64).all(-1)
        is_blind = ~is_seeing & ~is_reached if values.shape[-1] > 1 else jnp.zeros_like(is_seeing)
        return Reach(is_reached, is_blind)

    def is_unshared(self, interpret: Interpret) -> Array:
        """The cells that see past their own branch, or see their keys otherwise than a copy does.

        The even features of the values tell each key's depth in its tree, and the odd ones are
        signs that depend on its slot.
        """
        frame, grid = self.frame, self.frame.grid
        values, out = self.op.tokens[2], self.op.outputs[0]
        for x in self.others:
            if (
                0 not in x.shape
                and (change := sharing.sensitivity(frame, x, interpret)) is not None
            ):
                self.others[x] += change.astype(x.dtype)
        keys, queries = frame.axes.views[values], frame.axes.views[out]
        features = _features(values)
        depths, slots = (
            on_cells(x, keys, range(values.ndim)) for x in (grid.depths(keys), grid.slots(keys))
        )
        signs = scrambled(jnp.uint32(slots * values.shape[-1] + features)) % 2 * 2.0 - 1
        found = self._call(
            self.blank, self.blank, jnp.where(self.is_even, depths > features // 2, signs)
        )
        deeper, mixed = _halves(found, values)
        own = on_cells(grid.depths(queries), queries, range(out.ndim))
        levels = _halves(
            jnp.broadcast_to(_features(out) % values.shape[-1] // 2, out.shape), values
        )[0]
        looks_ahead = grid.by_cell((deeper != 0) & (levels >= own), queries)
        return looks_ahead | _differs(grid, mixed.astype(values.dtype), queries)


def _features(node: Node) -> Array:
    return lax.broadcasted_iota(jnp.int32, (*[1] * (node.ndim - 1), node.shape[-1]), node.ndim - 1)


def _halves(x: Array, values: Node) -> Sequence[Array]:
    """An output with zeros on the odd features of the values, and one with zeros on the even."""
    is_even = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) % values.shape[-1] % 2 == 0
    return jnp.where(is_even, x, 0), jnp.where(is_even, 0, x)


def _differs(grid: Grid, value: Array, view: View) -> Array:
    """The real cells that are not what their slot holds. A kernel's rounding varies by position."""
    shared = jnp.float32(grid.unpack(grid.pack(value, view), view))
    rounding = max(2 * float(jnp.finfo(value.dtype).eps), ROUNDING)
    allowed = rounding * jnp.abs(shared).max(-1, keepdims=True)
    return grid.by_cell(jnp.abs(shared - jnp.float32(value)) > allowed, view) & grid.real(view)
