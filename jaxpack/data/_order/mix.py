"""Rows as mixed as a shuffle would make them, and as full as best fit does.

Best fit gives rows of like lengths. Pairs of rows then trade units at random, and only where both
still fit. So the number of rows never changes, and no draw can fail.
Versions 2 and 3 of the order rest on every choice made here, the constants included.
"""

import numpy as np

from jaxpack.data._lengths import int64_offsets, ranges
from jaxpack.data._options import Options
from jaxpack.data._order.histogram import Bins
from jaxpack.data._order.steps import buckets_of, permutation, random_bits

# Rows with no free slot can trade only equal sums, so they are filled to this many in a thousand.
_FILL = 996
# Rows trade within blocks of at most this many, whose arrays stay in the cache.
_BLOCK_ROWS = 2048


def roomy_rows(totals: np.ndarray, options: Options) -> np.ndarray:
    """How many rows these totals fill, with room left to trade. Rounded down.

    The first axis has the slots, and then the entries of each image field.
    """
    capacities = (options.capacity, *options.images.values())
    return np.max([1000 * x // (_FILL * n) for x, n in zip(totals, capacities, strict=False)], 0)


def with_room(rows: Bins, sizes: np.ndarray, options: Options) -> Bins:
    """Halve the most crowded rows, whole steps at a time, to leave room for trades.

    `sizes` has the slots of each unit, and then its needs of `options.limits`.
    """
    held = np.diff(rows.offsets)
    packed = sizes[:, rows.items]
    if (packed == packed[:, :1]).all():
        return rows
    wanted = int(roomy_rows(packed.sum(1), options)) - len(held)
    spare = max(min(wanted, int((held > 1).sum())), 0) // options.step_rows * options.step_rows
    crowded = np.argsort(-held, kind="stable")[:spare]
    middles = rows.offsets[crowded] + held[crowded] // 2
    return Bins(rows.items, np.sort(np.append(rows.offsets, middles)))


def mix(
    rows: Bins, sizes: np.ndarray, limits: tuple[int, ...], options: Options, epoch: int
) -> Bins:
    """The same units in as many rows. `sizes` has their slots, and then their needs of `limits`."""
    room = _room_in(rows, sizes[0], limits, options)
    rows = _mix_within(rows, sizes, room, options.seed, epoch)
    if options.order_version == 2 or all(len(x.sizes) == 1 for x in options.image_buckets.values()):
        return rows
    # Each row now keeps to the buckets that it has, so a trade can only lead to smaller ones.
    fields = len(options.all_buckets)
    room[:fields] = buckets_of(rows, sizes[:fields], options).T
    return _mix_within(rows, sizes, room, options.seed, epoch, 0)


def _room_in(
    rows: Bins, slots: np.ndarray, limits: tuple[int, ...], options: Options
) -> np.ndarray:
    """What each row may hold, `(1 + limits, rows)`. The emptiest step keeps to its own bucket."""
    loads = rows.sums(slots)
    room = np.array([options.capacity, *limits], np.int64)[:, None].repeat(len(loads), axis=1)
    emptiest = np.argsort(loads, kind="stable")[: options.step_rows]
    room[0, emptiest] = options.buckets.size_for(int(loads[emptiest].max(initial=0)))
    return room


def _mix_within(rows: Bins, sizes: np.ndarray, room: np.ndarray, *key: int) -> Bins:
    """Trade units so that `sizes[k]` of a row's units add up to `room[k]` at most."""
    held = np.diff(rows.offsets)
    if not len(held):
        return rows
    rounds = _most_rounds(len(rows.items), len(held))
    owners = np.empty_like(rows.items)
    blocks = np.array_split(permutation(len(held), "blocks", *key), -(-len(held) // _BLOCK_ROWS))
    for number, block in enumerate(blocks):
        places = ranges(rows.offsets[block], held[block])
        in_block = np.arange(len(block)).repeat(held[block])
        own_sizes = sizes[:, rows.items[places]]
        own_room = room[:, block]
        # Six trades for each row mix the lengths. A small set makes more, so that no row recurs.
        wanted = max(6 * len(block), 2048)
        for turn in range(rounds):
            trades, freed = _trade(in_block, own_sizes, own_room, *key, number, turn)
            # Uniform rows are slow to end, so the trading goes on for as long as some do.
            wanted = max(wanted - trades, 2 * len(block) if freed else 0)
            if not wanted:
                break
        owners[places] = block[in_block]
    offsets = int64_offsets(np.bincount(owners, minlength=len(held)))
    return Bins(rows.items[_shuffled_by(owners, "places", *key)], offsets)


def _most_rounds(units: int, rows: int) -> int:
    """Where few trades fit, more rounds are tried if they are cheap, or rows hold much to mix."""
    if units <= rows:
        return 0
    return min(max(2**22 // (units + 4 * rows), 12 * units // rows), 8 * (rows - 1), 512)


def _shuffled_by(rows: np.ndarray, *key: int | str) -> np.ndarray:
    """The indices that sort `rows`, with ties in random order."""
    # One sort of distinct integers is the same everywhere, and much faster than a stable argsort.
    index_bits = len(rows).bit_length()
    row_bits = int(rows.max(initial=0)).bit_length()
    noise_bits = 63 - index_bits - row_bits
    noise = random_bits(len(rows), *key).view(np.int64) & (2**noise_bits - 1)
    keys = (rows << noise_bits | noise) << index_bits | np.arange(len(rows))
    return np.sort(keys) & (2**index_bits - 1)


def _trade(owners: np.ndarray, sizes: np.ndarray, room: np.ndarray, *key: int) -> tuple[int, bool]:
    """One round, which changes `owners`. Counts its trades, and says if any ended a uniform row.

    The rows are lined up at random, each with its units in random order, and row `p` of the first
    half is paired with row `p` of the second. They swap their leading units, up to a cut in each.
    The two cuts are drawn from all those after which both rows fit.
    """
    count = room.shape[1]
    half = count // 2
    line = permutation(count, "pairs", *key)
    seats = np.empty_like(line)
    seats[line] = np.arange(count)
    seated = seats[owners]
    units = _shuffled_by(seated, "units", *key)
    held = np.bincount(seated, minlength=count)
    starts = int64_offsets(held)
    # For a cut after each unit of the first half, the partner's cut may be from `low` to `high`.
    pair = np.arange(half).repeat(held[:half])
    cut = np.arange(1, len(pair) + 1)
    # A row that gives all its units must get some, and would gain nothing by getting all.
    gives_all = cut == starts[1:][pair]
    low = starts[half:][pair] + gives_all
    high = starts[half + 1 :][pair] + 1 - gives_all
    for size, most in zip(sizes, room, strict=True):
        if 2 * held.max() * size.max(initial=0) <= most.min():
            continue
        sums = int64_offsets(size[units])
        before = sums[starts]
        free = most[line] - np.diff(before)
        even = sums[cut] + (before[half : 2 * half] - before[:half])[pair]
        low = np.maximum(low, sums.searchsorted(even - free[half:][pair]))
        high = np.minimum(high, sums.searchsorted(even + free[pair], "right"))
    ways = int64_offsets(np.maximum(high - low, 0))
    choices = np.diff(ways[starts[: half + 1]])
    traders = np.flatnonzero(choices)
    noise = random_bits(len(traders), "cuts", *key).view(np.int64) & (2**63 - 1)
    way = ways[starts[traders]] + noise % choices[traders]
    at = ways.searchsorted(way, "right") - 1
    givers = np.append(traders, traders + half)
    given = np.append(cut[at], low[at] + way - ways[at]) - starts[givers]
    freed = _uniform_rows_ended(sizes[0][units], starts[givers], given, held[givers])
    given *= np.tile(freed >= 0, 2)
    takers = line[np.append(traders + half, traders)]
    owners[units[ranges(starts[givers], given)]] = takers.repeat(given)
    return int((freed >= 0).sum()), bool((freed > 0).any())


def _uniform_rows_ended(
    slots: np.ndarray, starts: np.ndarray, given: np.ndarray, held: np.ndarray
) -> np.ndarray:
    """By how many each pair's trade would lower its uniform rows, which repeat one length.

    Truncation gives many units one length, which tends to divide the capacity. They fit each other
    so well that they would gather in such rows, so no trade may raise their number.
    """
    powers = np.stack([np.arange(len(slots) + 1), int64_offsets(slots), int64_offsets(slots**2)])
    whole, leading = (powers[:, starts + n] - powers[:, starts] for n in (held, given))
    traded = whole - leading + np.roll(leading, len(starts) // 2, axis=1)
    before, after = (
        ((n > 1) & (n * squares == total**2)).reshape(2, -1).sum(0)
        for n, total, squares in (whole, traded)
    )
    return before - after
