"""The task of `finetune.py` on a dataset that is packed into full rows, the hand-written way.

Stop it and run it again, on any number of devices, and it goes on from its last checkpoint.
"""

import argparse
import functools
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import transformers
from flax import nnx

import jaxpack
from examples import llama
from examples.finetune import conversations
from jaxpack.data import PackedBatches
from jaxpack.nn import SegmentMask, dot_product_attention

Batch = dict[str, jax.Array]


def hidden_states(model: llama.Llama, batch: Batch) -> jax.Array:
    """The model needs two things: each token's position, and attention within its segment."""
    mask = SegmentMask(batch["segment_ids"])
    attention = functools.partial(dot_product_attention, mask=mask, is_causal=True)
    return model(batch["input_ids"], batch["positions"], attention)


def token_losses(model: llama.Llama, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and whether it has one."""
    hidden = hidden_states(model, batch)
    labels = jaxpack.next_token_labels(batch["labels"], batch["segment_ids"])
    kernel = model.embed_tokens.embedding[...].T
    return -jaxpack.token_log_probs(hidden, kernel, labels, check=False), labels != -100


@nnx.jit(donate_argnums=(0, 1), static_argnames="losses_of")
def train_step(
    model: llama.Llama, optimizer: nnx.Optimizer, batches: Batch, losses_of=token_losses
) -> jax.Array:
    """One update from the micro-batches that are stacked along the first axis."""

    def summed(model: llama.Llama, batch: Batch) -> tuple[jax.Array, jax.Array]:
        losses, weights = losses_of(model, batch)
        return jaxpack.loss_sum_and_count(losses, batch["segment_ids"], weights=weights)

    def accumulate(sums: tuple, batch: Batch) -> tuple[tuple, None]:
        return optax.tree.add(sums, jax.value_and_grad(summed, has_aux=True)(model, batch)), None

    # Micro-batches differ in their tokens, so the sums are divided only once all are in.
    zeros = (0.0, 0.0), optax.tree.zeros_like(model)
    ((total, count), gradients), _ = jax.lax.scan(accumulate, zeros, batches)
    share = 1 / jnp.maximum(count, 1)
    optimizer.update(model, nnx.state(optax.tree.scale(share, gradients)))
    return total * share


@nnx.jit(static_argnums=2)
def example_losses(model: llama.Llama, batch: Batch, max_segments: int) -> jax.Array:
    sums = jaxpack.segment_pool(
        jnp.stack(token_losses(model, batch), -1),
        batch["segment_ids"],
        num_segments=max_segments,
        mode="sum",
        check=False,
    )
    return sums[..., 0] / sums[..., 1]


def evaluate(model: llama.Llama, batches: PackedBatches, rows: jax.NamedSharding) -> np.ndarray:
    """The mean loss of each example, in the order of the dataset."""
    found = []
    for batch in batches:
        losses = example_losses(model, jax.device_put(batch, rows), batches.max_segments)
        found.append(np.asarray(losses)[batch["example_ids"] >= 0])
    return np.concatenate(found)


def main(argv: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default="checkpoints/rows")
    parser.add_argument("--steps", type=int, default=10, help="the update to stop at")
    parser.add_argument("--capacity", type=int, default=512, help="the tokens on each device")
    parser.add_argument("--accumulate", type=int, default=2, help="the micro-batches of an update")
    options = parser.parse_args(argv)

    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    whole, rows, stacked_rows = (
        jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("rows"), jax.P(None, "rows"))
    )
    model = llama.load(options.model)
    optimizer = nnx.Optimizer(model, optax.adamw(5e-5), wrt=nnx.Param)
    model, optimizer = jax.device_put((model, optimizer), whole)

    examples = conversations(transformers.AutoTokenizer.from_pretrained(options.model))
    held_out = examples[::25]
    del examples[::25]
    shape = {"buckets": options.capacity, "rows": mesh.size, "overlong": "truncate"}
    validation = PackedBatches(held_out, shuffle=False, **shape)
    training = PackedBatches(examples, num_epochs=options.steps * options.accumulate, **shape)

    saving = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(options.folder.absolute(), options=saving) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            saved = ocp.args.Composite(
                state=ocp.args.StandardRestore(nnx.state((model, optimizer))),
                data=ocp.args.JsonRestore(),
            )
            restored = checkpoints.restore(done, args=saved)
            nnx.update((model, optimizer), restored.state)
            training = training.resume(restored.data)
        data = iter(grain.MapDataset.source(training).batch(options.accumulate).to_iter_dataset())
        print(f"step {done}: held-out loss {evaluate(model, validation, rows).mean():.4f}")
        for step in range(done + 1, options.steps + 1):
            loss = train_step(model, optimizer, jax.device_put(next(data), stacked_rows))
            print(f"step {step}: loss {loss:.4f}", flush=True)
            if step % 5 == 0 or step == options.steps:
                saved = ocp.args.Composite(
                    state=ocp.args.StandardSave(nnx.state((model, optimizer))),
                    data=ocp.args.JsonSave(training.state_at((step - done) * options.accumulate)),
                )
                checkpoints.save(step, args=saved)

    losses = evaluate(model, validation, rows)
    print(f"held-out loss {losses.mean():.4f}; for each example: {losses.round(2)}")
    return losses


if __name__ == "__main__":
    main()
