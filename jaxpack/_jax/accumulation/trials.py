"""Trying a loss on real rows, and refusing it if it would depend on how its batch is cut.

The loss may move rows in any way, but two sets of them must give together what they give apart.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxpack._core.arrays import is_traced
from jaxpack._core.checks import Faults
from jaxpack._core.micro_batches import MicroBatch, filled_up
from jaxpack._core.primitives import namespace
from jaxpack._core.sizes import round_up
from jaxpack._jax.accumulation import samples
from jaxpack._jax.accumulation.jaxprs import Traits
from jaxpack._jax.accumulation.programs import Probed, UpdateCall, is_state, zeros_like
from jaxpack._jax.accumulation.samples import Group, Sample
from jaxpack._jax.checks import verify

NO_COUNT = 1e-4
"""A count may have an epsilon added."""
_NUDGE = 0.25
_ROUNDING = 1e-5
"""The share by which two float32 sums of the same terms may differ."""
_ROUNDING_BY_TOKEN = 2e-7
"""What each token adds to that. Terms may cancel, as advantages do, and leave their rounding."""
_ATTEMPTS = 3
_BEYOND_DOUBT = 30
"""A difference of fewer tolerances than this must show in every attempt."""
# The share by which rounding inside the model may change a result, by `Traits.is_narrow`.
_IN_OTHER_ROWS = {False: 0.0, True: 0.01}
_IN_OTHER_SHAPES = {False: 1e-3, True: 0.2}
_OF_GRADIENTS = {False: 1e-4, True: 0.1}

CALL_OUTSIDE_JIT = "Call the result of accumulate outside jit."
_ADVICE = (
    "The result would depend on how the batch is cut. Each row's loss must come from that row "
    "alone, wherever it lies. Pass groups to plan_micro_batches to keep rows that depend on each "
    "other side by side, take statistics such as a router's balance for each sequence, and work "
    "out those of the whole batch, such as advantages, before the update."
)


def padding_advice(call: UpdateCall) -> str:
    if call.cut.padding[0] >= 0:
        return ""
    return (
        " This batch has no padding that empty rows could copy, so they hold the id 0. If fn "
        "compares ids with a pad id, pass the mask in the batch, or pad by one more token."
    )


@jax.jit
def norms_of(totals: PyTree) -> Array:
    """That of each gradient. State has none."""
    leaves = jax.tree.leaves_with_path(totals)
    return jnp.array([0 if is_state(path) else jnp.sqrt((abs(x) ** 2).sum()) for path, x in leaves])


def check_values(call: UpdateCall) -> Probed | None:
    """Compare sums and counts on a small sample. Gives one of its results, unless there is none."""
    for attempt in range(_ATTEMPTS):
        if len(groups := samples.candidates(call.cut, attempt)) < 2:
            return None
        sample, probed = _begun(call, groups)
        excess, apart = _excess(call, sample, probed)
        if is_traced(excess) or not 1 < excess < _BEYOND_DOUBT:
            break
    _refuse_if_coupled(call, sample, excess, probed.both, apart)
    return probed


def check_every_row(call: UpdateCall, is_large: bool) -> None:
    """The same for all of this rank's groups that fit a small sample, or else a large one.

    A large one holds two micro-batches, so it also shows what only many rows set off.
    """
    cut = call.cut
    large = 2 * cut.fewest_rows, 2 * cut.budget
    shape = large if is_large else call.programs.probe_shapes[_shape_key(call)]
    for groups in samples.covering(cut, call.rank, *shape):
        sample = Sample(cut, groups, *shape)
        probed = probe(call, sample.together())
        excess, apart = _excess(call, sample, probed)
        _refuse_if_coupled(call, sample, excess / _BEYOND_DOUBT, probed.both, apart)


def _refuse_if_coupled(call: UpdateCall, sample: Sample, *evidence: Any) -> None:
    faults = functools.partial(_coupling_faults, sample, padding_advice(call))
    verify(faults, *evidence, advice=CALL_OUTSIDE_JIT)


def _coupling_faults(sample: Sample, advice: str, excess: Any, together: Any, apart: Any) -> Faults:
    yield (
        excess > 1,
        lambda: (
            f"fn couples the rows of a micro-batch: rows {sample.first_rows} and "
            f"{sample.second_rows} give the sum {together[0]:.7g} and the count {together[1]:.7g} "
            f"together, but {apart[0]:.7g} and {apart[1]:.7g} apart. {_ADVICE}{advice}"
        ),
    )


def probe(call: UpdateCall, part: MicroBatch[Array], nudge: float = _NUDGE) -> Probed:
    inputs = call.inputs(part)
    if is_traced(*jax.tree.leaves(inputs)):
        inputs = jax.lax.stop_gradient(inputs)
    return call.programs.probe(inputs, nudge)


def _shape_key(call: UpdateCall) -> Any:
    return call.cut.unit, call.cut.budget, call.cut.real.shape[1], call.cut.ids is None


def _begun(call: UpdateCall, groups: list[Group]) -> tuple[Sample, Probed]:
    """A sample, and the result of its two sets together."""
    cut = call.cut
    shapes = call.programs.probe_shapes

    def at(rows: int, capacity: int) -> tuple[Sample, Probed]:
        sample = Sample(cut, samples.chosen(groups, rows, capacity), rows, capacity)
        probed = probe(call, sample.together())
        shapes[_shape_key(call)] = rows, capacity
        return sample, probed

    small = samples.small_shape(cut, groups, shapes.get(_shape_key(call)))
    usual = round_up(small[0], cut.fewest_rows), round_up(small[1], cut.budget)
    try:
        return at(*small)
    except (TypeError, ValueError, AssertionError):
        # The loss may need sizes that it can split, into chunks or between devices.
        if small == usual:
            raise
    return at(*usual)


def _excess(call: UpdateCall, sample: Sample, probed: Probed) -> tuple[Any, Any]:
    """How many tolerances lie between the results together and apart, and the latter."""
    is_concrete = not is_traced(probed.both)
    traits = probed.traits

    def read(both: Array) -> Any:
        return np.asarray(both, np.float64) if is_concrete else both

    def result(part: MicroBatch[Array]) -> Any:
        return read(probe(call, part).both)

    first, second = result(sample.first()), result(sample.second())
    together = read(probed.both)
    xp = namespace(together)
    apart = first + second
    size = abs(first) + abs(second)
    tolerance = max(_ROUNDING, 2 * traits.sum_epsilon) * size + np.array([0, 2 * NO_COUNT])
    tolerance += max(_ROUNDING_BY_TOKEN * sample.tokens, traits.sum_epsilon * sample.tokens**0.5)

    def beyond(difference: Any, allowed: Any = 0) -> Any:
        """A loss that is not finite on these rows proves nothing, and shows in the result."""
        found = ((abs(difference) - allowed) / tolerance).max()
        return xp.where(xp.isfinite(together + apart).all(), xp.nan_to_num(found, nan=np.inf), 0)

    with np.errstate(invalid="ignore"):
        difference = together - apart
        excess = beyond(difference, call.programs.rounding * sample.tokens**0.5)
        if is_concrete and excess <= 1:
            return excess, apart
        # Rounding may depend on a row's place and neighbours. Try again where it cannot.
        both, first_there, second_there = map(result, sample.aligned())
        in_its_rows = result(sample.second_in_its_rows())
        scale = size + size[1]
        by_rows = _IN_OTHER_ROWS[traits.is_narrow] * scale
        by_slots = _IN_OTHER_SHAPES[traits.is_narrow] * scale
        steps = [
            beyond(both - first_there - second_there),
            beyond(second_there - in_its_rows, by_slots),
            beyond(in_its_rows - second, by_rows),
        ]
        # A loss may count on a buffer that begins with a token. Then all that proves nothing.
        is_void = beyond(first_there - first, _IN_OTHER_ROWS[True] * scale) > 1
        closer = xp.where(is_void, beyond(difference, by_rows), xp.stack(steps).max())
        if is_concrete and closer <= 1 and traits.is_narrow:
            call.programs.rounding = np.fmax(
                call.programs.rounding, abs(difference) / sample.tokens**0.5
            )
        return xp.minimum(excess, closer), apart


def check_real_shape(call: UpdateCall, traits: Traits) -> None:
    """What only the update's own program shows. With randomness, no two runs can be compared."""
    cut = call.cut
    if traits.is_random:
        return
    # This capacity is the same on every rank, and compiled on most.
    shape = cut.fewest_rows, cut.part(cut.by_rank[0][0]).layout.capacity
    groups = samples.candidates(cut, 0)
    _check_sizes(call, traits, min(groups), shape)
    if fitting := samples.chosen(groups, *shape):
        _check_gradients(call, traits, Sample(cut, fitting, *shape))


