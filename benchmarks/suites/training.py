"""A full training step in Flax: 2 layers, width 256, AdamW, planning included"""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from flax import nnx

import jaxpack
from benchmarks.batches import FILLS, padded_batch, tokens_saved
from benchmarks.harness import Figure, race
from benchmarks.ported import pack_batch, packed_loss
from jaxpack._cli.corpus import read_sequences
from jaxpack._cli.demo import baseline, training
from jaxpack._cli.demo.model import LanguageModel, training_step
from jaxpack._cli.demo.padding import labelled_slots
from jaxpack._core.sizes import round_up

ROWS = 16
WIDTH = 512
PACKED = "packed"
PADDED = "the padded step"


def _steps():
    model = LanguageModel(256, WIDTH, 256, rngs=nnx.Rngs(0))
    return (partial(*training_step(model, loss)) for loss in (baseline.loss, packed_loss))


def by_fill(device: str) -> Iterator[Figure]:
    padded, packed = _steps()
    for fill in FILLS:
        yield from _one_batch(padded, packed, fill)


def _one_batch(padded, packed, fill: float) -> Iterator[Figure]:
    ids, mask = (x.astype(np.int32) for x in padded_batch(ROWS, WIDTH, fill))
    capacity = round_up(int(mask.sum()), 64)
    contenders = {
        PADDED: partial(padded, ids, mask, labelled_slots(mask, capacity)),
        PACKED: lambda: packed(*pack_batch(ids, mask, capacity)),
    }
    raced = race("training step, 16 x 512", contenders, view=lambda r: r[1], tolerance=1e-4)
    saved = tokens_saved(mask)
    goals = {0.3: {"at_least": 0.8 * saved}, 1.0: {"at_least": 0.9, "at_most": 1.1}}
    yield raced.speedup(PACKED, PADDED, fill=fill, tokens_saved=saved, **goals.get(fill, {}))
    if fill == 0.3:
        yield _cost_of_checks(
            packed.args[0], mask, capacity, float(np.median(raced.rounds[PACKED]))
        )


def _cost_of_checks(state, mask: np.ndarray, capacity: int, step_seconds: float) -> Figure:
    """Timed with the step's arguments but not its work, whose noise would hide the difference."""

    def planning(check):
        def plan(state, mask):
            return jaxpack.plan(mask, capacity=capacity, check=check)

        return partial(jax.jit(plan, keep_unused=True), state, mask)

    plans = {"checked": planning(True), "unchecked": planning(False)}
    rounds = race("plan", plans).rounds
    share = 100 * np.median(rounds["checked"] - rounds["unchecked"]) / step_seconds
    work = "training step, 16 x 512, 30% real"
    return Figure(work, "checks under jit: share of the step", float(share), "%", at_most=2)


def against_sorted(device: str) -> Iterator[Figure]:
    """One pass over 256 sequences, in 16 steps either way."""
    padded, packed = _steps()
    ids, mask = (x.astype(np.int32) for x in padded_batch(16 * ROWS, WIDTH, 0.3))
    lengths = mask.sum(1)
    examples = [{"input_ids": row[:length]} for row, length in zip(ids, lengths, strict=True)]
    capacity = round_up(lengths.sum() // 16 + 8, 8)
    batches = jaxpack.data.PackedBatches(examples, buckets=capacity)

    in_order = np.argsort(lengths).reshape(-1, ROWS)
    widths = [round_up(lengths[rows].max(), 64) for rows in in_order]
    most = dict(zip(widths, lengths[in_order].sum(1), strict=True))
    grids = [
        (ids[rows, :width], mask[rows, :width], labelled_slots(mask[rows, :width], most[width]))
        for rows, width in zip(in_order, widths, strict=True)
    ]

    def by_length():
        for grid in grids:
            yield padded(*grid)[1], grid[1][:, 1:].sum()

    def by_packing():
        for batch in batches:
            arrays = batch["input_ids"], batch["segment_ids"], batch["positions"]
            yield packed(*arrays)[1], np.count_nonzero(batch["positions"])

    theirs = "length-sorted padding, widths rounded to 64"
    raced = race(
        "16 training steps, 30% real before sorting",
        {theirs: lambda: list(by_length()), PACKED: lambda: list(by_packing())},
        view=lambda steps: np.average(np.array(steps)[:, 0], weights=np.array(steps)[:, 1]),
        tolerance=1e-4,
        min_rounds=3,
    )
    saved = tokens_saved(*(real for _, real, _ in grids))
    yield raced.speedup(PACKED, theirs, tokens_saved=saved, at_least=1)


def demo(device: str) -> Iterator[Figure]:
    """The demo's 20 steps. Each starts from the first weights, so that the losses must agree."""
    sequences, vocabulary = training.draw(read_sequences(None), 20 * training.ROWS)
    model = LanguageModel(vocabulary, training.MAX_LENGTH, training.WIDTH, rngs=nnx.Rngs(0))
    ways = training.ways_to_train(sequences)

    def one_pass(step, state, batches, mask_at: int) -> float:
        steps = [(step(state, *x), x[mask_at][:, 1:].sum()) for x in batches()]
        results, counts = zip(*jax.block_until_ready(steps), strict=True)
        return np.average([loss for _, loss in results], weights=counts)

    contenders = {
        name: partial(one_pass, *training_step(model, loss), batches, 1 + (name == training.PACKED))
        for name, (loss, batches) in ways.items()
    }
    work = "the demo's 20 steps of an unchanged model"
    raced = race(work, contenders, tolerance=1e-4, min_rounds=5)
    for theirs in (training.PADDED, training.SORTED):
        saved = tokens_saved(*(mask for _, mask, _ in ways[theirs][1]()))
        yield raced.speedup(training.PACKED, theirs, tokens_saved=saved, at_least=1)
    shapes = {(ids.shape, layout.capacity) for layout, ids, _ in training.full_batches(sequences)}
    yield Figure(work, "shapes to compile", len(shapes), "", at_most=1)


PARTS = (by_fill, against_sorted, demo)
