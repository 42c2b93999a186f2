"""Rows into steps: a whole number of them, shuffled alike on every platform.

Every version of the order of `PackedBatches` rests on every choice made here, ties included.
"""

import hashlib
import heapq
import itertools

import numpy as np

from jaxpack.data._lengths import int64_offsets
from jaxpack.data._options import Options
from jaxpack.data._order.histogram import Bins


def random_bits(count: int, *key: int | str) -> np.ndarray:
    """`count` outputs of SplitMix64, which never tie.

    NumPy's own generators may change their streams from one release to the next.
    """
    state = hashlib.sha256(" ".join(map(str, key)).encode()).digest()[:8]
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(int.from_bytes(state, "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def permutation(count: int, *key: int | str) -> np.ndarray:
    return np.argsort(random_bits(count, *key))


def whole_steps(rows: Bins, slots: np.ndarray, step_rows: int) -> Bins:
    """Halve the emptiest rows until the last step has one for everybody.

    A row is left empty only when every other row is down to one item.
    """
    held = np.diff(rows.offsets)
    count = len(held)
    missing = -len(held) % step_rows
    if not missing:
        return rows
    sizes = slots[rows.items]
    owners = np.repeat(np.arange(count), held)
    emptiest = np.argsort(rows.sums(slots), kind="stable")[: step_rows - missing]
    held[emptiest] = 0
    # Both heaps give the largest first, and of equals the earliest.
    donors = [(-items, row) for row, items in enumerate(held.tolist()) if items > 1]
    heapq.heapify(donors)
    divisible: list[tuple[int, int, np.ndarray]] = []
    turns = itertools.count()

    def offer(row: np.ndarray) -> None:
        if len(row) > 1:
            heapq.heappush(divisible, (-int(sizes[row].sum()), next(turns), row))

    for row in emptiest:
        offer(np.arange(rows.offsets[row], rows.offsets[row + 1]))
    for new in range(count, count + missing):
        if divisible:
            kept, moved = _halve(heapq.heappop(divisible)[2], sizes)
            offer(kept)
            offer(moved)
            owners[moved] = new
        elif donors:
            donor = heapq.heappop(donors)[1]
            held[donor] -= 1
            owners[rows.offsets[donor] + held[donor]] = new
            if held[donor] > 1:
                heapq.heappush(donors, (-int(held[donor]), donor))
    offsets = int64_offsets(np.bincount(owners, minlength=count + missing))
    return Bins(rows.items[np.argsort(owners, kind="stable")], offsets)


def _halve(row: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    halves: tuple[list[int], list[int]] = ([], [])
    loads = [0, 0]
    for at in row[np.argsort(-sizes[row], kind="stable")].tolist():
        lighter = int((loads[1], len(halves[1])) < (loads[0], len(halves[0])))
        halves[lighter].append(at)
        loads[lighter] += sizes[at]
    return [np.array(half) for half in halves]


def buckets_for(loads: np.ndarray, options: Options) -> np.ndarray:
    """From `(1 + image fields, rows)` slots to the capacities, `(rows, 1 + image fields)`."""
    choices = [np.array(buckets.sizes, np.int64) for buckets in options.all_buckets]
    fitted = [sizes[np.searchsorted(sizes, x)] for sizes, x in zip(choices, loads, strict=True)]
    return np.stack(fitted, axis=1)


def buckets_of(rows: Bins, sizes: np.ndarray, options: Options) -> np.ndarray:
    """The capacities of each row, from the `(1 + image fields, items)` sizes of its items."""
    return buckets_for(np.stack([rows.sums(size) for size in sizes]), options)


def steps_of(buckets: np.ndarray, options: Options, epoch: int) -> np.ndarray:
    """The rows of each step, `(steps, step_rows)`. Rows that need the same buckets go together.

    In version 2 only the tokens' bucket counts, which leaves more of the images' slots empty.
    """
    if not options.shuffle:
        return np.arange(len(buckets)).reshape(-1, options.step_rows)
    if options.order_version == 2:
        buckets = buckets[:, :1]
    rows = permutation(len(buckets), "rows", options.seed, epoch)
    steps = rows[np.lexsort(buckets[rows].T[::-1])].reshape(-1, options.step_rows)
    return steps[permutation(len(steps), "steps", options.seed, epoch)]
