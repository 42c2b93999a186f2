"""Cutting segments into tiles of queries, each with the keys that it may see.

No tile crosses the end of a segment, so a NaN in one sequence reaches no other.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.attention import within_reach
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.sizes import round_up


def cut(offsets: np.ndarray, size: int, left: int | None, right: int | None) -> np.ndarray:
    """`(tiles, 4)`: each tile's first query, queries, first key and keys. The widest come first."""
    counts = -(-np.diff(offsets) // size)
    starts, ends = (x.astype(np.int64).repeat(counts) for x in (offsets[:-1], offsets[1:]))
    queries = starts + size * (np.arange(len(starts)) - int32_offsets(counts)[:-1].repeat(counts))
    query_ends = np.minimum(queries + size, ends)
    keys = starts if left is None else np.maximum(queries - left, starts)
    key_ends = ends if right is None else np.minimum(query_ends + right, ends)
    spans = np.stack([queries, query_ends - queries, keys, key_ends - keys], axis=1)
    return spans[np.argsort(-spans[:, 3], kind="stable")]


class Grid(NamedTuple):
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
    left: int | None
    right: int | None

    def grids(self, scores: int) -> Iterator[Grid]:
        """Every tile, in grids of at most `scores` pairs of a query and a key, or of one tile."""
        start, queries = 0, self.spans[:, 1].max()
        while start < len(self.spans):
            count = max(1, scores // int(queries * self.spans[start, 3]))
            yield self.grid(slice(start, start + count))
            start += count

    def grid(self, part: slice = slice(None), multiple: int = 1) -> Grid:
        """One grid for `part` of the tiles, whose number of keys is a `multiple`."""
        _, height, _, width = self.spans[part].max(axis=0).tolist()
        first_query, query_count, first_key, key_count = self.on_device[part].split(1, dim=1)
        queries, repeated = _tokens(first_query, query_count, height)
        keys, is_spare = _tokens(first_key, key_count, round_up(width, multiple))
        hidden = is_spare[:, None]
        if self.left is not None or self.right is not None:
            rows, columns = (x if self.slots is None else self.slots[x] for x in (queries, keys))
            hidden = hidden | ~within_reach(
                rows[..., None], columns[:, None], self.left, self.right
            )
        return Grid(queries, keys, repeated, hidden)


def _tokens(first: Tensor, count: Tensor, size: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(size, device=first.device)
    return first + torch.minimum(steps, count - 1), steps >= count


def take(x: Tensor, tokens: Tensor) -> Tensor:
    """From `(tokens, heads, dim)` to `(tiles, tokens of a tile, heads, dim)`."""
    return x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
