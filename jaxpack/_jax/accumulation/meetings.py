"""Where the rows of a loss meet, read from a trace in which their number is a symbol.

The symbol marks the axis of the rows in every shape, so it is enough to look at one equation at a
time. Nothing is refused here. A loss whose rows stay apart is only spared the trials on real rows.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jaxpack._core.runtime import compat

Equation = Any
"""A `JaxprEqn`, whose annotations give its variables no shape."""


class Rows(enum.IntEnum):
    """How an array depends on the rows. The last that holds for any of its terms counts."""

    APART = 0
    """Each group's entries come from that group alone. Without such an axis, it reads no row."""
    SUMMED = 1
    """It is a sum over the groups, up to factors and terms that read no row."""
    RATIO = 2
    """It is a scalar made of products and quotients of such sums, as a mean times its count is."""
    MET = 3
    """It is another function of several rows."""
    UNKNOWN = 4
    """Rows are moved, or go through something that has no rule here."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BY_ENTRY = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp complex conj convert_element_type copy cos cosh digamma div eq
    erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg nextafter not or pow random_bits real reduce_precision rem
    round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square squeeze stack stop_gradient sub tan tanh transpose xor
""")
"""These may also move or add axes, but they do nothing along one that they keep."""
_LINEAR = _names("""
    add add_any broadcast_in_dim concatenate copy name neg reduce_sum reshape sharding_constraint
    slice split squeeze stack stop_gradient sub transpose unstack
""")
_OF_RATIOS = _LINEAR | _names("convert_element_type div mul select_n")
_GUARDS = _names("eq ge gt le lt max ne")
"""What keeps a count from being 0. On a mean it would be a threshold, which few samples cross."""
_REDUCTIONS = _names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod")
_ALONG = {
    **dict.fromkeys([*_REDUCTIONS, "reduce_sum"], "axes"),
    **dict.fromkeys(
        _names("cumlogsumexp cummax cummin cumprod cumsum split top_k unstack"), "axis"
    ),
    **dict.fromkeys(["concatenate", "iota", "sort"], "dimension"),
    "rev": "dimensions",
}
"""The parameter that names the axes along which each of these acts."""
_CALLS = _names("checkpoint closed_call custom_jvp_call jit remat2")
"""`custom_vjp_call` is not among them, since the trace does not show its backward pass."""


