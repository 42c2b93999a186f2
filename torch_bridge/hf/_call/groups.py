"""Pad again in a few grids of like lengths, which hold far less padding than one."""

import dataclasses
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jaxpack._core.shared_layout import SharedLayout
from torch_bridge._interop.exchange import from_host
from torch_bridge.hf._call.rows import (
    AnyLayout,
    shared_layout_of,
)

# One more call of a module costs about as much as this many tokens. The second is an estimate.
_CALL_ON_CPU = 128
_CALL_ELSEWHERE = 4096


class RowGroups(NamedTuple):
    layout: AnyLayout
    """The tokens in one long row, which holds the grids one after another."""
    masks: list[Tensor]


def in_groups(
    real: np.ndarray, layout: AnyLayout, tree: SharedLayout[np.ndarray] | None, like: Tensor
) -> RowGroups | None:
    """`None` if one grid is best. `tree` is the layout on the host, if it is a shared one."""
    lengths = real.sum(1)
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    edges = _cheapest_cuts(lengths[order], _CALL_ON_CPU if like.is_cpu else _CALL_ELSEWHERE)
    if len(edges) < 3:
        return None
    counts = np.diff(edges)
    widths = lengths[order[edges[:-1]]]
    room = widths.repeat(counts)
    starts = np.zeros_like(lengths)
    starts[order] = room.cumsum() - room
    cells = starts[:, None] + real.cumsum(1) - 1
    size = int(room.sum())
    is_token = np.zeros(size, bool)
    is_token[cells[real]] = True
    flat = from_host(is_token, like).to(like.dtype).split((counts * widths).tolist())
    if tree is None:
        layout = dataclasses.replace(layout, indices=from_host(cells[real], like))
    else:
        slots = np.full((1, size), tree.capacity)
        slots[0, cells[real]] = tree.slots[real]
        moved = dataclasses.replace(tree, indices=cells.ravel()[tree.indices], slots=slots)
        layout = shared_layout_of(moved, like)
    masks = [x.view(int(n), -1) for x, n in zip(flat, counts, strict=True)]
    return RowGroups(dataclasses.replace(layout, batch=1, seq_len=size), masks)


def _cheapest_cuts(lengths: np.ndarray, call: int) -> list[int]:
    """Where to cut falling `lengths`, with both ends, for the fewest slots and calls."""
    costs = np.zeros(len(lengths) + 1, np.int64)
    cuts = [[0]]
    for end in range(1, len(lengths) + 1):
        options = costs[:end] + lengths[:end] * np.arange(end, 0, -1) + call
        costs[end] = options.min()
        cuts.append([*cuts[options.argmin()], end])
    return cuts[-1]
