"""Finding the work on single tokens in a loop over chunks of the grid, as in a chunked loss.

That work can run before the loop, on chunks that hold only real tokens. They are no larger than
the loop's, so it needs no more memory. The loop is then left with the rest, such as the sums.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from jaxpack._core.sizes import round_up
from jaxpack._transform.analysis.labels import Geometry, View
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.rules.calls import Call, Custom, Link, Remat, Scan
from jaxpack._transform.rules.rule import Rule, is_product
from jaxpack._transform.rules.shapes import is_same_along
from jaxpack._transform.trace.graph import Body, Graph, Node, Op

Cells = tuple[int, ...]
"""The axes of an array that run over a chunk's tokens, in a fixed order."""


class Chunked(NamedTuple):
    """
    Attributes:
        view: how the array is packed from which `cutting` makes the chunks of `first`.
        cutting: operations that only arrange it.
        cells: for each array of the body that has an entry for each token.
        ops: the work on single tokens, in order.
        given: the loop's inputs that it reads.
        results: its arrays that the rest of the body reads.
        remat: the call that recomputes it, if any.
        shape: how many chunks hold all the real tokens, and the sizes of their cell axes.
    """

    view: View
    cutting: Sequence[Rule]
    first: Link
    cells: Mapping[Node, Cells]
    ops: Sequence[Op]
    given: Sequence[Link]
    results: Sequence[Node]
    remat: Remat | None
    shape: tuple[int, ...]


def find_chunks(graph: Graph, table: Placement, sizes: Geometry) -> Mapping[Op, Chunked]:
    # Under shared prefixes, nothing bounds the real cells of the grid.
    loops = [] if sizes.is_shared else [op for op in graph.ops if isinstance(op, Scan)]
    found = {op: _chunked(op, table, sizes) for op in loops if op in table.rewritten}
    return MappingProxyType({op: each for op, each in found.items() if each})


