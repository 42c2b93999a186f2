"""The operations and results that may read padding in ways that no taint can follow.

What they read must be exact on padding too, so everything before them stays on the grid.
"""

from collections.abc import Sequence

from jaxpack._transform.analysis.labels import ROWS, UNSURE, Geometry, tokens_in
from jaxpack._transform.analysis.origins import ancestors, descendants
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.elementwise import Selection
from jaxpack._transform.rules.indexing import Assignment, DynamicUpdate
from jaxpack._transform.rules.rule import Across, Order, Rule, Zeros
from jaxpack._transform.trace.graph import Graph, Node, Op


def holds_padding(table: Placement, result: Node) -> bool:
    """Whether a result that is not on the grid has entries of its own for the padding."""
    placed = table[result]
    labels = table.axes.labels[result]
    tracked = table.axes.tracked(result)
    has_tokens = any(n > 1 and tokens_in(x) for n, x in zip(result.shape, labels, strict=True))
    has_tokens |= table.axes.is_like_grid(result) or len(tracked) > 2
    has_tokens |= isinstance(result.maker, Assignment | DynamicUpdate)
    if placed.is_open and has_tokens and result.op and not result.op.is_backward:
        return True
    seems_grid = len(tracked) > 1 and labels[1] is UNSURE and placed.is_open
    return (placed.is_packed or seems_grid) and placed.is_inexact and not placed.may_be_zero


def needed_whole(graph: Graph, table: Placement, sizes: Geometry, op: Op) -> Sequence[Node]:
    """The arrays that must be exact on padding too, for a taint to be followed through `op`."""
    if table.axes.is_entered(op):
        is_lost = sizes.is_shared and op.has_own_gradient and op in table.rewritten
        return graph.body.results if is_lost and not _is_linear(op) else []
    if isinstance(op, Rule) and any(table.axes.labels[x][a] for x, a in op.opaque_axes()):
        return op.inputs
    return [] if op in table.blocks else read_whole(graph, table, op)


def read_whole(graph: Graph, table: Placement, op: Op) -> Sequence[Node]:
    """The inputs of which it may read any entry, unless the program has masked them all."""
    axes = table.axes
    found: Sequence[Node] = []
    if not isinstance(op, Rule):
        found = list(filter(axes.tracked, op.inputs))
    elif op.across is Across.UNKNOWN:
        found = op.inputs if any(axes.is_mixed(op, i) for i in range(len(op.inputs))) else []
    elif op.across in (Across.MOVES, Across.SPREADS) and not axes.is_local(op):
        found = op.controls
    is_open = any(table[x].is_open for x in found)
    return found if is_open or not _may_trust_masks(graph, table, op, found) else []


def _may_trust_masks(graph: Graph, table: Placement, reader: Op, inputs: Sequence[Node]) -> bool:
    """Whether the masks on an operation's inputs are likely to be those of the padding.

    A program may select by a token's type, or weigh it by a time step, and mask the padding only
    later. So if what follows is masked too, the later masks must be made from the earlier ones.
    """
    masks = frozenset().union(*(table[x].masks for x in inputs))
    if not masks or reader.is_of_packed:
        return True
    axes = table.axes
    after = descendants(graph.body, reader.outputs)
    rules = (op for op in graph.ops if isinstance(op, Rule) and not after.isdisjoint(op.inputs))
    hiding = (op for op in rules if op.zeros is Zeros.ANY or isinstance(op, Selection))
    others = [x for op in hiding for x in op.inputs if x not in after and not table[x].is_inexact]
    others = [x for x in others if any(each.is_argument for each in ancestors([x]))]
    if None in masks and any(axes.tracked(x) and not _has_features(table, x) for x in others):
        return False
    later = [x for x in others if table[x].is_like_mask]
    if not later:
        return not any(x in after and _has_tokens(table, x) for x in graph.body.results)
    return ancestors(later).issuperset(_root(table, x) for x in masks if x)


def _has_features(table: Placement, node: Node) -> bool:
    return table.axes.has_features(_root(table, node))


def _has_tokens(table: Placement, node: Node) -> bool:
    """`top_k` and the like leave axes that only may be tokens."""
    return any(x not in (None, ROWS, UNSURE) for x in table.axes.labels[node])


def _root(table: Placement, mask: Node) -> Node:
    """The array that a mask is a cast, an arrangement or a test for zero of."""
    op = mask.op
    if isinstance(op, Call) and mask.index is None:
        return next((_root(table, link.outer) for link in op.entries if link.inner is mask), mask)
    if not isinstance(op, Rule):
        return mask
    is_test = mask.dtype == bool and len(op.inputs) == 2 and table[op.inputs[1]].is_zero
    return (
        _root(table, op.inputs[0]) if op.only_arranges or op.order is Order.CUT or is_test else mask
    )


def _is_linear(op: Call) -> bool:
    """Whether a backward rule gives the same for the sum of several rows' cotangents."""
    assert op.derivative
    varying = {link.inner for link in op.extra}
    for each in op.derivative.ops:
        if reading := [x for x in each.inputs if x in varying]:
            varying.update(each.outputs)
            if not isinstance(each, Rule) or not varying.isdisjoint(each.controls):
                return False
            if not (each.is_linear or (each.zeros is Zeros.ANY and len(reading) == 1)):
                return False
    return True
