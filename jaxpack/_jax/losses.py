"""Averaging per-token losses so that packing, accumulation and sharding change nothing."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from jaxpack._core.checks import check_choice, check_same_shape
from jaxpack._core.segments import renumbered
from jaxpack._jax.arrays import in_jax_dtype
from jaxpack._jax.explicit import across_shards
from jaxpack._jax.routes import jitted
from jaxpack._jax.segments import read_ids

MeanBy = Literal["token", "sequence"]


def mean_loss(
    losses: Float[ArrayLike, "*rows tokens"],
    segment_ids: Integer[ArrayLike, "*rows tokens"],
    *,
    weights: Shaped[ArrayLike, "*rows tokens"] | None,
    by: MeanBy = "token",
) -> Float[Array, ""]:
    """The weighted mean of per-token losses.

    >>> losses = [4.0, 1.0, 1.0, 1.0, 9.0]
    >>> ids = [1, 2, 2, 2, 0]
    >>> [float(mean_loss(losses, ids, weights=None, by=by)) for by in ("token", "sequence")]
    [1.75, 2.5]

    Args:
        losses: `(*rows, tokens)`.
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.
        weights: `(*rows, tokens)`, usually `labels != -100`, and with a response mask to train on
            responses only. It has no default because a sequence's last token has no label, and
            counting it would shrink the loss. `None` counts every real token. Filler never counts.
        by: `"token"` weighs all tokens alike. `"sequence"` takes the mean of each sequence's mean,
            over those with any weight.

    Returns:
        A scalar in float32 or wider. It is 0 if no token counts.

    Raises:
        ValueError: if the shapes differ, or `by` is unknown.
    """
    total, count = loss_sum_and_count(losses, segment_ids, weights=weights, by=by)
    return total / jnp.where(count == 0, 1, count)


def loss_sum_and_count(
    losses: Float[ArrayLike, "*rows tokens"],
    segment_ids: Integer[ArrayLike, "*rows tokens"],
    *,
    weights: Shaped[ArrayLike, "*rows tokens"] | None,
    by: MeanBy = "token",
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The two halves of `mean_loss`, for gradient accumulation or several devices.

    Add each over the micro-batches or devices, and then divide. A mean of means would overweight
    those with few tokens.

    >>> print(*loss_sum_and_count([4.0, 1.0, 9.0], [1, 1, 0], weights=None))
    5.0 2.0

    Args:
        losses: `(*rows, tokens)`.
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.
        weights: `(*rows, tokens)`, usually `labels != -100`, and with a response mask to train on
            responses only. It has no default because a sequence's last token has no label, and
            counting it would shrink the loss. `None` counts every real token. Filler never counts.
        by: `"token"` weighs all tokens alike. `"sequence"` takes the mean of each sequence's mean,
            over those with any weight.

    Returns:
        The weighted sum and the total weight, as scalars in float32 or wider.

    Raises:
        ValueError: if the shapes differ, or `by` is unknown.
    """
    check_choice("by", by, get_args(MeanBy))
    values = in_jax_dtype("losses", losses)
    ids = read_ids(segment_ids)
    check_same_shape("losses", values.shape, "segment_ids", ids.shape)
    factors = ids != 0 if weights is None else in_jax_dtype("weights", weights)
    check_same_shape("weights", factors.shape, "segment_ids", ids.shape)
    arrays = values, ids, factors
    return across_shards(lambda *x: _sum_and_count(*x, by), arrays, ids.ndim - 1, kept=0)


@jitted("the loss", 3)
def _sum_and_count(losses: Array, ids: Array, weights: Array, by: MeanBy) -> tuple[Array, Array]:
    dtype = jnp.promote_types(losses.dtype, jnp.float32)
    weights = jnp.where(ids != 0, weights.astype(dtype), 0)
    # A finite loss stays even under a weight of 0, because it is that weight's gradient.
    weighted = jnp.where((weights != 0) | jnp.isfinite(losses), losses.astype(dtype), 0) * weights
    if by == "token":
        return weighted.sum(), weights.sum()

    def for_each_sequence(values: Array, ids: Array) -> Array:
        if ids.ndim > 1:
            return jax.vmap(for_each_sequence)(values, ids)
        return jax.ops.segment_sum(values, ids, len(ids) + 1)

    numbers = renumbered(ids)
    totals = for_each_sequence(weighted, numbers)
    counts = for_each_sequence(weights, numbers)
    return (totals / jnp.where(counts == 0, 1, counts)).sum(), (counts != 0).sum(dtype=dtype)
