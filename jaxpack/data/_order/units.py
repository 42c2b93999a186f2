"""Examples as the units that rows are made of, and what happens to those that fit no row."""

import bisect
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.sizes import round_up
from jaxpack.data._lengths import describe_slots, int64_offsets, ranges
from jaxpack.data._options import Options
from jaxpack.data._read.dtypes import as_numbers
from jaxpack.data._read.examples import Record

_log = logging.getLogger("jaxpack.data")


@dataclasses.dataclass
class Counts:
    """What became of the examples, over all ranks.

    >>> Counts(examples=3, tokens=6, slots=8).fill
    0.75

    Attributes:
        examples: Examples given, including those dropped.
        tokens: Real tokens in the batches.
        slots: Tokens plus filler.
        truncated: Examples that lost their end.
        split: Examples that became several segments.
        dropped: Examples in no batch.
        tokens_lost: Tokens truncated or dropped.
        image_entries: For each image or target field, its real entries in the batches.
        image_slots: For each image or target field, its entries plus filler.
    """

    __module__ = "jaxpack.data"

    examples: int = 0
    tokens: int = 0
    slots: int = 0
    truncated: int = 0
    split: int = 0
    dropped: int = 0
    tokens_lost: int = 0
    image_entries: dict[str, int] = dataclasses.field(default_factory=dict)
    image_slots: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def fill(self) -> float:
        """The share of the slots that hold real tokens."""
        return self.tokens / self.slots if self.slots else 0.0

    @property
    def image_fill(self) -> dict[str, float]:
        """For each image or target field, the share of its slots that hold real entries."""
        return {name: n / max(self.image_slots[name], 1) for name, n in self.image_entries.items()}


def count_steps(counts: Counts, capacities: np.ndarray, used: np.ndarray, options: Options) -> None:
    """Add steps of these `(steps, 1 + image fields)` capacities, which hold `used` of each."""
    slots = (capacities.sum(0) * options.step_rows).tolist()
    held = used.tolist()
    counts.slots += slots[0]
    counts.tokens += held[0]
    for name, entries, size in zip(options.images, held[1:], slots[1:], strict=True):
        counts.image_entries[name] = counts.image_entries.get(name, 0) + entries
        counts.image_slots[name] = counts.image_slots.get(name, 0) + size


