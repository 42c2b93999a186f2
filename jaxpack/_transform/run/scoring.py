"""The hook through which the loop over tiles runs a program's own steps on its scores."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.attention import MAX_WINDOW
from jaxpack._jax.arrays import Arrays, tree_varying_together
from jaxpack._jax.attention import loop
from jaxpack._jax.attention.loop import Extras, Scored, TileLoop
from jaxpack._jax.attention.ranges import TileSchedule, by_tile
from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.rules.elementwise import Elementwise
from jaxpack._transform.rules.rule import broadcast, without
from jaxpack._transform.run import fusing, masks
from jaxpack._transform.run.faults import HIDING
from jaxpack._transform.run.grid import at_cells
from jaxpack._transform.run.slots import Slotted

TAINTED_SCORE = 2.0**127
"""A tainted key that no mask hides gets this score, so it shows in its query's highest."""
ROW, COLUMN = -1, -2
"""Where each query's cell is among the extras. The leaves have the numbers from 0 up."""


def attend_in_tiles(scheme: Scheme, *given: Any) -> Arrays:
    """On one device: the output, and each query's highest score in each head."""
    (q, k, v), is_tainted, slots, by_slot, common, columns = tree_varying_together(given)
    queries, keys, spans = slots
    # A key of zeros gets the masks' own score, which tells whether they hide it.
    k = jnp.where(is_tainted[:, None, None], jnp.zeros_like(k), k)
    limits = jnp.where(is_tainted, jnp.float32(-HIDING), jnp.inf)
    extras = Extras(by_slot[0], by_slot[1], common)
    found = _flash(scheme, (q, k, v), extras, Slotted(queries, keys, spans, columns, limits))
    return found.out, lax.stop_gradient(found.top)


def _loop(scheme: Scheme, slots: Slotted) -> TileLoop:
    queries, keys, _, columns, limits = slots
    of_queries, of_keys = jax.tree.map(loop.reader, (queries, (keys, limits)))
    before, after = scheme.before, scheme.after

    def hook(products: Array, extras: Extras, first_query: Array, first_key: Array) -> Scored:
        size = products.shape[-1]
        q = jax.tree.map(lambda read: read(first_query, size), of_queries)
        k, limit = jax.tree.map(lambda read: read(first_key, size), of_keys)
        ids = q.ids[:, None]
        sees = ids + 1 == k.stop_ids[None]
        if columns is not None:
            sees = (k.ids[None] <= ids) & (ids < k.stop_ids[None])
            sees &= k.positions[None] <= q.positions[:, None]

        def terms_of(own: dict[int, Array], sees: Array) -> list[Any]:
            places = k.columns if columns is None else at_cells(columns, own[ROW], k.positions)
            places = jnp.where(sees, places, 0) if scheme.has_floats else places
            read = functools.partial(_piece, extras._replace(of_queries=own), places, sees)
            pieces = map(read, itertools.count())
            return [masks.terms_of(formula, pieces) for formula in (before, after)]

        stacked = jax.vmap(terms_of)(extras.of_queries, sees)
        early, late = map(masks.of_tile, (before, after), stacked)
        x = jnp.moveaxis(products.reshape(1, *before.heads, size, size), -2, 1)
        x = masks.follow(before, masks.from_table(x, before.pair).astype(before.dtype), early)
        x = x.astype(products.dtype)
        if limit is not None:
            gap = x - masks.from_table(q.top[None], after.pair)
            limit = jnp.expand_dims(limit, without(x.ndim, [after.pair.key]))
            x = jnp.where(gap > limit, TAINTED_SCORE, x)
        for step in after.path:
            x = x if isinstance(step.op, Elementwise) else step.op.apply(x)[0]
        factors = None
        if jax.tree.leaves(late):
            factors = masks.follow(after, masks.filled(after, 1), late)
            factors = _as_weights(scheme, broadcast(factors, x.shape))
        return Scored(_as_weights(scheme, x), sees, factors)

    def schedule(size: int) -> TileSchedule:
        lowest = jnp.where(queries.stop > 0, queries.ids + 1, MAX_WINDOW)
        starts = by_tile(queries.first, size, len(keys.ids)).min(1)
        stops = by_tile(queries.stop, size, 0).max(1)
        tests = [] if columns is None else [(lowest, keys.stop_ids)]
        return TileSchedule(starts, stops, size, len(keys.ids), tests)

    return TileLoop(hook, schedule, scheme.precisions)


def _piece(extras: Extras, keys: Array, sees: Array, i: int) -> Array:
    """Another row's key could make a NaN, so a formula with floats gets the own row's first."""
    own = extras.of_queries
    if i in extras.of_keys:
        x = jnp.moveaxis(extras.of_keys[i], 0, -1)
        return (
            jnp.where(jnp.broadcast_to(sees, x.shape), x, own[i].astype(x.dtype)) if i in own else x
        )
    row, query = own[ROW], own[COLUMN]
    x = own[i][None, None] if i in own else extras.common[i]
    if x.shape[-1] == 1:
        return at_cells(x, row, query)
    return jnp.moveaxis(at_cells(x, row, query, ..., keys), 0, -1)


def _as_weights(scheme: Scheme, x: Array) -> Array:
    """`(heads, groups, queries, keys)`, as the last product has them."""
    rows = [axis for axis in range(x.ndim) if axis not in scheme.weights]
    x = x.transpose(*rows, *scheme.weights)
    return x.reshape(scheme.value_heads, -1, *x.shape[-2:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(scheme: Scheme, qkv: Arrays, extras: Extras, slots: Slotted) -> loop.Attended:
    def in_tiles() -> loop.Attended:
        wide = jnp.promote_types(qkv[2].dtype, jnp.float32)
        return loop.forward(_loop(scheme, slots), qkv, extras, wide)

    if scheme.plain is None:
        return in_tiles()
    return fusing.forward(scheme, in_tiles, qkv, extras.common, slots)


def _saving(scheme: Scheme, *given: Any) -> tuple[loop.Attended, Any]:
    def among(arrays: dict[int, Any]) -> dict[int, Array]:
        # An outer `packed` asks for the gradient of every float, even of a mask's fill.
        return {i: x.value for i, x in arrays.items() if x.perturbed and i not in scheme.literals}

    varied = Extras(*map(among, given[1]))
    inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(given)
    # A kernel gives no gradient to a bias.
    found = _flash.fun(scheme._replace(plain=None) if any(varied) else scheme, *inputs)
    return found, (inputs, varied, found)


def _backward(scheme: Scheme, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (qkv, extras, slots), varied, attended = saved
    if isinstance(cotangents.out, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    d_out = cotangents.out.astype(qkv[2].dtype)

    def in_tiles() -> tuple[Arrays, Extras]:
        tiles = _loop(scheme, slots._replace(limits=None))
        return loop.backward(tiles, qkv, extras, attended.out, attended[1:], d_out, varied)

    if scheme.plain is None or any(varied):
        d_qkv, found = in_tiles()
    else:
        given = qkv, extras.common, slots, attended, d_out
        d_qkv, found = fusing.backward(scheme, lambda: in_tiles()[0], *given), varied
    pairs: Any = zip(extras, found, strict=True)
    return d_qkv, Extras(*(dict.fromkeys(every) | some for every, some in pairs)), None


_flash.defvjp(_saving, _backward, symbolic_zeros=True)
