"""First guesses at the bins, for `even_out` to improve."""

import bisect
import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from jaxpack._core.cutting.units import EMPTY, Bin, SortedUnits

Piece = tuple[int, list[int]]
"""At most how many tokens some units have together, and those units."""
_MOST_BACKTRACKED = 16
_BACKTRACKING_STEPS = 4096


def best_fit(pieces: Sequence[Piece], capacity: int, shared: int = 0) -> list[Piece]:
    """Best-fit decreasing, for pieces that all begin with the same `shared` tokens."""
    members: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for tokens, units in sorted(pieces, key=lambda piece: -piece[0]):
        at = bisect.bisect_left(rooms, (tokens - shared, 0))
        if at == len(rooms):
            rooms.append((capacity - shared, len(members)))
            members.append([])
        room, number = rooms.pop(at)
        members[number] += units
        bisect.insort(rooms, (room - (tokens - shared), number))
    return [(capacity - room, members[number]) for room, number in rooms]


def by_subtree(units: SortedUnits, capacity: int) -> tuple[list[Bin], list[int]]:
    """Pack the branches of each fork of the prefix tree, from the leaves up to the root.

    A subtree that fits so stays whole. Also gives the units at which such a subtree starts.
    """
    # For each fork that is still open: its depth, its pieces, and where its branches start.
    forks: list[tuple[int, list[Piece], list[int]]] = []
    starts: list[int] = []
    pieces: list[Piece] = []
    for unit, depth in enumerate([*units.common[1:], -1]):
        pieces = [(units.tokens[unit], [unit])]
        while forks and forks[-1][0] > depth:
            shared, earlier, branches = forks.pop()
            pieces = best_fit(earlier + pieces, capacity, shared)
            if len(pieces) > 1:
                starts += branches
        if not forks or forks[-1][0] < depth:
            forks.append((depth, [], []))
        forks[-1][1].extend(pieces)
        forks[-1][2].append(unit + 1)
    return [units.bin(members) for _, members in pieces], sorted(starts)


def in_runs(units: SortedUnits, count: int, starts: Sequence[int]) -> list[Bin]:
    """Up to `count` runs of neighbours with about equal tokens, each from one of `starts` on."""
    cuts = min(count - 1, len(starts))
    totals = np.cumsum(np.subtract(units.tokens, units.common))
    before = totals[np.array(starts, np.int64) - 1]
    numbers = np.arange(cuts)
    wanted = (numbers + 1) * totals[-1] / (cuts + 1)
    nearest = np.searchsorted((before[1:] + before[:-1]) / 2, wanted)
    apart = np.maximum.accumulate(nearest - numbers).clip(0, len(starts) - cuts) + numbers
    edges = [0, *(starts[at] for at in apart), len(units)]
    return [units.bin(range(*span)) for span in itertools.pairwise(edges)]


def poured(units: SortedUnits, bins: list[Bin], count: int, capacity: int) -> list[Bin]:
    """The `count` fullest bins, with the others' units in their room. Few subtrees are split."""
    bins = sorted(bins, key=lambda each: -each.tokens)
    heap = [(each.tokens, number) for number, each in enumerate(bins[:count])]
    heapq.heapify(heap)
    _, number = heapq.heappop(heap)
    for unit in sorted(unit for each in bins[count:] for unit in each.units):
        if (grown := units.bin([*bins[number].units, unit])).tokens > capacity:
            _, number = heapq.heappushpop(heap, (bins[number].tokens, number))
            grown = units.bin([*bins[number].units, unit])
        bins[number] = grown
    return bins[:count]


def backtracked(units: SortedUnits, count: int, capacity: int, most_tokens: float) -> list[Bin]:
    """For a few units, among which one bin counts for much: a way to fit, or an empty list."""
    order = sorted(range(len(units)), key=lambda unit: -units.tokens[unit])
    stack = [(0, [EMPTY] * count)] if max(len(units), count) <= _MOST_BACKTRACKED else []
    for _ in range(_BACKTRACKING_STEPS):
        if not stack:
            break
        placed, bins = stack.pop()
        if placed == len(order):
            return bins
        for at in reversed(range(min(count, 1 + sum(bool(each.units) for each in bins)))):
            grown = [*bins[:at], units.bin([*bins[at].units, order[placed]]), *bins[at + 1 :]]
            if grown[at].tokens <= capacity and sum(x.tokens for x in grown) <= most_tokens:
                stack.append((placed + 1, grown))
    return []
