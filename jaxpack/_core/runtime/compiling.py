"""Noticing a loop that compiles again and again. Each compilation stays until the process ends."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxpack._core.arrays import is_traced
from jaxpack._core.runtime.warn import warn_once

ResultT = TypeVar("ResultT")

MANY_COMPILATIONS = 32
_FEWER_SHAPES = (
    "Plan with capacity=jaxpack.Buckets([...]) of a few sizes, pad batches to a few widths, and "
    "give images a fixed number of rows with num_embeddings."
)


def warn_if_many(compilations: int, what: str, advice: str) -> None:
    if compilations % MANY_COMPILATIONS == 0:
        warn_once(
            f"{what} has been compiled {MANY_COMPILATIONS} times or more. That is slow, and each "
            f"compilation keeps some megabytes, so a long loop will run out of memory. {advice}"
        )


def _as_jax(leaf: object) -> object:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def watched_jit(
    function: Callable[..., ResultT],
    what: str,
    static_argnums: int | tuple[int, ...] = (),
    advice: str = _FEWER_SHAPES,
) -> Callable[..., ResultT]:
    """`jax.jit`, with a warning if calls from outside any transformation keep compiling."""
    traces = compilations = 0

    @functools.wraps(function)
    def counted(*args: Any) -> ResultT:
        nonlocal traces
        traces += 1
        # Under `jax.disable_jit`, NumPy arrays would arrive as they are.
        return function(*jax.tree.map(_as_jax, args))

    jitted = jax.jit(counted, static_argnums=static_argnums)

    def call(*args: Any) -> ResultT:
        nonlocal compilations
        before = traces
        result = jitted(*args)
        if traces != before and not is_traced(*jax.tree.leaves(result)):
            compilations += 1
            warn_if_many(compilations, what, advice)
        return result

    return call
