"""`python -m tests.jaxpack.trainers.tunix_ranks [RANK PORT]`: jobs on a mesh of all the devices."""

import sys
import warnings

import jax

if len(sys.argv) > 1:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[2]}", 2, int(sys.argv[1]))

import numpy as np
import optax
from flax import nnx

from benchmarks import accelerated, tunix_runs
from tests.jaxpack.trainers import tunix_jobs as jobs

MESH = tunix_runs.mesh_of(2, jax.device_count() // 2)


def sharded_llama():
    model = jobs.tiny_llama()
    state = nnx.state(model)
    shardings = nnx.get_named_sharding(state, MESH)
    nnx.update(model, jax.device_put(jax.tree.map(np.asarray, state), shardings))
    return model


def own_rows(batches):
    """By its own rows alone, each process would choose another bucket."""
    share = np.array_split(np.arange(4), jax.process_count())[jax.process_index()]
    return jax.tree.map(lambda x: x[share], batches)


def sft_batches():
    plain = jobs.sft_batches([[30, 25, 3, 3], [3, 4, 9, 5], [40, 40, 3, 20]])
    reads_padding = jobs.sft_batches([[40, 9, 3, 3]], prompt=0)[0]
    reads_padding.input_tokens[3] = reads_padding.input_tokens[3, ::-1].copy()
    reads_padding.input_mask[3] = reads_padding.input_tokens[3] != 0
    return own_rows([plain[0], reads_padding, *plain[1:]])


def dpo_batches():
    """tunix gives the reference these arrays as they are, so every process needs all the rows."""
    return [jax.tree.map(lambda *x: np.concatenate(x), *jobs.dpo_batches())]


def dpo():
    return tunix_runs.dpo(sharded_llama(), optax.sgd(0.1))


def report(name, stats):
    print(name, stats.packed, "packed", stats.padded.total(), "padded", stats.tokens, "tokens")


warnings.filterwarnings("error", "jaxpack.packed packs")
# On a CPU, tunix leaves out the sharding constraints on its activations.
with MESH, accelerated.seeing_a_tpu(jobs.llama):
    report("sft", jobs.run_both(lambda: jobs.sft(sharded_llama), sft_batches))
    report("dpo", jobs.run_both(dpo, dpo_batches, share_prefixes=True))
    if jax.process_count() == 1:
        grpo = lambda: jobs.grpo_learner(MESH, sharded_llama)  # noqa: E731
        report("grpo", jobs.run_both(grpo, lambda: jobs.prompts()[:1], share_prefixes=True))
