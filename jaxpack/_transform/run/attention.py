"""Running attention that was found in a program on the packed buffer."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._core.primitives import lookup
from jaxpack._jax.attention.loop import Extras
from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.analysis.labels import View
from jaxpack._transform.analysis.patterns import Match, Operand
from jaxpack._transform.rules.rule import EXACT
from jaxpack._transform.run import foreign, masks, sharing
from jaxpack._transform.run.faults import PADDING, attributed, differs_between_rows, reads_padding
from jaxpack._transform.run.frame import Frame, Interpret, on_cells, once_per_frame
from jaxpack._transform.run.grid import Grid, at_cells
from jaxpack._transform.run.scoring import COLUMN, ROW, TAINTED_SCORE, attend_in_tiles
from jaxpack._transform.run.slots import KeySlots, QuerySlots, Spans
from jaxpack._transform.run.survey import survey
from jaxpack._transform.run.taint import in_full
from jaxpack._transform.trace.graph import Node, Op


class Visibility(NamedTuple):
    """What the layers that have the same masks have in common.

    Attributes:
        key_slots: on a mesh, for each device in order, its own slots and the rest of their rows.
        columns: if rows share tokens, the column of each position in each row.
        is_unshared: the queries that do not get the same in all the rows that share them.
        is_seen: in cross-attention, the keys of each row that any query sees.
    """

    queries: QuerySlots
    keys: KeySlots
    spans: Spans | None
    key_slots: Any
    columns: Array | None
    sees_padding: Array
    margin: Array | None
    is_unshared: Array | None
    is_seen: Array | None


def attend(frame: Frame, op: Op, interpret: Interpret) -> tuple[Array, Array]:
    """The packed output of an operation that ends attention, and its taint."""
    match, scheme, leaves = frame.analysis.attention[op]
    (out,) = op.outputs
    view = frame.axes.views[out]
    seen, extras = _prepared(frame, scheme, leaves, interpret)
    arrays = [
        _arranged(frame, x, seen.is_seen if i else None, match.first)
        for i, x in enumerate(match.operands)
    ]
    taints = []
    for node, own, *_ in match.operands:
        taint = sharing.taint_in_view(frame, node, own, own.axes, match.first, interpret)
        shape = frame.grid.real(own).shape
        taints.append(in_full(taint, shape[-len(own.axes) :]).reshape(shape))
    codes = np.array([reads_padding(match.first), differs_between_rows(match.first)], np.int32)
    packed, taint = _attend(scheme, frame.grid, seen, extras, arrays, taints, codes)
    packed = _finished(frame.grid, match, view, packed).astype(out.dtype)
    return packed, on_cells(taint, view, frame.axes.tracked(out))


def _finished(grid: Grid, match: Match, view: View, x: Array) -> Array:
    """From `(slots, heads, groups, features)` to the packed output, which has this view."""

    def sizes_in(axes: Sequence[Any]) -> dict[int, int]:
        return grid.packed_sizes(view.moved(dict(zip(view.axes, axes, strict=False))))

    (out,) = match.last.outputs
    sizes = sizes_in(match.order)
    x = x.reshape([sizes.get(axis, out.shape[axis]) for axis in match.order])
    x = jnp.moveaxis(x.astype(out.dtype), range(out.ndim), match.order)
    for op, _, pair in match.finish:
        (x,) = op.bind(x, **op.resized(sizes_in([axis for axis in pair if axis is not None])))
    return x


def _arranged(frame: Frame, operand: Operand, is_seen: Array | None, reader: Op) -> Array:
    """`(slots, heads, groups, features)`."""
    node, view, *parts = operand
    if is_seen is None:
        x = frame.at(node, view)
    else:
        x = foreign.only_seen(frame, node, view, is_seen, reader)
    x = x.transpose(*view.axes, *(axis for part in parts for axis in part))
    return x.reshape(-1, *(math.prod(node.shape[axis] for axis in part) for part in parts))


@once_per_frame
def _prepared(
    frame: Frame, scheme: Scheme, leaves: tuple[Node, ...], interpret: Interpret
) -> tuple[Visibility, Extras]:
    reads_all = frame.grid.sizes.is_shared or scheme.has_late_mask
    surveyed = leaves if reads_all else leaves[: len(scheme.before.readings)]
    seen = _surveyed(frame, scheme, surveyed, interpret)
    return seen, _extras(scheme, frame.grid, seen.keys, list(map(frame.lazy, leaves)))


@once_per_frame
def _surveyed(
    frame: Frame, scheme: Scheme, leaves: tuple[Node, ...], interpret: Interpret
) -> Visibility:
    is_shared = frame.grid.sizes.is_shared
    changes = [sharing.sensitivity(frame, x, interpret) if is_shared else None for x in leaves]
    return _visibility(scheme, frame.grid, list(map(frame.lazy, leaves)), changes)


@functools.partial(jax.jit, static_argnums=0)
def _visibility(scheme: Scheme, grid: Grid, leaves: list[Any], changes: list[Any]) -> Visibility:
    sight, is_unshared = survey(scheme, grid, leaves, changes)
    own, places = grid.places(scheme.queries), grid.places(scheme.keys)
    rows = own.rows
    is_asking = grid.is_token(scheme.queries) & (sight.last >= 0)
    first, last = (at_cells(grid.slots(scheme.keys), rows, x) for x in (sight.first, sight.last))
    bounds = [jnp.where(is_asking, first, len(places.ids)), jnp.where(is_asking, last + 1, 0)]
    bounds += [jnp.arange(len(rows), dtype=jnp.int32)] if scheme.plain else []
    stop_ids = jnp.where(grid.is_token(scheme.keys), places.last_ids + 1, 0)
    keys = KeySlots(places.ids, stop_ids, places.positions, *grid.cells(scheme.keys))
    key_slots = None
    if grid.sizes.axes:
        by_device = _key_slots(grid, scheme)
        find = functools.partial(jax.vmap(jnp.searchsorted), by_device)
        bounds = [find(x.reshape(len(by_device), -1)).ravel().astype(jnp.int32) for x in bounds]
        key_slots = by_device.ravel()
        keys = KeySlots(*(x.at[key_slots].get(mode="fill", fill_value=0) for x in keys))
    is_seen = None
    if scheme.is_cross:
        asking = lookup(is_asking, grid.slots(scheme.queries)) & grid.real(scheme.queries)
        is_seen = foreign.seen_keys(scheme, leaves, asking)
    return Visibility(
        QuerySlots(own.ids, own.positions, sight.top, *bounds[:2]),
        keys,
        None if sight.is_plain is None else Spans(bounds[2], sight.is_plain),
        key_slots,
        jnp.argsort(~grid.real(scheme.keys), stable=True) if grid.sizes.is_shared else None,
        sight.sees_padding,
        sight.margin,
        is_unshared,
        is_seen,
    )


def _key_slots(grid: Grid, scheme: Scheme) -> Array:
    """`(devices, keys)`."""
    places = grid.places(scheme.keys)
    count = len(places.ids)
    if scheme.is_cross:
        # A device's queries may come from any number of rows.
        return jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (grid.sizes.devices, count))
    own = jnp.arange(count, dtype=jnp.int32).reshape(grid.sizes.devices, -1)
    cells = jnp.where(places.slots >= 0, places.slots, count)
    before, after = (cells[places.rows[own[:, end]]] for end in (0, -1))
    parts = [own, jnp.where(before < own[:, :1], before, count)]
    if not grid.sizes.is_shared:
        parts.append(jnp.where(after > own[:, -1:], after, count))
    return jnp.sort(jnp.concatenate(parts, 1), 1)[:, :count]


@functools.partial(jax.jit, static_argnums=0)
def _extras(scheme: Scheme, grid: Grid, keys: KeySlots, leaves: list[Any]) -> Extras:
    """Each leaf by slot, if one slot decides it. A tile then reads it without a gather."""
    rows, columns = grid.cells(scheme.queries)
    extras = Extras({ROW: rows, COLUMN: columns}, {}, {})
    for i, x in enumerate(masks.tables_of(scheme, leaves)):
        by_row, by_query, by_key = (x.shape[axis] > 1 for axis in (0, 1, -1))
        if by_row and by_query and by_key:
            extras.of_queries[i] = _by_query(grid, x, scheme.queries)
        elif not by_key and (by_row or by_query):
            extras.of_queries[i] = at_cells(x, rows, columns)
        elif by_key and not by_query and not grid.sizes.is_shared:
            found = at_cells(x, keys.rows, 0, ..., keys.columns)
            # A CPU reads booleans slowly beside floats.
            extras.of_keys[i] = found.astype(jnp.int32) if x.dtype == bool else found
            if scheme.has_floats:
                extras.of_queries[i] = at_cells(x[..., :1], rows, 0)
        else:
            extras.common[i] = x
    return extras


def _by_query(grid: Grid, table: Array, view: View) -> Array:
    """Between devices, a mask or dropout's choices travel as bits."""
    if not (grid.sizes.axes and table.dtype == bool):
        return grid.to_front(grid.pack(table, view), view)
    bits = _by_query(grid, jnp.packbits(table, -1), view)
    return jnp.unpackbits(bits, -1, table.shape[-1]).astype(bool)


