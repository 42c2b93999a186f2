"""What the fused kernels share. Those in Pallas read whole tiles, and compare int32 ids."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat
from jaxpack._jax.attention.ranges import key_ranges

_FAST = (None, Precision.DEFAULT, "default", "fastest", "bfloat16")


@contextlib.contextmanager
def plain_types() -> Iterator[None]:
    """Kernels index in 32 bits, and do not tell `shard_map` which mesh axes they vary over."""
    with jax.enable_x64(False), compat.without_varying_axes_check():
        yield


def local_devices(platform: str) -> list[jax.Device]:
    """Empty where the program is lowered for another machine."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def old_gpu() -> str | None:
    """Why no fused kernel runs on this machine's NVIDIA cards, if they are older than Ampere."""
    for device in local_devices("cuda"):
        if float(device.compute_capability) < 8:
            return f"needs compute capability 8.0 or later, got {device.compute_capability}"
    return None


def matmul_precision(asked: PrecisionLike, dtype: DTypeLike) -> str:
    """The kernels have two settings. Products of half-precision numbers are exact in either."""
    return "highest" if dtype == jnp.float32 and asked not in _FAST else "default"


def pad_tokens(x: Array, tile: int) -> Array:
    return jnp.pad(x, [(0, -len(x) % tile)] + [(0, 0)] * (x.ndim - 1))


def int32_ids(segment_ids: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
    """The same segments and filler. Wider ids are ranked, since narrowing could merge two."""
    if segment_ids.dtype.itemsize > 4:
        ranks = jnp.searchsorted(jnp.sort(segment_ids), segment_ids)
        segment_ids = jnp.where(segment_ids == 0, 0, ranks + 1)
    return segment_ids.astype(jnp.int32)


def tile_ranges(
    segment_ids: Int[Array, " tokens"], tile: int, left: int | None, right: int | None
) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"]]:
    """For each tile of queries, the first tile of keys that it reads, and how many it reads.

    With `left` and `right` swapped, these are the tiles of queries that read each tile of keys.
    """
    starts, stops = key_ranges(Mask(segment_ids, window=(left, right)), tile)
    is_filler = stops <= starts
    first = jnp.where(is_filler, jnp.arange(len(starts), dtype=jnp.int32), starts // tile)
    return first, jnp.where(is_filler, 0, (stops - 1) // tile + 1 - first)
