"""Finding attention in a graph: a product, a softmax over its keys, and a product with the values.

Between them may lie any work on single scores, as scaling, caps, biases, masks and dropout. The
softmax's division may come after the second product. Keys that are not on the queries' grid get an
extent of their own, in which all are real.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpack._transform.analysis import softmax
from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.labels import Tokens, View
from jaxpack._transform.rules.elementwise import Elementwise, Quotient, Selection
from jaxpack._transform.rules.products import Contraction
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
        order: the axes of its output, as rows, tokens, heads, groups and features.
        finish: how that output is arranged before it is divided, if the division comes last.
        inside: the operations that need not run.
    """

    operands: tuple[Operand, Operand, Operand]
    first: Contraction
    last: Contraction
    before: Path
    after: Path
    weights: list[int]
    order: list[int]
    finish: list[Stage]
    inside: list[Op]


class Matcher:
    """Walks from the last product back to the first.

    Args:
        carriers: the inputs of an operation that may be the scores.
    """

    def __init__(
        self,
        axes: AxisTable,
        is_shared: bool,
        carriers: Callable[[Op], list[int]],
        is_zero: Callable[[Node], bool],
    ) -> None:
        self._axes = axes
        self._is_shared = is_shared
        self._carriers = carriers
        self._is_zero = is_zero

    def match(self, op: Rule) -> Match | None:
        """The attention that `op` ends. Its output has a view."""
        out = op.outputs[0]
        view = self._axes.views[out]
        if view.is_flat or not isinstance(op, Contraction | Quotient):
            return None
        pair = Pair(view.row, view.column, None)
        finish = Path(out, pair, [])
        total = None
        if isinstance(op, Quotient):
            if any(pair.of_input(op, i) != pair for i in (0, 1)):
                return None
            finish, total = (_arrangements(x, pair) for x in op.inputs)
            if math.prod(finish.start.shape) != math.prod(out.shape):
                return None
        last = finish.start.maker
        if not isinstance(last, Contraction) or len(last.contracted[0]) != 1:
            return None
        view = view._replace(row=finish.pair.row, column=finish.pair.query)  # type: ignore[arg-type]
        for side in (0, 1):
            found = self._match(last, side, view, finish, total)
            offsets = (each.view.tokens.offset for each in found.operands) if found else ()
            if found and not (self._is_shared and any(offsets)):
                return found._replace(inside=_between(found, op))
        return None

    def _match(
        self, op: Contraction, side: int, view: View, finish: Path, total: Path | None
    ) -> Match | None:
        """If the weights are on this `side`. `total` leads to what the output is divided by."""
        other = 1 - side
        weights, values = op.inputs[side], op.inputs[other]
        query = op.along[view.column]
        row = [None, None] if view.row is None else op.along[view.row]
        assert query and row
        (key,) = op.contracted[side]
        label = self._axes.labels[weights][key]
        if query[side] is None or query[other] is not None:
            return None
        if view.row is not None and None in row:
            return None
        extent = view.tokens.extent
        if not (isinstance(label, Tokens) and label.extent == extent):
            # With no axis of rows, a softmax between two dense layers would look the same.
            if self._is_shared or view.row is None:
                return None
            label = Tokens(extent._replace(start=0, stop=0, lead=weights.shape[key], trail=0))
        pair = Pair(row[side], query[side], key)
        keys = View(row[other], op.contracted[other][0], label, weights.shape[key])
        after = self._back(weights, pair, is_linear=True)
        if total is None:
            scores = softmax.softmax_input(after.start, after.pair.key)
        else:
            rest = [Stage(op, side, finish.pair), *finish.stages]
            scores = _divided_last(after, rest, total)
        if scores is None:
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
        return Match(
            (*operands, Operand(values, keys, value_heads, [], features)),
            first,
            op,
            before,
            after,
            [*heads, query[side], key],  # type: ignore[list-item]
            [*view.axes, *order],
            finish.stages,
            [],
        )

    def _back(self, node: Node, pair: Pair, is_linear: bool) -> Path:
        """As far as each score is on its own. `is_linear` allows only what multiplies it."""
        stages = []
        while isinstance(op := node.maker, Rule) and node.is_float:
            is_softmax = is_linear and softmax.softmax_input(node, pair.key)
            if is_softmax or len(places := self._carriers(op)) != 1:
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


def _arrangements(node: Node, pair: Pair) -> Path:
    """Back from `node`, for as long as its entries are only moved, and keep their tokens."""
    stages = []
    while isinstance(op := node.maker, Rule) and op.only_arranges and not op.stops_gradient:
        inner = pair.of_input(op, 0)
        if not (node.is_float and op.inputs[0].is_float and inner.count(None) == pair.count(None)):
            break
        stages.append(Stage(op, 0, pair))
        node, pair = op.inputs[0], inner
    return Path(node, pair, stages[::-1])


def _divided_last(after: Path, rest: list[Stage], total: Path) -> Node | None:
    """The scores, if each entry at the end of `rest` is divided by the sum of its own weights."""
    op: Any = total.start.maker
    key = after.pair.key
    if key is None or not softmax.is_sum(op) or op.axes != (key,):
        return None
    scores = softmax.exponent_of(after.start, op.inputs[0], key)
    if scores is None or total.pair.of_input(op, 0) != after.pair._replace(key=None):
        return None
    heads = softmax.numbered(after.start, after.pair)
    above = softmax.carried(heads, [*after.stages, *rest])
    below = softmax.carried(heads, [Stage(op, 0, total.pair), *total.stages])
    return scores if np.all(above == below) else None


def _between(match: Match, end: Op) -> list[Op]:
    """The first product, and all that leads from there to the `end`, but through the values."""
    earlier: set[Op] = set()
    pending = list(end.inputs)
    while pending:
        node = pending.pop()
        op = None if node is match.operands[2].node else node.maker
        if op and op not in earlier and op.number > match.first.number:
            earlier.add(op)
            pending += op.inputs
    found: dict[Op, None] = {match.first: None}
    for op in sorted(earlier, key=lambda op: op.number):
        if any(x.maker in found for x in op.inputs):
            found[op] = None
    return list(found)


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
