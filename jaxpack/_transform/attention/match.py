"""Finding attention in a graph: a product, a softmax over its keys, and a product with the values.

Between them may lie any work on single scores, as scaling, caps, biases, masks and dropout.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxpack._transform import rules
from jaxpack._transform.graph import Node, Op
from jaxpack._transform.labels import Tokens, View


class Pair(NamedTuple):
    """The axes of an array that has an entry for each query and key. The others are its heads."""

    row: int | None
    query: int
    key: int

    def heads(self, node: Node) -> list[int]:
        return rules.without(node.ndim, self)

    def head_shape(self, node: Node) -> tuple[int, ...]:
        return tuple(node.shape[axis] for axis in self.heads(node))


class Apply(NamedTuple):
    """An elementwise primitive. Each operand is the scores, as `None`, or the number of a term."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int | None, ...]


class Arrange(NamedTuple):
    """Take heads of shape `old` in this `order`, and give them the shape `new`."""

    old: tuple[int, ...]
    order: tuple[int, ...]
    new: tuple[int, ...]


Steps = tuple[Apply | Arrange, ...]


class Program(NamedTuple):
    """What happens to a tile of scores, `(rows, *heads, queries, keys)`.

    Attributes:
        before: the steps up to the softmax.
        after: the steps from there, which only multiply each weight.
        has_soft_mask: large scores could outweigh one of its masks.
    """

    before: Steps
    after: Steps
    heads: tuple[int, ...]
    score_dtype: Any
    weight_dtype: Any
    precisions: tuple[Any, Any]
    has_soft_mask: bool


class Operand(NamedTuple):
    """The queries, keys or values, and their axes in the order: heads, groups, features."""

    node: Node
    view: View
    heads: list[int]
    groups: list[int]
    features: list[int]


@dataclasses.dataclass
class Attention:
    """
    Attributes:
        terms: the masks and biases. They are exact on the whole grid.
        order: the axes of the output, as rows, tokens, heads, groups and features.
    """

    queries: Operand
    keys: Operand
    values: Operand
    terms: list[tuple[Node, Pair]]
    program: Program
    order: list[int]
    first: Op


def match_attention(op: Op, batch: int, is_shared: bool) -> Attention | None:
    for side in (0, 1):
        walk = _Walk()
        found = walk.attention(op, side, batch)
        if found and not (
            is_shared and (found.keys.view.tokens.offset or found.queries.view.tokens.offset)
        ):
            for each in walk.ops:
                each.is_in_attention = True
            return found
    return None


