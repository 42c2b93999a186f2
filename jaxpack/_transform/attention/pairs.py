"""Which pairs of tokens count. The program's masks tell: they are its steps, on scores of zero."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpack._transform import sharing
from jaxpack._transform.attention.kernel import Keys, Queries, run_steps
from jaxpack._transform.attention.match import Program
from jaxpack._transform.faults import HIDING
from jaxpack._transform.grid import Grid, broadcast
from jaxpack._transform.labels import View


class Shape(NamedTuple):
    """What is static. In both views, axis 0 has the rows and axis 1 the tokens."""

    program: Program
    queries: View
    keys: View


class Pairs(NamedTuple):
    """What the layers that have the same masks have in common.

    Attributes:
        visible: 1 where some head sees the pair. Rows and queries may have size 1.
        margin: for a soft mask, the largest score beside which it still hides.
        is_unshared: the queries that do not get the same in all the rows that share them.
        terms: the masks and biases for each slot, or for each device if all slots have the same.
        key_slots: for each device in order, its own slots and the rest of their rows.
    """

    visible: Float[Array, "rows queries keys"]
    margin: Float[Array, " slots"] | None
    is_unshared: Bool[Array, "rows queries"] | None
    terms: list[Array]
    queries: Queries
    keys: Keys
    key_slots: Int[Array, " all_keys"]


@functools.partial(jax.jit, static_argnums=0)
def find_pairs(shape: Shape, grid: Grid, terms: list[Array], changes: list[Array]) -> Pairs:
    """Each term is a scalar, or `(rows, *heads, queries, keys)` with any axes of size 1.

    `changes` are the terms' sensitivities, on which rows that share a query must agree too.
    """
    visible, margin = _visible(shape, lax.stop_gradient(terms))
    places = grid.places(shape.keys)
    columns = places.columns - shape.keys.tokens.offset
    is_unshared = None
    if grid.sizes.is_shared:
        columns = places.positions
        terms = [_by_position(grid, shape.keys, x) for x in terms]
        changes = [_by_position(grid, shape.keys, x) for x in changes]
        is_unshared = _is_unshared(grid, shape, visible, lax.stop_gradient(terms + changes))
    slots = _key_slots(grid, shape.keys)
    first, stop = _bounds(grid, shape, visible)
    if grid.sizes.axes:
        find = jax.vmap(jnp.searchsorted)
        first, stop = (find(slots, x.reshape(len(slots), -1)).ravel() for x in (first, stop))
    slots = slots.ravel()
    is_key = (slots < len(columns)) & ((places.ids != 0) & grid.is_inside(shape.keys))[slots]
    last_ids = jnp.where(is_key, places.last_ids[slots], -1)
    return Pairs(
        visible.astype(jnp.float32),
        None if margin is None else _by_slot(grid, shape.queries, margin),
        is_unshared,
        [_term_by_slot(grid, shape.queries, x) for x in terms],
        Queries(places.ids, places.positions, first.astype(jnp.int32), stop.astype(jnp.int32)),
        Keys(places.ids[slots], last_ids, places.positions[slots], columns[slots]),
        slots,
    )


def _visible(shape: Shape, terms: list[Array]) -> tuple[Array, Array | None]:
    program = shape.program
    zeros = jnp.zeros([1] * (len(program.heads) + 3), program.score_dtype)
    base = run_steps(program.before, zeros, terms).astype(jnp.float32)
    base = base.reshape(len(base), -1, *base.shape[-2:])
    base = broadcast(base, (*base.shape[:3], shape.keys.width))
    top = base.max(-1, keepdims=True)
    is_hidden = base - top < -HIDING
    visible = ~is_hidden.all(1)
    if not program.has_soft_mask:
        return visible, None
    nearest = jnp.where(is_hidden, base - top, -jnp.inf).max((1, 3))
    return visible, jnp.abs(top).max((1, 3)) - nearest / 4


def _by_position(grid: Grid, keys: View, term: Array) -> Array:
    """With its keys in the order of their positions, on which rows that share them agree."""
    if not term.ndim or term.shape[-1] == 1:
        return term
    columns = jnp.argsort(~grid.real(keys), axis=1, stable=True)
    columns = jnp.expand_dims(columns, range(1, term.ndim - 1))
    return jnp.take_along_axis(term, columns, -1, mode="clip")


def _is_unshared(grid: Grid, shape: Shape, visible: Array, terms: list[Array]) -> Array:
    """The queries that look ahead, or whose masks and biases are not those of their slot's row."""
    queries, keys = (jnp.arange(view.width) for view in (shape.queries, shape.keys))
    found = (visible & (keys[None, None] > queries[None, :, None])).any(-1)
    is_outside = ~grid.is_inside(shape.queries).reshape(grid.sizes.devices, -1)
    found |= grid.unpack(is_outside, shape.queries)
    positions = grid.real(shape.queries).cumsum(1) - 1
    for term in terms:
        if term.ndim and len(term) * term.shape[-2] > 1:
            term = jnp.moveaxis(term, -2, 1).reshape(len(term), term.shape[-2], -1, term.shape[-1])
            is_earlier = keys[None, None, : term.shape[-1]] <= positions[..., None]
            found |= (sharing.differences(grid, term, shape.queries).any(2) & is_earlier).any(-1)
    return found


def _key_slots(grid: Grid, view: View) -> Int[Array, "devices keys"]:
    places = grid.places(view)
    count = len(places.ids)
    own = jnp.arange(count, dtype=jnp.int32).reshape(grid.sizes.devices, -1)
    if not grid.sizes.axes:
        return own
    cells = jnp.where(places.real, places.slots, count)
    before, after = (cells[places.rows[own[:, end]]] for end in (0, -1))
    parts = [own, jnp.where(before < own[:, :1], before, count)]
    if not grid.sizes.is_shared:
        parts.append(jnp.where(after > own[:, -1:], after, count))
    return jnp.sort(jnp.concatenate(parts, 1), 1)[:, :count]


def _bounds(grid: Grid, shape: Shape, visible: Array) -> tuple[Array, Array]:
    """For each slot, the first slot that it sees and one past the last."""
    places = grid.places(shape.keys)
    count = len(places.ids)
    width = shape.keys.width
    real = grid.real(shape.keys)
    slots = grid.window(places.slots, shape.keys)
    starts = lax.cummin(jnp.where(real, slots, count), 1, reverse=True)
    stops = lax.cummax(jnp.where(real, slots + 1, 0), 1)
    visible = grid.pack(visible, shape.queries)
    columns = jnp.arange(width, dtype=jnp.int32)[None, None]
    first = jnp.where(visible, columns, width - 1).min(-1).ravel()
    last = jnp.where(visible, columns, 0).max(-1).ravel()
    is_asking = (places.ids != 0) & grid.is_inside(shape.queries)
    return (
        jnp.where(is_asking, starts[places.rows, first], count),
        jnp.where(is_asking, stops[places.rows, last], 0),
    )


def _by_slot(grid: Grid, queries: View, x: Array) -> Array:
    return grid.broadcast(grid.pack(x, queries), x.shape, queries).ravel()


def _term_by_slot(grid: Grid, queries: View, term: Array) -> Array:
    if not term.ndim:
        return broadcast(term, (grid.sizes.devices,))
    term = grid.pack(jnp.moveaxis(term, -2, 1), queries)
    return broadcast(term, (grid.sizes.devices, *term.shape[1:])).reshape(-1, *term.shape[2:])
