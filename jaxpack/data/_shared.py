"""Sizing groups of sequences by the tokens that `plan_shared` keeps of them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.prefixes import find_tree


def shared_lengths(
    groups: Iterable[Iterable[ArrayLike]], mask: Iterable[ArrayLike] | None = None
) -> np.ndarray:
    """The slots that each group of sequences takes once its common prefixes are held once.

    Use it to choose a capacity for `plan_micro_batches`, or give it to `bin_pack` or `balance`.
    Groups that begin alike need still fewer slots together.

    >>> shared_lengths([[[1, 2, 3, 4], [1, 2, 3, 5, 6]], [[7], [8, 9]]])
    array([6, 3])

    Args:
        groups: for each group, such as one prompt's rollouts, the token ids of its whole sequences.
            That is a list of sequences without padding, or a `(batch, seq_len)` grid.
        mask: for each group, the mask of its grid, which is 1 on real tokens. A grid needs one.

    Returns:
        `(groups,)` int64.

    Raises:
        TypeError: if a group holds anything but sequences of ints.
        ValueError: if a grid has no mask, or the mask has another shape or is not 0 and 1.
    """
    groups = list(groups)
    masks: list[ArrayLike | None] = [None] * len(groups) if mask is None else list(mask)
    if len(masks) != len(groups):
        raise ValueError(
            f"mask has {len(masks)} entries for {len(groups)} groups. Give one for each."
        )
    return np.array(list(map(_distinct, range(len(groups)), groups, masks)), np.int64)


def _real_tokens(
    number: int, group: Iterable[ArrayLike], mask: ArrayLike | None
) -> list[np.ndarray]:
    if mask is None:
        if getattr(group, "ndim", None) == 2:
            raise ValueError(
                f"group {number} is a grid, whose padding cannot be told from its tokens. "
                "Pass its mask too, or give the group as a list of sequences without padding."
            )
        return [np.asarray(row) for row in group]
    grid = np.asarray(group)
    real = np.asarray(mask)
    if grid.ndim != 2 or real.shape != grid.shape:
        raise ValueError(
            f"group {number} and its mask must both be (batch, seq_len), got {grid.shape} and "
            f"{real.shape}. Give a list of grids, and a list of their masks."
        )
    if not np.isin(real, (0, 1)).all():
        raise ValueError(f"the mask of group {number} must hold only 0 and 1.")
    return [row[is_real != 0] for row, is_real in zip(grid, real, strict=True)]


def _distinct(number: int, group: Iterable[ArrayLike], mask: ArrayLike | None) -> int:
    rows = _real_tokens(number, group, mask)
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
