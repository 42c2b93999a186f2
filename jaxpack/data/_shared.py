"""Sizing groups of sequences by the tokens that `plan_shared` keeps of them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.prefixes import find_tree


def shared_lengths(groups: Iterable[Iterable[ArrayLike]]) -> np.ndarray:
    """The slots that each group of sequences takes once its common prefixes are held once.

    Give the result to `bin_pack` or `balance`, to make batches of whole groups that each fit one
    capacity of `plan_shared`. Groups that begin alike then need still fewer slots together.

    >>> shared_lengths([[[1, 2, 3, 4], [1, 2, 3, 5, 6]], [[7], [8, 9]]])
    array([6, 3])

    Args:
        groups: for each group, such as one prompt's rollouts, the token ids of its whole sequences,
            without padding.

    Returns:
        `(groups,)` int64.

    Raises:
        TypeError: if a group holds anything but sequences of ints.
    """
    return np.array([_distinct(number, group) for number, group in enumerate(groups)], np.int64)


def _distinct(number: int, group: Iterable[ArrayLike]) -> int:
    rows = [np.asarray(row) for row in group]
    for row in rows:
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise TypeError(
                f"group {number} must hold sequences of token ids, but one has shape {row.shape} "
                f"and dtype {row.dtype}. Give a list of groups, each a list of sequences."
            )
    lengths = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros((len(rows), lengths.max(initial=0)), np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return int(find_tree(ids, np.arange(ids.shape[1]) < lengths[:, None]).own.sum())
