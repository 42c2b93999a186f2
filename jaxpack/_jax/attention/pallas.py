"""Flash attention for NVIDIA GPUs, in Pallas on Triton, that skips the tiles that no query sees.

It serves the calls that cuDNN cannot, such as float32 or a prefix tree, where JAX has Triton.
Each program here owns one tile of one head, and loops over the tiles that `Reads` gives it.
All rows go in one launch, and nothing masks the inputs before it. JAX's own `mha` visits the tiles
of every segment, and has no windows or grouped heads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpack._core.arrays import Shape
from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import fused
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions
from jaxpack._jax.attention.ranges import Reads, reads_of

EXTRAS = fused.ANY_MASK
MAX_HEAD_BYTES = 512
"""Tiles of wider heads do not fit in the shared memory of every supported card."""
LOOKAHEAD = 128
"""How many tiles a program tests at once, to find the next that it reads."""
Types = Sequence[tuple[Shape, DTypeLike]]


def why_unsupported(q: Array, v: Array) -> str | None:
    try:
        compat.pallas_triton()
    except ImportError:
        return f"needs Pallas' Triton backend, which JAX {jax.__version__} no longer has"
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"takes bfloat16, float16 or float32, got {q.dtype}"
    limit = MAX_HEAD_BYTES // q.dtype.itemsize
    if (dim := max(q.shape[-1], v.shape[-1])) > limit:
        return f"takes a head dim up to {limit} in {q.dtype}, got {dim}"
    return fused.old_gpu()


class _Rows:
    """The rows end to end, each in whole tiles, with heads as wide as Triton can multiply."""

    def __init__(self, options: KernelOptions, inputs: Inputs) -> None:
        q = inputs.q
        v = inputs.v
        self.options = options
        self.rows, _, _, self.group, _ = q.shape
        is_narrow = q.dtype != jnp.float32 and max(q.shape[-1], v.shape[-1]) <= 128
        self.tile = 64 if is_narrow else 32
        self.mask = jax.vmap(lambda row: fused.in_tiles(row, self.tile))(inputs.mask)
        self.precision = fused.matmul_precision(options.precision, q.dtype)

    def join(self, x: Array) -> Array:
        """From `(rows, tokens, ...)` to one axis of whole tiles."""
        return jax.vmap(lambda row: fused.pad_tokens(row, self.tile))(x).reshape(-1, *x.shape[2:])

    def pad(self, x: Array) -> Array:
        """To `(all tokens, heads, dim)`."""
        x = self.join(x.reshape(*x.shape[:2], -1, x.shape[-1]))
        return jnp.pad(
            x, [(0, 0), (0, 0), (0, max(16, pl.next_power_of_2(x.shape[2])) - x.shape[2])]
        )

    def trim(self, x: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `pad`."""
        return x.reshape(self.rows, -1, *x.shape[1:])[:, : shape[1], :, : shape[-1]].reshape(shape)

    def reads(self, by_key: bool) -> Reads:
        """What each tile of queries reads, or each tile of keys, numbered through all the rows."""
        reads = jax.vmap(lambda row: reads_of(row, self.tile))(self.mask)
        others = self.mask.ids_of_keys.shape[1] // self.tile
        if by_key:
            reads = jax.vmap(lambda row: row.reversed(others))(reads)
            others = self.mask.ids.shape[1] // self.tile
        offsets = others * jnp.arange(self.rows, dtype=jnp.int32)[:, None]
        # Triton does not check the bounds of what a program looks ahead to.
        tests = [(a.ravel(), jnp.pad(b.ravel(), (0, LOOKAHEAD))) for a, b in reads.tests]
        return Reads((reads.first + offsets).ravel(), (reads.stop + offsets).ravel(), tests)

    def launch(
        self, kernel: Callable[..., None], inputs: list[Array], results: Types, by_key: bool = False
    ) -> Arrays:
        """Run `kernel` once for each tile and head of its first result."""
        reads = self.reads(by_key)
        call = pl.pallas_call(
            functools.partial(kernel, self),
            out_shape=[jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results],
            grid=(len(reads.first), results[0][0][1]),
            compiler_params=compat.pallas_triton().CompilerParams(num_warps=4, num_stages=2),
            name=f"segment_attention{kernel.__name__}",
        )
        with fused.plain_types():
            return call(reads, jax.tree.map(jnp.ravel, self.mask), *inputs)

    def slots(self, tile: Array) -> slice | pl.Slice:
        return pl.ds(tile * self.tile, self.tile)

    def dot(self, a: Array, b: Array) -> Array:
        return jnp.dot(
            a.astype(b.dtype), b, precision=self.precision, preferred_element_type=jnp.float32
        )

    def seen(self, mask: Mask[Any], query_tile: Array, key_tile: Array, axis: int) -> Array:
        """Who sees whom in a tile of scores whose queries lie along `axis`. Filler sees nobody."""

        def of_queries(ref: Any) -> Array:
            return jnp.expand_dims(ref[self.slots(query_tile)], 1 - axis)

        def of_keys(ref: Any) -> Array:
            return jnp.expand_dims(ref[self.slots(key_tile)], axis)

        offsets = jnp.arange(self.tile, dtype=jnp.int32)
        queries = jnp.expand_dims(query_tile * self.tile + offsets, 1 - axis)
        keys = jnp.expand_dims(key_tile * self.tile + offsets, axis)
        return mask.sees(of_queries, of_keys, queries, keys) & (of_queries(mask.ids) != 0)


