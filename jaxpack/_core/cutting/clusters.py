"""Treating the rollouts of a prompt as one unit, which makes a search several times as fast."""

import itertools
from collections.abc import Callable

from jaxpack._core.cutting.units import TRIFLE, Bin, SortedUnits


class Clusters:
    """Runs of units within a subtree that share more than a trifle below its root."""

    def __init__(self, units: SortedUnits, subtrees: list[int], capacity: int) -> None:
        self._capacity = capacity
        self._units = units
        self.starts: list[int] = []
        """The unit at which each but the first starts."""
        common = [*units.common, 0]
        for start, stop in itertools.pairwise([0, *subtrees, len(units)]):
            root = max(common[start], common[stop])
            below = range(max(start, 1), stop)
            self.starts += (x for x in below if common[x] - root <= TRIFLE * units.tokens[x])
        edges = itertools.pairwise([0, *self.starts, len(units)])
        self._clusters = [units.bin(range(*span)) for span in edges]

    def improved(
        self, improve: Callable[[SortedUnits, list[Bin]], list[Bin]], bins: list[Bin]
    ) -> list[Bin]:
        """`improve(units, bins)`, where each cluster that lies in one bin is one unit."""
        units = self._units
        if len(self._clusters) == len(units):
            return improve(units, bins)
        owners = {unit: number for number, each in enumerate(bins) for unit in each.units}
        pieces: list[Bin] = []
        for cluster in self._clusters:
            is_whole = len({owners[unit] for unit in cluster.units}) == 1
            pieces += [cluster] if is_whole else (units.bin([unit]) for unit in cluster.units)
        common = [units.common[piece.units[0]] for piece in pieces]
        coarse = SortedUnits([x.tokens for x in pieces], [x.pairs for x in pieces], common)
        members: list[list[int]] = [[] for _ in bins]
        for number, piece in enumerate(pieces):
            members[owners[piece.units[0]]].append(number)
        found = improve(coarse, list(map(coarse.bin, members)))
        found = [units.bin(unit for x in each.units for unit in pieces[x].units) for each in found]
        # The coarse sizes are estimates, as where a group spans two prompts.
        allowed = max(self._capacity, *(each.tokens for each in bins))
        return found if all(each.tokens <= allowed for each in found) else improve(units, bins)
