"""Counting a function's operations. XLA's own count takes each loop's body once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxpack._core.runtime import compat
from jaxpack._transform.rules import holds, listed_for
from jaxpack._transform.rules.calls import Branch, Call, Counted, While
from jaxpack._transform.rules.collectives import OnShards
from jaxpack._transform.run import meshes


def count_flops(fn: Callable[..., Any], *args: Any) -> float:
    """Two for each term of a product, and one for each entry of other arithmetic.

    Of `fn` itself, only what decides its loops and branches is computed.
    """

    def count(*args: Any) -> Any:
        closed = jax.make_jaxpr(lambda: jax.tree.leaves(fn(*args)))()
        jaxpr, constants = compat.without_dead_code(closed)
        return _run(jaxpr, constants)[1]

    return float(jax.jit(count)(*args))


def of_equation(equation: JaxprEqn) -> float:
    """A loop whose rounds are not known counts once."""
    rule = listed_for(equation)
    if (known := rule.flops(equation)) is not None:
        return known
    inner = sum(of_equation(x) for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return inner * rule.rounds(equation.params)


def _count(closed: Any, *inputs: Any) -> Counted:
    return _run(getattr(closed, "jaxpr", closed), [*getattr(closed, "consts", ()), *inputs])


def _run(jaxpr: Any, given: list[Any]) -> Counted:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))
    mesh = jax.sharding.get_abstract_mesh()
    fixed = 0.0
    counts = []

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for equation in (x for x in jaxpr.eqns if x.outvars):
        primitive = equation.primitive
        rule = listed_for(equation)
        operands = list(map(read, equation.invars))
        with equation.ctx.manager:
            # If the next layer read a counting loop's outputs, XLA would run deep models.
            found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            outputs = found if primitive.multiple_results else [found]
            is_decided = not issubclass(rule, OnShards) and holds(equation, (While, Branch))
            if issubclass(rule, Call) and is_decided:
                more = rule.counted(equation.params, operands, _count)[1]
                counts.append(more if mesh.empty else meshes.moved_to(mesh, more))
            else:
                fixed += of_equation(equation)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars)), sum(counts, jnp.float32(fixed))
