"""tunix's trainers and its GRPO learner, set up as its own guides do, for benchmarks and tests."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

PAD, BEGIN, END = 0, 1, 2
FIRST_WORD = 3


def mesh_of(rows: int = 1, columns: int = 1) -> jax.sharding.Mesh:
    devices = np.array(jax.devices()[: rows * columns]).reshape(rows, columns)
    return jax.sharding.Mesh(devices, ("fsdp", "tp"))


def model_inputs(batch: peft_trainer.TrainingInput) -> dict[str, Any]:
    is_token = batch.input_tokens != PAD
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(is_token),
        "attention_mask": utils.make_causal_attn_mask(is_token),
    }


def sft_trainer(model: nnx.Module, optimizer: Any, **options: Any) -> peft_trainer.PeftTrainer:
    config = peft_trainer.TrainingConfig(**{"eval_every_n_steps": 2} | options)
    return peft_trainer.PeftTrainer(model, optimizer, config).with_gen_model_input_fn(model_inputs)


def dpo(model: nnx.Module, optimizer: Any, kind: type = dpo_trainer.DPOTrainer, **options: Any):
    config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=2, **options)
    # With equal weights, rounding alone would decide the first step's accuracy.
    reference = jax.tree.map(lambda x: 0.95 * x, model)
    return kind(model, reference, optimizer, config)


def rows_of(
    rng: np.random.Generator, lengths: Sequence[int], width: int, words: int, left: bool = False
) -> np.ndarray:
    is_token = np.arange(width) < np.c_[lengths]
    ids = rng.integers(FIRST_WORD, words, is_token.shape, np.int32)
    return ids * (is_token[:, ::-1] if left else is_token)


def preferences(prompts: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> Any:
    pairs = ((ids, np.int32(ids != PAD)) for ids in (prompts, chosen, rejected))
    return dpo_trainer.TrainingInput(*(x for pair in pairs for x in pair))


class Numerals:
    """A tokenizer whose words are their own ids."""

    def encode(self, text: str, **_: Any) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return " ".join(map(str, ids))

    def bos_id(self) -> int:
        return BEGIN

    def eos_id(self) -> int:
        return END

    def pad_id(self) -> int:
        return PAD


def cluster_of(
    actor: nnx.Module,
    reference: nnx.Module,
    mesh: jax.sharding.Mesh,
    rollout: base_rollout.RolloutConfig,
    engine: Any = "vanilla",
    **options: Any,
) -> Any:
    defaults = {"actor_optimizer": optax.sgd(0.1), "eval_every_n_steps": 2}
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=engine,
        training_config=rl_cluster.RLTrainingConfig(**defaults | options),
        rollout_config=rollout,
    )
    return rl_cluster.RLCluster(
        actor=actor,
        reference=reference,
        tokenizer=Numerals(),
        cluster_config=config,
    )


def reward(prompts: Sequence[str], completions: Sequence[str], **_: Any) -> list[float]:
    return [sum(map(int, text.split())) % 7 / 7 for text in completions]


def grpo(cluster: Any, **options: Any) -> grpo_learner.GRPOLearner:
    return grpo_learner.GRPOLearner(cluster, grpo_learner.GRPOConfig(**options), reward)
