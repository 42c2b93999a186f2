"""A `Mask` as host lists, for attention kernels that take one sequence after another."""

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

    Attributes:
        lengths: the queries of each segment.
        tokens: the slots of the buffer.
        order: the slots of one segment after another, or `None` if they stand so from slot 0.
        adjacent: false if some segment's slots have gaps between them.
        keys: each segment's keys, where those are not its queries. A causal mask or a window lines
            up the last query with the last key.
        blocks: the block id of each token, in that order.
        is_tree: whether the segments are the runs of a prefix tree, depth first.
    """

    lengths: list[int]
    tokens: int
    order: np.ndarray | None = None
    adjacent: bool = True
    keys: "Segments | None" = None
    blocks: np.ndarray | None = None
    is_tree: bool = False

    @classmethod
    def from_lengths(cls, lengths: Sequence[int]) -> "Segments":
        return cls([n for n in lengths if n], sum(lengths))

    @classmethod
    def from_ids(cls, segment_ids: np.ndarray) -> "Segments":
        """From ids of shape `(..., tokens)`. Equal ids in different rows are different segments."""
        real = np.flatnonzero(segment_ids)
        if not len(real):
            return cls([], segment_ids.size)
        rows = real // segment_ids.shape[-1]
        ids = segment_ids.ravel()[real]
        runs = np.flatnonzero(is_start(segment_ids).ravel()[real])
        adjacent = len(set(zip(rows[runs].tolist(), ids[runs].tolist(), strict=True))) == len(runs)
        if not adjacent:
            by_segment = np.lexsort((ids, rows))
            real = real[by_segment]
            runs = np.flatnonzero(is_start(ids[by_segment]) | is_start(rows[by_segment]))
        in_place = adjacent and real[-1] == len(real) - 1
        lengths = np.diff(runs, append=len(real)).tolist()
        return cls(lengths, segment_ids.size, None if in_place else real, adjacent)

    @classmethod
    def from_blocks(cls, segment_ids: np.ndarray, block_ids: np.ndarray) -> "Segments":
        segments = cls.from_ids(segment_ids)
        blocks = block_ids.ravel()[segments.slots].astype(np.int64)
        return dataclasses.replace(segments, blocks=blocks) if blocks.any() else segments

    @classmethod
    def from_two_buffers(cls, segment_ids: np.ndarray, key_ids: np.ndarray) -> "Segments":
        """For cross-attention. A segment that lacks queries or keys is left out."""
        queries, keys = (cls.from_ids(ids)._by_name(ids) for ids in (segment_ids, key_ids))
        names = [name for name in queries if name in keys]
        found = cls._of_slots([queries[name] for name in names], segment_ids.size)
        seen = cls._of_slots([keys[name] for name in names], key_ids.size)
        return dataclasses.replace(found, keys=seen)

    @classmethod
    def from_branches(cls, ids: np.ndarray, last_ids: np.ndarray) -> "Segments":
        """Each run of tokens between forks is a segment, whose keys go back to the tree's root.

        A run that went on past a fork would let a NaN in one branch reach the others' prefix.
        """
        if np.array_equal(ids, last_ids):
            return cls.from_ids(ids)
        starts = np.flatnonzero(is_start(ids) | is_start(last_ids))
        rows = (starts // ids.shape[-1]).tolist()
        runs = np.split(np.arange(ids.size), starts[1:])
        firsts, lasts = (x.ravel()[starts].tolist() for x in (ids, last_ids))
        queries = []
        keys = []
        # The runs come depth first, so a run's ancestors are on a stack.
        above: list[tuple[tuple[int, int], np.ndarray]] = []
        for row, first, last, run in zip(rows, firsts, lasts, runs, strict=True):
            if first:
                while above and above[-1][0] < (row, first):
                    above.pop()
                above.append(((row, last), run))
                queries.append(run)
                keys.append(np.concatenate([run for _, run in above]))
        found, seen = (cls._of_slots(slots, ids.size) for slots in (queries, keys))
        return dataclasses.replace(found, keys=seen, is_tree=True)

    @classmethod
    def _of_slots(cls, slots: list[np.ndarray], tokens: int) -> "Segments":
        order = np.concatenate([np.arange(0), *slots])
        in_place = np.array_equal(order, np.arange(len(order)))
        return cls(list(map(len, slots)), tokens, None if in_place else order)

    def _by_name(self, ids: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """The slots of each segment, by its row and its id."""
        pieces = np.split(self.slots, int32_offsets(np.array(self.lengths, np.int32))[1:])[:-1]
        return {(int(x[0]) // ids.shape[-1], int(ids.flat[x[0]])): x for x in pieces}

    @property
    def slots(self) -> np.ndarray:
        return np.arange(sum(self.lengths)) if self.order is None else self.order

    @cached_property
    def batches(self) -> list[tuple[int, int, int]]:
        """`(count, queries, keys)` for each run of neighbours that have one shape."""
        shapes = zip(self.lengths, (self.keys or self).lengths, strict=True)
        return [(len(list(run)), *shape) for shape, run in itertools.groupby(shapes)]

    @cached_property
    def by_length(self) -> "Segments":
        """The same segments, shortest first, so that equal lengths form one batch."""
        assert self.keys is None and self.blocks is None
        lengths = np.array(self.lengths, np.int32)
        ranked = np.argsort(lengths, kind="stable")
        shifts = int32_offsets(lengths)[ranked] - int32_offsets(lengths[ranked])[:-1]
        order = np.arange(lengths.sum()) + shifts.repeat(lengths[ranked])
        return Segments(lengths[ranked].tolist(), self.tokens, self.slots[order], self.adjacent)
