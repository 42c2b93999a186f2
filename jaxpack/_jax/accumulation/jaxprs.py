"""Reading and simplifying a traced loss. Nothing here follows its rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    DropVar,
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxprs_in_params,
    primitives,
)
from jax.interpreters import mlir

from jaxpack._core.runtime import compat

_PRODUCTS = (primitives.dot_general_p, primitives.conv_general_dilated_p)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Traits:
    is_random: bool
    is_narrow: bool
    """It computes in less than float32, as products on an accelerator do by default."""
    sum_epsilon: float
    """That of the narrowest dtype in which it holds a sum over rows."""


def traits_of(closed: ClosedJaxpr) -> Traits:
    equations = list(_equations(closed.jaxpr))
    narrowest = max((_epsilon(x) for each in equations for x in each.outvars), default=0.0)
    return Traits(
        is_random=any(each.primitive is primitives.random_bits_p for each in equations),
        is_narrow=narrowest > float(np.finfo(np.float32).eps) or jax.default_backend() != "cpu",
        sum_epsilon=max(map(_epsilon, _sums_over_rows(equations)), default=0.0),
    )


def has_products(closed: ClosedJaxpr) -> bool:
    return any(each.primitive in _PRODUCTS for each in _equations(closed.jaxpr))


def largest_array(closed: ClosedJaxpr) -> int:
    """How many entries the largest array has that it makes."""
    made = (x.aval for each in _equations(closed.jaxpr) for x in each.outvars)
    return max((getattr(aval, "size", 1) for aval in made), default=1)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those inside calls and loops too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _epsilon(variable: Any) -> float:
    dtype = getattr(variable.aval, "dtype", bool)
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _sums_over_rows(equations: Sequence[Any]) -> list[Any]:
    """Scalars made of arrays, sums along a first axis, and what follows from them by entry."""
    found: dict[int, Any] = {}
    for equation in equations:
        inputs = [x for x in equation.invars if _epsilon(x)]
        is_sum = equation.primitive is primitives.reduce_sum_p and 0 in equation.params["axes"]
        for result in filter(_epsilon, equation.outvars):
            size = result.aval.size
            is_total = size == 1 and any(x.aval.size > 1 for x in inputs)
            if is_sum or is_total or any(id(x) in found and x.aval.size == size for x in inputs):
                found[id(result)] = result
    return list(found.values())


def _rewritten(value: Any, change: Callable[[JaxprEqn], JaxprEqn | None]) -> Any:
    """Each equation as `change` gives it, or left out for None. A `while` loop stays as it is."""
    if isinstance(value, ClosedJaxpr) and not isinstance(value, Jaxpr):
        return ClosedJaxpr(_rewritten(value.jaxpr, change), value.consts)
    if type(value) is tuple:
        return tuple(_rewritten(item, change) for item in value)
    if not isinstance(value, Jaxpr):
        return value

    def within(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is primitives.while_p:
            return equation
        return equation.replace(
            params={k: _rewritten(x, change) for k, x in equation.params.items()}
        )

    return value.replace(eqns=[within(x) for x in map(change, value.eqns) if x is not None])


def only_for_results(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Without what no result needs. That includes checks and prints, which `jit` would keep."""

    def if_needed(equation: JaxprEqn) -> JaxprEqn | None:
        may_write = any(not isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars)
        is_unused = all(isinstance(x, DropVar) for x in equation.outvars)
        return None if is_unused and not may_write else equation

    jaxpr, constants = compat.without_dead_code(_rewritten(closed, if_needed))
    return ClosedJaxpr(jaxpr, constants)


def without_randomness(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Every uniform number becomes 1/16, so dropout keeps all of a row, wherever that lies.

    A `while` loop still draws, since one that draws until it succeeds would never end.
    """

    def fixed(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is not primitives.random_bits_p:
            return equation
        like = equation.outvars[0].aval
        return equation.replace(primitive=_fixed_bits_p, invars=[], params={"like": like})

    return _rewritten(closed, fixed)


def _fixed_bits(*, like: Any) -> jax.Array:
    return jnp.full(like.shape, np.iinfo(like.dtype).max // 16, like.dtype)


_fixed_bits_p = Primitive("jaxpack_fixed_bits")
_fixed_bits_p.def_impl(_fixed_bits)
_fixed_bits_p.def_abstract_eval(lambda *, like: like)
mlir.register_lowering(_fixed_bits_p, mlir.lower_fun(_fixed_bits, multiple_results=False))
