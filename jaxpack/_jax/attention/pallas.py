"""Flash attention for NVIDIA GPUs, in Pallas on Triton, that skips the tiles of other segments.

It serves the calls that cuDNN cannot, such as float32, on the releases of JAX that have Triton.
Each program here owns one tile of one head, and loops over the tiles that share a segment with it.
All rows go in one launch, and nothing masks the inputs before it. JAX's own `mha` visits the tiles
of every segment, and has no windows or grouped heads.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpack._core.arrays import Shape
from jaxpack._core.attention import Window, in_window
from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import fused
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, Options

EXTRAS = ("a window to the right",)
MAX_HEAD_BYTES = 512
"""Tiles of wider heads do not fit in the shared memory of every supported card."""
Types = Sequence[tuple[Shape, DTypeLike]]
Ranges = tuple[jax.Ref, jax.Ref]
"""For each tile, the first tile that it reads, and how many."""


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

    def __init__(self, options: Options, inputs: Inputs) -> None:
        q = inputs.q
        v = inputs.v
        self.window = inputs.mask.window
        self.options = options
        self.rows, self.tokens, _, self.group, _ = q.shape
        is_narrow = q.dtype != jnp.float32 and max(q.shape[-1], v.shape[-1]) <= 128
        self.tile = 64 if is_narrow else 32
        self.ids = self.join(jax.vmap(fused.int32_ids)(inputs.mask.ids))
        self.precision = fused.matmul_precision(options.precision, q.dtype)

    def join(self, x: Array) -> Array:
        """From `(rows, tokens, ...)` to one axis of whole tiles."""
        return jax.vmap(lambda row: fused.pad_tokens(row, self.tile))(x).reshape(-1, *x.shape[2:])

    def pad(self, x: Array) -> Array:
        """To `(all tokens, heads, dim)`."""
        x = self.join(x.reshape(self.rows, self.tokens, -1, x.shape[-1]))
        return jnp.pad(
            x, [(0, 0), (0, 0), (0, max(16, pl.next_power_of_2(x.shape[2])) - x.shape[2])]
        )

    def trim(self, x: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `pad`."""
        return x.reshape(self.rows, -1, *x.shape[1:])[:, : self.tokens, :, : shape[-1]].reshape(
            shape
        )

    def launch(
        self, kernel: Callable[..., None], window: Window, inputs: list[Array], results: Types
    ) -> Arrays:
        """Run `kernel` once for each tile and head of its first result."""
        by_row = jax.vmap(lambda ids: fused.tile_ranges(ids, self.tile, *window))
        first, count = by_row(self.ids.reshape(self.rows, -1))
        first += first.shape[1] * jnp.arange(self.rows, dtype=jnp.int32)[:, None]
        call = pl.pallas_call(
            functools.partial(kernel, self),
            out_shape=[jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results],
            grid=(first.size, results[0][0][1]),
            compiler_params=compat.pallas_triton().CompilerParams(num_warps=4, num_stages=2),
            name=f"segment_attention{kernel.__name__}",
        )
        with fused.plain_types():
            return call((first.ravel(), count.ravel()), self.ids, *inputs)

    def slots(self, tile: Array) -> slice | pl.Slice:
        return pl.ds(tile * self.tile, self.tile)

    def over_tiles(
        self, ranges: Ranges, own: Array, step: Callable[..., Arrays], carry: Arrays
    ) -> Arrays:
        first, count = (ref[own] for ref in ranges)
        return lax.fori_loop(first, first + count, step, carry)

    def dot(self, a: Array, b: Array) -> Array:
        return jnp.dot(
            a.astype(b.dtype), b, precision=self.precision, preferred_element_type=jnp.float32
        )

    def seen(self, ids: jax.Ref, query_tile: Array, key_tile: Array, axis: int) -> Array:
        """Who sees whom in a tile of scores whose queries lie along `axis`. Filler sees nobody."""
        offsets = jnp.arange(self.tile, dtype=jnp.int32)
        (query_ids, queries), (key_ids, keys) = (
            [jnp.expand_dims(x, other) for x in (ids[self.slots(tile)], tile * self.tile + offsets)]
            for tile, other in ((query_tile, 1 - axis), (key_tile, axis))
        )
        is_near = in_window(queries, keys, *self.window)
        return (query_ids == key_ids) & (query_ids != 0) & is_near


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


