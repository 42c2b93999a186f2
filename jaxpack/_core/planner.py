"""Where each token goes: the index arithmetic behind every pack, on NumPy or JAX arrays."""

from functools import cached_property
from typing import Generic

import numpy as np

from jaxpack._core.arrays import ArrayT
from jaxpack._core.primitives import int32_offsets, lookup, namespace, repeat, true_indices
from jaxpack._core.sizes import round_up


class Slots(Generic[ArrayT]):
    """A buffer that holds sequences of these `seqlens`, which must fit, one after another.

    Token `j` of sequence `i` is in slot `starts[i] + j`. Each part is worked out when it is read.
    """

    def __init__(self, seqlens: ArrayT, capacity: int, align: int = 1) -> None:
        self.seqlens: ArrayT = seqlens
        self.capacity = capacity
        self.align = align
        self.starts: ArrayT = int32_offsets(round_up(seqlens, align))
        self._xp = namespace(seqlens)

    def per_slot(self, values: ArrayT) -> ArrayT:
        """From a value for each sequence to one for each slot. The tail gets the last."""
        return repeat(values, self.starts[:-1], self.capacity)

    def with_filler(self, values: ArrayT, filler: int) -> ArrayT:
        """`values` on the tokens, and `filler` in the other slots."""
        return self._xp.where(self._is_token, values, filler)

    @cached_property
    def numbers(self) -> ArrayT:
        return self._xp.arange(self.capacity, dtype="int32")

    @cached_property
    def ranks(self) -> ArrayT:
        """Each slot's distance from the start of its sequence."""
        return self.numbers - self.per_slot(self.starts[:-1])

    @cached_property
    def _is_token(self) -> ArrayT:
        return self.ranks < self.per_slot(self.seqlens)

    @property
    def cu_seqlens(self) -> ArrayT:
        return int32_offsets(self.seqlens)

    @property
    def cu_seqlens_padded(self) -> ArrayT:
        return self._xp.minimum(self.starts, self.capacity)

    @property
    def segment_ids(self) -> ArrayT:
        # Unlike an arange, this is sharded as the lengths are, which an explicit mesh needs.
        ids = (self.seqlens >= 0).cumsum(dtype="int32")
        return self.with_filler(self.per_slot(ids), 0)

    @property
    def positions(self) -> ArrayT:
        return self.with_filler(self.ranks, 0)

    @property
    def aligned_positions(self) -> ArrayT:
        """Positions that keep counting through each row's alignment filler; 0 in the tail."""
        return self._xp.where(self.numbers < self.starts[-1], self.ranks, 0)

    @property
    def filler_slots(self) -> np.ndarray:
        """Their number varies, so the lengths must be on the host."""
        return np.flatnonzero(~self._is_token)


class Planner(Slots[ArrayT]):
    """The slots of a padded batch's rows, and the cell of the grid that each slot is taken from."""

    def __init__(self, mask: ArrayT, seqlens: ArrayT, capacity: int, align: int = 1) -> None:
        Slots.__init__(self, seqlens, capacity, align)
        self._mask: ArrayT = mask

    @cached_property
    def indices(self) -> ArrayT:
        """The flat index in the grid of each slot's token; `batch * seq_len` on filler."""
        tokens = true_indices(self._mask, self.capacity)
        if self.align == 1:
            return tokens
        found = lookup(tokens, self.per_slot(self.cu_seqlens[:-1]) + self.ranks)
        return self.with_filler(found, self._mask.size)

    @property
    def sources(self) -> ArrayT:
        """As `indices`, but 0 on filler, for a gather that must stay inside the grid."""
        return self.with_filler(self.indices, 0)