class _Walk:
    """From the last product back to the first."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.terms: list[tuple[Node, Pair]] = []
        self.has_soft_mask = False

    def attention(self, op: Op, side: int, batch: int) -> Attention | None:
        out = op.outputs[0]
        home = out.home
        contracted, paired = op.params["dimension_numbers"]
        weights, values = op.inputs[side], op.inputs[1 - side]
        if home is None or home.is_flat or len(contracted[0]) != 1:
            return None
        query = rules.along(op, home.column)
        row = [None, None] if home.row is None else rules.along(op, home.row)
        assert query and row
        label = weights.labels[contracted[side][0]]
        if query[side] is None or query[1 - side] is not None or not isinstance(label, Tokens):
            return None
        if label.extent != home.tokens.extent or (home.row is not None and None in row):
            return None
        pair = Pair(row[side], query[side], contracted[side][0])  # type: ignore[arg-type]
        keys = View(row[1 - side], contracted[1 - side][0], label, weights.shape[pair.key])
        heads = [axis for axis in paired[side] if axis != pair.row]
        groups = [axis for axis in rules.free_axes(op, side) if axis != pair.query]
        order = tuple(pair.heads(weights).index(axis) for axis in heads + groups)
        sizes = tuple(math.prod(weights.shape[a] for a in each) for each in (heads, groups))
        last = Arrange(pair.head_shape(weights), order, sizes)

        after, node, pair = self._back(weights, pair, is_linear=True)
        if (scores := self._softmax_input(node, pair)) is None:
            return None
        before, raw, pair = self._back(scores, pair, is_linear=False)
        first = raw.maker
        if first is None or first.name != "dot_general":
            return None
        if (operands := _queries_and_keys(first, pair, home, keys)) is None:
            return None
        self.ops.append(first)
        value_heads = [axis for axis in paired[1 - side] if axis != keys.row]
        features = rules.free_axes(op, 1 - side)
        sources = [rules.along(op, axis) or [] for axis in range(out.ndim)]
        wanted = [(side, a) for a in heads + groups] + [(1 - side, a) for a in features]
        places = [next(i for i, x in enumerate(sources) if x[each] == a) for each, a in wanted]
        precisions = first.params["precision"], op.params["precision"]
        program = Program(
            before,
            (*after, last),
            pair.head_shape(raw),
            raw.dtype,
            node.dtype,
            precisions,
            self.has_soft_mask,
        )
        operand = Operand(values, keys, value_heads, [], features)
        return Attention(*operands, operand, self.terms, program, [*home.axes, *places], first)

    def _back(self, node: Node, pair: Pair, is_linear: bool) -> tuple[Steps, Node, Pair]:
        """As far as each score is on its own. `is_linear` allows only what multiplies it."""
        steps: list[Apply | Arrange] = []
        while (op := node.maker) and rules.rule_of(op) and node.is_float:
            if is_linear and _Walk()._softmax_input(node, pair):
                break
            carriers = [i for i, x in enumerate(op.inputs) if x.is_inexact] or [
                i for i, x in enumerate(op.inputs) if _has_scores(x)
            ]
            if len(carriers) != 1 or (inner := _inner(op, carriers[0], pair)) is None:
                break
            x = op.inputs[carriers[0]]
            if math.prod(x.shape) != math.prod(node.shape) or not x.is_float:
                break
            if op.name in ("reshard", "sharding_constraint", "name", "copy", "pvary"):
                pass
            elif rules.is_elementwise(op):
                if not (_multiplies if is_linear else _keeps_ordinary)(op, carriers[0]):
                    break
                self.has_soft_mask |= not is_linear and _is_soft(op, x)
                steps.append(self._applied(op, carriers[0], pair))
            elif rules.only_arranges(op):
                old = inner.heads(x)
                order = list(range(len(old)))
                if op.name == "transpose":
                    order = [old.index(op.params["permutation"][a]) for a in pair.heads(node)]
                steps.append(Arrange(inner.head_shape(x), tuple(order), pair.head_shape(node)))
            else:
                break
            self.ops.append(op)
            node, pair = x, inner
        return tuple(steps[::-1]), node, pair

    def _applied(self, op: Op, carrier: int, pair: Pair) -> Apply:
        operands: list[int | None] = []
        for i, x in enumerate(op.inputs):
            operands.append(None if i == carrier else len(self.terms))
            self.terms += [(x, pair)] * (i != carrier)
        params = {name: None if "sharding" in name else x for name, x in op.params.items()}
        return Apply(op.equation.primitive, tuple(params.items()), tuple(operands))

    def _softmax_input(self, node: Node, pair: Pair) -> Node | None:
        """The `x` of `exp(x - shift) / sum(exp(x - shift))`, if that is what `node` is."""
        op = node.maker
        if op is None or op.name != "div":
            return None
        exponent = _unconverted(op.inputs[0])
        total = _summed(op.inputs[1], node, pair.key)
        if total is None or _unconverted(total) is not exponent:
            return None
        if not exponent.maker or exponent.maker.name != "exp":
            return None
        x = exponent.maker.inputs[0]
        if x.maker and x.maker.name == "sub":
            scores, shift = x.maker.inputs
            if scores.shape == x.shape and _is_same_along(shift, pair.key):
                x = scores
        # Whatever lies between the scores and the weights is part of the softmax.
        pending = [node]
        while pending:
            maker = pending.pop().maker
            if maker and maker not in self.ops and x.op and maker.number > x.op.number:
                self.ops.append(maker)
                pending += maker.inputs
        return x


def _has_scores(node: Node) -> bool:
    """Whether an exact array comes from a product of tokens with tokens, as no mask does."""
    return node.is_learned and sum(isinstance(label, Tokens) for label in node.labels) > 1


def _inner(op: Op, place: int, pair: Pair) -> Pair | None:
    found = [(rules.along(op, axis) or {place: None})[place] for axis in pair if axis is not None]
    return None if None in found else Pair(*[None] * (pair.row is None), *found)  # type: ignore[arg-type]


def _multiplies(op: Op, carrier: int) -> bool:
    if op.name == "select_n":
        return all(x.is_zero for i, x in enumerate(op.inputs) if i not in (0, carrier))
    return op.name in ("mul", "convert_element_type") or (op.name, carrier) == ("div", 0)


def _keeps_ordinary(op: Op, carrier: int) -> bool:
    """Whether a score of zero can stand for the others, where masks make it hugely negative."""
    names = "add sub neg max min clamp select_n tanh logistic reduce_precision stop_gradient"
    return op.name in names.split() or _multiplies(op, carrier)


def _is_soft(op: Op, scores: Node) -> bool:
    if op.name != "select_n":
        return op.name in ("add", "sub")
    for fill in op.inputs[1:]:
        while fill is not scores and fill.maker and rules.only_arranges(fill.maker):
            fill = fill.maker.inputs[0]
        is_known = isinstance(fill.constant, int | float | np.ndarray | np.number)
        if fill is not scores and not (is_known and np.all(np.float64(fill.constant) <= -1e9)):
            return True
    return False


def _unconverted(node: Node) -> Node:
    while node.maker and node.maker.name == "convert_element_type" and node.is_float:
        node = node.maker.inputs[0]
    return node


def _is_same_along(node: Node, axis: int) -> bool:
    while node.ndim and node.shape[axis] > 1:
        op = node.maker
        if not op or not rules.only_arranges(op) or (found := rules.along(op, axis)) is None:
            return False
        if found[0] is None:
            return True
        node, axis = op.inputs[0], found[0]
    return True


def _summed(total: Node, like: Node, key: int) -> Node | None:
    """The array of which `total` is the sum over `key`, with every other axis in its place."""
    if total.ndim != like.ndim or not _is_same_along(total, key):
        return None
    own = [axis for axis in range(like.ndim) if axis != key and like.shape[axis] > 1]
    places: list[Any] = own
    while (op := total.maker) and op.name != "stop_gradient":
        if not (rules.only_arranges(op) or op.name == "reduce_sum"):
            break
        places = [(rules.along(op, axis) or [None])[0] for axis in places]
        total = op.inputs[0]
        if None in places:
            break
        if op.name == "reduce_sum":
            is_whole = total.shape == like.shape and tuple(op.params["axes"]) == (key,)
            return total if is_whole and places == own else None
    return None


def _queries_and_keys(op: Op, pair: Pair, home: View, keys: View) -> tuple[Operand, Operand] | None:
    query: list[Any] = rules.along(op, pair.query) or []
    key: list[Any] = rules.along(op, pair.key) or []
    row = [None, None] if pair.row is None else rules.along(op, pair.row) or []
    side = int(query[0] is None)
    other = 1 - side
    if query[other] is not None or key[side] is not None or (pair.row is not None and None in row):
        return None
    if math.prod(op.inputs[other].shape[a] for a in rules.free_axes(op, other)) != keys.width:
        return None
    contracted, paired = op.params["dimension_numbers"]
    views = (
        home._replace(row=row[side], column=query[side]),
        keys._replace(row=row[other], column=key[other]),
    )
    found = [
        Operand(
            op.inputs[each],
            view,
            [axis for axis in paired[each] if axis != view.row],
            [axis for axis in rules.free_axes(op, each) if axis != view.column],
            list(contracted[each]),
        )
        for each, view in zip((side, other), views, strict=True)
    ]
    return found[0], found[1]
