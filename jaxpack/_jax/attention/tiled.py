"""Flash attention in plain XLA. Each tile of queries reads only the keys of its own segments."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.attention import within_reach
from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.kernel import Kernel, Options
from jaxpack._jax.attention.masking import row_by_row
from jaxpack._jax.attention.ranges import key_ranges


def tile_size(tokens: int) -> int:
    """Small tiles waste least at boundaries; an accelerator pays more for each step of a loop."""
    return min(64 if jax.default_backend() == "cpu" else 512, round_up(tokens, 8))


class _Tiles:
    """One row cut into tiles of queries. A tile of keys may start at any slot."""

    def __init__(self, options: Options, segment_ids: Array, q: Array) -> None:
        self.options, self.tokens, self.group = options, len(q), q.shape[2]
        self.size = tile_size(self.tokens)
        self.length = round_up(self.tokens, self.size)
        self.accumulator = jnp.promote_types(q.dtype, jnp.float32)
        self.ids = self._pad(segment_ids, self.length + self.size)
        starts, stops = key_ranges(segment_ids, self.size, options.left, options.right)
        steps = jnp.maximum(stops - starts + self.size - 1, 0) // self.size
        self.schedule = jnp.arange(0, self.length, self.size, dtype=jnp.int32), starts, steps

    def _pad(self, x: Array, length: int) -> Array:
        return jnp.pad(x, [(0, length - self.tokens)] + [(0, 0)] * (x.ndim - 1))

    def split(self, x: Array) -> Array:
        """`(tokens, heads, group, dim)` to `(tiles, heads, group * size, dim)`."""
        x = self._pad(x, self.length).reshape(-1, self.size, *x.shape[1:])
        return x.transpose(0, 2, 3, 1, 4).reshape(len(x), x.shape[2], -1, x.shape[4])

    def join(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:2], self.group, self.size, x.shape[3]).transpose(0, 3, 1, 2, 4)
        return x.reshape(self.length, *x.shape[2:])[: self.tokens]

    def heads_first(self, x: Array) -> Array:
        return self._pad(x, len(self.ids)).swapaxes(0, 1)

    def read(self, x: Array, start: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, axis, allow_negative_indices=False)

    def add(self, x: Array, start: Array, update: Array) -> Array:
        total = self.read(x, start) + update
        return lax.dynamic_update_slice_in_dim(x, total, start, 1, allow_negative_indices=False)

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        dot = functools.partial(jnp.einsum, spec, precision=self.options.precision)
        return dot(a.astype(b.dtype), b, preferred_element_type=self.accumulator)

    def scores(self, q: Array, k: Array, first_query: Array, first_key: Array) -> Array:
        slots = jnp.arange(self.size, dtype=jnp.int32)
        query_ids, key_ids = self.read(self.ids, first_query, 0), self.read(self.ids, first_key, 0)
        seen = (query_ids[:, None] == key_ids[None]) & within_reach(
            first_query + slots[:, None], first_key + slots[None], *self.options[:2]
        )
        scores = self.dot("hqd,hkd->hqk", q, k) * self.options.scale
        return jnp.where(jnp.tile(seen, (1, self.group, 1)), scores, -jnp.inf)


def _forward(options: Options, segment_ids: Array, q: Array, k: Array, v: Array) -> Arrays:
    tiles = _Tiles(options, segment_ids, q)
    k, v = tiles.heads_first(k), tiles.heads_first(v)

    def attend(tile: Arrays) -> Arrays:
        q, first_query, first_key, steps = tile

        def step(i: Array, carry: Arrays) -> Arrays:
            out, top, total = carry
            start = first_key + i * tiles.size
            scores = tiles.scores(q, tiles.read(k, start), first_query, start)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            out = out * decay + tiles.dot("hqk,hkd->hqd", weights, tiles.read(v, start))
            return out, new_top, total * decay + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(q, tiles.accumulator, shape=(*q.shape[:2], v.shape[-1]))
        total = out[..., :1]
        top = total + jnp.finfo(tiles.accumulator).min
        out, top, total = lax.fori_loop(jnp.int32(0), steps, step, (out, top, total))
        total = jnp.where(total == 0, 1, total)
        return (out / total).astype(q.dtype), top + jnp.log(total)

    out, log_totals = lax.map(attend, (tiles.split(q), *tiles.schedule))
    return tiles.join(out), tiles.join(log_totals)[..., 0]


def _backward(options: Options, segment_ids: Array, *arrays: Array) -> Arrays:
    q, k, v, out, log_totals, d_out = arrays
    tiles = _Tiles(options, segment_ids, q)
    k, v = tiles.heads_first(k), tiles.heads_first(v)
    d_totals = (out.astype(tiles.accumulator) * d_out.astype(tiles.accumulator)).sum(-1)

    def attend(gradients: list[Array], tile: Arrays) -> tuple[list[Array], Array]:
        q, d_out, log_total, d_total, first_query, first_key, steps = tile

        def step(i: Array, carry: Arrays) -> Arrays:
            dq, dk, dv = carry
            start = first_key + i * tiles.size
            keys = tiles.read(k, start)
            weights = jnp.exp(tiles.scores(q, keys, first_query, start) - log_total)
            d_weights = tiles.dot("hqd,hkd->hqk", d_out, tiles.read(v, start))
            d_scores = weights * (d_weights - d_total) * options.scale
            return (
                dq + tiles.dot("hqk,hkd->hqd", d_scores, keys),
                tiles.add(dk, start, tiles.dot("hqk,hqd->hkd", d_scores, q)),
                tiles.add(dv, start, tiles.dot("hqk,hqd->hkd", weights, d_out)),
            )

        dq = jnp.zeros_like(q, tiles.accumulator)
        dq, *gradients = lax.fori_loop(jnp.int32(0), steps, step, (dq, *gradients))
        return gradients, dq.astype(q.dtype)

    by_tile = map(tiles.split, (q, d_out, log_totals[..., None], d_totals[..., None]))
    zeros = [jnp.zeros_like(x, tiles.accumulator) for x in (k, v)]
    gradients, dq = lax.scan(attend, zeros, (*by_tile, *tiles.schedule))
    return tiles.join(dq), *(x.swapaxes(0, 1)[: len(q)].astype(q.dtype) for x in gradients)


TILED = row_by_row(Kernel(_forward, _backward))
