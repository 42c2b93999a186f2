"""Following the batch's rows and tokens from the marked arguments through a program."""

import math
from collections.abc import Iterator
from typing import Any

from jaxpack._transform import rules
from jaxpack._transform.graph import Body, Node, Op, differentiable, floats
from jaxpack._transform.labels import MIXED, ROWS, UNSURE, Flat, Label, Tokens, View, is_known

Link = tuple[Node, Node, int]
"""Two nodes that are one array on either side of a call, but for this many leading axes of the
first."""


def entries(op: Op) -> Iterator[Link]:
    for i, (param, given) in enumerate(op.entries):
        yield given, param, int(op.name == "scan" and i >= op.carried)
    for param, partner in op.extra:
        yield partner, param, 0


def exits(op: Op) -> Iterator[Link]:
    for body in op.bodies:
        for i, (output, result) in enumerate(zip(op.outputs, body.results, strict=True)):
            yield output, result, int(op.name == "scan" and i >= op.carried)


def carries(op: Op) -> list[tuple[Node, Node]]:
    """Each parameter of a loop's carry, and the result that it gets in the next round."""
    body = op.bodies[0]
    return list(zip(body.params[: op.carried], body.results[: op.carried], strict=True))


def loops_over_tokens(op: Op) -> bool:
    return any(skipped and given.labels[0] not in (None, ROWS) for given, _, skipped in entries(op))


def derivatives(op: Op) -> list[tuple[Node, Node]]:
    """Each derivative that a custom rule gives, and the node that it is the derivative of."""
    if op.derivative is None:
        return []
    params = [op.entries[i][0] for i in differentiable(op)]
    partners = floats(op.outputs) if op.name == "custom_jvp_call" else params
    return list(zip(op.derivative.results[len(op.outputs) :], partners, strict=True))