def _over_runs(reads: Reads, own: Array, run: Callable[..., Arrays], carry: Arrays) -> Arrays:
    """Call `run(first, stop, carry)` on each run of adjacent tiles that the tile `own` reads.

    A test in the loop over a run's tiles would keep Triton from loading the next one early.
    """
    stop = reads.stop[own]
    if not reads.tests:
        return run(reads.first[own], stop, carry)

    def next_run(state: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
        start, carry = state
        tiles = start + jnp.arange(LOOKAHEAD, dtype=jnp.int32)
        is_read = tiles < stop
        for mine, theirs in reads.tests:
            is_read &= mine[own] <= theirs[pl.ds(start, LOOKAHEAD)]
        first = jnp.where(is_read, tiles, start + LOOKAHEAD).min()
        end = jnp.where(is_read | (tiles < first), start + LOOKAHEAD, tiles).min()
        return end, run(first, end, carry)

    return lax.while_loop(lambda state: state[0] < stop, next_run, (reads.first[own], carry))[1]


def _over_tiles(reads: Reads, own: Array, step: Callable[..., Arrays], carry: Arrays) -> Arrays:
    return _over_runs(reads, own, lambda first, stop, x: lax.fori_loop(first, stop, step, x), carry)


def _is_finite(x: Array) -> Array:
    return jnp.abs(x.astype(jnp.float32)) < jnp.inf


def _without_nan(x: Array, is_careful: bool) -> Array:
    return jnp.where(_is_finite(x), x, jnp.zeros_like(x)) if is_careful else x


def _zeros(*like: Array) -> Arrays:
    return tuple(jnp.zeros(x.shape, jnp.float32) for x in like)


def _carefully_if_needed(
    loop: Callable[..., Arrays], step: Callable[..., Arrays], start: Arrays
) -> Arrays:
    """A weight of 0 does not hide a NaN, and looking for one would slow every step of a loop.

    So only a tile whose results are not finite runs `loop` again, with `step` told to look.
    """
    results = loop(functools.partial(step, False), start)
    faults = sum(jnp.where(_is_finite(x), 0, 1).sum() for x in results)
    return lax.cond(faults > 0, lambda: loop(functools.partial(step, True), start), lambda: results)


def _out(rows: _Rows, reads: Reads, mask: Mask[Any], *refs: jax.Ref) -> None:
    q_ref, k_ref, v_ref, out_ref, logsumexp_ref = refs
    own = pl.program_id(0)
    head = pl.program_id(1)
    key_head = lax.div(head, rows.group)
    q = q_ref[rows.slots(own), head, :]

    def step(is_careful: bool, tile: Array, carry: Arrays) -> Arrays:
        out, top, total = carry
        k, v = (ref[rows.slots(tile), key_head, :] for ref in (k_ref, v_ref))
        scores = rows.dot(q, k.T) * rows.options.scale
        if is_careful:
            # Those who see a NaN in v must still get it.
            scores += jnp.where(_is_finite(v), 0.0, jnp.nan).sum(1)[None]
        scores = jnp.where(rows.seen(mask, own, tile, axis=0), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(1))
        weights = jnp.exp(scores - new_top[:, None])
        decay = jnp.exp(top - new_top)
        out = out * decay[:, None] + rows.dot(weights, _without_nan(v, is_careful))
        return out, new_top, total * decay + weights.sum(1)

    top = jnp.full(rows.tile, jnp.finfo(jnp.float32).min)
    start = jnp.zeros((rows.tile, v_ref.shape[-1]), jnp.float32), top, jnp.zeros_like(top)
    loop = functools.partial(_over_tiles, reads, own)
    out, top, total = _carefully_if_needed(loop, step, start)
    has_no_key = total == 0
    total = jnp.where(has_no_key, 1.0, total)
    out_ref[rows.slots(own), head, :] = (out / total[:, None]).astype(out_ref.dtype)
    logsumexp_ref[head, rows.slots(own)] = jnp.where(has_no_key, 0.0, top + jnp.log(total))


def _dq(rows: _Rows, reads: Reads, mask: Mask[Any], *refs: jax.Ref) -> None:
    q_ref, k_ref, v_ref, d_out_ref, *totals_refs, dq_ref = refs
    own = pl.program_id(0)
    head = pl.program_id(1)
    key_head = lax.div(head, rows.group)
    q, d_out = (ref[rows.slots(own), head, :] for ref in (q_ref, d_out_ref))
    logsumexp, d_total = (ref[head, rows.slots(own)][:, None] for ref in totals_refs)

    def step(is_careful: bool, tile: Array, carry: Arrays) -> Arrays:
        k, v = (ref[rows.slots(tile), key_head, :] for ref in (k_ref, v_ref))
        weights = jnp.exp(rows.dot(q, k.T) * rows.options.scale - logsumexp)
        d_scores = weights * (rows.dot(d_out, v.T) - d_total)
        d_scores = jnp.where(rows.seen(mask, own, tile, axis=0), d_scores, 0.0)
        return (carry[0] + rows.dot(d_scores, _without_nan(k, is_careful)),)

    (dq,) = _carefully_if_needed(functools.partial(_over_tiles, reads, own), step, _zeros(q))
    dq_ref[rows.slots(own), head, :] = (dq * rows.options.scale).astype(dq_ref.dtype)


def _dkv(rows: _Rows, reads: Reads, mask: Mask[Any], *refs: jax.Ref) -> None:
    q_ref, k_ref, v_ref, d_out_ref, *totals_refs, dk_ref, dv_ref = refs
    own = pl.program_id(0)
    key_head = pl.program_id(1)
    k, v = (ref[rows.slots(own), key_head, :] for ref in (k_ref, v_ref))

    def step(is_careful: bool, head: Array, tile: Array, carry: Arrays) -> Arrays:
        dk, dv = carry
        q, d_out = (ref[rows.slots(tile), head, :] for ref in (q_ref, d_out_ref))
        logsumexp, d_total = (ref[head, rows.slots(tile)][None] for ref in totals_refs)
        seen = rows.seen(mask, tile, own, axis=1)
        weights = jnp.where(seen, jnp.exp(rows.dot(k, q.T) * rows.options.scale - logsumexp), 0.0)
        d_scores = jnp.where(seen, weights * (rows.dot(v, d_out.T) - d_total), 0.0)
        if is_careful:
            # A NaN in a query's gradient must still reach the values that it saw.
            weights += jnp.where(seen, d_total * 0.0, 0.0)
        return (
            dk + rows.dot(d_scores, _without_nan(q, is_careful)),
            dv + rows.dot(weights, _without_nan(d_out, is_careful)),
        )

    def loop(step: Callable[..., Arrays], start: Arrays) -> Arrays:
        def run(first: Array, stop: Array, carry: Arrays) -> Arrays:
            def add_head(i: Array, carry: Arrays) -> Arrays:
                one_head = functools.partial(step, key_head * rows.group + i)
                return lax.fori_loop(first, stop, one_head, carry)

            return lax.fori_loop(0, rows.group, add_head, carry)

        return _over_runs(reads, own, run, start)

    dk, dv = _carefully_if_needed(loop, step, _zeros(k, v))
    dk_ref[rows.slots(own), key_head, :] = (dk * rows.options.scale).astype(dk_ref.dtype)
    dv_ref[rows.slots(own), key_head, :] = dv.astype(dv_ref.dtype)


def _forward(options: KernelOptions, inputs: Inputs) -> Arrays:
    q, k, v = inputs[:3]
    rows = _Rows(options, inputs)
    padded = [rows.pad(x) for x in (q, k, v)]
    tokens, heads, _ = padded[0].shape
    results = ((tokens, heads, padded[2].shape[-1]), q.dtype), ((heads, tokens), jnp.float32)
    out, logsumexp = rows.launch(_out, padded, results)
    logsumexp = rows.trim(logsumexp.T[..., None], (*q.shape[:-1], 1))[..., 0]
    return rows.trim(out, (*q.shape[:-1], v.shape[-1])), logsumexp


def _backward(
    options: KernelOptions, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    q, k, v = inputs[:3]
    rows = _Rows(options, inputs)
    d_totals = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    totals = [rows.join(x.reshape(*q.shape[:2], -1)).T for x in (logsumexp, d_totals)]
    padded = [*map(rows.pad, (q, k, v, d_out)), *totals]
    results = [(x.shape, x.dtype) for x in padded[:3]]
    (dq,) = rows.launch(_dq, padded, results[:1])
    dk, dv = rows.launch(_dkv, padded, results[1:], by_key=True)
    return rows.trim(dq, q.shape), rows.trim(dk, k.shape), rows.trim(dv, v.shape)


KERNEL = Kernel(_forward, _backward)
