"""Which tokens a tunix loss needs, going by the names that tunix gives its inputs.

A wrong answer changes no number, since `packed` finds the fault and the batch then runs padded.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpack._transform.trace.arguments import is_array

Cells = Bool[Array, "batch seq_len"]


def by_name(inputs: Any) -> dict[str, Any]:
    """The arrays among a loss's arguments, each under its own key or field name."""
    found = jax.tree.leaves_with_path(inputs)
    return {jax.tree_util.keystr(path[-1:], simple=True): x for path, x in found if is_array(x)}


def token_ids(named: Mapping[str, Any]) -> Array | None:
    if {"prompt_ids", "completion_ids"} <= named.keys():
        return jnp.concatenate([named["prompt_ids"], named["completion_ids"]], axis=1)
    return named.get("input_tokens", named.get("input_ids"))


def needed_tokens(named: Mapping[str, Any]) -> Cells | None:
    """`input_mask` and `completion_mask` mark only the targets. The tokens before count too."""
    targets = named.get("input_mask", named.get("completion_mask"))
    pairs = named.get("attention_mask")
    if pairs is not None:
        real, is_ahead = _read_attention_mask(_is_seen(pairs), targets)
        return real if targets is None else _up_to_targets(real, targets != 0) | is_ahead
    if targets is None:
        return None
    real = jnp.ones(targets.shape, bool)
    if "completion_mask" in named:
        if "prompt_mask" not in named:
            return None
        real = jnp.concatenate([named["prompt_mask"] != 0, real], axis=1)
    return _up_to_targets(real, targets != 0)


def scored_tokens(real: Cells, completions: int) -> Cells:
    """For scoring the last `completions` columns, whose padding may lie between tokens."""
    return real | _up_to_targets(real, real[:, real.shape[1] - completions :])


def _up_to_targets(real: Cells, targets: Array) -> Cells:
    """The targets, which are the last columns, those that predict them, and the tokens before."""
    targets = _widened(targets, real)
    predictors = jnp.pad(targets[:, 1:], ((0, 0), (0, 1)))
    is_before = lax.cummax(targets.astype(jnp.int8), axis=1, reverse=True) > 0
    return (real & is_before) | targets | predictors


def _widened(targets: Array, real: Cells) -> Cells:
    """They are wider already if the model's input leaves out the last token."""
    extra = real.shape[1] - targets.shape[1]
    return jnp.pad(targets[:, max(-extra, 0) :], ((0, 0), (max(extra, 0), 0)))


def _is_seen(pairs: Array) -> Array:
    """A mask with negative numbers is one that is added to the scores."""
    if not jnp.issubdtype(pairs.dtype, jnp.floating):
        return pairs != 0
    return jnp.where((pairs < 0).any(), pairs >= 0, pairs != 0)


def _read_attention_mask(pairs: Array, targets: Array | None) -> tuple[Cells, Cells]:
    """The real tokens, and those that the last target sees, which may lie after it."""
    if pairs.ndim == 2:
        return pairs, pairs
    pairs = pairs.any(axis=tuple(range(1, pairs.ndim - 2)))
    pairs = jnp.broadcast_to(pairs, (len(pairs), pairs.shape[2], pairs.shape[2]))
    real = jnp.diagonal(pairs, axis1=1, axis2=2)
    if targets is None:
        return real, real
    columns = jnp.where(_widened(targets != 0, real), jnp.arange(real.shape[1])[None], 0)
    return real, jnp.take_along_axis(pairs, columns.max(axis=1)[:, None, None], axis=1)[:, 0]
