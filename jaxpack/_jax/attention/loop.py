"""Flash attention in plain XLA: the loop over tiles, with a hook for the scores.

    q, out   (tokens, heads, group, dim)
    k, v     (keys, heads, dim)

The values may have other heads than the keys, if the hook regroups the scores to match.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.ranges import TileSchedule

ResultT = TypeVar("ResultT")

CPU_TILE = 64
ACCELERATOR_TILE = 512
"""Small tiles waste least at boundaries, but an accelerator pays more for each step of a loop."""
WIDEST_DENSE = 128
"""On rows up to this wide, a CPU runs dense attention faster than a loop over tiles."""


def with_tile_size(function: Callable[[int], ResultT], tokens: int) -> ResultT:
    """Call `function` with the size of a tile on the platform that the program is lowered for."""
    small, large = (min(size, round_up(tokens, 8)) for size in (CPU_TILE, ACCELERATOR_TILE))
    if small == large:
        return function(small)
    return lax.platform_dependent(cpu=lambda: function(small), default=lambda: function(large))


class Extras(NamedTuple):
    """The arrays that a hook reads. The first axis of the first two kinds is cut to the tile.

    Past its end, the last entry is repeated, since a hook might divide by a zero.
    """

    of_queries: dict[Any, Array]
    of_keys: dict[Any, Array]
    common: dict[Any, Array]


NO_EXTRAS = Extras({}, {}, {})


class Scored(NamedTuple):
    """What a hook makes of one tile.

    Attributes:
        scores: the input of the softmax, `(heads, group, queries, keys)`.
        sees: the pairs that count, `(queries, keys)`.
        factors: what the softmax's output is multiplied by, which broadcasts against the scores.
    """

    scores: Array
    sees: Array
    factors: Array | None = None


class TileLoop(NamedTuple):
    """
    Attributes:
        hook: takes a tile's products in the shape of the scores, its extras, and the indices of
            its first query and its first key.
        schedule: the keys to visit, for a size of tile.
        precisions: those of the product with the keys, and of that with the values.
    """

    hook: Callable[[Array, Extras, Array, Array], Scored]
    schedule: Callable[[int], TileSchedule]
    precisions: tuple[PrecisionLike, PrecisionLike]


class Attended(NamedTuple):
    """`top` and `log_total` add up to the logsumexp. A very low `top` would swallow the other."""

    out: Array
    top: Array
    log_total: Array


def _pad(x: Array, extra: int, mode: str = "constant") -> Array:
    return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1), mode)


def reader(x: Array) -> Callable[[Array, int], Array]:
    """For a hook: from a start and a size to that tile of `x`, with zeros past its end."""
    padded = _pad(x, ACCELERATOR_TILE)
    return functools.partial(lax.dynamic_slice_in_dim, padded, allow_negative_indices=False)


class _Tiling:
    """The arrays cut into tiles of queries. A tile of keys may start at any slot."""

    def __init__(self, loop: TileLoop, size: int, qkv: Arrays, extras: Extras) -> None:
        q, k, v = qkv
        self.loop = loop
        self.size = size
        self.tokens = len(q)
        self.length = round_up(self.tokens, size)
        self.accumulator = jnp.promote_types(q.dtype, jnp.float32)
        self.k, self.v = (_pad(x, size).swapaxes(0, 1) for x in (k, v))
        self.of_keys = {name: _pad(x, size, "edge") for name, x in extras.of_keys.items()}
        self.common = extras.common
        self.schedule = loop.schedule(size)
        self.by_tile = (
            self.split(q),
            {name: self._cut(x, "edge") for name, x in extras.of_queries.items()},
            jnp.arange(0, self.length, size, dtype=jnp.int32),
            self.schedule.entries,
        )

    def _cut(self, x: Array, mode: str = "constant") -> Array:
        return _pad(x, self.length - self.tokens, mode).reshape(-1, self.size, *x.shape[1:])

    def uncut(self, x: Array) -> Array:
        return x.reshape(self.length, *x.shape[2:])[: self.tokens]

    def split(self, x: Array) -> Array:
        """`(tokens, heads, group, dim)` to `(tiles, heads, group * size, dim)`."""
        x = self._cut(x)
        return x.transpose(0, 2, 3, 1, 4).reshape(len(x), x.shape[2], -1, x.shape[4])

    def join(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:2], -1, self.size, x.shape[3])
        return self.uncut(x.transpose(0, 3, 1, 2, 4))

    def read(self, x: Array, start: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, axis, allow_negative_indices=False)

    def add(self, x: Array, start: Array, update: Array, axis: int = 1) -> Array:
        total = self.read(x, start, axis) + update.astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(x, total, start, axis, allow_negative_indices=False)

    def dot(self, spec: str, a: Array, b: Array, product: int) -> Array:
        dot = functools.partial(jnp.einsum, spec, precision=self.loop.precisions[product])
        return dot(a.astype(b.dtype), b, preferred_element_type=self.accumulator)

    def extras_at(self, of_queries: dict[Any, Array], first_key: Array) -> Extras:
        of_keys = {name: self.read(x, first_key, 0) for name, x in self.of_keys.items()}
        return Extras(of_queries, of_keys, self.common)

    def scored(self, products: Array, extras: Extras, *firsts: Array) -> Scored:
        """The hook's result, with the groups and the queries along one axis, as in the products."""
        found = self.loop.hook(
            products.reshape(len(products), -1, self.size, self.size), extras, *firsts
        )

        def merged(x: Array) -> Array:
            return jnp.broadcast_to(x, found.scores.shape).reshape(len(found.scores), -1, self.size)

        factors = None if found.factors is None else merged(found.factors).astype(self.accumulator)
        scores = merged(found.scores).astype(self.accumulator)
        return Scored(scores, merged(found.sees), factors)


