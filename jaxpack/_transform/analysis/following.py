"""The second pass: following the batch's rows and tokens from the marked arguments."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from jaxpack._transform.analysis.axes import AxisTable, split_of
from jaxpack._transform.analysis.crossing import inward, outward
from jaxpack._transform.analysis.labels import (
    MIXED,
    ROWS,
    UNSURE,
    Extent,
    Flat,
    Geometry,
    Label,
    Tokens,
    View,
    is_known,
    tokens_in,
)
from jaxpack._transform.analysis.origins import Origins
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.kernels import Sealed
from jaxpack._transform.rules.products import Contraction
from jaxpack._transform.rules.rule import Across, Order, Rule
from jaxpack._transform.rules.shapes import Concatenation, overlapping
from jaxpack._transform.trace.graph import Body, Graph, Node, Op


def follow_axes(
    graph: Graph, marked: Sequence[Node], grids: Set[Node], sizes: Geometry, origins: Origins
) -> tuple[AxisTable, AxisTable]:
    """The axes that come from the marked arguments, and a table that adds those of masks."""
    follower = _Follower(graph, sizes, origins)
    for node in (*marked, *grids):
        has_rows = node.shape[:1] == (sizes.batch,) and sizes.batch > 1
        follower.offer(node, 0, ROWS if has_rows else None)
        follower.offer(node, 1, Tokens(Extent(0, sizes.seq_len)) if node in grids else None)
    follower.forward(graph.body)
    # Where an operation loses the order, the uses of its output may show it again.
    if any(x in (MIXED, UNSURE) for labels in follower.labels.values() for x in labels):
        follower.backward(graph.body, tracks=False)
        follower.forward(graph.body)
    from_arguments = replace(follower.axes, labels=MappingProxyType(dict(follower.labels)))
    follower.backward(graph.body, tracks=True)
    views = {x: _view(x, follower.axes) for x in follower.labels}
    for op in reversed(graph.ops):
        if isinstance(op, Call):
            carried = zip(op.outputs, op.entries[: op.carried], strict=False)
            views.update({out: views[link.inner] for out, link in carried})
            views.update({link.inner: views[link.outer] for link in op.extra})
    found = {x: view for x, view in views.items() if view and (x.op or x.is_argument)}
    labels = MappingProxyType(follower.labels)
    return from_arguments, replace(follower.axes, labels=labels, views=MappingProxyType(found))


def _view(node: Node, axes: AxisTable) -> View | None:
    labels = axes.labels[node]
    rows = [axis for axis, label in enumerate(labels) if label is ROWS]
    columns = [axis for axis, label in enumerate(labels) if isinstance(label, Tokens | Flat)]
    if len(columns) != 1:
        return None
    column = columns[0]
    label = labels[column]
    view = None
    if isinstance(label, Flat) and not rows:
        view = View(column, column, *label)
    elif isinstance(label, Tokens) and len(rows) == (label.extent.rows(axes.batch) > 1):
        view = View(rows[0] if rows else None, column, label, node.shape[column])
    return view if view and axes.fits(node, view) else None


class _Follower:
    def __init__(self, graph: Graph, sizes: Geometry, origins: Origins) -> None:
        self.labels: dict[Node, tuple[Label, ...]] = {x: (None,) * x.ndim for x in graph.nodes}
        self.axes = AxisTable(sizes.batch, self.labels, {}, origins.varying)
        self.may_widen = not sizes.is_shared
        self.learned = origins.learned
        self.strided: dict[int, Tokens] = {}

    def offer(self, node: Node, axis: int, label: Label) -> None:
        own = self.labels[node]
        if label:
            self.labels[node] = (*own[:axis], label, *own[axis + 1 :])

    def _merge(self, node: Node, labels: Sequence[Label]) -> bool:
        before = self.labels[node]
        self.labels[node] = tuple(map(_better, before, labels))
        return before != self.labels[node]

    def forward(self, body: Body) -> None:
        for op in body.ops:
            if isinstance(op, Call):
                self._through_call(op)
            elif any(any(self.labels[x]) for x in op.inputs):
                for out in op.outputs:
                    self._merge(out, [self._label(op, out, axis) for axis in range(out.ndim)])

    def _steps(self, op: Call) -> list[Label]:
        """The labels of the axes that a loop runs over."""
        return [label for x in op.entries if x.sliced and (label := self.labels[x.outer][0])]

    def _through_call(self, op: Call) -> None:
        for link in op.entries:
            self._merge(link.inner, inward(link, self.labels[link.outer]))
        is_changed = True
        while is_changed:
            for body in op.bodies:
                self.forward(body)
            changes = [self._merge(param, self.labels[result]) for param, result in op.carries]
            is_changed = any(changes)
        step = max(self._steps(op), key=is_known, default=None)
        for link in op.exits:
            self._merge(link.outer, outward(link, self.labels[link.inner], step))
        for output, (param, _) in zip(op.outputs, op.carries, strict=False):
            self._merge(output, self.labels[param])
        for link in op.extra:
            self._merge(link.inner, self.labels[link.outer])
        if op.derivative:
            self.forward(op.derivative)

    def _label(self, op: Op, out: Node, axis: int) -> Label:
        if isinstance(op, Sealed) and (count := op.shared_axes(out)):
            return self.labels[op.tokens[0]][axis] if axis < count else None
        if not isinstance(op, Rule):
            return self._guess(op, out, axis)
        if joined := self._joined_rows(op, axis):
            return joined
        first = op.inputs[0]
        picked = UNSURE if op.order is Order.PICKED and self.axes.is_mixed(op, 0) else None
        if (sources := op.along[axis]) is not None:
            pairs = zip(op.inputs, sources, strict=True)
            found = [(self.labels[x][a], x in self.learned) for x, a in pairs if a is not None]
            label = max(found, key=lambda each: _rank(*each))[0] if found else None
            return label or (picked if sources[0] is None else None)
        if op.order is Order.PICKED:
            return picked
        if op.order is Order.REGROUPED:
            return self._regrouped(first, out, axis)
        if op.order is not Order.KEPT:
            return self._cut_or_joined(op, out, axis)
        if (source := op.kept_axis(axis)) is None:
            return None
        label = self.labels[first][source]
        is_scattered = op.across is Across.MOVES and self.axes.is_mixed(op, op.data_places[-1])
        kept = label if first.shape[source] == out.shape[axis] else _in_order([label])
        return kept or (UNSURE if is_scattered else None)

    def _joined_rows(self, op: Rule, axis: int) -> Label:
        """Grids that are stacked, as DPO's chosen and rejected rows are, each have the layout."""
        if not (self.may_widen and isinstance(op, Concatenation)):
            return None
        if any(self.labels[x][op.along.index(None)] is not ROWS for x in op.inputs):
            return None
        labels = [self.labels[x][axis] for x in op.inputs]
        tokens = [x for x in labels if isinstance(x, Tokens) and not x.extent.shares]
        if len(tokens) == len(labels) and len({x.but(copies=1) for x in tokens}) == 1:
            return tokens[0].but(copies=sum(x.extent.copies for x in tokens))
        has_tokens = all(any(map(tokens_in, self.labels[x])) for x in op.inputs)
        return ROWS if op.along[axis] is None and has_tokens else None

    def _cut_or_joined(self, op: Rule, out: Node, axis: int) -> Label:
        labels = [self.labels[x][axis] for x in op.inputs if x.ndim]
        places = [i for i, label in enumerate(labels) if isinstance(label, Tokens)]
        place = max(places, key=lambda i: op.inputs[i].shape[axis], default=0)
        label = labels[place]
        if isinstance(label, Tokens) and (before := op.landing(place, out, axis)) is not None:
            size = op.inputs[place].shape[axis]
            after = out.shape[axis] - size - before
            kept = size + min(before, 0) + min(after, 0)
            wider = label.shifted(max(-before, 0)).widened(kept, max(before, 0), max(after, 0))
            if kept > 0 and (self.may_widen or wider.extent == label.extent):
                return wider
        elif op.interleaves and label and out.shape[axis] in self.strided:
            # Strided tokens are interleaved again, as at the end of an `associative_scan`.
            return self.strided[out.shape[axis]]
        elif op.order is Order.CUT and not op.fills and isinstance(label, Tokens):
            self.strided[op.inputs[0].shape[axis]] = label
        return _moved(labels) if op.order is Order.LOST or ROWS in labels else _in_order(labels)

    def _regrouped(self, old: Node, new: Node, axis: int) -> Label:
        labels = self.labels[old]
        if (pair := split_of(new, axis, old)) and labels[pair[0]] is ROWS:
            label = labels[pair[1]]
            if isinstance(label, Tokens):
                return Flat(label, old.shape[pair[1]])
        for each, label in enumerate(labels):
            parts = split_of(old, each, new) or ()
            if isinstance(label, Flat) and axis in parts and new.shape[max(parts)] == label.width:
                return ROWS if axis == min(parts) else label.tokens
        return _in_order([labels[each] for each in overlapping(new, axis, old)])

    def _guess(self, op: Op, out: Node, axis: int) -> Label:
        """After an operation with no rule. A size can rule an axis out, but not say what it is."""
        size = out.shape[axis]
        found = [self.labels[x][a] for x in op.inputs for a in range(x.ndim) if x.shape[a] == size]
        is_ambiguous = None in found or out.shape.count(size) > 1 or (ROWS in found and axis > 0)
        return _moved(found) if is_ambiguous else _in_order(found)

    def backward(self, body: Body, tracks: bool) -> None:
        """Give known labels to the axes that lost theirs. With `tracks`, mark those with none."""
        for op in reversed(body.ops):
            uses = self._call_uses(op, tracks) if isinstance(op, Call) else self._uses(op, tracks)
            for node, axis, label in uses:
                own = self.labels[node][axis]
                if tracks and label and own is None and node.shape[axis] > 1:
                    self.offer(node, axis, UNSURE)
                elif not tracks and own in (MIXED, UNSURE) and is_known(label):
                    self.offer(node, axis, label)

    def _call_uses(self, op: Call, tracks: bool) -> Iterator[tuple[Node, int, Label]]:
        pairs = [(link.inner, inward(link, self.labels[link.outer])) for link in op.exits]
        pairs += [(result, self.labels[param]) for param, result in op.carries]
        pairs += [(derivative, self.labels[x]) for derivative, x in op.derivatives]
        yield from ((node, *each) for node, labels in pairs for each in enumerate(labels))
        for inner in op.all_bodies:
            self.backward(inner, tracks)
        step = next(iter(self._steps(op)), None)
        for link in op.entries:
            labels = outward(link, self.labels[link.inner], step)
            yield from ((link.outer, *each) for each in enumerate(labels))

    def _uses(self, op: Op, tracks: bool) -> Iterator[tuple[Node, int, Label]]:
        """The labels that the outputs give to the axes of the inputs."""
        if not isinstance(op, Rule):
            return
        for out in op.outputs:
            for axis in self.axes.tracked(out):
                label = self.labels[out][axis]
                if (sources := op.along[axis]) is not None:
                    pairs = zip(op.inputs, sources, strict=True)
                    yield from ((x, each, label) for x, each in pairs if each is not None)
                elif isinstance(label, Tokens) and (shift := op.shift(axis)) is not None:
                    room = label.extent.width - op.inputs[0].shape[axis]
                    is_inside = 0 <= label.offset - shift <= room
                    yield op.inputs[0], axis, label.shifted(-shift) if is_inside else MIXED
                else:
                    yield from ((*each, MIXED) for each in op.mixed_into(axis))
        if isinstance(op, Contraction) and tracks:
            left, right = op.inputs
            for a, b in zip(*op.contracted, strict=True):
                yield left, a, self.labels[right][b]
                yield right, b, self.labels[left][a]


def _rank(label: Label, is_learned: bool) -> tuple[Any, ...]:
    """Hidden states win over masks and labels, since moving them costs more."""
    tokens = tokens_in(label)
    rows = (tokens.extent.devices, tokens.extent.copies) if tokens else ()
    place = (-tokens.extent.added, -abs(tokens.offset)) if tokens else ()
    return is_known(label), label is MIXED, label is UNSURE, rows, is_learned, place


def _better(own: Label, found: Label) -> Label:
    return own if is_known(own) or found is None or (own and found is UNSURE) else found


def _in_order(labels: list[Label]) -> Label:
    return MIXED if any(labels) and UNSURE not in labels else _moved(labels)


def _moved(labels: list[Label]) -> Label:
    return UNSURE if any(labels) else None
