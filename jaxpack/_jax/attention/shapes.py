"""The shapes that `segment_attention` accepts, on both backends."""

from typing import Any


def check_attention_shapes(q: Any, k: Any, v: Any, segment_ids: Any) -> None:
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
