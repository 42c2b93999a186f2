"""The batches that the suites share."""

import numpy as np
from scipy.optimize import brentq

THIRD = 1 / 3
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


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
