"""Packing as it is written by hand today, for the demo and the benchmarks to race against."""

from types import ModuleType
from typing import Any


def pack_row_by_row(
    xp: ModuleType, ids: Any, labels: Any, mask: Any, align: int
) -> tuple[Any, ...]:
    """`preprocess_packed_seqs` for right padding, a loop for each result, in torch or NumPy."""
    like = {"device": ids.device}
    lengths = mask.sum(1, dtype=xp.int32)
    offsets = xp.zeros(len(ids) + 1, dtype=xp.int32, **like)
    offsets[1:] = (lengths + -lengths % align).cumsum(0)
    total = offsets[-1].item()

    def copy_rows(grid: Any) -> Any:
        packed = xp.zeros(total, dtype=grid.dtype, **like)
        for row in range(len(grid)):
            start, length = offsets[row].item(), lengths[row].item()
            packed[start : start + length] = grid[row, :length]
        return packed[None]

    positions = xp.zeros(total, dtype=xp.int32, **like)
    for row in range(len(ids)):
        start, stop = offsets[row].item(), offsets[row + 1].item()
        positions[start:stop] = xp.arange(stop - start, dtype=xp.int32, **like)
    return copy_rows(ids), positions[None], copy_rows(labels), lengths, offsets
