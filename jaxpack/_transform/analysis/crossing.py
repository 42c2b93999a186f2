"""What becomes of an array's labels at the edge of a call."""

from collections.abc import Sequence

from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.labels import ROWS, UNSURE, Flat, Label, Tokens, View, tokens_in
from jaxpack._transform.rules.calls import Link, Shares


def inward(link: Link, labels: Sequence[Label]) -> tuple[Label, ...]:
    if link.splits is None:
        return tuple(labels[link.sliced :])
    shares = _of_rows(link.splits, labels)
    found = _with_shares(link.splits, labels, shares)
    # A device with one row sees a batch of one, which has no axis of rows.
    return tuple(
        None if x is ROWS and n == 1 else x for x, n in zip(found, link.inner.shape, strict=True)
    )


def outward(link: Link, labels: Sequence[Label], step: Label) -> tuple[Label, ...]:
    """`step` is the label of the axis that a loop runs over."""
    if link.splits is None:
        return (step, *labels) if link.sliced else tuple(labels)
    inside = {tokens.extent.shares for tokens in map(tokens_in, labels) if tokens}
    triples = zip(labels, link.inner.shape, link.splits, strict=True)
    labels = [ROWS if n == 1 and own and own in inside else x for x, n, own in triples]
    if inside - {_of_rows(link.splits, labels)}:
        return tuple(x and UNSURE for x in labels)
    return _with_shares(link.splits, labels, ())


def _of_rows(splits: Sequence[Shares], labels: Sequence[Label]) -> Shares:
    pairs = zip(splits, labels, strict=True)
    return next((own for own, x in pairs if x is ROWS or isinstance(x, Flat)), ())


def _with_shares(
    splits: Sequence[Shares], labels: Sequence[Label], shares: Shares
) -> tuple[Label, ...]:
    def changed(own: Shares, label: Label) -> Label:
        if isinstance(label, Flat):
            return label._replace(tokens=label.tokens.but(shares=shares))
        if isinstance(label, Tokens):
            return UNSURE if own else label.but(shares=shares)
        return label

    return tuple(map(changed, splits, labels))


def crosses_packed(link: Link, axes: AxisTable) -> bool:
    """Whether a device's share of the packed array is the packed form of its share of the grid."""
    if link.splits is None:
        return True
    outer, inner = (axes.views.get(x) for x in (link.outer, link.inner))
    if outer is None or inner is None or (link.splits[outer.column] and not outer.is_flat):
        return False
    shares = () if outer.row is None else link.splits[outer.row]
    row = None if inner.row is None and not outer.is_flat else outer.row
    return inner == View(row, outer.column, outer.tokens.but(shares=shares), outer.width)
