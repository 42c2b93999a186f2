"""Bin packing, balancing and whole epochs of batches, all on the host.

seqpacker has wheels for few Pythons. Where it cannot be imported, set SEQPACKER_PYTHON to an
interpreter that has it and NumPy.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import subprocess
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import grain
import numpy as np
import pyarrow as pa
from trl import data_utils as trl

from benchmarks import baselines
from benchmarks.harness import Figure, race
from jaxpack.data import PackedBatches, balance, bin_pack, pack_sequences

CAPACITY = 4096
STRATEGIES = {"seqpacker": "obfd", "seqpacker on all cores": "obfdp"}
Seqpacker = Callable[[str], tuple[int, float]]

_PEAK_MEMORY = """
import pathlib, resource, sys
import numpy as np
from jaxpack.data import bin_pack
bin_pack(np.frombuffer(sys.stdin.buffer.read(), np.int64), capacity=int(sys.argv[1]))
if sys.platform == "linux":  # where ru_maxrss starts from the parent's
    status = pathlib.Path("/proc/self/status").read_text()
    print(1024 * int(status.split("VmHWM:")[1].split()[0]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def _lengths(count: int, seed: int = 0) -> np.ndarray:
    drawn = np.random.default_rng(seed).lognormal(np.log(250), 1.0, count)
    return drawn.astype(np.int64).clip(1, CAPACITY)


def _ours(lengths: np.ndarray) -> Callable[[], int]:
    return lambda: len(bin_pack(lengths, capacity=CAPACITY))


def _table(lengths: np.ndarray) -> pa.Table:
    offsets = np.concatenate([[0], lengths.cumsum()])
    return pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})


def _trl(lengths: np.ndarray) -> Callable[[], int]:
    """trl's best-fit decreasing on the whole table, excused from moving any tokens."""
    table = _table(lengths)
    unmoved = dict.fromkeys(["filter", "list_slice", "take"], lambda values, *_: values)
    compute = types.SimpleNamespace(**{**vars(trl.pc), **unmoved})

    def pack() -> int:
        with mock.patch.object(trl, "pc", compute):
            return len(trl._pack_bfd(table, CAPACITY))

    return pack


