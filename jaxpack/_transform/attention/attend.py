"""Running attention that was found in a program on the packed buffer."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._jax.arrays import vary_together
from jaxpack._jax.attention.tiled import tile_size
from jaxpack._transform import sharing, states
from jaxpack._transform.attention.kernel import Keys, Queries, Setting, flash
from jaxpack._transform.attention.match import Operand, Pair
from jaxpack._transform.attention.pairs import Pairs, Shape, find_pairs
from jaxpack._transform.faults import EXACT, PADDING, differs_between_rows, reads_padding
from jaxpack._transform.graph import Node, Op
from jaxpack._transform.grid import Grid, broadcast
from jaxpack._transform.run import Run


def attend(run: Run, op: Op) -> tuple[Array, Array]:
    """The packed output of a product that ends attention, and its state."""
    found = op.attention
    out = op.outputs[0]
    assert out.home
    operands = found.queries, found.keys, found.values
    shape = Shape(found.program, *(x.view._replace(row=0, column=1) for x in operands[:2]))
    key = "pairs", shape, *found.terms
    if key not in run.memo:
        terms = [_term(run.lazy(x), x, pair) for x, pair in found.terms]
        shared = found.terms * run.grid.sizes.is_shared
        changes = [(sharing.sensitivity(run, x), x, pair) for x, pair in shared if x.ndim]
        varied = [_term(*each) for each in changes if each[0] is not None]
        run.memo[key] = find_pairs(shape, run.grid, terms, varied)
    arrays = [_arranged(run, x) for x in operands]
    known = [_state(run, x, found.first) for x in operands]
    codes = np.array([reads_padding(found.first), differs_between_rows(found.first)], np.int32)
    packed, state = _attend(shape, run.grid, run.memo[key], arrays, known, codes)
    sizes = run.grid.packed_sizes(out.home)
    packed = packed.reshape([sizes.get(axis, out.shape[axis]) for axis in found.order])
    packed = jnp.moveaxis(packed.astype(out.dtype), range(out.ndim), found.order)
    return packed, states.on_cells(state, out.home, out.tracked)


def _arranged(run: Run, operand: Operand) -> Array:
    """`(slots, heads, groups, features)`."""
    node, view, *parts = operand
    x = run.at(node, view).transpose(*view.axes, *(axis for part in parts for axis in part))
    return x.reshape(-1, *(math.prod(node.shape[axis] for axis in part) for part in parts))


def _state(run: Run, operand: Operand, op: Op) -> Array:
    node, view = operand[:2]
    state = states.refit(run.state(node), node.tracked, view.axes)
    if not (node.is_packed and view == node.home):
        state = sharing.doubted(run, state, node, view, view.axes, op)
    shape = (run.batch, view.width)
    return states.in_full(state, shape[-len(view.axes) :]).reshape(shape)


def _term(value: Any, node: Node, pair: Pair) -> Array:
    x = jnp.asarray(value)
    if not x.ndim:
        return x
    x = x[None] if pair.row is None else x
    order = [*pair.heads(node), pair.query, pair.key]
    return x.transpose([0, *(a + 1 for a in order)] if pair.row is None else [pair.row, *order])


@functools.partial(jax.jit, static_argnums=0)
def _attend(
    shape: Shape, grid: Grid, pairs: Pairs, arrays: list[Array], known: list[Array], codes: Array
) -> tuple[Array, Array]:
    """Jitted, so that layers which are alike are traced once."""
    q, k, v = arrays
    sizes = grid.sizes
    if sizes.axes:
        # A row's tokens are neighbours, but a shared prefix may be on any device.
        reach = None if sizes.is_shared else -(-shape.keys.width * sizes.devices // len(q))
        k, v = (grid.take(x, pairs.key_slots, reach) for x in (k, v))
    local = functools.partial(_on_one_device, Setting(shape.program, sizes.is_shared))
    given = q, k[:, :, 0], v[:, :, 0], pairs.terms, pairs.queries, pairs.keys
    out, top = grid.on_devices(local, *given)

    of_keys = jnp.where(grid.real(shape.keys), jnp.maximum(known[1], known[2]), PADDING)
    is_reached = (pairs.visible @ jnp.float32(of_keys > EXACT)[..., None])[..., 0] > 0
    state = jnp.maximum(known[0], jnp.where(is_reached, of_keys.max(1, keepdims=True), EXACT))
    if pairs.is_unshared is not None:
        state = jnp.where(pairs.is_unshared, jnp.maximum(state, codes[1]), state)
    if pairs.margin is not None:
        is_drowned = grid.unpack((top > pairs.margin).reshape(sizes.devices, -1), shape.queries)
        state = jnp.where(is_drowned, jnp.maximum(state, PADDING), state)
    state = jnp.where(grid.real(shape.queries), states.blamed(state, codes[0]), PADDING)
    is_token = (pairs.queries.ids != 0) & grid.is_inside(shape.queries)
    return jnp.where(is_token[:, None, None, None], out, _first_slot(grid, out)), state


def _first_slot(grid: Grid, x: Array) -> Array:
    def local(x: Array, device: Array) -> Array:
        first = jnp.where(device[0] == 0, x[:1], 0)
        return jnp.broadcast_to(lax.psum(first, grid.sizes.axes), x.shape)

    x = lax.stop_gradient(x)
    return grid.on_devices(local, x, jnp.arange(grid.sizes.devices)) if grid.sizes.axes else x[:1]


def _on_one_device(setting: Setting, *arrays: Any) -> tuple[Array, Array]:
    """The output, and the size of each query's highest score."""
    leaves, structure = jax.tree.flatten(arrays)
    q, k, v, terms, queries, keys = jax.tree.unflatten(structure, vary_together(*leaves))
    count = len(q)
    size = tile_size(count)
    tiles = -(-count // size)

    def padded(x: Array, extra: int, **options: Any) -> Array:
        return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1), **options)

    def split(x: Array, **options: Any) -> Array:
        return padded(x, tiles * size - count, **options).reshape(tiles, size, *x.shape[1:])

    def of_tiles(term: Array) -> Array:
        if term.ndim == 1:
            return broadcast(term, (tiles,))
        by_tile = (
            split(term, mode="edge")
            if len(term) > 1
            else broadcast(term[None], (tiles, *term.shape))
        )
        return jnp.moveaxis(by_tile, 1, -2)[:, None]

    def joined(x: Array) -> Array:
        x = x.reshape(*x.shape[:2], -1, size, x.shape[3]).transpose(0, 3, 1, 2, 4)
        return x.reshape(-1, *x.shape[2:])[:count]

    first = split(queries.first, constant_values=len(k))
    queries = Queries(*map(split, queries))._replace(first=first)
    keys = Keys(*(padded(x, size, constant_values=-1) for x in keys))
    q = split(q).transpose(0, 2, 3, 1, 4).reshape(tiles, q.shape[1], -1, q.shape[3])
    k, v = (padded(x, size).swapaxes(0, 1) for x in (k, v))
    out, logs = flash(setting, q, k, v, list(map(of_tiles, terms)), queries, keys)
    return joined(out), jnp.abs(joined(lax.stop_gradient(logs))[..., 0]).max((1, 2))
