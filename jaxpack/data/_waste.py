"""Filler against compilations, for shuffled batches of given lengths."""

from typing import NamedTuple

import numpy as np

from jaxpack._core.buckets import Buckets
from jaxpack._core.sizes import round_up
from jaxpack.data._order.histogram import Kinds, count_best_fit

_SAMPLED_BATCHES = 8192


class Choice(NamedTuple):
    """`buckets` leave `waste` of their slots as filler, and compile a step `compilations` times."""

    compilations: int
    waste: float
    buckets: Buckets


def waste_curve(
    lengths: np.ndarray, batch_size: int, *, align: int = 1, most: int = 8
) -> list[Choice]:
    """The best 1 to `most` buckets for shuffled batches, each judged on other shuffles.

    A last size is added where the worst possible batch would not fit.
    """
    fitted, judged = (sample_batches(lengths, batch_size, seed) for seed in (0, 1))
    totals, needed = (round_up(batches, align).sum(1) for batches in (fitted, judged))
    multiple = int(np.lcm(8, align))
    worst = round_up(int(round_up(np.sort(lengths)[-batch_size:], align).sum()), multiple)
    curve = []
    for count in range(1, most + 1):
        common = Buckets.fit([*totals, needed.max()], count=count, multiple=multiple).sizes
        if len(common) < count:
            break
        slots = np.array(common)[np.searchsorted(common, needed)].sum()
        curve.append(Choice(count, float(1 - judged.sum() / slots), Buckets([*common, worst])))
    return curve


def count_bins(lengths: np.ndarray, capacity: int, align: int) -> int:
    """`len(bin_pack(...))`, without a list of every sequence."""
    sizes, repeats = np.unique(round_up(lengths, align), return_counts=True)
    kinds = Kinds(sizes[::-1], repeats[::-1], np.zeros((0, len(sizes)), np.int64))
    return count_best_fit(kinds, capacity)


def sample_batches(lengths: np.ndarray, batch_size: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    size = min(batch_size, len(lengths))
    steps = min(len(lengths) // size, _SAMPLED_BATCHES)
    epochs = [rng.permutation(lengths)[: steps * size] for _ in range(_SAMPLED_BATCHES // steps)]
    return np.reshape(epochs, (-1, size))