@functools.partial(jax.jit, static_argnums=0)
def _attend(
    scheme: Scheme,
    grid: Grid,
    seen: Visibility,
    extras: Extras,
    arrays: list[Array],
    taints: list[Array],
    codes: Array,
) -> tuple[Array, Array]:
    """Jitted, so that layers which are alike are traced once."""
    q, k, v = arrays
    sizes = grid.sizes
    is_key = grid.real(scheme.keys) if seen.is_seen is None else seen.is_seen
    of_keys = jnp.where(is_key, jnp.maximum(*taints[1:]), EXACT)
    if sizes.is_shared:
        by_slot = jnp.zeros_like(of_keys, shape=len(q)).at[grid.slots(scheme.keys)].max(of_keys)
    else:
        by_slot = at_cells(of_keys, *grid.cells(scheme.keys))
    if sizes.axes:
        # A row's tokens are neighbours, but a shared prefix may be on any device.
        is_near = not (sizes.is_shared or scheme.is_cross)
        reach = -(-scheme.keys.width * sizes.devices // len(q)) if is_near else None
        k, v = (grid.take(x, seen.key_slots, reach) for x in (k, v))
        by_slot = lookup(by_slot, seen.key_slots)
    out, top = grid.on_devices(
        functools.partial(attend_in_tiles, scheme),
        (q, k[:, :, 0], v[:, :, 0]),
        by_slot > EXACT,
        (seen.queries, seen.keys, seen.spans),
        extras[:2],
        whole=(extras.common, seen.columns),
    )

    # As constants, they would make each layer's kernel a new one to compile.
    codes = lax.optimization_barrier(codes)
    is_padded = seen.sees_padding
    if seen.margin is not None:
        is_padded |= jnp.abs(top).max((1, 2)) > seen.margin
    of_slots = jnp.where(is_padded, jnp.int32(PADDING), EXACT)
    of_slots = jnp.where(top.max((1, 2)) >= TAINTED_SCORE, by_slot.max(), of_slots)
    taint = jnp.maximum(taints[0], lookup(of_slots, grid.slots(scheme.queries)))
    if seen.is_unshared is not None:
        taint = jnp.where(seen.is_unshared, jnp.maximum(taint, codes[1]), taint)
    taint = jnp.where(grid.real(scheme.queries), attributed(taint, codes[0]), PADDING)
    is_token = grid.is_token(scheme.queries)[:, None, None, None]
    return jnp.where(is_token, out, _first_slot(grid, out)), taint


def _first_slot(grid: Grid, x: Array) -> Array:
    def local(x: Array, device: Array) -> Array:
        first = jnp.where(device[0] == 0, x[:1], 0)
        return jnp.broadcast_to(lax.psum(first, grid.sizes.axes), x.shape)

    x = lax.stop_gradient(x)
    return grid.on_devices(local, x, jnp.arange(grid.sizes.devices)) if grid.sizes.axes else x[:1]
