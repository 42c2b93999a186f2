"""All that `packed` knows of JAX's primitives. One with no rule runs on the padded grid."""

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxpack._transform.rules import (
    calls,
    collectives,
    elementwise,
    indexing,
    kernels,
    products,
    reductions,
    shapes,
)
from jaxpack._transform.rules.rule import RULES
from jaxpack._transform.trace.graph import Op

__all__ = [
    "RULES",
    "calls",
    "collectives",
    "elementwise",
    "indexing",
    "kernels",
    "products",
    "reductions",
    "shapes",
]


def name_of(equation: JaxprEqn) -> str:
    """For messages, and for the table of rules. No pass decides by it."""
    return equation.primitive.name


def listed_for(equation: JaxprEqn) -> type[Op]:
    rule = RULES.get(name_of(equation), Op)
    is_fused = issubclass(rule, calls.CustomVjp) and kernels.FusedAttention.recognises(equation)
    return kernels.FusedAttention if is_fused else rule


def rule_for(equation: JaxprEqn) -> type[Op]:
    rule = listed_for(equation)
    return rule if rule.applies(equation) else Op


def holds(equation: JaxprEqn, kind: type | tuple[type, ...]) -> bool:
    """Whether its rule is of this kind, or that of an equation inside it."""
    inner = (x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return issubclass(listed_for(equation), kind) or any(holds(x, kind) for x in inner)
