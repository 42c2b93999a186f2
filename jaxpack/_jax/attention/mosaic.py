"""Flash attention for TPUs, in Pallas on Mosaic, for the masks that JAX's splash cannot express.

Splash knows a key only by its slot and its segment, which is too little for a tree or a block.
These kernels ask `Mask.sees`. They take one row as `splash.py` lays it out: `(heads, tokens, dim)`
in whole tiles, with q already scaled. The keys lie in the queries' own buffer.

A program owns one tile, whose tokens run down the scores, and each step of the grid brings it one
of the tiles that it reads. A TPU has no vectors of one axis, so a number for each token is repeated
over the lanes for the own tile, and over the sublanes for the other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from jaxpack._core.attention import Mask
from jaxpack._jax.arrays import Arrays

LANES = 128
SUBLANES = 8
Table = tuple[Array, Array]
"""What `Reads.listed` gives."""


class MosaicCall(NamedTuple):
    mask: Mask[Array]
    tile: int
    soft_cap: float | None


def _down(x: Array) -> Array:
    return jnp.broadcast_to(x[..., None], (*x.shape, LANES))


def _across(x: Array) -> Array:
    return jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], SUBLANES, x.shape[-1]))


def _widened(x: Array, width: int) -> Array:
    """`width` columns of what `_down` gives. Whole registers repeat, so no lane has to move."""
    return jnp.tile(x, (1, -(-width // LANES)))[:, :width]


def _dot(a: Array, b: Array, axis_of_b: int) -> Array:
    axes = ((1,), (axis_of_b,)), ((), ())
    return lax.dot_general(a.astype(b.dtype), b, axes, preferred_element_type=jnp.float32)


class _Scores(NamedTuple):
    masked: Array
    slope: Array | float
    """The derivative of the soft cap."""


def _scores(
    call: MosaicCall, by_key: bool, masks: Any, tiles: Arrays, own: Array, other: Array
) -> _Scores:
    """`masks` are the refs of the mask's arrays, down and across. `tiles` number the two tiles."""
    shape = call.tile, call.tile
    # Mosaic broadcasts integers more freely than booleans, so they are compared at full size.
    sides = [
        lambda i: _widened(masks[0][i][...], call.tile),
        lambda i: jnp.broadcast_to(masks[1][i][:1, :], shape),
    ]
    slots = [tiles[i] * call.tile + lax.broadcasted_iota(jnp.int32, shape, i) for i in (0, 1)]
    # Each array has two refs, so `sees` gets its number, by which each side finds its own.
    numbered = jax.tree.unflatten(jax.tree.structure(call.mask), range(len(masks[0])))
    query, key = (1, 0) if by_key else (0, 1)
    seen = numbered.sees(sides[query], sides[key], slots[query], slots[key])
    scores = _dot(own, other, 1)
    if call.soft_cap is None:
        return _Scores(jnp.where(seen, scores, -jnp.inf), 1.0)
    shares = jnp.tanh(scores / call.soft_cap)
    return _Scores(jnp.where(seen, shares * call.soft_cap, -jnp.inf), 1 - shares * shares)


class _Pass(NamedTuple):
    """A kernel, whose sums stay in fast memory while the tiles that it reads go by."""

    name: str
    starts: Sequence[tuple[int, float]]
    """The width of each sum, and its first value."""
    step: Callable[..., Arrays]
    """From the function for the scores, the blocks of the inputs and the sums, to the next sums."""
    finish: Callable[..., Arrays] = lambda *sums: sums
    by_key: bool = False


