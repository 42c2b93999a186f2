"""Where each token goes: the index arithmetic behind every pack, on both backends."""

from functools import cached_property
from typing import Generic

import numpy as np

from jaxpack._core.arrays import ArrayT, Shape
from jaxpack._core.masks import RowStats, find_runs
from jaxpack._core.primitives import int32_offsets, lookup, namespace, true_indices
from jaxpack._core.sizes import round_up
from jaxpack._core.slots import HostSlots, Slots, TracedSlots


class Planner(Generic[ArrayT]):
    """The parts of a plan, each worked out when read. `rows.lengths` must fit `capacity`.

    It runs on JAX or NumPy arrays, and `Slots` holds all that the two do differently. `grid` is the
    true `(batch, seq_len)` of a mask that was widened to a bucket.
    """

    def __init__(
        self,
        mask: ArrayT,
        rows: RowStats[ArrayT],
        align: int,
        capacity: int,
        grid: ArrayT | None = None,
    ) -> None:
        self._mask: ArrayT = mask
        self._rows: RowStats[ArrayT] = rows
        self.seqlens: ArrayT = rows.lengths
        self._starts: ArrayT = int32_offsets(round_up(rows.lengths, align))
        self._align = align
        self.capacity = capacity
        self._is_widened = grid is not None
        self._grid: Shape | ArrayT = mask.shape if grid is None else grid
        kind = HostSlots if isinstance(rows.lengths, np.ndarray) else TracedSlots
        self.slots: Slots[ArrayT] = kind(self._starts, rows.lengths, align, capacity, mask.shape[1])

    @property
    def cu_seqlens(self) -> ArrayT:
        return self._starts if self._align == 1 else int32_offsets(self.seqlens)

    @property
    def cu_seqlens_padded(self) -> ArrayT:
        return namespace(self._starts).minimum(self._starts, self.capacity)

    @property
    def indices(self) -> ArrayT:
        """The flat index in the grid of each slot's token; `batch * seq_len` on filler."""
        if self._align == 1 and self.slots.search_is_cheap:
            return true_indices(self._mask, self.capacity)
        return self.slots.with_filler(self._located, self._grid[0] * self._grid[1])

    @property
    def sources(self) -> ArrayT:
        """As `indices`, but 0 on filler, for a gather that must stay inside the grid."""
        return self.slots.with_filler(self._located, 0)

    @property
    def segment_ids(self) -> ArrayT:
        # Unlike an arange, this is sharded as the lengths are, which an explicit mesh needs.
        numbers = (self.seqlens >= 0).cumsum(dtype="int32")
        return self.slots.with_filler(self.slots.spread(numbers), 0)

    @property
    def positions(self) -> ArrayT:
        return self.slots.with_filler(self.slots.ranks, 0)

    @property
    def aligned_positions(self) -> ArrayT:
        """Positions that keep counting through each row's alignment filler; 0 in the tail."""
        return self.slots.with_zero_tail(self.slots.ranks)

    @property
    def filler_slots(self) -> np.ndarray:
        """Their number varies, so the lengths must be on the host."""
        assert isinstance(self.slots, HostSlots)
        return self.slots.filler

    @cached_property
    def _located(self) -> ArrayT:
        """The flat index of the token in each slot. On filler it is arbitrary."""
        slots = self.slots
        ranks = self.slots.ranks
        width = self._mask.shape[1]
        first, all_unbroken = find_runs(self._mask, self._rows)

        def from_first_token() -> ArrayT:
            rows = namespace(first).arange(len(first), dtype="int32")
            return slots.spread(rows * self._grid[1] + first) + ranks

        def by_search() -> ArrayT:
            found = true_indices(self._mask, self.capacity + 1)
            if self._is_widened:
                found -= found // width * (width - self._grid[1])
            return lookup(found, slots.spread(self.cu_seqlens[:-1]) + ranks)

        return slots.shortcut_if(all_unbroken, from_first_token, by_search)
