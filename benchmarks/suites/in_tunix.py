"""tunix's trainers and its GRPO learner, stock and with `trainers.enable_packing`."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen
from tunix.rl.rollout import base_rollout, vanilla_rollout
from tunix.sft import peft_trainer

import jaxpack
from benchmarks import long_runs, tunix_runs, zoo
from benchmarks.batches import in_turn, skewed_lengths, tokens_saved
from benchmarks.harness import Figure, race
from benchmarks.long_runs import PACKED, SHARE_OF_TOKENS, STOCK
from jaxpack import trainers

SIZE = zoo.Size()
OWN_PACKING = "tunix's own packing"
BATCHES = 8
PROMPTS, RESPONSES = 2, 8
PROMPT_WIDTH, RESPONSE_WIDTH = 384, 128

logging.getLogger("absl").setLevel(logging.ERROR)


def _model() -> nnx.Module:
    config = zoo.tunix_config(
        qwen, SIZE, vocab_size=SIZE.vocabulary, rope_theta=10_000, norm_eps=1e-5
    )
    with nnx.use_eager_sharding(False):
        return qwen.Qwen3(config, rngs=nnx.Rngs(0))


def sft(device: str) -> Iterator[Figure]:
    masks = long_runs.masks_of_run(8, SIZE.length)
    ids = np.random.default_rng(0).integers(1, SIZE.vocabulary, masks.shape, np.int32) * masks
    batches = list(map(peft_trainer.TrainingInput, ids, masks))

    def run(prepare: Callable) -> long_runs.LongRun:
        trainer = prepare(tunix_runs.sft_trainer(_model(), optax.adamw(1e-4)))
        trainer.is_managed_externally = True  # Closing it would remove JAX's listeners.
        buffer = trainer._buffer_metrics
        with long_runs.recorded() as (record, end_step):

            def noted(metrics: Any, loss: Any, **others: Any) -> Any:
                end_step(loss.compute() if hasattr(loss, "compute") else loss)
                return buffer(metrics, loss, **others)

            trainer._buffer_metrics = noted
            trainer.train(batches)
        return record

    work = f"tunix's PeftTrainer, {len(batches)} steps of 8 x {SIZE.length}"
    runs = run(lambda trainer: trainer), run(trainers.enable_packing)
    yield from long_runs.figures_of(work, *runs, tokens_saved(*masks))


def _rollouts(prompts: int, responses: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each prompt is repeated. Prompts are half to wholly real, and responses 50% on average."""
    rng = np.random.default_rng(0)
    pool = skewed_lengths(1024, RESPONSE_WIDTH, 0.5).clip(2)

    def batch() -> tuple[np.ndarray, np.ndarray]:
        lengths = rng.integers(PROMPT_WIDTH // 2, PROMPT_WIDTH + 1, prompts)
        rows = tunix_runs.rows_of(rng, lengths, PROMPT_WIDTH, SIZE.vocabulary, left=True)
        lengths = rng.choice(pool, prompts * responses)
        answers = tunix_runs.rows_of(rng, lengths, RESPONSE_WIDTH, SIZE.vocabulary)
        return rows.repeat(responses, axis=0), answers

    return [batch() for _ in range(BATCHES)]


def _saved(rollouts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """For each distinct token, the slots and the real tokens."""
    grids = [np.hstack(each) for each in rollouts]
    distinct = sum(jaxpack.plan_shared(ids, ids != 0).capacity for ids in grids)
    return sum(x.size for x in grids) / distinct, sum(map(np.count_nonzero, grids)) / distinct


def _warmed_up(step: Callable[[], Any]) -> Callable[[], Any]:
    """Each batch has been met twice, so no timed step compiles."""
    for _ in range(2 * BATCHES):
        step()
    return step


def _weights(trainer: Any) -> Any:
    return nnx.state(trainer.model, nnx.Param)


def dpo(device: str) -> Iterator[Figure]:
    rollouts = _rollouts(4, 2)
    batches = [tunix_runs.preferences(x[::2], y[::2], y[1::2]) for x, y in rollouts]

    def contender(prepare: Callable) -> Callable[[], Any]:
        trainer = prepare(tunix_runs.dpo(_model(), optax.sgd(1e-3)))
        trainer.is_managed_externally = True

        def step(batch: Any) -> Any:
            trainer.train([batch])
            return _weights(trainer)

        return _warmed_up(in_turn(step, batches))

    contenders = {STOCK: contender(lambda trainer: trainer), PACKED: contender(_sharing)}
    work = "tunix's DPOTrainer, a step on 4 pairs with its reference pass"
    timed = race(work, contenders, tolerance=1e-5, min_rounds=2 * BATCHES)
    saved, _ = _saved(rollouts)
    yield timed.speedup(PACKED, STOCK, tokens_saved=saved, at_least=SHARE_OF_TOKENS * saved)


def _sharing(target: Any) -> Any:
    return trainers.enable_packing(target, share_prefixes=True)


def grpo(device: str) -> Iterator[Figure]:
    """The responses are given. The reference scores them, and then the policy is updated."""
    rollouts = _rollouts(PROMPTS, RESPONSES)

    class Given(vanilla_rollout.VanillaRollout):
        def __init__(self, rollout_actor: nnx.Module, tokenizer: Any, **_: Any) -> None:
            super().__init__(rollout_actor, tokenizer, base_rollout.CacheConfig(8, 1, 1, 8))

        def generate(self, prompts: list[str], *_: Any, **__: Any) -> base_rollout.RolloutOutput:
            asked, answers = rollouts[int(prompts[0])]
            tokens = [row[row != tunix_runs.PAD] for row in answers]
            texts = list(map(tunix_runs.Numerals().decode, tokens))
            return base_rollout.RolloutOutput(texts, None, tokens, asked, None)

    def contender(prepare: Callable, **options: Any) -> Callable[[], Any]:
        config = base_rollout.RolloutConfig(
            max_tokens_to_generate=RESPONSE_WIDTH, max_prompt_length=PROMPT_WIDTH
        )
        options |= {"max_steps": 10**6, "actor_optimizer": optax.sgd(1e-2)}
        mesh = tunix_runs.mesh_of()
        cluster = tunix_runs.cluster_of(_model(), _model(), mesh, config, Given, **options)
        cluster.actor_trainer.config.max_steps = None  # It would draw a progress bar.
        learner = prepare(tunix_runs.grpo(cluster, num_generations=RESPONSES, beta=0.04))

        def update(number: int) -> Any:
            learner.train([{"prompts": np.array([str(number)] * PROMPTS)}])
            return _weights(cluster.actor_trainer)

        return _warmed_up(in_turn(update, range(BATCHES)))

    contenders = {STOCK: contender(lambda learner: learner), PACKED: contender(_sharing)}
    # It takes a step for each packed row, and only splash attention keeps that row's sequences
    # apart. So it does the same amount of work, but its weights cannot be compared.
    own = {
        f"{OWN_PACKING}, in rows of {size}": contender(lambda x: x, max_seq_token_per_tpu=size)
        for size in (512, 768, 1024)
    }
    work = f"tunix's GRPOLearner, an update on {PROMPTS} prompts with {RESPONSES} responses each"
    timed = race(work, contenders, limits=own, tolerance=1e-5, min_rounds=BATCHES)
    saved, repeated = _saved(rollouts)
    yield timed.speedup(PACKED, STOCK, tokens_saved=saved, at_least=SHARE_OF_TOKENS * saved)
    yield timed.speedup(PACKED, timed.fastest(own), tokens_saved=repeated)


PARTS = (sft, dpo, grpo)
