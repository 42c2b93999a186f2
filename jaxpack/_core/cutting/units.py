"""What a set of rows costs, when a beginning that several of them share counts once."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

PAIRS_PER_TOKEN = 12_288
"""So many pairs of a query and a key cost as much as one token, in a transformer of width 2,048."""
TRIFLE = 0.02
"""Two units may be parted freely if they share no more than this much of their tokens."""


class Bin(NamedTuple):
    units: list[int]
    """In rising order."""
    tokens: int
    pairs: int

    @property
    def work(self) -> float:
        return self.tokens + self.pairs / PAIRS_PER_TOKEN


EMPTY = Bin([], 0, 0)


def causal_pairs(tokens: int) -> int:
    return tokens * (tokens + 1) // 2


class SortedUnits:
    """Rows, or groups of rows that stay together, sorted as words in a dictionary.

    Unit `i` alone has `tokens[i]` and `pairs[i]`. Its first `common[i]` tokens are those of the
    unit before it.
    """

    def __init__(self, tokens: list[int], pairs: list[int], common: list[int]) -> None:
        self.tokens = tokens
        self.pairs = pairs
        self.common = common
        self.is_shared = any(common)
        # _least[n][i] is the least of the 2 ** n entries from common[i] on.
        self._least = [common]
        least = np.array(common)
        while self.is_shared and len(least) > (span := 2 ** (len(self._least) - 1)):
            least = np.minimum(least[:-span], least[span:])
            self._least.append(least.tolist())

    def __len__(self) -> int:
        return len(self.tokens)

    def shared(self, units: Sequence[int]) -> list[int]:
        """For each of `units`, in rising order, the tokens that the one before it has too."""
        if not self.is_shared or not units:
            return [0] * len(units)
        found = [0]
        for before, unit in itertools.pairwise(units):
            level = (unit - before).bit_length() - 1
            least = self._least[level]
            found.append(min(least[before + 1], least[unit + 1 - (1 << level)]))
        return found

    def bin(self, units: Iterable[int]) -> Bin:
        members = sorted(units)
        shared = self.shared(members) if self.is_shared else []
        tokens = sum(map(self.tokens.__getitem__, members)) - sum(shared)
        pairs = sum(map(self.pairs.__getitem__, members)) - sum(map(causal_pairs, shared))
        return Bin(members, tokens, pairs)


class Groups(SortedUnits):
    """A unit for each of `groups` of rows, which are in the order of their first members.

    In the tree a group hangs where its first member does, which guides the search, and never makes
    a bin seem too small. A bin is measured by all its rows.
    """

    def __init__(self, rows: SortedUnits, groups: list[Bin]) -> None:
        common = rows.shared([group.units[0] for group in groups])
        super().__init__([x.tokens for x in groups], [x.pairs for x in groups], common)
        self._rows = rows
        self._groups = groups
        self._are_single = all(len(group.units) == 1 for group in groups)

    def bin(self, units: Iterable[int]) -> Bin:
        if self._are_single:
            return super().bin(units)
        members = sorted(units)
        rows = (row for unit in members for row in self._groups[unit].units)
        return self._rows.bin(rows)._replace(units=members)
