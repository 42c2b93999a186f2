"""The fewest bins that hold the units, and the rank that gets each."""

import math
from collections.abc import Iterator
from functools import partial

from jaxpack._core.cutting.clusters import Clusters
from jaxpack._core.cutting.even import (
    BY_TOKENS,
    BY_WORK,
    even_out,
    even_out_ranks,
    mix,
    work_of,
)
from jaxpack._core.cutting.starts import backtracked, best_fit, by_subtree, in_runs, poured
from jaxpack._core.cutting.units import EMPTY, Bin, SortedUnits

_MOST_REPEATED = 0.05
"""To save a micro-batch, subtrees that fit may be split if that adds at most this token share."""
_WORTHWHILE = 0.05
"""They may also be split to lighten the busiest rank by more than this."""
_NOT_SOUGHT = {False: 0.005, True: 0.02}
"""No search is made to save only this share of the micro-batches.

With shared prefixes a search costs more.
"""


def cut(units: SortedUnits, capacity: int, ranks: int) -> list[list[Bin]]:
    """For each rank, the same number of bins. Each unit must fit one alone."""
    if not len(units):
        return [[EMPTY]] * ranks
    search = _Search(units, capacity, ranks)
    steps, first = search.fewest_steps()
    best = search.shared_out(first, steps)
    if _busiest(best) > (1 + _WORTHWHILE) * work_of(first) / ranks:
        for bins in search.fitted(steps, math.inf):
            other = search.shared_out(bins, steps)
            if _busiest(other) * (1 + _WORTHWHILE) < _busiest(best):
                best = other
    return best


def _busiest(by_rank: list[list[Bin]]) -> float:
    return max(map(work_of, by_rank))


def _tokens(bins: list[Bin]) -> int:
    return sum(each.tokens for each in bins)


class _Search:
    """A *step* is one bin on every rank."""

    def __init__(self, units: SortedUnits, capacity: int, ranks: int) -> None:
        self.units = units
        self.capacity = capacity
        self.ranks = ranks
        self.whole, subtrees = by_subtree(units, capacity)
        self.clusters = Clusters(units, subtrees, capacity)

    def steps_for(self, bins: int) -> int:
        return max(-(-bins // self.ranks), 1)

    def fewest_steps(self) -> tuple[int, list[Bin]]:
        units = self.units
        best = self.whole
        if units.is_shared:
            apart = best_fit([(x, [unit]) for unit, x in enumerate(units.tokens)], self.capacity)
            if self.steps_for(len(apart)) < self.steps_for(len(best)):
                best = [units.bin(members) for _, members in apart]
        most_tokens = (1 + _MOST_REPEATED) * _tokens(best)
        distinct = units.bin(range(len(units))).tokens
        low = tried = self.steps_for(-(-distinct // self.capacity))
        high = self.steps_for(len(best))
        while high - low > _NOT_SOUGHT[units.is_shared] * high:
            if bins := next(self.fitted(tried, most_tokens), None):
                best = bins
                high = tried
            else:
                low = tried + 1
            tried = (low + high) // 2
        return high, best

    def fitted(self, steps: int, most_tokens: float) -> Iterator[list[Bin]]:
        """Ways to fit in so many steps, with no more tokens than that in all."""
        count = steps * self.ranks
        most_tokens = min(most_tokens, count * self.capacity)
        fit = partial(even_out, capacity=self.capacity, load=BY_TOKENS, level=self.capacity)
        for start in self._starts(count, most_tokens):
            if start and _tokens(start) <= most_tokens:
                bins = self.clusters.improved(fit, start)
                if max(map(BY_TOKENS, bins)) <= self.capacity:
                    yield bins

    def _starts(self, count: int, most_tokens: float) -> Iterator[list[Bin]]:
        """Those that repeat the fewest tokens come first."""
        units = self.units
        yield in_runs(units, count, self.clusters.starts)
        if count < len(self.whole):
            yield poured(units, self.whole, count, self.capacity)
        if len(self.clusters.starts) < len(units) - 1:
            yield in_runs(units, count, range(1, len(units)))
        yield backtracked(units, count, self.capacity, most_tokens)

    def _evened(self, units: SortedUnits, bins: list[Bin]) -> list[Bin]:
        bins = mix(units, bins, self.capacity)
        load = BY_WORK if self.ranks > 1 else BY_TOKENS
        return even_out(units, bins, self.capacity, load, sum(map(load, bins)) / len(bins))

    def shared_out(self, bins: list[Bin], steps: int) -> list[list[Bin]]:
        """A step's bins are alike, and its heaviest goes to the rank with the least work."""
        bins = bins + [EMPTY] * (min(steps * self.ranks, len(self.units)) - len(bins))
        bins = self.clusters.improved(self._evened, bins)
        bins.sort(key=BY_WORK, reverse=True)
        bins += [EMPTY] * (steps * self.ranks - len(bins))
        by_rank: list[list[Bin]] = [[] for _ in range(self.ranks)]
        work = [0.0] * self.ranks
        for step in range(steps):
            idlest_first = sorted(range(self.ranks), key=work.__getitem__)
            for at, rank in enumerate(idlest_first, step * self.ranks):
                by_rank[rank].append(bins[at])
                work[rank] += bins[at].work
        even_out_ranks(self.units, by_rank, self.capacity)
        return by_rank
