"""Which keys each tile of queries has to read."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxpack._core.attention import MAX_WINDOW, Mask
from jaxpack._core.primitives import extreme_by_id, lookup, running_max, true_indices

Cut = Callable[[Array], Array]
"""From a value for each token of a row to those of the queries at hand."""


def key_ranges(
    mask: Mask[Array], tile: int, cut: Cut = jnp.asarray
) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"]]:
    """For each `tile` of one row's queries, the first slot that it may see, and one past the last.

    A tile of filler gets a range that ends before it starts.
    """
    keys = len(mask.ids_of_keys)
    slots = jnp.arange(len(mask.ids), dtype=jnp.int32)
    if mask.positions is not None:
        first = running_max(jnp.where(mask.positions == 0, slots, 0))
        last = slots
    else:
        whole = _ends(mask.ids, mask.ids_of_keys, mask.ids_of_keys != 0)
        first, last = whole
        left, right = mask.window_of(lambda x: x)
        if left is not None:
            first = jnp.maximum(first, slots - left)
        if right is not None:
            last = slots + jnp.minimum(last - slots, right)
        if mask.block_ids is not None:
            names = whole[0] + mask.block_ids.astype(jnp.int32)
            in_block = mask.block_ids != 0
            block = _ends(names, names, in_block & (mask.ids != 0))
            last = jnp.where(in_block, block[1].clip(last, whole[1]), last)
    real = mask.ids != 0
    starts = by_tile(cut(jnp.where(real, first, keys)), tile, keys).min(axis=1)
    return starts, by_tile(cut(jnp.where(real, last + 1, 0)), tile, 0).max(axis=1)


def _ends(names: Array, key_names: Array, counts: Array) -> tuple[Array, Array]:
    """For each of `names`, the first and last slot that `counts` and has that name."""
    size = len(key_names)
    slots = jnp.arange(len(key_names), dtype=jnp.int32)
    # Names that collide here share a range, which can only widen it.
    bins, key_bins = (x.astype(jnp.int32) % size for x in (names, key_names))
    key_bins = jnp.where(counts, key_bins, size)
    first = extreme_by_id(slots, key_bins, size, largest=False, empty=size)
    return first[bins], extreme_by_id(slots, key_bins, size, largest=True, empty=-1)[bins]


def by_tile(x: Array, tile: int, fill: int) -> Array:
    return jnp.pad(x, (0, -len(x) % tile), constant_values=fill).reshape(-1, tile)


Visits = tuple[Array, Callable[[Array], Array]]
"""How many tiles of keys there are to read, and the first slot of the `i`-th."""


class TileSchedule:
    """The tiles of keys that each tile of one row's queries visits. One may start at any slot.

    They cover the slots from `starts` to `stops`. Each of `tests` has a number for each query and
    for each key, and leaves out the tiles in which no key reaches the lowest of the queries.
    """

    def __init__(
        self, starts: Array, stops: Array, tile: int, keys: int, tests: list[tuple[Array, Array]]
    ) -> None:
        self._tile = tile
        self._keys = keys
        self._highest: list[Array] = []
        lowest = []
        for of_query, of_key in tests:
            lowest.append(by_tile(of_query, tile, MAX_WINDOW).min(axis=1))
            zero = np.zeros((), of_key.dtype)
            ahead = [(0, tile - 1)]
            self._highest.append(lax.reduce_window(of_key, zero, lax.max, (tile,), (1,), ahead))
        self.entries = starts, jnp.maximum(stops - starts + tile - 1, 0) // tile, lowest
        """With one element for each tile of queries, which `visits` takes."""

    def visits(self, entry: tuple[Array, Array, list[Array]]) -> Visits:
        start, steps, lowest = entry
        if not lowest:
            return steps, lambda i: start + i * self._tile
        numbers = jnp.arange(-(-self._keys // self._tile), dtype=jnp.int32)
        is_needed = numbers < steps
        for low, highest in zip(lowest, self._highest, strict=True):
            is_needed &= lookup(highest, start + numbers * self._tile) >= low
        needed = start + true_indices(is_needed, len(numbers)) * self._tile
        return is_needed.sum(dtype=jnp.int32), lambda i: needed[i]


def _tree_tests(mask: Mask[Array], cut: Cut = jnp.asarray) -> list[tuple[Array, Array]]:
    """In a prefix tree, the range of `key_ranges` holds every earlier branch.

    These leave out the tiles in which a query has no ancestor, or none within its window.
    """
    tests = []
    if mask.last_ids is not None and mask.positions is not None:
        left = mask.window_of(lambda x: x)[0]
        tests.append((mask.ids, mask.last_ids))
        if left is not None:
            tests.append((mask.positions - left, mask.positions))
    return [(cut(jnp.where(mask.ids != 0, mine, MAX_WINDOW)), theirs) for mine, theirs in tests]


def schedule_of(mask: Mask[Array], tile: int, cut: Cut = jnp.asarray) -> TileSchedule:
    return TileSchedule(
        *key_ranges(mask, tile, cut), tile, len(mask.ids_of_keys), _tree_tests(mask, cut)
    )


class Reads(NamedTuple):
    """The tiles that each tile of one row reads, where all start at a multiple of their size.

    Tile `i` reads each `j` from `first[i]` up to `stop[i]` that has `mine[i] <= theirs[j]` in every
    one of `tests`. So there is no table of all pairs.
    """

    first: Array
    stop: Array
    tests: list[tuple[Array, Array]]

    def reversed(self, others: int) -> "Reads":
        """The tiles that read each of the `others`."""
        readers = jnp.arange(len(self.first), dtype=jnp.int32)
        tiles = jnp.arange(others, dtype=jnp.int32)
        is_idle = self.stop <= self.first
        starts, ends = (jnp.where(is_idle, others, x) for x in (self.first, self.stop - 1))
        first = extreme_by_id(readers, ends, others, largest=False, empty=len(readers))
        stop = extreme_by_id(readers + 1, starts, others, largest=True, empty=0)
        tests = [(self.first, tiles), (1 - self.stop, -tiles), *self.tests]
        tests = [(-theirs, -mine) for mine, theirs in tests]
        return Reads(lax.cummin(first, reverse=True), lax.cummax(stop), tests)

    def listed(self, others: int) -> tuple[Int[Array, "tiles others"], Int[Array, " tiles"]]:
        """For each tile, those that it reads and then the last again, and how many it reads."""
        tiles = jnp.arange(others, dtype=jnp.int32)[None]
        is_read = (self.first[:, None] <= tiles) & (tiles < self.stop[:, None])
        for mine, theirs in self.tests:
            is_read &= mine[:, None] <= theirs[None]
        last = jnp.where(is_read, tiles, 0).max(axis=1, keepdims=True)
        return jnp.sort(jnp.where(is_read, tiles, last)), is_read.sum(axis=1, dtype=jnp.int32)


def reads_of(mask: Mask[Array], tile: int) -> Reads:
    """The tiles of keys that each tile of queries reads. `mask` is one row, in int32."""
    starts, stops = key_ranges(mask, tile)
    tests = [
        (by_tile(mine, tile, MAX_WINDOW).min(axis=1), by_tile(theirs, tile, 0).max(axis=1))
        for mine, theirs in _tree_tests(mask)
    ]
    return Reads(starts // tile, jnp.where(starts < stops, -(-stops // tile), 0), tests)