def _chunked(op: Scan, table: Placement, sizes: Geometry) -> Chunked | None:
    over_cells = (x for x in op.entries if x.sliced and table.axes.labels[x.outer][0])
    first = next((x for x in over_cells if table[x.outer].is_open), None)
    if first is None:
        return None
    node = first.outer
    cutting: list[Rule] = []
    while not table[node].is_packed and isinstance(node.maker, Rule) and node.maker.only_arranges:
        cutting.insert(0, node.maker)
        node = node.maker.inputs[0]
    view = table.packed_view(node)
    axes = table.axes.tracked(first.inner)
    shape = [first.inner.shape[axis] for axis in axes]
    length = op.rounds(op.params)
    if (
        not (view and axes)
        or view.tokens.extent.shares
        or length * math.prod(shape) != sizes.cells(view)
    ):
        return None
    rounds = -(-sizes.slots(view.tokens.extent) // math.prod(shape))
    sliced = [x for x in op.entries if x.sliced and x.inner.ndim > max(axes, default=0)]
    alike = [x for x in sliced if [x.inner.shape[axis] for axis in axes] == shape]
    walk = _Walk(table, op.bodies[0], dict.fromkeys((x.inner for x in alike), axes))
    results = walk.results()
    ops = [*Body([], walk.movable, []).for_results(results).ops]
    given = [x for x in alike if any(x.inner in each.inputs for each in ops)]
    kept, read = (sum(math.prod(x.shape) for x in each) for each in (results, [first.inner]))
    is_tracked = all({*walk.cells[x]} <= {*table.axes.tracked(x)} for x in results)
    if not is_tracked or rounds >= length or not any(map(is_product, ops)) or kept > read:
        return None
    if all(isinstance(each, Rule) for each in ops if each.outputs[0] in walk.cells):
        shape[-1] = -(-sizes.slots(view.tokens.extent) // (rounds * math.prod(shape[:-1])))
        shape[-1] = min(round_up(shape[-1], sizes.devices), first.inner.shape[axes[-1]])
    few = rounds, *shape
    return Chunked(view, cutting, first, walk.cells, ops, given, results, walk.remat, few)


class _Walk:
    """Follows the cells through a loop's body, for as long as each is on its own."""

    def __init__(self, table: Placement, body: Body, cells: dict[Node, Cells]) -> None:
        self.table = table
        self.body = body
        self.cells = cells
        self.remat: Remat | None = None
        self.movable: list[Op] = []
        self._varying = set(body.params) - cells.keys()
        self._ops = list(self._flattened(body))
        for op in self._ops:
            if self._is_movable(op):
                self.movable.append(op)
            else:
                self._varying.update(op.outputs)

    def _flattened(self, body: Body) -> Iterator[Op]:
        for op in body.ops:
            if isinstance(op, Remat):
                self.remat = op
                yield from self._flattened(op.bodies[0])
            yield op

    def _is_movable(self, op: Op) -> bool:
        if op.has_effects or not self._varying.isdisjoint(op.inputs):
            return False
        # What a mask fills with another value than 0 must be known on padding.
        placed = [self.table[x] for x in op.outputs]
        if any(x.is_inexact and x.is_filled and not x.is_open for x in placed):
            return False
        return _keeps_cells(op, self.cells)

    def results(self) -> list[Node]:
        """The inexact arrays at which the work on each token's features ends."""
        wide = [op for op in self.movable if any(map(self._is_wide, op.inputs))]
        ops = set(
            Body([], self.movable, []).for_results([x for op in wide for x in op.outputs]).ops
        )
        rest = [op for op in self._ops if op not in ops]
        read = {x for op in rest if not isinstance(op, Remat) for x in op.inputs}
        read |= {x for op in rest for body in op.bodies for x in body.results} | {
            *self.body.results
        }
        made = (x for op in self.movable if op in ops for x in op.outputs)
        return [x for x in made if x in read and x in self.cells and self.table[x].is_inexact]

    def _is_wide(self, node: Node) -> bool:
        is_ours = node in self.cells and self.table[node].is_inexact
        return is_ours and math.prod(node.shape) > math.prod(
            node.shape[a] for a in self.cells[node]
        )


def _keeps_cells(op: Op, cells: dict[Node, Cells]) -> bool:
    """Whether each cell of the outputs reads only its own. If so, their cells are added."""
    if cells.keys().isdisjoint(op.inputs):
        return not isinstance(op, Remat)
    if isinstance(op, Custom):
        return _call_keeps_cells(op, cells)
    if not isinstance(op, Rule) or op.mesh_axes:
        return False
    pairs = list(zip(op.inputs, op.followed, strict=True))
    found = {tuple(map(followed.get, cells[x])) for x, followed in pairs if x in cells}
    own = found.pop()
    others = [(x, followed) for x, followed in pairs if x not in cells]
    along = [(x, axis) for x, followed in others for axis, to in followed.items() if to in own]
    if found or None in own or not all(is_same_along(*each) for each in along):
        return False
    cells.update(dict.fromkeys(op.outputs, own))  # type: ignore[arg-type]
    return True


def _call_keeps_cells(op: Call, cells: dict[Node, Cells]) -> bool:
    """Only for one without other arrays, such as an activation. A weight's gradient would sum."""
    inner = {x.inner: cells[x.outer] for x in op.entries if x.outer in cells}
    if not all(_keeps_cells(each, inner) for each in op.bodies[0].ops):
        return False
    if not all(x in inner for x in op.bodies[0].results):
        return False
    outputs = {x: inner[y] for x, y in zip(op.outputs, op.bodies[0].results, strict=True)}
    inner |= outputs
    inner |= {x.inner: inner[x.outer] for x in op.extra if x.outer in inner}
    if not (op.derivative and all(_keeps_cells(each, inner) for each in op.derivative.ops)):
        return False
    cells.update(outputs)
    return True
