"""A whole dataset as an indexable sequence of packed batches."""

import copy
import functools
import hashlib
import logging
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.runtime.compat import is_in_grain_loader
from jaxpack._core.sizes import (
    static_count,
    static_int,
)
from jaxpack.data._assemble.batch import Batch, assemble
from jaxpack.data._assemble.fields import Segment
from jaxpack.data._lengths import ranges
from jaxpack.data._options import Capacities, Options, Overlong
from jaxpack.data._order.loaders import FromTheStart, OnAnyRanks, by_step_rows, refuse_bare_index
from jaxpack.data._order.schedule import Schedule
from jaxpack.data._order.units import Counts, count_steps, cut_units, cutting_widths
from jaxpack.data._read.examples import Examples, Source, sizes_of
from jaxpack.data._read.tables import (
    by_position,
    class_columns,
    refuse_other_index,
    refuse_shuffled_index,
)
from jaxpack.data._selection import Fields
from jaxpack.data._state import CUT, State, new_state, options_for, settings_of

_log = logging.getLogger("jaxpack.data")
_FEW_SEGMENTS = 64


class PackedBatches(Sequence[Batch]):
    """Packed batches of static shape: a pure function of the examples, the seed and the epoch.

    A batch is a dict of NumPy arrays. `segment_ids`, `positions` and every per-token field are
    `(capacity, ...)`. `example_ids` and every per-example field are `(max_segments, ...)`, where
    entry `i` belongs to segment `i + 1` and an unused one has the id -1. Every example appears once
    in an epoch. To resume, on any number of ranks, use `state_at` and `resume`.

    With `pad_to`, the same examples come as a padded batch, for a model that knows nothing of
    packing. Each has a row of its own, so per-token fields are `(max_segments, pad_to, ...)`, and
    `attention_mask` takes the place of `segment_ids` and `positions`. Unused rows are all padding.

    A field has one dtype in all batches, which holds all its values. Integers that would change in
    it are an error, and so is a `None` among numbers, unless the field is in `per_example`. With
    `lengths`, no example is read ahead, so each batch has the dtypes of its own values. The leading
    axis of 1 that `return_tensors` adds is removed. Beside a pandas frame, a Series with another
    index is an error, and orders 1 and 2 ask you to sort a shuffled index first.

    The pieces of a split example each count `positions` from 0 and repeat its per-example fields,
    and `example_offsets` says where each starts. A group is truncated at its longest members,
    dropped whole, and never split. Targets, and examples with images, are never cut. A source can
    be truncated, but not split. With `targets`, nothing can be spread.

    >>> batches = PackedBatches([[1, 2, 3], [4, 5], [6]], buckets=[8], shuffle=False)
    >>> batches[0]["input_ids"]
    array([1, 2, 3, 4, 5, 6, 0, 0])
    >>> batches[0]["segment_ids"]
    array([1, 1, 1, 2, 2, 3, 0, 0], dtype=int32)
    >>> PackedBatches([[1, 2, 3], [4, 5], [6]], buckets=8, pad_to=4, shuffle=False)[0]["input_ids"]
    array([[1, 2, 3, 0],
           [4, 5, 0, 0],
           [6, 0, 0, 0]])

    Attributes:
        max_segments: the static size of the per-example fields, and the rows of a padded grid.

    Args:
        examples: Anything with `len()` and indexing, whose items are token sequences or dicts of
            fields. A scalar field is per example, and any other per token.
        buckets: The allowed capacities. Rows are packed to the largest, and each step takes the
            smallest that holds its rows on every rank.
        pad_to: The width of a padded grid, whose real tokens fit the buckets. With `targets`, it
            may be a dict with a width for `tokens` and for each target. A target's grid comes with
            `<field>_attention_mask`. Images still lie end to end. The order does not change, unless
            `overlong` cuts or drops examples that are longer than this.
        rows: Adds a leading axis of this size, such as `jax.local_device_count()`.
        rank: Which of the `num_ranks` processes this is.
        num_ranks: Each gets its own rows, as many steps, and the same bucket at each step.
        seed: Decides, with the epoch, which examples share a row and in which order the rows come.
        epoch: The first epoch.
        num_epochs: How many epochs follow one another. All have the same number of steps.
        lengths: The tokens in each example, so that none is read before its batch. With `images`
            or `targets`, a dict from `tokens` and each of those fields to its `len()` in each one.
        groups: A key for each example, in a list or a dict by position, or the field that holds it.
            Examples with the same key become adjacent segments of one row, in their own order.
        align: Each segment starts at a multiple of this.
        max_segments: The most segments in a row. By default, as many as the plan can need, and
            with `pad_to` only as many as these epochs do need.
        overlong: What to do with an example that fits no bucket, or is longer than `pad_to`.
            `counts` reports the outcome.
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
        fill: A number, or a dict by field in which omitted fields get 0. Unless a dict names them,
            `labels`, `shift_labels`, `label`, `label_ids` and a dataset's `ClassLabel` columns get
            -100. Only the first two do so if each entry is a vector, such as a one-hot one.
        fields: The names of the fields to keep, or a `Fields`, which can also spread a value over
            its example's tokens. By default, all are kept.
        shuffle: With False, the examples come in their own order, whatever the seed, the epoch and
            `order_version`. That suits evaluation, and leaves more filler.
        order_version: The algorithm that maps an index to examples. A version gives the same
            batches in every release and on every platform. The default is 3, whose rows are as
            mixed as a shuffle. An index alone does not say which order it counts in, so name the
            version to read out of turn, or to resume from an index or a loader's position.

    Raises:
        ValueError: if an example is too long and `overlong` is `"error"`, the examples'
            fields do not match, or a step is read out of turn with no `order_version`.
        TypeError: if an example holds text or anything else that is not numbers.
    """

    __module__ = "jaxpack.data"

    max_segments: int

    def __init__(
        self,
        examples: Examples,
        *,
        buckets: Buckets | Iterable[int] | int,
        pad_to: int | Mapping[str, int] | None = None,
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
        fields: Fields | Iterable[str] | None = None,
        shuffle: bool = True,
        order_version: int | None = None,
    ) -> None:
        if isinstance(examples, Mapping | str) or not hasattr(examples, "__len__"):
            raise TypeError(
                f"examples must be a list, an array or a dataset, got a {type(examples).__name__}. "
                "Pick one split of a dict of datasets, and use pack_stream for an iterator."
            )
        epoch = static_int("epoch", epoch)
        num_epochs = static_int("num_epochs", num_epochs, minimum=1)
        self._options = options = Options(
            buckets,
            rows,
            rank,
            num_ranks,
            seed,
            align,
            max_segments,
            overlong,
            tokens,
            per_example,
            images,
            fill,
            ragged,
            targets,
            fields,
            groups if isinstance(groups, str) else None,
            shuffle,
            order_version,
            class_columns(examples),
            pad_to,
        )
        refuse_other_index(examples, "groups", groups)
        for column in lengths.values() if isinstance(lengths, Mapping) else [lengths]:
            refuse_other_index(examples, "lengths", column)
        if shuffle:
            refuse_shuffled_index(examples, options.order_version)
        self._source = source = Source(by_position(examples), options)
        self._sizes = source.measure(lengths)
        numbers = None if groups is None else source.group_numbers(groups)
        self._digest = _digest(self._sizes, *([] if numbers is None else [numbers]))
        self._cuts = Counts()
        self._units = cut_units(self._sizes, numbers, options, self._cuts, source.read)
        self._schedule = Schedule(self._units, options)
        self._cutting = cutting_widths(self._sizes, options)
        self._epochs = range(epoch, epoch + num_epochs)
        self.max_segments = self._needed_segments()
        if not options.max_segments:
            self._warn_of_empty_examples()
        epoch_steps = self._schedule.epoch_steps
        self._steps = range(epoch * epoch_steps, (epoch + num_epochs) * epoch_steps)
        self._is_slice = False
        self._guard = FromTheStart() if shuffle and not options.names_order else None

    def _needed_segments(self) -> int:
        options = self._options
        needed = self._schedule.max_segments
        if options.widths and not options.max_segments:
            if not (found := self._schedule.segments_in(self._epochs)):
                _log.warning(
                    "There are too many epochs to plan ahead, so each grid gets the %d rows that "
                    "any epoch can need. For a smaller grid, pass max_segments.",
                    needed,
                )
            needed = found or needed
        options.check_grid(needed)
        return needed

    def _warn_of_empty_examples(self) -> None:
        segments = np.diff(self._units.offsets) * (self._units.slots > 0)
        useful = self._schedule.plan.most_segments(segments)
        if self.max_segments > max(2 * useful, _FEW_SEGMENTS):
            _log.warning(
                "The %d empty examples can share a row, which raises max_segments from %d to %d. "
                "Filter them out, or pass max_segments.",
                np.count_nonzero(self._sizes[0] == 0),
                useful,
                self.max_segments,
            )

    @functools.cached_property
    def counts(self) -> Counts:
        """What becomes of the examples in the first epoch."""
        counts = copy.deepcopy(self._cuts)
        units = self._units
        options = self._options
        used = np.append(units.lengths.sum(), units.needs[: len(options.images)].sum(1))
        count_steps(counts, self._schedule.epoch(self._epochs.start).capacities, used, options)
        return counts

    def state_at(self, index: int) -> State:
        """A small JSON state, the same on every rank, from which `resume` goes on at `self[index]`.

        >>> examples = [[1, 1], [2, 2], [3, 3]]
        >>> state = PackedBatches(examples, buckets=2, shuffle=False).state_at(1)
        >>> PackedBatches(examples, buckets=2, shuffle=False, rows=2).resume(state)[0]["input_ids"]
        array([[2, 2],
               [3, 3]])

        Args:
            index: How many of these batches have been used. What `resume` returns counts from 0.

        Returns:
            A dict to store in the checkpoint.

        Raises:
            ValueError: if there are fewer batches than `index`, or this is a slice with a stride.
        """
        if (index := static_int("index", index)) > len(self):
            raise ValueError(
                f"index is {index}, but there are {len(self)} batches. After resume, count only "
                "the batches that have been used since."
            )
        if self._steps.step != 1:
            raise ValueError("a slice with a stride has no state, since it leaves steps out.")
        epoch, read = self._schedule.position(self._steps.start + index)
        epoch = max(epoch, self._epochs.start)
        return new_state("PackedBatches", self._options, self._settings(), epoch=epoch, read=read)

    def resume(self, state: State) -> "PackedBatches":
        """The batches that follow a state from `state_at`, up to the end of the last epoch.

        `rows` and `num_ranks` may differ from those of the run that saved it: no example is missed
        or repeated. If their product is the same, so are the steps. The order is the state's.

        Args:
            state: What `state_at` returned.

        Returns:
            The batches that are left, counted from 0.

        Raises:
            ValueError: if the state is from other examples or arguments, or from another epoch than
                these batches have, or if this is a slice.
        """
        if self._is_slice:
            raise ValueError("a slice cannot resume. Resume the whole run, and slice the result.")
        keys = "epoch", "read"
        options = options_for(state, "PackedBatches", self._options, self._settings(), keys)
        epoch = static_int("the state's epoch", state["epoch"])
        read = [
            [static_count("the state's rows", rows), static_int("the state's step", steps)]
            for rows, steps in state["read"]
        ]

        if epoch not in self._epochs and (epoch != self._epochs.stop or read):
            raise ValueError(
                f"the state is in epoch {epoch}, but these batches have epochs "
                f"{self._epochs.start} to {self._epochs[-1]}. Change epoch or num_epochs."
            )
        schedule = self._schedule
        if options.order_version != self._options.order_version:
            schedule = Schedule(self._units, options)
        rest = copy.copy(self)
        rest._options = options
        rest._guard = None
        rest._schedule, start = schedule.resumed(epoch, read)
        rest._steps = range(start, self._epochs.stop * schedule.epoch_steps)
        rest.max_segments = rest._needed_segments()
        vars(rest).pop("counts", None)
        return rest

    def _settings(self) -> State:
        examples = {"examples": self._sizes.shape[1], "digest of lengths and groups": self._digest}
        cut = {CUT: dict(self._cutting)} if self._cutting else {}
        return examples | settings_of(self._options) | cut

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        # Sequence's own would take an IndexError from the examples for the end of the epoch.
        return _Steps(self._batch, self._steps)

    def __reversed__(self) -> Iterator[Batch]:
        return _Steps(self.__getitem__, range(len(self))[::-1])

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedBatches": ...
    def __getitem__(self, index: int | slice) -> "Batch | PackedBatches":
        if isinstance(index, slice):
            return self._sliced(index)
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there are {len(self)} batches, so index {index} is out of range.")
        if self._guard and index >= 0:
            self._guard.admit(index)
        return self._batch(self._steps[index])

    def _sliced(self, part: slice) -> "PackedBatches":
        view = copy.copy(self)
        view._steps = self._steps[part]
        view._is_slice = True
        if self._guard:
            if part.start is not None and part.start > 0:
                refuse_bare_index(part.start)
            view._guard = FromTheStart()
        return view

    def __repr__(self) -> str:
        """All that decides the order. It is a stored format, since Grain's checkpoints hold it."""
        o = self._options
        several = {name: x for name, x in o.image_buckets.items() if len(x.sizes) > 1}
        order = f"order_version={o.order_version}" if o.shuffle else "shuffle=False"
        seed = f"seed={o.seed}, " if o.shuffle else ""
        begun = f", begun={self._schedule.begun}" if self._schedule.begun else ""
        cut = f", pad_to={self._cutting}" if self._cutting else ""
        description = (
            f"PackedBatches({order}, examples={self._sizes.shape[1]}, "
            f"digest={self._digest!r}, buckets={list(o.buckets.sizes)}, rows={o.rows}, "
            f"rank={o.rank}, num_ranks={o.num_ranks}, {seed}align={o.align}, "
            f"max_segments={o.max_segments}, images={o.images | several}, overlong={o.overlong!r}, "
            f"steps={self._steps}{begun}{cut})"
        )
        if o.shuffle and o.order_version > 2:
            description = by_step_rows(description)
        if is_in_grain_loader(sys._getframe(1)):
            # That loader refuses the checkpoint of another order, so its indices need no guard.
            self._guard = None
            return OnAnyRanks(description)
        return description

    def _batch(self, step: int) -> Batch:
        ((members, offsets), steps, buckets), step = self._schedule.locate(step)
        edges = self._units.offsets
        rows = []
        for row in steps[step, self._options.own_rows].tolist():
            units = members[offsets[row] : offsets[row + 1]]
            if len(edges) <= len(self._units.examples):
                units = ranges(edges[units], edges[units + 1] - edges[units])
            rows.append(self._read(units))
        capacities = buckets[step].tolist()
        return assemble(
            rows, capacities, self.max_segments, self._options, self._template, self._source.dtypes
        )

    def _read(self, segments: np.ndarray) -> list[Segment]:
        options = self._options
        units = self._units
        ids = units.examples[segments]
        planned = self._sizes[:, ids].T.tolist()
        ids = ids.tolist()
        records = self._source.read(ids)
        for example, record, sizes in zip(ids, records, planned, strict=True):
            if (found := sizes_of(record, example, options)) != sizes:
                raise ValueError(
                    f"example {example} has lengths {found} in {options.measured}"
                    f", but was planned with {sizes}. Correct lengths=, or build this again."
                )
        starts = units.starts[segments].tolist()
        lengths = units.lengths[segments].tolist()
        return list(map(Segment, ids, records, starts, lengths, [sizes[0] for sizes in planned]))

    def _template(self, field: str) -> Segment:
        """The first example that has any of `field`, or else the first of all."""
        sizes = self._sizes[self._options.measured.index(field)]
        example = int((sizes > 0).argmax())
        total = int(self._sizes[0, example])
        return Segment(example, self._source.read([example])[0], 0, total, total)


class _Steps(Iterator[Batch]):
    """After an error or Ctrl-C it tries the same step again, where a `map` would skip it."""

    def __init__(self, read: Callable[[int], Batch], steps: range) -> None:
        self._read = read
        self._steps = steps

    def __next__(self) -> Batch:
        if not (steps := self._steps):
            raise StopIteration
        try:
            self._steps = steps[1:]
            return self._read(steps[0])
        except BaseException:
            self._steps = steps
            raise


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<i8").data)
    return digest.hexdigest()[:16]
