"""Running a check on values: now if they are concrete, and at run time if they are traced."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.checks import Faults, raise_first
from jaxpack._core.runtime import compat
from jaxpack._jax.explicit import across_shards


def verify(check: Callable[..., Faults], *arrays: ArrayLike, refusal: str | None = None) -> None:
    """Raise the first fault of `check(*arrays)`: now if they are concrete, else at run time.

    A program that cannot stop at run time is refused when it is compiled. `refusal` replaces the
    message, for a caller that has no `check=False`.
    """

    def on_host(*arrays: ArrayLike) -> None:
        raise_first(check(*map(np.asarray, arrays)))

    if not is_traced(*arrays):
        return on_host(*arrays)
    evidence = [lax.stop_gradient(jnp.asarray(array)) for array in arrays]
    if not (flags := [is_faulty for is_faulty, _ in check(*evidence)]):
        return None
    any_fault, *evidence = _check_p.bind(jnp.stack(flags).any(), *evidence, refusal=refusal)
    # A pure callback would dispatch faster, but jit may drop it, and reports it as another error.
    lax.cond(any_fault, lambda: jax.debug.callback(on_host, *evidence), lambda: None)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, refusal: str | None
) -> Sequence[mlir.ir.Value]:
    # Only here is the number of devices known, whichever way the program was sharded.
    if (devices := compat.device_count(ctx)) > 1:
        raise ValueError(
            refusal
            or f"check=True cannot run in a program on {devices} devices: a fault on one would "
            "leave the others waiting for it. Check before the step, on concrete arrays, and pass "
            "check=False inside it; an unchecked plan counts lost tokens in layout.overflow."
        )
    if compat.is_exported(ctx):
        raise ValueError(
            refusal
            or "check=True cannot run in an exported program, which cannot call back into Python. "
            "Check before the call, on concrete arrays, and pass check=False inside it."
        )
    return operands


def _batch(
    operands: Sequence[AnyArray], axes: Sequence[int | None], refusal: str | None
) -> tuple[Sequence[Array], list[None]]:
    """Pass on the first faulty lane alone: a batched `cond` would run its callback every time."""
    lane = 0 if axes[0] is None else jnp.argmax(operands[0])

    def in_lane(operand: AnyArray, axis: int) -> Array:
        take = functools.partial(lax.dynamic_index_in_dim, axis=axis, keepdims=False)
        return across_shards(take, (operand, lane), axis, kept=0)

    chosen = [
        operand if axis is None else in_lane(operand, axis)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return _check_p.bind(*chosen, refusal=refusal), [None] * len(chosen)


# The identity on a fault's flag and its evidence, but for the two rules above.
_check_p = Primitive("jaxpack_check")
_check_p.multiple_results = True
_check_p.def_impl(lambda *operands, refusal: operands)
_check_p.def_abstract_eval(lambda *operands, refusal: operands)
mlir.register_lowering(_check_p, _lower)
batching.primitive_batchers[_check_p] = _batch
