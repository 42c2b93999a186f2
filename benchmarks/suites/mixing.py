"""How well each order mixes 20,000 log-normal lengths in rows of 4,096, and how long it plans"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Figure, race
from jaxpack.data import PackedBatches, pack_stream

CAPACITY = 4096
Rows = list[np.ndarray]
BUCKETED = ("images", "targets")


def quality(device: str) -> Iterator[Figure]:
    for name, order in ORDERS.items():
        yield from _quality(name, order)


def planning(device: str) -> Iterator[Figure]:
    lengths = log_normal(1_000_000)
    examples = examples_of(lengths)

    def first_batch(version: int) -> object:
        return PackedBatches(examples, buckets=CAPACITY, lengths=lengths, order_version=version)[0]

    timed = race(
        "the first batch of 1,000,000 examples",
        {"version 3": functools.partial(first_batch, 3)},
        limits={"version 1": functools.partial(first_batch, 1)},
        min_rounds=3,
    )
    yield timed.cost("version 3", "version 1")


def log_normal(count: int) -> np.ndarray:
    drawn = np.random.default_rng(0).lognormal(np.log(250), 1.0, count)
    return drawn.astype(np.int64).clip(1, CAPACITY)


def examples_of(lengths: np.ndarray) -> list[dict]:
    ones = np.ones(CAPACITY, np.int32)
    return [{"input_ids": ones[:length]} for length in lengths.tolist()]


def rows_of(batches: Iterable[dict]) -> Rows:
    return [ids[ids >= 0] for batch in batches for ids in np.atleast_2d(batch["example_ids"])]


def variance_within(rows: Rows, lengths: np.ndarray) -> float:
    """The share of the variance of log-length that lies within rows."""
    logs = np.log(lengths)
    return sum(len(row) * logs[row].var() for row in rows) / (len(logs) * logs.var())


def recurring(rows: Rows, later: Rows) -> float:
    """The share of the rows that come back whole."""
    return len(set(map(frozenset, rows)) & set(map(frozenset, later))) / len(rows)


def with_company(rows: Rows) -> Rows:
    """An example that fills a row is alone in it, under any order."""
    return [row for row in rows if len(row) > 1]


def weight_of_long(rows: Rows, lengths: np.ndarray) -> float:
    """Under a mean by sequence in each row: the longest tenth against the shortest."""
    weights = np.empty(len(lengths))
    for row in rows:
        weights[row] = 1 / len(row)
    tenths = np.array_split(weights[np.argsort(lengths, kind="stable")], 10)
    return tenths[-1].mean() / tenths[0].mean()


def steps_without_images(order) -> float:
    """Half of 2,000 examples have one to three images of 256 tokens each. A step has four rows."""
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 4, 2000) * (rng.random(2000) < 0.5)
    examples = examples_of(np.minimum(log_normal(2000) + 256 * counts, CAPACITY))
    examples = [x | {"pixels": np.ones(count)} for x, count in zip(examples, counts, strict=True)]
    batches = order(examples, 0, rows=4, images={"pixels": [4, 8, 16]})
    return np.mean([not batch["num_pixels"].any() for batch in batches])


class Bucketed(NamedTuple):
    fill: float
    variance_within: float


def with_buckets(order, argument: str) -> Bucketed:
    """The fill of a field whose buckets double, on 4,000 examples in steps of eight rows.

    Half of the examples have one to three images of 64 tokens. A target's median length is 60.
    """
    rng = np.random.default_rng(0)
    lengths = log_normal(4000)
    if argument == "images":
        counts = rng.integers(1, 4, 4000) * (rng.random(4000) < 0.5)
        lengths = np.minimum(lengths + 64 * counts, CAPACITY)
        buckets = [1, 2, 4, 8, 16, 32]
    else:
        counts = np.random.default_rng(1).lognormal(np.log(60), 0.8, 4000).astype(int).clip(1, 1024)
        buckets = [256, 512, 1024, 2048]
    examples = [x | {"x": np.ones(n)} for x, n in zip(examples_of(lengths), counts, strict=True)]
    batches = list(order(examples, 0, rows=8, **{argument: {"x": buckets}}))
    rows = [row for row in rows_of(batches) if len(row)]
    slots = sum(batch["x"].size for batch in batches)
    return Bucketed(counts.sum() / slots, variance_within(rows, lengths))


def _dataset(version: int, examples: list, epoch: int, **options) -> Iterable[dict]:
    return PackedBatches(examples, buckets=CAPACITY, epoch=epoch, order_version=version, **options)


def _stream(version: int, examples: list, epoch: int, **options) -> Iterable[dict]:
    options |= {"seed": epoch, "order_version": version}
    return pack_stream(examples, buckets=CAPACITY, max_segments=256, **options)


def _shuffle(examples: list, epoch: int, **options) -> Iterator[dict]:
    """Each row takes shuffled examples until the next does not fit."""
    order = np.random.default_rng(epoch).permutation(len(examples))
    shuffled = [examples[at] for at in order]
    for batch in PackedBatches(shuffled, buckets=CAPACITY, shuffle=False, **options):
        yield batch | {"example_ids": np.append(order, -1)[batch["example_ids"]]}


ORDERS = {
    "a plain shuffle": _shuffle,
    "PackedBatches, version 1": functools.partial(_dataset, 1),
    "PackedBatches, version 2": functools.partial(_dataset, 2),
    "PackedBatches, version 3": functools.partial(_dataset, 3),
    "pack_stream, version 1": functools.partial(_stream, 1),
    "pack_stream, version 2": functools.partial(_stream, 2),
    "pack_stream, version 3": functools.partial(_stream, 3),
}


def _quality(name: str, order) -> Iterator[Figure]:
    def percent(measure: str, share: float, **goal: float) -> Figure:
        return Figure(name, measure, 100 * share, "%", **(goal if name.endswith("3") else {}))

    lengths = log_normal(20_000)
    examples = examples_of(lengths)
    rows = rows_of(order(examples, 0))
    yield percent("fill", lengths.sum() / (len(rows) * CAPACITY), at_least=99.5)
    yield percent("variance within rows", variance_within(rows, lengths), at_least=80)
    later = rows_of(order(examples, 1))
    yield percent("rows that recur", recurring(rows, later))
    yield percent("rows of several that recur", recurring(with_company(rows), later), at_most=1)
    few, later = (with_company(rows_of(order(examples[:500], epoch))) for epoch in (0, 1))
    yield percent("the same for 500 examples", recurring(few, later), at_most=1)
    yield percent("steps without images", steps_without_images(order))
    for argument in BUCKETED:
        yield percent(f"fill of {argument}", with_buckets(order, argument).fill)
    yield Figure(name, "most examples in a row", max(map(len, rows)), "")
    yield Figure(name, "weight of a long example", weight_of_long(rows, lengths))


PARTS = (quality, planning)
