"""`accumulate`: one batch's loss and gradients, from its parts."""

import functools
from collections.abc import Callable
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
    parts_with_rows,
)
from jaxpack._core.runtime.compiling import warn_if_many
from jaxpack._jax.arrays import as_array
from jaxpack._jax.micro_batches import BACKEND

PartLoss = Callable[[Any, Any, Any], tuple[Any, Any]]


def accumulate(
    fn: PartLoss, parts: MicroBatches[jax.Array]
) -> Callable[[PyTree, PyTree], tuple[jax.Array, PyTree]]:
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
        A function from `(params, batch)` to `(loss, gradients)`, to be called outside `jit`. The
        parts are added up in float32 or wider, and divided once by the whole count, or by 1 if
        that is 0. The gradients then get the dtypes of `params`. With several ranks the count
        is that of all, so add up their results, and do not average them.

    Raises:
        TypeError: if `parts` is not from `jaxpack.plan_micro_batches`, or when it is called, if
            `fn` does not return two scalars.
        ValueError: when it is called, if `fn` gives empty rows a loss or counts them.
    """
    if not isinstance(parts, MicroBatches) or not isinstance(parts[0].rows, jax.Array):
        raise TypeError(f"parts must come from jaxpack.plan_micro_batches, got {parts!r:.60}.")
    programs = _programs_of(fn)

    def call(params: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
        found, structure = BACKEND.leaves(batch)
        arrays = [
            x if isinstance(x, jax.Array) else as_array("batch" + jax.tree_util.keystr(path), x)
            for path, x in found
        ]
        batch = jax.tree.unflatten(structure, arrays)
        own = parts_with_rows(parts)
        for part, rows in own:
            if rows < len(part.rows) and not programs.is_checked:
                programs.check(params, batch, empty_part(parts, part.layout.capacity))
                break
        totals = _zeros(params)
        sums = []
        for part, _ in own:
            totals, both = programs.add(totals, params, batch, part)
            sums.append(both)
        sums += [programs.count(params, batch, part) for part in parts_of_other_ranks(parts)]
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

    def _sum_and_count(self, params: PyTree, batch: PyTree, part: MicroBatch[Array]) -> Array:
        result = self._fn(params, part.take(batch), part.layout)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or any(np.shape(x) != () or isinstance(x, dict) for x in result):
            raise TypeError(
                "fn must return two scalars, the sum of its losses and their count, but returns "
                f"the shapes {jax.tree.map(np.shape, result)}."
            )
        dtype = _wide(result[0])
        return jnp.stack([jnp.asarray(x, dtype) for x in result])

    def _add(
        self, totals: PyTree, params: PyTree, batch: PyTree, part: MicroBatch[Array]
    ) -> tuple[PyTree, Array]:
        def mean(params: PyTree) -> tuple[Array, Array]:
            both = self._sum_and_count(params, batch, part)
            return both[0] / _divisor(jax.lax.stop_gradient(both)), both

        # The gradient of the sum itself could overflow float16.
        gradients, both = jax.grad(mean, has_aux=True)(params)

        def added(total: Array, gradient: Array) -> Array:
            return total + gradient.astype(total.dtype) * _divisor(both).astype(total.dtype)

        return jax.tree.map(added, totals, gradients), both

    def _count(self, params: PyTree, batch: PyTree, part: MicroBatch[Array]) -> Array:
        """The compiler drops the model, unless the count depends on it."""
        count = self._sum_and_count(params, batch, part)[1]
        return jnp.stack([jnp.zeros_like(count), count])

    def check(self, params: PyTree, batch: PyTree, empty: MicroBatch[Array]) -> None:
        """A NaN would show by itself, and a count of 1 is a usual guard against dividing by 0."""
        if is_traced(both := self.add(_zeros(params), params, batch, empty)[1]):
            return
        loss, count = both.tolist()
        if abs(loss) > 0 or count > 1:
            raise ValueError(
                f"fn gives the loss {loss:g} and the count {count:g} for a part whose rows are all "
                "empty, so the result would depend on how the batch is cut. Mask both with the "
                "batch's mask, and add any term that is not by row, such as weight decay, outside."
            )
        self.is_checked = True


@functools.lru_cache(maxsize=16)
def _programs_of(fn: PartLoss) -> _Programs:
    advice = "Define its function once, and pass what changes in params or in the batch."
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
