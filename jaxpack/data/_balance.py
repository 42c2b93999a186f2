"""Sequences into a given number of parts with equal work."""

import heapq
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.sizes import (
    round_up,
    static_count,
    static_int,
)
from jaxpack.data._bin_pack import bin_pack
from jaxpack.data._lengths import aligned_within, as_lengths

_CLOSE_ENOUGH = 1e-4
_MOST_GIVEN = 128
_MOST_TAKEN = 1024
_PARTNERS = 16
_SEARCH_STEPS = 1_000_000


def balance(
    lengths: ArrayLike,
    *,
    parts: int,
    capacity: int | None = None,
    costs: ArrayLike | None = None,
    align: int = 1,
) -> list[list[int]]:
    """Share sequences among ranks so that the heaviest has as little work as can be found.

    >>> balance([3, 3, 2, 2, 2], parts=2)
    [[2, 3, 4], [0, 1]]
    >>> lengths = np.array([4, 2, 2, 2, 2])
    >>> balance(lengths, parts=2, costs=lengths**2)
    [[0], [1, 2, 3, 4]]

    Args:
        lengths: the number of tokens in each sequence.
        parts: the number of ranks.
        capacity: the most slots in a part.
        costs: the work of each sequence. By default it is the aligned length.
        align: each length is rounded up to a multiple of this.

    Returns:
        For each part, the indices of its sequences in order. A part is empty only if there are
        fewer sequences than parts.

    Raises:
        ValueError: if no way is found to keep every part within `capacity`.
    """
    parts = static_count("parts", parts)
    align = static_count("align", align)
    lengths = as_lengths("lengths", lengths)
    if capacity is None:
        slots = round_up(lengths, align)
        capacity = int(slots.sum())
    else:
        capacity = static_int("capacity", capacity, minimum=1)
        slots = aligned_within(lengths, capacity, align)
    work = slots.astype(np.float64) if costs is None else _as_costs(costs, len(slots))
    owners = _heaviest_first(work, slots, parts, capacity)
    if owners is None:
        owners = _any_that_fits(slots, parts, capacity)
    _exchange(owners, work, slots, parts, capacity)
    shares = [share.tolist() for share in _members(owners, np.arange(len(owners)), parts)]
    for share in shares:
        if not share:
            if len(longest := max(shares, key=len)) <= 1:
                break
            share.append(longest.pop())
    return shares


def _as_costs(costs: ArrayLike, count: int) -> np.ndarray:
    array = np.asarray(costs)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"costs must hold numbers, such as lengths**2, got {costs!r:.60}.")
    if array.shape != (count,):
        raise ValueError(f"costs has shape {array.shape}. Give one for each of {count} lengths.")
    if (bad := ~np.isfinite(array) | (array < 0)).any():
        at = bad.argmax()
        raise ValueError(f"costs[{at}] is {array[at]}, but must be finite and at least 0.")
    return array.astype(np.float64)


def _heaviest_first(
    work: np.ndarray, slots: np.ndarray, parts: int, capacity: int
) -> np.ndarray | None:
    """Give each sequence to the lightest part that has room, or return None if none has."""
    owners = np.zeros(len(work), np.int64)
    heap = [(0.0, 0, part) for part in range(parts)]
    # The parts that lacked room wait here, emptiest first, until a sequence is short enough.
    full: list[tuple[int, tuple[float, int, int]]] = []
    order = np.argsort(-work, kind="stable")
    for at, cost, size in zip(order, work[order].tolist(), slots[order].tolist(), strict=True):
        while full and full[0][0] + size <= capacity:
            heapq.heappush(heap, heapq.heappop(full)[1])
        while heap and heap[0][1] + size > capacity:
            heapq.heappush(full, (heap[0][1], heapq.heappop(heap)))
        if not heap:
            return None
        load, used, part = heap[0]
        owners[at] = part
        heapq.heapreplace(heap, (load + cost, used + size, part))
    return owners


def _exchange(
    owners: np.ndarray, work: np.ndarray, slots: np.ndarray, parts: int, capacity: int
) -> None:
    """Lighten the heaviest part, in place, by the best trade of one sequence, until there is none.

    It takes back a run of up to three of like length: under a tight cap, only a trade of one
    long sequence for several short ones moves work without moving tokens.
    """
    floor = max(work.sum() / parts, work.max(initial=0)) * (1 + _CLOSE_ENOUGH)
    loads = np.bincount(owners, work, parts)
    room = capacity - np.bincount(owners, slots, parts)
    shares = _members(owners, np.argsort(slots, kind="stable"), parts)
    least_gain = _CLOSE_ENOUGH * floor
    tried = start = 0
    for _ in range(256 + 8 * parts):
        if not tried:
            heavy = loads.argmax()
            ranked = np.argsort(loads)
            given = _thinned(shares[heavy], _MOST_GIVEN)
            best_trade = _best_trade(work[given], slots[given], room[heavy], least_gain)
        if loads[heavy] <= floor or tried >= parts:
            return
        # Only a few parts at a time are looked at, so a trade takes fixed time. The search moves
        # to heavier ones while it fails, since the lightest may have no room, and back otherwise.
        partners = np.sort(ranked[start : start + _PARTNERS])
        order = np.concatenate([shares[part] for part in partners.tolist()])
        takers, starts, stops = _runs(owners[order], partners)
        sums = (np.concatenate([[0], values[order].cumsum()]) for values in (work, slots))
        work_back, slots_back = (running[stops] - running[starts] for running in sums)
        trade = best_trade(work_back, slots_back, loads[heavy] - loads[takers], room[takers])
        if trade is None:
            tried = tried + _PARTNERS
            start = start + _PARTNERS if start + _PARTNERS < parts else 0
            continue
        give, take = trade
        tried = 0
        start = max(start - _PARTNERS, 0)
        owners[order[starts[take] : stops[take]]] = heavy
        owners[given[give]] = takers[take]
        both = np.concatenate([shares[heavy], shares[takers[take]]])
        both = both[np.lexsort((both, slots[both]))]
        for part in (heavy, takers[take]):
            shares[part] = share = both[owners[both] == part]
            loads[part] = work[share].sum()
            room[part] = capacity - slots[share].sum()


