"""Checks on values, written once for concrete and traced arrays.

A check is a generator over arrays that yields `(is_faulty, message)` pairs, where `message` is
called only on concrete values.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxpack._arrays import is_traced

Faults = Iterator[tuple[Any, Callable[[], str]]]
Check = Callable[..., Faults]


def raise_first(faults: Faults) -> None:
    for is_faulty, message in faults:
        if is_faulty:
            raise ValueError(message())


def verify(check: Check, *arrays: Any) -> Any:
    """Raise the first fault of `check(*arrays)`: now if they are concrete, else at run time.

    Returns an int32 zero. Add it to something that the result depends on: that keeps the check in
    the compiled program, and runs it before anything is written.
    """
    if not is_traced(*arrays):
        return _on_host(check, *arrays)
    arrays = tuple(lax.stop_gradient(jnp.asarray(array)) for array in arrays)
    flags = (is_faulty for is_faulty, _ in check(*arrays))
    return _stop_p.bind(functools.reduce(jnp.logical_or, flags), *arrays, check=check)


def _on_host(check: Check, *arrays: Any) -> np.int32:
    raise_first(check(*map(np.asarray, arrays)))
    return np.int32(0)


def _stop(is_faulty: jax.Array, *arrays: jax.Array, check: Check) -> jax.Array:
    # A pure callback keeps jit's fast dispatch, which a callback with effects would lose.
    def report() -> jax.Array:
        zero = jax.ShapeDtypeStruct((), jnp.int32)
        return jax.pure_callback(functools.partial(_on_host, check), zero, *arrays)

    return lax.cond(is_faulty, report, lambda: jnp.int32(0))


def _lower(ctx: Any, *operands: Any, check: Check) -> Any:
    # Only here is the number of devices known, whichever way the program was sharded.
    context = ctx.module_context.axis_context
    devices = context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)
    if devices > 1:
        raise ValueError(
            f"check=True cannot run in a program on {devices} devices: a fault on one would leave "
            "the others waiting for it. Check before the step, on concrete arrays, and pass "
            "check=False inside it; an unchecked plan counts lost tokens in layout.overflow."
        )
    lowering = mlir.lower_fun(functools.partial(_stop, check=check), multiple_results=False)
    return lowering(ctx, *operands)


def _batch(operands: Any, axes: Any, *, check: Check) -> tuple[jax.Array, None]:
    """Pass on the first faulty lane alone: a batched `cond` would run its callback every time."""
    lane = 0 if axes[0] is None else jnp.argmax(operands[0])
    chosen = [
        operand if axis is None else lax.dynamic_index_in_dim(operand, lane, axis, keepdims=False)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return _stop_p.bind(*chosen, check=check), None


_stop_p = Primitive("jaxpack_check")
_stop_p.def_impl(lambda _, *arrays, check: jnp.asarray(_on_host(check, *arrays)))
_stop_p.def_abstract_eval(
    lambda is_faulty, *_, check: is_faulty.update(dtype=np.dtype(np.int32), weak_type=False)
)
mlir.register_lowering(_stop_p, _lower)
batching.primitive_batchers[_stop_p] = _batch