class Follower:
    def __init__(self, batch: int, may_widen: bool) -> None:
        self.batch = batch
        self.may_widen = may_widen

    def follow(self, body: Body) -> None:
        """Where an operation loses the order, the uses of its output may show it again."""
        self._forward(body)
        if any(x in (MIXED, UNSURE) for node in body.nodes() for x in node.labels):
            self._backward(body, tracks=False)
            self._forward(body)

    def finish(self, body: Body) -> None:
        """Also track the axes of masks that are not marked, and give each node its home."""
        self._backward(body, tracks=True)
        for node in body.nodes():
            node.home = self._home(node)

    def _home(self, node: Node) -> View | None:
        rows = [axis for axis, label in enumerate(node.labels) if label is ROWS]
        columns = [axis for axis, x in enumerate(node.labels) if isinstance(x, Tokens | Flat)]
        if len(columns) != 1:
            return None
        column = columns[0]
        label = node.labels[column]
        if isinstance(label, Flat):
            return None if rows else View(column, column, *label)
        if len(rows) != (self.batch > 1) or not isinstance(label, Tokens):
            return None
        return View(rows[0] if rows else None, column, label, node.shape[column])

    def _forward(self, body: Body) -> None:
        for op in body.ops:
            if op.bodies:
                self._through_call(op)
            for out in op.outputs:
                out.is_learned |= rules.is_product(op) or any(x.is_learned for x in op.inputs)
                out.is_random |= op.name == "random_bits" or any(x.is_random for x in op.inputs)
                out.is_tangent |= any(x.is_tangent for x in op.inputs)
                if not op.bodies:
                    found = [self._label(op, out, axis) for axis in range(out.ndim)]
                    out.labels = list(map(_better, out.labels, found))

    def _through_call(self, op: Op) -> None:
        for given, param, skipped in entries(op):
            _merge(param, given, given.labels[skipped:])
        is_changed = True
        while is_changed:
            for body in op.bodies:
                self._forward(body)
            is_changed = any([_merge(param, x, x.labels) for param, x in carries(op)])  # noqa: C419
        steps = [given.labels[0] for given, _, skipped in entries(op) if skipped]
        step = next(filter(is_known, steps), next(filter(None, steps), None))
        for output, result, skipped in exits(op):
            _merge(output, result, [step] * skipped + result.labels)
        for output, (param, _) in zip(op.outputs, carries(op), strict=False):
            _merge(output, param, param.labels)
        if op.derivative:
            for param, partner in op.extra:
                _merge(param, partner, partner.labels)
            self._forward(op.derivative)

    def _label(self, op: Op, out: Node, axis: int) -> Label:
        if not any(x.tracked for x in op.inputs):
            return None
        if not (rule := rules.rule_of(op)):
            return _guess(op, out, axis)
        if (axes := rules.along(op, axis)) is not None:
            found = [
                (x.labels[a], x) for x, a in zip(op.inputs, axes, strict=True) if a is not None
            ]
            label = max(found, key=lambda each: _rank(*each))[0] if found else None
            is_picked = op.name == "gather" and axes[0] is None and is_mixed(op, op.inputs[0], 0)
            return label or (UNSURE if is_picked else None)
        first = op.inputs[0]
        if op.name == "reshape":
            return self._reshaped(first, out, axis)
        if op.name == "conv_general_dilated":
            image, _, result = op.params["dimension_numbers"]
            source = image[result.index(axis)]
            return None if axis == result[1] else _kept(first, source, out.shape[axis])
        if op.name in ("gather", "stack"):
            return UNSURE if op.name == "gather" and is_mixed(op, first, 0) else None
        if rule.keeps_axes:
            scattered = UNSURE if is_mixed(op, op.inputs[-1], len(op.inputs) - 1) else None
            return _kept(first, axis, out.shape[axis]) or scattered
        return self._cut_or_joined(op, out, axis)

    def _cut_or_joined(self, op: Op, out: Node, axis: int) -> Label:
        pieces = [x for x in op.inputs if x.ndim]
        sizes = [x.shape[axis] for x in pieces]
        places = [i for i, x in enumerate(pieces) if isinstance(x.labels[axis], Tokens)]
        place = max(places, key=sizes.__getitem__, default=0)
        label = pieces[place].labels[axis]
        before = sum(sizes[:place]) if op.name == "concatenate" else None
        if op.name == "split":
            before = -sum(op.params["sizes"][: out.index])
        elif (moved := rules.shift(op, axis)) is not None:
            before = -moved
        if isinstance(label, Tokens) and before is not None:
            after = out.shape[axis] - sizes[place] - before
            kept = sizes[place] + min(before, 0) + min(after, 0)
            wider = label.shifted(max(-before, 0)).widened(kept, max(before, 0), max(after, 0))
            if kept > 0 and (self.may_widen or wider.extent == label.extent):
                return wider
        labels = [x.labels[axis] for x in pieces]
        keeps_order = op.name in ("slice", "split", "pad", "concatenate", "fft")
        return _regrouped(labels) if keeps_order and ROWS not in labels else _moved(labels)

    def _reshaped(self, old: Node, new: Node, axis: int) -> Label:
        if (pair := self._split_of(new, axis, old)) and old.labels[pair[0]] is ROWS:
            label = old.labels[pair[1]]
            if isinstance(label, Tokens):
                return Flat(label, old.shape[pair[1]])
        for each, label in enumerate(old.labels):
            pair = self._split_of(old, each, new)
            if isinstance(label, Flat) and pair and axis in pair:
                return ROWS if axis == pair[0] else label.tokens
        return _regrouped([old.labels[each] for each in overlapping(new, axis, old)])

    def _split_of(self, flat: Node, axis: int, other: Node) -> tuple[int, int] | None:
        return split_of(flat, axis, other, self.batch)

    def _backward(self, body: Body, tracks: bool) -> None:
        def offer(node: Node, axis: int, label: Label) -> None:
            own = node.labels[axis]
            if tracks and label and own is None and node.shape[axis] > 1:
                node.labels[axis] = UNSURE
            elif not tracks and own in (MIXED, UNSURE) and is_known(label):
                node.labels[axis] = label

        def offer_all(node: Node, labels: list[Label], first: int = 0) -> None:
            for axis, label in enumerate(labels, first):
                offer(node, axis, label)

        for op in reversed(body.ops):
            if op.bodies:
                for output, result, skipped in exits(op):
                    offer_all(result, output.labels[skipped:])
                for param, result in carries(op):
                    offer_all(result, param.labels)
                for derivative, partner in derivatives(op):
                    offer_all(derivative, partner.labels)
                for inner in op.all_bodies:
                    self._backward(inner, tracks)
                steps = [given.labels[0] for given, _, skipped in entries(op) if skipped]
                for given, param, skipped in entries(op):
                    offer_all(given, [next(filter(None, steps), None)] * skipped + param.labels)
            elif rules.rule_of(op):
                for node, axis, label in self._uses(op, tracks):
                    offer(node, axis, label)

    def _uses(self, op: Op, tracks: bool) -> Iterator[tuple[Node, int, Label]]:
        """The labels that the output gives to the axes of the inputs."""
        first = op.inputs[0]
        for out in op.outputs:
            for axis in out.tracked:
                label = out.labels[axis]
                if (axes := rules.along(op, axis)) is not None:
                    pairs = zip(op.inputs, axes, strict=True)
                    yield from ((x, each, label) for x, each in pairs if each is not None)
                elif isinstance(label, Tokens) and (moved := rules.shift(op, axis)) is not None:
                    is_inside = 0 <= label.offset - moved <= label.extent.width - first.shape[axis]
                    yield first, axis, label.shifted(-moved) if is_inside else MIXED
                elif op.name == "reshape":
                    yield from ((first, each, MIXED) for each in overlapping(out, axis, first))
                elif op.name == "conv_general_dilated":
                    yield from (
                        (op.inputs[1], a, MIXED) for a in op.params["dimension_numbers"][1][2:]
                    )
                elif op.name != "gather":
                    yield from ((x, axis, MIXED) for x in op.inputs if x.ndim == out.ndim)
        if op.name == "dot_general" and tracks:
            for a, b in zip(*op.params["dimension_numbers"][0], strict=True):
                yield first, a, op.inputs[1].labels[b]
                yield op.inputs[1], b, first.labels[a]


