"""Which checks an update needs, and those on empty rows and on `aux`."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpack._core.arrays import is_traced
from jaxpack._core.checks import Faults
from jaxpack._core.micro_batches import filled_up
from jaxpack._core.primitives import namespace
from jaxpack._jax.accumulation import trials
from jaxpack._jax.accumulation.meetings import Rows
from jaxpack._jax.accumulation.programs import STATE_KEY, Added, Probed, UpdateCall, zeros_like
from jaxpack._jax.checks import verify

_CALLS_BETWEEN_FULL_CHECKS = 256
_FEW_SLOTS = 16


def check(call: UpdateCall, capacity: int) -> bool:
    """Refuse a loss that depends on the cut. Gives whether its count has a gradient.

    `capacity` is one that the update compiles anyway.
    """
    programs, cut = call.programs, call.cut
    kind = _kind(call)
    if not next(programs.calls) % _CALLS_BETWEEN_FULL_CHECKS:
        programs.checked.clear()
    is_new = kind not in programs.checked
    if kind not in programs.rows:
        empty = call.inputs(cut.part([], capacity))
        programs.rows[kind] = programs.follow_rows(empty, cut.unit)
    rows = programs.rows[kind]
    is_count_learned = _check_empty_rows(call, capacity) if is_new else programs.checked[kind]
    if is_new and programs.has_aux:
        _check_aux(call, capacity)
    is_apart = rows <= Rows.SUMMED
    # Rows of one group may meet, and the trace does not tell which rows those are.
    do_meet = rows is Rows.MET and len(cut.groups) == len(cut.real)
    if is_new or do_meet:
        programs.rounding = 0.0
    if not (probed := _check_one_empty_group(call) if is_apart else trials.check_values(call)):
        return is_count_learned
    if is_traced(probed.both, *jax.tree.leaves((call.params, call.batch, call.constants))):
        # Under a caller's jit there are no values yet, and only `verify` can wait for them.
        return is_count_learned
    if do_meet or (is_new and not is_apart):
        trials.check_every_row(call, is_large=do_meet)
        trials.check_real_shape(call, probed.traits)
    programs.checked[kind] = is_count_learned
    return is_count_learned


def _kind(call: UpdateCall) -> Hashable:
    """A call is checked in full if it differs in this from all before it.

    A scalar that leaves 0 may switch on a term of the loss.
    """
    cut = call.cut
    structure = jax.tree.structure((call.params, call.batch, call.constants))
    batch, constants = jax.tree.leaves(call.batch), jax.tree.leaves(call.constants)
    shapes = *(x.shape[1:] for x in batch), *map(np.shape, constants)
    scalars = [x for x in batch + constants if np.shape(x) == () and _is_number(x)]
    zeros = tuple(bool(x == 0) for x in jax.device_get(scalars))
    return structure, shapes, zeros, cut.unit, cut.ids is None, cut.padding[0] < 0


def _is_number(x: Any) -> bool:
    return not is_traced(x) and not jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.extended)


def _check_empty_rows(call: UpdateCall, capacity: int) -> bool:
    """With the update's own program, which also tells whether the count has a gradient."""
    empty = call.add(zeros_like(call.params), call.cut.part([], capacity))
    if not is_traced(empty.both):
        verify(functools.partial(_empty_faults, trials.padding_advice(call)), empty.both)
        _check_empty_gradients(empty)
    return empty.is_count_learned.value


def _check_one_empty_group(call: UpdateCall) -> Probed:
    """A term that belongs to no row, or has no mask, may begin in any step."""
    part = call.cut.part_of(filled_up([], call.cut.unit), min(_FEW_SLOTS, call.cut.budget))
    probed = trials.probe(call, part)
    both = probed.both if is_traced(probed.both) else np.asarray(probed.both)
    # Weights that are not finite are another fault, which the loss shows.
    both = namespace(both).nan_to_num(both, posinf=0, neginf=0)
    faults = functools.partial(_empty_faults, trials.padding_advice(call))
    verify(faults, both, advice=trials.CALL_OUTSIDE_JIT)
    return probed


def _empty_faults(advice: str, both: Any) -> Faults:
    yield (
        (both[0] != 0) | ~(abs(both[1]) < trials.NO_COUNT),
        lambda: (
            f"fn gives the loss {both[0]:g} and the count {both[1]:g} for a micro-batch whose "
            "rows are all empty, so the result would depend on how the batch is cut. Both must be "
            "0: mask them, return a sum and not a mean, put no floor under the count, and add any "
            f"term that is not by row, such as weight decay, outside.{advice}"
        ),
    )


def _check_empty_gradients(empty: Added) -> None:
    paths = [path for path, _ in jax.tree.leaves_with_path(empty.totals)]
    norms = np.asarray(trials.norms_of(empty.totals))
    if not np.isfinite(norms).all():
        raise ValueError(
            "fn gives gradients that are not finite for empty rows, which fill up every "
            "micro-batch. Where it divides by a row's length, use jnp.maximum(length, 1)."
        )
    if norms.any():
        raise ValueError(
            f"fn gives params{jax.tree_util.keystr(paths[norms.argmax()])} a gradient for a "
            "micro-batch whose rows are all empty, so adding up the micro-batches would be wrong. "
            "Add any term that is not by row outside. State that comes back in place of a "
            f"gradient, as that of float8 layers does, must lie under the key {STATE_KEY!r}."
        )


def _check_aux(call: UpdateCall, capacity: int) -> None:
    def shapes(scale: int) -> Any:
        part = call.cut.part_of(filled_up([], scale * call.cut.fewest_rows), scale * capacity)
        return jax.eval_shape(call.programs.run, call.inputs(part))[2]

    for (path, x), y in zip(
        jax.tree.leaves_with_path(shapes(1)), jax.tree.leaves(shapes(2)), strict=True
    ):
        if x.shape != y.shape:
            raise ValueError(
                f"aux{jax.tree_util.keystr(path)} has an entry for each row or slot of a "
                "micro-batch, but aux is added up over the micro-batches. Return its sum."
            )
