"""JAX's splash attention for TPUs, made to skip the tiles of other segments.

Given segment ids, splash only masks, and its dynamic masks are `(tokens, tokens)` arrays. But it
reads the tiles to visit from a small table at run time, so the table is built here from the ids.
Up to four sizes of table are compiled, and a row's longest segment picks one. Segments much shorter
than a tile share one. Splash scales q in its own dtype, which rounds bfloat16 once more.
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

from jaxpack._core.attention import Window, in_window
from jaxpack._core.runtime import compat
from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import fused
from jaxpack._jax.attention.filler import row_by_row
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, Options

EXTRAS = ("a window to the right", "soft_cap")
LANES = 128
LARGEST_TILE = 512
MAX_DIM = 256
MAX_TOKENS = 256 * LARGEST_TILE
"""The widest table has `tiles ** 2` entries, and must fit in scalar memory."""

_TILE_NAMES = ("q", "kv", "q_dq", "kv_dq", "q_dkv", "kv_dkv")


def why_unsupported(q: Array, v: Array) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"takes bfloat16 or float32, got {q.dtype}"
    if (dim := max(q.shape[-1], v.shape[-1])) > MAX_DIM:
        return f"takes a head dim up to {MAX_DIM}, got {dim}"
    if q.shape[1] > MAX_TOKENS:
        return f"takes up to {MAX_TOKENS} tokens in a row, got {q.shape[1]}"
    for device in fused.local_devices("tpu"):
        if device.device_kind in ("TPU v2", "TPU v3"):
            return f"needs TPU v4 or later, got {device.device_kind}"
    return None


def table_widths(tiles: int) -> list[int]:
    """A skipped entry still costs a step of the grid, so a row runs on the narrowest that fits."""
    return [*(4**n for n in range(1, tiles.bit_length()) if 4**n < tiles), tiles]


class _Row:
    """One row as splash takes it: whole tiles, heads first, and q already scaled."""

    def __init__(self, options: Options, inputs: Inputs) -> None:
        q, k, v, mask, *_ = inputs
        self.options = options
        self.tokens = len(q)
        self.window = mask.window
        self.tile = min(LARGEST_TILE, round_up(len(q), LANES))
        self.ids = fused.pad_tokens(fused.int32_ids(mask.ids), self.tile)
        qkv = tuple(map(self.heads_first, (self.scaled(q), k, v)))
        self.inputs = (*qkv, splash.SegmentIds(self.ids, self.ids))
        self.has_window = self.window != (None, None)
        is_near = functools.partial(in_window, left=self.window[0], right=self.window[1])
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
        return fused.pad_tokens(x.reshape(self.tokens, -1, x.shape[-1]), self.tile).swapaxes(0, 1)

    def tokens_first(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.swapaxes(0, 1)[: self.tokens].reshape(shape)

    def table(self, first: Array, count: Array, width: int) -> MaskInfo:
        """`(1, tiles, width)`. A skipped entry names the tile before it, so nothing is fetched."""
        steps = jnp.arange(width, dtype=jnp.int32)[None]
        first = first[:, None]
        count = count[:, None]
        visited = first + jnp.minimum(steps, jnp.maximum(count - 1, 0))
        slots = cast(np.ndarray, jnp.arange(len(self.ids), dtype=jnp.int32))
        return MaskInfo(
            data_next=visited.astype(jnp.int16)[None],
            mask_next=None,
            block_mask=(steps < count).astype(jnp.int8)[None],
            partial_mask_blocks=None,
            q_sequence=slots if self.has_window else None,
        )

    def run(self, function: Callable[..., Arrays], *windows: Window) -> Arrays:
        """Call `function` with one table for each `(left, right)`."""
        ranges = [fused.tile_ranges(self.ids, self.tile, *window) for window in windows]
        widths = table_widths(len(self.ids) // self.tile)
        needed = jnp.stack([count for _, count in ranges]).max()

        def at_width(width: int) -> Arrays:
            return function(*(self.table(first, count, width) for first, count in ranges))

        too_narrow = (jnp.array(widths, jnp.int32) < needed).sum(dtype=jnp.int32)
        with jax.default_matmul_precision(self.precision), fused.plain_types():
            return lax.switch(too_narrow, [functools.partial(at_width, w) for w in widths])


def _forward(options: Options, inputs: Inputs) -> Arrays:
    row = _Row(options, inputs)

    def attend(table: MaskInfo) -> Arrays:
        call = splash.SplashAttentionKernel(table, None, None, save_residuals=True, **row.settings)
        out, (logsumexp,) = call(*row.inputs)
        return out, logsumexp

    out, logsumexp = row.run(attend, row.window)
    # A tile of filler visits nothing, and divides 0 by 0.
    real = row.ids[None] != 0
    out = jnp.where(real[..., None], out, 0)
    logsumexp = jnp.where(real, logsumexp, 0)
    heads = inputs.q.shape[:-1]
    return row.tokens_first(out, (*heads, -1)), row.tokens_first(logsumexp, heads)


def _backward(
    options: Options, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    q, k, v = inputs[:3]
    row = _Row(options, inputs)
    out, logsumexp, d_out = map(row.heads_first, (out, logsumexp[..., None], d_out))

    def pull(by_query: MaskInfo, by_key: Any) -> Arrays:
        by_key = by_key._replace(data_next=by_key.data_next.mT, block_mask=by_key.block_mask.mT)
        saved = (*row.inputs, None, out, logsumexp[..., 0], by_query, by_key)
        return compat.splash_backward(res=saved, do=d_out, **row.settings)

    dq, dk, dv = row.run(pull, row.window, (row.window[1], row.window[0]))
    return tuple(row.tokens_first(d, x.shape) for d, x in ((row.scaled(dq), q), (dk, k), (dv, v)))


KERNEL = row_by_row(Kernel(_forward, _backward))
