"""`pack` and `unpack` in transformers' shapes, where a packed buffer is `(1, tokens, ...)`.

A tensor may have one more axis in front, as positions of several kinds do.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.fills import Scalar
from jaxpack._core.layout import Layout
from jaxpack._core.shared_layout import SharedLayout
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.moves import on_device_of, repeat_rows, take_rows, take_tokens, write_rows
from torch_bridge._ops.packing import plan, unpack_tensor

AnyLayout = Layout[Any] | SharedLayout[Any]

# Neighbours on padding differ, and the few tokens that fill it stay in a cache.
_STAND_INS = 7
# Too small to show in a sum, while its square and the cube of its inverse still fit float32.
_FAINT = 2.0**-30


def layout_of(real: np.ndarray, like: Tensor) -> Layout[Tensor]:
    """The plan of a mask that is on the host. Only what the moves read goes to `like`'s device."""
    layout = plan(torch.from_numpy(real))
    return dataclasses.replace(layout, indices=from_host(to_host(layout.indices), like))


def shared_layout_of(tree: SharedLayout[Any], like: Tensor) -> SharedLayout[Any]:
    """The same for a prefix tree that was planned on the host."""
    indices = from_host(tree.indices.astype(np.int64), like)
    return dataclasses.replace(tree, indices=indices, slots=from_host(tree.slots, like))


def to_row(grid: Tensor, layout: AnyLayout, axis: int = 0) -> Tensor:
    """From `(batch or 1, seq_len, ...)` to `(1, tokens, ...)`."""
    if axis:
        return to_row(grid.movedim(0, 2), layout).movedim(2, 0)
    sources = layout.indices if len(grid) == layout.batch else layout.indices % layout.seq_len
    return take_tokens(grid, sources)[None]


def to_grid(row: Tensor, layout: AnyLayout, axis: int = 0, fill: Scalar = 0) -> Tensor:
    """The inverse of `to_row`, with `fill` on padding."""
    if axis:
        return to_grid(row.movedim(0, 2), layout, fill=fill).movedim(2, 0)
    return unpack_tensor(row.squeeze(0), layout, fill)


def to_full_grid(row: Tensor, layout: AnyLayout, axis: int = 0, *, faint: bool = False) -> Tensor:
    """As `to_grid`, for a grid that other code gets: its padding holds numbers like the real ones.

    Zeros would make NaN of `x / x.norm() * mask`, and would give `x.square()` no gradient by which
    to tell that a loss reads them. These are means of two real tokens, and take no gradient back.
    With `faint`, they are scaled to almost nothing.
    """
    if axis:
        return to_full_grid(row.movedim(0, 2), layout, faint=faint).movedim(2, 0)
    tokens = row.squeeze(0)
    if not (len(tokens) and tokens.is_floating_point()):
        return to_grid(row, layout)
    scale = max(_FAINT, torch.finfo(tokens.dtype).tiny) if faint else 1
    halves = tokens.detach()[:_STAND_INS] * (scale / 2)
    stand_ins = halves + halves.roll(1, 0)
    choices = torch.arange(layout.batch * layout.seq_len, device=row.device) % len(stand_ins)
    if isinstance(layout, SharedLayout):
        slots = on_device_of(layout.slots, row).flatten()
        sources = torch.where(slots == layout.capacity, slots + choices, slots)
        grid = repeat_rows(torch.cat([tokens, stand_ins]), sources)
    else:
        grid = take_rows(stand_ins, choices)
        write_rows(grid, layout.indices.long(), tokens)
    return grid.unflatten(0, (layout.batch, layout.seq_len))


def axis_in_grid(x: object, layout: AnyLayout) -> int | None:
    """The axis of the rows, if `x` has a value for each cell or for each column."""
    return _find(x, ((layout.batch, layout.seq_len), (1, layout.seq_len)))


def axis_in_row(x: object, layout: AnyLayout) -> int | None:
    return _find(x, ((1, layout.capacity),))


def is_ambiguous(x: Tensor, layout: AnyLayout) -> bool:
    """Whether its first axis may be the rows, or one of position kinds or of streams."""
    return layout.batch == layout.seq_len <= 4 and x.shape[:3] == (layout.batch,) * 3


def _find(x: object, shapes: tuple[tuple[int, int], ...]) -> int | None:
    if isinstance(x, Tensor):
        for axis in range(min(2, x.ndim - 1)):
            if any(x.shape[axis : axis + 2] == shape for shape in shapes):
                return axis
    return None
