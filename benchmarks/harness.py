"""Race contenders. A suite is a module whose `PARTS` are functions from a device to figures."""

import dataclasses
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch

Contenders = Mapping[str, Callable[[], Any]]

most_rounds: int | None = None
"""The limit that `--rounds` sets."""


@dataclasses.dataclass(frozen=True)
class Figure:
    """One measurement. Those with a `fill` and the same `work` form a curve."""

    work: str
    measure: str
    value: float
    unit: str = "x"
    spread: tuple[float, float] | None = None
    at_least: float | None = None
    at_most: float | None = None
    fill: float | None = None
    tokens_saved: float | None = None
    """The slots that the other side runs, for each real token or, with sharing, distinct token."""
    pairs_saved: float | None = None
    """The query-key pairs that the other side scores, for each pair that counts."""
    rounds: int | None = None
    seconds: Mapping[str, float] | None = None
    compile_seconds: Mapping[str, float] | None = None

    @property
    def full_work(self) -> str:
        return self.work if self.fill is None else f"{self.work}, {self.fill:.0%} real"

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclasses.dataclass(frozen=True)
class Race:
    """Seconds for one call of each contender: the first call, then one sample a round."""

    work: str
    first: Mapping[str, float]
    rounds: Mapping[str, np.ndarray]

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=lambda name: np.median(self.rounds[name]))

    def speedup(self, ours: str, over: str, **fields: Any) -> Figure:
        """How many times as fast `ours` is as `over`."""
        return self._ratio(f"{ours}: speed against {over}", over, ours, ours, fields)

    def cost(self, ours: str, over: str, **fields: Any) -> Figure:
        """How many times as long `ours` takes as `over`."""
        return self._ratio(f"{ours}: time against {over}", ours, over, ours, fields)

    def _ratio(self, measure: str, top: str, bottom: str, ours: str, fields: Any) -> Figure:
        low, median, high = np.percentile(self.rounds[top] / self.rounds[bottom], [25, 50, 75])
        names = (ours, bottom if top == ours else top)
        seconds = {name: float(np.median(self.rounds[name])) for name in names}
        return Figure(
            self.work,
            measure,
            float(median),
            spread=(float(low), float(high)),
            rounds=len(self.rounds[ours]),
            seconds=seconds,
            compile_seconds={name: max(self.first[name] - seconds[name], 0) for name in names},
            **fields,
        )


def race(
    work: str,
    contenders: Contenders,
    *,
    limits: Contenders | None = None,
    view: Callable[[Any], Any] = lambda result: result,
    tolerance: float = 0.0,
    seconds: float = 1.0,
    min_rounds: int = 7,
) -> Race:
    """Check that the contenders agree, then time them in shuffled, interleaved rounds.

    Each result goes through `view`, untimed, and must match the first contender's within
    `tolerance`. `limits` are timed too, but do other work (a plain copy), so are not compared.
    """
    everyone = {**contenders, **(limits or {})}
    first = {}
    steady = {}
    expected = None
    for name, call in everyone.items():
        start = time.perf_counter()
        result = wait(call())
        first[name] = time.perf_counter() - start
        if name in contenders:
            got = [to_numpy(leaf) for leaf in jax.tree.leaves(view(result))]
            expected = got if expected is None else expected
            for ours, theirs in zip(got, expected, strict=True):
                np.testing.assert_allclose(
                    ours, theirs, rtol=0, atol=tolerance, err_msg=f"{work}: {name} disagrees"
                )
        steady[name] = first[name] if first[name] > 2 else _sample(call, 1)
    samples: dict[str, list[float]] = {name: [] for name in everyone}
    order = list(everyone)
    shuffler = random.Random(0)
    rounds = 0
    deadline = time.perf_counter() + seconds
    while rounds < limited(min_rounds) or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            # torch's threads spin for a while after their work, and would slow the next contender.
            time.sleep(0.005)
            # A short call is warmed up and repeated, to rise above the cost of waking threads.
            if steady[name] < 0.05:
                wait(everyone[name]())
            samples[name].append(_sample(everyone[name], math.ceil(0.004 / steady[name])))
        rounds += 1
    return Race(work, first, {name: np.array(times) for name, times in samples.items()})


def limited(rounds: int) -> int:
    return min(rounds, most_rounds or rounds)


def wait(result: Any) -> Any:
    """Return `result` once every device has finished computing it."""
    for leaf in jax.tree.leaves(result):
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double()
    return np.asarray(value, np.float64)


def _sample(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        wait(call())
    return (time.perf_counter() - start) / repeats
