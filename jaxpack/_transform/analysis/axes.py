"""The second pass's table: what each axis runs along, and how each array would be packed."""

import dataclasses
from collections.abc import Mapping
from typing import TypeGuard

from jaxpack._transform.analysis.labels import ROWS, Flat, Label, View, tokens_in
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.collectives import Collective
from jaxpack._transform.rules.elementwise import Elementwise
from jaxpack._transform.rules.rule import Order, Rule
from jaxpack._transform.rules.shapes import overlapping
from jaxpack._transform.trace.graph import Node, Op


@dataclasses.dataclass(frozen=True)
class AxisTable:
    batch: int
    labels: Mapping[Node, tuple[Label, ...]]
    views: Mapping[Node, View]
    varying: Mapping[str, frozenset[Node]]

    def tracked(self, node: Node) -> tuple[int, ...]:
        """The axes that may run along rows or tokens."""
        return tuple(axis for axis, label in enumerate(self.labels[node]) if label)

    def has_features(self, node: Node) -> bool:
        return any(n > 1 and not x for n, x in zip(node.shape, self.labels[node], strict=True))

    def is_like_grid(self, node: Node) -> bool:
        """Whether its tracked axes may be the rows and one axis of tokens, and no more."""
        labels = [x for x in self.labels[node] if x]
        if len(labels) != 1:
            return len(labels) == 2 and labels != [ROWS, ROWS]
        tokens = tokens_in(labels[0])
        rows = tokens.extent.rows(self.batch) if tokens else self.batch
        return rows == 1 or isinstance(labels[0], Flat)

    def is_uniform(self, node: Node, view: View) -> bool:
        """Whether the devices that trade tokens to pack this view all hold the same array."""
        return not any(node in self.varying[name] for name in view.tokens.extent.mesh_axes)

    def is_entered(self, op: Op) -> TypeGuard[Call]:
        """Whether it is a call that all devices make alike. Only there can they trade tokens."""
        return isinstance(op, Call) and not any(op.selector in x for x in self.varying.values())

    def is_mixed(self, op: Rule, place: int) -> bool:
        """Whether the operation reads across rows or tokens of this input."""
        x = op.inputs[place]
        return any(a not in op.followed[place] and x.shape[a] > 1 for a in self.tracked(x))

    def is_local(self, op: Rule) -> bool:
        """Whether each entry of the output reads only its own row and token of the data."""
        if any(op.along[axis] is None for out in op.outputs for axis in self.tracked(out)):
            return False
        return not any(self.is_mixed(op, place) for place in op.data_places)

    def loops_over_tokens(self, op: Call) -> bool:
        return any(x.sliced and self.labels[x.outer][0] not in (None, ROWS) for x in op.entries)

    def input_views(self, node: Node, view: View) -> list[View | None] | None:
        """How each input is packed to make `node` packed in `view`, if each token is on its own.

        An input that is the same for all tokens has `None`.
        """
        op = node.maker
        if not (isinstance(op, Rule) and self.fits(node, view)):
            return None
        is_split = not set(op.mesh_axes).isdisjoint(view.tokens.extent.mesh_axes)
        if isinstance(op, Collective) and (is_split or not op.is_traced_with_mesh):
            return None
        if (views := self._views_through(op, node, view)) is None:
            return None
        common = (x for x, own in zip(op.inputs, views, strict=True) if own is None)
        return views if all(self.is_uniform(x, view) for x in common) else None

    def fits(self, node: Node, view: View) -> bool:
        rows = view.tokens.extent.rows(self.batch)
        sizes = [rows * view.width] if view.is_flat else [view.width, rows]
        return all(node.shape[axis] == n for axis, n in zip(view.axes[::-1], sizes, strict=False))

    def _views_through(self, op: Rule, node: Node, view: View) -> list[View | None] | None:
        columns = op.along[view.column]
        rows = columns if view.row is None else op.along[view.row]
        if op.order is Order.REGROUPED and view.row is not None and None in (rows, columns):
            return self._regrouped_view(op.inputs[0], node, view)
        if columns is None and not view.is_flat and (shift := op.shift(view.column)) is not None:
            width = op.inputs[0].shape[view.column]
            inner = view._replace(tokens=view.tokens.shifted(-shift), width=width)
            return [inner, None][: len(op.inputs)] if view.row is None or rows else None
        if rows is None or columns is None:
            return None
        views: list[View | None] = []
        for row, column in zip(rows, columns, strict=True):
            if row is None and column is None:
                views.append(None)
            elif row is not None and column is not None:
                views.append(view._replace(row=None if view.row is None else row, column=column))
            elif isinstance(op, Elementwise):
                views.append(view)
            else:
                return None
        return views if any(views) else None

    def _regrouped_view(self, old: Node, new: Node, view: View) -> list[View | None] | None:
        if view.is_flat:
            pair = split_of(new, view.column, old)
            inner = pair and view._replace(row=pair[0], column=pair[1])
            return [inner] if inner and self.fits(old, inner) else None
        for axis in overlapping(new, view.column, old):
            if split_of(old, axis, new) == (view.row, view.column):
                return [view._replace(row=axis, column=axis)]
        return None


def split_of(flat: Node, axis: int, other: Node) -> tuple[int, int] | None:
    """The two axes of `other`, a reshape of `flat`, that make up `axis`."""
    axes = overlapping(flat, axis, other)
    if len(axes) == 2 and other.shape[axes[0]] * other.shape[axes[1]] == flat.shape[axis]:
        return axes[0], axes[1]
    return None
