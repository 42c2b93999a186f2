"""The demo's second half: train one model on the same sequences, padded and packed."""

import dataclasses
import time
from collections.abc import Callable, Iterable

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import jaxpack
from jaxpack._core.sizes import round_up
from jaxpack.demo import baseline
from jaxpack.demo.model import LanguageModel, pack_batch, packed_loss, padded_loss, training_step
from jaxpack.demo.padding import labelled_slots, pad_batch

ROWS = 16
MAX_LENGTH = 512
WIDTH = 128
TOLERANCE = 1e-3

Sequences = list[np.ndarray]
Arrays = tuple[np.ndarray | jax.Array, ...]


@dataclasses.dataclass
class Run:
    losses: list[float] = dataclasses.field(default_factory=list)
    slots: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    compilations: int = 0


def report(sequences: Sequences, steps: int) -> None:
    used, vocabulary = _draw(sequences, steps * ROWS)
    tokens = sum(map(len, used))
    shuffled = _in_batches(used)
    by_length = _in_batches(sorted(used, key=len))
    np.random.default_rng(0).shuffle(by_length)
    grids = _padded(shuffled, widths=2)
    buckets = jaxpack.Buckets.fit([int(mask.sum()) for _, mask, _ in grids], count=2)
    print(
        f"Training a 2-layer language model on {len(used):,} sequences ({tokens:,} tokens), "
        f"{ROWS} to a batch, split at {MAX_LENGTH}\n"
        f"  {'':26}real  tokens/s  loss              compile time",
        flush=True,
    )
    model = LanguageModel(vocabulary, MAX_LENGTH, WIDTH, rngs=nnx.Rngs(0))

    def train(name: str, loss: Callable[..., jax.Array], batches: Callable[[], Iterable]) -> Run:
        run = _train(name, model, loss, batches)
        print(
            f"  {name:26}{tokens / run.slots:4.0%}{tokens / run.seconds:10,.0f}  "
            f"{run.losses[0]:.4f} -> {run.losses[-1]:.4f}  "
            f"{run.compile_seconds:.1f} s (compilations: {run.compilations})",
            flush=True,
        )
        return run

    with jax.default_matmul_precision("highest"):
        stock = float(nnx.jit(padded_loss)(model, *grids[0][:2]))
        padded = train("padded", baseline.loss, lambda: grids)
        packed = train("packed", packed_loss, lambda: (pack_batch(*x[:2], buckets) for x in grids))
        gap = np.abs(np.subtract([stock, *padded.losses], [packed.losses[0], *packed.losses])).max()
        if not gap <= TOLERANCE:
            raise ValueError(f"packed and padded losses differ by {gap:.1e}, above {TOLERANCE}.")
        sorted_grids = _padded(by_length, widths=4)
        ordered = train("sorted by length, padded", baseline.loss, lambda: sorted_grids)
        full = train("packed into full batches", packed_loss, lambda: _full(used, steps))

    print(f"The padded and packed losses agree to {gap:.1e} at every step.")
    for ours, run, theirs, other in (
        ("Packed is", packed, "padded", padded),
        ("Full batches are", full, "padded", padded),
        ("Full batches are", full, "sorted ones", ordered),
    ):
        print(
            f"{ours} {other.seconds / run.seconds:.1f}x as fast as {theirs}, "
            f"where the tokens allow {other.slots / tokens:.1f}x."
        )
    print("Packing is timed too. The padded runs skip their padding in attention and the loss.")


def _draw(sequences: Sequences, count: int) -> tuple[Sequences, int]:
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


def _full(sequences: Sequences, steps: int) -> Iterable[Arrays]:
    """About `steps` batches of one size, each with as many sequences as fill it."""
    lengths = list(map(len, sequences))
    capacity = round_up(max(*lengths, int(1.02 * sum(lengths) / steps)), 8)
    examples = [{"input_ids": sequence} for sequence in sequences]
    for batch in jaxpack.data.PackedBatches(examples, buckets=capacity):
        yield batch["input_ids"], batch["segment_ids"], batch["positions"]


def _train(
    name: str,
    model: LanguageModel,
    loss: Callable[..., jax.Array],
    batches: Callable[[], Iterable[Arrays]],
) -> Run:
    """Compile for each shape, then time one pass, with whatever makes its batches."""
    step, state = training_step(model, loss)
    shapes = [(arrays[0].shape, arrays) for arrays in batches()]
    run = Run(slots=sum(arrays[0].size for _, arrays in shapes))
    start = time.perf_counter()
    for arrays in dict(shapes).values():
        jax.block_until_ready(step(state, *arrays))
        run.compilations += 1
    run.compile_seconds = time.perf_counter() - start
    progress = tqdm(batches(), f"  {name}", len(shapes), leave=False, unit="step", mininterval=1)
    start = time.perf_counter()
    for arrays in progress:
        state, value = jax.block_until_ready(step(state, *arrays))
        run.losses.append(float(value))
    run.seconds = time.perf_counter() - start
    return run
