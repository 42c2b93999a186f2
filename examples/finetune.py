"""Fine-tune SmolLM2 to describe the functions of Python's standard library.

The model and the loss are written for padded batches. `PackedBatches` fills each batch with real
tokens, and `without_padding` runs the loss on those alone, so the step compiles once.
Stop it and run it again, and it goes on from its last checkpoint.
"""

import argparse
import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import transformers
from flax import nnx

import jaxpack
from examples import llama
from jaxpack.data import PackedBatches

MODULES = "argparse calendar datetime decimal heapq inspect logging os shutil statistics tarfile"
Batch = dict[str, np.ndarray]


def conversations(tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict]:
    """A question about each function, and its docstring as the answer. Only answers have labels."""
    examples = []
    for module in MODULES.split():
        for name, value in inspect.getmembers(importlib.import_module(module), callable):
            if not name.startswith("_") and (answer := inspect.getdoc(value)):
                question = [{"role": "user", "content": f"What does {module}.{name} do?"}]
                prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
                response = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
                ids = prompt["input_ids"] + response
                labels = [-100] * len(prompt["input_ids"]) + response
                examples.append({"input_ids": ids, "labels": labels})
    return examples


def loss_fn(model: llama.Llama, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The sum of the losses of a padded batch, and their count."""
    ids = batch["input_ids"]
    logits = model.embed_tokens.attend(model(ids, jnp.arange(ids.shape[1])[None]))
    labels = batch["labels"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], labels.clip(0))
    return losses.sum(where=labels != -100), (labels != -100).sum()


@jax.jit(static_argnums=2)
def without_padding(model: llama.Llama, batch: Batch, capacity: int) -> tuple[jax.Array, jax.Array]:
    layout = jaxpack.plan(batch["attention_mask"], capacity=capacity)
    return jaxpack.packed(loss_fn, layout, argnums=1)(model, batch)


def update(
    model: llama.Llama, optimizer: nnx.Optimizer, batches: Batch, summed: Callable
) -> jax.Array:
    """One update from the micro-batches that are stacked along the first axis."""

    def accumulate(sums: tuple, batch: Batch) -> tuple[tuple, None]:
        return optax.tree.add(sums, jax.value_and_grad(summed, has_aux=True)(model, batch)), None

    # Micro-batches differ in their labels, so the sums are divided only once all are in.
    zeros = (0.0, 0), optax.tree.zeros_like(model)
    ((total, count), gradients), _ = jax.lax.scan(accumulate, zeros, batches)
    share = 1 / jnp.maximum(count, 1)
    optimizer.update(model, nnx.state(optax.tree.scale(share, gradients)))
    return total * share


@nnx.jit(donate_argnums=(0, 1), static_argnums=3)
def train_step(
    model: llama.Llama, optimizer: nnx.Optimizer, batches: Batch, capacity: int
) -> jax.Array:
    return update(model, optimizer, batches, functools.partial(without_padding, capacity=capacity))


def evaluate(model: llama.Llama, batches: PackedBatches, capacity: int) -> float:
    total, count = np.sum([without_padding(model, batch, capacity) for batch in batches], axis=0)
    return float(total / count)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default="checkpoints/rows")
    parser.add_argument("--steps", type=int, default=10, help="the update to stop at")
    parser.add_argument("--epochs", type=int, default=10, help="the most passes over the examples")
    parser.add_argument("--capacity", type=int, default=512, help="the tokens of a micro-batch")
    parser.add_argument("--accumulate", type=int, default=2, help="the micro-batches of an update")
    options = parser.parse_args(argv)
    capacity = options.capacity

    examples = conversations(transformers.AutoTokenizer.from_pretrained(options.model))
    shape = {"buckets": capacity, "pad_to": capacity, "overlong": "truncate"}
    held_out = PackedBatches(examples[::25], shuffle=False, **shape)
    del examples[::25]
    training = PackedBatches(examples, rows=options.accumulate, num_epochs=options.epochs, **shape)
    print(f"{len(examples)} examples fill {training.counts.fill:.1%} of their batches")

    model = llama.load(options.model)
    optimizer = nnx.Optimizer(model, optax.adamw(5e-5), wrt=nnx.Param)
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
        print(f"step {done}: held-out loss {evaluate(model, held_out, capacity):.4f}")
        training = training[: max(options.steps - done, 0)]
        for used, batches in enumerate(training, start=1):
            loss = train_step(model, optimizer, batches, capacity)
            print(f"step {done + used}: loss {loss:.4f}", flush=True)
            if used % 5 == 0 or used == len(training):
                saved = ocp.args.Composite(
                    state=ocp.args.StandardSave(nnx.state((model, optimizer))),
                    data=ocp.args.JsonSave(training.state_at(used)),
                )
                checkpoints.save(done + used, args=saved)

    final = evaluate(model, held_out, capacity)
    print(f"held-out loss {final:.4f}")
    return final


if __name__ == "__main__":
    main()
