"""The demo's second half: train one model padded and packed, from the same start."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import jaxpack
from jaxpack.demo.model import LanguageModel, pack_batch, packed_loss, padded_loss, training_step
from jaxpack.demo.padding import pad_batch

ROWS = 16
MAX_LENGTH = 512
WIDTH = 128
TOLERANCE = 1e-3

Batch = tuple[np.ndarray, np.ndarray]
Loss = Callable[..., jax.Array]
Prepare = Callable[..., tuple[jax.Array, ...]]


@dataclasses.dataclass
class Run:
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    compile_seconds: float = 0.0
    compilations: int = 0


def report(sequences: list[np.ndarray], steps: int) -> None:
    batches, vocabulary = _batches(sequences, steps)
    width = batches[0][0].shape[1]
    tokens = [int(mask.sum()) for _, mask in batches]
    buckets = jaxpack.Buckets.fit(tokens, count=2)
    print(
        f"Training a 2-layer language model for {steps} steps of {ROWS} x {width}, "
        f"{sum(tokens) / (steps * ROWS * width):.0%} real (longer sequences are split)",
        flush=True,
    )
    model = LanguageModel(vocabulary, width, WIDTH, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision("highest"):
        padded = _train("padded", model, padded_loss, batches, lambda *batch: batch)
        packed = _train(
            "packed", model, packed_loss, batches, partial(pack_batch, capacity=buckets)
        )
    for name, run in (("padded", padded), ("packed", packed)):
        print(
            f"  {name:16}loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}, "
            f"{sum(tokens) / sum(run.seconds):,.0f} tokens/s; "
            f"compile time {run.compile_seconds:.1f} s (compilations: {run.compilations})"
        )
    gap = np.abs(np.subtract(padded.losses, packed.losses)).max()
    if not gap <= TOLERANCE:
        raise ValueError(f"the packed and padded losses differ by {gap:.1e}, above {TOLERANCE}.")
    print(f"  {'losses agree':16}to {gap:.1e} at every step")
    print(f"  {'speed-up':16}{sum(padded.seconds) / sum(packed.seconds):.1f}x, planning included")


def _batches(sequences: list[np.ndarray], steps: int) -> tuple[list[Batch], int]:
    """Random padded batches, with the ids that occur in them renumbered from 0."""
    pieces = [s[at : at + MAX_LENGTH] for s in sequences for at in range(0, len(s), MAX_LENGTH)]
    draws = np.random.default_rng(0).integers(len(pieces), size=(steps, ROWS))
    used = [pieces[i] for i in draws.ravel()]
    vocabulary, width = np.unique(np.concatenate(used)), max(map(len, used))
    return [
        pad_batch([vocabulary.searchsorted(pieces[i]) for i in draw], ROWS, width) for draw in draws
    ], len(vocabulary)


def _train(
    name: str, model: LanguageModel, loss: Loss, batches: list[Batch], prepare: Prepare
) -> Run:
    step, state = training_step(model, loss)
    run, compiled = Run(), {}
    for batch in tqdm(batches, f"  {name}", leave=False, unit="step", mininterval=1):
        start = time.perf_counter()
        arrays = prepare(*batch)
        if (shape := arrays[0].shape) not in compiled:
            compiled[shape] = step.lower(state, *arrays).compile()
            run.compile_seconds += time.perf_counter() - start
            run.compilations += 1
            start = time.perf_counter()
            arrays = prepare(*batch)
        state, value = jax.block_until_ready(compiled[shape](state, *arrays))
        run.seconds.append(time.perf_counter() - start)
        run.losses.append(float(value))
    return run
