"""`accumulate`: one batch's loss and gradients, from its parts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxpack._core.arrays import is_traced
from jaxpack._core.micro_batches import (
    MicroBatch,
    MicroBatches,
    empty_part,
    parts_of_other_ranks,
)
from jaxpack._core.runtime.compiling import warn_if_many
from jaxpack._jax.arrays import as_array
from jaxpack._jax.micro_batches import BACKEND

Part = MicroBatch[Array]
PartLoss = Callable[..., tuple[Any, Any]]
_NO_COUNT = 1e-4
"""A count may have an epsilon added."""


def accumulate(
    fn: PartLoss, parts: MicroBatches[jax.Array]
) -> Callable[..., tuple[jax.Array, PyTree]]:
    """Get the mean loss and the gradients of a whole batch, with the memory of one part.

    >>> def loss(weight, batch, layout):
    ...     return (weight * batch["x"] * batch["mask"]).sum(), batch["mask"].sum()
    >>> batch = {"x": np.array([[1.0, 2.0], [6.0, 9.0]]), "mask": np.array([[1, 1], [1, 0]])}
    >>> parts = jaxpack.plan_micro_batches(batch["mask"], capacity=2)
    >>> print(*accumulate(loss, parts)(2.0, batch))
    6.0 3.0

    Args:
        fn: takes `(params, part.take(batch), part.layout)`, and returns the sum of the part's
            losses and the count to divide by, such as its scored tokens. Empty rows must add
            nothing to either. It is compiled as by `jit`, so pass the same function each time.
        parts: the result of `plan_micro_batches` for this batch.

    Returns:
        A function from `(params, batch)` to `(loss, gradients)`, to be called outside `jit`. Any
        further arguments, such as frozen weights, go to `fn` whole and get no gradient. The parts
        are added up in float32 or wider, and divided once by the whole count, or by 1 if that is
        0. The gradients then get the dtypes of `params`. With several ranks the count is that of
        all, so add up their results, and do not average them.

    Raises:
        TypeError: if `parts` is not from `jaxpack.plan_micro_batches`, or when it is called, if
            `fn` does not return two scalars.
        ValueError: at the first call, if `fn` gives empty rows a loss, a count, or NaN gradients.
    """
    if not isinstance(parts, MicroBatches) or not isinstance(parts[0].rows, jax.Array):
        raise TypeError(f"parts must come from jaxpack.plan_micro_batches, got {parts!r:.60}.")
    if not isinstance(fn, Hashable):
        raise TypeError(f"fn must be hashable, as under jit, got {fn!r:.60}. Wrap it in a def.")
    programs = _programs_of(fn)

    def call(params: PyTree, batch: PyTree, *constants: PyTree) -> tuple[jax.Array, PyTree]:
        found, structure = BACKEND.leaves(batch)
        arrays = [
            x if isinstance(x, jax.Array) else as_array("batch" + jax.tree_util.keystr(path), x)
            for path, x in found
        ]
        given = params, jax.tree.unflatten(structure, arrays), constants
        if not programs.is_checked:
            programs.check(empty_part(parts, parts[0].layout.capacity), *given)
        totals = _zeros(params)
        sums = []
        for part in parts:
            totals, both = programs.add(totals, part, *given)
            sums.append(both)
        sums += [programs.count(part, *given) for part in parts_of_other_ranks(parts)]
        # How many there are varies, so a program for them would keep compiling.
        stacked = jnp.stack(sums) if is_traced(*sums) else np.stack(sums)
        return _mean(totals, stacked.sum(0), params)

    return call


class _Programs:
    """What is compiled for one function, once for each shape of a part."""

    def __init__(self, fn: PartLoss) -> None:
        self._fn = fn
        self.add = jax.jit(self._add, donate_argnums=0)
        self.count = jax.jit(self._count)
        self.is_checked = False

    def _sum_and_count(self, part: Part, params: PyTree, batch: PyTree, constants: Any) -> Array:
        result = self._fn(params, part.take(batch), part.layout, *constants)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or any(np.shape(x) != () or isinstance(x, dict) for x in result):
            raise TypeError(
                "fn must return two scalars, the sum of its losses and their count, but returns "
                f"the shapes {jax.tree.map(np.shape, result)}."
            )
        dtype = _wide(result[0])
        return jnp.stack([jnp.asarray(x, dtype) for x in result])

    def _add(self, totals: PyTree, part: Part, params: PyTree, *rest: Any) -> tuple[PyTree, Array]:
        def mean(params: PyTree) -> tuple[Array, Array]:
            both = self._sum_and_count(part, params, *rest)
            return both[0] / _divisor(jax.lax.stop_gradient(both)), both

        # The gradient of the sum itself could overflow float16.
        gradients, both = jax.grad(mean, has_aux=True)(params)

        def added(total: Array, gradient: Array) -> Array:
            return total + gradient.astype(total.dtype) * _divisor(both).astype(total.dtype)

        return jax.tree.map(added, totals, gradients), both

    def _count(self, part: Part, *given: Any) -> Array:
        """The compiler drops the model, unless the count depends on it."""
        count = self._sum_and_count(part, *given)[1]
        return jnp.stack([jnp.zeros_like(count), count])

    def check(self, empty: Part, params: PyTree, *rest: Any) -> None:
        # Under a caller's jit there are no values to look at.
        gradients, both = self.add(_zeros(params), empty, params, *rest)
        if is_traced(both):
            return
        loss, count = both.tolist()
        if not (loss == 0 and abs(count) < _NO_COUNT):
            raise ValueError(
                f"fn gives the loss {loss:g} and the count {count:g} for a part whose rows are all "
                "empty, so the result would depend on how the batch is cut. Both must be 0: mask "
                "them, return a sum and not a mean, put no floor under the count, and add any term "
                "that is not by row, such as weight decay, outside."
            )
        if not _is_finite(gradients):
            raise ValueError(
                "fn gives gradients that are not finite for empty rows, which fill up every part. "
                "Where it divides by a row's length, use jnp.maximum(length, 1)."
            )
        self.is_checked = True


@jax.jit
def _is_finite(tree: PyTree) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


@functools.lru_cache(maxsize=16)
def _programs_of(fn: PartLoss) -> _Programs:
    advice = "Define its function once, and pass what changes as an argument."
    warn_if_many(_programs_of.cache_info().misses, "accumulate", advice)
    return _Programs(fn)


def _wide(x: Any) -> np.dtype:
    dtype = jnp.result_type(x)
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 4
    return dtype if is_wide else np.dtype(np.float32)


def _divisor(both: Array) -> Array:
    return jnp.where(both[1] == 0, 1, both[1])


def _zeros(params: PyTree) -> PyTree:
    """Sharded as `params` are, which the compiler would not infer for a constant."""

    def sharding(x: object) -> jax.sharding.Sharding | None:
        return x.sharding if isinstance(x, jax.Array) and not is_traced(x) and x.committed else None

    return jax.jit(_wide_zeros, out_shardings=jax.tree.map(sharding, params))(params)


def _wide_zeros(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, _wide(x)), params)


@jax.jit
def _mean(totals: PyTree, both: Array, params: PyTree) -> tuple[Array, PyTree]:
    def divided(total: Array, like: Array) -> Array:
        return (total / _divisor(both).astype(total.dtype)).astype(like.dtype)

    return both[0] / _divisor(both), jax.tree.map(divided, totals, params)