def follow(jaxpr: Any, given: Sequence[Rows]) -> list[Rows]:
    """How each result depends on the rows, given how each argument does."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(variables: Sequence[Any]) -> list[Rows]:
        return [
            Rows.APART if isinstance(x, Literal) else known.get(x, Rows.APART) for x in variables
        ]

    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    for equation in jaxpr.eqns:
        found = read(equation.invars)
        results = found[:1] if _is_strided(equation, makers) else _results(equation, found)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_strided(equation: Equation, makers: dict[Any, Equation]) -> bool:
    """Whether it takes the same rows of each group. JAX writes `x[1::2]` as `x[1 + 2 * iota]`."""
    if equation.primitive.name != "gather":
        return False
    operand, indices = equation.invars
    literals = []
    for name in ("broadcast_in_dim", "add", "mul", "iota"):
        maker = None if isinstance(indices, Literal) else makers.get(indices)
        if maker is None or maker.primitive.name != name:
            return False
        literals += [x.val for x in maker.invars[:1] if isinstance(x, Literal)]
        indices = maker.invars[-1] if maker.invars else maker.outvars[0]
    if len(literals) != 2 or indices.aval.ndim != 1 or _row_axes(operand) != [0]:
        return False
    start, stride = map(int, literals)
    is_by_group = 0 <= start < stride and stride * indices.aval.size == operand.aval.shape[0]
    return is_by_group and equation.params["dimension_numbers"].start_index_map == (0,)


def _results(equation: Equation, given: list[Rows]) -> list[Rows]:
    name, params = equation.primitive.name, equation.params
    inner = list(jaxprs_in_params(params))
    if name in _CALLS:
        return follow(inner[0], given)
    if name == "cond":
        choice = Rows.APART if given[0] is Rows.APART else max(given[0], Rows.MET)
        by_branch = [follow(branch, given[1:]) for branch in inner]
        return [max(choice, *each) for each in zip(*by_branch, strict=True)]
    if name == "scan" and not jax.export.is_symbolic_dim(params["length"]):
        return _scanned(equation, inner[0], given)
    is_opaque = bool(inner) and not name.startswith("scatter")
    return [Rows.UNKNOWN if is_opaque else _result(equation, given)] * len(equation.outvars)


def _scanned(equation: Equation, body: Any, given: list[Rows]) -> list[Rows]:
    constants, carried = compat.scan_counts(equation.params)
    carry = slice(constants, constants + carried)
    while True:
        found = follow(body, given)
        joined = list(map(max, given[carry], found))
        if joined == given[carry]:
            return joined + found[len(joined) :]
        given[carry] = joined


def _result(equation: Equation, given: list[Rows]) -> Rows:
    name = equation.primitive.name
    variables = [*equation.invars, *equation.outvars]
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in variables):
        return Rows.UNKNOWN
    if all(jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key) for x in equation.outvars):
        # One key is as good as another, whichever row it came from.
        return Rows.APART
    worst = max(given, default=Rows.APART)
    if worst is Rows.UNKNOWN or name == "dim_as_value":
        return Rows.UNKNOWN
    if any(map(_row_axes, variables)):
        return max(_along_rows(equation), Rows.APART if worst is Rows.APART else Rows.MET)
    if worst is Rows.APART or (worst is Rows.SUMMED and _is_linear(equation, given)):
        return worst
    is_ratio = name in _OF_RATIOS or (worst is Rows.SUMMED and name in _GUARDS)
    is_scalar = all(x.aval.size == 1 for x in variables)
    return max(worst, Rows.RATIO if is_ratio and is_scalar else Rows.MET)


def _is_linear(equation: Equation, given: list[Rows]) -> bool:
    name = equation.primitive.name
    sums = [at for at, each in enumerate(given) if each is Rows.SUMMED]
    is_float = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
    if name in ("mul", "dot_general"):
        return len(sums) == 1
    if name in ("div", "convert_element_type"):
        return sums == [0] and is_float
    return name in _LINEAR or (name == "select_n" and 0 not in sums)


def _row_axes(variable: Any) -> list[int]:
    return [at for at, size in enumerate(variable.aval.shape) if jax.export.is_symbolic_dim(size)]


def _along_rows(equation: Equation) -> Rows:
    """What an equation does to rows that were apart."""
    name, params = equation.primitive.name, equation.params
    if any(len(_row_axes(x)) > 1 for x in (*equation.invars, *equation.outvars)):
        return Rows.MET
    if not all(map(_row_axes, equation.outvars)):
        if name in ("reduce_sum", "dot_general"):
            return Rows.SUMMED
        return Rows.MET if name in _REDUCTIONS else Rows.UNKNOWN
    (axis,) = _row_axes(equation.outvars[0])
    if name in _ALONG:
        acted_on = next((at for x in equation.invars for at in _row_axes(x)), axis)
        axes = params.get(_ALONG[name], acted_on)
        is_kept = acted_on not in (axes if isinstance(axes, tuple) else (axes,))
    else:
        is_kept = name in _BY_ENTRY or (name in _KEEPS and _KEEPS[name](equation, axis))
    return Rows.APART if is_kept else Rows.UNKNOWN


def _has_one_size(equation: Equation, _: int) -> bool:
    """A window that is as long as its axis can lie in one place only."""
    variables = [*equation.invars, *equation.outvars]
    return len({x.aval.shape[at] for x in variables for at in _row_axes(x)}) == 1


def _reshape(equation: Equation, axis: int) -> bool:
    """The groups must lead the new axis as they led the old: `(2 * n,)` may become `(n, 2)`."""
    (old,), (new,) = equation.invars, equation.outvars
    before = math.prod(old.aval.shape[: _row_axes(old)[0]]), math.prod(new.aval.shape[:axis])
    return before[0] == before[1] and equation.params["dimensions"] is None


def _update_slice(equation: Equation, axis: int) -> bool:
    return _row_axes(equation.invars[1]) == [axis] and _has_one_size(equation, axis)


def _gather(equation: Equation, axis: int) -> bool:
    """A table is looked up for each row, or each row is looked up in."""
    numbers = equation.params["dimension_numbers"]
    own, of_indices = map(_row_axes, equation.invars)
    if not own:
        return bool(of_indices)
    return own[0] in numbers.operand_batching_dims or (
        not of_indices and axis in numbers.offset_dims and _has_one_size(equation, axis)
    )


def _scatter(equation: Equation, axis: int) -> bool:
    numbers = equation.params["dimension_numbers"]
    _, of_indices, of_updates = map(_row_axes, equation.invars)
    is_window = not of_indices and any(at in numbers.update_window_dims for at in of_updates)
    return axis in numbers.operand_batching_dims or (is_window and _has_one_size(equation, axis))


def _dot(equation: Equation, _: int) -> bool:
    contracted, _batch = equation.params["dimension_numbers"]
    pairs = zip(equation.invars, contracted, strict=True)
    return not any(at in axes for x, axes in pairs for at in _row_axes(x))


def _convolution(equation: Equation, _: int) -> bool:
    batch = equation.params["dimension_numbers"].lhs_spec[0]
    is_plain = equation.params["batch_group_count"] == 1
    return is_plain and list(map(_row_axes, equation.invars)) == [[batch], []]


_KEEPS: dict[str, Callable[[Equation, int], bool]] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _has_one_size,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "pad": lambda equation, axis: equation.params["padding_config"][axis] == (0, 0, 0),
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _has_one_size,
}
"""Whether each of these keeps every group in its place, given the result's axis of rows."""
