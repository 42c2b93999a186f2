"""Fine-tune SmolLM2 to describe the functions of Python's standard library.

The model and the loss are written for padded batches. One line of `train_step` packs them.
Stop it and run it again, and it goes on from its last checkpoint.
"""

import argparse
import importlib
import inspect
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


def padded(examples: list[dict], width: int) -> Batch:
    def column(name: str, fill: int) -> np.ndarray:
        rows = [np.int32(x[name]) for x in examples]
        return np.stack([np.pad(x, (0, width - len(x)), constant_values=fill) for x in rows])

    mask = np.arange(width) < np.c_[[len(x["input_ids"]) for x in examples]]
    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100), "mask": mask}


def loss_fn(model: llama.Llama, batch: Batch) -> jax.Array:
    ids = batch["input_ids"]
    logits = model.embed_tokens.attend(model(ids, jnp.arange(ids.shape[1])[None]))
    labels = batch["labels"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], labels.clip(0))
    return losses.mean(where=labels != -100)


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: llama.Llama, optimizer: nnx.Optimizer, batch: Batch, layout: jaxpack.Layout
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(jaxpack.packed(loss_fn, layout, argnums=1))(model, batch)
    optimizer.update(model, gradients)
    return loss


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default="checkpoints")
    parser.add_argument("--steps", type=int, default=10, help="the update to stop at")
    parser.add_argument("--rows", type=int, default=8, help="the examples of a batch")
    parser.add_argument("--width", type=int, default=512, help="longer examples are left out")
    options = parser.parse_args(argv)

    found = conversations(transformers.AutoTokenizer.from_pretrained(options.model))
    examples = [x for x in found if len(x["input_ids"]) <= options.width]
    print(f"{len(examples)} of {len(found)} examples have at most {options.width} tokens")
    held_out = padded(examples[::25], options.width)
    del examples[::25]

    def batch_at(step: int) -> Batch:
        chosen = np.random.default_rng(step).choice(len(examples), options.rows, replace=False)
        return padded([examples[i] for i in chosen], options.width)

    buckets = jaxpack.Buckets.fit([batch_at(i)["mask"].sum() for i in range(100)], count=3)
    buckets = jaxpack.Buckets(sorted({*buckets.sizes, options.rows * options.width}))
    model = llama.load(options.model)
    optimizer = nnx.Optimizer(model, optax.adamw(5e-5), wrt=nnx.Param)
    evaluate = jaxpack.packed(loss_fn, jaxpack.plan(held_out["mask"]), argnums=1)
    first = batch_at(1)
    print(jaxpack.explain(loss_fn, jaxpack.plan(first["mask"]), argnums=1)(model, first))

    saving = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(options.folder.absolute(), options=saving) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            saved = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            restored = checkpoints.restore(done, args=ocp.args.Composite(state=saved))
            nnx.update((model, optimizer), restored.state)
        print(f"step {done}: held-out loss {evaluate(model, held_out):.4f}")
        for step in range(done + 1, options.steps + 1):
            batch = batch_at(step)
            loss = train_step(
                model, optimizer, batch, jaxpack.plan(batch["mask"], capacity=buckets)
            )
            print(f"step {step}: loss {loss:.4f}", flush=True)
            if step % 5 == 0 or step == options.steps:
                state = ocp.args.StandardSave(nnx.state((model, optimizer)))
                checkpoints.save(step, args=ocp.args.Composite(state=state))

    final = float(evaluate(model, held_out))
    print(f"held-out loss {final:.4f}")
    return final


if __name__ == "__main__":
    main()