def _launch(
    call: MosaicCall,
    kernel: _Pass,
    table: Table,
    own: Arrays,
    others: Arrays,
    totals: Arrays,
    results: Sequence[jax.ShapeDtypeStruct],
) -> Arrays:
    """`own` and `results` are cut by the own tile, and `others` and `totals` by the one it reads.

    The grid is over the own heads, the own tiles, the heads that each reads, and their tiles.
    """
    listed, counts = table
    tiles, width = listed.shape
    tile = call.tile
    heads = len(own[0])
    other_heads = len(others[0])
    group = other_heads // heads if kernel.by_key else 1

    def place(head: Array, i: Array, member: Array, step: Array, listed: Any, _: Any) -> Arrays:
        other = head * group + member if kernel.by_key else lax.div(head, heads // other_heads)
        return head, i, other, listed[i * width + step]

    def block(shape: tuple[int | None, ...], pick: Callable[..., Any]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *indices: pick(*place(*indices)))

    def own_block(x: Any) -> pl.BlockSpec:
        return block((None, tile, x.shape[-1]), lambda head, i, _, __: (head, i, 0))

    def program(listed: Any, counts: Any, masks: Any, inputs: Any, *refs: Any) -> None:
        outputs = refs[: len(results)]
        sums = refs[len(results) :]
        i, member, step = map(pl.program_id, (1, 2, 3))

        @pl.when((member == 0) & (step == 0))
        def _start() -> None:
            for ref, (_, value) in zip(sums, kernel.starts, strict=True):
                ref[...] = jnp.full(ref.shape, value, ref.dtype)

        @pl.when(step < counts[i])
        def _add() -> None:
            pair = i, listed[i * width + step]
            scores = functools.partial(_scores, call, kernel.by_key, masks, pair)
            found = kernel.step(scores, *(ref[...] for ref in (*inputs, *sums)))
            for ref, x in zip(sums, found, strict=True):
                ref[...] = x

        @pl.when((member == group - 1) & (step == pl.num_programs(3) - 1))
        def _finish() -> None:
            for ref, x in zip(outputs, kernel.finish(*(ref[...] for ref in sums)), strict=True):
                ref[...] = x.astype(ref.dtype)

    leaves = jax.tree.leaves(call.mask)
    mask_blocks = (
        [block((tile, LANES), lambda _, i, __, j: (i, 0)) for _ in leaves],
        [block((SUBLANES, tile), lambda _, i, __, j: (0, j)) for _ in leaves],
    )
    blocks = (
        *map(own_block, own),
        *(block((None, tile, x.shape[-1]), lambda _, i, head, j: (head, j, 0)) for x in others),
        *(block((None, SUBLANES, tile), lambda _, i, head, j: (head, 0, j)) for _ in totals),
    )
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(heads, tiles, group, jnp.maximum(counts.max(), 1)),
        in_specs=[mask_blocks, blocks],
        out_specs=[own_block(x) for x in results],
        scratch_shapes=[pltpu.VMEM((tile, n), jnp.float32) for n, _ in kernel.starts],
    )
    order: Any = ("parallel", "arbitrary", "arbitrary", "arbitrary")
    launch = pl.pallas_call(
        program,
        out_shape=list(results),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=order),
        name=f"segment_attention_{kernel.name}",
    )
    masks = [_down(x) for x in leaves], [_across(x) for x in leaves]
    return tuple(launch(listed.ravel(), counts, masks, (*own, *others, *map(_across, totals))))


def _like(x: Array, dim: int | None = None, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], dim or x.shape[-1]), dtype or x.dtype)


def forward(call: MosaicCall, by_query: Table, q: Array, k: Array, v: Array) -> Arrays:
    """The output and the logsumexp. A query that sees no key gets NaN and `-inf`."""

    def step(scores_of: Callable[..., _Scores], *blocks: Array) -> Arrays:
        q, k, v, out, top, total = blocks
        scores = scores_of(q, k).masked
        new_top = jnp.maximum(top, scores.max(1, keepdims=True))
        weights = jnp.exp(scores - _widened(new_top, call.tile))
        decay = jnp.exp(top - new_top)
        out = out * _widened(decay, out.shape[1]) + _dot(weights, v, 0)
        return out, new_top, total * decay + weights.sum(1, keepdims=True)

    def finish(out: Array, top: Array, total: Array) -> Arrays:
        return out / _widened(total, out.shape[1]), top + jnp.log(total)

    starts = (v.shape[-1], 0.0), (LANES, float(jnp.finfo(jnp.float32).min)), (LANES, 0.0)
    results = _like(q, v.shape[-1]), _like(q, LANES, jnp.float32)
    kernel = _Pass("out", starts, step, finish)
    out, logsumexp = _launch(call, kernel, by_query, (q,), (k, v), (), results)
    return out, logsumexp[..., 0]


def backward(call: MosaicCall, by_query: Table, by_key: Table, *arrays: Array) -> Arrays:
    """dq, dk and dv."""
    q, k, v, out, logsumexp, d_out = arrays
    totals = logsumexp, (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)

    def add_to_dq(scores_of: Callable[..., _Scores], *blocks: Array) -> Arrays:
        q, d_out, logsumexp, d_total, k, v, dq = blocks
        scores, slope = scores_of(q, k)
        weights = jnp.exp(scores - _widened(logsumexp, call.tile))
        d_scores = weights * (_dot(d_out, v, 1) - _widened(d_total, call.tile)) * slope
        return (dq + _dot(d_scores, k, 0),)

    def add_to_dkv(scores_of: Callable[..., _Scores], *blocks: Array) -> Arrays:
        k, v, q, d_out, logsumexp, d_total, dk, dv = blocks
        scores, slope = scores_of(k, q)
        weights = jnp.exp(scores - logsumexp[:1, :])
        d_scores = weights * (_dot(v, d_out, 1) - d_total[:1, :]) * slope
        return dk + _dot(d_scores, q, 0), dv + _dot(weights, d_out, 0)

    starts = (k.shape[-1], 0.0), (v.shape[-1], 0.0)
    kernel = _Pass("dq", starts[:1], add_to_dq)
    dq = _launch(call, kernel, by_query, (q, d_out, *map(_down, totals)), (k, v), (), [_like(q)])
    kernel = _Pass("dkv", starts, add_to_dkv, by_key=True)
    return *dq, *_launch(call, kernel, by_key, (k, v), (q, d_out), totals, [_like(k), _like(v)])
