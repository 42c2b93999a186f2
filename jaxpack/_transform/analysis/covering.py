"""Whether the program has masked an array, as far as its operations show.

That decides if an operation with no rule may read the array while the layers before it are packed.
The taints still tell, at run time, whether the mask really hides all the padding.
"""

from collections.abc import Sequence

from jaxpack._transform.analysis.labels import ROWS, UNSURE
from jaxpack._transform.analysis.origins import ancestors, descendants
from jaxpack._transform.analysis.placed import Placed, Placement
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.elementwise import Elementwise, Selection
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import Across, Order, Rule, Zeros
from jaxpack._transform.trace.graph import Graph, Node, Op


def covered(table: Placement, op: Rule, out: Node) -> Placed:
    """The output's entry in the table, with `is_like_mask`, `is_open` and `is_filled`."""
    placed = table[out]
    if not placed.is_inexact:
        # To repeat a mask of rows, or of positions, makes no mask of tokens.
        is_like_mask = table[op.inputs[0]].is_like_mask if op.only_arranges else placed.is_like_mask
        return placed._replace(is_like_mask=is_like_mask)
    reads_open = any(table[x].is_open for x in op.inputs)
    masks = frozenset().union(*(table[x].masks for x in op.inputs))
    if reads_open:
        masks |= {x for x in op.inputs if table[x].is_like_mask}
        masks |= {None} if op.across is Across.MOVES else set()
    if placed.may_be_zero and table.axes.is_like_grid(out) and _is_zeroed(table, op):
        return placed._replace(masks=masks)
    if placed.is_packed or (reads_open and not _hides_padding(table, op, out)):
        return placed._replace(is_open=True, is_filled=True)
    return placed._replace(is_filled=True, masks=masks)


def may_trust_masks(graph: Graph, table: Placement, reader: Op, inputs: Sequence[Node]) -> bool:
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


def _is_zero_on_padding(placed: Placed) -> bool:
    return placed.is_zero or placed.is_like_mask or (placed.is_inexact and not placed.is_filled)


def _is_zeroed(table: Placement, op: Rule) -> bool:
    data = [table[x] for x in op.inputs[op.data]]
    if isinstance(op, Elementwise) and op.underflows:
        return not data[0].is_open or table.has_added_mask(op.inputs[0])
    if isinstance(op, Selection) and table[op.inputs[0]].is_like_mask:
        return any(x.is_zero for x in data) or all(map(_is_zero_on_padding, data))
    if op.zeros is Zeros.ANY:
        return any(map(_is_zero_on_padding, data))
    return op.zeros is Zeros.ALL and all(map(_is_zero_on_padding, data))


def _hides_padding(table: Placement, op: Rule, out: Node) -> bool:
    axes = table.axes
    opened = [x for x in op.inputs if table[x].is_open]
    if not all(map(axes.is_like_grid, opened)):
        return False
    if isinstance(op, Selection):
        return table[op.inputs[0]].is_like_mask and len(opened) == 1
    if isinstance(op, Reduction):
        return bool(op.favours) and axes.is_mixed(op, 0) and table.has_added_mask(op.inputs[0])
    if op.zeros is Zeros.ANY or (table.covering_mask(op) and op.inputs[0].dtype == bool):
        return len(axes.tracked(out)) <= 2 and any(_is_zero_on_padding(table[x]) for x in op.inputs)
    # One token of each row is picked, as its first or its last.
    sizes = [n for n, x in zip(out.shape, axes.labels[out], strict=True) if x and x is not ROWS]
    return op.across is Across.MOVES and opened == [op.inputs[0]] and set(sizes) <= {1}
