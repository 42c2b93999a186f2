"""Flash attention for NVIDIA GPUs, in Pallas on Triton, that skips the tiles of other segments.

JAX's own Pallas kernel only masks them, and cuDNN needs a static bound on the number of segments.
Each program here owns one tile of one head, and loops over the tiles that share a segment with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxpack._attention import fused
from jaxpack._attention.kernel import Kernel, Options
from jaxpack._boundaries import within_reach

MAX_HEAD_BYTES = 512
"""Tiles of wider heads do not fit in the shared memory of every supported card."""


def obstacle(q: Any, v: Any) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"takes bfloat16, float16 or float32, got {q.dtype}"
    limit = MAX_HEAD_BYTES // q.dtype.itemsize
    if (dim := max(q.shape[-1], v.shape[-1])) > limit:
        return f"takes a head dim up to {limit} in {q.dtype}, got {dim}"
    for device in fused.local_devices("cuda"):
        if float(device.compute_capability) < 8:
            return f"needs compute capability 8.0 or later, got {device.compute_capability}"
    return None


def _padded_dim(dim: int) -> int:
    return max(16, pl.next_power_of_2(dim))


class _Row:
    """One row in whole tiles, with each head padded to a width that Triton can multiply."""

    def __init__(self, options: Options, segment_ids: Array, q: Array, v: Array) -> None:
        self.options, (self.tokens, _, self.group, _) = options, q.shape
        is_narrow = q.dtype != jnp.float32 and max(q.shape[-1], v.shape[-1]) <= 128
        self.tile = 64 if is_narrow else 32
        self.ids = fused.pad_tokens(fused.int32_ids(segment_ids), self.tile)
        self.precision = fused.matmul_precision(options.precision, q.dtype)

    def pad(self, x: Array) -> Array:
        """To `(tokens, heads, dim)`."""
        x = fused.pad_tokens(x.reshape(self.tokens, -1, x.shape[-1]), self.tile)
        return jnp.pad(x, [(0, 0), (0, 0), (0, _padded_dim(x.shape[-1]) - x.shape[-1])])

    def trim(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x[: self.tokens, :, : shape[-1]].reshape(shape)

    def launch(self, kernel: Callable[..., None], reach: Any, inputs: Any, results: Any) -> Any:
        """Run `kernel` once for each tile and head of its first result."""
        ranges = fused.tile_ranges(self.ids, self.tile, *reach)
        call = pl.pallas_call(
            functools.partial(kernel, self),
            out_shape=[jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results],
            grid=(len(self.ids) // self.tile, results[0][0][1]),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            name=f"segment_attention{kernel.__name__}",
        )
        with fused.plain_types():
            return call(ranges, self.ids, *inputs)

    def slots(self, tile: Array) -> Any:
        return pl.ds(tile * self.tile, self.tile)

    def over_tiles(self, ranges: Any, own: Array, step: Callable[..., Any], carry: Any) -> Any:
        first, count = (ref[own] for ref in ranges)
        return lax.fori_loop(first, first + count, step, carry)

    def dot(self, a: Array, b: Array) -> Array:
        return jnp.dot(
            a.astype(b.dtype), b, precision=self.precision, preferred_element_type=jnp.float32
        )

    def mask(self, scores: Array, ids: Any, query_tile: Array, key_tile: Array, axis: int) -> Array:
        """Scale a tile of scores, whose queries lie along `axis`, and hide what they cannot see."""
        offsets = jnp.arange(self.tile, dtype=jnp.int32)
        (query_ids, queries), (key_ids, keys) = (
            [jnp.expand_dims(x, other) for x in (ids[self.slots(tile)], tile * self.tile + offsets)]
            for tile, other in ((query_tile, 1 - axis), (key_tile, axis))
        )
        reach = within_reach(queries, keys, self.options.left, self.options.right)
        return jnp.where((query_ids == key_ids) & reach, scores * self.options.scale, -jnp.inf)


def _out(row: _Row, ranges: Any, ids: Any, *refs: Any) -> None:
    q_ref, k_ref, v_ref, out_ref, log_totals_ref = refs
    own, head = pl.program_id(0), pl.program_id(1)
    key_head = lax.div(head, row.group)
    q = q_ref[row.slots(own), head, :]

    def step(tile: Array, carry: Any) -> Any:
        out, top, total = carry
        k, v = (ref[row.slots(tile), key_head, :] for ref in (k_ref, v_ref))
        scores = row.mask(row.dot(q, k.T), ids, own, tile, axis=0)
        new_top = jnp.maximum(top, scores.max(1))
        weights, decay = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        return out * decay[:, None] + row.dot(weights, v), new_top, total * decay + weights.sum(1)

    out = jnp.zeros((row.tile, v_ref.shape[-1]), jnp.float32)
    top = jnp.full(row.tile, jnp.finfo(jnp.float32).min)
    out, top, total = row.over_tiles(ranges, own, step, (out, top, jnp.zeros_like(top)))
    is_filler = total == 0
    total = jnp.where(is_filler, 1.0, total)
    out_ref[row.slots(own), head, :] = (out / total[:, None]).astype(out_ref.dtype)
    log_totals_ref[head, row.slots(own)] = jnp.where(is_filler, 0.0, top + jnp.log(total))


def _dq(row: _Row, ranges: Any, ids: Any, *refs: Any) -> None:
    q_ref, k_ref, v_ref, d_out_ref, *totals_refs, dq_ref = refs
    own, head = pl.program_id(0), pl.program_id(1)
    key_head = lax.div(head, row.group)
    q, d_out = (ref[row.slots(own), head, :] for ref in (q_ref, d_out_ref))
    log_total, d_total = (ref[head, row.slots(own)][:, None] for ref in totals_refs)

    def step(tile: Array, dq: Array) -> Array:
        k, v = (ref[row.slots(tile), key_head, :] for ref in (k_ref, v_ref))
        weights = jnp.exp(row.mask(row.dot(q, k.T), ids, own, tile, axis=0) - log_total)
        return dq + row.dot(weights * (row.dot(d_out, v.T) - d_total), k)

    dq = row.over_tiles(ranges, own, step, jnp.zeros(q.shape, jnp.float32))
    dq_ref[row.slots(own), head, :] = (dq * row.options.scale).astype(dq_ref.dtype)


def _dkv(row: _Row, ranges: Any, ids: Any, *refs: Any) -> None:
    q_ref, k_ref, v_ref, d_out_ref, *totals_refs, dk_ref, dv_ref = refs
    own, key_head = pl.program_id(0), pl.program_id(1)
    k, v = (ref[row.slots(own), key_head, :] for ref in (k_ref, v_ref))

    def step(head: Array, tile: Array, carry: Any) -> Any:
        dk, dv = carry
        q, d_out = (ref[row.slots(tile), head, :] for ref in (q_ref, d_out_ref))
        log_total, d_total = (ref[head, row.slots(tile)][None] for ref in totals_refs)
        weights = jnp.exp(row.mask(row.dot(k, q.T), ids, tile, own, axis=1) - log_total)
        d_scores = weights * (row.dot(v, d_out.T) - d_total)
        return dk + row.dot(d_scores, q), dv + row.dot(weights, d_out)

    def add_head(i: Array, carry: Any) -> Any:
        return row.over_tiles(ranges, own, functools.partial(step, key_head * row.group + i), carry)

    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    dk, dv = lax.fori_loop(0, row.group, add_head, zeros)
    dk_ref[row.slots(own), key_head, :] = (dk * row.options.scale).astype(dk_ref.dtype)
    dv_ref[row.slots(own), key_head, :] = dv.astype(dv_ref.dtype)


def _forward(options: Options, segment_ids: Array, q: Array, k: Array, v: Array) -> Any:
    row = _Row(options, segment_ids, q, v)
    inputs = [row.pad(x) for x in (q, k, v)]
    tokens, heads, _ = inputs[0].shape
    results = ((tokens, heads, inputs[2].shape[-1]), q.dtype), ((heads, tokens), jnp.float32)
    out, log_totals = row.launch(_out, (options.left, options.right), inputs, results)
    return row.trim(out, (*q.shape[:-1], v.shape[-1])), log_totals.T[: len(q)].reshape(q.shape[:-1])


def _backward(options: Options, segment_ids: Array, *arrays: Array) -> Any:
    q, k, v, out, log_totals, d_out = arrays
    row = _Row(options, segment_ids, q, v)
    d_totals = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    totals = [fused.pad_tokens(x.reshape(len(q), -1), row.tile).T for x in (log_totals, d_totals)]
    inputs = [*map(row.pad, (q, k, v, d_out)), *totals]
    results = [(x.shape, x.dtype) for x in inputs[:3]]
    (dq,) = row.launch(_dq, (options.left, options.right), inputs, results[:1])
    dk, dv = row.launch(_dkv, (options.right, options.left), inputs, results[1:])
    return row.trim(dq, q.shape), row.trim(dk, k.shape), row.trim(dv, v.shape)


KERNEL = Kernel(_forward, _backward)
