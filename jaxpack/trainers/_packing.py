"""What all the adapters share on the host: planning a batch, falling back, and counting."""

import collections
import copy
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxpack._core import prefixes
from jaxpack._core.arrays import is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.stats import Stats
from jaxpack._jax.planner import plan
from jaxpack._transform.attempts import Outcome
from jaxpack._transform.run.grid import AnyLayout
from jaxpack.trainers._capacities import FULLEST, Capacities
from jaxpack.trainers._tokens import BatchTokens, ids_on_host, mask_on_host

ResultT = TypeVar("ResultT")

TOO_FULL = "it has too little padding to gain from packing."
NO_BUCKET = "it fits no bucket that is smaller than its grid."
PACKS_LITTLE = "hardly any of the model's work can be packed."


@dataclasses.dataclass
class TrainerStats(Stats):
    """What `stats` returns. Each step, and each scoring of a batch, is one call.

    Attributes:
        packed: the number of calls that ran packed.
        padded: the number of calls that ran padded, for each reason.
        tokens: the tokens that the layers worked on, filler included. In a padded call, those are
            all its slots.
        slots: the sum of `batch * seq_len` over all calls.
        compilations: the number of programs that those calls compiled, packed or padded.
    """

    __module__ = "jaxpack.trainers"

    compilations: int = 0

    def __str__(self) -> str:
        return f"{super().__str__()}\ncompilations: {self.compilations:,}"


@dataclasses.dataclass
class _Record:
    """What one program has met so far. After each fault in a row, it rests for twice as long."""

    may_share: bool = True
    cause: str = ""
    faults_in_a_row: int = 0
    batches_to_rest: float = 0
    capacities: dict[Hashable, Capacities] = dataclasses.field(default_factory=dict)


class Packing:
    """The options and the history of one target.

    Attributes:
        mask: the user's function from a batch to its mask, if there is one.
    """

    def __init__(
        self, buckets: Buckets | None, share_prefixes: bool, mask: Callable[[Any], Any] | None
    ) -> None:
        self.mask = mask
        self._buckets = buckets
        self._share_prefixes = share_prefixes
        self._records: dict[str, _Record] = collections.defaultdict(_Record)
        self._said: set[str] = set()
        self._stats = TrainerStats()
        # A learner scores batches in one thread, while it trains in another.
        self._lock = threading.Lock()

    def run(
        self,
        program: str,
        tokens: BatchTokens,
        packed: Callable[[AnyLayout], tuple[ResultT, Outcome]],
        padded: Callable[[], ResultT],
    ) -> ResultT:
        """Run one batch packed if that gains and is exact, and otherwise padded.

        Args:
            program: a name for the jitted function. Each has buckets of its own.
            tokens: of this batch.
            packed: runs the batch with this layout. If it has a fault, it must change no state.
            padded: runs the batch as the trainer would have.
        """
        record = self._records[program]
        mask = mask_on_host(tokens)
        if record.batches_to_rest:
            record.batches_to_rest -= 1
            return self.run_padded(record.cause, mask.size, padded)
        ids = ids_on_host(tokens) if self._share_prefixes and record.may_share else None
        layout = self._planned(record, mask, ids)
        if isinstance(layout, str):
            return self.run_padded(layout, mask.size, padded)
        result, outcome = packed(layout)
        if (fault := outcome.fault()) is None:
            record.faults_in_a_row = 0
            if outcome.calls.packs_little:
                record.cause = PACKS_LITTLE
                record.batches_to_rest = math.inf
            self._count(packed=1, tokens=layout.capacity, slots=mask.size)
            return result
        del result
        if fault.is_of_sharing:
            record.may_share = False
            warn_once(f"Prefixes are not shared from now on: {fault.cause}", said=self._said)
            return self.run(program, tokens, packed, padded)
        record.cause = fault.cause
        record.batches_to_rest = 2**record.faults_in_a_row - 1
        record.faults_in_a_row += 1
        return self.run_padded(fault.cause, mask.size, padded)

    def run_padded(self, reason: str, slots: int, padded: Callable[[], ResultT]) -> ResultT:
        """`reason` is a sentence about the batch, with no capital. Each is a warning once."""
        if reason != TOO_FULL:
            warn_once(f"This batch runs padded: {reason}", said=self._said)
        result = padded()
        self._count(padded=collections.Counter([reason]), tokens=slots, slots=slots)
        return result

    def count_compilation(self, *arguments: Any) -> None:
        """Call this inside a jitted function, with its arguments."""
        self._count(compilations=int(is_traced(*jax.tree.leaves(arguments))))

    def stats(self) -> TrainerStats:
        return copy.deepcopy(self._stats)

    def _count(self, **counts: Any) -> None:
        with self._lock:
            self._stats += TrainerStats(**counts)

    def _planned(
        self, record: _Record, mask: np.ndarray, ids: np.ndarray | None
    ) -> AnyLayout | str:
        """A layout, or the reason why there is none."""
        tree = None if ids is None else prefixes.find_tree(ids, mask)
        needed = int((mask if tree is None else tree.own).sum())
        if needed >= FULLEST * mask.size:
            return TOO_FULL
        key = mask.shape, tree is None
        if key not in record.capacities:
            record.capacities[key] = Capacities(mask.size, self._buckets)
        if (capacity := record.capacities[key].choose(needed)) is None:
            return NO_BUCKET if self._buckets else TOO_FULL
        if tree is None:
            return plan(mask, capacity=capacity)
        return jax.device_put(prefixes.lay_out(tree, capacity))
