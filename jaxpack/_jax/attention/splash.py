"""JAX's splash attention for TPUs, made to skip the tiles of other segments.

Given segment ids, splash only masks, and its dynamic masks are `(tokens, tokens)` arrays. But it
reads the tiles to visit from a small table at run time, so the table is built here from the ids.
Up to four sizes of table are compiled, and a row's longest segment picks one. Segments much shorter
than a tile share one. Splash scales q in its own dtype, which rounds bfloat16 once more.

The masks that splash cannot express go to the kernels in `mosaic.py`, with the same tiles.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array

from jaxpack._core.attention import in_window
from jaxpack._core.runtime import compat
from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import fused, mosaic
from jaxpack._jax.attention.filler import row_by_row
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions
from jaxpack._jax.attention.mosaic import LANES, Table
from jaxpack._jax.attention.ranges import reads_of

EXTRAS = (*fused.ANY_MASK, "soft_cap")
LARGEST_TILE = 512
MAX_DIM = 256
MAX_TILES = 256
"""The widest table has `tiles ** 2` entries, and must fit in scalar memory."""

_TILE_NAMES = ("q", "kv", "q_dq", "kv_dq", "q_dkv", "kv_dkv")


def why_unsupported(q: Array, v: Array) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"takes bfloat16 or float32, got {q.dtype}"
    if (dim := max(q.shape[-1], v.shape[-1])) > MAX_DIM:
        return f"takes a head dim up to {MAX_DIM}, got {dim}"
    if (tokens := max(q.shape[1], v.shape[1])) > (limit := MAX_TILES * largest_tile(q, v)):
        return f"takes up to {limit} tokens in a row, got {tokens}"
    for device in fused.local_devices("tpu"):
        if device.device_kind in ("TPU v2", "TPU v3"):
            return f"needs TPU v4 or later, got {device.device_kind}"
    return None


def largest_tile(q: Array, v: Array) -> int:
    """Whole tiles of float32 heads past 128 would nearly fill the 16 MiB that a kernel may use.

    No `vmem_limit_bytes` can raise that on a TPU v4, which has no more.
    """
    head_bytes = max(q.shape[-1], v.shape[-1]) * q.dtype.itemsize
    return LARGEST_TILE if head_bytes <= 512 else max(LARGEST_TILE // 2, LANES)


def table_widths(tiles: int) -> list[int]:
    """A skipped entry still costs a step of the grid, so a row runs on the narrowest that fits."""
    return [*(4**n for n in range(1, tiles.bit_length()) if 4**n < tiles), tiles]


class _Row:
    """One row as splash takes it: whole tiles, heads first, and q already scaled."""

    def __init__(self, options: KernelOptions, inputs: Inputs) -> None:
        q, k, v, mask, *_ = inputs
        self.options = options
        self.tile = min(largest_tile(q, v), round_up(max(len(q), len(k)), LANES))
        self.mask = fused.in_tiles(mask, self.tile)
        self.qkv = tuple(map(self.heads_first, (self.scaled(q), k, v)))
        self.ids = splash.SegmentIds(self.mask.ids, self.mask.ids_of_keys)
        self.query_tiles, self.key_tiles = (len(ids) // self.tile for ids in self.ids)
        self.reads = reads_of(self.mask, self.tile)
        self.fits_splash = all(x is None for x in (mask.last_ids, mask.block_ids, mask.lefts))
        self.call = mosaic.MosaicCall(self.mask, self.tile, options.soft_cap)
        self.has_window = mask.window != (None, None)
        is_near = functools.partial(in_window, left=mask.window[0], right=mask.window[1])
        self.precision = fused.matmul_precision(options.precision, q.dtype)
        tiles: dict[str, Any] = {f"block_{name}": self.tile for name in _TILE_NAMES}
        self.settings: dict[str, Any] = {
            "is_mqa": False,
            "block_sizes": splash.BlockSizes(**tiles),
            "mask_value": splash.DEFAULT_MASK_VALUE,
            "mask_function": is_near if self.has_window else None,
            "attn_logits_soft_cap": options.soft_cap,
            "residual_checkpoint_name": None,
            "interpret": False,
        }

    def scaled(self, x: Array) -> Array:
        return (x.astype(jnp.float32) * self.options.scale).astype(x.dtype)

    def heads_first(self, x: Array) -> Array:
        return fused.pad_tokens(x.reshape(len(x), -1, x.shape[-1]), self.tile).swapaxes(0, 1)

    def tokens_first(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.swapaxes(0, 1)[: shape[0]].reshape(shape)

    def mask_info(self, table: Table, width: int) -> MaskInfo:
        """`(1, tiles, width)`. A skipped entry names the tile before it, so nothing is fetched."""
        listed = table[0][:, :width]
        steps = jnp.arange(listed.shape[1], dtype=jnp.int32)[None]
        slots = cast(np.ndarray, jnp.arange(len(self.mask.ids), dtype=jnp.int32))
        return MaskInfo(
            data_next=listed.astype(jnp.int16)[None],
            mask_next=None,
            block_mask=(steps < table[1][:, None]).astype(jnp.int8)[None],
            partial_mask_blocks=None,
            q_sequence=slots if self.has_window else None,
        )

    def run(
        self, in_splash: Callable[..., Arrays], in_mosaic: Callable[..., Arrays], *tables: Table
    ) -> Arrays:
        """Call the one of the two that takes this mask, with `tables` in the form that it reads."""

        def at_width(width: int) -> Arrays:
            return in_splash(*(self.mask_info(table, width) for table in tables))

        with jax.default_matmul_precision(self.precision), fused.plain_types():
            if not self.fits_splash:
                return in_mosaic(*tables)
            widths = table_widths(max(listed.shape[1] for listed, _ in tables))
            needed = jnp.concatenate([counts for _, counts in tables]).max()
            too_narrow = (jnp.array(widths, jnp.int32) < needed).sum(dtype=jnp.int32)
            return lax.switch(too_narrow, [functools.partial(at_width, w) for w in widths])


def _forward(options: KernelOptions, inputs: Inputs) -> Arrays:
    row = _Row(options, inputs)

    def in_splash(table: MaskInfo) -> Arrays:
        call = splash.SplashAttentionKernel(table, None, None, save_residuals=True, **row.settings)
        out, (logsumexp,) = call(*row.qkv, row.ids)
        return out, logsumexp

    def in_mosaic(table: Table) -> Arrays:
        return mosaic.forward(row.call, table, *row.qkv)

    out, logsumexp = row.run(in_splash, in_mosaic, row.reads.listed(row.key_tiles))
    # With no key, a query divides 0 by 0, or takes the mean of the keys that splash has masked.
    is_idle = (row.mask.ids[None] == 0) | (logsumexp < splash.DEFAULT_MASK_VALUE / 2)
    out = jnp.where(is_idle[..., None], 0, out)
    logsumexp = jnp.where(is_idle, 0, logsumexp)
    heads = inputs.q.shape[:-1]
    return row.tokens_first(out, (*heads, -1)), row.tokens_first(logsumexp, heads)


def _backward(
    options: KernelOptions, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    q, k, v = inputs[:3]
    row = _Row(options, inputs)
    out, logsumexp, d_out = map(row.heads_first, (out, logsumexp[..., None], d_out))

    def in_splash(by_query: MaskInfo, by_key: Any) -> Arrays:
        by_key = by_key._replace(data_next=by_key.data_next.mT, block_mask=by_key.block_mask.mT)
        saved = (*row.qkv, row.ids, None, out, logsumexp[..., 0], by_query, by_key)
        return compat.splash_backward(res=saved, do=d_out, **row.settings)

    def in_mosaic(by_query: Table, by_key: Table) -> Arrays:
        return mosaic.backward(row.call, by_query, by_key, *row.qkv, out, logsumexp[..., 0], d_out)

    by_key = row.reads.reversed(row.key_tiles).listed(row.query_tiles)
    dq, dk, dv = row.run(in_splash, in_mosaic, row.reads.listed(row.key_tiles), by_key)
    return tuple(row.tokens_first(d, x.shape) for d, x in ((row.scaled(dq), q), (dk, k), (dv, v)))


KERNEL = row_by_row(Kernel(_forward, _backward))
