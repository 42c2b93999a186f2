"""Checking the arguments of `segment_attention`, on both backends."""

import math

from jaxpack._core.arrays import HasShape


def check_attention_shapes(
    q: HasShape, k: HasShape, v: HasShape, ids: HasShape, key_ids: HasShape | None
) -> None:
    queries = "segment_ids", tuple(ids.shape)
    keys = queries if key_ids is None else ("key_segment_ids", tuple(key_ids.shape))
    for name, x, (source, tokens) in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        if tuple(x.shape[:-2]) != tokens:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be (..., tokens, heads, dim) with "
                f"(..., tokens) = {tokens}, the shape of {source}."
            )
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValueError(f"q and k must have one dim above 0, got {q.shape[-1]} and {k.shape[-1]}.")
    heads, key_heads, value_heads = q.shape[-2], k.shape[-2], v.shape[-2]
    if key_heads != value_heads or not key_heads or heads % key_heads:
        raise ValueError(
            "k and v must have one number of heads, which divides that of q; "
            f"got {heads} in q, {key_heads} in k and {value_heads} in v."
        )


def check_sinks(sinks: HasShape, q: HasShape) -> None:
    if tuple(sinks.shape) != (q.shape[-2],):
        raise ValueError(
            f"sinks must hold one logit for each of q's {q.shape[-2]} heads, "
            f"got shape {tuple(sinks.shape)}."
        )


def read_dropout(dropout: float) -> float:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
    return float(dropout)


def read_soft_cap(soft_cap: float | None) -> float | None:
    if getattr(soft_cap, "requires_grad", False):
        raise TypeError("soft_cap needs a gradient, which it does not get. Pass a number.")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be above 0 and finite, or None, got {soft_cap}.")
    return None if soft_cap is None else float(soft_cap)
