"""Where each token goes: the index arithmetic behind every pack, on both backends."""

from functools import cached_property
from typing import Any

import numpy as np
from jax import lax

from jaxpack._core.masks import Rows, find_runs
from jaxpack._core.primitives import lookup, namespace, offsets_of, on_host, owners, true_indices
from jaxpack._core.sizes import round_up


class Planner:
    """The parts of a plan, each worked out when read. `rows.lengths` must fit `capacity`.

    It runs on JAX or NumPy arrays, with a shortcut for each where it has one. `grid` is the true
    `(batch, seq_len)` of a mask that was widened to a bucket. On the host, a `capacity` of `None`
    is the exact total.
    """

    def __init__(
        self, mask: Any, rows: Rows, align: int, capacity: int | None, grid: Any = None
    ) -> None:
        self._mask, self._rows, self._align = mask, rows, align
        self._grid, self._on_host, self._xp = grid, on_host(rows.lengths), namespace(rows.lengths)
        self._batch, self._seq_len = mask.shape if grid is None else (grid[0], grid[1])
        self.seqlens = rows.lengths
        self._spans = round_up(self.seqlens, align)
        self._starts = offsets_of(self._spans)
        self._is_exact = capacity is None
        self.capacity = int(self._starts[-1]) if capacity is None else capacity

    @property
    def cu_seqlens(self) -> Any:
        return self._starts if self._align == 1 else offsets_of(self.seqlens)

    @property
    def cu_seqlens_padded(self) -> Any:
        return self._xp.minimum(self._starts, self.capacity)

    @property
    def indices(self) -> Any:
        """The flat index in the grid of each slot's token; `batch * seq_len` on filler."""
        if self._on_host and self._align == 1:
            return true_indices(self._mask, self.capacity)
        return self._on_tokens(self._locate(), self._batch * self._seq_len)

    @property
    def sources(self) -> Any:
        """As `indices`, but 0 on filler, for a gather that must stay inside the grid."""
        return self._on_tokens(self._locate(), 0)

    @property
    def segment_ids(self) -> Any:
        # Unlike an arange, this is sharded as the lengths are, which an explicit mesh needs.
        numbers = (self.seqlens >= 0).cumsum(dtype="int32")
        return self._on_tokens(self._for_each_slot(numbers), 0)

    @property
    def positions(self) -> Any:
        return self._on_tokens(self._rank.copy(), 0)

    @property
    def aligned_positions(self) -> Any:
        """Positions that keep counting through each row's alignment filler; 0 in the tail."""
        if self._is_exact:
            return self._rank
        is_inside = self._slots < self._starts[-1]
        return self._xp.where(is_inside, self._rank, 0).ravel()[: self.capacity]

    @cached_property
    def blank(self) -> np.ndarray:
        """The slots of filler. Their number varies, so the lengths must be on the host."""
        gaps = (self._starts[:-1] + self.seqlens)[:, None] + np.arange(self._align - 1)
        gaps = gaps[gaps < self._starts[1:, None]]
        if self._is_exact:
            return gaps
        return np.append(gaps, np.arange(self._starts[-1], self.capacity))

    @cached_property
    def _rank(self) -> Any:
        return self._slots - self._for_each_slot(self._starts[:-1])

    def _locate(self) -> Any:
        """The flat index of the token in each slot. On filler it is arbitrary."""
        rank, width = self._rank, self._mask.shape[1]
        first, all_unbroken = find_runs(self._mask, self._rows)

        def from_first_token() -> Any:
            rows = self._xp.arange(len(first), dtype="int32")
            return self._for_each_slot(rows * self._seq_len + first) + rank

        def by_search() -> Any:
            found = true_indices(self._mask, self.capacity + 1)
            if self._grid is not None:
                found -= found // width * (width - self._seq_len)
            return lookup(found, self._for_each_slot(self.cu_seqlens[:-1]) + rank)

        if self._on_host:
            return from_first_token() if all_unbroken else by_search()
        # On an accelerator the search is cheap, and a branch would wait for the host.
        return lax.platform_dependent(
            cpu=lambda: lax.cond(all_unbroken, from_first_token, by_search), default=by_search
        )

    @cached_property
    def _units(self) -> Any:
        """On the host, the slots of each row. In JAX, the row of each `align` slots."""
        if self._is_exact:
            return self._spans
        if self._on_host:
            return np.diff(self._starts[:-1], append=self.capacity)
        units = -(-self.capacity // self._align)
        longest = min(-(-self._mask.shape[1] // self._align), units)
        return owners(self._starts // self._align, units, longest)[:, None]

    @property
    def _slots(self) -> Any:
        if self._on_host:
            return np.arange(self.capacity, dtype=np.int32)
        return lax.iota("int32", len(self._units) * self._align).reshape(-1, self._align)

    def _for_each_slot(self, values: Any) -> Any:
        """The value of each slot's row. The tail counts as part of the last row."""
        if not len(values):
            return self._xp.zeros_like(self._slots)
        return values.repeat(self._units) if self._on_host else lookup(values, self._units)

    def _on_tokens(self, values: Any, filler: Any) -> Any:
        """`values`, which this may overwrite, with `filler` on filler."""
        if self._on_host:
            values[self.blank] = filler
            return values
        is_token = self._rank < self._for_each_slot(self.seqlens)
        return self._xp.where(is_token, values, filler).ravel()[: self.capacity]
