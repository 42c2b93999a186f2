"""Running attention that was found in a program on the packed buffer.

The program's own masks say which pairs count: they are its steps, run on scores of zero.
"""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import vary_together
from jaxpack._jax.attention.tiled import tile_size
from jaxpack._transform import sharing, states
from jaxpack._transform.attention.kernel import Keys, Queries, Setting, flash, run_steps
from jaxpack._transform.attention.match import Apply, Operand, Pair, Program
from jaxpack._transform.faults import EXACT, HIDING, PADDING, differs_between_rows, reads_padding
from jaxpack._transform.graph import Node, Op
from jaxpack._transform.grid import Grid, broadcast
from jaxpack._transform.labels import View

if TYPE_CHECKING:
    from jaxpack._transform.interpreter import Interpreter


class Shape(NamedTuple):
    """What is static, so that layers which are alike are traced once. Rows are axis 0 of the views."""

    program: Program
    queries: View
    keys: View


def attend(run: "Interpreter", op: Op) -> tuple[Array, Array]:
    """The packed output of a product that ends attention, and its state."""
    found = op.attention
    out = op.outputs[0]
    assert out.home
    operands = found.queries, found.keys, found.values
    shape = Shape(found.program, *(x.view._replace(row=0, column=1) for x in operands[:2]))
    q, k, v = (_arranged(run, x) for x in operands)
    of_queries, *of_keys = (_state(run, x, found.first) for x in operands)
    terms = [_term(run, *each) for each in found.terms]
    codes = np.int32([reads_padding(found.first), differs_between_rows(found.first)])
    packed, state = _attend(
        shape, run.grid, q, k, v, terms, of_queries, states.worst(*of_keys), codes
    )
    sizes = run.grid.packed_sizes(out.home)
    packed = packed.reshape([sizes.get(axis, out.shape[axis]) for axis in found.order])
    packed = jnp.moveaxis(packed.astype(out.dtype), range(out.ndim), found.order)
    return packed, states.on_cells(state, out.home, out.tracked)


def _arranged(run: "Interpreter", operand: Operand) -> Array:
    """`(slots, heads, groups, features)`."""
    node, view, *parts = operand
    x = run.at(node, view).transpose(*view.axes, *(axis for part in parts for axis in part))
    return x.reshape(-1, *(math.prod(node.shape[axis] for axis in part) for part in parts))


def _state(run: "Interpreter", operand: Operand, op: Op) -> Array:
    node, view = operand[:2]
    state = states.refit(run.state(node), node.tracked, view.axes)
    if not (node.is_packed and view == node.home):
        state = sharing.doubted(run, state, node, view, view.axes, op)
    shape = (run.batch, view.width)
    return states.in_full(state, shape[-len(view.axes) :]).reshape(shape)


def _term(run: "Interpreter", node: Node, pair: Pair) -> Array:
    """`(rows, *heads, queries, keys)`, each perhaps of size 1."""
    x = jnp.asarray(run.lazy(node))
    if not x.ndim:
        return x
    x = x.transpose(*pair[:1] * (pair.row is not None), *pair.heads(node), pair.query, pair.key)
    return x[None] if pair.row is None else x


@functools.partial(jax.jit, static_argnums=0)
def _attend(
    shape: Shape,
    grid: Grid,
    q: Array,
    k: Array,
    v: Array,
    terms: list[Array],
    of_queries: Array,
    of_keys: Array,
    codes: Array,
) -> tuple[Array, Array]:
    visible, margin = _visible(shape, lax.stop_gradient(terms))
    of_keys = jnp.where(grid.real(shape.keys), of_keys, PADDING)
    state = jnp.where(visible, of_keys[:, None], EXACT).max(-1, initial=EXACT)
    state = jnp.maximum(state, of_queries)
    if grid.sizes.is_shared:
        terms = [_by_position(grid, shape.keys, x) for x in terms]
        differs = _is_unlike_its_slot(grid, shape, visible, lax.stop_gradient(terms))
        state = jnp.where(differs, jnp.maximum(state, codes[1]), state)
    out, top = _on_tiles(shape, grid, q, k[:, :, 0], v[:, :, 0], terms, visible)
    if margin is not None:
        # A mask that is added hides a pair only while the scores are small beside it.
        is_drowned = grid.unpack(top.reshape(grid.sizes.devices, -1), shape.queries) > margin
        state = jnp.where(is_drowned, jnp.maximum(state, PADDING), state)
    state = jnp.where(grid.real(shape.queries), states.blamed(state, codes[0]), PADDING)
    is_token = grid.places(shape.queries).ids != 0
    return jnp.where(is_token[:, None, None, None], out, _first_slot(grid, out)), state