def _check_sizes(call: UpdateCall, traits: Traits, group: Group, shape: tuple[int, int]) -> None:
    rows, capacity = call.programs.probe_shapes[_shape_key(call)]
    if group.tokens > min(capacity, shape[1]) or len(group.rows) > rows:
        return
    small = probe(call, call.cut.part_of(filled_up(group.rows, rows), capacity), 0.0).both
    real = call.add(zeros_like(call.params), call.cut.part(group.rows, shape[1])).both
    first, second = (total / (count or 1) for total, count in (small.tolist(), real.tolist()))
    allowed = _IN_OTHER_SHAPES[traits.is_narrow] * (abs(first) + abs(second) + 1)
    if abs(first - second) > allowed:
        raise ValueError(
            f"fn depends on the size of a micro-batch: rows {group.rows} have the mean loss "
            f"{first:.7g} among {rows} rows and {capacity} slots, but {second:.7g} among "
            f"{shape[0]} rows and {shape[1]} slots. Return a sum, and divide by no size."
        )


def _check_gradients(call: UpdateCall, traits: Traits, sample: Sample) -> None:
    """A term may have no value and yet a gradient, as after `stop_gradient`."""

    def differs(together: MicroBatch[Array], *apart: MicroBatch[Array]) -> bool:
        totals = zeros_like(call.params)
        norms = []
        for part, sign in zip((*apart, together), (1, 1, -1), strict=True):
            totals = call.add(totals, part, (0, sample.tokens), sign).totals
            norms.append(np.linalg.norm(np.asarray(norms_of(totals))))
        return bool(norms[2] > _OF_GRADIENTS[traits.is_narrow] * (norms[0] + norms[1]))

    if differs(sample.together(), sample.first(), sample.second()) and differs(*sample.aligned()):
        raise ValueError(
            f"fn couples the rows of a micro-batch: rows {sample.first_rows} and "
            f"{sample.second_rows} give other gradients together than apart. {_ADVICE}"
        )
