"""Cutting segments into tiles of queries, each with the keys that it may see.

No tile crosses the end of a segment, so a NaN in one sequence reaches no other.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.attention import in_one_block, in_window
from jaxpack._core.primitives import extreme_by_id, int32_offsets
from jaxpack._core.segments import ids_from_cu_seqlens
from jaxpack._core.sizes import round_up


def cut(
    cu_seqlens: np.ndarray,
    cu_seqlens_k: np.ndarray,
    blocks: np.ndarray | None,
    size: int,
    left: int | None,
    right: int | None,
) -> np.ndarray:
    """`(tiles, 5)`, the widest first: first query, queries, first key, keys, and a shift.

    The shift takes a query to the key that it is lined up with.
    """
    counts = -(-np.diff(cu_seqlens) // size)
    starts, ends, key_starts, key_ends = (
        x.astype(np.int64).repeat(counts)
        for x in (cu_seqlens[:-1], cu_seqlens[1:], cu_seqlens_k[:-1], cu_seqlens_k[1:])
    )
    queries = starts + size * (np.arange(len(starts)) - int32_offsets(counts)[:-1].repeat(counts))
    query_ends = np.minimum(queries + size, ends)
    shifts = key_ends - ends
    keys = key_starts if left is None else np.maximum(queries + shifts - left, key_starts)
    stops = key_ends if right is None else np.minimum(query_ends + shifts + right, key_ends)
    if blocks is not None:
        last = _block_ends(cu_seqlens, blocks)
        stops = np.maximum(stops, np.maximum.reduceat(last, queries) + 1)
    spans = np.stack([queries, query_ends - queries, keys, stops - keys, shifts], axis=1)
    return spans[np.argsort(-spans[:, 3], kind="stable")]


def _block_ends(cu_seqlens: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """The last token of each token's block. Outside a block, the token itself."""
    tokens = np.arange(len(blocks))
    names = ids_from_cu_seqlens(cu_seqlens, len(blocks)) * np.int64(len(blocks))
    names += np.unique(blocks, return_inverse=True)[1]
    distinct, numbers = np.unique(names, return_inverse=True)
    lasts = extreme_by_id(tokens, numbers, len(distinct), largest=True, empty=0)
    return np.where(blocks, lasts[numbers], tokens)


class TileGrid(NamedTuple):
    """Tiles brought to one shape. A short one repeats its last query and its last key."""

    queries: Tensor
    """`(tiles, queries)`: the token of each query."""
    keys: Tensor
    """`(tiles, keys)`: the token of each key."""
    repeated: Tensor
    """`(tiles, queries)`: true on a query that only fills its tile."""
    hidden: Tensor
    """`(tiles, 1 or queries, keys)`: true where the query does not see the key."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """What `cut` gives, on the host and on the device. `slots` places tokens that have gaps."""

    spans: np.ndarray
    on_device: Tensor
    slots: Tensor | None
    blocks: Tensor | None
    left: int | None
    right: int | None

    def grids(self, scores: int) -> Iterator[TileGrid]:
        """Every tile, in grids of at most `scores` pairs of a query and a key, or of one tile."""
        start = 0
        queries = self.spans[:, 1].max()
        while start < len(self.spans):
            count = max(1, scores // int(queries * self.spans[start, 3]))
            yield self.grid(slice(start, start + count))
            start += count

    def grid(self, part: slice = slice(None), multiple: int = 1) -> TileGrid:
        """One grid for `part` of the tiles, whose number of keys is a `multiple`."""
        _, height, _, width, _ = self.spans[part].max(axis=0).tolist()
        first_query, query_count, first_key, key_count, shift = self.on_device[part].split(1, dim=1)
        queries, repeated = _tokens(first_query, query_count, height)
        keys, is_spare = _tokens(first_key, key_count, round_up(width, multiple))
        hidden = is_spare[:, None]
        if self.left is not None or self.right is not None:
            rows, columns = (x if self.slots is None else self.slots[x] for x in (queries, keys))
            in_block = None
            if self.blocks is not None:
                in_block = in_one_block(self.blocks[queries][..., None], self.blocks[keys][:, None])
            rows = (rows + shift)[..., None]
            near = in_window(rows, columns[:, None], self.left, self.right, in_block)
            hidden = hidden | ~near
        return TileGrid(queries, keys, repeated, hidden)


def _tokens(first: Tensor, count: Tensor, size: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(size, device=first.device)
    return first + torch.minimum(steps, count - 1), steps >= count


def take(x: Tensor, tokens: Tensor) -> Tensor:
    """From `(tokens, heads, dim)` to `(tiles, tokens of a tile, heads, dim)`."""
    return x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
