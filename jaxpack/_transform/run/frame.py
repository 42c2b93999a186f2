"""The arrays of one trace. Each is computed packed, or on the grid, when a reader asks for it."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpack._transform.analysis import Analysis
from jaxpack._transform.analysis.labels import View
from jaxpack._transform.rules.indexing import Gather
from jaxpack._transform.rules.products import Contraction
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import ZERO, Rule, broadcast, is_product, without
from jaxpack._transform.run import meshes
from jaxpack._transform.run.faults import (
    Taint,
    attributed,
    fault_in,
    guarded,
    message_for,
    reads_padding,
)
from jaxpack._transform.run.grid import Grid, stand_in
from jaxpack._transform.trace.graph import Body, Node, Op

Interpret = Callable[["Frame", Body], None]
"""Runs a body's operations in a frame."""


def once_per_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the results of a function of a frame, in a table of its own."""

    @functools.wraps(function)
    def recall(frame: "Frame", *key: Hashable) -> Any:
        table = frame.results.setdefault(function, {})
        if key not in table:
            table[key] = function(frame, *key)
        return table[key]

    return recall


class Frame:
    """
    Attributes:
        given: the nodes that were computed in order, or handed in, each in its own form.
        taints: those found so far. Every packed node has one before anything reads it.
        unions: the worst of the taints with these ids. `members` has the ids for each union's.
        results: a table for each function that is computed `once_per_frame`.
        answers: what each kernel's mask has turned out to be.
        ahead: what was computed before a loop over chunks, and which cells of it are real.
        spared: the arrays that lead to those. No taint may read their values.
        is_probing: it computes a sensitivity, in forward mode.
    """

    def __init__(self, analysis: Analysis, grid: Grid, is_probing: bool = False) -> None:
        self.analysis = analysis
        self.axes = analysis.axes
        self.placement = analysis.placement
        self.packed_view = analysis.placement.packed_view
        self.grid = grid
        self.is_probing = is_probing
        self.given: dict[Node, Array] = {}
        self.taints: dict[Node, Taint] = {}
        self.unions: dict[frozenset[int], list[Taint]] = {}
        self.members: dict[int, frozenset[int]] = {}
        self.results: dict[Callable[..., Any], dict[Hashable, Any]] = {}
        self.answers: dict[int, Any] = {}
        self.ahead: dict[Node, tuple[Array, Array]] = {}
        self.spared: frozenset[Node] = frozenset()

    def nested(self) -> "Frame":
        """A body's frame. It sees what this one has made, but adds nothing to it."""
        inner = copy.copy(self)
        inner.given = dict(self.given)
        inner.taints = dict(self.taints)
        inner.unions = dict(self.unions)
        inner.members = dict(self.members)
        inner.answers = dict(self.answers)
        inner.ahead = dict(self.ahead)
        inner.results = {function: dict(table) for function, table in self.results.items()}
        return inner

    def give(self, node: Node, value: Array, taint: Taint = None) -> None:
        """Set a node's value, which is packed if the node is, and its taint if it is inexact."""
        self.given[node] = value
        if self.placement[node].is_inexact:
            self.taints[node] = taint

    def own(self, node: Node) -> Array:
        """The array in its own form, packed or not."""
        return self.at(node, view) if (view := self.packed_view(node)) else self.lazy(node)

    def whole(self, node: Node) -> Array:
        return broadcast(self.lazy(node), node.shape)

    @once_per_frame
    def lazy(self, node: Node) -> Array:
        """The array on the grid, perhaps with size 1 along the axes over which it is the same."""
        if node.op is None and not node.is_argument:
            return meshes.constant(node)
        placed = self.placement[node]
        if node in self.ahead:
            return self._with_padding(node, *self.ahead[node])
        if not placed.is_packed:
            return self.given[node] if node in self.given else self.outputs(node.op)[node.index]
        if node in self.placement.masked_sums:
            return self.outputs(node.op)[node.index]
        return self._unpacked(self.own(node), node)

    def _unpacked(self, packed: Array, node: Node) -> Array:
        view = self.axes.views[node]
        is_real = self.real(view, self.axes.tracked(node))
        return self._with_padding(node, self.grid.unpack(packed, view), is_real)

    def _with_padding(self, node: Node, value: Array, is_real: Array) -> Array:
        """From an array whose padding repeats a real token."""
        tracked = self.axes.tracked(node)
        if node not in self.analysis.origins.tangents:
            value = stand_in(value, refit(is_real, tracked, range(node.ndim)))
        if not self.placement[node].may_be_zero:
            return value
        is_zero = refit((self.taints[node] == ZERO) & ~is_real, tracked, range(node.ndim))
        return jnp.where(is_zero, jnp.zeros((), value.dtype), value)

    @once_per_frame
    def outputs(self, op: Op) -> list[Array]:
        if not isinstance(op, Rule):
            inputs = list(map(self.whole, op.inputs))
            for i, x in enumerate(op.inputs if op.has_effects else ()):
                if self.placement[x].is_inexact:
                    inputs[i] = self.checked(
                        inputs[i], attributed(self.taints[x], reads_padding(op))
                    )
            return meshes.bind_unknown(op, inputs)
        if isinstance(op, Contraction) and (views := summed_views(self.analysis, op)):
            pairs = zip(op.inputs, views, strict=True)
            return op.bind(*(self.grid.tokens_only(self.at(*pair), pair[1]) for pair in pairs))
        if isinstance(op, Reduction) and (found := self._features_first(op)) is not None:
            return [found]
        if isinstance(op, Gather) and (found := self._picked(op)) is not None:
            return [found]
        return op.apply(*map(self.lazy, op.inputs))

    def checked(self, tree: Any, taint: Taint) -> Any:
        message = functools.partial(message_for, self.analysis.graph.ops)
        return guarded(tree, message, fault_in(taint))

    def _features_first(self, op: Reduction) -> Array | None:
        """Reduce a packed array's features first, so that less of it goes back to the grid."""
        (x,) = op.inputs
        early = tuple(axis for axis in op.axes if not self.axes.labels[x][axis])
        is_packed = self.placement[x].is_packed and x not in self.placement.masked_sums
        if not (early and op.is_associative and is_packed):
            return None
        return op.bind(self._unpacked(jnp.expand_dims(op.only(self.own(x), early), early), x))[0]

    def _picked(self, op: Gather) -> Array | None:
        """Each row's own entries of a packed array, such as its labels' logits."""
        table, indices = op.inputs
        view = self.packed_view(table)
        if view is None or self.placement[table].may_be_zero or self.grid.sizes.axes:
            return None
        if view.tokens.extent.shares:
            return None
        if sorted(op.batched) != sorted(view.axes) or self.axes.is_mixed(op, 0):
            return None
        of_indices = view.moved(op.batched)
        slots = on_cells(self.grid.slots(view), of_indices, range(indices.ndim))
        return op.unbatched(self.own(table), self.whole(indices), view.column, slots)

    def views_for(self, node: Node, view: View) -> list[View | None] | None:
        """How to pack the inputs of `node`, unless it is to be taken from the grid."""
        op = node.maker
        placed = self.placement[node]
        if op is None or op in self.placement.padded_for:
            return None
        if placed.is_packed:
            return self.axes.input_views(node, view) if view == self.axes.views[node] else None
        is_small = not (placed.is_inexact or node.is_float or self.axes.has_features(node))
        if is_small or is_product(op) or node in self.given:
            return None
        return self.axes.input_views(node, view)

    @once_per_frame
    def at(self, node: Node, view: View) -> Array:
        """The array at the real tokens, packed in this view."""
        if node in self.given and view == self.packed_view(node):
            return self.given[node]
        if (views := self.views_for(node, view)) is not None:
            return self._packed_outputs(node.op, view, tuple(views))[node.index]
        x = self.grid.pack(self.lazy(node), view, self.axes.is_uniform(node, view))
        x = self.grid.broadcast(x, node.shape, view)
        is_read = self.placement[node].is_inexact and node not in self.analysis.origins.tangents
        if is_read and view.width < view.tokens.extent.width:
            return stand_in(x, self.grid.along_slots(self.grid.is_inside(view), view, x.ndim))
        return x

    @once_per_frame
    def _packed_outputs(self, op: Rule, view: View, views: tuple[View | None, ...]) -> list[Array]:
        pairs = zip(op.inputs, views, strict=True)
        inputs = [self.at(x, each) if each else self.whole(x) for x, each in pairs]
        is_thin = len(view.axes) == 2 and self.grid.sizes.devices == 1
        if is_thin and (thin := op.without_axis(inputs, view.axes[0])) is not None:
            return [jnp.expand_dims(thin, view.axes[0])]
        found = op.bind(*inputs, **op.resized(self.grid.packed_sizes(view)))
        if op.fills and views[0] and op.along[view.column] is None:
            is_inside = self.grid.along_slots(self.grid.is_inside(views[0]), view, found[0].ndim)
            return [jnp.where(is_inside, found[0], inputs[1])]
        return found

    @once_per_frame
    def real(self, view: View, tracked: tuple[int, ...]) -> Array:
        return on_cells(self.grid.real(view), view, tracked)


