"""Choosing each batch's bucket, when every new bucket costs a compilation.

Only token counts go into the choice, and no clock, so all processes of a job choose alike.
"""

import bisect
import collections
import math
from collections.abc import Sequence

import numpy as np

from jaxpack._core.buckets import Buckets

FULLEST = 7 / 8
"""A buffer that is a larger share of its grid than this is not worth the moves to and from it."""
HEADROOM = (9 / 8, 7 / 4, math.inf)
"""A batch that fits no compiled bucket gets one up to so many times as large as it needs. The more
buckets there are, the more the batches vary, and the third is as large as any batch can need."""
PRICES = (1, 1.5, 2, 16, 64, 256, 1024, math.inf)
"""How many padded steps a second, a third or a later bucket must have saved. The first few come
early, since almost any run repays them. Only a long run earns more."""


def allowed_sizes(cells: int, buckets: Buckets | None) -> list[int]:
    """Those that would gain on a grid of this many cells. It may be none."""
    if buckets is None:
        multiple = min(2 ** max(cells.bit_length() - 7, 0), 128)
        buckets = Buckets.geometric(
            max(cells, 1), min_size=max(cells // 64, 1), max_waste=1 / 32, multiple=multiple
        )
    return [size for size in buckets.sizes if size <= FULLEST * cells]


class Capacities:
    """The buckets of one program on one grid."""

    def __init__(self, cells: int, buckets: Buckets | None) -> None:
        self._cells = cells
        self._allowed = allowed_sizes(cells, buckets)
        self._compiled: list[int] = []
        self._needed: collections.Counter[int] = collections.Counter()
        """How many batches had each size as the smallest that held them."""

    def choose(self, tokens: int) -> int | None:
        """The bucket for the next batch, if any holds it."""
        fitting = self._allowed[bisect.bisect_left(self._allowed, tokens) :]
        if not fitting:
            return None
        self._needed[fitting[0]] += 1
        if not self._compiled or self._compiled[-1] < tokens:
            headroom = HEADROOM[min(len(self._compiled), len(HEADROOM) - 1)]
            roomy = (size for size in fitting if size <= headroom * tokens)
            self._compiled.append(max(roomy, default=fitting[0]))
        elif tighter := self._worth_compiling():
            bisect.insort(self._compiled, tighter)
        return self._compiled[bisect.bisect_left(self._compiled, tokens)]

    def _worth_compiling(self) -> int | None:
        """The bucket that would have saved the most on the batches so far, if that is enough."""
        sizes, counts = np.array(sorted(self._needed.items())).T
        savings = _savings(sizes, counts, self._compiled)
        price = PRICES[min(len(self._compiled), len(PRICES)) - 1] * self._cells
        return int(sizes[savings.argmax()]) if savings.max() >= price else None


def _savings(sizes: np.ndarray, counts: np.ndarray, compiled: Sequence[int]) -> np.ndarray:
    """For each of the sorted `sizes`, the slots that it would have saved as one more bucket."""
    used = np.array(compiled)[np.searchsorted(compiled, sizes)]
    so_far = counts.cumsum()
    in_smaller_buckets = (so_far - counts)[np.searchsorted(used, used)]
    return (used - sizes) * (so_far - in_smaller_buckets)
