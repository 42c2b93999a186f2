"""The demo's second half: train one model on the same sequences, padded and packed."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxpack
from jaxpack._cli.demo import baseline
from jaxpack._cli.demo.model import LanguageModel, padded_loss, training_step
from jaxpack._cli.demo.padding import labelled_slots, pad_batch
from jaxpack._core.sizes import round_up
from jaxpack.data import PackedBatches

ROWS = 16
MAX_LENGTH = 512
WIDTH = 128
TOLERANCE = 1e-3
# How full `PackedBatches` makes its batches, at the least, when the lengths allow it.
FILL = 0.996
PADDED = "padded"
SORTED = "sorted by length"
PACKED = "jaxpack.packed on full batches"

Sequences = list[np.ndarray]
Arrays = tuple[Any, ...]
# A loss, and a function that makes its arguments for each step.
Way = tuple[Callable[..., jax.Array], Callable[[], Iterable[Arrays]]]


def without_padding(model: LanguageModel, layout: jaxpack.Layout, *batch: jax.Array) -> jax.Array:
    return jaxpack.packed(padded_loss, layout, argnums=(1, 2))(model, *batch)


class Run:
    """One pass over some batches, a step at a time. Making the batches is timed too."""

    def __init__(
        self,
        model: LanguageModel,
        loss: Callable[..., jax.Array],
        batches: Callable[[], Iterable[Arrays]],
    ) -> None:
        self._step, self._state = training_step(model, loss)
        shapes = [(tuple(map(np.shape, jax.tree.leaves(x))), x) for x in batches()]
        self.steps = len(shapes)
        self.slots = sum(math.prod(shape[0]) for shape, _ in shapes)
        self.compilations = len(dict(shapes))
        start = time.perf_counter()
        for arrays in dict(shapes).values():
            jax.block_until_ready(self._step(self._state, *arrays))
        self.compile_seconds = time.perf_counter() - start
        self._upcoming = iter(batches())
        self.losses: list[float] = []
        self.seconds = 0.0

    def advance(self) -> None:
        start = time.perf_counter()
        if arrays := next(self._upcoming, None):
            self._state, value = jax.block_until_ready(self._step(self._state, *arrays))
            self.losses.append(float(value))
            self.seconds += time.perf_counter() - start


def ways_to_train(sequences: Sequences) -> dict[str, Way]:
    """Each takes every sequence once, in about as many steps as the others."""
    by_length = _in_batches(sorted(sequences, key=len))
    np.random.default_rng(0).shuffle(by_length)
    grids = _padded(_in_batches(sequences), widths=2)
    sorted_grids = _padded(by_length, widths=4)
    return {
        PADDED: (baseline.loss, lambda: grids),
        SORTED: (baseline.loss, lambda: sorted_grids),
        PACKED: (without_padding, lambda: full_batches(sequences)),
    }


def report(sequences: Sequences, steps: int) -> None:
    used, vocabulary = draw(sequences, steps * ROWS)
    tokens = sum(map(len, used))
    print(
        f"Training a 2-layer language model on {len(used):,} sequences ({tokens:,} tokens), "
        f"{ROWS} to a batch on average, split at {MAX_LENGTH}",
        flush=True,
    )
    model = LanguageModel(vocabulary, MAX_LENGTH, WIDTH, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision("highest"):
        runs = {}
        for name, way in ways_to_train(used).items():
            print(f"  compiling: {name}", file=sys.stderr)
            runs[name] = Run(model, *way)
        # The runs take turns, so that whatever else the machine does slows them alike.
        for _ in range(max(run.steps for run in runs.values())):
            for run in runs.values():
                run.advance()
        _print_runs(runs, tokens)
        _check_losses(model, used, runs[PACKED].losses)
    _print_gains(runs, tokens)


def _check_losses(model: LanguageModel, sequences: Sequences, packed: list[float]) -> None:
    """Train on the full batches again with their padding. That is too slow to be a fair rival."""
    print("  checking: the same full batches, with their padding", file=sys.stderr)
    grids = [(ids, mask) for _, ids, mask in full_batches(sequences)]
    stock = float(jax.jit(padded_loss)(model, *grids[0]))
    most = max(int(mask.sum()) for _, mask in grids)
    step, state = training_step(model, baseline.loss)
    padded = []
    for ids, mask in grids:
        state, value = step(state, ids, mask, labelled_slots(mask, most))
        padded.append(float(value))
    gap = np.abs(np.subtract([stock, *padded], [packed[0], *packed])).max()
    if not gap <= TOLERANCE:
        raise ValueError(f"the packed and padded losses differ by {gap:.1e}, above {TOLERANCE}.")
    print(
        f"With their padding, the same full batches give {padded[0]:.4f} -> {padded[-1]:.4f}. "
        f"The losses agree to {gap:.1e} at every step."
    )


def _print_runs(runs: dict[str, Run], tokens: int) -> None:
    print(f"  {'':32}real  tokens/s  loss              compile time")
    for name, run in runs.items():
        print(
            f"  {name:32}{tokens / run.slots:4.0%}{tokens / run.seconds:10,.0f}  "
            f"{run.losses[0]:.4f} -> {run.losses[-1]:.4f}  "
            f"{run.compile_seconds:.1f} s (compilations: {run.compilations})",
            flush=True,
        )


def _print_gains(runs: dict[str, Run], tokens: int) -> None:
    print("Speed-up of the unchanged model over the fastest padded program that we can write")
    for theirs in (PADDED, SORTED):
        print(
            f"  {runs[theirs].seconds / runs[PACKED].seconds:.2f}x, where the tokens allow "
            f"{runs[theirs].slots / tokens:.2f}x: {PACKED}, against {theirs}"
        )
    print("Making and planning the full batches is timed too. Compiling is not.")


def draw(sequences: Sequences, count: int) -> tuple[Sequences, int]:
    """Random pieces, with the ids that occur in them renumbered from 0, and how many ids occur."""
    pieces = [s[at : at + MAX_LENGTH] for s in sequences for at in range(0, len(s), MAX_LENGTH)]
    used = [pieces[i] for i in np.random.default_rng(0).integers(len(pieces), size=count)]
    vocabulary = np.unique(np.concatenate(used))
    return [vocabulary.searchsorted(piece).astype(np.int32) for piece in used], len(vocabulary)


def _in_batches(sequences: Sequences) -> list[Sequences]:
    return [sequences[at : at + ROWS] for at in range(0, len(sequences), ROWS)]


def _padded(batches: list[Sequences], widths: int) -> list[tuple[np.ndarray, ...]]:
    """The arguments of `baseline.loss`, at the few widths that leave the least padding."""
    longest = [max(map(len, batch)) for batch in batches]
    buckets = jaxpack.Buckets.fit(longest, count=widths, multiple=1)
    grids = [pad_batch(x, ROWS, buckets.size_for(n)) for x, n in zip(batches, longest, strict=True)]
    most: dict[int, int] = {}
    for _, mask in grids:
        most[mask.size] = max(most.get(mask.size, 0), int(mask.sum()))
    return [(ids, mask, labelled_slots(mask, most[mask.size])) for ids, mask in grids]


def full_batches(sequences: Sequences) -> Iterator[tuple[jaxpack.Layout, np.ndarray, np.ndarray]]:
    """The arguments of `without_padding`. A batch has as many sequences as fill one bucket."""
    lengths = list(map(len, sequences))
    tokens = ROWS * sum(lengths) / len(lengths)
    capacity = round_up(max(*lengths, math.ceil(tokens / FILL)), 8)
    for batch in PackedBatches(sequences, buckets=capacity, pad_to=max(lengths)):
        # Pieces of full length then start where attention's tiles do, as they do in a padded batch.
        longest_first = np.argsort(-batch["attention_mask"].sum(1), kind="stable")
        ids, mask = (batch[name][longest_first] for name in ("input_ids", "attention_mask"))
        yield jaxpack.plan(mask, capacity=capacity), ids, mask
