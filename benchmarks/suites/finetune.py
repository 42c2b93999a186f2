"""The fine-tuning example's own step: SmolLM2-135M in Flax, with AdamW, on real text"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx

import jaxpack
from benchmarks.harness import Figure, race
from examples import finetune, llama
from jaxpack._core.sizes import round_up
from jaxpack.data import PackedBatches, pack_sequences

NAME, PACKED = "HuggingFaceTB/SmolLM2-135M-Instruct", "packed"
ROWS, STEPS, LONGEST, ROUNDING = 8, 8, 512, 32


def run(device: str) -> Iterator[Figure]:
    model = llama.load(NAME)
    # An update does all its work but changes no weight, so the contenders' losses can be compared.
    optimizer = nnx.Optimizer(model, optax.adamw(1e-30), wrt=nnx.Param)

    def steps(batches: list[dict], losses_of) -> list[tuple[jax.Array, int]]:
        stacked = (jax.tree.map(lambda x: x[None], batch) for batch in batches)
        return [
            (finetune.train_step(model, optimizer, x, losses_of), (x["labels"] != -100).sum())
            for x in stacked
        ]

    def in_one_axis(padded: list[dict]):
        return functools.partial(steps, list(map(_in_one_axis, padded)), finetune.token_losses)

    def raced(work: str, rivals: dict, pack, goal: float) -> Iterator[Figure]:
        contenders = rivals | {PACKED: lambda: steps(pack(), finetune.token_losses)}
        timed = race(work, contenders, view=_mean_loss, tolerance=1e-4, min_rounds=3)
        return (timed.speedup(PACKED, rival, at_least=goal) for rival in rivals)

    found = finetune.conversations(transformers.AutoTokenizer.from_pretrained(NAME))
    found = [x for x in found if _length(x) <= LONGEST]
    examples = [found[i] for i in np.random.default_rng(0).permutation(len(found))[: ROWS * STEPS]]
    by_length, tokens = sorted(examples, key=_length), sum(map(_length, examples))

    # Of the shuffled batches, the one whose share of real tokens is the median.
    batch = sorted(_in_batches(examples), key=_share_of_real_tokens)[STEPS // 2]
    padded, share = _padded(batch, 1), _share_of_real_tokens(batch)
    capacity = round_up(sum(map(_length, batch)), 8)
    yield from raced(
        f"SmolLM2-135M in Flax, {ROWS} x {padded['labels'].shape[1]}, {share:.0%} real",
        {
            "the padded step": functools.partial(steps, [padded], _padded_losses),
            "the padded step in one axis": in_one_axis([padded]),
        },
        lambda: [pack_sequences(batch, buckets=capacity, max_segments=ROWS)],
        1 / share,
    )

    padded = [_padded(batch, ROUNDING) for batch in _in_batches(by_length)]
    share = tokens / sum(batch["labels"].size for batch in padded)
    capacity = round_up(tokens // STEPS + 4, 8)
    yield from raced(
        f"SmolLM2-135M in Flax, {STEPS} steps, {share:.0%} real after sorting",
        {f"length-sorted padding in one axis, widths rounded to {ROUNDING}": in_one_axis(padded)},
        lambda: PackedBatches(examples, buckets=capacity, order_version=2),
        1.15,
    )


def _padded_losses(model: llama.Llama, batch: dict) -> tuple[jax.Array, jax.Array]:
    """With padding on the right, causal attention needs no mask. The output layer is ours."""
    hidden = model(batch["input_ids"], batch["positions"], None)
    labels = jnp.roll(batch["labels"], -1, 1)
    kernel = model.embed_tokens.embedding[...].T
    return -jaxpack.token_log_probs(hidden, kernel, labels, check=False), labels != -100


def _padded(examples: list[dict], rounding: int) -> dict[str, np.ndarray]:
    width = round_up(max(map(_length, examples)), rounding)
    batch = {
        name: np.int32([x[name] + [fill] * (width - _length(x)) for x in examples])
        for name, fill in (("input_ids", 0), ("labels", -100))
    }
    is_real = np.arange(width) < np.c_[list(map(_length, examples))]
    return batch | {"segment_ids": np.int32(is_real), "positions": np.arange(width)[None]}


def _in_one_axis(padded: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each padded row as a segment. On a CPU, XLA is much slower with a batch axis."""
    rows, columns = np.indices(padded["labels"].shape, np.int32)
    return jax.tree.map(np.ravel, padded | {"segment_ids": rows + 1, "positions": columns})


def _length(example: dict) -> int:
    return len(example["input_ids"])


def _in_batches(examples: list[dict]) -> list[list[dict]]:
    return [examples[at : at + ROWS] for at in range(0, len(examples), ROWS)]


def _share_of_real_tokens(examples: list[dict]) -> float:
    return np.mean(list(map(_length, examples))) / max(map(_length, examples))


def _mean_loss(steps: list[tuple[jax.Array, int]]) -> float:
    losses, counts = np.array(steps).T
    return np.average(losses, weights=counts)
