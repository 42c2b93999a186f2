"""Getting jaxpack's plan for a mask tensor. Only the mask goes out, and only the plan comes back."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from jaxpack._buckets import Buckets
from jaxpack._faults import raise_first
from jaxpack._forks import is_stranded
from jaxpack._masks import (
    Capacity,
    Rows,
    check_grid,
    choose_capacity,
    fixed_capacity,
    mask_faults,
    measure,
)
from jaxpack._planner import Planner
from jaxpack._primitives import true_indices
from jaxpack._sizes import INT32_MAX, power_of_two, round_up
from torch_bridge._exchange import adopt, from_host, jax_cpu, jax_shares, share, to_host
from torch_bridge._opaque import opaque, unknown_size

# On the host, a smaller mask is planned by the same code on NumPy before jit has dispatched.
JIT_FROM = 1 << 14

_PER_ROW = {"seqlens": 0, "cu_seqlens": 1, "cu_seqlens_padded": 1}


def planned(
    name: str, mask: Tensor, fields: str, align: int = 1, capacity: Capacity = None
) -> list[Tensor]:
    """The space-separated `fields` of a `Planner`, at their exact sizes, on the mask's device."""
    check_grid(name, mask.shape, align)
    if capacity is None:
        return _plan(name, mask, fields, align, [], False)
    if isinstance(capacity, Buckets):
        return _plan(name, mask, fields, align, list(capacity.sizes), True)
    return _plan(name, mask, fields, align, [fixed_capacity(capacity)], False)


def _plan_shapes(
    name: str, mask: Tensor, fields: str, align: int, sizes: list[int], is_buckets: bool
) -> list[Tensor]:
    slots = sizes[0] if len(sizes) == 1 else unknown_size()
    return [
        mask.new_empty(_size(field, mask.shape[0], slots), dtype=_dtype(field))
        for field in fields.split()
    ]


@opaque(_plan_shapes)
def _plan(
    name: str, mask: Tensor, fields: str, align: int, sizes: list[int], is_buckets: bool
) -> list[Tensor]:
    capacity = Buckets(sizes) if is_buckets else sizes[0] if sizes else None
    names = fields.split()
    if stays_on_device(mask):
        return _plan_on_device(name, mask, names, align, capacity)
    real = real_tokens(name, mask)
    rows = measure(real)
    size = choose_capacity(rows.lengths, align, capacity)
    shape = _bucket(real.shape, align, size) if real.size >= JIT_FROM and _may_jit() else None
    if shape is None:
        planner = Planner(real, rows, align, size)
        return [from_host(_typed(field, getattr(planner, field)), mask) for field in names]
    widened = real
    if shape != real.shape:
        widened = np.zeros(shape, bool)
        widened[: real.shape[0], : real.shape[1]] = real
    on_cpu = jax.default_backend() == "cpu"
    with contextlib.nullcontext() if on_cpu else jax.default_device(jax_cpu()):
        return _plan_jitted(widened, mask, names, align, size)


def _plan_on_device(
    name: str, mask: Tensor, names: list[str], align: int, capacity: Capacity
) -> list[Tensor]:
    real = mask.bool()
    # Exact shapes need one wait for the device. The mask's faults ride along with the lengths.
    counts = to_host(torch.stack([real.sum(1), (real != mask).sum(1)]))
    if counts[1].any():
        raise_first(mask_faults(name, to_host(mask)))
    size = choose_capacity(counts[0], align, capacity)
    batch, width = _bucket(mask.shape, align, size) or mask.shape
    widened = torch.nn.functional.pad(real, (0, width - mask.shape[1], 0, batch - mask.shape[0]))
    return _plan_jitted(share(widened), mask, names, align, size)


def _plan_jitted(
    widened: Any, mask: Tensor, names: list[str], align: int, size: int
) -> list[Tensor]:
    grid = np.array(mask.shape, np.int32)
    parts = _fields(widened, grid, tuple(names), align, min(power_of_two(size), INT32_MAX - align))
    return [
        adopt(part)[: _size(field, mask.shape[0], size)].to(mask.device, _dtype(field))
        for field, part in zip(names, parts, strict=True)
    ]


@jax.jit(static_argnums=(2, 3, 4))
def _fields(real: jax.Array, grid: jax.Array, names: Any, align: int, capacity: int) -> list[Any]:
    rows: Rows = measure(real)
    planner = Planner(real, rows, align, capacity, grid)
    return [jnp.asarray(getattr(planner, field), jnp.int32) for field in names]


def real_tokens(name: str, mask: Tensor) -> np.ndarray:
    """The mask on the host, as booleans, if it holds only 0 and 1."""
    values = to_host(mask)
    if values.dtype == np.bool_:
        return values
    raise_first(mask_faults(name, values))
    return values.astype(np.bool_)


def stays_on_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _may_jit() and jax_shares(tensor.device.type)


def _may_jit() -> bool:
    return not is_stranded() and get_worker_info() is None


def _bucket(shape: Any, align: int, size: int) -> tuple[int, int] | None:
    """A torch user's shapes change every step, and a compilation costs hundreds of calls."""
    batch, width = power_of_two(shape[0]), power_of_two(shape[1])
    fits = max(batch * round_up(width, align), 2 * size) < INT32_MAX
    return (batch, width) if fits else None


def _size(field: str, batch: int, slots: int) -> int:
    return batch + _PER_ROW[field] if field in _PER_ROW else slots


def _dtype(field: str) -> torch.dtype:
    return torch.int64 if field == "indices" else torch.int32


def _typed(field: str, values: np.ndarray) -> np.ndarray:
    return values.astype(np.int64 if field == "indices" else np.int32, copy=False)


@opaque(
    lambda indices, filler: [
        torch.empty_like(indices),
        indices.new_empty(unknown_size(), dtype=torch.int64),
    ]
)
def split_filler(indices: Tensor, filler: int) -> list[Tensor]:
    """Indices that are all safe to read, and the slots that held the `filler` index."""
    if stays_on_device(indices):
        blank = (indices == filler).nonzero()[:, 0]
    else:
        is_filler = to_host(indices) == filler
        blank = from_host(true_indices(is_filler, np.count_nonzero(is_filler)), indices)
    return [indices.index_fill(0, blank, 0), blank]
