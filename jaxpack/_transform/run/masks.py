"""Evaluating the formula of a mask or a bias for a few pairs of tokens.

A *table* holds one of its leaves as `(rows, queries, *heads, keys)`, with size 1 along the axes
over which it is the same. A *piece* is what one query reads of it: `(*heads, keys)`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.analysis.formulas import Formula, Reading, Step
from jaxpack._transform.analysis.patterns import Pair
from jaxpack._transform.rules.elementwise import Elementwise, Selection

Apply = Callable[[Step, list[Any]], Any]


def to_table(x: Array, pair: Pair) -> Array:
    if pair.row is None or pair.query is None or pair.key is None:
        added = iter(range(x.ndim, x.ndim + 3))
        x = jnp.expand_dims(x, range(x.ndim, x.ndim + pair.count(None)))
        pair = Pair(*(next(added) if axis is None else axis for axis in pair))
    return jnp.moveaxis(x, pair, (0, 1, -1))  # type: ignore[arg-type]


def from_table(x: Array, pair: Pair) -> Array:
    ndim = x.ndim - pair.count(None)
    added = iter(range(ndim, x.ndim))
    x = jnp.moveaxis(x, (0, 1, -1), [next(added) if axis is None else axis for axis in pair])
    return x.reshape(x.shape[:ndim])


def tables_of(scheme: Scheme, leaves: Sequence[Any]) -> list[Any]:
    """For the leaves of the first formula, or of both. Each may also be `None`."""

    def table(leaf: Any, reading: Reading) -> Array:
        x = to_table(jnp.asarray(leaf), reading.pair)
        views = scheme.queries, scheme.keys
        for axis, offset, view in zip((1, -1), reading.offsets, views, strict=True):
            if x.shape[axis] > 1 and (offset, x.shape[axis]) != (0, view.width):
                x = x.take(np.clip(np.arange(view.width) + offset, 0, x.shape[axis] - 1), axis)
        return x

    pairs = zip(leaves, scheme.before.readings + scheme.after.readings, strict=False)
    return [None if leaf is None else table(leaf, reading) for leaf, reading in pairs]


def _exactly(step: Step, operands: list[Array]) -> Array:
    return step.op.apply(*operands)[step.index]


def _between(step: Step, operands: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    lows, highs = zip(*operands, strict=True) if operands else ((), ())
    if all(low is high for low, high in operands):
        return (_exactly(step, list(lows)),) * 2
    return step.op.bounds(lows, highs)


def terms_of(formula: Formula, pieces: Iterable[Any], apply: Apply = _exactly) -> list[list[Any]]:
    """For one query, the other operands of each step that the scores go through."""
    unread = iter(pieces)
    values: list[Any] = []
    for value in formula.values:
        if isinstance(value, Step):
            values.append(apply(value, [values[i] for i in value.operands]))  # type: ignore[index]
        else:
            values.append(_shaped(next(unread), value))
    return [[None if i is None else values[i] for i in step.operands] for step in formula.path]


def _shaped(piece: Any, reading: Reading) -> Any:
    """A piece with the axes of its array. Two bounds that are one array stay so."""
    if not isinstance(piece, tuple):
        return from_table(piece[None, None], reading.pair).astype(reading.dtype)
    low = _shaped(piece[0], reading)
    return low, low if piece[0] is piece[1] else _shaped(piece[1], reading)


def of_tile(formula: Formula, terms: list[list[Any]]) -> list[list[Any]]:
    """From terms that `vmap` has stacked for several queries, to those of a tile."""

    def joined(step: Step, x: Array) -> Array:
        return x[0] if x.ndim == 1 else x.swapaxes(0, step.pair.query + 1)[0]  # type: ignore[operator]

    pairs = zip(formula.path, terms, strict=True)
    return [jax.tree.map(lambda x, step=step: joined(step, x), each) for step, each in pairs]


def follow(formula: Formula, x: Any, terms: list[list[Any]], apply: Apply = _exactly) -> Any:
    """What becomes of the scores `x`."""
    for step, operands in zip(formula.path, terms, strict=True):
        x = apply(step, [x if each is None else each for each in operands])
    return x


def filled(formula: Formula, value: float) -> Array:
    """Scores that are all the same."""
    ndim = len(formula.heads) + 3 - formula.pair.count(None)
    return jnp.full([1] * ndim, value, formula.dtype)


def mask_scores(scheme: Scheme, pieces: Sequence[Array]) -> Array:
    """What the masks and biases make of one query's scores of zero, as `(*heads, keys)`."""
    terms = terms_of(scheme.before, pieces)
    return _as_piece(scheme, follow(scheme.before, filled(scheme.before, 0), terms))


def late_factors(scheme: Scheme, pieces: Sequence[Array]) -> Array:
    """What one query's weights are multiplied by after the softmax, with the keys last."""
    after = scheme.after
    found = follow(after, filled(after, 1), terms_of(after, pieces))
    return to_table(found, after.path[-1].pair)[0, 0]


def is_untouched(scheme: Scheme, pieces: Sequence[Array]) -> Array:
    """For one query, the keys whose scores no mask, bias or factor changes, in any head."""
    assert scheme.plain
    unread = iter(pieces)
    early, late = (
        list(zip(formula.path, terms_of(formula, unread), strict=True))
        for formula in (scheme.before, scheme.after)
    )
    found = jnp.ones(1, bool)
    for step, terms in [*(early[i] for i in scheme.plain.masking), *late]:
        if isinstance(step.op, Elementwise) and len(terms) > 1:
            place = step.operands.index(None)
            if isinstance(step.op, Selection):
                term, neutral = terms[0], place - 1
            else:
                term, neutral = terms[1 - place], int(not step.op.is_additive)
            test = jnp.asarray(term == np.array(neutral, jnp.result_type(term)))
            test = to_table(test, step.pair) if test.ndim else test[None]
            found &= test.reshape(-1, test.shape[-1]).all(0)
    return found


def mask_score_bounds(scheme: Scheme, bounds: Sequence[tuple[Array, Array]]) -> list[Array]:
    """Bounds on those, if the query's pieces lie between these."""
    terms = terms_of(scheme.before, bounds, _between)
    found = follow(scheme.before, (filled(scheme.before, 0),) * 2, terms, _between)
    return [_as_piece(scheme, x) for x in found]


def _as_piece(scheme: Scheme, scores: Array) -> Array:
    return to_table(scores, scheme.after.pair)[0, 0].astype(jnp.float32)
