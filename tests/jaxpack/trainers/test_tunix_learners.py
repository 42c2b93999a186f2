"""tunix's learners, which sample their own responses, stock and packed."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tunix")

from tunix.rl import common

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
