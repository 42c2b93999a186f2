"""Packed batches from a stream of examples that need never end."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.sizes import static_int
from jaxpack.data._assemble import Batch, assemble
from jaxpack.data._bin_pack import as_lists
from jaxpack.data._dtypes import Dtypes
from jaxpack.data._examples import (
    Record,
    as_record,
    field_of,
    group_key,
    has_batch_axis,
    notice_ragged_images,
    refuse_nulls,
    see,
    sizes_of,
    snapshot,
    tokens_are_rows,
    without_batch_axis,
)
from jaxpack.data._fields import Segment
from jaxpack.data._options import DEFAULT_ORDER, Capacities, Options, Overlong
from jaxpack.data._rounds import plan_round
from jaxpack.data._selection import Fields
from jaxpack.data._steps import buckets_for, steps_of
from jaxpack.data._tables import integer_columns
from jaxpack.data._units import Counts, count_steps, cut_units

_log = logging.getLogger("jaxpack.data")
_STARVED = 0.9


def pack_stream(
    examples: Iterable[object],
    *,
    buckets: Buckets | Iterable[int] | int,
    max_segments: int,
    buffer_size: int = 4096,
    rows: int | None = None,
    rank: int = 0,
    num_ranks: int = 1,
    seed: int = 0,
    groups: str | None = None,
    align: int = 1,
    overlong: Overlong = "error",
    tokens: str = "input_ids",
    per_example: Iterable[str] = (),
    images: Mapping[str, Capacities] | None = None,
    ragged: Iterable[str] = (),
    targets: Mapping[str, Capacities] | None = None,
    fill: Fill | None = None,
    counts: Counts | None = None,
    fields: Fields | Iterable[str] | None = None,
    shuffle: bool = True,
    order_version: int = DEFAULT_ORDER,
) -> Iterator[Batch]:
    """Generate the kind of batch that `PackedBatches` holds, from any iterable.

    >>> import itertools
    >>> endless = itertools.cycle([[1, 2, 3], [4]])
    >>> stream = pack_stream(endless, buckets=[4], max_segments=2, order_version=2)
    >>> next(stream)["input_ids"]
    array([1, 2, 3, 4])

    Args:
        examples: Token sequences, or dicts of fields. It need never end. Every rank must be given
            the same stream.
        buckets: The allowed capacities.
        max_segments: The most segments in a row, and the size of the per-example fields.
        buffer_size: At most this many examples wait to be packed, plus the rest of a group and one
            more. It should hold several steps, and a warning says so if it cannot fill one.
        rows: Adds a leading axis of this size.
        rank: Which of the `num_ranks` processes this is.
        num_ranks: Each keeps its own rows of every step.
        seed: Shuffles the examples that leave the buffer together.
        groups: A field. A run of examples with the same value in it shares a row.
        align: Each segment starts at a multiple of this.
        overlong: What to do with an example that fits no bucket: `"error"`, `"truncate"`, `"split"`
            or `"drop"`.
        tokens: The field whose length is the example's.
        per_example: Array fields that belong to the example as a whole.
        images: For each field of shape `(count, ...)`, the most entries in a row, or buckets.
        ragged: The image fields that hold a list of images of any sizes, each `(patches, ...)`. An
            example with two sizes in the first buffer is enough to say so.
        targets: For each token sequence of another length, such as an encoder-decoder's labels, its
            own capacity or buckets. A batch also has `<field>_segment_ids` and `<field>_positions`.
        fill: A scalar, or a dict by field in which omitted fields get 0. By default, `labels` get
            -100 and the rest 0.
        counts: If given, it is added to as the stream is read.
        fields: The names of the fields to keep, or a `Fields`, which can also spread a value over
            its example's tokens. By default, all are kept.
        shuffle: With False, the examples keep their order, whatever the seed and `order_version`.
        order_version: Pass 2, whose rows are as mixed as a shuffle. 1 puts like lengths together,
            and a run that gets it by default is told once.

    Returns:
        An iterator of dicts of NumPy arrays. `segment_ids`, `positions` and the per-token fields
        are `(capacity, ...)`. `example_ids` count from the start of the stream.

    Raises:
        ValueError: if an example fits no bucket and `overlong` is `"error"`, or the examples'
            fields do not match.
        TypeError: if an example holds text or anything else that is not numbers.
    """
    max_segments = static_int("max_segments", max_segments, minimum=1)
    if not isinstance(groups, str | None):
        raise TypeError(f"groups must be the name of a field, got {groups!r:.60}.")
    options = Options(
        *(buckets, rows, rank, num_ranks, seed, align, max_segments),
        *(overlong, tokens, per_example, images, fill, ragged, targets),
        *(fields, groups, shuffle, order_version),
    )
    buffer_size = static_int("buffer_size", buffer_size, minimum=options.step_rows)
    if isinstance(examples, Mapping | str):
        raise TypeError(f"examples must yield examples, got a {type(examples).__name__}.")
    records = (snapshot(as_record(x, at, options), options) for at, x in enumerate(examples))
    buffer = _Buffer(options, counts or Counts(), integer_columns(examples))
    return buffer.batches(_runs(records, groups), buffer_size)


def _runs(records: Iterator[Record], groups: str | None) -> Iterator[list[Record]]:
    if groups is None:
        return ([record] for record in records)
    runs = itertools.groupby(enumerate(records), lambda p: group_key(field_of(p[1], groups, p[0])))
    return ([record for _, record in run] for _, run in runs)


class _Unit(NamedTuple):
    segments: list[Segment]
    sizes: list[int]


class _Buffer:
    """The units that wait for a row, oldest first."""

    def __init__(self, options: Options, counts: Counts, integers: set[str]) -> None:
        self.options, self.counts, self.integers = options, counts, integers
        self.units: list[_Unit] = []
        self.specimens: dict[str, Segment] = {}
        self.dtypes, self.read = Dtypes(), 0
        self.tokens_are_rows = self.has_warned = False

    def batches(self, runs: Iterator[list[Record]], size: int) -> Iterator[Batch]:
        for turn in itertools.count():
            carried, ended = len(self.units), False
            while not ended and (room := size - sum(len(u.segments) for u in self.units)) > 0:
                ended = self._admit(runs, room)
            if not ended:
                self._warn_if_starved(sum(unit.sizes[0] for unit in self.units), size)
            if self.units:
                yield from self._drain(turn, carried, ended)
            if ended:
                return

    def _admit(self, runs: Iterator[list[Record]], room: int) -> bool:
        """Read about `room` examples, and say whether the stream ended first."""
        options, records, groups = self.options, list[Record](), list[int]()
        for number, run in enumerate(runs):
            records += run
            groups += [number] * len(run)
            if len(records) >= room:
                break
        if not records:
            return True
        first, self.read = self.read, self.read + len(records)
        records = self._inspected(records, first)
        sizes = np.array([sizes_of(r, at, options) for at, r in enumerate(records, first)]).T
        units = cut_units(
            sizes,
            np.array(groups),
            options,
            self.counts,
            lambda ids: [records[at] for at in ids],
            first,
        )
        totals = sizes[0].tolist()
        for name, column in zip((options.tokens, *options.images), sizes, strict=True):
            at = int(column.argmax())
            if column[at] or name not in self.specimens:
                self.specimens[name] = Segment(first + at, records[at], 0, totals[at], totals[at])
        pieces = np.stack([units.examples, units.starts, units.lengths], 1).tolist()
        segments = [Segment(first + i, records[i], start, n, totals[i]) for i, start, n in pieces]
        members = [segments[a:b] for a, b in itertools.pairwise(units.offsets.tolist())]
        self.units += map(_Unit, members, units.sizes.T.tolist())
        return len(records) < room

    def _inspected(self, records: list[Record], first: int) -> list[Record]:
        options = self.options
        if any(batched := [has_batch_axis(record, options) for record in records]):
            seen = [*records, *(specimen.record for specimen in self.specimens.values())]
            self.tokens_are_rows |= any(tokens_are_rows(record, options) for record in seen)
            records = [
                without_batch_axis(record, options)
                if has_axis and not self.tokens_are_rows
                else record
                for record, has_axis in zip(records, batched, strict=True)
            ]
        for at, record in enumerate(records, first):
            refuse_nulls(record, at, options, self.integers)
            see(record, self.dtypes, options)
            if not first:
                notice_ragged_images(record, options)
        return records

    def _warn_if_starved(self, slots: int, size: int) -> None:
        """The stream goes on, but all that the buffer holds does not fill one step."""
        step = self.options.step_rows * self.options.capacity
        has_spare_segments = size < self.options.step_rows * self.options.limits[-1]
        if slots < _STARVED * step and has_spare_segments and not self.has_warned:
            self.has_warned = True
            _log.warning(
                "The buffer of %d examples fills only %.0f%% of one step. For full batches, raise "
                "buffer_size to about %d.",
                *(size, 100 * slots / step, 4 * size * step // max(slots, 1)),
            )

    def _drain(self, turn: int, carried: int, ended: bool) -> Iterator[Batch]:
        """Emit whole steps, and keep the other units for the next round."""
        options, units = self.options, self.units
        sizes = np.array([unit.sizes for unit in units]).T
        bins = plan_round(sizes, carried, ended, turn, options)
        self.units = [units[at] for at in np.setdiff1d(np.arange(len(units)), bins.items).tolist()]
        rows = [[s for at in members for s in units[at].segments] for members in as_lists(bins)]
        amounts = np.stack([bins.sums(x) for x in sizes[: 1 + len(options.images)]])
        buckets = buckets_for(amounts, options)
        for step in steps_of(buckets, options, turn):
            capacities = buckets[step].max(0)
            tokens = sum(segment.length for row in step for segment in rows[row])
            used = np.append(tokens, amounts[1:, step].sum(1))
            count_steps(self.counts, capacities[None], used, options)
            own = [rows[row] for row in step[options.own_rows]]
            yield assemble(
                own,
                capacities.tolist(),
                options.limits[-1],
                options,
                self.specimens.__getitem__,
                self.dtypes,
            )
