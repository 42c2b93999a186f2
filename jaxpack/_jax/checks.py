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

from jaxpack._jax.arrays import is_traced

Faults = Iterator[tuple[Any, Callable[[], str]]]
Check = Callable[..., Faults]


def raise_first(faults: Faults) -> None:
    for is_faulty, message in faults:
        if is_faulty:
            raise ValueError(message())


def verify(check: Check, *arrays: Any) -> None:
    """Raise the first fault of `check(*arrays)`: now if they are concrete, else at run time."""

    def on_host(*arrays: Any) -> None:
        raise_first(check(*map(np.asarray, arrays)))

    if not is_traced(*arrays):
        return on_host(*arrays)
    evidence = [lax.stop_gradient(jnp.asarray(array)) for array in arrays]
    any_fault = functools.reduce(jnp.logical_or, (is_faulty for is_faulty, _ in check(*evidence)))
    any_fault, *evidence = _suspect_p.bind(any_fault, *evidence)
    # A pure callback would dispatch faster, but jit may drop it, and reports it as another error.
    lax.cond(any_fault, lambda: jax.debug.callback(on_host, *evidence), lambda: None)


def _lower(ctx: Any, *operands: Any) -> Any:
    # Only here is the number of devices known, whichever way the program was sharded.
    context = ctx.module_context.axis_context
    devices = context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)
    if devices > 1:
        raise ValueError(
            f"check=True cannot run in a program on {devices} devices: a fault on one would leave "
            "the others waiting for it. Check before the step, on concrete arrays, and pass "
            "check=False inside it; an unchecked plan counts lost tokens in layout.overflow."
        )
    return operands


def _batch(operands: Any, axes: Any) -> Any:
    """Pass on the first faulty lane alone: a batched `cond` would run its callback every time."""
    lane = 0 if axes[0] is None else jnp.argmax(operands[0])
    chosen = [
        operand if axis is None else lax.dynamic_index_in_dim(operand, lane, axis, keepdims=False)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return _suspect_p.bind(*chosen), [None] * len(chosen)


# The identity on a fault's flag and its evidence, but for the two rules above.
_suspect_p = Primitive("jaxpack_check")
_suspect_p.multiple_results = True
_suspect_p.def_impl(lambda *operands: operands)
_suspect_p.def_abstract_eval(lambda *operands: operands)
mlir.register_lowering(_suspect_p, _lower)
batching.primitive_batchers[_suspect_p] = _batch
