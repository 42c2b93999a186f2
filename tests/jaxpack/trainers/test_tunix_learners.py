"""tunix's learners, which sample their own responses, stock and packed."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tunix")

from tunix.rl import common
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from benchmarks import tunix_runs
from jaxpack import trainers
from tests.jaxpack.trainers import tunix_jobs as jobs

pytestmark = jobs.STRICT


def test_grpo_with_an_old_policy_micro_batches_and_evaluation():
    training = {"mini_batch_size": 2, "train_micro_batch_size": 1}
    make = functools.partial(jobs.grpo_learner, training=training, num_iterations=2)
    stats = jobs.run_both(make, jobs.prompts, jobs.prompts, share_prefixes=True)
    assert stats.padded == {}
    assert stats.packed >= 8 + 4
    assert stats.tokens < stats.slots / 2


def test_grpo_with_lora_and_sequence_level_ratios():
    def make():
        return jobs.grpo_learner(
            model=lambda: jobs.with_lora(jobs.tiny_llama()), loss_algo="gspo-token"
        )

    stats = jobs.run_both(make, jobs.prompts)
    assert (stats.packed, stats.padded) == (4, {})


def replying(cluster, reply):
    def generate(prompts, *_, **__):
        tokens = [np.int32(reply)] * len(prompts)
        asked = np.int32([[0] * 12 + [7, 8, 9, 10]] * len(prompts))
        log_probs = [np.full(len(reply), -3, "f")] * len(prompts)
        output = base_rollout.RolloutOutput(["9 8"] * len(prompts), None, tokens, asked, log_probs)
        output.prompt_lengths = np.full(len(prompts), 4)
        return output

    cluster.rollout.generate = generate
    return cluster


class Parser:
    assistant_token = ""

    def parse(self, messages, **_):
        return " ".join(" ".join(np.ravel(message["content"])) for message in messages)

    def update_assistant_end_tokens(self, tokens):
        return tokens, 0


@pytest.mark.filterwarnings("ignore:This batch runs padded")
def test_an_agentic_learner_counts_the_ids_of_padding_in_a_reply():
    from tunix.rl.agentic import agentic_grpo_learner as agentic

    def make():
        training = {"max_steps": 1, "mini_batch_size": 1, "train_micro_batch_size": 1}
        cluster = replying(jobs.grpo_learner(training=training).rl_cluster, [9, 8, 7, 0, 0])
        options = {"max_response_length": 16, "beta": 0.1, "system_prompt": ""}
        config = agentic.GRPOConfig(num_generations=2, **options)
        learner = agentic.GRPOLearner(cluster, config, tunix_runs.reward, chat_parser=Parser())
        learner.rl_cluster = cluster
        return learner

    stats = jobs.run_both(make, lambda: [{"prompts": np.array(["7 8 9 10"])}], share_prefixes=True)
    assert stats.packed >= 1


def test_a_subclass_whose_mask_counts_an_entry_that_was_not_scored_is_stopped():
    class Longer(grpo_learner.GRPOLearner):
        def _generate_and_compute_advantage(self, *args, **kwargs):
            example = super()._generate_and_compute_advantage(*args, **kwargs)
            return example.replace(completion_mask=example.completion_mask.at[:, :5].set(True))

    stock = jobs.grpo_learner()
    learner = Longer(replying(stock.rl_cluster, [9, 8, 7]), stock.algo_config, tunix_runs.reward)
    with pytest.raises(ValueError, match="counts two ids of padding in a row"):
        trainers.enable_packing(learner).train(jobs.prompts())
    assert learner.rl_cluster.actor_trainer.train_steps == 0


def test_a_second_learner_on_one_cluster_takes_the_place_of_the_first():
    first = jobs.grpo_learner()
    cluster = first.rl_cluster
    second = tunix_runs.grpo(cluster, num_generations=2)
    parts = cluster, cluster.actor_trainer, cluster.inference_worker, cluster.rollout, first, second
    before = [dict(vars(x)) for x in parts]
    for target in (first, cluster.actor_trainer, first, second):
        trainers.enable_packing(target)
    with pytest.raises(ValueError, match="not enabled"):
        trainers.stats(first)
    trainers.disable_packing(second)
    assert [vars(x) for x in parts] == before


@pytest.mark.parametrize("name", ["ref", "old", "actor"])
def test_each_scoring_pass_runs_a_prompt_once(name):
    rng = np.random.default_rng(0)
    prompts = tunix_runs.rows_of(rng, [14, 9], 16, jobs.WORDS, left=True).repeat(3, axis=0)
    completions = tunix_runs.rows_of(rng, [8, 1, 0, 3, 5, 2], 8, jobs.WORDS)
    completions[0, 3] = tunix_runs.PAD
    ids = () if name == "old" else (tunix_runs.PAD, tunix_runs.END)
    learner = jobs.grpo_learner(temperature=0.5)

    def scores():
        score = getattr(learner.rl_cluster, f"get_{name}_per_token_logps")
        return score(jnp.array(prompts), jnp.array(completions), *ids)

    expected = scores()
    trainers.enable_packing(learner, buckets=14 + 9 + 19, share_prefixes=True)
    found = scores()
    assert trainers.stats(learner).packed == 1
    # A mask that runs up to an end token includes the first padding, if the two have one id.
    is_read = np.arange(8) <= np.c_[[8, 1, 0, 3, 5, 2]]
    np.testing.assert_allclose(found[is_read], expected[is_read], atol=2e-5)
    if name == "ref":
        sure_of_other_tokens = jnp.full(found.shape, -200.0)
        divergence = common.compute_kl_divergence(sure_of_other_tokens, found)
        assert np.isfinite(divergence[~is_read]).all()
    np.testing.assert_array_equal(scores(), found)
    trainers.disable_packing(learner)
    np.testing.assert_array_equal(scores(), expected)