def _rank(label: Label, node: Node) -> tuple[Any, ...]:
    """Hidden states win over masks and labels, since moving them costs more."""
    tokens = label.tokens if isinstance(label, Flat) else label
    place = (-tokens.extent.added, -abs(tokens.offset)) if isinstance(tokens, Tokens) else (0, 0)
    return is_known(label), label is MIXED, label is UNSURE, node.is_learned, place


def _better(own: Label, found: Label) -> Label:
    return own if is_known(own) or found is None or (own and found is UNSURE) else found


def _merge(node: Node, source: Node, labels: list[Label]) -> bool:
    before = node.labels, node.is_learned
    node.labels = list(map(_better, node.labels, labels))
    node.is_learned |= source.is_learned
    node.is_random |= source.is_random
    node.is_tangent |= source.is_tangent
    return before != (node.labels, node.is_learned)


def _regrouped(labels: list[Label]) -> Label:
    return MIXED if any(labels) and UNSURE not in labels else _moved(labels)


def _moved(labels: list[Label]) -> Label:
    return UNSURE if any(labels) else None


def _kept(node: Node, axis: int, size: int) -> Label:
    return node.labels[axis] if node.shape[axis] == size else _regrouped([node.labels[axis]])


def _guess(op: Op, out: Node, axis: int) -> Label:
    """After an operation with no rule. A size can rule an axis out, but never says what it is."""
    size = out.shape[axis]
    found = [x.labels[a] for x in op.inputs for a in range(x.ndim) if x.shape[a] == size]
    is_ambiguous = None in found or out.shape.count(size) > 1 or (ROWS in found and axis > 0)
    return _moved(found) if is_ambiguous else _regrouped(found)


