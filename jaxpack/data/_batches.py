"""A whole dataset as an indexable sequence of packed batches."""

import copy
import hashlib
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.sizes import static_int
from jaxpack.data._assemble import Batch, assemble
from jaxpack.data._examples import Examples, Source, sizes_of
from jaxpack.data._fields import Segment
from jaxpack.data._histogram import pack_kinds, sort_into_kinds
from jaxpack.data._lengths import ranges
from jaxpack.data._options import Capacities, Options, Overlong
from jaxpack.data._steps import buckets_for, deal, permutation, whole_steps
from jaxpack.data._tables import without_labels
from jaxpack.data._units import Counts, count_steps, cut_units

_log = logging.getLogger("jaxpack.data")
_FEW_SEGMENTS = 64


class PackedBatches(Sequence[Batch]):
    """Packed batches of static shape: a pure function of the examples, the seed and the epoch.

    A batch is a dict of NumPy arrays. `segment_ids`, `positions` and every per-token field are
    `(capacity, ...)`. `example_ids` and every per-example field are `(max_segments, ...)`, where
    entry `i` belongs to segment `i + 1` and an unused one has the id -1. Every example appears once
    in an epoch. To resume, index or slice: `batches[step:]` reads nothing before `step`.

    >>> batches = PackedBatches([[1, 2, 3], [4, 5], [6]], buckets=[8])
    >>> batches[0]["input_ids"]
    array([1, 2, 3, 4, 5, 6, 0, 0])
    >>> batches[0]["segment_ids"]
    array([1, 1, 1, 2, 2, 3, 0, 0], dtype=int32)

    Attributes:
        counts: what becomes of the examples in one epoch.
        max_segments: the static size of the per-example fields.

    Args:
        examples: Anything with `len()` and indexing, whose items are token sequences or dicts of
            fields. A scalar field is per example, and any other per token.
        buckets: The allowed capacities. Rows are packed to the largest, and each step takes the
            smallest that holds its rows on every rank.
        rows: Adds a leading axis of this size, such as `jax.local_device_count()`.
        rank: Which of the `num_ranks` processes this is.
        num_ranks: Each gets its own rows, as many steps, and the same bucket at each step.
        seed: Shuffles the rows, and the examples of equal size among them.
        epoch: The first epoch.
        num_epochs: How many epochs follow one another. All have the same number of steps.
        lengths: The tokens in each example, so that none is read before its batch. With `images`
            or `targets`, a dict from `tokens` and each of those fields to its `len()` in each one.
        groups: A key for each example, in a list or in a dict by index, or the field that holds it.
            Examples with the same key become adjacent segments of one row, in their own order.
        align: Each segment starts at a multiple of this.
        max_segments: The most segments in a row. By default, as many as the plan can need.
        overlong: What to do with an example that fits no bucket. `counts` reports the outcome.
        tokens: The field whose length is the example's.
        per_example: Array fields that belong to the example as a whole.
        images: For each field of shape `(count, ...)`, the most entries in a row, or buckets for
            that. A batch has them end to end, with their count in `num_<field>` and owners in
            `<field>_segment_ids`.
        ragged: The image fields that hold a list of images of any sizes, each `(patches, ...)`.
            Their entries are the patches, and a batch also has `<field>_image_ids` and
            `<field>_positions`. Without `lengths`, one example with two sizes is enough to say so.
        targets: For each token sequence of another length, such as an encoder-decoder's labels, its
            own capacity or buckets. A batch also has `<field>_segment_ids` and `<field>_positions`.
        fill: A scalar, or a dict by field in which omitted fields get 0. By default, `labels`
            get -100 and the rest 0.
        order_version: The algorithm that maps an index to examples. A version gives the same
            batches in every release and on every platform.

    Raises:
        ValueError: if an example fits no bucket and `overlong` is `"error"`, or the examples'
            fields do not match.
        TypeError: if an example holds text or anything else that is not numbers.
    """

    __module__ = "jaxpack.data"

    counts: Counts
    max_segments: int

    def __init__(
        self,
        examples: Examples,
        *,
        buckets: Buckets | Iterable[int] | int,
        rows: int | None = None,
        rank: int = 0,
        num_ranks: int = 1,
        seed: int = 0,
        epoch: int = 0,
        num_epochs: int = 1,
        lengths: ArrayLike | Mapping[str, ArrayLike] | None = None,
        groups: ArrayLike | Mapping[Any, object] | str | None = None,
        align: int = 1,
        max_segments: int | None = None,
        overlong: Overlong = "error",
        tokens: str = "input_ids",
        per_example: Iterable[str] = (),
        images: Mapping[str, Capacities] | None = None,
        ragged: Iterable[str] = (),
        targets: Mapping[str, Capacities] | None = None,
        fill: Fill | None = None,
        order_version: int = 1,
    ) -> None:
        if static_int("order_version", order_version, minimum=1) != 1:
            raise ValueError(
                f"order_version is {order_version}, but this release has only 1. Upgrade jaxpack."
            )
        if isinstance(examples, Mapping | str) or not hasattr(examples, "__len__"):
            raise TypeError(
                f"examples must be a list, an array or a dataset, got a {type(examples).__name__}. "
                "Pick one split of a dict of datasets, and use pack_stream for an iterator."
            )
        epoch = static_int("epoch", epoch)
        num_epochs = static_int("num_epochs", num_epochs, minimum=1)
        examples, lengths, groups = without_labels(examples, lengths=lengths, groups=groups)
        self._options = options = Options(
            *(buckets, rows, rank, num_ranks, seed, align, max_segments),
            *(overlong, tokens, per_example, images, fill, ragged, targets),
        )
        self._source = source = Source(examples, options)
        self._sizes = source.measure(lengths)
        numbers = None if groups is None else source.group_numbers(groups)
        self._digest = _digest(self._sizes, *([] if numbers is None else [numbers]))
        self.counts = Counts()
        self._units = cut_units(self._sizes, numbers, options, self.counts, source.read)
        self._plan_rows()
        self._epoch_steps = len(self._buckets) // options.step_rows
        self._steps = range(epoch * self._epoch_steps, (epoch + num_epochs) * self._epoch_steps)
        self._shuffles: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def _plan_rows(self) -> None:
        """Rows hold places in the sorted order. Each epoch deals equal units to them anew."""
        options, units = self._options, self._units
        kinds, self._sorted = sort_into_kinds(units.slots, units.needs)
        count = len(kinds.repeats)
        self._kinds = np.arange(count, dtype=np.min_scalar_type(count)).repeat(kinds.repeats)
        slots = units.slots[self._sorted]
        rows = pack_kinds(kinds, np.arange(len(slots)), options.capacity, options.limits)
        self._rows = whole_steps(rows, slots, options.step_rows)
        needs = units.needs[: len(options.images), self._sorted]
        loads = np.stack([self._rows.sums(values) for values in (slots, *needs)])
        self._buckets = buckets_for(loads, options)
        most = np.zeros(count, np.int64)
        np.maximum.at(most, self._kinds, np.diff(units.offsets)[self._sorted])
        needed = int(self._rows.sums(most[self._kinds]).max(initial=1))
        self.max_segments = options.max_segments or needed
        useful = int(self._rows.sums(most[self._kinds] * (slots > 0)).max(initial=1))
        if not options.max_segments and needed > max(2 * useful, _FEW_SEGMENTS):
            _log.warning(
                "The %d empty examples share a row, which raises max_segments from %d to %d. "
                "Filter them out, or pass max_segments.",
                *(np.count_nonzero(self._sizes[0] == 0), useful, needed),
            )
        steps = self._buckets[deal(self._buckets, options, 0)]
        count_steps(
            self.counts, steps.max(1), np.append(units.lengths.sum(), needs.sum(1)), options
        )

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        # Sequence's own would take an IndexError from the examples for the end of the epoch.
        return map(self._batch, self._steps)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedBatches": ...
    def __getitem__(self, index: int | slice) -> "Batch | PackedBatches":
        if isinstance(index, slice):
            view = copy.copy(self)
            view._steps = self._steps[index]
            return view
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there are {len(self)} batches, so index {index} is out of range.")
        return self._batch(self._steps[index])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_shuffles": {}}

    def __repr__(self) -> str:
        """All that decides the order, and no more. Grain's checkpoints store and compare this."""
        o = self._options
        several = {name: x for name, x in o.image_buckets.items() if len(x.sizes) > 1}
        return (
            f"PackedBatches(order_version=1, examples={self._sizes.shape[1]}, "
            f"digest={self._digest!r}, buckets={list(o.buckets.sizes)}, rows={o.rows}, "
            f"rank={o.rank}, num_ranks={o.num_ranks}, seed={o.seed}, align={o.align}, "
            f"max_segments={o.max_segments}, images={o.images | several}, overlong={o.overlong!r}, "
            f"steps={self._steps})"
        )

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each step, and the unit in each place."""
        known = self._shuffles
        if epoch not in known:
            places = permutation(len(self._sorted), "units", self._options.seed, epoch)
            units = self._sorted[places[np.argsort(self._kinds[places], kind="stable")]]
            # Readers straddle two epochs, and may be threads: the dict is replaced, never changed.
            known = {e: shuffle for e, shuffle in known.items() if abs(e - epoch) == 1}
            known[epoch] = deal(self._buckets, self._options, epoch), units
            self._shuffles = known
        return known[epoch]

    def _batch(self, step: int) -> Batch:
        epoch, step = divmod(step, self._epoch_steps)
        steps, unit_at = self._shuffle(epoch)
        (places, offsets), edges = self._rows, self._units.offsets
        rows = []
        for row in steps[step, self._options.own_rows].tolist():
            units = unit_at[places[offsets[row] : offsets[row + 1]]]
            if len(edges) <= len(self._units.examples):
                units = ranges(edges[units], edges[units + 1] - edges[units])
            rows.append(self._read(units))
        capacities = self._buckets[steps[step]].max(0).tolist()
        return assemble(
            rows, capacities, self.max_segments, self._options, self._specimen, self._source.dtypes
        )

    def _read(self, segments: np.ndarray) -> list[Segment]:
        options, units = self._options, self._units
        ids = units.examples[segments]
        planned, ids = self._sizes[:, ids].T.tolist(), ids.tolist()
        records = self._source.read(ids)
        for example, record, sizes in zip(ids, records, planned, strict=True):
            if (found := sizes_of(record, example, options)) != sizes:
                raise ValueError(
                    f"example {example} has lengths {found} in {[options.tokens, *options.images]}"
                    f", but was planned with {sizes}. Correct lengths=, or build this again."
                )
        starts, lengths = units.starts[segments].tolist(), units.lengths[segments].tolist()
        return list(map(Segment, ids, records, starts, lengths, [sizes[0] for sizes in planned]))

    def _specimen(self, field: str) -> Segment:
        """The first example that has any of `field`, or else the first of all."""
        sizes = self._sizes[[self._options.tokens, *self._options.images].index(field)]
        example = int((sizes > 0).argmax())
        total = int(self._sizes[0, example])
        return Segment(example, self._source.read([example])[0], 0, total, total)


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<i8").data)
    return digest.hexdigest()[:16]
