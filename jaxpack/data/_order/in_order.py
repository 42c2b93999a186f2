"""Rows that keep the units in their order, for `shuffle=False`."""

import numpy as np

from jaxpack.data._lengths import int64_offsets
from jaxpack.data._options import Options
from jaxpack.data._order.histogram import Bins


def next_fit(sizes: np.ndarray, options: Options) -> Bins:
    """Each row takes units until the next does not fit.

    `sizes` has the slots of each unit, and then its needs of `options.limits`.
    """
    count = sizes.shape[1]
    ends = np.full(count, count)
    for size, most in zip(sizes, (options.capacity, *options.limits), strict=True):
        sums = int64_offsets(size)
        ends = np.minimum(ends, sums.searchsorted(sums[:-1] + most, "right") - 1)
    offsets = [0]
    while offsets[-1] < count:
        offsets.append(int(ends[offsets[-1]]))
    return Bins(np.arange(count), np.array(offsets, np.int64))


def whole_steps_in_order(rows: Bins, step_rows: int) -> Bins:
    """Cut the last rows into more, until the last step has one for everybody.

    A row is left empty only when every other row is down to one item.
    """
    count = len(rows.offsets) - 1
    total = len(rows.items)
    if not (missing := -count % step_rows):
        return rows
    uncut = np.setdiff1d(np.arange(total), rows.offsets)
    in_last_step = int((uncut > rows.offsets[count - count % step_rows]).sum())
    uncut = uncut[-max(in_last_step, missing) :]
    if len(uncut) > missing:
        uncut = uncut[np.arange(1, missing + 1) * len(uncut) // (missing + 1)]
    empty = np.full(missing - len(uncut), total)
    return Bins(rows.items, np.sort(np.concatenate([rows.offsets, uncut, empty])))
