"""One line of the check's table: measuring it, and printing it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxpack._cli.check.cases import TOLERANCES

Errors = tuple[float, float]
"""The error of the values, and that of the gradients."""

Trial = Callable[[], Errors]

HEADER = f"{'':36}{'dtype':10}{'values':>8}{'gradients':>11}{'speed':>8}"


class Result(NamedTuple):
    name: str
    dtype: str
    errors: Errors = (np.nan, np.nan)
    speed: float | None = None
    refusal: str | None = None
    """Why this machine cannot run it, which is no failure."""
    crash: str | None = None

    @property
    def failed(self) -> bool:
        return self.refusal is None and not np.max(self.errors) <= TOLERANCES[self.dtype]

    def __str__(self) -> str:
        start = f"  {self.name:34}{self.dtype:10}"
        if self.refusal or self.crash:
            return start + (f"FAILED: {self.crash}" if self.crash else f"not run: {self.refusal}")
        speed = "" if self.speed is None else f"{self.speed:.2f}x"
        line = f"{start}{self.errors[0]:>8.0e}{self.errors[1]:>11.0e}{speed:>8}"
        return line + "  WRONG" if self.failed else line.rstrip()


def measure(
    name: str, dtype: str, trials: Iterable[Trial], speed: Callable[[], float] | None = None
) -> Result:
    """The worst errors of the trials that the kernel accepts. A crash is a result too."""
    found = []
    refusal = None
    try:
        for trial in trials:
            try:
                found.append(trial())
            except ValueError as error:
                if not str(error).startswith("implementation="):
                    raise
                refusal = str(error).partition(" ")[2].rpartition(". ")[0]
        if not found:
            return Result(name, dtype, refusal=refusal)
        values, gradients = np.max(found, axis=0)
        return Result(name, dtype, (values, gradients), speed() if speed else None)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return Result(name, dtype, crash=f"{type(error).__name__}: {first_line}")


def errors(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray], values: int = 1) -> Errors:
    """The first `values` arrays are values and the rest gradients. A NaN gives NaN."""
    shares = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, wanted, strict=True)]
    return np.max(shares[:values]), np.max(shares[values:], initial=0)


def speed_up(packed: Callable[[], object], padded: Callable[[], object]) -> float:
    """The median ratio over a few rounds, after one to compile. Each call waits for its device."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return float(np.median([seconds(padded) / seconds(packed) for _ in range(8)][1:]))
