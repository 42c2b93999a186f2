"""Segments as host lists, for attention kernels that take one sequence after another."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxpack._core.primitives import int32_offsets
from jaxpack._core.segments import is_start


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """The segments that are not empty, in a flat buffer of `tokens` slots.

    `order` lists the slots of one segment after another. It is `None` if they already stand so
    from slot 0. `adjacent` is false if some segment's slots have gaps between them.
    """

    lengths: list[int]
    tokens: int
    order: np.ndarray | None = None
    adjacent: bool = True

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], tokens: int | None = None) -> "Segments":
        return cls([n for n in lengths if n], sum(lengths) if tokens is None else tokens)

    @classmethod
    def from_ids(cls, segment_ids: np.ndarray) -> "Segments":
        """From ids of shape `(..., tokens)`. Equal ids in different rows are different segments."""
        real = np.flatnonzero(segment_ids)
        if not len(real):
            return cls([], segment_ids.size)
        rows, ids = real // segment_ids.shape[-1], segment_ids.ravel()[real]
        runs = np.flatnonzero(is_start(segment_ids).ravel()[real])
        adjacent = len(set(zip(rows[runs].tolist(), ids[runs].tolist(), strict=True))) == len(runs)
        if not adjacent:
            by_segment = np.lexsort((ids, rows))
            real = real[by_segment]
            runs = np.flatnonzero(is_start(ids[by_segment]) | is_start(rows[by_segment]))
        in_place = adjacent and real[-1] == len(real) - 1
        lengths = np.diff(runs, append=len(real)).tolist()
        return cls(lengths, segment_ids.size, None if in_place else real, adjacent)

    @cached_property
    def batches(self) -> list[tuple[int, int]]:
        """`(count, length)` for each run of neighbours that have one length."""
        return [(len(list(run)), length) for length, run in itertools.groupby(self.lengths)]

    @cached_property
    def by_length(self) -> "Segments":
        """The same segments, shortest first, so that equal lengths form one batch."""
        lengths = np.array(self.lengths, np.int32)
        ranked = np.argsort(lengths, kind="stable")
        shifts = int32_offsets(lengths)[ranked] - int32_offsets(lengths[ranked])[:-1]
        order = np.arange(lengths.sum()) + shifts.repeat(lengths[ranked])
        if self.order is not None:
            order = self.order[order]
        return Segments(lengths[ranked].tolist(), self.tokens, order, self.adjacent)
