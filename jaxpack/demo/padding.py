"""Padded batches, as a tokenizer makes them."""

from collections.abc import Sequence

import numpy as np


def pad_batch(
    sequences: Sequence[np.ndarray], rows: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Right-padded ids and their mask, each `(rows, width)`."""
    ids, mask = np.zeros((rows, width), np.int32), np.zeros((rows, width), bool)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], mask[row, : len(sequence)] = sequence, True
    return ids, mask