def _visible(shape: Shape, terms: list[Array]) -> tuple[Array, Array | None]:
    """The pairs that some head sees, and for an added mask how far above it a score may lie."""
    program = shape.program
    zeros = jnp.zeros([1] * (len(program.heads) + 3), program.score_dtype)
    base = run_steps(program.before, zeros, terms).astype(jnp.float32)
    base = base.reshape(len(base), -1, *base.shape[-2:])
    base = broadcast(base, (*base.shape[:3], shape.keys.width))
    top = base.max(-1, keepdims=True)
    is_hidden = base - top < -HIDING
    visible = ~is_hidden.all(1)
    if not any(isinstance(x, Apply) and x.primitive.name in ("add", "sub") for x in program.before):
        return visible, None
    nearest = jnp.where(is_hidden, base - top, -jnp.inf).max((1, 3))
    return visible, jnp.abs(top).max((1, 3)) - nearest / 4


def _by_position(grid: Grid, keys: View, term: Array) -> Array:
    """With its keys in the order of their positions, which are the same in all rows that share them."""
    if not term.ndim or term.shape[-1] == 1:
        return term
    columns = jnp.argsort(~grid.real(keys), axis=1, stable=True)
    return jnp.take_along_axis(
        term, jnp.expand_dims(columns, range(1, term.ndim - 1)), -1, mode="clip"
    )


def _is_unlike_its_slot(grid: Grid, shape: Shape, visible: Array, terms: list[Array]) -> Array:
    """The queries that look ahead, or whose masks and biases are not those of their slot's row."""
    queries, keys = (jnp.arange(view.width) for view in (shape.queries, shape.keys))
    found = (visible & (keys[None, None] > queries[None, :, None])).any(-1)
    is_outside = ~grid.is_inside(shape.queries).reshape(grid.sizes.devices, -1)
    found |= grid.unpack(is_outside, shape.queries)
    positions = grid.real(shape.queries).cumsum(1) - 1
    for term in terms:
        if term.ndim and len(term) * term.shape[-2] > 1:
            term = jnp.moveaxis(term, -2, 1).reshape(len(term), term.shape[-2], -1, term.shape[-1])
            differs = sharing.differences(grid, term, shape.queries).any(2)
            found |= (differs & (keys[None, None, : term.shape[-1]] <= positions[..., None])).any(
                -1
            )
    return found


def _first_slot(grid: Grid, x: Array) -> Array:
    def local(x: Array, device: Array) -> Array:
        first = jnp.where(device[0] == 0, x[:1], 0)
        return jnp.broadcast_to(lax.psum(first, grid.sizes.axes), x.shape)

    x = lax.stop_gradient(x)
    return grid.on_devices(local, x, jnp.arange(grid.sizes.devices)) if grid.sizes.axes else x[:1]


def _key_slots(grid: Grid, view: View) -> Array:
    """`(devices, keys)`, in order: each device's own slots, and the rest of their rows."""
    places = grid.places(view)
    count = len(places.ids)
    own = jnp.arange(count, dtype=jnp.int32).reshape(grid.sizes.devices, -1)
    if not grid.sizes.axes:
        return own
    before, after = (places.slots[places.rows[own[:, end]]] for end in (0, -1))
    is_real = [places.real[places.rows[own[:, end]]] for end in (0, -1)]
    parts = [own, jnp.where(is_real[0] & (before < own[:, :1]), before, count)]
    if not grid.sizes.is_shared:
        parts.append(jnp.where(is_real[1] & (after > own[:, -1:]), after, count))
    return jnp.sort(jnp.concatenate(parts, 1), 1)[:, :count]


