"""Padded batches, as a tokenizer makes them."""

from collections.abc import Sequence

import numpy as np


def pad_batch(
    sequences: Sequence[np.ndarray], rows: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Right-padded ids and their mask, each `(rows, width)`."""
    ids = np.zeros((rows, width), np.int32)
    mask = np.zeros((rows, width), bool)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        mask[row, : len(sequence)] = True
    return ids, mask


def labelled_slots(has_label: np.ndarray, size: int) -> np.ndarray:
    """The flat slots that predict a label, filled up to `size` with a slot past the last."""
    rows, columns = np.nonzero(has_label[:, 1:])
    slots = (rows * has_label.shape[1] + columns).astype(np.int32)
    return np.pad(slots, (0, size - len(slots)), constant_values=has_label.size)
