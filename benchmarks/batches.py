"""The batches that the suites share."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

THIRD = 1 / 3
STEPS = 100
FILLS = (0.1, 0.3, 0.5, 0.75, 1.0)


def skewed_lengths(rows: int, width: int, fill: float) -> np.ndarray:
    """Shuffled lengths with this mean fill, as from padding to the longest: one row is full."""
    ranks = np.arange(1, rows + 1) / rows
    power = 0 if fill == 1 else brentq(lambda p: np.mean(ranks**p) - fill, 0, 1000)
    return np.random.default_rng(0).permutation(np.ceil(width * ranks**power).astype(int))


def padded_batch(rows: int, width: int, fill: float = THIRD) -> tuple[np.ndarray, np.ndarray]:
    """Right-padded int64 ids below 256 and their int64 mask, as a tokenizer gives them."""
    mask = np.arange(width) < skewed_lengths(rows, width, fill)[:, None]
    return np.random.default_rng(1).integers(1, 256, mask.shape) * mask, mask.astype(np.int64)


def tokens_saved(*masks: Any) -> float:
    """The slots of these padded batches, for each real token. They may be arrays or tensors."""
    return sum(math.prod(x.shape) for x in masks) / sum(int(x.sum()) for x in masks)


def pairs(lengths: ArrayLike, causal: bool) -> int:
    """How many query-key pairs count, in sequences of these lengths."""
    lengths = np.asarray(lengths, np.int64)
    return int((lengths * (lengths + 1) // 2 if causal else lengths**2).sum())


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def changing_lengths(rows: int, width: int, fill: float) -> list[np.ndarray]:
    """Lengths for more steps than any cache holds. Each has one full row, and about this fill."""
    random = np.random.default_rng(2)
    typical = skewed_lengths(rows, width, fill)
    steps = (typical * random.uniform(0.9, 1.1, rows) for _ in range(STEPS))
    return [
        random.permutation(np.where(typical == width, width, step.clip(1, width).astype(int)))
        for step in steps
    ]


def lengths_that_fill(tokens: int, median: int) -> list[np.ndarray]:
    """For each step, log-normal lengths that add up to `tokens`."""
    random = np.random.default_rng(3)
    steps = []
    for _ in range(STEPS):
        ends = np.ceil(random.lognormal(np.log(median), 0.8, tokens)).astype(int).cumsum()
        steps.append(np.diff([0, *ends[ends < tokens], tokens]))
    return steps


def in_turn(function: Callable, steps: Sequence) -> Callable:
    """A contender that gets the next of `steps` at each call."""
    upcoming = itertools.cycle(steps)
    return lambda: function(next(upcoming))
