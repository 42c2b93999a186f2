"""Which units leave a stream's buffer in one round, and in which rows."""

import numpy as np

from jaxpack.data._options import Options
from jaxpack.data._order.histogram import Bins, pack_kinds, sort_into_kinds
from jaxpack.data._order.in_order import next_fit, whole_steps_in_order
from jaxpack.data._order.mix import mix, roomy_rows, with_room
from jaxpack.data._order.steps import permutation, whole_steps


def plan_round(sizes: np.ndarray, carried: int, ended: bool, turn: int, options: Options) -> Bins:
    """A whole number of steps, which holds every unit if the stream has `ended`.

    `sizes` has the slots of each unit, oldest first, and then its needs of `options.limits`.
    The first `carried` units were left by the last round.
    """
    if not options.shuffle:
        rows = next_fit(sizes, options)
        if count := _full_rows(rows, ended, options.step_rows):
            return rows.chosen(np.arange(count))
        return whole_steps_in_order(rows, options.step_rows)
    if options.order_version == 1:
        return _fullest(_best_fit(sizes, options), sizes[0], carried, ended, options.step_rows)
    return _mixed(sizes, carried, ended, turn, options)


def _mixed(sizes: np.ndarray, carried: int, ended: bool, turn: int, options: Options) -> Bins:
    """The oldest units that fill whole steps. Their lengths have no say in which of them wait."""
    filled = np.minimum(roomy_rows(sizes.cumsum(1), options), np.arange(1, sizes.shape[1] + 1))
    wanted = filled[-1] // options.step_rows * options.step_rows
    if wanted and not ended:
        sizes = sizes[:, : filled.searchsorted(wanted) + 1]
    shuffled = permutation(sizes.shape[1], "units", options.seed, turn)
    # The carried units stay in front, so that they are first among their equals.
    shuffled = shuffled[np.argsort(shuffled >= carried, kind="stable")]
    rows = _best_fit(sizes[:, shuffled], options)
    rows = Bins(shuffled[rows.items], rows.offsets)
    takes_all = ended or len(rows.offsets) - 1 <= wanted
    rows = with_room(
        _fullest(rows, sizes[0], carried, takes_all, options.step_rows), sizes, options
    )
    return mix(rows, sizes, options.limits, options, turn)


def _best_fit(sizes: np.ndarray, options: Options) -> Bins:
    return pack_kinds(*sort_into_kinds(sizes[0], sizes[1:]), options.capacity, options.limits)


def _fullest(rows: Bins, slots: np.ndarray, carried: int, takes_all: bool, step_rows: int) -> Bins:
    """Whole steps, without the emptiest rows. Those with carried units go first."""
    if not (count := _full_rows(rows, takes_all, step_rows)):
        rows = whole_steps(rows, slots, step_rows)
        count = len(rows.offsets) - 1
    held = np.diff(rows.offsets)
    oldest = np.full(len(held), carried)
    np.minimum.at(oldest, np.arange(len(held)).repeat(held), rows.items)
    return rows.chosen(np.lexsort((-rows.sums(slots), oldest))[:count])


def _full_rows(rows: Bins, takes_all: bool, step_rows: int) -> int:
    """The rows of the whole steps that leave one row or more to wait. 0 if none is to wait."""
    return 0 if takes_all else (len(rows.offsets) - 2) // step_rows * step_rows
