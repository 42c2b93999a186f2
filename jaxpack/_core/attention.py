"""Who sees whom, and the arguments of `segment_attention`, on both backends."""

import numpy as np

from jaxpack._core.arrays import ArrayOrTensorT, HasShape

Reach = tuple[int | None, int | None]
"""How far a query sees to its left and to its right; `None` for no limit."""


def check_attention_shapes(q: HasShape, k: HasShape, v: HasShape, segment_ids: HasShape) -> None:
    tokens = tuple(segment_ids.shape)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not tokens or tuple(x.shape[:-2]) != tokens:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be (..., tokens, heads, dim) with "
                f"(..., tokens) = {tokens}, the shape of segment_ids."
            )
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValueError(f"q and k must have one dim above 0, got {q.shape[-1]} and {k.shape[-1]}.")
    heads, key_heads, value_heads = q.shape[-2], k.shape[-2], v.shape[-2]
    if key_heads != value_heads or not key_heads or heads % key_heads:
        raise ValueError(
            "k and v must have one number of heads, which divides that of q; "
            f"got {heads} in q, {key_heads} in k and {value_heads} in v."
        )


def read_window(window: tuple[int, int] | None, causal: bool) -> Reach:
    left = right = None
    if window is not None:
        pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not pair or not all(isinstance(n, (int, np.integer)) and n >= 0 for n in window):
            raise ValueError(f"window must be (left, right), two ints from 0 up, got {window!r}.")
        left, right = (min(int(n), 2**30) for n in window)
    return left, 0 if causal else right


def within_reach(
    queries: ArrayOrTensorT, keys: ArrayOrTensorT, left: int | None, right: int | None
) -> ArrayOrTensorT | bool:
    """Whether a query at one slot may see a key at another. The two broadcast."""
    if left is None:
        return right is None or keys - queries <= right
    seen = queries - keys <= left
    return seen if right is None else seen & (keys - queries <= right)


def dense_mask(
    segment_ids: ArrayOrTensorT, slots: ArrayOrTensorT, left: int | None, right: int | None
) -> ArrayOrTensorT:
    """`(..., 1, tokens, tokens)`, given `slots = arange(tokens)` of any array library."""
    queries, keys = segment_ids[..., None, :, None], segment_ids[..., None, None, :]
    slots = slots.reshape((1,) * (segment_ids.ndim - 1) + (1, 1, len(slots)))
    rows = slots.swapaxes(-1, -2)
    together = (queries == keys) & ((queries != 0) | (rows == slots))
    return together & within_reach(rows, slots, left, right)
