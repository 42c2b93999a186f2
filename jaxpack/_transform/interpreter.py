"""Running a graph on demand. Each array is computed packed, or on the grid, as its readers ask."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._transform import axes, calls, meshes, rules, sharing, states
from jaxpack._transform.attention.attend import attend
from jaxpack._transform.faults import ZERO, guarded, message_for
from jaxpack._transform.graph import Body, Node, Op
from jaxpack._transform.grid import Grid, broadcast, stand_in
from jaxpack._transform.labels import View
from jaxpack._transform.run import State

DEEPEST = 24
"""A longer chain of operations is computed as it comes, since Python limits recursion."""


def _remembered(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recall(self: "Interpreter", *key: Hashable) -> Any:
        if (method.__name__, *key) not in self.memo:
            self.memo[method.__name__, *key] = method(self, *key)
        return self.memo[method.__name__, *key]

    return recall


class Interpreter:
    """The arrays of one trace. A body's interpreter also sees what the one around it has made."""

    def __init__(self, grid: Grid, ops: Sequence[Op], memo: Any = None) -> None:
        self.grid = grid
        self.ops = ops
        self.batch = grid.sizes.batch
        self.memo: MutableMapping[Any, Any] = {} if memo is None else memo
        self._states = states.States(self)

    def nested(self) -> "Interpreter":
        return Interpreter(self.grid, self.ops, collections.ChainMap({}, self.memo))

    def apart(self) -> "Interpreter":
        return Interpreter(self.grid, self.ops)

    def give(self, node: Node, value: Array, state: State = None) -> None:
        """Set a node's value, which is packed if the node is, and its state if it is inexact."""
        self.memo[("at", node, node.home) if node.is_packed else ("lazy", node)] = value
        self.memo["given", node] = True
        if node.is_inexact:
            self.memo["state", node] = state

    def run(self, body: Body) -> None:
        """Compute in order what is costly or has effects. The rest waits until it is asked for."""
        depths: dict[Node, int] = {}
        for op in body.ops:
            depth = 1 + max((depths.get(x, 0) for x in op.inputs), default=0)
            if op.name == "custom_vjp_call" and op.bodies and sharing.PROBING in self.memo:
                calls.run_primal(self, op)
            elif op.is_rewritten:
                calls.run_call(self, op)
            elif op.attention:
                self.give(op.outputs[0], *attend(self, op))
            elif op.equation.effects:
                self._outputs(op)
            elif op.is_in_attention or not (depth > DEEPEST or op.bodies or rules.is_product(op)):
                depths.update(dict.fromkeys(op.outputs, depth))
            else:
                for out in op.outputs:
                    self.compute(out)
                    self.memo["given", out] = True

    def compute(self, node: Node) -> None:
        """Make the node in its own form, with its state."""
        self.at(node, node.home) if node.is_packed else self.lazy(node)
        self.state(node)

    def whole(self, node: Node) -> Array:
        return broadcast(self.lazy(node), node.shape)

    @_remembered
    def lazy(self, node: Node) -> Array:
        """The array on the grid, perhaps with size 1 along the axes over which it is the same."""
        if node.op is None:
            return meshes.constant(node)
        is_given = node.index is None or node.op.is_rewritten or node.is_pivot
        if node.is_packed and (is_given or not node.is_wanted_whole):
            return self._unpacked(self.at(node, node.home), node)
        return self._outputs(node.op)[node.index]

    def _unpacked(self, packed: Array, node: Node) -> Array:
        assert node.home
        is_real = self.real(node.home, node.tracked)
        value = self.grid.unpack(packed, node.home)
        if not node.is_tangent:
            value = stand_in(value, states.refit(is_real, node.tracked, range(node.ndim)))
        if not node.may_be_zero:
            return value
        is_zero = (self.state(node) == ZERO) & ~is_real
        is_zero = states.refit(is_zero, node.tracked, range(node.ndim))
        return jnp.where(is_zero, jnp.zeros((), value.dtype), value)

    @_remembered
    def _outputs(self, op: Op) -> list[Array]:
        if not (rule := rules.rule_of(op)):
            return self._without_rule(op)
        out = op.outputs[0]
        if op.name == "dot_general" and (found := self._sum_over_tokens(op)) is not None:
            return [found]
        if rule.across is rules.Across.REDUCES and (early := self._reduced(op)):
            return early
        if op.name == "gather" and (found := sharing.picked(self, op)) is not None:
            return [found]
        if rules.is_elementwise(op) and op.name not in meshes.PLACING:
            inputs = [self.lazy(x) for x in op.inputs]
            shape = jnp.broadcast_shapes(*map(jnp.shape, inputs))
            return meshes.bind(op, *(broadcast(x, shape) if jnp.ndim(x) else x for x in inputs))
        if op.name in ("broadcast_in_dim", "reshape", "transpose", "squeeze"):
            return self._arranged(op, out)
        return meshes.bind(op, *map(self.whole, op.inputs))

    def _without_rule(self, op: Op) -> list[Array]:
        if op.name == "iota":
            (out,) = op.outputs
            others = rules.without(out.ndim, [op.params["dimension"]])
            return meshes.bind(op, shape=rules.sized(out.shape, dict.fromkeys(others, 1)))
        # Its inexact inputs have no tokens, as a loss that is printed or summed over devices.
        inputs = [
            self.checked(self.whole(x), self.state(x)) if x.is_inexact else self.whole(x)
            for x in op.inputs
        ]
        return meshes.bind(op, *inputs)

    def checked(self, tree: Any, state: State) -> Any:
        return guarded(tree, functools.partial(message_for, self.ops), states.fault_in(state))

    def _arranged(self, op: Op, out: Node) -> list[Array]:
        x = op.inputs[0]
        value = self.lazy(x)
        followed = axes.followed(op, 0)
        narrow = {a for a, size in enumerate(jnp.shape(value)) if size < x.shape[a]}
        sizes = {followed[a]: 1 for a in narrow if a in followed}
        shape = list(rules.sized(x.shape, dict.fromkeys(narrow & followed.keys(), 1)))
        for axis in range(out.ndim):
            block = axes.overlapping(out, axis, x) if op.name == "reshape" else []
            if block and narrow.issuperset(block):
                shape = list(rules.sized(shape, dict.fromkeys(block, 1)))
                sizes[axis] = 1
            elif rules.along(op, axis) == [None]:
                sizes[axis] = 1
        resized = rules.RULES[op.name].resized(op, sizes)
        return meshes.bind(op, broadcast(value, tuple(shape)), **resized)

    def _reduced(self, op: Op) -> list[Array] | None:
        """Reduce a packed array's features first, so that less of it goes back to the grid."""
        x = op.inputs[0]
        if not (op.name.startswith("reduce") and x.is_packed and not x.is_wanted_whole):
            return None
        early = tuple(axis for axis in op.params["axes"] if axis not in x.tracked)
        if not early:
            return None
        packed = meshes.bind(op, self.at(x, x.home), axes=early)[0]
        return meshes.bind(op, self._unpacked(jnp.expand_dims(packed, early), x))

    def _sum_over_tokens(self, op: Op) -> Array | None:
        """A weight's gradient. The padding's share of it is zero, or the state says otherwise."""
        views = summed_views(op, self.grid.sizes.is_shared)
        if views is None:
            return None
        packed = (self.at(x, view) for x, view in zip(op.inputs, views, strict=True))
        left, right = (
            self.grid.tokens_only(x, view) for x, view in zip(packed, views, strict=True)
        )
        return meshes.bind(op, left, right)[0]

    def views_for(self, node: Node, view: View) -> list[View | None] | None:
        """How to pack the inputs of `node`, unless it is to be taken from the grid."""
        op = node.maker
        if op is None or op.padded_for:
            return None
        if node.is_packed:
            return axes.input_views(node, view, self.batch) if view == node.home else None
        is_small = not (node.is_inexact or node.is_float or node.has_features)
        if is_small or rules.is_product(op) or ("given", node) in self.memo:
            return None
        return axes.input_views(node, view, self.batch)

    @_remembered
    def at(self, node: Node, view: View) -> Array:
        """The array at the real tokens, packed in this view."""
        if (views := self.views_for(node, view)) is not None:
            return self._packed_outputs(node.op, view, tuple(views))[node.index]
        x = self.grid.broadcast(self.grid.pack(self.lazy(node), view), node.shape, view)
        if node.is_inexact and not node.is_tangent and view.width < view.tokens.extent.width:
            return stand_in(x, self.grid.along_slots(self.grid.is_inside(view), view, x.ndim))
        return x

    @_remembered
    def _packed_outputs(self, op: Op, view: View, views: tuple[View | None, ...]) -> list[Array]:
        pairs = zip(op.inputs, views, strict=True)
        inputs = [self.at(x, each) if each else self.whole(x) for x, each in pairs]
        sizes = self.grid.packed_sizes(view)
        if op.name == "dot_general" and len(view.axes) == 2 and self.grid.sizes.devices == 1:
            return [_without_rows(op, inputs, views, view)]
        found = meshes.bind(op, *inputs, **rules.RULES[op.name].resized(op, sizes))
        if op.name == "pad" and views[0] and rules.along(op, view.column) is None:
            is_inside = self.grid.along_slots(self.grid.is_inside(views[0]), view, found[0].ndim)
            return [jnp.where(is_inside, found[0], inputs[1])]
        return found

    @_remembered
    def real(self, view: View, tracked: tuple[int, ...]) -> Array:
        return states.on_cells(self.grid.real(view), view, tracked)

    @_remembered
    def state(self, node: Node) -> State:
        state = self._states.of(node)
        if node.is_packed and node.home and node.op:
            state = sharing.doubted(self, state, node, node.home, node.tracked, node.op)
            if node.is_pivot:
                state = states.settled(state, self.real(node.home, node.tracked), node.may_be_zero)
        return state

    def worst(self, *given: State) -> State:
        """As `states.worst`, but a state that already holds the others is used as it is."""
        parts = [self.memo.get(("parts", id(x)), (x, frozenset([id(x)])))[1] for x in given]
        everything = frozenset(itertools.chain(*parts))
        for state, own in zip(given, parts, strict=True):
            if own == everything:
                return state
        if ("worst", everything) not in self.memo:
            found = states.worst(*given)
            # The operands are kept, so that their ids stay theirs.
            self.memo["worst", everything] = found, given
            self.memo["parts", id(found)] = found, everything
        return self.memo["worst", everything][0]


def _without_rows(op: Op, inputs: list[Array], views: Sequence[View | None], view: View) -> Array:
    """A product without the axis of one device, which doubles a CPU's time for its gradient."""
    rows = [None if each is None else each.row for each in views]

    def renumbered(pair: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        return tuple(
            tuple(a - (row is not None and a > row) for a in own if a != row)
            for own, row in zip(pair, rows, strict=True)
        )

    inputs = [x if row is None else x.squeeze(row) for x, row in zip(inputs, rows, strict=True)]
    numbers = tuple(map(renumbered, op.params["dimension_numbers"]))
    return jnp.expand_dims(meshes.bind(op, *inputs, dimension_numbers=numbers)[0], view.axes[0])


def summed_views(op: Op, is_shared: bool) -> list[View] | None:
    """How a product's inputs are packed, if it sums over all the tokens of a packed one."""
    contracted = op.params["dimension_numbers"][0]
    for side, x in enumerate(op.inputs):
        view = x.home
        if not is_shared and x.is_packed and view and {*view.axes} <= {*contracted[side]}:
            partner = dict(zip(contracted[side], contracted[1 - side], strict=True))
            other = view._replace(row=partner.get(view.row), column=partner[view.column])
            return [view, other][:: 1 - 2 * side]
    return None