def _out(rows: _Rows, ranges: Ranges, ids: jax.Ref, *refs: jax.Ref) -> None:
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
        scores = jnp.where(rows.seen(ids, own, tile, axis=0), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(1))
        weights = jnp.exp(scores - new_top[:, None])
        decay = jnp.exp(top - new_top)
        out = out * decay[:, None] + rows.dot(weights, _without_nan(v, is_careful))
        return out, new_top, total * decay + weights.sum(1)

    top = jnp.full(rows.tile, jnp.finfo(jnp.float32).min)
    start = jnp.zeros((rows.tile, v_ref.shape[-1]), jnp.float32), top, jnp.zeros_like(top)
    loop = functools.partial(rows.over_tiles, ranges, own)
    out, top, total = _carefully_if_needed(loop, step, start)
    is_filler = total == 0
    total = jnp.where(is_filler, 1.0, total)
    out_ref[rows.slots(own), head, :] = (out / total[:, None]).astype(out_ref.dtype)
    logsumexp_ref[head, rows.slots(own)] = jnp.where(is_filler, 0.0, top + jnp.log(total))


def _dq(rows: _Rows, ranges: Ranges, ids: jax.Ref, *refs: jax.Ref) -> None:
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
        d_scores = jnp.where(rows.seen(ids, own, tile, axis=0), d_scores, 0.0)
        return (carry[0] + rows.dot(d_scores, _without_nan(k, is_careful)),)

    (dq,) = _carefully_if_needed(functools.partial(rows.over_tiles, ranges, own), step, _zeros(q))
    dq_ref[rows.slots(own), head, :] = (dq * rows.options.scale).astype(dq_ref.dtype)


def _dkv(rows: _Rows, ranges: Ranges, ids: jax.Ref, *refs: jax.Ref) -> None:
    q_ref, k_ref, v_ref, d_out_ref, *totals_refs, dk_ref, dv_ref = refs
    own = pl.program_id(0)
    key_head = pl.program_id(1)
    k, v = (ref[rows.slots(own), key_head, :] for ref in (k_ref, v_ref))

    def step(is_careful: bool, head: Array, tile: Array, carry: Arrays) -> Arrays:
        dk, dv = carry
        q, d_out = (ref[rows.slots(tile), head, :] for ref in (q_ref, d_out_ref))
        logsumexp, d_total = (ref[head, rows.slots(tile)][None] for ref in totals_refs)
        seen = rows.seen(ids, tile, own, axis=1)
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
        def add_head(i: Array, carry: Arrays) -> Arrays:
            one_head = functools.partial(step, key_head * rows.group + i)
            return rows.over_tiles(ranges, own, one_head, carry)

        return lax.fori_loop(0, rows.group, add_head, start)

    dk, dv = _carefully_if_needed(loop, step, _zeros(k, v))
    dk_ref[rows.slots(own), key_head, :] = (dk * rows.options.scale).astype(dk_ref.dtype)
    dv_ref[rows.slots(own), key_head, :] = dv.astype(dv_ref.dtype)


def _forward(options: Options, inputs: Inputs) -> Arrays:
    q, k, v = inputs[:3]
    rows = _Rows(options, inputs)
    padded = [rows.pad(x) for x in (q, k, v)]
    tokens, heads, _ = padded[0].shape
    results = ((tokens, heads, padded[2].shape[-1]), q.dtype), ((heads, tokens), jnp.float32)
    out, logsumexp = rows.launch(_out, rows.window, padded, results)
    logsumexp = rows.trim(logsumexp.T[..., None], (*q.shape[:-1], 1))[..., 0]
    return rows.trim(out, (*q.shape[:-1], v.shape[-1])), logsumexp


def _backward(
    options: Options, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    q, k, v = inputs[:3]
    rows = _Rows(options, inputs)
    d_totals = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    totals = [rows.join(x.reshape(*q.shape[:2], -1)).T for x in (logsumexp, d_totals)]
    padded = [*map(rows.pad, (q, k, v, d_out)), *totals]
    results = [(x.shape, x.dtype) for x in padded[:3]]
    (dq,) = rows.launch(_dq, rows.window, padded, results[:1])
    dk, dv = rows.launch(_dkv, (rows.window[1], rows.window[0]), padded, results[1:])
    return rows.trim(dq, q.shape), rows.trim(dk, k.shape), rows.trim(dv, v.shape)


KERNEL = Kernel(_forward, _backward)