def overlapping(node: Node, axis: int, other: Node) -> list[int]:
    """The axes of `other`, a reshape of `node`, that share indices with `axis`."""
    start, stop = (math.prod(node.shape[:end]) for end in (axis, axis + 1))
    ends = [math.prod(other.shape[:end]) for end in range(other.ndim + 1)]
    common = set(ends) & {math.prod(node.shape[:end]) for end in range(node.ndim + 1)}
    start = max(end for end in common if end <= start)
    stop = min(end for end in common if end >= stop)
    return [a for a in range(other.ndim) if start <= ends[a] < ends[a + 1] <= stop]


def split_of(flat: Node, axis: int, other: Node, batch: int) -> tuple[int, int] | None:
    """The row and column axes of `other`, a reshape of `flat`, that make up `axis`."""
    axes = overlapping(flat, axis, other)
    is_split = len(axes) == 2 and other.shape[axes[0]] == batch
    if is_split and batch * other.shape[axes[1]] == flat.shape[axis]:
        return axes[0], axes[1]
    return None


@rules.kept_in_op
def followed(op: Op, place: int) -> dict[int, int]:
    """For each axis of one input that the operation follows, the axis of the output."""
    found = ((rules.along(op, axis), axis) for axis in range(op.outputs[0].ndim))
    return {axes[place]: axis for axes, axis in found if axes and axes[place] is not None}  # type: ignore[misc]


def is_mixed(op: Op, node: Node, place: int) -> bool:
    """Whether the operation reads across rows or tokens of this input."""
    kept = followed(op, place)
    return any(axis not in kept and node.shape[axis] > 1 for axis in node.tracked)


def input_views(node: Node, view: View, batch: int) -> list[View | None] | None:
    """How each input is packed to make `node` packed in `view`, if each token is on its own.

    An input that is the same for all tokens has `None`.
    """
    op = node.maker
    if op is None or not rules.rule_of(op):
        return None
    if any(node.shape[axis] != size for axis, size in _sizes(view, batch).items()):
        return None
    columns = rules.along(op, view.column)
    rows = columns if view.row is None else rules.along(op, view.row)
    if op.name == "reshape" and view.row is not None and None in (rows, columns):
        return _reshaped_view(node, view, batch)
    if columns is None and not view.is_flat and (moved := rules.shift(op, view.column)) is not None:
        inner = view._replace(
            tokens=view.tokens.shifted(-moved), width=op.inputs[0].shape[view.column]
        )
        is_local = view.row is None or rows is not None
        return [inner, None][: len(op.inputs)] if is_local else None
    if rows is None or columns is None:
        return None
    views: list[View | None] = []
    for row, column in zip(rows, columns, strict=True):
        if row is None and column is None:
            views.append(None)
        elif row is not None and column is not None:
            views.append(view._replace(row=None if view.row is None else row, column=column))
        elif rules.is_elementwise(op):
            views.append(view)
        else:
            return None
    return views if any(views) else None


def _sizes(view: View, batch: int) -> dict[int, int]:
    if view.is_flat:
        return {view.column: batch * view.width}
    return dict(zip(view.axes[::-1], (view.width, batch), strict=False))


def _reshaped_view(node: Node, view: View, batch: int) -> list[View | None] | None:
    old = node.op.inputs[0]  # type: ignore[union-attr]
    if view.is_flat:
        pair = split_of(node, view.column, old, batch)
        return [view._replace(row=pair[0], column=pair[1])] if pair else None
    for axis in overlapping(node, view.column, old):
        if split_of(old, axis, node, batch) == (view.row, view.column):
            return [view._replace(row=axis, column=axis)]
    return None