def summed_views(analysis: Analysis, op: Contraction) -> list[View] | None:
    """How a product's inputs are packed, if it sums over all the tokens of a packed one.

    That is a weight's gradient. The padding's share of it is zero, or the taint says otherwise.
    """
    for side, x in enumerate(() if analysis.sizes.is_shared else op.inputs):
        view = analysis.placement.packed_view(x)
        if view and not view.tokens.extent.shares and {*view.axes} <= {*op.contracted[side]}:
            other = view.moved(dict(zip(op.contracted[side], op.contracted[1 - side], strict=True)))
            return [other, view] if side else [view, other]
    return None


def refit(x: Taint, own: Sequence[int | None], wanted: Sequence[int], join: Any = jnp.max) -> Taint:
    """From the axes `own` to the axes `wanted`. `None` is an axis that is never wanted."""
    if isinstance(x, int) or tuple(own) == tuple(wanted):
        return x
    if lost := tuple(i for i, axis in enumerate(own) if axis not in wanted):
        x = join(x, lost)
    kept = [wanted.index(axis) for axis in own if axis in wanted]
    if kept != sorted(kept):
        x = x.transpose(np.argsort(kept).tolist())
    return jnp.expand_dims(x, without(len(wanted), kept))


def on_cells(cells: Array, view: View, tracked: Sequence[int]) -> Array:
    """A `(batch, width)` array, with the tracked axes of an array that has this view."""
    return refit(cells.ravel() if len(view.axes) == 1 else cells, view.axes, tracked)
