"""Evening out bins, by dealing the contents of two at a time afresh."""

import math
import operator
from collections.abc import Callable, Iterator

from jaxpack._core.cutting.units import TRIFLE, Bin, SortedUnits, causal_pairs

Load = Callable[[Bin], float]
BY_TOKENS: Load = operator.attrgetter("tokens")
BY_WORK: Load = operator.attrgetter("work")

_CLOSE_ENOUGH = 0.005
_MIXING_ROUNDS = 4
_MOST_ROUNDS = 32
_IDLE_ROUNDS = 4
_MOST_SEARCHED = 32
_HEADWAY = 0.8
_GOLDEN = 0.618


def even_out(
    units: SortedUnits, bins: list[Bin], capacity: int, load: Load, level: float
) -> list[Bin]:
    """Lighten the bins whose load is above `level`, for as long as that makes headway."""
    bins = list(bins)
    close = _CLOSE_ENOUGH * level
    above = []
    for turn in range(_MOST_ROUNDS):
        bins.sort(key=load)
        above.append(sum(max(load(each) - level, 0) for each in bins))
        is_stuck = turn >= _IDLE_ROUNDS and above[-1] > _HEADWAY * above[-1 - _IDLE_ROUNDS]
        if is_stuck or not above[-1]:
            break
        for light, heavy in _partners(len(bins), turn):
            old = bins[light], bins[heavy]
            excess, most = _strain(old, capacity, load)
            if len(old[1].units) > 1 and (excess or most > max(level, load(old[0]) + close)):
                new = _dealt(units, *old, capacity, load, close)
                if _strain(new, capacity, load) < (excess, most):
                    bins[light], bins[heavy] = new
    return bins


def mix(units: SortedUnits, bins: list[Bin], capacity: int) -> list[Bin]:
    """Give every bin long rows and short ones, which evens out attention and the number of rows."""
    bins = list(bins)
    close = _CLOSE_ENOUGH * capacity
    for turn in range(_MIXING_ROUNDS):
        bins.sort(key=lambda each: each.pairs)
        for few, many in _partners(len(bins), turn):
            new = _dealt(units, bins[few], bins[many], capacity, BY_TOKENS, close)
            if max(map(BY_TOKENS, new)) <= capacity:
                bins[few], bins[many] = new
    return bins


def even_out_ranks(units: SortedUnits, by_rank: list[list[Bin]], capacity: int) -> None:
    """Make up for a heavy bin in the same rank's other bins, in place."""
    close = _CLOSE_ENOUGH * sum(map(work_of, by_rank)) / len(by_rank)
    for turn in range(2 * _IDLE_ROUNDS):
        by_rank.sort(key=work_of, reverse=True)
        for busy, idle in _partners(len(by_rank), turn):
            first = by_rank[busy]
            second = by_rank[idle]
            gap = work_of(first) - work_of(second)
            for step in reversed(range(len(first))):
                if abs(gap) <= 2 * close:
                    break
                other = (step + turn) % len(first)
                old = first[step], second[other]
                rest = gap - old[0].work + old[1].work
                new = _dealt(units, *old, capacity, BY_WORK, close, rest)
                left = rest + new[0].work - new[1].work
                if max(map(BY_TOKENS, new)) <= capacity and abs(left) < abs(gap) - close:
                    first[step], second[other] = new
                    gap = left


def work_of(bins: list[Bin]) -> float:
    return sum(map(BY_WORK, bins))


def _partners(count: int, turn: int) -> Iterator[tuple[int, int]]:
    """The first with the last, and so on inwards. Odd turns rotate the second half, each anew."""
    half = count // 2
    shift = turn % 2 * math.ceil(turn * _GOLDEN % 1 * (count - half))
    return ((at, count - 1 - (at + shift) % (count - half)) for at in range(half))


def _strain(bins: tuple[Bin, Bin], capacity: int, load: Load) -> tuple[int, float]:
    return max(bins[0].tokens, bins[1].tokens, capacity) - capacity, max(map(load, bins))


