"""What keeps a position that is only a number, as loaders store it, from meaning another batch."""

import bisect
import collections
import itertools
import os
import re
import sys
import threading
from typing import NoReturn

from jaxpack.data._options import DEFAULT_ORDER

# How far apart the steps that a loader's threads or workers begin with may lie.
_AHEAD = 64
# The seconds that a loader's thread waits for the others to ask for the steps before its own.
_PATIENCE = 5.0
# With this many steps read, a run is past what a loader prefetches before it is restored.
_UNDER_WAY = 4096


def refuse_bare_index(index: int) -> NoReturn:
    raise ValueError(
        f"step {index} was asked for without the steps before it, and an index does not say which "
        "order it counts in. To resume a run that began when the default order was 1, pass "
        f"order_version=1. Otherwise pass order_version={DEFAULT_ORDER}, which is today's default, "
        "or resume with state_at and resume."
    )


class FromTheStart:
    """Admits the reads of a run that begins at step 0, and refuses those of one that resumes."""

    def __init__(self, owner: int | None = None) -> None:
        self._owner = owner or os.getpid()
        # The step that each pass on the main thread has reached.
        self._reached: set[int] = set()
        self._has_begun_in_worker = False
        self._asked: list[int] = []
        self._patience = _PATIENCE
        self._reads: collections.Counter[int] = collections.Counter()
        # By process id, since a fork may copy a held lock.
        self._turns: dict[int, threading.Condition] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self._owner,)

    def admit(self, index: int) -> None:
        is_worker = os.getpid() != self._owner
        is_alone = threading.current_thread() is threading.main_thread()
        if is_alone and not is_worker:
            is_due = self._admit_in_turn(index)
        else:
            with (turn := self._turns.setdefault(os.getpid(), threading.Condition())):
                admit = self._admit_in_worker if is_worker else self._admit_in_thread
                is_due = admit(index, turn, 0 if is_alone else self._patience)
        if not is_due:
            if not is_alone:
                # The hundreds of reads that are queued behind this one fail at once.
                self._patience = 0
            refuse_bare_index(index)

    def _admit_in_turn(self, index: int) -> bool:
        """A look at step 0 begins another pass, and the earlier one may still go on."""
        is_due = not index or not self._reached.isdisjoint((index - 1, index))
        if is_due:
            self._reached.discard(index - 1)
            self._reached.add(index)
        return is_due

    def _admit_in_thread(self, index: int, turn: threading.Condition, patience: float) -> bool:
        """Threads race, so it is enough that this pass has asked for a step shortly before."""
        reads = self._reads
        before = range(max(index - _AHEAD, 0), index)[::-1]

        def is_due() -> bool:
            is_free = not index or len(reads) >= _UNDER_WAY
            return is_free or any(reads[x] > reads[index] for x in before)

        if not turn.wait_for(is_due, patience):
            return False
        if len(reads) < _UNDER_WAY:
            reads[index] += 1
        turn.notify_all()
        return True

    def _admit_in_worker(self, index: int, turn: threading.Condition, patience: float) -> bool:
        """Workers take turns, so in a new run each begins within one stride of step 0."""
        if self._has_begun_in_worker:
            return True
        torch_data = sys.modules.get("torch.utils.data")
        if worker := torch_data and torch_data.get_worker_info():
            self._has_begun_in_worker = bool(worker.id or not index)
            return self._has_begun_in_worker
        # Grain does not tell a source which worker it is in, but its threads show the stride.
        asked = self._asked
        bisect.insort(asked, index)

        def is_due() -> bool:
            strides = (b - a for a, b in itertools.pairwise(asked))
            self._has_begun_in_worker |= asked[0] <= max(strides, default=0)
            return self._has_begun_in_worker

        turn.notify_all()
        has_company = turn.wait_for(lambda: is_due() or len(asked) > 1, patience / 5)
        if not has_company:
            self._has_begun_in_worker = index < _AHEAD
        return turn.wait_for(is_due, patience * has_company)


def by_step_rows(description: str) -> str:
    """The repr of `PackedBatches`, with the rows of a step in place of who holds them."""
    return re.sub(
        r"rows=(?:None|(\d+)), rank=\d+, num_ranks=(\d+)",
        lambda found: f"step_rows={int(found[1] or 1) * int(found[2])}",
        description,
    )


class OnAnyRanks(str):
    """A repr that equals a stored one whose steps have as many rows, on whichever ranks."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and by_step_rows(self[:]) == by_step_rows(other[:])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(by_step_rows(self[:]))
