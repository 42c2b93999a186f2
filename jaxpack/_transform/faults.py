"""What is known of an entry at run time, and the error if a result is not the padded program's.

An entry's state is an integer: `ZERO`, `EXACT`, or above 0 if it may differ from the padded
program's. That number then names the operation that first read such an entry for a real token.
Earlier operations have higher numbers, so combining states is taking their maximum.
"""

import functools
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike

from jaxpack._core.runtime import compat
from jaxpack._transform.graph import Op

ZERO = -1
"""It is 0 in both programs, and stays so when whatever is differentiated changes."""
EXACT = 0
PADDING = 1
"""It lies on padding, and no real token has read it."""
OVERFLOW = 2**31 - 1

HIDING = 500.0
"""A score this far below its row's highest gets a weight of 0, whatever the padding adds."""


def reads_padding(op: Op) -> int:
    return OVERFLOW - 1 - 2 * op.number


def differs_between_rows(op: Op) -> int:
    return OVERFLOW - 2 - 2 * op.number


def line_of(op: Op) -> str:
    """The user's line, and the one in a library that it called, if the operation is there."""
    frames = [x for each in (op.equation, *op.callers) for x in compat.frames_of(each)]
    ours = tuple(f"{Path(path).parent}/" for path in (jax.__file__, __file__))
    frames = [x for x in frames if not x.file_name.startswith((*ours, "<frozen"))]
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    own = [x for x in frames if not x.file_name.startswith(installed)]
    lines = [f"{x.file_name}:{x.line_num} ({x.function_name})" for x in (*own[:1], *frames[:1])]
    return ", in ".join(dict.fromkeys(lines)) or "an unknown line"


def message_for(ops: Sequence[Op], code: int, *_: object) -> str:
    number, is_about_sharing = divmod(OVERFLOW - 1 - code, 2)
    where = f"{ops[number].name} at {line_of(ops[number])}" if code > PADDING else "a result"
    if is_about_sharing and code > PADDING:
        return (
            f"rows that share a token get different values for it from {where}, so it cannot be "
            "computed once. The model is not causal there, or the rows differ in an input, a "
            "position or their dropout. Plan with jaxpack.plan, or with ids that differ too."
        )
    return (
        f"the function's result depends on its padding, which packed does not compute: {where} "
        "reads it. Mask the padding there, or plan with a mask that includes those tokens."
    )


def guarded(tree: Any, message: Callable[..., str], code: ArrayLike, *details: ArrayLike) -> Any:
    """`tree`, if `code` is not above 0. Otherwise an error, or where none can be raised, NaN."""
    if isinstance(code, int) and code <= 0:
        return tree
    is_own_fault = _fault_p.bind(jnp.asarray(code), *details, message=message)

    def spoiled(x: Array) -> Array:
        # Under `shard_map`, a result that all devices share has the faults of them all.
        own, theirs = (jax.typeof(each).manual_axis_type.varying for each in (is_own_fault, x))
        is_faulty = lax.pmax(is_own_fault, tuple(own - theirs)) if own - theirs else is_own_fault
        if jnp.issubdtype(x.dtype, jnp.inexact):
            # A product, so that the gradients are spoiled too, and cannot drop the check.
            return x * jnp.where(is_faulty, np.nan, 1).astype(x.dtype)
        if jnp.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype)
            return jnp.where(is_faulty, np.array(limits.min or limits.max, x.dtype), x)
        return x & ~is_faulty if x.dtype == bool else x

    return jax.tree.map(spoiled, tree)


def _raise_if_faulty(code: Any, *details: Any, message: Callable[..., str]) -> np.ndarray:
    code, *numbers = np.broadcast_arrays(code, *details)
    if code.max(initial=0) > 0:
        raise ValueError(message(*(int(x.flat[code.argmax()]) for x in (code, *numbers))))
    return np.zeros(code.shape, bool)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, message: Callable[..., str]
) -> Sequence[mlir.ir.Value]:
    def check(code: Array, *details: Array) -> Array:
        is_faulty = code > 0
        # A fault on one device would leave the others waiting for it.
        if compat.device_count(ctx) > 1 or compat.is_exported(ctx):
            return is_faulty
        stop = functools.partial(_raise_if_faulty, message=message)
        like = jax.ShapeDtypeStruct(code.shape, bool)
        return lax.cond(
            is_faulty.any(),
            lambda: jax.pure_callback(stop, like, code, *details),
            lambda: is_faulty,
        )

    with compat.without_varying_axes_check():
        return mlir.lower_fun(check, multiple_results=False)(ctx, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _fault_p.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), **params), 0


_fault_p = Primitive("jaxpack_fault")
_fault_p.def_impl(
    lambda *operands, message: jnp.asarray(_raise_if_faulty(*operands, message=message))
)
_fault_p.def_abstract_eval(
    lambda code, *_, message: code.update(dtype=np.dtype(bool), weak_type=False)
)
mlir.register_lowering(_fault_p, _lower)
batching.primitive_batchers[_fault_p] = _batch


@jax.custom_jvp
def is_constant(x: Array) -> Array:
    """False if `x` is being differentiated. A weight that is 0 today hides nothing from that."""
    return jnp.array(True)


@is_constant.defjvp
def _is_varied(primals: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.array(False), np.zeros((), jax.dtypes.float0)
