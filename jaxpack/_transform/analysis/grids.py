"""The third pass: which results still have the layout's rows and tokens, in the same places."""

from collections.abc import Set
from typing import NamedTuple

from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.labels import MIXED, ROWS, Flat, Geometry, Tokens, tokens_in
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.kernels import Sealed
from jaxpack._transform.rules.rule import Across, Order, Rule, is_product
from jaxpack._transform.trace.graph import Body, Node, Op


class ResultKinds(NamedTuple):
    """The places of the results whose padding is the layout's, and of those that only seem so."""

    on_grid: frozenset[int]
    moved: frozenset[int]


def find_grids(
    body: Body, returned: int, given: Set[Node], sizes: Geometry, axes: AxisTable
) -> ResultKinds:
    """A result counts only if it has stayed in place, or if every product has.

    A product is packed by the layout wherever the labels allow it. If its tokens had been picked
    by an index, it would lose real ones.
    """
    results = body.results[:returned]
    like_grid = frozenset(i for i, x in enumerate(results) if _is_like_grid(x, sizes, axes))
    in_place = set(given)
    if like_grid:
        _follow(body, in_place, axes)
    products = (op.outputs[0] for op in body.walk() if is_product(op))
    loses_none = all(x in in_place for x in products if _has_cells(x, axes))
    on_grid = frozenset(i for i in like_grid if loses_none or results[i] in in_place)
    return ResultKinds(on_grid, like_grid - on_grid)


def _is_like_grid(node: Node, sizes: Geometry, axes: AxisTable) -> bool:
    if node.shape[:2] != (sizes.batch, sizes.seq_len):
        return False
    rows, tokens = axes.labels[node][:2]
    has_rows = rows in (ROWS, MIXED) or sizes.batch == 1
    return has_rows and (isinstance(tokens, Tokens) or tokens is MIXED or sizes.seq_len == 1)


def _has_cells(node: Node, axes: AxisTable) -> bool:
    labels = axes.labels[node]
    rows = [x.extent.rows(axes.batch) for x in labels if isinstance(x, Tokens)]
    return any(isinstance(x, Flat) for x in labels) or 1 in rows or bool(rows and ROWS in labels)


def _follow(body: Body, in_place: set[Node], axes: AxisTable) -> None:
    """Add the arrays that have their rows and tokens from one in `in_place`, in the same order."""
    for op in body.ops:
        if not isinstance(op, Call):
            found = op.outputs if _keeps_places(op, in_place, axes) else []
        elif axes.loops_over_tokens(op):
            found = [] if in_place.isdisjoint(op.inputs) else op.outputs
        else:
            found = _through_call(op, in_place, axes)
        in_place.update(x for x in found if _has_cells(x, axes))


def _keeps_places(op: Op, in_place: set[Node], axes: AxisTable) -> bool:
    places = [i for i, x in enumerate(op.inputs) if x in in_place]
    if isinstance(op, Sealed):
        return op.tokens[0] in in_place and all(map(op.shared_axes, op.outputs[:1]))
    if not isinstance(op, Rule) or not places:
        return False
    if any(x and x.extent.copies > 1 for x in map(tokens_in, axes.labels[op.outputs[0]])):
        return False
    if op.across not in (Across.MOVES, Across.UNKNOWN) or op.order in (Order.CUT, Order.REGROUPED):
        return True
    moved = [i for i in places if i in op.data_places and (i or op.order is not Order.KEPT)]
    return not any(axes.is_mixed(op, i) for i in moved)


def _through_call(op: Call, in_place: set[Node], axes: AxisTable) -> list[Node]:
    entering = {link.inner for link in op.entries if link.outer in in_place}
    while True:
        inside = in_place | entering
        for body in op.bodies:
            _follow(body, inside, axes)
        lost = {param for param, result in op.carries if result not in inside}
        if entering.isdisjoint(lost):
            break
        entering -= lost
    in_place |= inside
    moved = {link.outer for link in op.exits if link.inner not in inside}
    return [x for x in op.outputs if x not in moved]