def forward(loop: TileLoop, qkv: Arrays, extras: Extras, dtype: DTypeLike) -> Attended:
    """The output has this `dtype`. A query that sees no key gets zeros."""
    return with_tile_size(
        lambda size: _forward(_Tiling(loop, size, qkv, extras), dtype), len(qkv[0])
    )


def _forward(tiles: _Tiling, dtype: DTypeLike) -> Attended:
    def attend(tile: tuple[Any, ...]) -> Arrays:
        q, of_queries, first_query, entry = tile
        steps, first_key = tiles.schedule.visits(entry)

        def step(i: Array, carry: Arrays) -> Arrays:
            out, top, total = carry
            start = first_key(i)
            products = tiles.dot("hqd,hkd->hqk", q, tiles.read(tiles.k, start), 0)
            found = tiles.scored(products, tiles.extras_at(of_queries, start), first_query, start)
            scores = jnp.where(found.sees, found.scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_top)
            decay = jnp.exp(top - new_top)
            kept = weights if found.factors is None else weights * found.factors
            out = out * decay + tiles.dot("hqk,hkd->hqd", kept, tiles.read(tiles.v, start), 1)
            return out, new_top, total * decay + weights.sum(-1, keepdims=True)

        heads, _, dim = tiles.v.shape
        shape = heads, q.shape[0] * q.shape[1] // heads, dim
        out = jnp.zeros_like(q, tiles.accumulator, shape=shape)
        total = out[..., :1]
        top = total + jnp.finfo(tiles.accumulator).min
        out, top, total = lax.fori_loop(jnp.int32(0), steps, step, (out, top, total))
        total = jnp.where(total == 0, 1, total)
        return (out / total).astype(dtype), top, jnp.log(total)

    out, top, log_total = map(tiles.join, lax.map(attend, tiles.by_tile))
    return Attended(out, top[..., 0], log_total[..., 0])


