"""Where each token goes: the index arithmetic behind every pack, on NumPy or JAX arrays."""

from functools import cached_property
from typing import Any, Generic

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpack._core.arrays import ArrayT
from jaxpack._core.primitives import (
    int32_offsets,
    lookup,
    namespace,
    spans_of_slots,
    true_indices,
    with_shortcut,
)
from jaxpack._core.runs import TokenRuns
from jaxpack._core.sizes import round_up


class Slots(Generic[ArrayT]):
    """A buffer that holds sequences of these `seqlens`, which must fit, one after another.

    Token `j` of sequence `i` is in slot `starts[i] + j`. Each part is worked out when it is read.
    No sequence is longer than `longest`, if that is given.
    """

    def __init__(
        self, seqlens: ArrayT, capacity: int, align: int = 1, longest: int | None = None
    ) -> None:
        self.seqlens: ArrayT = seqlens
        self.capacity = capacity
        self.align = align
        self.starts: ArrayT = int32_offsets(round_up(seqlens, align))
        self._xp = namespace(seqlens)
        self._longest = longest

    def per_slot(self, values: ArrayT) -> ArrayT:
        """From a value for each sequence to one for each slot. The tail gets the last."""
        if not len(values):
            return self._xp.zeros(self.capacity, values.dtype)
        if isinstance(values, np.ndarray):
            return values.repeat(self._widths)
        return lookup(values, self._owners).repeat(self.align)[: self.capacity]

    @cached_property
    def _widths(self) -> np.ndarray:
        widths = np.subtract(self.starts[1:], self.starts[:-1], dtype=np.intp)
        widths[-1] = self.capacity - self.starts[-2]
        return widths

    @cached_property
    def _owners(self) -> Array:
        """The sequence of each unit of `align` slots."""

        def in_units(slots: int) -> int:
            return -(-slots // self.align)

        longest = None if self._longest is None else in_units(self._longest)
        return spans_of_slots(self.starts[:-1] // self.align, in_units(self.capacity), longest)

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
        if self.align == 1:
            return self.numbers < self.starts[-1]
        return self.ranks < self.per_slot(self.seqlens)

    @property
    def cu_seqlens(self) -> ArrayT:
        return self.starts.copy() if self.align == 1 else int32_offsets(self.seqlens)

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
        if self._xp is np and self.starts[-1] == self.capacity:
            return self.ranks
        return self._xp.where(self.numbers < self.starts[-1], self.ranks, 0)

    @property
    def filler_slots(self) -> np.ndarray:
        """Their number varies, so the lengths must be on the host."""
        return np.logical_not(self._is_token).nonzero()[0]


class Planner(Slots[ArrayT]):
    """The slots of a padded batch's rows, and the cell of the grid that each slot is taken from.

    A mask of JAX comes with its `runs`. NumPy lists a mask's tokens as fast as it would find those.
    """

    def __init__(
        self,
        mask: ArrayT,
        seqlens: ArrayT,
        capacity: int,
        align: int,
        runs: TokenRuns | None = None,
    ) -> None:
        Slots.__init__(self, seqlens, capacity, align, longest=mask.shape[1])
        self._mask: ArrayT = mask
        self._runs = runs

    @property
    def indices(self) -> ArrayT:
        """The flat index in the grid of each slot's token; `batch * seq_len` on filler."""
        return self._cells(filler=self._mask.size)

    @property
    def sources(self) -> ArrayT:
        """As `indices`, but 0 on filler, for a gather that must stay inside the grid."""
        return self._cells(filler=0)

    def _cells(self, filler: int) -> Any:
        if self._runs is not None:
            return self.with_filler(self._located(self._runs), filler)
        if len(self._listed) == self.capacity:
            return self._listed
        cells = np.full(self.capacity, filler, np.intp)
        cells[self._is_token] = self._listed
        return cells

    @cached_property
    def _listed(self) -> np.ndarray:
        return np.asarray(self._mask).ravel().nonzero()[0]

    def _located(self: "Planner[Any]", runs: TokenRuns) -> Any:
        """The cell of each token. What the filler gets is arbitrary."""
        batch, seq_len = self._mask.shape
        # What is cached must be worked out before the branches, or it would leak out of one.
        ranks = self.ranks

        def from_runs() -> Array:
            return self.per_slot(jnp.arange(batch, dtype="int32") * seq_len + runs.firsts) + ranks

        def by_search() -> Array:
            listed = true_indices(self._mask, self.capacity)
            if self.align == 1:
                return listed
            return lookup(listed, self.per_slot(self.cu_seqlens[:-1]) + ranks)

        return with_shortcut(~runs.has_holes, from_runs, by_search)
