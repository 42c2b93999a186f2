"""`accumulate`: one batch's loss and gradients, from its micro-batches."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxpack._core.micro_batches import Cut, MicroBatches
from jaxpack._jax.accumulation import checks
from jaxpack._jax.accumulation.programs import (
    STATE_KEY,
    Loss,
    LossInputs,
    UpdateCall,
    divisor,
    is_state,
    programs_of,
    zeros_like,
)
from jaxpack._jax.arrays import as_array, as_numbers
from jaxpack._jax.micro_batches import BACKEND


def accumulate(
    fn: Loss, parts: MicroBatches[jax.Array], *, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Get the mean loss and the gradients of a whole batch, with the memory of one micro-batch.

    >>> def loss(weight, batch, layout):
    ...     return (weight * batch["x"] * batch["mask"]).sum(), batch["mask"].sum()
    >>> batch = {"x": np.array([[1.0, 2.0], [6.0, 9.0]]), "mask": np.array([[1, 1], [1, 0]])}
    >>> micro_batches = jaxpack.plan_micro_batches(batch["mask"], capacity=2)
    >>> print(*accumulate(loss, micro_batches)(2.0, batch))
    6.0 3.0

    Args:
        fn: takes `(params, micro_batch.take(batch), micro_batch.layout)`, and returns the sum of
            the micro-batch's losses and the count to divide by, such as its scored tokens. What a
            row or a group adds to these must not depend on the other rows, and an empty row must
            add nothing. It is compiled as by `jit`, so pass the same function each time.
        parts: the micro-batches that `plan_micro_batches` returned for this batch.
        has_aux: `fn` returns `((sum, count), aux)`. The leaves of `aux` are added up over the
            micro-batches, and are not divided.

    Returns:
        A function from `(params, batch)` to `(loss, gradients)`, or with `has_aux` to
        `((loss, aux), gradients)`. Call it outside `jit`. Any further arguments, such as frozen
        weights, go to `fn` whole and get no gradient. The micro-batches are added up in float32 or
        wider, and divided once by the whole count, or by 1 if that is 0. The gradients then get
        the dtypes of `params`. With several ranks the count is that of all, so add up their
        results, and do not average them.

    Raises:
        TypeError: if `parts` is not from `jaxpack.plan_micro_batches`, or when it is called, if
            `fn` does not return two scalars.
        ValueError: when it is called, if `fn` couples rows of different groups, depends on where a
            row lies, or gives empty rows a loss, a count or a gradient.
    """
    if not isinstance(parts, MicroBatches) or not isinstance(parts[0].rows, jax.Array):
        raise TypeError(f"parts must come from jaxpack.plan_micro_batches, got {parts!r:.60}.")
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r:.60}.")

    def update(params: PyTree, batch: PyTree, *constants: PyTree) -> tuple[Any, PyTree]:
        programs = programs_of(fn, has_aux)
        call = UpdateCall(
            programs, parts._cut, parts._rank, params, _as_arrays(batch, parts._cut), constants
        )
        loss, aux, gradients = _update(call, parts)
        return ((loss, aux) if has_aux else loss), gradients

    return update


def _as_arrays(batch: PyTree, cut: Cut) -> PyTree:
    """With several ranks, NumPy arrays stay on the host, so that each moves only its own rows."""
    found, structure = BACKEND.leaves(batch)

    def placed(path: Any, leaf: object) -> Any:
        name = "batch" + jax.tree_util.keystr(path)
        array = as_numbers(name, leaf, copy=False)
        stays = isinstance(array, jax.Array) or (array.ndim and len(cut.by_rank) > 1)
        return array if stays else as_array(name, array)

    return jax.tree.unflatten(structure, list(itertools.starmap(placed, found)))


def _update(call: UpdateCall, parts: MicroBatches[Array]) -> tuple[Array, PyTree, PyTree]:
    has_ranks = len(call.cut.by_rank) > 1
    has_state = any(is_state(path) for path, _ in jax.tree.leaves_with_path(call.params))
    if has_ranks and has_state:
        raise ValueError(
            f"params has float8 state under {STATE_KEY!r}, which would be wrong once the ranks' "
            "results are added up. Plan with one rank, and shard the weights over the devices."
        )
    is_count_learned = checks.check(call, parts[0].layout.capacity)
    # Float8 state records the size of the gradients, so they must be divided from the start.
    is_needed_first = has_ranks or has_state or is_count_learned
    whole = _whole(call, is_count_learned) if is_needed_first else np.zeros(2)
    totals = zeros_like(call.params)
    sums: Any = None
    for part in parts:
        totals, *found, _ = call.add(totals, part, whole)
        sums = found if sums is None else _plus(sums, found)
    both, aux = sums
    loss, gradients = _mean(totals, both, whole if has_ranks else both, call.params)
    return loss, aux, gradients


def _whole(call: UpdateCall, with_sum: bool) -> Any:
    """The sum, or else 0, and the count over the micro-batches of all ranks."""
    cut = call.cut
    if not with_sum:
        source = cut.real, cut.ids, cut.padding
        inputs = LossInputs(call.params, call.batch, None, call.constants)
        if (both := call.programs.count(cut.budget, cut.table, source, inputs)) is not None:
            return both
    every = (cut.part(held) for own in cut.by_rank for held in own if held)
    found = (call.programs.forward(call.inputs(part), with_sum) for part in every)
    return functools.reduce(_plus, found)


@jax.jit
def _plus(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


@jax.jit
def _mean(totals: PyTree, own: Array, whole: Array, params: PyTree) -> tuple[Array, PyTree]:
    """`own` and `whole` are each a sum and a count: this rank's, and that of all ranks."""
    count = divisor(whole[1])

    def divided(path: Any, total: Array, like: Array) -> Array:
        return (total if is_state(path) else total / count.astype(total.dtype)).astype(like.dtype)

    return own[0] / count, jax.tree.map_with_path(divided, totals, params)
