"""What is compiled for one loss, and kept for as long as that loss lives."""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, ArrayLike, PyTree

from jaxpack._core.arrays import is_traced
from jaxpack._core.micro_batches import Cut, MicroBatch, has_axes_first
from jaxpack._core.runtime.compiling import warn_if_many
from jaxpack._core.sizes import power_of_two
from jaxpack._jax.accumulation import jaxprs, meetings
from jaxpack._jax.micro_batches import BACKEND
from jaxpack._jax.planner import plan
from jaxpack._jax.prefixes import plan_shared
from jaxpack._jax.unpacked import unpacked

Loss = Callable[..., tuple[Any, Any]]
STATE_KEY = "_overwrite_with_gradient"
"""The collection in which Flax returns the new scales of float8 layers, in place of gradients."""
_MOST_COEFFICIENTS = 16
"""A parameter with no more entries than this may be the weight of a term of the loss."""
_ENTRIES_AT_ONCE = 2**22


class LossInputs(NamedTuple):
    """The arguments of the loss, for one micro-batch."""

    params: PyTree
    rows: PyTree
    layout: Any
    constants: tuple[PyTree, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A result of `jit` that was known while tracing."""

    value: Any


class Added(NamedTuple):
    totals: PyTree
    both: Array
    """The sum and the count."""
    aux: PyTree
    is_count_learned: Static


class Probed(NamedTuple):
    both: Array
    traits: jaxprs.Traits


class Programs:
    """Each compiles once for each shape. None holds the loss, which would keep it alive."""

    def __init__(self, find: Callable[[], Any], has_aux: bool) -> None:
        self._find = find
        self.has_aux = has_aux
        self.add = jax.jit(self._add, donate_argnums=0)
        self.forward = jax.jit(self._forward, static_argnums=1)
        self.probe = jax.jit(self._probe)
        self.count = jax.jit(self._count, static_argnums=0)
        self.probe_shapes: dict[Hashable, tuple[int, int]] = {}
        self.rows: dict[Hashable, meetings.Rows] = {}
        self.checked: dict[Hashable, bool] = {}
        """The kinds of call that have passed every check, and whether their count is learned."""
        self.rounding: Any = 0.0
        """The largest difference since the last full check that proved to be rounding, by token."""
        self.calls = itertools.count(1)

    def run(self, inputs: LossInputs) -> tuple[Array, Array, PyTree]:
        result = self._find()(inputs.params, inputs.rows, inputs.layout, *inputs.constants)
        pair, aux = result if self.has_aux and _is_pair(result) else (result, None)
        is_scalars = _is_pair(pair) and all(not isinstance(x, dict | tuple | list) for x in pair)
        if not is_scalars or any(np.shape(x) != () for x in pair):
            form = "((sum, count), aux)" if self.has_aux else "(sum, count), or set has_aux=True"
            raise TypeError(
                "fn must return two scalars, the sum of its losses and their count, but returns "
                f"the shapes {jax.tree.map(np.shape, result)}. Return {form}."
            )
        total, count = (jnp.asarray(x, wide(pair[0])) for x in pair)
        return total, count, jax.tree.map(_widened, aux)

    def _add(self, totals: PyTree, inputs: LossInputs, whole: Array, sign: ArrayLike) -> Added:
        """Adds `sign` times the gradient of `sum - mean * count`, with the whole batch's mean.

        `whole` is that batch's sum and count, or zeros if they are not yet known.
        """
        is_learned: list[bool] = []

        def scaled(params: PyTree) -> tuple[Array, Any]:
            total, count, aux = self.run(inputs._replace(params=params))
            both = jnp.stack([total, count])
            # The gradient of the sum itself could overflow float16.
            by = divisor(jnp.where(whole[1] == 0, jax.lax.stop_gradient(count), whole[1]))
            excess = total - whole[0] / by * _noting_gradient(is_learned.append)(count)
            return excess / by, (both, by, aux)

        gradients, (both, by, aux) = jax.grad(scaled, has_aux=True)(inputs.params)

        def added(path: Any, total: Array, gradient: Array) -> Array:
            gradient = gradient.astype(total.dtype)
            if is_state(path):
                return jnp.maximum(total, gradient)
            return total + gradient * (sign * by).astype(total.dtype)

        totals = jax.tree.map_with_path(added, totals, gradients)
        return Added(totals, both, aux, Static(any(is_learned)))

    def _forward(self, inputs: LossInputs, with_sum: bool) -> Array:
        total, count, _ = self.run(inputs)
        return jnp.stack([total if with_sum else jnp.zeros_like(total), count])

    def _probe(self, inputs: LossInputs, nudge: ArrayLike) -> Probed:
        """The sum and the count without randomness, and with `nudge` for coefficients of 0."""

        def nudged(x: Array) -> Array:
            is_small = x.size <= _MOST_COEFFICIENTS
            return jnp.where(x == 0, jnp.asarray(nudge).astype(x.dtype), x) if is_small else x

        given = inputs._replace(params=jax.tree.map(nudged, inputs.params))
        closed = jax.make_jaxpr(lambda: jnp.stack(self.run(given)[:2]))()
        traits = jaxprs.traits_of(closed)
        (both,) = jaxpr_as_fun(jaxprs.without_randomness(closed) if traits.is_random else closed)()
        return Probed(both, traits)

    def follow_rows(self, inputs: LossInputs, unit: int) -> meetings.Rows:
        """How the sum and the count depend on the rows, for any number of groups of this size."""
        groups, slots = jax.export.symbolic_shape("groups, slots")
        grid = inputs.layout.batch, inputs.layout.seq_len

        def by_row(path: Any, x: Array) -> Any:
            axis = int(has_axes_first(path, x.shape, grid))
            shape = [unit * groups if at == axis else size for at, size in enumerate(x.shape)]
            return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)

        layout = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((slots,) * x.ndim, x.dtype), inputs.layout
        )
        layout = dataclasses.replace(layout, batch=unit * groups, capacity=slots)
        symbolic = inputs._replace(rows=jax.tree.map_with_path(by_row, inputs.rows), layout=layout)
        try:
            with unpacked(True):
                closed = jax.make_jaxpr(lambda inputs: self.run(inputs)[:2])(symbolic)
        except Exception:
            # Any code may need true sizes. A fault of its own shows again when the update runs.
            return meetings.Rows.UNKNOWN
        given = jax.tree.map(lambda _: meetings.Rows.APART, symbolic)
        given = given._replace(layout=jax.tree.map(lambda _: meetings.Rows.UNKNOWN, layout))
        return max(meetings.follow(closed, jax.tree.leaves(given)))

    def _count(self, capacity: int, table: Array, source: Any, inputs: LossInputs) -> Array | None:
        """The count of many micro-batches at once, or None if that would have to run the model.

        Each row of `table` lists the rows of one, and `inputs.rows` is the whole batch. Whatever
        the count does not need is dropped, and mostly that includes the layouts.
        """
        real, ids, padding = source

        def count(rows: Array) -> Array:
            mask = real[rows] & (rows >= 0)[:, None]
            options: dict[str, Any] = {"capacity": capacity, "check": False}
            layout = (
                plan(mask, **options) if ids is None else plan_shared(ids[rows], mask, **options)
            )
            taken = MicroBatch(rows, layout, len(real), padding, BACKEND).take(inputs.rows)
            with unpacked(True):
                return self.run(inputs._replace(rows=taken, layout=layout))[1]

        needed = jaxprs.only_for_results(jax.make_jaxpr(count)(table[0]))
        if jaxprs.has_products(needed):
            return None
        at_once = min(power_of_two(_ENTRIES_AT_ONCE // jaxprs.largest_array(needed)), len(table))
        (counts,) = jax.lax.map(jaxpr_as_fun(needed), table, batch_size=at_once)
        return jnp.stack([0, counts.sum()])


_KEPT: dict[Hashable, Programs] = {}
_made = itertools.count(1)


def programs_of(fn: Loss, has_aux: bool) -> Programs:
    """A method is a new object each time that it is looked up, so its programs go by its owner."""
    is_method = inspect.ismethod(fn)
    owner = fn.__self__ if is_method else fn  # type: ignore[attr-defined]
    key = id(owner), fn.__func__ if is_method else None, has_aux  # type: ignore[attr-defined]
    if key in _KEPT:
        return _KEPT[key]
    advice = "Define its function once, and pass what changes as an argument."
    warn_if_many(next(_made), "accumulate", advice)
    try:
        find = weakref.WeakMethod(fn) if is_method else weakref.ref(fn)
    except TypeError:
        return Programs(lambda: fn, has_aux)
    weakref.finalize(owner, _KEPT.pop, key)
    return _KEPT.setdefault(key, Programs(find, has_aux))


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _noting_gradient(note: Callable[[bool], None]) -> Callable[[Array], Array]:
    """The identity. When it is differentiated, it tells `note` if its input has a tangent."""

    def rule(primals: Any, tangents: Any) -> Any:
        note(not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero))
        return primals[0], tangents[0]

    identity: Any = jax.custom_jvp(lambda x: x)
    identity.defjvp(rule, symbolic_zeros=True)
    return identity


def is_state(path: Any) -> bool:
    return any(getattr(step, "key", None) == STATE_KEY for step in path)


def wide(x: Any) -> np.dtype:
    dtype = jnp.result_type(x)
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 4
    return dtype if is_wide else np.dtype(np.float32)


def _widened(x: Any) -> Array:
    """In a dtype that can hold the sum of many."""
    dtype = jnp.result_type(x)
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.asarray(x, wide(x))
    return jnp.asarray(x, dtype if dtype.itemsize >= 4 else np.int32)


def divisor(count: Array) -> Array:
    return jnp.where(count == 0, 1, count)


def zeros_like(params: PyTree) -> PyTree:
    """Wide, and sharded as `params` are, which the compiler would not infer for a constant."""

    def sharding(x: object) -> jax.sharding.Sharding | None:
        return x.sharding if isinstance(x, jax.Array) and not is_traced(x) and x.committed else None

    return jax.jit(_wide_zeros, out_shardings=jax.tree.map(sharding, params))(params)


def _wide_zeros(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, wide(x)), params)


_jitted_take = jax.jit(MicroBatch.take)


class UpdateCall(NamedTuple):
    """One update: a loss, a batch and its cut, and the other arguments."""

    programs: Programs
    cut: Cut
    rank: int
    params: PyTree
    batch: PyTree
    constants: tuple[PyTree, ...]

    def inputs(self, part: MicroBatch[Array]) -> LossInputs:
        is_on_host = any(isinstance(x, np.ndarray) for x in jax.tree.leaves(self.batch))
        rows = part.take(self.batch) if is_on_host else _jitted_take(part, self.batch)
        return LossInputs(self.params, rows, part.layout, self.constants)

    def add(
        self, totals: PyTree, part: MicroBatch[Array], whole: Any = (0, 0), sign: int = 1
    ) -> Added:
        dtype = jax.dtypes.canonicalize_dtype(float)
        given = jnp.asarray(whole, dtype) if is_traced(whole) else np.asarray(whole, dtype)
        return self.programs.add(totals, self.inputs(part), given, np.float32(sign))
