"""The rows that all epochs of a dataset start from, and the steps that one epoch makes of them."""

from typing import NamedTuple

import numpy as np

from jaxpack.data._options import Options
from jaxpack.data._order.histogram import Bins, pack_kinds, sort_into_kinds
from jaxpack.data._order.in_order import next_fit, whole_steps_in_order
from jaxpack.data._order.mix import mix, with_room
from jaxpack.data._order.steps import buckets_of, permutation, steps_of, whole_steps
from jaxpack.data._order.units import Units


class Plan(NamedTuple):
    """Rows hold places, and place `p` is for any unit of `kinds[p]`, such as `units[p]`."""

    rows: Bins
    units: np.ndarray
    kinds: np.ndarray

    def most_segments(self, segments: np.ndarray) -> int:
        """The most that a row can get from units that have these numbers of segments."""
        most = np.zeros(len(self.kinds), np.int64)
        np.maximum.at(most, self.kinds, segments[self.units])
        return int(self.rows.sums(most[self.kinds]).max(initial=1))


class Epoch(NamedTuple):
    """The units of each row, the rows of each step, and the capacities of each step."""

    rows: Bins
    steps: np.ndarray
    capacities: np.ndarray


def plan_rows(units: Units, options: Options) -> Plan:
    """Depends on neither the seed nor the epoch, and has a whole number of steps."""
    places = np.arange(len(units.slots))
    if not options.shuffle:
        rows = whole_steps_in_order(next_fit(units.sizes, options), options.step_rows)
        return Plan(rows, places, places)
    kinds, in_place = sort_into_kinds(units.slots, units.needs)
    count = len(kinds.repeats)
    rows = pack_kinds(kinds, places, options.capacity, options.limits)
    rows = whole_steps(rows, units.slots[in_place], options.step_rows)
    if options.order_version > 1:
        rows = with_room(rows, units.sizes[:, in_place], options)
    numbers = np.arange(count, dtype=np.min_scalar_type(count))
    return Plan(rows, in_place, numbers.repeat(kinds.repeats))


def plan_epoch(plan: Plan, units: Units, max_segments: int, options: Options, epoch: int) -> Epoch:
    """Deal equal units to their places anew. Later versions than 1 then mix the rows."""
    rows = plan.rows
    sizes = units.sizes[: 1 + len(options.images)]
    if options.shuffle:
        places = permutation(len(plan.units), "units", options.seed, epoch)
        in_place = plan.units[places[np.argsort(plan.kinds[places], kind="stable")]]
        rows = Bins(in_place[rows.items], rows.offsets)
    if options.shuffle and options.order_version > 1:
        limits = (*options.images.values(), max_segments)
        rows = mix(rows, np.vstack([sizes, np.diff(units.offsets)]), limits, options, epoch)
    return _in_steps(rows, sizes, options, epoch)


def plan_rest(begun: Epoch, done: int, units: Units, options: Options, epoch: int) -> Epoch:
    """The rows that follow the first `done` steps, in steps of another number of rows."""
    left = begun.steps[done:].ravel()
    rows = begun.rows.chosen(left[np.diff(begun.rows.offsets)[left] > 0])
    if options.shuffle:
        rows = whole_steps(rows, units.slots, options.step_rows)
    else:
        rows = whole_steps_in_order(rows, options.step_rows)
    return _in_steps(rows, units.sizes[: 1 + len(options.images)], options, epoch)


def _in_steps(rows: Bins, sizes: np.ndarray, options: Options, epoch: int) -> Epoch:
    buckets = buckets_of(rows, sizes, options)
    steps = steps_of(buckets, options, epoch)
    return Epoch(rows, steps, buckets[steps].max(1))
