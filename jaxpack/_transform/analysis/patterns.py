"""Finding attention in a graph: a product, a softmax over its keys, and a product with the values.

Between them may lie any work on single scores, as scaling, caps, biases, masks and dropout.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpack._transform.analysis.labels import Tokens, View
from jaxpack._transform.rules.elementwise import Cast, Elementwise, Exponential, Quotient, Selection
from jaxpack._transform.rules.products import Contraction
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import Rule, without
from jaxpack._transform.trace.graph import Node, Op


class Pair(NamedTuple):
    """The axes of an array that has an entry for each query and key. The others are its heads."""

    row: int | None
    query: int | None
    key: int | None

    def heads(self, node: Node) -> list[int]:
        return without(node.ndim, self)

    def of_input(self, op: Rule, place: int) -> "Pair":
        """The same axes in an input. It lacks those that are not followed."""
        found = (None if axis is None else op.along[axis] for axis in self)
        return Pair(*(sources[place] if sources else None for sources in found))


class Stage(NamedTuple):
    """An operation that the scores pass through, as this input, and the axes of its output."""

    op: Rule
    place: int
    pair: Pair


class Path(NamedTuple):
    """The way from an array of scores, which has these axes, to a later one."""

    start: Node
    pair: Pair
    stages: list[Stage]


class Operand(NamedTuple):
    """The queries, keys or values, and their other axes."""

    node: Node
    view: View
    heads: list[int]
    groups: list[int]
    features: list[int]


class Match(NamedTuple):
    """
    Attributes:
        before: from the first product to the softmax.
        after: from there to the last product. It only multiplies each weight.
        weights: the axes of the last product's weights, as heads, groups, queries and keys.
        order: the axes of the output, as rows, tokens, heads, groups and features.
        inside: the operations that need not run.
    """

    operands: tuple[Operand, Operand, Operand]
    first: Contraction
    before: Path
    after: Path
    weights: list[int]
    order: list[int]
    inside: list[Op]


class Matcher:
    """Walks from the last product back to the first.

    Args:
        carriers: the inputs of an operation that may be the scores.
    """

    def __init__(
        self, carriers: Callable[[Op], list[int]], is_zero: Callable[[Node], bool]
    ) -> None:
        self._carriers = carriers
        self._is_zero = is_zero

    def match(self, op: Contraction, side: int, view: View, label: object) -> Match | None:
        """If the weights are on this `side`. `view` is the output's, and `label` their keys'."""
        other = 1 - side
        weights, values = op.inputs[side], op.inputs[other]
        query = op.along[view.column]
        row = [None, None] if view.row is None else op.along[view.row]
        assert query and row
        if query[side] is None or query[other] is not None or not isinstance(label, Tokens):
            return None
        if label.extent != view.tokens.extent or (view.row is not None and None in row):
            return None
        (key,) = op.contracted[side]
        pair = Pair(row[side], query[side], key)
        keys = View(row[other], op.contracted[other][0], label, weights.shape[key])
        after = self._back(weights, pair, is_linear=True)
        if (scores := _softmax_input(after.start, after.pair)) is None:
            return None
        before = self._back(scores, after.pair, is_linear=False)
        first = before.start.maker
        if not isinstance(first, Contraction):
            return None
        if (operands := _queries_and_keys(first, before.pair, view, keys)) is None:
            return None
        heads = [axis for axis in (*op.paired[side], *op.free(side)) if axis not in pair]
        features = op.free(other)
        value_heads = [axis for axis in op.paired[other] if axis != keys.row]
        order = [op.followed[side][a] for a in heads] + [op.followed[other][a] for a in features]
        stages = [stage.op for stage in before.stages + after.stages]
        return Match(
            (*operands, Operand(values, keys, value_heads, [], features)),
            first,
            before,
            after,
            [*heads, query[side], key],  # type: ignore[list-item]
            [*view.axes, *order],
            [first, *stages, *_between(scores, after.start)],
        )

    def _back(self, node: Node, pair: Pair, is_linear: bool) -> Path:
        """As far as each score is on its own. `is_linear` allows only what multiplies it."""
        stages = []
        while isinstance(op := node.maker, Rule) and node.is_float:
            if (is_linear and _softmax_input(node, pair)) or len(places := self._carriers(op)) != 1:
                break
            x = op.inputs[places[0]]
            inner = pair.of_input(op, places[0])
            is_whole = inner.count(None) == pair.count(None)
            is_whole &= math.prod(x.shape) == math.prod(node.shape)
            if not (is_whole and x.is_float and self._passes(op, places[0], is_linear)):
                break
            stages.append(Stage(op, places[0], pair))
            node, pair = x, inner
        return Path(node, pair, stages[::-1])

    def _passes(self, op: Rule, place: int, is_linear: bool) -> bool:
        if op.is_annotation or not isinstance(op, Elementwise):
            return op.only_arranges
        if is_linear and isinstance(op, Selection):
            return all(self._is_zero(op.inputs[i]) for i in op.data_places if i != place)
        return place in (op.scaled if is_linear else op.ordinary)


def _softmax_input(node: Node, pair: Pair) -> Node | None:
    """The `x` of `exp(x - shift) / sum(exp(x - shift))`, if that is what `node` is."""
    op = node.maker
    if not isinstance(op, Quotient) or pair.key is None:
        return None
    exponent = _uncast(op.inputs[0])
    total = _summed(op.inputs[1], node, pair.key)
    if not total or _uncast(total) is not exponent or not isinstance(exponent.maker, Exponential):
        return None
    x = exponent.maker.inputs[0]
    if isinstance(x.maker, Rule) and x.maker.subtracts:
        scores, shift = x.maker.inputs
        if scores.shape == x.shape and _is_same_along(shift, pair.key):
            return scores
    return x


def _between(scores: Node, weights: Node) -> set[Op]:
    found: set[Op] = set()
    pending = [weights]
    while pending:
        op = pending.pop().maker
        if op and op not in found and scores.op and op.number > scores.op.number:
            found.add(op)
            pending += op.inputs
    return found


def _uncast(node: Node) -> Node:
    while isinstance(node.maker, Cast) and node.is_float:
        node = node.maker.inputs[0]
    return node


def _is_same_along(node: Node, axis: int) -> bool:
    while node.ndim and node.shape[axis] > 1:
        op = node.maker
        if not (isinstance(op, Rule) and op.only_arranges) or (sources := op.along[axis]) is None:
            return False
        if sources[0] is None:
            return True
        node, axis = op.inputs[0], sources[0]
    return True


def _summed(total: Node, like: Node, key: int) -> Node | None:
    """The array of which `total` is the sum over `key`, with every other axis in its place."""
    if total.ndim != like.ndim or not _is_same_along(total, key):
        return None
    own = [axis for axis in range(like.ndim) if axis != key and like.shape[axis] > 1]
    places: list[Any] = own
    while isinstance(op := total.maker, Rule) and not op.stops_gradient and None not in places:
        if not (op.only_arranges or (isinstance(op, Reduction) and op.is_linear)):
            break
        places = [(op.along[axis] or [None])[0] for axis in places]
        total = op.inputs[0]
        if isinstance(op, Reduction):
            return total if (total.shape, op.axes, places) == (like.shape, (key,), own) else None
    return None


def _queries_and_keys(
    op: Contraction, pair: Pair, queries: View, keys: View
) -> tuple[Operand, Operand] | None:
    other = int(pair.of_input(op, 0).query is not None)
    of_queries: Any = pair.of_input(op, 1 - other)
    of_keys: Any = pair.of_input(op, other)
    if of_keys.query is not None or of_queries.key is not None:
        return None
    if pair.row is not None and None in (of_queries.row, of_keys.row):
        return None
    if math.prod(op.inputs[other].shape[axis] for axis in op.free(other)) != keys.width:
        return None

    def operand(side: int, view: View) -> Operand:
        heads = [axis for axis in op.paired[side] if axis != view.row]
        groups = [axis for axis in op.free(side) if axis != view.column]
        return Operand(op.inputs[side], view, heads, groups, list(op.contracted[side]))

    return (
        operand(1 - other, queries._replace(row=of_queries.row, column=of_queries.query)),
        operand(other, keys._replace(row=of_keys.row, column=of_keys.key)),
    )