@contextlib.contextmanager
def _seqpacker(lengths: np.ndarray) -> Iterator[Seqpacker | None]:
    """A call that gives the bins of a strategy, and the seconds to make them as lists."""
    if importlib.util.find_spec("seqpacker"):
        import seqpacker

        def here(strategy: str) -> tuple[int, float]:
            start = time.perf_counter()
            bins = len(seqpacker.Packer(CAPACITY, strategy).pack(lengths).bins)
            return bins, time.perf_counter() - start

        yield here
    elif python := os.environ.get("SEQPACKER_PYTHON"):
        command = [python, "-I", Path(__file__).parents[1] / "seqpacker_worker.py"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as worker:

            def there(strategy: str) -> tuple[int, float]:
                print(strategy, file=worker.stdin, flush=True)
                bins, seconds = worker.stdout.readline().split()
                return int(bins), float(seconds)

            print(" ".join(map(str, [CAPACITY, *lengths.tolist()])), file=worker.stdin)
            yield there
    else:
        print("Skipping seqpacker: it is not installed, and SEQPACKER_PYTHON is not set.")
        yield None


def filling(device: str) -> Iterator[Figure]:
    work = "bin_pack, 100,000 lengths"
    lengths = _lengths(100_000)
    bins = bin_pack(lengths, capacity=CAPACITY)
    assert sorted(at for b in bins for at in b) == list(range(len(lengths)))
    assert max(lengths[b].sum() for b in bins) <= CAPACITY
    yield Figure(work, "fill", 100 * lengths.sum() / (len(bins) * CAPACITY), "%", at_least=99.9)
    theirs = len(trl._pack_bfd(_table(lengths), CAPACITY))
    yield Figure(work, "bins more than trl", len(bins) - theirs, "", at_most=0)
    limited = len(bin_pack(lengths, capacity=CAPACITY, max_segments=16))
    yield Figure(work, "fill, at most 16 segments", 100 * lengths.sum() / (limited * CAPACITY), "%")


def against_trl(device: str) -> Iterator[Figure]:
    work = "bin_pack, 1,000,000 lengths"
    lengths = _lengths(1_000_000)
    timed = race(work, {"jaxpack": _ours(lengths), "trl": _trl(lengths)}, min_rounds=3)
    yield timed.speedup("jaxpack", "trl", at_least=5)


def against_seqpacker(device: str) -> Iterator[Figure]:
    lengths = _lengths(100_000)
    with _seqpacker(lengths) as pack:
        if not pack:
            return
        more = _ours(lengths)() - pack("obfd")[0]
    yield Figure("bin_pack, 100,000 lengths", "bins more than seqpacker", more, "", at_most=0)
    work = "bin_pack, 1,000,000 lengths"
    lengths = _lengths(1_000_000)
    with _seqpacker(lengths) as pack:
        inside: dict[str, list[float]] = {name: [] for name in STRATEGIES}

        def theirs(name: str) -> int:
            bins, seconds = pack(STRATEGIES[name])
            inside[name].append(seconds)
            return bins

        rivals = {name: functools.partial(theirs, name) for name in STRATEGIES}
        timed = race(work, {"jaxpack": _ours(lengths), **rivals}, min_rounds=11)
    count = len(timed.rounds["jaxpack"])
    timed = dataclasses.replace(
        timed,
        first={**timed.first, **{name: times[0] for name, times in inside.items()}},
        rounds={**timed.rounds, **{name: np.array(t[-count:]) for name, t in inside.items()}},
    )
    for name in STRATEGIES:
        yield timed.speedup("jaxpack", name, at_least=1)


def scaling(device: str) -> Iterator[Figure]:
    work = "bin_pack, 10,000,000 lengths"
    lengths = _lengths(10_000_000)
    timed = race(work, {"jaxpack": _ours(lengths)}, limits={"a tenth": _ours(lengths[:1_000_000])})
    yield timed.cost("jaxpack", "a tenth", at_most=12)
    command = [sys.executable, "-c", _PEAK_MEMORY, str(CAPACITY)]
    peak = int(subprocess.check_output(command, input=lengths.tobytes()))
    yield Figure(work, "peak memory of the process", peak / 2**30, " GiB", at_most=2)

    def long_contexts(count: int) -> Callable[[], object]:
        lengths = np.random.default_rng(0).integers(1, 2**17, count)
        return lambda: bin_pack(lengths, capacity=2**17)

    def many_ranks(count: int) -> Callable[[], object]:
        lengths = _lengths(count)
        parts = count // 32
        capacity = int(lengths.sum() / parts * 1.02)
        return lambda: balance(lengths, parts=parts, costs=lengths**2, capacity=capacity)

    for work, make, count in [
        ("bin_pack, 200,000 lengths of up to 131,072", long_contexts, 200_000),
        ("balance, 32,000 sequences on 1,000 ranks", many_ranks, 32_000),
    ]:
        timed = race(work, {"jaxpack": make(count)}, limits={"a tenth": make(count // 10)})
        yield timed.cost("jaxpack", "a tenth", at_most=12)


def balancing(device: str) -> Iterator[Figure]:
    def excess(seed: int, power: int, headroom: float | None) -> float:
        lengths = _lengths(512, seed)
        costs = lengths**power
        capacity = headroom and int(lengths.sum() / 8 * headroom)
        shares = balance(lengths, parts=8, costs=costs, capacity=capacity)
        return 100 * (max(costs[share].sum() for share in shares) / (costs.sum() / 8) - 1)

    for name, power, headroom in [
        ("tokens", 1, None),
        ("squared lengths", 2, None),
        ("squared lengths, cap 1% over the mean", 2, 1.01),
    ]:
        yield Figure(
            "balance, 512 sequences on 8 ranks, worst of 20 draws",
            f"heaviest rank over the mean, by {name}",
            max(excess(seed, power, headroom) for seed in range(20)),
            "%",
            at_most=0.5,
        )


def requests(device: str) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    for name, lengths in (
        ("any lengths", rng.integers(1, 513, 64)),
        ("most short", _lengths(64) // 4 + 1),
    ):
        request = [rng.integers(1, 50_000, min(length, 512)).tolist() for length in lengths]

        def packed(request=request):
            batch = pack_sequences(request, buckets=[2**n for n in range(8, 16)], max_segments=64)
            return batch["input_ids"], batch["segment_ids"]

        contenders = {
            "padding with NumPy": functools.partial(baselines.pad_with_numpy, request),
            "jaxpack": packed,
        }
        work = f"pack_sequences, 64 lists of up to 512 ids, {name}"
        raced = race(work, contenders, view=lambda result: result[0][result[1] != 0])
        yield raced.speedup("jaxpack", "padding with NumPy", at_least=1)


def epoch(device: str) -> Iterator[Figure]:
    """One shuffled epoch, planning included. Grain runs without threads, its fastest in memory."""
    work = "PackedBatches, an epoch of 10,000 examples"
    lengths = _lengths(10_000)
    rng = np.random.default_rng(0)
    sequences = [rng.integers(1, 50_000, length, np.int32) for length in lengths]
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    rows = {}

    def checksum(name: str, make: Callable[[], Iterator[dict[str, np.ndarray]]]) -> int:
        sums = [int(row["input_ids"].sum()) for row in make()]
        rows[name] = len(sums)
        return sum(sums)

    def first_fit(bins: int) -> Iterator[dict[str, np.ndarray]]:
        unthreaded = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        source = grain.MapDataset.source(examples).shuffle(0).to_iter_dataset(unthreaded)
        widths = dict.fromkeys(examples[0], CAPACITY)
        return grain.experimental.FirstFitPackIterDataset(
            source, length_struct=widths, num_packing_bins=bins
        )

    makers = {f"Grain, {bins} bins": functools.partial(first_fit, bins) for bins in (16, 128, 1024)}
    ours = {"jaxpack": functools.partial(PackedBatches, examples, buckets=CAPACITY)}
    contenders = {n: functools.partial(checksum, n, make) for n, make in (ours | makers).items()}
    timed = race(work, contenders, min_rounds=5)
    fills = {name: 100 * lengths.sum() / (count * CAPACITY) for name, count in rows.items()}
    for name in makers:
        yield timed.speedup("jaxpack", name, at_least=3)
        yield Figure(work, f"{name}: fill", fills[name], "%")
    yield Figure(work, "jaxpack: fill", fills["jaxpack"], "%", at_least=99.5)


PARTS = (filling, against_trl, against_seqpacker, scaling, balancing, epoch, requests)
