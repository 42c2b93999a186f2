"""Finding a softmax in a graph, and following its heads through the operations around it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxpack._transform.rules.elementwise import Cast, Exponential, Quotient, Selection
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import Order, Rule, sized
from jaxpack._transform.rules.shapes import is_same_along
from jaxpack._transform.trace.graph import Node

Axes = tuple[int | None, ...]


def softmax_input(node: Node, key: int | None) -> Node | None:
    """The `x` of `exp(x - shift) / sum(exp(x - shift))`, if that is what `node` is."""
    op = node.maker
    if not isinstance(op, Quotient) or key is None:
        return None
    terms = _summed(op.inputs[1], node, key)
    return terms and exponent_of(op.inputs[0], terms, key)


def exponent_of(weights: Node, terms: Node, key: int) -> Node | None:
    """The `x` of `exp(x - shift)`, if the `weights` and the `terms` of their sum both are that."""
    weights, terms = _uncast(weights), _uncast(terms)
    if not isinstance(weights.maker, Exponential):
        return None
    x = weights.maker.inputs[0]
    if isinstance(x.maker, Rule) and x.maker.subtracts:
        scores, shift = x.maker.inputs
        if scores.shape == x.shape and is_same_along(shift, key):
            x = scores
    return x if terms is weights or _drops_only_zeros(terms, weights, x) else None


def _drops_only_zeros(terms: Node, weights: Node, scores: Node) -> bool:
    """Whether the `terms` are the `weights`, with 0 where the same mask made the scores `-inf`."""
    late, early = terms.maker, scores.maker
    if not (isinstance(late, Selection) and isinstance(early, Selection)):
        return False
    if late.inputs[0] is not early.inputs[0] or late.inputs[0].dtype != bool:
        return False
    fills = literal(late.inputs[1]), literal(early.inputs[1])
    return _uncast(late.inputs[2]) is weights and fills == (0, -np.inf)


def literal(node: Node) -> float | None:
    """The number that all its entries are, if the program spells it out."""
    if isinstance(op := node.maker, Rule) and op.only_arranges:
        value = literal(op.inputs[0])
    else:
        is_known = isinstance(node.constant, int | float | np.ndarray | np.number)
        is_number = is_known and np.size(node.constant) == 1 and np.isrealobj(node.constant)
        value = np.asarray(node.constant).item() if is_number else None
    with np.errstate(all="ignore"):
        return None if value is None else float(np.asarray(value).astype(node.dtype).real)


def _uncast(node: Node) -> Node:
    while isinstance(node.maker, Cast) and node.is_float:
        node = node.maker.inputs[0]
    return node


def _summed(total: Node, like: Node, key: int) -> Node | None:
    """The array of which `total` is the sum over `key`, with every other axis in its place."""
    if total.ndim != like.ndim or not is_same_along(total, key):
        return None
    own = [axis for axis in range(like.ndim) if axis != key and like.shape[axis] > 1]
    places: list[Any] = own
    while isinstance(op := total.maker, Rule) and not op.stops_gradient and None not in places:
        if not (op.only_arranges or is_sum(op)):
            break
        places = [(op.along[axis] or [None])[0] for axis in places]
        total = op.inputs[0]
        if isinstance(op, Reduction):
            return total if (total.shape, op.axes, places) == (like.shape, (key,), own) else None
    return None


def is_sum(op: object) -> bool:
    return isinstance(op, Reduction) and op.is_linear


def numbered(node: Node, tokens: Axes) -> np.ndarray:
    """A number for each head, in the shape of `node` with size 1 along the `tokens`."""
    shape = _without_tokens(node, tokens)
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def carried(heads: np.ndarray, stages: Iterable[tuple[Rule, int, Axes]]) -> np.ndarray:
    """Those numbers after each operation, which has them as this input, and these token axes."""
    for op, place, tokens in stages:
        shape = _without_tokens(op.outputs[0], tokens)
        if op.order is Order.REGROUPED:
            heads = heads.reshape(shape)
            continue
        own = {axis: op.followed[place].get(axis, -1) for axis in range(heads.ndim)}
        sizes = sized([1] * len(shape), {own[axis]: n for axis, n in enumerate(heads.shape)})
        order = sorted(own, key=own.__getitem__)
        heads = np.broadcast_to(heads.transpose(order).reshape(sizes), shape)
    return heads


def _without_tokens(node: Node, tokens: Axes) -> tuple[int, ...]:
    return tuple(1 if axis in tokens else size for axis, size in enumerate(node.shape))
