"""A trainer's whole run, stock and then packed, with its compiling told apart from its steps."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import harness
from benchmarks.batches import skewed_lengths
from benchmarks.harness import Figure

STEPS = 200
FILL = 0.3
MOST_COMPILATIONS = 4
SHARE_OF_TOKENS = 0.8
PACKED = "enable_packing"
STOCK = "the stock trainer"
_COMPILED = "/jax/core/compile/backend_compile_duration"


def masks_of_run(rows: int, width: int) -> np.ndarray:
    """`(steps, rows, width)`. Each row's length is drawn anew. `--rounds` limits the steps."""
    lengths = skewed_lengths(64 * rows, width, FILL).clip(2)
    drawn = np.random.default_rng(4).choice(lengths, (harness.limited(STEPS), rows))
    return np.arange(width) < drawn[..., None]


@dataclasses.dataclass
class LongRun:
    """What each step gave and took, and the names of the programs that XLA compiled for it."""

    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    compiled: list[list[str]] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def recorded() -> Iterator[tuple[LongRun, Callable[[Any], None]]]:
    """Gives the record, and a function to call with the loss at the end of each step.

    The first step begins on entry, and each later one where the last ended.
    """
    run = LongRun()
    names: list[str] = []
    start = time.perf_counter()

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        if event == _COMPILED:
            names.append(fun_name)

    def end_step(loss: Any) -> None:
        nonlocal start
        run.losses.append(float(loss))
        now = time.perf_counter()
        run.seconds.append(now - start)
        run.compiled.append(names.copy())
        names.clear()
        start = now

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield run, end_step
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def figures_of(
    work: str,
    stock: LongRun,
    packed: LongRun,
    tokens_saved: float,
    *,
    step_name: str = "train_step",
    tolerance: float = 1e-3,
) -> Iterator[Figure]:
    """Check that the losses agree, and compare the runs.

    Args:
        work: the name of the figures.
        stock: the run without packing.
        packed: the same run with it.
        tokens_saved: the slots of the run, for each real token.
        step_name: a part of the name of each jitted step, which no other program has.
        tolerance: for each step's loss, as a share of it.
    """
    np.testing.assert_allclose(
        packed.losses, stock.losses, rtol=tolerance, err_msg=f"{work}: the losses disagree"
    )
    runs = {PACKED: packed, STOCK: stock}
    seconds = {name: np.array(run.seconds) for name, run in runs.items()}
    compiles = {name: np.array(list(map(bool, run.compiled))) for name, run in runs.items()}
    steady = ~(compiles[PACKED] | compiles[STOCK])
    if not steady.any():
        raise ValueError(f"{work}: each of the {len(steady)} steps compiled. Run more of them.")
    usual = {name: float(x[steady].mean()) for name, x in seconds.items()}
    compiling = {
        name: float((x - usual[name])[compiles[name]].sum()) for name, x in seconds.items()
    }

    count = sum(step_name in name for names in packed.compiled for name in names)
    if not count:
        raise ValueError(f"{work}: no compiled program has {step_name!r} in its name.")
    yield Figure(work, f"{PACKED}: compilations of the step", count, "", at_most=MOST_COMPILATIONS)
    low, high = np.percentile((seconds[STOCK] / seconds[PACKED])[steady], [25, 75])
    yield Figure(
        work,
        f"{PACKED}: speed against {STOCK}, without compiling",
        usual[STOCK] / usual[PACKED],
        spread=(float(low), float(high)),
        at_least=SHARE_OF_TOKENS * tokens_saved,
        tokens_saved=tokens_saved,
        rounds=int(steady.sum()),
        seconds=usual,
        compile_seconds=compiling,
    )
    whole = float(seconds[STOCK].sum() / seconds[PACKED].sum())
    yield Figure(work, f"{PACKED}: speed against {STOCK}, with compiling", whole)
    paid = pay_off_step(seconds[STOCK] - seconds[PACKED], usual[STOCK] - usual[PACKED])
    yield Figure(work, f"{PACKED}: steps until its compiling has paid off", paid, "")


def pay_off_step(gains: np.ndarray, usual_gain: float) -> float:
    """The step from which the seconds gained so far stay positive, even if it is after the last."""
    lead = gains.cumsum()
    if lead[-1] >= 0:
        return float(max(np.flatnonzero(lead < 0) + 2, default=1))
    return len(lead) + math.ceil(-lead[-1] / usual_gain) if usual_gain > 0 else math.inf
