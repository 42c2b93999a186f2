"""Moving rows by a plan, on the tensor's own device, with operators that an NPU runs well."""

import math

import torch
from torch import Tensor

from jaxpack._core.fills import Scalar
from torch_bridge._interop import compat

# torch has few operators for these dtypes, so their bits are moved as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# On a CPU index_copy_ moves one element at a time, so it is faster on wide ones.
_WIDEST = torch.complex128
# Below this many elements, taking the wide views costs more than they save.
_WIDEN_FROM = 2**16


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


def scatter_rows(
    rows: Tensor, targets: Tensor, shape: tuple[int, ...], fill: Scalar = 0, has_filler: bool = True
) -> Tensor:
    """Rows of `fill` in this leading shape, with `rows` at the flat `targets`.

    A target one past the end, the filler index, lands in a spare row. Leaving that row out costs a
    copy in the backward pass, which targets with no filler are spared.
    """
    size = math.prod(shape)
    grid = rows.new_full((size + has_filler, *rows.shape[1:]), fill)
    write_rows(grid, targets, rows)
    return (grid[:size] if has_filler else grid).view(*shape, *rows.shape[1:])


def pad_spans(rows: Tensor, spans: list[tuple[int, int]], width: int) -> Tensor:
    """Each `(start, length)` of `rows`, followed by zeros up to `width`. They must be in order.

    This writes each byte once and in blocks, where a scatter fills and then overwrites one element
    at a time.
    """
    features = rows.shape[1:]
    sizes = []
    end = 0
    for start, length in spans:
        sizes += [start - end, length]
        end = start + length
    tokens = rows.split_with_sizes([*sizes, rows.shape[0] - end])[1::2]
    gaps = [width - length for _, length in spans]
    padding = rows.new_zeros(()).expand(sum(gaps), *features).split_with_sizes(gaps)
    pieces = [piece for pair in zip(tokens, padding, strict=True) for piece in pair]
    return torch.cat(pieces).view(len(spans), width, *features)


def write_rows(destination: Tensor, targets: Tensor, rows: Tensor) -> None:
    """`destination[targets] = rows`."""
    targets = on_device_of(targets, destination)
    if rows.dtype in _SIGNED:
        destination = _signed(destination)
        rows = _signed(rows)
    # The backward pass of index_copy_ would call index_fill, and on MPS torch 2.7 has none.
    if destination.requires_grad or destination.is_mps:
        destination.index_put_((targets,), rows)
    elif _can_widen(rows, destination):
        destination.view(_WIDEST).index_copy_(0, targets, rows.view(_WIDEST))
    else:
        destination.index_copy_(0, targets, rows)


def _can_widen(rows: Tensor, destination: Tensor) -> bool:
    if torch.compiler.is_compiling() or rows.numel() < _WIDEN_FROM:
        return False
    if not compat.are_plain(rows, destination):
        return False
    return rows.dtype == destination.dtype and _has_wide_view(rows) and _has_wide_view(destination)


def _has_wide_view(rows: Tensor) -> bool:
    *strides, step = rows.stride()
    if not strides or step != 1 or rows.is_conj() or rows.is_neg():
        return False
    unit = math.gcd(rows.storage_offset(), rows.shape[-1], *strides) * rows.itemsize
    return math.gcd(rows.data_ptr(), unit) % _WIDEST.itemsize == 0


def on_device_of(indices: Tensor, rows: Tensor) -> Tensor:
    return indices if indices.is_cpu and rows.is_cpu else indices.to(rows.device)
