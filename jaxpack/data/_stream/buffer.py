"""A stream's examples that wait for a row, and the rounds in which they leave as batches."""

import copy
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxpack._core.runtime.warn import warn_once
from jaxpack.data._assemble.batch import Batch, assemble
from jaxpack.data._assemble.fields import Segment, per_token
from jaxpack.data._assemble.images import describe_entries, template_from
from jaxpack.data._bin_pack import as_lists
from jaxpack.data._options import Options
from jaxpack.data._order.rounds import plan_round
from jaxpack.data._order.steps import buckets_for, steps_of
from jaxpack.data._order.units import Counts, count_steps, cut_units
from jaxpack.data._read.dtypes import Dtypes
from jaxpack.data._read.examples import (
    Record,
    as_record,
    has_batch_axis,
    notice_ragged_images,
    refuse_nulls,
    see,
    sizes_of,
    snapshot,
    tokens_are_rows,
    without_batch_axis,
)
from jaxpack.data._state import State
from jaxpack.data._stream.groups import Runs, checksum
from jaxpack.data._stream.reader import START, Reader

_STARVED = 0.9


class _Unit(NamedTuple):
    number: int
    segments: list[Segment]
    sizes: list[int]


@dataclasses.dataclass
class _Round:
    """The buffer as a round began. Its state names the units, which the source can give again."""

    units: list[_Unit]
    templates: dict[str, Segment]
    options: Options
    facts: State
    steps_done: int = 0

    @functools.cached_property
    def state(self) -> State:
        numbers = np.array([unit.number for unit in self.units])
        spans = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        options = self.options
        return self.facts | {
            "units": [[int(span[0]), int(span[-1]) + 1] for span in spans],
            "checksum": _checksum(self.units, options),
            "entries": {x: describe_entries(x, self.templates[x], options) for x in options.images},
        }


class Position(NamedTuple):
    """The place after a batch. It stays true whatever becomes of the buffer."""

    round: _Round | None
    steps_done: int

    def get_state(self) -> State | None:
        """None before the first batch."""
        if not self.round:
            return None
        return copy.deepcopy(self.round.state) | {"steps_done": self.steps_done}


