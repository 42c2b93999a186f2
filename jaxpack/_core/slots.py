"""The operations on a buffer's slots that the planner needs, in each library's own way.

NumPy can repeat values and write to a list of slots. JAX needs static shapes, so it gathers and
selects instead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpack._core.arrays import ArrayT
from jaxpack._core.primitives import lookup, owners


class Slots(ABC, Generic[ArrayT]):
    """A buffer whose row `i` has `lengths[i]` tokens from `starts[i]`, and at most `width`."""

    search_is_cheap: ClassVar[bool]
    """Whether listing a mask's true entries is as quick as working from each row's first token."""

    def __init__(self, starts: ArrayT, lengths: ArrayT, align: int, size: int, width: int) -> None:
        self.starts: ArrayT = starts
        self.lengths: ArrayT = lengths
        self.align = align
        self.size = size
        self.width = width

    @cached_property
    def ranks(self) -> ArrayT:
        """Each slot's distance from the start of its row."""
        return self.numbers() - self.spread(self.starts[:-1])

    @abstractmethod
    def numbers(self) -> ArrayT:
        """0, 1, 2 and so on, in a shape that broadcasts with the results of `spread`."""

    @abstractmethod
    def spread(self, values: ArrayT) -> ArrayT:
        """From a value for each row to one for each slot. The tail belongs to the last row."""

    @abstractmethod
    def with_filler(self, values: ArrayT, filler: ArrayT | int) -> ArrayT:
        """`values` as `(size,)`, with `filler` wherever there is no token."""

    @abstractmethod
    def with_zero_tail(self, values: ArrayT) -> ArrayT:
        """`values` as `(size,)`, with zeros after the last row."""

    @abstractmethod
    def shortcut_if(
        self, holds: ArrayT | bool, shortcut: Callable[[], ArrayT], general: Callable[[], ArrayT]
    ) -> ArrayT:
        """The result of `general`, which `shortcut` gives sooner if `holds`."""


class HostSlots(Slots[np.ndarray]):
    search_is_cheap = True

    @cached_property
    def filler(self) -> np.ndarray:
        tail = np.arange(self.starts[-1], self.size)
        if self.align == 1:
            return tail
        gaps = (self.starts[:-1] + self.lengths)[:, None] + np.arange(self.align - 1)
        return np.concatenate([gaps[gaps < self.starts[1:, None]], tail])

    @cached_property
    def _spans(self) -> np.ndarray:
        spans = self.starts[1:] - self.starts[:-1]
        spans[-1] = self.size - self.starts[-2]
        return spans

    def numbers(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32)

    def spread(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self._spans) if len(values) else np.zeros(self.size, np.int32)

    def with_filler(self, values: np.ndarray, filler: np.ndarray | int) -> np.ndarray:
        if len(self.filler):
            values = values.copy()
            values[self.filler] = filler
        return values

    def with_zero_tail(self, values: np.ndarray) -> np.ndarray:
        end = self.starts[-1]
        return values if end == self.size else np.pad(values[:end], (0, self.size - end))

    def shortcut_if(
        self, holds: object, shortcut: Callable[[], np.ndarray], general: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return shortcut() if holds else general()


class TracedSlots(Slots[jax.Array]):
    """Slots lie in `(units, align)`. A unit is in one row, so it needs one look-up."""

    search_is_cheap = False

    @cached_property
    def _rows(self) -> jax.Array:
        units = -(-self.size // self.align)
        longest = min(-(-self.width // self.align), units)
        return owners(self.starts // self.align, units, longest)[:, None]

    def numbers(self) -> jax.Array:
        return lax.iota("int32", len(self._rows) * self.align).reshape(-1, self.align)

    def spread(self, values: jax.Array) -> jax.Array:
        return lookup(values, self._rows) if len(values) else jnp.zeros_like(self.numbers())

    def with_filler(self, values: jax.Array, filler: jax.Array | int) -> jax.Array:
        is_token = self.ranks < self.spread(self.lengths)
        return jnp.where(is_token, values, filler).ravel()[: self.size]

    def with_zero_tail(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.numbers() < self.starts[-1], values, 0).ravel()[: self.size]

    def shortcut_if(
        self, holds: object, shortcut: Callable[[], jax.Array], general: Callable[[], jax.Array]
    ) -> jax.Array:
        # On an accelerator the general way is cheap, and a branch would wait for the host.
        return lax.platform_dependent(
            cpu=lambda: lax.cond(holds, shortcut, general), default=general
        )
