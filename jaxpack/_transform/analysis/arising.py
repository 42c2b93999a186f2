"""Finding the arrays in which the marked data first has the layout's shape."""

from collections.abc import Iterator, Sequence

from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import descendants
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.kernels import Sealed
from jaxpack._transform.rules.rule import Across, Order, Rule
from jaxpack._transform.rules.shapes import overlapping
from jaxpack._transform.trace.graph import Graph, Node, Op

Axis = tuple[Node, int]


def find_first_grids(
    graph: Graph, marked: Sequence[Node], sizes: Geometry
) -> tuple[frozenset[Node], frozenset[Node]]:
    """Those arrays, and the ones among them that are sure to hold their tokens in its places.

    An image tower may have as many patches as the text has tokens. So beside marked arrays that
    are on the grid, one that arises counts only if the program lines its tokens up with theirs.
    """
    grid = sizes.batch, sizes.seq_len
    arisen = dict(_arisen(graph, [x for x in marked if x.shape[:2] != grid], grid))
    read = {x for op in graph.body.ops for x in op.inputs}
    given = [x for x in marked if x.shape[:2] == grid and (x in read or not arisen)]
    if not (given or arisen):
        raise ValueError(
            f"argnums marks no array whose shape begins with the layout's (batch, seq_len), "
            f"{grid}, and the function makes none from those that it marks. Pass the batch as an "
            "argument, not in a closure, and name that argument."
        )
    lines = _Lines(graph.ops if arisen else [])
    known = {lines.of((x, 1)) for x in given or arisen}
    found = frozenset([*given, *(x for x in arisen if lines.of((x, 1)) in known)])
    in_order = (x for x in found if arisen.get(x, True))
    return found, frozenset(in_order if given or len(known) == 1 else ())


def _arisen(
    graph: Graph, sources: Sequence[Node], grid: tuple[int, int]
) -> Iterator[tuple[Node, bool]]:
    """Each array whose second axis comes from the data, and whether nothing has reordered that."""
    own: set[Axis] = {(x, axis) for x in sources for axis in range(x.ndim)}

    moved: set[Axis] = set()
    data = descendants(graph.body, sources)

    def visit(ops: Sequence[Op]) -> Iterator[tuple[Node, bool]]:
        for op in ops:
            if isinstance(op, Call):
                for each in (own, moved):
                    each.update(inner for outer, inner in _linked(op) if outer in each)
                for body in op.bodies:
                    yield from visit(body.ops)
                for each in (own, moved):
                    each.update(outer for outer, inner in _linked(op) if inner in each)
                continue
            for out in op.outputs:
                axes = [axis for axis in range(out.ndim) if not own.isdisjoint(_sources(op, axis))]
                for axis in range(out.ndim):
                    is_moved = _reorders(op, axis) and any(x in data for x in op.inputs[:1])
                    if is_moved or not moved.isdisjoint(_sources(op, axis)):
                        moved.add((out, axis))
                if out.shape[:2] == grid and 1 in axes:
                    yield out, moved.isdisjoint([(out, 0), (out, 1)])
                else:
                    own.update((out, axis) for axis in axes)

    return visit(graph.body.ops if own else [])


def _reorders(op: Op, axis: int) -> bool:
    if not isinstance(op, Rule):
        return True
    if (sources := op.along[axis]) is not None:
        return op.order is Order.PICKED and sources[0] is None
    return op.order not in (Order.CUT, Order.REGROUPED) and op.across is not Across.SPREADS


def _sources(op: Op, axis: int) -> list[Axis]:
    """The inputs' axes that an axis of the output is made from."""
    if not isinstance(op, Rule):
        return [(x, each) for x in op.inputs for each in range(x.ndim)]
    if (sources := op.along[axis]) is not None:
        return [(x, each) for x, each in zip(op.inputs, sources, strict=True) if each is not None]
    if op.order is Order.KEPT:
        kept = op.kept_axis(axis)
        return [] if kept is None else [(op.inputs[0], kept), *op.mixed_into(axis)]
    pairs = zip(op.inputs, op.followed, strict=True)
    return op.mixed_into(axis) or [(x, a) for x, f in pairs for a in range(x.ndim) if a not in f]


def _linked(op: Call) -> Iterator[tuple[Axis, Axis]]:
    for link in (*op.entries, *op.exits):
        for axis in range(link.inner.ndim):
            yield (link.outer, axis + link.sliced), (link.inner, axis)


class _Lines:
    """The sets of axes that the program lines up with each other, entry by entry or shifted."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._parents: dict[Axis, Axis] = {}
        for op in ops:
            for first, second in _linked(op) if isinstance(op, Call) else self._aligned(op):
                self._parents[self.of(first)] = self.of(second)

    def of(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def _aligned(self, op: Op) -> Iterator[tuple[Axis, Axis]]:
        for out in op.outputs:
            if isinstance(op, Sealed):
                yield from (((out, a), (op.tokens[0], a)) for a in range(op.shared_axes(out)))
            for axis in range(out.ndim) if isinstance(op, Rule) else ():
                yield from (((out, axis), each) for each in _in_line(op, out, axis))


def _in_line(op: Op, out: Node, axis: int) -> list[Axis]:
    assert isinstance(op, Rule)
    if op.along[axis] is not None:
        return _sources(op, axis) if out.shape[axis] > 1 else []
    if op.order is Order.REGROUPED:
        (x,) = op.inputs
        last = overlapping(out, axis, x)[-1]
        return [(x, last)] if overlapping(x, last, out)[-1] == axis else []
    return [] if op.shift(axis) is None else [(op.inputs[0], axis)]
