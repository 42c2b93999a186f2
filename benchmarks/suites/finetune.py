"""Fine-tuning the example's model: SmolLM2-135M in Flax, with AdamW, on real text"""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx

import jaxpack
from benchmarks.batches import tokens_saved
from benchmarks.harness import Figure, race
from benchmarks.ported import llama_states
from examples import finetune, llama
from jaxpack._cli.demo.baseline import along_one_axis
from jaxpack._core.sizes import round_up
from jaxpack.data import PackedBatches, pack_sequences

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKED = "packed"
ROWS = 8
STEPS = 8
LONGEST = 512
ROUNDING = 32


def one_step(device: str) -> Iterator[Figure]:
    """Of the shuffled batches, the one whose share of real tokens is the median."""
    batch = sorted(_in_batches(_examples()), key=_share_of_real_tokens)[STEPS // 2]
    capacity = round_up(sum(map(_length, batch)), 8)
    shape = f"{ROWS} x {max(map(_length, batch))}, {_share_of_real_tokens(batch):.0%} real"
    yield _raced(
        f"SmolLM2-135M in Flax, {shape}",
        "the padded step",
        [_padded(batch, 1)],
        lambda: [pack_sequences(batch, buckets=capacity, max_segments=ROWS)],
    )


def unchanged(device: str) -> Iterator[Figure]:
    """The same batch, through the example's own step and through the hand-written port."""
    examples = sorted(_in_batches(_examples()), key=_share_of_real_tokens)[STEPS // 2]
    capacity = round_up(sum(map(_length, examples)), 8)
    width = max(map(_length, examples))
    model = llama.load(NAME)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-30), wrt=nnx.Param)

    def by_hand() -> jax.Array:
        batch = pack_sequences(examples, buckets=capacity, max_segments=ROWS)
        return _train_step(model, optimizer, jax.tree.map(lambda x: x[None], batch), _packed_losses)

    def packed() -> jax.Array:
        (batch,) = PackedBatches(examples, buckets=capacity, pad_to=width, rows=1, shuffle=False)
        return finetune.train_step(model, optimizer, batch, capacity)

    rival = "the hand-written port"
    contenders = {rival: by_hand, PACKED: packed}
    timed = race(
        f"SmolLM2-135M in Flax, {ROWS} x {width}", contenders, tolerance=1e-4, min_rounds=5
    )
    yield timed.cost(PACKED, rival, tokens_saved=1.0, at_most=1.05)


def against_sorted(device: str) -> Iterator[Figure]:
    examples = _examples()
    capacity = round_up(sum(map(_length, examples)) // STEPS + 4, 8)
    yield _raced(
        f"SmolLM2-135M in Flax, {STEPS} steps",
        f"length-sorted padding, widths rounded to {ROUNDING}",
        [_padded(batch, ROUNDING) for batch in _in_batches(sorted(examples, key=_length))],
        lambda: PackedBatches(examples, buckets=capacity),
    )


@functools.cache
def _examples() -> list[dict]:
    found = finetune.conversations(transformers.AutoTokenizer.from_pretrained(NAME))
    found = [x for x in found if _length(x) <= LONGEST]
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))[: ROWS * STEPS]]


def _raced(work: str, rival: str, padded: list[dict], pack: Callable[[], Iterable]) -> Figure:
    model = llama.load(NAME)
    # An update does all its work but changes no weight, so the contenders' losses can be compared.
    optimizer = nnx.Optimizer(model, optax.adamw(1e-30), wrt=nnx.Param)

    def step(batch: dict, losses_of) -> tuple[jax.Array, int]:
        stacked = jax.tree.map(lambda x: x[None], batch)
        loss = _train_step(model, optimizer, stacked, losses_of)
        return loss, (batch["labels"] != -100).sum()

    masks = [batch["segment_ids"] != 0 for batch in padded]
    losses = [functools.partial(_padded_losses, int(mask.sum())) for mask in masks]
    contenders = {
        rival: lambda: list(map(step, padded, losses)),
        PACKED: lambda: [step(batch, _packed_losses) for batch in pack()],
    }
    timed = race(work, contenders, view=_mean_loss, tolerance=1e-4, min_rounds=3)
    saved = tokens_saved(*masks)
    return timed.speedup(PACKED, rival, tokens_saved=saved, at_least=0.8 * saved)


@nnx.jit(donate_argnums=(0, 1), static_argnums=3)
def _train_step(
    model: llama.Llama, optimizer: nnx.Optimizer, batches: dict, losses_of: Callable
) -> jax.Array:
    """The example's update, for a model that was ported by hand."""

    def summed(model: llama.Llama, batch: dict) -> tuple[jax.Array, jax.Array]:
        losses, weights = losses_of(model, batch)
        return losses.sum(where=weights), weights.sum()

    return finetune.update(model, optimizer, batches, summed)


def _packed_losses(model: llama.Llama, batch: dict) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and whether it has one."""
    hidden = llama_states(model, batch)
    labels = jaxpack.next_token_labels(batch["labels"], batch["segment_ids"])
    kernel = model.embed_tokens.embedding[...].T
    return -jaxpack.token_log_probs(hidden, kernel, labels, check=False), labels != -100


def _padded_losses(tokens: int, model: llama.Llama, batch: dict) -> tuple[jax.Array, jax.Array]:
    """The output layer runs on as many slots as there are real tokens, as it does when packed."""
    hidden = llama_states(model, batch)
    labels = jnp.roll(batch["labels"], -1)
    kernel = model.embed_tokens.embedding[...].T
    scores = jaxpack.token_log_probs(hidden, kernel, labels, max_labels=tokens, check=False)
    return -scores, labels != -100


def _padded(examples: list[dict], rounding: int) -> dict[str, np.ndarray]:
    """The padded rows, along one axis."""
    width = round_up(max(map(_length, examples)), rounding)
    batch = {
        name: np.int32([x[name] + [fill] * (width - _length(x)) for x in examples]).ravel()
        for name, fill in (("input_ids", 0), ("labels", -100))
    }
    segment_ids, positions = along_one_axis(np.arange(width) < np.c_[list(map(_length, examples))])
    return batch | {"segment_ids": np.asarray(segment_ids), "positions": np.asarray(positions)}


def _length(example: dict) -> int:
    return len(example["input_ids"])


def _in_batches(examples: list[dict]) -> list[list[dict]]:
    return [examples[at : at + ROWS] for at in range(0, len(examples), ROWS)]


def _share_of_real_tokens(examples: list[dict]) -> float:
    return np.mean(list(map(_length, examples))) / max(map(_length, examples))


def _mean_loss(steps: list[tuple[jax.Array, int]]) -> float:
    losses, counts = np.array(steps).T
    return np.average(losses, weights=counts)


PARTS = (one_step, unchanged, against_sorted)
