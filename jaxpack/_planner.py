"""Where each token goes: the index arithmetic behind every pack, on both backends."""

from functools import cached_property
from typing import Any

from jax import lax

from jaxpack._masks import Rows
from jaxpack._primitives import lookup, namespace, offsets_of, on_host, owners, true_indices
from jaxpack._sizes import round_up


class Planner:
    """The parts of a plan, each worked out when first read. `rows.lengths` must fit `capacity`.

    The buffer is handled as `(units, align)`, so that rows are looked up once a unit and not once
    a slot. `grid` is the true `(batch, seq_len)` of a mask that was widened to a bucket.
    """

    def __init__(self, real: Any, rows: Rows, align: int, capacity: int, grid: Any = None) -> None:
        self._real, self._rows, self._align, self._capacity = real, rows, align, capacity
        self._widened = grid is not None
        self._batch, self._seq_len = real.shape if grid is None else (grid[0], grid[1])
        self.seqlens = rows.lengths

    @cached_property
    def cu_seqlens(self) -> Any:
        return offsets_of(self.seqlens)

    @property
    def cu_seqlens_padded(self) -> Any:
        return namespace(self.seqlens).minimum(self._starts, self._capacity)

    @property
    def indices(self) -> Any:
        """The flat index in the grid of each slot's token; `batch * seq_len` on filler."""
        if on_host(self._real) and self._align == 1:
            return true_indices(self._real, self._capacity)
        return self._slots(self._is_token, self._found, self._batch * self._seq_len)

    @property
    def sources(self) -> Any:
        """As `indices`, but 0 on filler, for a gather that must stay inside the grid."""
        return self._slots(self._is_token, self._found, 0)

    @property
    def blank(self) -> Any:
        """The slots of filler. Their number depends on the lengths, so those must be on the host."""
        size = self._capacity - int(self.cu_seqlens[-1])
        # The n-th slot of filler follows n others, and the tokens of the rows up to its own.
        row = owners(self._starts - self.cu_seqlens, size, self._align)
        return namespace(row).arange(size) + lookup(self.cu_seqlens, row + 1)

    @property
    def segment_ids(self) -> Any:
        return self._slots(self._is_token, self._row + 1, 0)

    @property
    def positions(self) -> Any:
        return self._slots(self._is_token, self._rank, 0)

    @property
    def aligned_positions(self) -> Any:
        """Positions that keep counting through each row's alignment filler."""
        return self._slots(self._row < len(self.seqlens), self._rank, 0)

    @cached_property
    def _found(self) -> Any:
        real = self._real
        row, rank, cu_seqlens, width = self._row, self._rank, self.cu_seqlens, real.shape[1]

        def by_search() -> Any:
            found = true_indices(real, self._capacity + 1)
            if self._widened:
                found -= found // max(width, 1) * (width - self._seq_len)
            return lookup(found, lookup(cu_seqlens, row) + rank)

        def from_first_token() -> Any:
            row_starts = lax.iota("int32", real.shape[0]) * self._seq_len + self._rows.first
            return lookup(row_starts, row) + rank

        def on_cpu() -> Any:
            return lax.cond(self._rows.all_unbroken, from_first_token, by_search)

        # On an accelerator the search is cheap, and a branch would wait for the host.
        if on_host(real) or not real.size:
            return by_search()
        return lax.platform_dependent(cpu=on_cpu, default=by_search)

    @cached_property
    def _starts(self) -> Any:
        return offsets_of(round_up(self.seqlens, self._align))

    @cached_property
    def _row(self) -> Any:
        units = -(-self._capacity // self._align)
        longest = min(-(-self._real.shape[1] // self._align), units)
        return owners(self._starts // self._align, units, longest)[:, None]

    @cached_property
    def _rank(self) -> Any:
        slots = namespace(self.seqlens).arange(len(self._row) * self._align, dtype="int32")
        return slots.reshape(-1, self._align) - lookup(self._starts, self._row)

    @cached_property
    def _is_token(self) -> Any:
        if self._align == 1:
            return self._row < len(self.seqlens)
        xp = namespace(self.seqlens)
        return self._rank < lookup(xp.append(self.seqlens, xp.int32(0)), self._row)

    def _slots(self, keep: Any, values: Any, otherwise: Any) -> Any:
        return namespace(self.seqlens).where(keep, values, otherwise).ravel()[: self._capacity]