def _bounds(grid: Grid, shape: Shape, visible: Array) -> tuple[Array, Array]:
    """For each slot, the first slot that it sees and one past the last."""
    places = grid.places(shape.keys)
    count = len(places.ids)
    width = shape.keys.width
    columns = jnp.arange(width, dtype=jnp.int32)[None, None]
    real, slots = grid.real(shape.keys), grid.window(places.slots, shape.keys)
    starts = lax.cummin(jnp.where(real, slots, count), 1, reverse=True)
    stops = lax.cummax(jnp.where(real, slots + 1, 0), 1)
    ends = jnp.where(visible, columns, width - 1).min(-1), jnp.where(visible, columns, 0).max(-1)
    first, last = (
        broadcast(
            grid.pack(x, shape.queries), (grid.sizes.devices, count // grid.sizes.devices)
        ).ravel()
        for x in ends
    )
    is_asking = (places.ids != 0) & grid.is_inside(shape.queries)
    return (
        jnp.where(is_asking, starts[places.rows, first], count),
        jnp.where(is_asking, stops[places.rows, last], 0),
    )


def _on_tiles(
    shape: Shape, grid: Grid, q: Array, k: Array, v: Array, terms: list[Array], visible: Array
) -> tuple[Array, Array]:
    sizes = grid.sizes
    places = grid.places(shape.keys)
    count = len(places.ids)
    slots = _key_slots(grid, shape.keys).ravel()
    is_key = (slots < count) & ((places.ids != 0) & grid.is_inside(shape.keys))[slots]
    columns = places.positions if sizes.is_shared else places.columns - shape.keys.tokens.offset
    last_ids = jnp.where(is_key, places.last_ids[slots], -1)
    keys = Keys(places.ids[slots], last_ids, places.positions[slots], columns[slots])
    if sizes.axes:
        # A row's tokens are neighbours, but a shared prefix may be on any device.
        reach = None if sizes.is_shared else -(-shape.keys.width * sizes.devices // count)
        k, v = (grid.take(x, slots, reach) for x in (k, v))
    queries = Queries(places.ids, places.positions, *_bounds(grid, shape, visible))
    packed = [_by_slot(grid, shape.queries, x) for x in terms]
    local = functools.partial(_on_one_device, Setting(shape.program, sizes.is_shared))
    return grid.on_devices(local, q, k, v, packed, queries, keys, slots)


def _by_slot(grid: Grid, queries: View, term: Array) -> Array:
    """`(slots, *heads, keys)`, or with one entry for each device if all queries have the same."""
    if not term.ndim:
        return broadcast(term, (grid.sizes.devices,))
    term = grid.pack(jnp.moveaxis(term, -2, 1), queries)
    return broadcast(term, (grid.sizes.devices, *term.shape[1:])).reshape(-1, *term.shape[2:])


def _on_one_device(setting: Setting, *arrays: Any) -> tuple[Array, Array]:
    leaves, structure = jax.tree.flatten(arrays)
    q, k, v, terms, queries, keys, slots = jax.tree.unflatten(structure, vary_together(*leaves))
    count = len(q)
    size = tile_size(count)
    tiles = round_up(count, size) // size

    def padded(x: Array, extra: int, fill: int = 0) -> Array:
        return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)

    def split(x: Array, fill: int = 0) -> Array:
        return padded(x, tiles * size - count, fill).reshape(tiles, size, *x.shape[1:])

    def of_tiles(term: Array) -> Array:
        if term.ndim == 1:
            return broadcast(term, (tiles,))
        if len(term) == 1:
            return broadcast(
                term[None, ..., None, :], (tiles, 1, *term.shape[1:-1], 1, term.shape[-1])
            )
        term = jnp.pad(term, [(0, tiles * size - count)] + [(0, 0)] * (term.ndim - 1), "edge")
        return jnp.moveaxis(term.reshape(tiles, size, *term.shape[1:]), 1, -2)[:, None]

    first, stop = queries.first, queries.stop
    if len(slots) != count:
        first, stop = (jnp.searchsorted(slots, x).astype(jnp.int32) for x in (first, stop))
    queries = Queries(
        split(queries.ids), split(queries.positions), split(first, len(slots)), split(stop)
    )
    keys = Keys(*(padded(x, size, -1) for x in keys))
    q = split(q).transpose(0, 2, 3, 1, 4).reshape(tiles, q.shape[1], -1, q.shape[3])
    k, v = (padded(x, size).swapaxes(0, 1) for x in (k, v))
    out, logs = flash(setting, q, k, v, list(map(of_tiles, terms)), queries, keys)

    def joined(x: Array) -> Array:
        x = x.reshape(*x.shape[:2], -1, size, x.shape[3]).transpose(0, 3, 1, 2, 4)
        return x.reshape(-1, *x.shape[2:])[:count]

    return joined(out), jnp.abs(joined(lax.stop_gradient(logs))[..., 0]).max((1, 2))