def backward(
    loop: TileLoop,
    qkv: Arrays,
    extras: Extras,
    out: Array,
    logs: Sequence[Array],
    d_out: Array,
    varied: Extras = NO_EXTRAS,
) -> tuple[Arrays, Extras]:
    """The gradients of q, k and v, and of the extras that are in `varied` too.

    `logs` add up to the logsumexp.
    """

    def pull(size: int) -> tuple[Arrays, Extras]:
        tiles = _Tiling(loop, size, qkv, extras)
        d_totals = (out.astype(tiles.accumulator) * d_out.astype(tiles.accumulator)).sum(-1)
        d_tiles = tiles.split(d_out), [tiles.split(x[..., None]) for x in (d_totals, *logs)]
        dq, dk, dv, (of_queries, of_keys, common) = _backward(tiles, d_tiles, varied)
        keys = len(qkv[1])
        found = (
            (tiles.join(dq), dk.swapaxes(0, 1)[:keys], dv.swapaxes(0, 1)[:keys]),
            Extras(
                jax.tree.map(tiles.uncut, of_queries),
                jax.tree.map(lambda x: x[:keys], of_keys),
                common,
            ),
        )
        return jax.tree.map(lambda x, like: x.astype(like.dtype), found, (tuple(qkv), varied))

    return with_tile_size(pull, len(qkv[0]))


def _backward(tiles: _Tiling, d_tiles: Any, varied: Extras) -> tuple[Array, Array, Array, Extras]:
    def zeros(x: Array) -> Array:
        return jnp.zeros_like(x, jnp.promote_types(x.dtype, tiles.accumulator))

    def among(arrays: dict[Any, Array], names: dict[Any, Array]) -> dict[Any, Array]:
        return {name: arrays[name] for name in names}

    def plus(total: Array, more: Array) -> Array:
        return total + more.astype(total.dtype)

    def attend(gradients: Any, tile: Any) -> tuple[Any, Any]:
        (q, of_queries, first_query, entry), (d_out, (d_total, *logs)) = tile
        steps, first_key = tiles.schedule.visits(entry)

        def step(i: Array, carry: Any) -> Any:
            (dq, d_queries), (dk, dv, d_keys, d_common) = carry
            start = first_key(i)
            keys = tiles.read(tiles.k, start)
            extras = tiles.extras_at(of_queries, start)

            def scored(products: Array, some: Extras) -> tuple[Any, Array]:
                given = Extras(*map(operator.or_, extras, some))
                found = tiles.scored(products, given, first_query, start)
                return (found.scores, found.factors), found.sees

            primals = tiles.dot("hqd,hkd->hqk", q, keys, 0), Extras(*map(among, extras, varied))
            (scores, factors), pull, sees = jax.vjp(scored, *primals, has_aux=True)
            scores = jnp.where(sees, scores, -jnp.inf)
            weights = jnp.exp(functools.reduce(jnp.subtract, logs, scores))
            d_kept = tiles.dot("hqd,hkd->hqk", d_out, tiles.read(tiles.v, start), 1)
            kept, d_weights = (x if factors is None else x * factors for x in (weights, d_kept))
            d_factors = None if factors is None else d_kept * weights
            d_products, more = pull((weights * (d_weights - d_total), d_factors))
            return (
                dq + tiles.dot("hqk,hkd->hqd", d_products, keys, 0),
                jax.tree.map(plus, d_queries, more.of_queries),
            ), (
                tiles.add(dk, start, tiles.dot("hqk,hqd->hkd", d_products, q, 0)),
                tiles.add(dv, start, tiles.dot("hqk,hqd->hkd", kept, d_out, 1)),
                {name: tiles.add(x, start, more.of_keys[name], 0) for name, x in d_keys.items()},
                jax.tree.map(plus, d_common, more.common),
            )

        own = jax.tree.map(zeros, (q, among(of_queries, varied.of_queries)))
        (dq, d_queries), gradients = lax.fori_loop(jnp.int32(0), steps, step, (own, gradients))
        return gradients, (dq.astype(q.dtype), d_queries)

    summed = tiles.k, tiles.v, among(tiles.of_keys, varied.of_keys), varied.common
    (dk, dv, d_keys, d_common), (dq, d_queries) = lax.scan(
        attend, jax.tree.map(zeros, summed), (tiles.by_tile, d_tiles)
    )
    return dq, dk, dv, Extras(d_queries, d_keys, d_common)
