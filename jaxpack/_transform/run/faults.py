"""What is known of an entry at run time, and the error if a result is not the padded program's.

An entry's taint is an integer: `ZERO`, `EXACT`, or above 0 if it may differ from the padded
program's. That number then names the operation that first read such an entry for a real token.
Earlier operations have higher numbers, so combining taints is taking their maximum.
"""

import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpack._core.runtime import compat
from jaxpack._jax.checks import stop_if
from jaxpack._transform.rules import name_of
from jaxpack._transform.rules.rule import EXACT
from jaxpack._transform.trace.graph import Op

Taint = Any
"""An int32 array with the tracked axes of its own array, or an int for all its entries."""

KEPT = 1
"""As `PADDING`, but the function has masked its array, and that mask has kept it."""
PADDING = 2
"""It lies on padding, and no real token has read it."""
OVERFLOW = 2**31 - 1
_KINDS = 4

HIDING = 500.0
"""A score this far below its row's highest gets a weight of 0, whatever the padding adds."""

_RETURN_FLOATS = (
    "There jaxpack.packed shows a fault as NaN, which an integer or a boolean cannot hold. Have "
    "the function give floats, or take the packed call out."
)


def reads_padding(op: Op) -> int:
    return OVERFLOW - 1 - _KINDS * op.number


def differs_between_rows(op: Op) -> int:
    return OVERFLOW - 2 - _KINDS * op.number


def kept_by_mask(op: Op) -> int:
    return OVERFLOW - 3 - _KINDS * op.number


def weakly_masked(op: Op) -> int:
    return OVERFLOW - 4 - _KINDS * op.number


def line_of(op: Op) -> str:
    """The user's line, and the one in a library that it called, if the operation is there."""
    frames = [x for each in (op.equation, *op.callers) for x in compat.frames_of(each)]
    transform = Path(__file__).parents[1]
    ours = (f"{x}/" for x in (Path(jax.__file__).parent, transform, transform.parent / "trainers"))
    hidden = *ours, "<frozen"
    frames = [x for x in frames if not x.file_name.startswith(hidden)]
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    own = [x for x in frames if not x.file_name.startswith(installed)]
    lines = [f"{x.file_name}:{x.line_num} ({x.function_name})" for x in (*own[:1], *frames[:1])]
    return ", in ".join(dict.fromkeys(lines)) or "an unknown line"


def described(op: Op) -> str:
    return f"{name_of(op.equation)} at {line_of(op)}"


def _blamed(ops: Sequence[Op], code: int) -> tuple[Op | None, str]:
    op = ops[(OVERFLOW - 1 - code) // _KINDS] if code > PADDING else None
    return op, described(op) if op else "a result"


def cause_of(ops: Sequence[Op], code: int) -> tuple[str, bool]:
    """A fault in one sentence with no advice, and whether it comes from sharing prefixes."""
    op, where = _blamed(ops, code)
    if op and code == differs_between_rows(op):
        return f"rows that share a token get different values for it from {where}.", True
    return f"its result depends on the padding, which {where} reads.", False


def message_for(ops: Sequence[Op], code: int, *_: object) -> str:
    op, where = _blamed(ops, code)
    if op and code == kept_by_mask(op):
        return (
            f"the function masks its result from {where}, but that mask keeps tokens which the "
            "layout does not hold. If the layout is another batch's, plan again. Otherwise mask "
            "the padding too, or plan with a mask that includes those tokens."
        )
    if op and code == weakly_masked(op):
        return (
            f"the function's result depends on its padding, which packed does not compute: {where} "
            "adds a mask that is too small to hide it. Use jnp.where(mask, x, fill) instead."
        )
    if op and code == differs_between_rows(op):
        return (
            f"rows that share a token get different values for it from {where}, so it cannot be "
            "computed once. The model is not causal there, or the rows differ in an input, a "
            "position or their dropout. Plan with jaxpack.plan, or with ids that differ too."
        )
    return (
        f"the function's result depends on its padding, which packed does not compute: {where} "
        "reads it. Mask the padding there, or plan with a mask that includes those tokens."
    )


def attributed(taint: Taint, code: Taint) -> Taint:
    """With `code` in place of padding that no real token had read."""
    if isinstance(taint, int):
        return taint
    return jnp.where((taint == PADDING) | (taint == KEPT), code, taint)


def fault_in(taint: Taint) -> Taint:
    return taint if isinstance(taint, int) else taint.max(initial=EXACT)


def guarded(tree: Any, message: Callable[..., str], code: ArrayLike, *details: ArrayLike) -> Any:
    """`tree`, if `code` is not above 0. Otherwise an error, or where none can be raised, NaN.

    An integer or a boolean has no NaN, so a program that needs one and cannot raise is refused.
    """
    if isinstance(code, int) and code <= 0:
        return tree

    def report(*numbers: ArrayLike) -> None:
        raise ValueError(message(*map(int, numbers)))  # type: ignore[arg-type]

    is_own_fault = stop_if(jnp.asarray(code) > 0, report, code, *details)

    def spoiled(x: Array) -> Array:
        # Under `shard_map`, a result that all devices share has the faults of them all.
        own, theirs = (jax.typeof(each).manual_axis_type.varying for each in (is_own_fault, x))
        is_faulty = lax.pmax(is_own_fault, tuple(own - theirs)) if own - theirs else is_own_fault
        if jnp.issubdtype(x.dtype, jnp.inexact):
            # A product, so that the gradients are spoiled too, and cannot drop the check.
            return x * jnp.where(is_faulty, np.nan, 1).astype(x.dtype)
        if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer):
            return jnp.where(stop_if(is_faulty, None, advice=_RETURN_FLOATS), jnp.zeros_like(x), x)
        return x

    return jax.tree.map(spoiled, tree)


@jax.custom_jvp
def is_constant(x: Array) -> Array:
    """False if `x` is being differentiated. A weight that is 0 today hides nothing from that."""
    return jnp.array(True)


@is_constant.defjvp
def _is_varied(primals: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.array(False), np.zeros((), jax.dtypes.float0)