def _dealt(
    units: SortedUnits,
    first: Bin,
    second: Bin,
    capacity: int,
    load: Load,
    close: float,
    lead: float = 0,
) -> tuple[Bin, Bin]:
    """Each lot goes to the lighter side, heaviest first. Then a few change sides, to end level.

    The left side starts with a load of `lead`.
    """
    lots, common = _lots(units, first, second)
    lots.sort(key=load, reverse=True)
    is_left = []
    for lot in lots:
        is_left.append(lead <= 0)
        lead += load(lot) if lead <= 0 else -load(lot)

    total = sum(lot.tokens for lot in lots)
    left = sum(lot.tokens for lot, side in zip(lots, is_left, strict=True) if side)
    room = max(capacity - common, total / 2)
    wanted = min(max(left - lead / 2, total - room), room)
    leeway = min(close / 2, room - wanted, wanted - (total - room))
    searched = slice(None, None, len(lots) // _MOST_SEARCHED + 1)
    sizes = [lot.tokens for lot in lots[searched]]
    fixed = left - sum(size for size, side in zip(sizes, is_left[searched], strict=True) if side)
    is_left[searched] = _subset(sizes, is_left[searched], round(wanted - fixed), int(leeway))

    sides: tuple[list[int], list[int]] = [], []
    for lot, side in zip(lots, is_left, strict=True):
        sides[side].extend(lot.units)
    return units.bin(sides[True]), units.bin(sides[False])


def _lots(units: SortedUnits, first: Bin, second: Bin) -> tuple[list[Bin], int]:
    """The subtrees that only one of the bins has, and how many tokens both have.

    A lot counts only the tokens below those, so it can change bins without repeating any.
    """
    merged = sorted(first.units + second.units)
    shared = units.shared(merged)
    in_first = set(first.units)
    in_both = [0] * len(merged)
    places = range(1, len(merged)) if units.is_shared else range(0)
    for order, back in ((places, 0), (reversed(places), 1)):
        depth = 0
        for at in order:
            is_across = (merged[at] in in_first) != (merged[at - 1] in in_first)
            depth = shared[at] if is_across else min(depth, shared[at])
            in_both[at - back] = max(in_both[at - back], depth)

    lots: list[Bin] = []
    for unit, above, held in zip(merged, shared, in_both, strict=True):
        joins_last = above - held > TRIFLE * units.tokens[unit]
        members, tokens, pairs = lots.pop() if joins_last else Bin([], 0, 0)
        counted = above if joins_last else held
        members.append(unit)
        tokens += units.tokens[unit] - counted
        pairs += units.pairs[unit] - causal_pairs(counted)
        lots.append(Bin(members, tokens, pairs))
    distinct = sum(map(units.tokens.__getitem__, merged)) - sum(shared)
    return lots, max(first.tokens + second.tokens - distinct, 0)


def _subset(sizes: list[int], chosen: list[bool], wanted: int, leeway: int) -> list[bool]:
    """Sizes whose sum is within `leeway` of `wanted`, or else nearest to it.

    The earlier ones stay as `chosen` has them where they can.
    """
    # Bit s of sums[n] says whether some of the last n sizes add up to s.
    sums = [1]
    for size in reversed(sizes):
        sums.append(sums[-1] | sums[-1] << size)
    every = sums.pop()
    wanted = min(max(wanted, 0), every.bit_length() - 1)
    below = wanted + 1 - (every & (2 << wanted) - 1).bit_length()
    above = ((every >> wanted) & -(every >> wanted)).bit_length() - 1
    leeway = max(leeway, min(below, above))

    def reaches(rest: int, middle: int) -> bool:
        high = middle + leeway
        return high >= 0 and (rest & (2 << high) - 1).bit_length() > max(middle - leeway, 0)

    found = []
    for size, is_chosen in zip(sizes, chosen, strict=True):
        found.append(is_chosen == reaches(sums.pop(), wanted - size * is_chosen))
        wanted -= size * found[-1]
    return found
