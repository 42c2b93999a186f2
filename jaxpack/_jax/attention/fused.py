"""What the fused kernels share. Those in Pallas read whole tiles, and compare int32 ids."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat

ANY_MASK = ("branches", "key_segment_ids", "block_ids", "a window to the right", "a traced window")
"""The extras of a kernel that asks `Mask.sees` about each tile."""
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


def in_tiles(mask: Mask[Array], tile: int) -> Mask[Array]:
    """One row's mask in int32, with filler up to a whole number of tiles."""
    narrow: dict[str, Any] = {}
    # Ids that are compared with each other are narrowed together.
    for names in (("ids", "key_ids", "last_ids"), ("block_ids",)):
        if given := {name: x for name in names if (x := getattr(mask, name)) is not None}:
            ids = _int32_ids(jnp.concatenate(list(given.values())))
            ends = list(itertools.accumulate(map(len, given.values())))
            narrow.update(zip(given, jnp.split(ids, ends[:-1]), strict=True))
    mask = dataclasses.replace(mask, **narrow)
    return jax.tree.map(lambda x: pad_tokens(x.astype(jnp.int32), tile), mask)


def _int32_ids(ids: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
    """The same segments and filler. Wider ids are ranked, since narrowing could merge two."""
    if ids.dtype.itemsize > 4:
        ids = jnp.where(ids == 0, 0, jnp.searchsorted(jnp.sort(ids), ids) + 1)
    return ids.astype(jnp.int32)
