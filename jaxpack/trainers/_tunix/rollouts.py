"""A learner's log-probabilities of its responses, by the reference and by the old policy."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpack.trainers._packing import Packing
from jaxpack.trainers._patches import patched, require_attributes
from jaxpack.trainers._tokens import BatchTokens
from jaxpack.trainers._tunix import masks
from jaxpack.trainers._tunix.experts import declare_experts
from jaxpack.trainers._tunix.rows import row_axes
from jaxpack.trainers._tunix.scoring import Arguments, Function, Scorer, entered

UNLIKELY = -1e4
"""The reference's log-probability on padding. A padded loss takes `exp(reference - policy)` there
before it multiplies by 0, and with a reference of 0 that could overflow."""
_CERTAIN = 0.0
"""The old policy's, since a loss takes `exp(policy - old)`."""


@contextlib.contextmanager
def packed_policy_scoring(cluster: Any, packing: Packing, ids_show_padding: bool) -> Iterator[None]:
    """Unless `ids_show_padding`, a pass is packed only if it is given a mask."""
    methods = [
        (cluster.inference_worker, "get_ref_per_token_logps", UNLIKELY),
        (cluster, "get_actor_per_token_logps", _CERTAIN),
    ]
    # An inference server scores with a model of its own.
    if type(cluster.rollout).get_per_token_logps.__module__.endswith(".vanilla_rollout"):
        methods.append((cluster.rollout, "get_per_token_logps", _CERTAIN))
    tokens_of = functools.partial(_tokens_of, ids_show_padding)
    axes = row_axes(cluster.actor_trainer)
    name = "common.compute_per_token_logps"
    takes = "prompt_tokens", "completion_tokens", "pad_id"
    with contextlib.ExitStack() as stack:
        for owner, method, fill in methods:
            on_copy = functools.partial(_completions_scored, fill)
            scorer = Scorer(("graphdef", "state"), jax.jit, tokens_of, on_copy, axes)
            stack.enter_context(entered(owner, method, name, takes, scorer, packing))
        if ids_show_padding:
            stack.enter_context(_refusing_unscored_targets(cluster))
        yield


def _tokens_of(ids_show_padding: bool, given: Arguments) -> BatchTokens | str:
    if not ids_show_padding and given.get("token_mask") is None:
        return "this learner does not tell its scoring which tokens are real."
    arrays = (given.get(x) for x in ("prompt_tokens", "completion_tokens", "pad_id", "token_mask"))
    mask, ids = _joined(*arrays)
    return BatchTokens(mask, [ids])


@jax.jit
def _joined(prompts: Any, completions: Any, pad_id: Any, mask: Any) -> tuple[Any, Any]:
    ids = jnp.concatenate([prompts, completions], axis=1)
    real = ids != pad_id if mask is None else (ids != pad_id) | (mask != 0)
    return masks.scored_tokens(real, completions.shape[1]), ids


def _completions_scored(
    fill: float, score: Function, weights: Arguments, given: Arguments, mask: Any
) -> Any:
    model = nnx.merge(weights["graphdef"], weights["state"])
    declare_experts(model)
    graphdef, state = nnx.split(model)
    log_probs = score(graphdef=graphdef, state=state, **given)
    is_predicted = jnp.pad(mask[:, :-1], ((0, 0), (1, 0)))[:, mask.shape[1] - log_probs.shape[1] :]
    return jnp.where(is_predicted, log_probs, fill)


def _refusing_unscored_targets(cluster: Any) -> contextlib.AbstractContextManager[None]:
    """The scores leave `packed` before a loss reads them, so `packed` cannot find this fault.

    tunix's own learners never count an id of padding, but a subclass may make other masks.
    """
    require_attributes(cluster.actor_trainer, "google-tunix", "_prepare_inputs")
    prepare = cluster.actor_trainer._prepare_inputs

    def checked(batch: Any) -> Any:
        if _counts_a_fill(masks.by_name(batch), cluster.rollout.pad_id()):
            raise ValueError(
                "a completion_mask counts two ids of padding in a row, but packed scoring took the "
                "second for padding and gave it no log-probability. Leave such tokens out of the "
                "mask, or pack only the steps, with enable_packing(cluster.actor_trainer)."
            )
        return prepare(batch)

    return patched(cluster.actor_trainer, _prepare_inputs=checked)


@jax.jit
def _counts_a_fill(named: Arguments, pad_id: Any) -> Any:
    fills = {"ref_per_token_logps": UNLIKELY, "old_per_token_logps": _CERTAIN}
    filled = [named[name][:, 1:] == fill for name, fill in fills.items() if name in named]
    if not filled:
        return False
    is_pad = named["completion_ids"] == pad_id
    is_counted = is_pad[:, 1:] & is_pad[:, :-1] & (named["completion_mask"][:, 1:] != 0)
    return (is_counted & jnp.stack(filled).any(axis=0)).any()
