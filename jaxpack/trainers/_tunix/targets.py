"""Which parts of a tunix trainer or learner are entered."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxpack.trainers._packing import Packing
from jaxpack.trainers._patches import require_attributes
from jaxpack.trainers._tunix.rollouts import packed_policy_scoring
from jaxpack.trainers._tunix.scoring import packed_preference_scoring
from jaxpack.trainers._tunix.steps import packed_steps


def adapter_for(target: object) -> tuple[Callable[[Any, Packing], Any], list[Any]]:
    """The adapter, and the trainers within the target, which another learner may have too."""
    if _is_a(target, "PeftTrainer"):
        return _packed_trainer, []
    if _is_a(target, "RLLearner") or _is_a(target, "AgenticRLLearner"):
        return _packed_learner, [_cluster_of(target).actor_trainer]
    raise TypeError(
        "of tunix's objects, enable_packing takes a PeftTrainer, a DPOTrainer or a learner such "
        f"as GRPOLearner, but got {type(target).__name__}. Give it the object whose train method "
        "you call."
    )


def _is_a(target: object, name: str) -> bool:
    """By name, since importing the class would load parts of tunix that are not in use."""
    kinds = type(target).__mro__
    return any(x.__module__.startswith("tunix.") and x.__name__ == name for x in kinds)


@contextlib.contextmanager
def _packed_trainer(trainer: Any, packing: Packing) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(packed_steps(trainer, packing, "the"))
        if _is_a(trainer, "DPOTrainer") and trainer.ref_model is not None:
            stack.enter_context(packed_preference_scoring(trainer, packing))
        yield


@contextlib.contextmanager
def _packed_learner(learner: Any, packing: Packing) -> Iterator[None]:
    cluster = _cluster_of(learner)
    # Its masks follow the turns of a conversation, so an id of padding may be a real token.
    ids_show_padding = not _is_a(learner, "AgenticRLLearner")
    with contextlib.ExitStack() as stack:
        stack.enter_context(packed_steps(cluster.actor_trainer, packing, "the actor's"))
        if critic := getattr(cluster, "critic_trainer", None):
            stack.enter_context(packed_steps(critic, packing, "the critic's"))
        stack.enter_context(packed_policy_scoring(cluster, packing, ids_show_padding))
        yield


def _cluster_of(learner: Any) -> Any:
    name = "rl_engine" if hasattr(learner, "rl_engine") else "rl_cluster"
    require_attributes(learner, "google-tunix", name)
    cluster = getattr(learner, name)
    require_attributes(cluster, "google-tunix", "actor_trainer", "inference_worker", "rollout")
    return cluster
