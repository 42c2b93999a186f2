"""Tiny jobs for tunix, each of which is run stock and packed."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.experimental.multihost_utils import process_allgather
from tunix.models.llama3 import model as llama
from tunix.rl.rollout import base_rollout
from tunix.sft import peft_trainer

from benchmarks import tunix_runs, zoo
from jaxpack import trainers

WORDS = 24
WIDTH = 40
SIZE = zoo.Size(layers=1, width=16, heads=4, vocabulary=WORDS)
LENGTHS = [[30, 5, 9, 3], [4, 12, 2, 20], [6, 6, 17, 8], [11, 3, 3, 25]]
# A step that counts as packed must not have left most of its work on the grid.
STRICT = pytest.mark.filterwarnings("error:jaxpack.packed packs")


def tiny_llama():
    config = zoo.tunix_config(llama, SIZE, vocab_size=WORDS, rope_theta=10_000, norm_eps=1e-5)
    with nnx.use_eager_sharding(False):
        model = llama.Llama3(config, rngs=nnx.Rngs(0))
    return with_larger_weights(model)


def with_larger_weights(model, scale=0.2):
    """At their initial size, attention is so even that a wrong mask would hardly show."""
    rng = np.random.default_rng(0)
    state = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, scale, x.shape).astype("f"), state))
    return model


def with_lora(model, **options):
    layers = ".*q_proj|.*gate_proj|.*down_proj"
    provider = qwix.LoraProvider(module_path=layers, rank=2, alpha=2.0, **options)
    inputs = model.get_model_input()
    model = qwix.apply_lora_to_model(model, provider, **inputs, rngs=nnx.Rngs(1))
    if options:
        model.set_attributes(qwix_rngs=nnx.Rngs(2))
    return model


def sft_batches(lengths=LENGTHS, width=WIDTH, left=False, prompt=2):
    """The first tokens of each row are a prompt, which the loss leaves out."""
    rng = np.random.default_rng(0)
    batches = [tunix_runs.rows_of(rng, each, width, WORDS, left) for each in lengths]
    return [
        peft_trainer.TrainingInput(x, (x != 0) & ((x != 0).cumsum(1) > prompt)) for x in batches
    ]


def dpo_batches():
    rng = np.random.default_rng(0)
    return [
        tunix_runs.preferences(
            tunix_runs.rows_of(rng, prompts, 20, WORDS, left=True),
            tunix_runs.rows_of(rng, [3, 9], 12, WORDS),
            tunix_runs.rows_of(rng, [12, 1], 12, WORDS),
        )
        for prompts in ([20, 6], [9, 15])
    ]


def grpo_learner(mesh=None, model=tiny_llama, training=None, temperature=0.9, **options):
    """Its sampler soon draws the end of a response, and sometimes the id of padding."""
    rollout = base_rollout.RolloutConfig(
        max_tokens_to_generate=16, max_prompt_length=16, kv_cache_size=40, temperature=temperature
    )
    rollout = dataclasses.replace(rollout, eos_tokens=[2, 3, 4, 5], return_logprobs=True)
    mesh = mesh or tunix_runs.mesh_of()
    training = {"max_steps": 4} | (training or {})
    cluster = tunix_runs.cluster_of(model(), tiny_llama(), mesh, rollout, **training)
    return tunix_runs.grpo(cluster, **{"num_generations": 4, "beta": 0.1} | options)


def prompts():
    texts = [["7 8 9 10 11 12 13 14 15", "9 9 6"], ["6 7 8 20 21 22 23", "12 11 10 9"]]
    return [{"prompts": np.array(each)} for each in texts]


def sft(model=tiny_llama, **options):
    return tunix_runs.sft_trainer(model(), optax.sgd(0.1, momentum=0.9), **options)


def history(target):
    """Every metric that was logged, and every variable of the model and its optimizer."""
    trainer = target.rl_cluster.actor_trainer if hasattr(target, "rl_cluster") else target
    logged = {
        (prefix, str(mode), name): np.array(values, float)
        for prefix, modes in trainer.metrics_logger._metrics.items()
        for mode, metrics in modes.items()
        for name, values in metrics.items()
        if "time" not in name and "sec" not in name
    }
    state = nnx.to_flat_state(nnx.state((trainer.model, trainer.optimizer), nnx.Not(nnx.RngKey)))
    return logged | {path: _on_host(x[...]) for path, x in state}


def _on_host(x):
    return np.float64(x if x.is_fully_addressable else process_allgather(x, tiled=True))


def assert_same(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    assert any(key[-1] == "loss" for key in expected)
    for key, values in expected.items():
        assert np.isfinite(values).all(), key
        np.testing.assert_allclose(found[key], values, 10 * tolerance, tolerance, err_msg=str(key))


def run_both(make, data, evaluation=None, **options):
    """The stats of the packed run, which must have the stock run's history."""
    stock, packed = make(), make()
    assert trainers.enable_packing(packed, **options) is packed
    for target in (stock, packed):
        target.train(data(), evaluation() if evaluation else None)
    assert_same(history(packed), history(stock))
    return trainers.stats(packed)
