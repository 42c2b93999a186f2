"""Bin packing on a histogram: equal items go into runs of equal bins, a whole run at a time.

The Python loop therefore grows with the number of distinct sizes, not with the number of items.
Every version of the order of `PackedBatches` rests on every choice made here, ties included.
"""

import bisect
import heapq
from typing import NamedTuple

import numpy as np

from jaxpack.data._lengths import int64_offsets, ranges

# The first bin, the number of bins, the items in each, and each one's room under every limit.
_Run = tuple[int, int, int, tuple[int, ...]]
_SPREAD_ATTEMPTS = 4
_CACHEFUL = 2**18


class Kinds(NamedTuple):
    """Kind `k` is `repeats[k]` items of `sizes[k]`, which each need `needs[:, k]` of the limits."""

    sizes: np.ndarray
    repeats: np.ndarray
    needs: np.ndarray


class Bins(NamedTuple):
    """Bin `b` holds `items[offsets[b]:offsets[b + 1]]`."""

    items: np.ndarray
    offsets: np.ndarray

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each bin, the sum of `values` over its items."""
        return np.diff(int64_offsets(values[self.items])[self.offsets])

    def chosen(self, numbers: np.ndarray) -> "Bins":
        """These bins, in this order."""
        held = np.diff(self.offsets)[numbers]
        return Bins(self.items[ranges(self.offsets[numbers], held)], int64_offsets(held))


def pack_kinds(kinds: Kinds, items: np.ndarray, capacity: int, limits: tuple[int, ...]) -> Bins:
    """Pack `items`, which are listed kind after kind. Each must fit an empty bin.

    Best fit leaves the small items for last, where a limit on their number wastes whole bins.
    So with limits, spreading the items over a fixed number of bins is tried too.
    """
    best = _place(kinds, capacity, limits, spread_over=0)
    if limits and len(items):
        totals = np.vstack([kinds.sizes, kinds.needs]) @ kinds.repeats
        fewest = int((-(-totals // (max(capacity, 1), *limits))).max())
        for _ in range(_SPREAD_ATTEMPTS):
            if (best.bins - fewest) * 1000 <= fewest:
                break
            spread = _place(kinds, capacity, limits, spread_over=fewest)
            best = spread if spread.bins < best.bins else best
            fewest = (fewest + best.bins + 1) // 2
    return _gather(best, items)


def count_best_fit(kinds: Kinds, capacity: int) -> int:
    """How many bins `pack_kinds` uses if there are no limits."""
    return _place(kinds, capacity, (), spread_over=0).bins


class _Placements(NamedTuple):
    """Four ints a step: the first bin, how many bins, the items they had, the items each takes."""

    steps: list[int]
    bins: int


class _OpenBins:
    """Runs of bins by their free space. Those that another limit has closed wait apart."""

    def __init__(self, limits: int) -> None:
        self.spaces: list[int] = []
        # A stack for each space, by (space, depth). With a list for each, long contexts would keep
        # the garbage collector walking the whole heap, for longer than the packing takes.
        self.runs: dict[tuple[int, int], _Run] = {}
        self.depths: dict[int, int] = {}
        self.waiting: list[list[tuple[int, int, _Run]]] = [[] for _ in range(limits)]

    def add(self, space: int, run: _Run) -> None:
        if not (depth := self.depths.get(space, 0)):
            bisect.insort(self.spaces, space)
        self.runs[space, depth] = run
        self.depths[space] = depth + 1

    def reopen(self, needs: list[int]) -> None:
        for need, waiting in zip(needs, self.waiting, strict=True):
            while waiting and -waiting[0][0] >= need:
                self.add(*heapq.heappop(waiting)[1:])

    def take(self, size: int, needs: list[int], emptiest: bool) -> tuple[int, _Run] | None:
        """Remove the fullest run, or the emptiest, that has room for an item."""
        spaces = self.spaces
        while spaces and spaces[-1] >= size:
            at = -1 if emptiest else bisect.bisect_left(spaces, size)
            space = spaces[at]
            self.depths[space] = depth = self.depths[space] - 1
            run = self.runs.pop((space, depth))
            if not depth:
                del spaces[at], self.depths[space]
            for limit, room in enumerate(run[3]):
                if room < needs[limit]:
                    heapq.heappush(self.waiting[limit], (-room, space, run))
                    break
            else:
                return space, run
        return None


def _place(
    kinds: Kinds, capacity: int, limits: tuple[int, ...], *, spread_over: int
) -> _Placements:
    """Best fit, or worst fit into `spread_over` bins. Either opens more bins where it must."""
    steps: list[int] = []
    open_bins = _OpenBins(len(limits))
    opened = spread_over
    if spread_over:
        open_bins.add(capacity, (0, spread_over, 0, limits))
    for size, left, *needs in zip(*np.vstack(kinds).tolist(), strict=True):
        if limits:
            open_bins.reopen(needs)
        while left:
            found = open_bins.take(size, needs, spread_over > 0)
            space, (first, bins, held, room) = found or (capacity, (opened, left, 0, limits))
            if spread_over and found:
                each = 1
            else:
                each = min(space // size, left) if size else left
                if limits:
                    each = min([each, *(r // n for r, n in zip(room, needs, strict=True) if n)])
            used = min(bins, left // each)
            if not found:
                opened += used
            elif used < bins:
                open_bins.add(space, (first + used, bins - used, held, room))
            if limits:
                room = tuple([r - each * n for r, n in zip(room, needs, strict=True)])
            open_bins.add(space - each * size, (first, used, held + each, room))
            steps += (first, used, held, each)
            left -= used * each
    return _Placements(steps, opened)


def _gather(placements: _Placements, items: np.ndarray) -> Bins:
    first, bins, held, each = np.array(placements.steps, np.int64).reshape(-1, 4).T
    changes = np.zeros(placements.bins + 1, np.int64)
    np.add.at(changes, first, each)
    np.subtract.at(changes, first + bins, each)
    offsets = int64_offsets(changes.cumsum()[:-1])
    starts = offsets[ranges(first, bins)]
    starts += np.repeat(held, bins)
    packed = np.empty_like(items)
    packed[ranges(starts, np.repeat(each, bins))] = items
    return Bins(packed, offsets)


def sort_into_kinds(sizes: np.ndarray, needs: np.ndarray) -> tuple[Kinds, np.ndarray]:
    """The kinds, neediest and then largest first, and the items in that order.

    `needs` is `(limits, items)`. Equal items keep their order.
    """
    if not len(sizes):
        return Kinds(sizes, sizes, needs), np.zeros(0, np.int64)
    varied = [need for need in needs[::-1] if need.min() < need.max()]
    if not varied and sizes.max() < min(len(sizes), 2**16):
        items, edges = _counting_sort(sizes)
    else:
        keys = [-key for key in (sizes, *varied)]
        items = np.lexsort(keys)
        changed = np.any([np.diff(key[items]) for key in keys], axis=0)
        edges = np.concatenate([[0], np.flatnonzero(changed) + 1, [len(items)]])
    heads = items[edges[:-1]]
    return Kinds(sizes[heads], np.diff(edges), needs[:, heads]), items


def _counting_sort(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The items from largest to smallest, and the edges between sizes, a cacheful at a time."""
    repeats = np.bincount(sizes)
    free = len(sizes) - repeats.cumsum()
    items = np.empty(len(sizes), np.int64)
    for start in range(0, len(sizes), _CACHEFUL):
        chunk = sizes[start : start + _CACHEFUL]
        counts = np.bincount(chunk, minlength=len(repeats))
        items[ranges(free, counts)] = np.argsort(chunk.astype(np.uint16), kind="stable") + start
        free += counts
    return items, int64_offsets(repeats[repeats > 0][::-1])
