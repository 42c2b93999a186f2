"""Which rows each step of `PackedBatches` holds, also after a change in the rows of a step."""

import copy
import itertools
import os
import threading
from typing import Any

import numpy as np

from jaxpack.data._options import Options
from jaxpack.data._order.epochs import Epoch, plan_epoch, plan_rest, plan_rows
from jaxpack.data._order.units import Units

# For each stretch of an epoch that has been read: the rows of its steps, and its number of steps.
Stretches = list[list[int]]
# One thread plans an epoch while the others wait. By process id, since a fork may copy a held lock.
_PLANNING: dict[int, threading.Lock] = {}
# To size a grid, this many epochs are planned ahead, or more if they hold this many units together.
_EPOCHS_AHEAD = 4
_UNITS_AHEAD = 2**21
# An epoch of fewer units takes about as long to plan as one of this many.
_FEWEST_UNITS = 2**14


class Schedule:
    """Epoch `e` ends before step `(e + 1) * epoch_steps`.

    If an epoch was begun with other numbers of rows to a step, what is left of it ends there too.
    """

    def __init__(self, units: Units, options: Options) -> None:
        self.units = units
        self.options = options
        self.plan = plan_rows(units, options)
        self.epoch_steps = (len(self.plan.rows.offsets) - 1) // options.step_rows
        self._segments = options.max_segments or self.plan.most_segments(np.diff(units.offsets))
        self.max_segments = self._segments
        self._epochs: dict[int, Epoch] = {}
        self.begun: tuple[int, Stretches] | None = None
        self._rest: Epoch | None = None
        self._fullest: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_epochs": {}}

    def epoch(self, epoch: int) -> Epoch:
        """The whole of an epoch."""
        if found := self._epochs.get(epoch):
            return found
        with _PLANNING.setdefault(os.getpid(), threading.Lock()):
            if found := self._epochs.get(epoch):
                return found
            found = plan_epoch(self.plan, self.units, self._segments, self.options, epoch)
            # Readers straddle two epochs, and may be threads: the dict is replaced, never changed.
            near = {e: known for e, known in self._epochs.items() if abs(e - epoch) == 1}
            self._epochs = {**near, epoch: found}
            return found

    def segments_in(self, epochs: range) -> int | None:
        """The most segments that a row has in these epochs. None if they are too many to plan.

        Mixing leaves far fewer in a row than `max_segments`, which holds for every epoch.
        """
        if not self.options.shuffle:
            return self.max_segments
        units = max(len(self.units.slots), _FEWEST_UNITS)
        if epochs.stop - epochs.start > max(_EPOCHS_AHEAD, _UNITS_AHEAD // units):
            return None
        most = self._most_in(self._rest) if self._rest else 1
        # The first epoch comes last, so that it is still at hand for the first batch.
        for epoch in reversed(epochs):
            if most < self.max_segments:
                if epoch not in self._fullest:
                    self._fullest[epoch] = self._most_in(self.epoch(epoch))
                most = max(most, self._fullest[epoch])
        return most

    def _most_in(self, epoch: Epoch) -> int:
        return int(epoch.rows.sums(np.diff(self.units.offsets)).max(initial=1))

    def locate(self, step: int) -> tuple[Epoch, int]:
        """The epoch that holds a step, and the step's index in it."""
        epoch, index, earlier = self._place(step)
        return self._rest if earlier and self._rest else self.epoch(epoch), index

    def position(self, step: int) -> tuple[int, Stretches]:
        """The epoch of a step, and what has been read of it before that step."""
        epoch, index, earlier = self._place(step)
        return epoch, copy.deepcopy(earlier) + [[self.options.step_rows, index]] * (index > 0)

    def _place(self, step: int) -> tuple[int, int, Stretches]:
        if self.begun and self._rest:
            epoch, earlier = self.begun
            if (left := (epoch + 1) * self.epoch_steps - step) > 0:
                return epoch, len(self._rest.steps) - left, earlier
        return *divmod(step, max(self.epoch_steps, 1)), []

    def resumed(self, epoch: int, read: Stretches) -> tuple["Schedule", int]:
        """The schedule that goes on from a position, and its next step."""
        schedule = copy.copy(self)
        schedule.begun = schedule._rest = None
        if not read or read[-1][0] != self.options.step_rows:
            read = [*read, [self.options.step_rows, 0]]
        steps = self.epoch_steps
        if len(read) > 1:
            first = Schedule(self.units, self.options.with_step_rows(read[0][0]))
            rest = first.epoch(epoch)
            for (_, done), (step_rows, _) in itertools.pairwise(read):
                _refuse_past_the_end(done, len(rest.steps))
                options = self.options.with_step_rows(step_rows)
                rest = plan_rest(rest, done, self.units, options, epoch)
            schedule.begun = epoch, read[:-1]
            schedule._rest = rest
            schedule.max_segments = max(self.max_segments, first.max_segments)
            steps = len(rest.steps)
        _refuse_past_the_end(read[-1][1], steps)
        return schedule, (epoch + 1) * self.epoch_steps - steps + read[-1][1]


def _refuse_past_the_end(done: int, steps: int) -> None:
    if done > steps:
        raise ValueError(f"the state has read {done} steps of an epoch that has only {steps}.")
