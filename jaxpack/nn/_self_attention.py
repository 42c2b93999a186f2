"""Refusing cross-attention under a `SegmentMask` that has no `key_segment_ids`.

Another packed buffer has its own boundaries, even if it is as long as the queries'.
"""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from jaxpack._core import compat
from jaxpack._core.arrays import AnyArray, is_traced

_INSTEAD = (
    "For cross-attention, give the mask key_segment_ids: those of the keys' buffer, or the "
    "segment_ids again if both are packed alike."
)


def checked_query(query: Array) -> Array:
    """`query`, if the calling layer made it and its keys from equal arrays.

    Where a program cannot stop, on several devices or after an export, a fault makes it NaN.
    """
    inputs = compat.inputs_of_calling_layer()
    if inputs is None or inputs[0] is inputs[1]:
        return query
    are_equal = jnp.array_equal(*inputs, equal_nan=True)
    if not is_traced(are_equal):
        _refuse_unless(are_equal)
        return query
    return jnp.where(_guard_p.bind(are_equal), query, jnp.nan)


def _refuse_unless(are_equal: AnyArray) -> AnyArray:
    if not are_equal.all():
        raise ValueError(
            "this SegmentMask describes only the queries' buffer, but the layer takes its keys "
            f"from another array. {_INSTEAD}"
        )
    return are_equal


def _lower(ctx: mlir.LoweringRuleContext, operand: mlir.ir.Value) -> Sequence[mlir.ir.Value]:
    if compat.device_count(ctx) > 1 or compat.is_exported(ctx):
        warnings.warn(
            "a layer under a SegmentMask has two arrays for its queries and keys, and gives NaN if "
            f"they differ. If they are the same, pass only the first. {_INSTEAD}",
            stacklevel=2,
        )
        return [operand]

    def stop(flags: Array) -> Array:
        return jax.pure_callback(_refuse_unless, flags, flags)

    checked = mlir.lower_fun(lambda flags: [lax.cond(flags.all(), jnp.asarray, stop, flags)])
    return checked(ctx, operand)


# The identity on the flags. Only its lowering knows whether the program can call the host.
_guard_p = Primitive("jaxpack_self_attention")
_guard_p.def_impl(_refuse_unless)
_guard_p.def_abstract_eval(lambda flags: flags)
mlir.register_lowering(_guard_p, _lower)
batching.defvectorized(_guard_p)
