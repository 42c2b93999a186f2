"""Getting jaxpack's plan for a tensor. Only the mask goes out, and only the plan comes back."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Literal, get_args

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from jaxpack._core import masks
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_choice, raise_first
from jaxpack._core.masks import Capacity
from jaxpack._core.planner import Planner, Slots
from jaxpack._core.runs import find_runs
from jaxpack._core.runtime.forks import forked_after_jax_started
from jaxpack._core.sizes import INT32_MAX, power_of_two, round_up
from torch_bridge._interop.exchange import adopt, from_host, reachable, share, to_host
from torch_bridge._interop.operators import opaque, unknown_size
from torch_bridge._ops.attention.known_ids import remember

Route = Literal["numpy", "jit"]

_ROUTE: ContextVar[Route] = ContextVar("torch_bridge.planning", default="numpy")
RowField = Literal["seqlens", "cu_seqlens", "cu_seqlens_padded"]
SlotField = Literal["indices", "sources", "segment_ids", "positions", "aligned_positions"]
Field = RowField | SlotField | Literal["filler_slots"]
"""The parts of a `Planner`. They go by name, since an operator takes no functions."""

_PER_ROW = get_args(RowField)
_PER_SLOT = get_args(SlotField)
_INT64 = ("indices", "filler_slots")


@contextlib.contextmanager
def planning(route: Route) -> Iterator[None]:
    """Choose where the bridge runs jaxpack's planner, for this thread or task, inside the block.

    Both routes give the same plan. A forked worker always uses NumPy, since JAX would hang there.

    >>> from torch_bridge import plan
    >>> with planning("jit"):
    ...     plan(torch.tensor([[0, 1], [1, 1]])).indices
    tensor([1, 2, 3])

    Args:
        route: `"numpy"`, the default, plans on the host and never starts JAX. `"jit"` hands the
            mask to the jitted planner by DLPack, on its own device if JAX has that, or on the CPU.

    Returns:
        A context manager. Blocks may be nested.

    Raises:
        ValueError: if `route` is neither of the two.
    """
    check_choice("route", route, get_args(Route))
    token = _ROUTE.set(route)
    try:
        yield
    finally:
        _ROUTE.reset(token)


def uses_jit() -> bool:
    return _ROUTE.get() == "jit" and not forked_after_jax_started() and get_worker_info() is None


def planned(
    name: str, mask: Tensor, fields: Sequence[Field], align: int = 1, capacity: Capacity = None
) -> list[Tensor]:
    """These `fields` of the mask's plan, at their exact sizes, on the mask's device."""
    masks.check_grid(name, mask.shape, align)
    return _plan(name, mask, " ".join(fields), align, *as_sizes(capacity))


def as_sizes(capacity: Capacity) -> tuple[list[int], bool]:
    """A capacity as an operator can take it: its sizes, and whether they are buckets."""
    if isinstance(capacity, Buckets):
        return list(capacity.sizes), True
    return [] if capacity is None else [masks.fixed_capacity(capacity)], False


def from_sizes(sizes: list[int], is_buckets: bool) -> Capacity:
    return Buckets(sizes) if is_buckets else next(iter(sizes), None)


def _plan_shapes(
    name: str, mask: Tensor, fields: str, align: int, sizes: list[int], is_buckets: bool
) -> list[Tensor]:
    slots = sizes[0] if len(sizes) == 1 else unknown_size()

    def size(field: str) -> int | torch.SymInt:
        if field in _PER_ROW:
            return mask.shape[0] + (field != "seqlens")
        return slots if field in _PER_SLOT else unknown_size()

    return [mask.new_empty(size(field), dtype=_dtype(field)) for field in fields.split()]


@opaque(
    "plan",
    "(str name, Tensor mask, str fields, SymInt align, SymInt[] sizes, bool is_buckets)",
    _plan_shapes,
)
def _plan(
    name: str, mask: Tensor, fields: str, align: int, sizes: list[int], is_buckets: bool
) -> list[Tensor]:
    names = fields.split()
    route = _under_jit if uses_jit() else _on_host
    parts, slots = route(name, mask, names, align, from_sizes(sizes, is_buckets))
    if "segment_ids" in parts and mask.is_cuda:
        remember(parts["segment_ids"], slots.segment_ids)
    return [parts[field] for field in names]


def _on_host(
    name: str, mask: Tensor, fields: list[str], align: int, capacity: Capacity
) -> tuple[dict[str, Tensor], Slots[np.ndarray]]:
    planner = host_planner(name, mask, align, capacity)
    return _uploaded(planner, fields, mask), planner


def host_planner(
    name: str, mask: Tensor, align: int, capacity: Capacity = None
) -> Planner[np.ndarray]:
    real = real_tokens(name, mask)
    seqlens = masks.row_lengths(real)
    return Planner(real, seqlens, masks.choose_capacity(seqlens, align, capacity), align)


def _under_jit(
    name: str, mask: Tensor, fields: list[str], align: int, capacity: Capacity
) -> tuple[dict[str, Tensor], Slots[np.ndarray]]:
    """JAX works out the fields that have a value for each slot. The rest need only the lengths."""
    values = reachable(mask, allow_host_copy=True)
    real = values.bool()
    # Exact shapes need one wait for the device. The mask's faults ride along with the lengths.
    seqlens, faults = to_host(torch.stack([real.sum(1), (real != values).sum(1)]).int())
    if faults.any():
        raise_first(masks.mask_faults(name, to_host(values)))
    slots = Slots(seqlens.copy(), masks.choose_capacity(seqlens, align, capacity), align)
    per_slot = _in_buckets(real, tuple(x for x in fields if x in _PER_SLOT), align, slots.capacity)
    parts = {field: part.to(mask.device) for field, part in per_slot.items()}
    return parts | _uploaded(slots, [x for x in fields if x not in parts], mask), slots


def _uploaded(slots: Slots[np.ndarray], fields: list[str], like: Tensor) -> dict[str, Tensor]:
    parts = {}
    for field in fields:
        dtype = np.int64 if field in _INT64 else np.int32
        parts[field] = from_host(getattr(slots, field).astype(dtype, copy=False), like)
    return parts


def _in_buckets(real: Tensor, fields: tuple[str, ...], align: int, size: int) -> dict[str, Tensor]:
    """Every size goes to a bucket: a torch user's change each step, and compiling is slow."""
    rows, columns = real.shape
    batch, width, capacity = map(power_of_two, (rows, columns, size))
    if max(batch * round_up(width, align), capacity + align) >= INT32_MAX:
        batch = rows
        width = columns
        capacity = size
    widened = share(torch.nn.functional.pad(real, (0, width - columns, 0, batch - rows)))
    parts = _jitted(widened, np.int32(rows), np.int32(columns), fields, align, capacity)
    return {field: adopt(parts[field])[:size].to(_dtype(field)) for field in fields}


@jax.jit(static_argnums=(3, 4, 5))
def _jitted(
    real: jax.Array,
    rows: jax.Array,
    columns: jax.Array,
    fields: tuple[str, ...],
    align: int,
    capacity: int,
) -> dict[str, jax.Array]:
    """`real` was widened from `(rows, columns)`, and the indices point into that smaller grid."""
    runs = find_runs(real)
    planner = Planner(real, runs.lengths, capacity, align, runs)
    parts = {field: getattr(planner, field) for field in fields}
    for field in parts.keys() & {"indices", "sources"}:
        row, column = divmod(parts[field], max(real.shape[1], 1))
        parts[field] = jax.numpy.minimum(row * columns + column, rows * columns)
    return parts


def real_tokens(name: str, mask: Tensor) -> np.ndarray:
    """The mask on the host, as booleans, if it holds only 0 and 1."""
    values = to_host(mask)
    if values.dtype == np.bool_:
        return values
    raise_first(masks.mask_faults(name, values))
    return values.astype(np.bool_)


def _dtype(field: str) -> torch.dtype:
    return torch.int64 if field in _INT64 else torch.int32