class Units(NamedTuple):
    """A unit is the segments that must share a row: a group, an example, or a piece of one.

    Segment `s` is `lengths[s]` tokens of `examples[s]` from `starts[s]`. Unit `u` has the
    segments from `offsets[u]` to `offsets[u + 1]`, `slots[u]` slots, and `needs[:, u]` of
    `Options.limits`.
    """

    examples: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray
    slots: np.ndarray
    needs: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The slots, and then the needs."""
        return np.vstack([self.slots, self.needs])


def cut_units(
    sizes: np.ndarray,
    groups: np.ndarray | None,
    options: Options,
    counts: Counts | None,
    read: Callable[[list[int]], list[Record]],
    first: int = 0,
) -> Units:
    """Apply `options.overlong`, and add to `counts`. Errors number the examples from `first`.

    With no `counts`, these examples have been cut and reported before.
    """
    is_new = counts is not None
    counts = counts or Counts()
    total = sizes.shape[1]
    if groups is None:
        examples = np.arange(total)
        offsets = np.arange(total + 1)
    else:
        examples = np.argsort(groups, kind="stable")
        offsets = int64_offsets(np.bincount(groups))
    units = _units(examples, np.zeros(total, np.int64), sizes[0, examples], offsets, sizes, options)
    limits = np.array(options.limits, np.int64)[:, None]
    too_big = (units.slots > options.capacity) | (units.needs > limits).any(0)
    if (too_wide := _too_wide(sizes, options)).any():
        too_big |= np.diff(int64_offsets(too_wide[examples])[offsets]) > 0
    counts.examples += total
    if not too_big.any():
        return units
    affected = np.repeat(too_big, np.diff(offsets))
    starts = units.starts
    lengths = units.lengths.copy()
    overlong = options.overlong
    if overlong != "drop":
        for unit in np.flatnonzero(too_big).tolist():
            _refuse_wide_targets(units, unit, sizes, options, first)
            _refuse_uncuttable(units, unit, options, first)
    if overlong == "drop":
        examples = examples[~affected]
        starts = starts[~affected]
        lengths = lengths[~affected]
        offsets = int64_offsets(np.diff(offsets)[~too_big])
        counts.dropped += int(affected.sum())
    elif overlong == "truncate":
        for unit in np.flatnonzero(too_big).tolist():
            _truncate(lengths[offsets[unit] : offsets[unit + 1]], options)
        is_cut = lengths < units.lengths
        counts.truncated += int(is_cut.sum())
        if is_new and "labels" not in (*options.per_example, *options.spread, *options.targets):
            _warn_of_lost_labels(examples[is_cut].tolist(), lengths[is_cut].tolist(), read, first)
    else:
        pieces = np.where(affected, -(-lengths // options.longest), 1)
        examples = np.repeat(examples, pieces)
        starts = ranges(starts, pieces) * options.longest
        lengths = np.minimum(sizes[0, examples] - starts, options.longest)
        offsets = np.union1d(int64_offsets(pieces)[offsets], np.flatnonzero(starts))
        counts.split += int(affected.sum())
    counts.tokens_lost += int(units.lengths.sum() - lengths.sum())
    if is_new:
        _log.warning(
            "Of %d examples, %d were truncated, %d split and %d dropped. %d tokens were lost.",
            counts.examples,
            counts.truncated,
            counts.split,
            counts.dropped,
            counts.tokens_lost,
        )
    return _units(examples, starts, lengths, offsets, sizes, options)


def _too_wide(sizes: np.ndarray, options: Options) -> np.ndarray:
    """Whether each example has a sequence that is longer than its `pad_to`."""
    too_wide = np.zeros(sizes.shape[1], bool)
    for name, width in options.widths.items():
        too_wide |= sizes[options.measured.index(name)] > width
    return too_wide


def cutting_widths(sizes: np.ndarray, options: Options) -> dict[str, int]:
    """The widths that cut or drop what the buckets alone would keep, and so change the order."""
    cutting = {}
    for name, width in options.widths.items():
        capacity = options.images.get(name, options.capacity)
        lengths = sizes[options.measured.index(name)]
        kept = lengths[lengths <= capacity] if options.overlong == "drop" else lengths
        if width < min(capacity, kept.max(initial=0)):
            cutting[name] = width
    return cutting


def _warn_of_lost_labels(
    examples: list[int], kept: list[int], read: Callable[[list[int]], list[Record]], first: int
) -> None:
    """A long prompt can push its whole response out, and the example then teaches nothing."""
    unlabelled = []
    for example, length in zip(examples, kept, strict=True):
        (record,) = read([example])
        if (labels := as_numbers(record.get("labels"))) is None:
            return
        counts = np.atleast_1d(labels != IGNORED_LABEL)
        if counts[length:].any() and not counts[:length].any():
            unlabelled.append(first + example)
    if unlabelled:
        _log.warning(
            "Truncation removed every label of %d examples, such as example %d, so they teach "
            "nothing. Allow longer examples, shorten their prompts, or pass overlong='drop'.",
            len(unlabelled),
            unlabelled[0],
        )


def _units(
    examples: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    options: Options,
) -> Units:
    by_segment = [round_up(lengths, options.align), *sizes[1:, examples]]
    by_unit = [np.diff(int64_offsets(values)[offsets]) for values in by_segment]
    needs = np.stack([*by_unit[1:], np.diff(offsets)])[: len(options.limits)]
    return Units(examples, starts, lengths, offsets, by_unit[0], needs)


def _truncate(lengths: np.ndarray, options: Options) -> None:
    """Cut the longest members of a unit, in place, to the greatest common length that fits."""

    def slots(longest: int) -> int:
        return round_up(np.minimum(lengths, longest), options.align).sum()

    longest = options.longest
    if len(lengths) > 1:
        longest = bisect.bisect_right(range(longest + 1), options.capacity, key=slots) - 1
    np.minimum(lengths, longest, out=lengths)


def _refuse_wide_targets(
    units: Units, unit: int, sizes: np.ndarray, options: Options, first: int
) -> None:
    for name in sorted(options.targets & options.widths.keys()):
        for example in units.examples[units.offsets[unit] : units.offsets[unit + 1]].tolist():
            if (length := sizes[options.measured.index(name), example]) > options.widths[name]:
                raise ValueError(
                    f"example {first + example} has {length} tokens in {name!r}, but its pad_to is "
                    f"{options.widths[name]}. Raise that, or pass overlong='drop'."
                )


def _refuse_uncuttable(units: Units, unit: int, options: Options, first: int) -> None:
    members = slice(units.offsets[unit], units.offsets[unit + 1])
    ids = (units.examples[members] + first).tolist()
    who = f"example {ids[0]}" if len(ids) == 1 else f"the group of examples {ids!s:.200}"
    names = [*map(options.argument_for, options.images), "max_segments"]
    for name, need, limit in zip(names, units.needs[:, unit], options.limits, strict=False):
        if need > limit:
            raise ValueError(
                f"{who} needs {need}, but {name} is {limit}. Raise that, or pass overlong='drop'."
            )
    needs = zip(options.images, units.needs[:, unit], strict=False)
    if any(need and name not in options.targets for name, need in needs):
        fix = "or pass overlong='drop': a cut could part images from their placeholders"
    elif len(ids) * options.align > options.capacity:
        fix = "or pass overlong='drop': a cut would leave no tokens"
    elif len(ids) > 1 and options.overlong != "truncate":
        fix = "or pass overlong='truncate' or 'drop': a group cannot be split"
    elif options.targets and options.overlong != "truncate":
        fix = "or pass overlong='truncate' or 'drop': a source cannot be split from its target"
    elif options.overlong == "error":
        fix = "or pass overlong='truncate', 'split' or 'drop'"
    else:
        return
    if units.slots[unit] <= options.capacity:
        lengths = units.lengths[members]
        raise ValueError(
            f"example {ids[lengths.argmax()]} has {lengths.max()} tokens, but pad_to is "
            f"{options.widths[options.tokens]}. Raise pad_to, {fix}."
        )
    needed = describe_slots(units.lengths[members].sum(), units.slots[unit], options.align)
    raise ValueError(
        f"{who} needs {needed}, but the largest bucket is {options.buckets.sizes[-1]}. "
        f"Add a larger bucket, {fix}."
    )