def _best_trade(
    work: np.ndarray, slots: np.ndarray, room: float, least_gain: float
) -> Callable[..., tuple[int, int] | None]:
    """A search for which of these sequences, sorted by slots, to trade for which run."""
    most_so_far = np.maximum.accumulate(work)
    least_from = np.append(np.minimum.accumulate(work[::-1])[::-1], np.inf)
    slots_from = np.append(slots, np.inf)

    def search(
        work_back: np.ndarray, slots_back: np.ndarray, gaps: np.ndarray, rooms: np.ndarray
    ) -> tuple[int, int] | None:
        # Few runs can be traded at all. One cannot if, from the first sequence that is heavy enough
        # for it, all are too long or too heavy.
        first = most_so_far.searchsorted(work_back + least_gain)
        first = np.maximum(first, slots_from.searchsorted(slots_back - room))
        fits = slots_from[first] - slots_back <= rooms
        (runs,) = (fits & (gaps - (least_from[first] - work_back) > least_gain)).nonzero()
        if not len(runs):
            return None
        shed = work[:, None] - work_back[runs]
        moved = slots[:, None] - slots_back[runs]
        gain = np.minimum(shed, gaps[runs] - shed)
        gain[(moved > rooms[runs]) | (-moved > room)] = 0
        give, take = divmod(int(gain.argmax()), len(runs))
        return (give, runs[take]) if gain[give, take] > least_gain else None

    return search


def _members(owners: np.ndarray, order: np.ndarray, parts: int) -> list[np.ndarray]:
    """Each part's sequences, as they come in `order`."""
    ends = np.bincount(owners, minlength=parts).cumsum()
    return np.split(order[np.argsort(owners[order], kind="stable")], ends[:-1])


def _runs(owners: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The owner, start and stop of short runs within sorted `owners`, an empty one for each too."""
    starts = [np.zeros(len(parts), np.int64)]
    for length in (1, 2, 3):
        lasts = owners[length - 1 :]
        starts.append(_thinned((owners[: len(lasts)] == lasts).nonzero()[0], _MOST_TAKEN))
    takers = [parts, *(owners[at] for at in starts[1:])]
    stops = [at + length for length, at in enumerate(starts)]
    return np.concatenate(takers), np.concatenate(starts), np.concatenate(stops)


def _thinned(candidates: np.ndarray, most: int) -> np.ndarray:
    return candidates[:: len(candidates) // most + 1]


def _any_that_fits(slots: np.ndarray, parts: int, capacity: int) -> np.ndarray:
    """Owners that respect the capacity, whatever their work."""
    total = int(slots.sum())
    bins = bin_pack(slots, capacity=capacity)
    even = balance(slots, parts=parts)
    for shares in (even, bins):
        if len(shares) <= parts and all(slots[share].sum() <= capacity for share in shares):
            owners = np.zeros(len(slots), np.int64)
            for part, share in enumerate(shares):
                owners[share] = part
            return owners
    order = np.argsort(-slots, kind="stable")
    found, certain = _search(slots[order].tolist(), parts, capacity)
    if found is not None:
        return np.array(found)[np.argsort(order)]
    raise ValueError(
        f"{len(slots)} sequences ({total} slots) "
        f"{'cannot fit' if certain else 'could not be fitted, in a bounded search,'} "
        f"in {parts} parts of capacity {capacity}. Raise capacity to "
        f"{max(slots[share].sum() for share in even)}, or parts to {len(bins)}."
    )


def _search(sizes: list[int], parts: int, capacity: int) -> tuple[list[int] | None, bool]:
    """Backtrack over descending `sizes`. Also says whether the search ran to its end."""
    spare = parts * capacity - sum(sizes)
    if spare < 0:
        return None, True
    smallest = min(size for size in sizes if size)
    room = [capacity] * parts
    owners = list[int]()
    start = 0
    for _ in range(_SEARCH_STEPS // parts):
        if len(owners) == len(sizes):
            return owners, True
        size = sizes[len(owners)]
        hopeful = sum(left for left in room if left < smallest) <= spare
        distinct = (p for p in range(start, parts) if room[p] >= size and room.index(room[p]) == p)
        part = next(distinct, None) if hopeful else None
        if part is not None:
            room[part] -= size
            owners.append(part)
            start = 0
        elif owners:
            part = owners.pop()
            room[part] += sizes[len(owners)]
            start = part + 1
        else:
            return None, True
    return None, False
