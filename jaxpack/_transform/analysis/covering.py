"""Whether the program has masked an array, as far as its operations show.

That decides if an operation with no rule may read the array while the layers before it are packed.
The taints still tell, at run time, whether the mask really hides all the padding.
"""

from jaxpack._transform.analysis.labels import ROWS
from jaxpack._transform.analysis.placed import Placed, Placement
from jaxpack._transform.rules.elementwise import Elementwise, Selection
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import Across, Rule, Zeros
from jaxpack._transform.trace.graph import Node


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
