"""Counting a function's operations. XLA's own count takes each loop's body once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxpack._core.runtime import compat
from jaxpack._transform import meshes, rules
from jaxpack._transform.graph import holds
from jaxpack._transform.rules import Across

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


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
    name = equation.primitive.name
    params = equation.params
    rule = rules.RULES.get(name)
    shapes = [getattr(var.aval, "shape", ()) for var in equation.invars]
    size = sum(math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
    if name == "dot_general":
        return 2 * size * math.prod(shapes[0][a] for a in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return (
            2 * size * math.prod(shapes[1]) / max(shapes[1][params["dimension_numbers"][1][0]], 1)
        )
    if rule is None:
        inner = sum(of_equation(x) for jaxpr in jaxprs_in_params(params) for x in jaxpr.eqns)
        return inner * (params["length"] if name == "scan" else 1)
    is_free = rule.across is Across.MOVES or name in rules.SAME.split()
    return 0 if is_free else max(size, *map(math.prod, shapes))


def _call(closed: Any, *inputs: Any) -> tuple[list[Any], Any]:
    return _run(getattr(closed, "jaxpr", closed), [*getattr(closed, "consts", ()), *inputs])


def _run(jaxpr: Any, given: Sequence[Any]) -> tuple[list[Any], Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))
    fixed = 0.0
    counts = []

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        inputs = list(map(read, equation.invars))
        with equation.ctx.manager:
            if primitive.name in (*CALLS, "scan", "while", "cond") and holds(
                equation, "while", "cond"
            ):
                outputs, more = _through(primitive.name, equation.params, inputs)
                counts.append(more)
            elif equation.outvars:
                found = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
                outputs = found if primitive.multiple_results else [found]
                fixed += of_equation(equation)
            else:
                outputs = []
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars)), sum(_on_this_mesh(x) for x in counts) + jnp.float32(
        fixed
    )


def _on_this_mesh(count: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    return count if mesh.empty else meshes.moved_to(mesh, count)


def _through(name: str, params: dict[str, Any], inputs: list[Any]) -> tuple[list[Any], Any]:
    if name in CALLS:
        return _call(params[CALLS[name]], *inputs)
    if name == "cond":
        branches = [lambda each=each: _call(each, *inputs[1:]) for each in params["branches"]]
        return lax.switch(inputs[0], branches)
    if name == "scan":
        fixed, carried = compat.scan_counts(params)

        def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], Any]:
            outputs, count = _call(params["jaxpr"], *inputs[:fixed], *carry, *sliced)
            return outputs[:carried], (outputs[carried:], count)

        first, sliced = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        carry, (stacked, counts) = lax.scan(
            step, first, sliced, params["length"], params["reverse"]
        )
        return carry + stacked, counts.sum()
    of_test = params["cond_nconsts"]
    fixed = of_test + params["body_nconsts"]

    def repeat(state: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        carry, count = _call(params["body_jaxpr"], *inputs[of_test:fixed], *state[0])
        return carry, state[1] + count

    return lax.while_loop(
        lambda state: jnp.any(_call(params["cond_jaxpr"], *inputs[:of_test], *state[0])[0][0]),
        repeat,
        (inputs[fixed:], jnp.float32(0)),
    )