class Buffer:
    """The units that wait for a row, oldest first."""

    def __init__(
        self, reader: Reader, size: int, options: Options, counts: Counts, integers: set[str]
    ) -> None:
        self.options = copy.copy(options)
        self.options.ragged = set(options.ragged)
        self._reader = reader
        self._size = size
        self._counts = counts
        self._integers = integers
        self._groups = Runs(self.options)
        self._runs = self._read_runs(START, 0)
        self._units: list[_Unit] = []
        self._templates: dict[str, Segment] = {}
        self._dtypes = Dtypes()
        self._examples_read = 0
        self._units_made = 0
        self._tokens_are_rows = False
        self._said: set[str] = set()
        self._round: _Round | None = None

    def _read_runs(self, mark: State, first: int) -> Iterator[list[Record]]:
        options = self.options
        examples = self._reader.read(mark, first)
        return self._groups.split(
            (at, snapshot(as_record(example, at, options), options)) for at, example in examples
        )

    def position(self) -> Position:
        return Position(self._round, self._round.steps_done if self._round else 0)

    def restore(self, state: State, mark: State) -> bool:
        """Fill a new buffer as `state` says, reading from `mark`. Say if the examples matched."""
        first = state["first_example"]
        self.options.ragged = set(state["ragged"])
        self._tokens_are_rows = state["tokens_are_rows"]
        self._dtypes.set_state(state["dtypes"])
        self._groups = Runs(self.options, state["groups"])
        self._runs = self._read_runs(mark, first)
        self._examples_read = first
        self._admit(state["examples_read"] - first, counts=None)
        # The units that were read again are the last ones that had been made.
        numbered = enumerate(self._units, state["units_made"] - len(self._units))
        spans = [range(*span) for span in state["units"]]
        waiting = set(itertools.islice(itertools.chain(*spans), len(self._units)))
        self._units = [unit._replace(number=at) for at, unit in numbered if at in waiting]
        if _checksum(self._units, self.options) != state["checksum"]:
            return False
        self._units_made = state["units_made"]
        for name, entries in state["entries"].items():
            self._templates[name] = template_from(name, entries, self.options)
        vars(self._counts).update(copy.deepcopy(state["counts"]))
        restored = self._begin_round(state["turn"], state["carried"], state["ended"])
        restored.steps_done = state["steps_done"]
        return True

    def batches(self) -> Iterator[Batch]:
        turn = 0
        ended = False
        if restored := self._round:
            yield from self._drain(restored)
            turn = restored.facts["turn"] + 1
            ended = restored.facts["ended"]
        while not ended:
            carried = len(self._units)
            while not ended and (room := self._room()) > 0:
                ended = self._admit(room, self._counts)
            if not ended:
                self._warn_if_starved()
            if self._units:
                yield from self._drain(self._begin_round(turn, carried, ended))
            turn += 1

    def _room(self) -> int:
        return self._size - sum(len(unit.segments) for unit in self._units)

    def _admit(self, room: int, counts: Counts | None) -> bool:
        """Read about `room` examples, and say whether the stream ended first.

        With no `counts`, they have been read before.
        """
        options = self.options
        records: list[Record] = []
        groups: list[int] = []
        for number, run in enumerate(self._runs):
            records += run
            groups += [number] * len(run)
            if len(records) >= room:
                break
        if not records:
            return True
        first = self._examples_read
        self._examples_read += len(records)
        records = self._inspected(records, first)
        if not first and counts:
            for record in records:
                notice_ragged_images(record, options)
        sizes = np.array([sizes_of(r, at, options) for at, r in enumerate(records, first)]).T
        units = cut_units(
            sizes, np.array(groups), options, counts, lambda ids: [records[x] for x in ids], first
        )
        totals = sizes[0].tolist()
        for name, column in zip(options.measured, sizes, strict=True):
            at = int(column.argmax())
            if column[at] or name not in self._templates:
                self._templates[name] = Segment(first + at, records[at], 0, totals[at], totals[at])
        pieces = np.stack([units.examples, units.starts, units.lengths], 1).tolist()
        segments = [Segment(first + i, records[i], start, n, totals[i]) for i, start, n in pieces]
        members = [segments[a:b] for a, b in itertools.pairwise(units.offsets.tolist())]
        self._units += map(
            _Unit, itertools.count(self._units_made), members, units.sizes.T.tolist()
        )
        self._units_made += len(members)
        return len(records) < room

    def _inspected(self, records: list[Record], first: int) -> list[Record]:
        options = self.options
        if any(batched := [has_batch_axis(record, options) for record in records]):
            seen = [*records, *(template.record for template in self._templates.values())]
            self._tokens_are_rows |= any(tokens_are_rows(record, options) for record in seen)
            records = [
                without_batch_axis(record, options)
                if has_axis and not self._tokens_are_rows
                else record
                for record, has_axis in zip(records, batched, strict=True)
            ]
        for at, record in enumerate(records, first):
            refuse_nulls(record, at, options, self._integers)
            see(record, at, self._dtypes, options)
        return records

    def _warn_if_starved(self) -> None:
        """The stream goes on, but all that the buffer holds does not fill one step."""
        size = self._size
        slots = sum(unit.sizes[0] for unit in self._units)
        step = self.options.step_rows * self.options.capacity
        has_spare_segments = size < self.options.step_rows * self.options.limits[-1]
        if slots < _STARVED * step and has_spare_segments:
            warn_once(
                f"The buffer of {size} examples fills only {slots / step:.0%} of one step. For "
                f"full batches, raise buffer_size to about {4 * size * step // max(slots, 1)}.",
                said=self._said,
                key="starved",
                logger="jaxpack.data",
            )

    def _begin_round(self, turn: int, carried: int, ended: bool) -> _Round:
        first = self._units[0].segments[0].example
        facts = {
            "source": self._reader.mark_before(first),
            "first_example": first,
            "examples_read": self._examples_read,
            "units_made": self._units_made,
            "turn": turn,
            "carried": carried,
            "ended": ended,
            "ragged": sorted(self.options.ragged),
            "tokens_are_rows": self._tokens_are_rows,
            "dtypes": self._dtypes.get_state(),
            "groups": self._groups.get_state(),
            "counts": dataclasses.asdict(self._counts),
        }
        self._round = _Round(self._units, dict(self._templates), self.options, facts)
        return self._round

    def _drain(self, current: _Round) -> Iterator[Batch]:
        """Emit whole steps, and keep the other units for the next round."""
        options = self.options
        units = current.units
        turn = current.facts["turn"]
        sizes = np.array([unit.sizes for unit in units]).T
        bins = plan_round(sizes, current.facts["carried"], current.facts["ended"], turn, options)
        self._units = [units[at] for at in np.setdiff1d(np.arange(len(units)), bins.items).tolist()]
        rows = [[s for at in members for s in units[at].segments] for members in as_lists(bins)]
        amounts = np.stack([bins.sums(x) for x in sizes[: 1 + len(options.images)]])
        buckets = buckets_for(amounts, options)
        for index, step in enumerate(steps_of(buckets, options, turn)):
            capacities = buckets[step].max(0)
            tokens = sum(segment.length for row in step for segment in rows[row])
            used = np.append(tokens, amounts[1:, step].sum(1))
            count_steps(self._counts, capacities[None], used, options)
            if index < current.steps_done:
                continue
            batch = assemble(
                [rows[row] for row in step[options.own_rows]],
                capacities.tolist(),
                options.limits[-1],
                options,
                self._templates.__getitem__,
                self._dtypes,
            )
            current.steps_done += 1
            yield batch


def _checksum(units: list[_Unit], options: Options) -> int:
    segments = [segment for unit in units for segment in unit.segments]
    sums = [(x.example, checksum(per_token(options.tokens, x))) for x in segments]
    return zlib.crc32(np.array(sums, "<i8").tobytes())
