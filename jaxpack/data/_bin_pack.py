"""Sequences into as few buffers as will hold them."""

import gc
import itertools

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.sizes import (
    static_count,
    static_int,
)
from jaxpack.data._lengths import aligned_within, as_lengths
from jaxpack.data._order.histogram import Bins, pack_kinds, sort_into_kinds

_MANY_BINS = 20_000


def bin_pack(
    lengths: ArrayLike, *, capacity: int, align: int = 1, max_segments: int | None = None
) -> list[list[int]]:
    """Group sequences into as few bins as best-fit decreasing needs, or fewer.

    >>> bin_pack([5, 2, 4, 3, 1], capacity=8)
    [[0, 3], [2, 1, 4]]

    Args:
        lengths: the number of tokens in each sequence.
        capacity: the slots of a bin.
        align: each length is rounded up to a multiple of this.
        max_segments: the most sequences in a bin.

    Returns:
        For each bin, the indices of its sequences. Every index appears once.

    Raises:
        ValueError: if a sequence is longer than `capacity`.
        TypeError: if `lengths` does not hold ints.
    """
    capacity = static_int("capacity", capacity, minimum=1)
    align = static_count("align", align)
    limits = () if max_segments is None else (static_int("max_segments", max_segments, minimum=1),)
    slots = aligned_within(as_lengths("lengths", lengths), capacity, align)
    one_each = np.broadcast_to(1, (len(limits), len(slots)))
    return as_lists(pack_kinds(*sort_into_kinds(slots, one_each), capacity, limits))


def as_lists(bins: Bins) -> list[list[int]]:
    """Neighbouring bins with as many items as each other are converted as one matrix."""
    edges = np.flatnonzero(np.diff(np.diff(bins.offsets), prepend=-1, append=-1))
    spans = itertools.pairwise(bins.offsets[edges].tolist())
    lists: list[list[int]] = []
    # Lists of ints form no cycles, yet making many sets off collections of the whole heap,
    # which would triple the time of a large call. Only such a call holds them off.
    collecting = gc.isenabled() and len(bins.offsets) > _MANY_BINS
    if collecting:
        gc.disable()
    try:
        for count, (start, stop) in zip(np.diff(edges).tolist(), spans, strict=True):
            lists += bins.items[start:stop].reshape(count, -1).tolist()
    finally:
        if collecting:
            gc.enable()
    return lists
