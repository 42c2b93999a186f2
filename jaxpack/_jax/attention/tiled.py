"""Flash attention in plain XLA. Each tile of queries reads only the keys of its own segments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.dropout import dropout_factors
from jaxpack._jax.attention.filler import row_by_row
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, Options
from jaxpack._jax.attention.ranges import schedule_of

WIDEST_DENSE = 128
"""On rows up to this wide, a CPU runs dense attention faster than a loop over tiles."""


def tile_size(tokens: int) -> int:
    """Small tiles waste least at boundaries; an accelerator pays more for each step of a loop."""
    return min(64 if jax.default_backend() == "cpu" else 512, round_up(tokens, 8))


def _pad(x: Array, extra: int) -> Array:
    return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1))


class _Tiles:
    """One row cut into tiles of queries. A tile of keys may start at any slot."""

    def __init__(self, options: Options, inputs: Inputs) -> None:
        q, k, v, mask, self.seeds, first = inputs
        self.options = options
        self.tokens = len(q)
        self.group = q.shape[2]
        self.size = tile_size(self.tokens)
        self.length = round_up(self.tokens, self.size)
        self.accumulator = jnp.promote_types(q.dtype, jnp.float32)
        self.mask = jax.tree.map(lambda x: _pad(x, self.size), mask)
        self.k, self.v = (_pad(x, self.size).swapaxes(0, 1) for x in (k, v))
        self.schedule = schedule_of(mask, self.size, inputs.of_queries)
        starts = jnp.arange(0, self.length, self.size, dtype=jnp.int32)
        self.first_queries = starts if first is None else first + starts

    def split(self, x: Array) -> Array:
        """`(tokens, heads, group, dim)` to `(tiles, heads, group * size, dim)`."""
        x = _pad(x, self.length - self.tokens).reshape(-1, self.size, *x.shape[1:])
        return x.transpose(0, 2, 3, 1, 4).reshape(len(x), x.shape[2], -1, x.shape[4])

    def join(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:2], self.group, self.size, x.shape[3]).transpose(0, 3, 1, 2, 4)
        return x.reshape(self.length, *x.shape[2:])[: self.tokens]

    def read(self, x: Array, start: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, axis, allow_negative_indices=False)

    def add(self, x: Array, start: Array, update: Array) -> Array:
        total = self.read(x, start) + update
        return lax.dynamic_update_slice_in_dim(x, total, start, 1, allow_negative_indices=False)

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        dot = functools.partial(jnp.einsum, spec, precision=self.options.precision)
        return dot(a.astype(b.dtype), b, preferred_element_type=self.accumulator)

    def scores(self, q: Array, k: Array) -> Array:
        return self.options.capped(self.dot("hqd,hkd->hqk", q, k))

    def masked(self, scores: Array, first_query: Array, first_key: Array) -> Array:
        slots = jnp.arange(self.size, dtype=jnp.int32)
        seen = self.mask.sees(
            lambda x: self.read(x, first_query, 0)[:, None],
            lambda x: self.read(x, first_key, 0)[None],
            first_query + slots[:, None],
            first_key + slots[None],
        )
        return jnp.where(jnp.tile(seen, (1, self.group, 1)), scores, -jnp.inf)

    def dropped(self, first_query: Array, first_key: Array, *arrays: Array) -> Arrays:
        """Each of `arrays`, which have the shape of the scores, after the same dropout."""
        if self.seeds is None:
            return arrays
        slots = jnp.arange(self.size, dtype=jnp.int32)
        rate = self.options.dropout
        factors = dropout_factors(rate, self.seeds, first_query + slots, first_key + slots)
        return tuple(x * factors.reshape(x.shape) for x in arrays)


def _forward(options: Options, inputs: Inputs) -> Arrays:
    tiles = _Tiles(options, inputs)

    def attend(tile: tuple[Array, Array, Any]) -> Arrays:
        q, first_query, entry = tile
        steps, first_key = tiles.schedule.visits(entry)

        def step(i: Array, carry: Arrays) -> Arrays:
            out, top, total = carry
            start = first_key(i)
            scores = tiles.masked(tiles.scores(q, tiles.read(tiles.k, start)), first_query, start)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_top)
            decay = jnp.exp(top - new_top)
            (kept,) = tiles.dropped(first_query, start, weights)
            out = out * decay + tiles.dot("hqk,hkd->hqd", kept, tiles.read(tiles.v, start))
            return out, new_top, total * decay + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(q, tiles.accumulator, shape=(*q.shape[:2], tiles.v.shape[-1]))
        total = out[..., :1]
        top = total + jnp.finfo(tiles.accumulator).min
        out, top, total = lax.fori_loop(jnp.int32(0), steps, step, (out, top, total))
        total = jnp.where(total == 0, 1, total)
        return (out / total).astype(q.dtype), top + jnp.log(total)

    by_tile = tiles.split(inputs.q), tiles.first_queries, tiles.schedule.entries
    out, logsumexp = lax.map(attend, by_tile)
    return tiles.join(out), tiles.join(logsumexp)[..., 0]


def _backward(
    options: Options, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    tiles = _Tiles(options, inputs)
    d_totals = (out.astype(tiles.accumulator) * d_out.astype(tiles.accumulator)).sum(-1)

    def attend(gradients: list[Array], tile: tuple[Any, ...]) -> tuple[list[Array], Array]:
        q, d_out, logsumexp, d_total, first_query, entry = tile
        steps, first_key = tiles.schedule.visits(entry)

        def step(i: Array, carry: Arrays) -> Arrays:
            dq, dk, dv = carry
            start = first_key(i)
            keys = tiles.read(tiles.k, start)
            scores = tiles.scores(q, keys)
            weights = jnp.exp(tiles.masked(scores, first_query, start) - logsumexp)
            d_weights = tiles.dot("hqd,hkd->hqk", d_out, tiles.read(tiles.v, start))
            kept, d_weights = tiles.dropped(first_query, start, weights, d_weights)
            d_scores = weights * (d_weights - d_total) * options.scale
            if options.soft_cap is not None:
                d_scores *= 1 - (scores / options.soft_cap) ** 2
            return (
                dq + tiles.dot("hqk,hkd->hqd", d_scores, keys),
                tiles.add(dk, start, tiles.dot("hqk,hqd->hkd", d_scores, q)),
                tiles.add(dv, start, tiles.dot("hqk,hqd->hkd", kept, d_out)),
            )

        dq = jnp.zeros_like(q, tiles.accumulator)
        dq, *gradients = lax.fori_loop(jnp.int32(0), steps, step, (dq, *gradients))
        return gradients, dq.astype(q.dtype)

    by_tile = map(tiles.split, (inputs.q, d_out, logsumexp[..., None], d_totals[..., None]))
    zeros = [jnp.zeros_like(x, tiles.accumulator) for x in (tiles.k, tiles.v)]
    gradients, dq = lax.scan(attend, zeros, (*by_tile, tiles.first_queries, tiles.schedule.entries))
    dk, dv = (x.swapaxes(0, 1)[: len(inputs.k)].astype(dq.dtype) for x in gradients)
    return tiles.join(dq), dk, dv


TILED = row_by_row(Kernel(_forward, _backward))
