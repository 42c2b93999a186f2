"""Where the body of a public function runs: under `jit`, or on the host, which compiles nothing."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import PyTree

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.runtime.compiling import ResultT, watched_jit

Body = Callable[..., Any]


@runtime_checkable
class Decorator(Protocol):
    def __call__(self, body: Callable[..., ResultT], /) -> Callable[..., ResultT]: ...


def jitted(what: str, static_argnums: int | tuple[int, ...] = ()) -> Decorator:
    """`what` names the public function, for the warning that it compiles too often."""
    return lambda body: watched_jit(body, what, static_argnums)


def on_host_or_jitted(
    what: str, static_argnums: int | tuple[int, ...] = ()
) -> Callable[[Body], Body]:
    """For a body that also works on NumPy arrays. Its results are JAX arrays either way."""

    def decorate(body: Body) -> Body:
        compiled = watched_jit(body, what, static_argnums)

        def call(*args: object) -> PyTree:
            is_meshed = not jax.sharding.get_abstract_mesh().empty
            if is_meshed or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
                return compiled(*args)
            return jax.device_put(body(*args))

        return call

    return decorate


def fetched(array: AnyArray) -> AnyArray:
    """A mask or a plan on the host, unless it is traced, or pinned to the results' devices."""
    is_free = isinstance(array, jax.Array) and not is_traced(array) and not array.committed
    return np.asarray(array) if is_free else array


def fetched_for(data: AnyArray, plan: AnyArray) -> AnyArray:
    """`plan` on the host, if the data that it moves is there."""
    return fetched(plan) if isinstance(data, np.ndarray) else plan
