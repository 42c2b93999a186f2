"""tunix's experts and splash attention in its trainer. Their kernels run on a CPU."""

import contextlib
import dataclasses
from unittest import mock

import pytest

pytest.importorskip("tunix")

from flax import nnx
from tunix.models.gemma4 import model as gemma
from tunix.models.qwen3 import model as qwen

from benchmarks import accelerated, tunix_runs
from jaxpack import trainers
from tests.jaxpack.trainers import tunix_jobs as jobs

pytestmark = jobs.STRICT


def built(kind, config):
    with nnx.use_eager_sharding(False):
        return jobs.with_larger_weights(kind(config, rngs=nnx.Rngs(0)), 0.05)


def tiny_gemma():
    config = gemma.ModelConfig.gemma4_26b_a4b()
    options = {"num_layers": 1, "attention_pattern": config.attention_pattern[:1]}
    options |= accelerated.TINY_GEMMA | {"num_embed": jobs.WORDS, "num_experts_per_tok": 2}
    return built(gemma.Gemma4, dataclasses.replace(config, **options))


def tiny_qwen():
    sizes = {"embed_dim": 128, "hidden_dim": 128, "num_heads": 2, "num_kv_heads": 1}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "num_layers": 1, "vocab_size": jobs.WORDS}
    sizes |= {"use_flash_attention": True, "flash_attention_block_size": 128}
    return built(qwen.Qwen3, dataclasses.replace(qwen.ModelConfig.qwen3_30b_a3b(), **sizes))


@contextlib.contextmanager
def sizes_given_to(layer):
    """How many tokens the layer is traced for. Its class is left as it is."""
    sizes = []
    call = layer.__call__

    def noted(self, x, *args, **kwargs):
        sizes.append(x.size // x.shape[-1])
        return call(self, x, *args, **kwargs)

    with mock.patch.object(layer, "__call__", noted):
        yield sizes
        assert layer.__call__ is noted


def test_gemmas_sorted_experts_in_sft_and_in_scoring():
    with sizes_given_to(gemma.moe.MoERagged) as sizes:
        stats = jobs.run_both(lambda: jobs.sft(tiny_gemma), jobs.sft_batches, buckets=48)
        assert (stats.packed, min(sizes)) == (4, 48)
        sizes.clear()
        model = tiny_gemma()
        cluster = jobs.grpo_learner(model=lambda: model).rl_cluster
        batch = jobs.dpo_batches()[0]
        learner = tunix_runs.grpo(cluster, num_generations=2)
        expected = cluster.get_old_per_token_logps(batch.prompt_ids, batch.chosen_ids)
        trainers.enable_packing(learner, buckets=40)
        found = cluster.get_old_per_token_logps(batch.prompt_ids, batch.chosen_ids)
    assert min(sizes) == 40
    assert abs((found - expected) * batch.chosen_mask).max() < 1e-4
    assert type(model.layers[0].moe) is gemma.moe.MoERagged


def test_qwen_with_megablox_and_splash_attention_as_on_a_tpu():
    with (
        tunix_runs.mesh_of(),
        accelerated.seeing_a_tpu(qwen),
        accelerated.pallas_interpreted(),
        sizes_given_to(qwen.MoELayer) as sizes,
    ):
        batches = jobs.sft_batches([[100, 21], [9, 60]], width=256)
        stats = jobs.run_both(lambda: jobs.sft(tiny_qwen), lambda: batches, buckets=128)
    assert (stats.packed, min(sizes)) == (2, 128)
