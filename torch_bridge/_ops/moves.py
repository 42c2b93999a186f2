"""Moving rows by a plan, on the tensor's own device, with operators that an NPU runs well."""

import math

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.fills import Scalar
from torch_bridge._interop import compat

# Below this many elements, taking the wide views costs more than they save.
_WIDE_FROM = 1 << 16
# From this many bytes NumPy's zeros come untouched from the system, so padding costs nothing.
_LAZY_FROM = 1 << 26
# torch has few operators for these dtypes, so their bits are moved as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take_rows(
    rows: Tensor, sources: Tensor, filler_slots: Tensor | None = None, fill: Scalar = 0
) -> Tensor:
    """`rows[sources]`, with `fill` in the slots that `filler_slots` lists."""
    if rows.dtype in _SIGNED:
        return take_rows(_signed(rows), sources, filler_slots, _wrapped(fill, rows)).view(
            rows.dtype
        )
    if not torch.compiler.is_compiling() and not rows.shape[0]:
        return torch.cat([rows, rows.new_full((sources.shape[0], *rows.shape[1:]), fill)])
    taken = rows.index_select(0, on_device_of(sources, rows))
    if filler_slots is None:
        return taken
    # On Ascend, index_fill_ can wait for the device once for each index.
    return taken.index_put_((on_device_of(filler_slots, rows),), taken.new_full((), fill))


def repeat_rows(rows: Tensor, sources: Tensor) -> Tensor:
    """`rows[sources]`, where rows may repeat. Their gradients add up in at least float32."""
    if rows.requires_grad and rows.is_floating_point() and rows.itemsize < 4:
        return take_rows(rows.float(), sources).to(rows.dtype)
    return take_rows(rows, sources)


def filled_unless(keep: Tensor, values: Tensor, fill: Scalar) -> Tensor:
    if values.dtype in _SIGNED:
        return filled_unless(keep, _signed(values), _wrapped(fill, values)).view(values.dtype)
    return values.where(on_device_of(keep, values), values.new_full((), fill))


def _signed(rows: Tensor) -> Tensor:
    return rows.view(_SIGNED[rows.dtype])


def _wrapped(fill: Scalar, like: Tensor) -> int:
    """The signed integer that has the bits of an unsigned `fill`."""
    half = 1 << 8 * like.itemsize - 1
    return (int(fill) + half) % (2 * half) - half


def take_tokens(
    grid: Tensor, sources: Tensor, filler_slots: Tensor | None = None, fill: Scalar = 0
) -> Tensor:
    return take_rows(grid.flatten(0, 1), sources, filler_slots, fill)


def scatter_rows(rows: Tensor, targets: Tensor, shape: tuple[int, ...], fill: Scalar = 0) -> Tensor:
    """Rows of `fill` in this leading shape, with `rows` at the flat `targets`.

    A target one past the end, the filler index, lands in a spare row that is left out.
    """
    features = rows.shape[1:]
    size = math.prod(shape)
    spread = filled(rows, (size + 1, *features), fill)
    write_rows(spread, targets, rows)
    return spread[:size].view(*shape, *features)


def filled(like: Tensor, shape: tuple[int, ...], fill: Scalar) -> Tensor:
    if len(shape) > 1 and not torch.compiler.is_compiling() and type(fill) is int and not fill:
        size = math.prod(shape) * like.itemsize
        if size >= _LAZY_FROM and is_plain(like):
            return torch.from_numpy(np.zeros(size, np.uint8)).view(like.dtype).view(shape)
    return like.new_full(shape, fill)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in the host's memory, with no transformation around them."""
    return type(tensor) is Tensor and tensor.is_cpu and not compat.is_inside_torch_func()


def write_rows(destination: Tensor, targets: Tensor, rows: Tensor) -> None:
    """`destination[targets] = rows`."""
    targets = on_device_of(targets, destination)
    if rows.dtype in _SIGNED:
        destination = _signed(destination)
        rows = _signed(rows)
    # The backward pass of index_copy_ would call index_fill, and on MPS torch 2.7 has none.
    if destination.requires_grad or destination.is_mps:
        destination.index_put_((targets,), rows)
        return
    if (
        rows.ndim > 1
        and not torch.compiler.is_compiling()
        and _can_widen(rows)
        and _can_widen(destination)
    ):
        # On a CPU index_copy_ moves one element at a time, so it is faster on wide ones.
        destination = destination.view(torch.complex128)
        rows = rows.view(torch.complex128)
    destination.index_copy_(0, targets, rows)


def _can_widen(rows: Tensor) -> bool:
    return (
        rows.numel() >= _WIDE_FROM
        and is_plain(rows)
        and rows.is_contiguous()
        and not (rows.requires_grad or rows.is_conj() or rows.is_neg())
        and torch.autograd.forward_ad.unpack_dual(rows).tangent is None
        and rows.shape[-1] * rows.itemsize % 16 == 0
        and rows.data_ptr() % 16 == rows.storage_offset() * rows.itemsize % 16 == 0
    )


def on_device_of(indices: Tensor, rows: Tensor) -> Tensor:
    return indices if indices.is_cpu and rows.is_cpu else indices.to(rows.device)
