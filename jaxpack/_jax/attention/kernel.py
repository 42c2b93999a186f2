"""What an attention kernel provides, and how one is made differentiable.

A kernel works on several packed rows at once:

    q, out        (rows, tokens, key_heads, group, dim)
    k, v          (rows, tokens, key_heads, dim)
    segment_ids   (rows, tokens)
    log_totals    (rows, tokens, key_heads, group), the log of each softmax denominator

Filler may hold anything. There the output and the gradients must be 0, and the log-totals finite.
A NaN in one segment must reach no other's output. `masking.row_by_row` adds all that to a kernel
for one clean row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.lax import PrecisionLike
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.rows import over_rows


class Options(NamedTuple):
    """The static arguments. A query sees `left` and `right` slots around it; `None` is all."""

    left: int | None
    right: int | None
    scale: float
    precision: PrecisionLike = None


class Kernel(NamedTuple):
    forward: Callable[..., Arrays]
    """`(options, segment_ids, q, k, v) -> (out, log_totals)`"""
    backward: Callable[..., Arrays]
    """`(options, segment_ids, q, k, v, out, log_totals, d_out) -> (dq, dk, dv)`"""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run(
    kernel: Kernel, options: Options, segment_ids: Array, q: Array, k: Array, v: Array
) -> Array:
    """Apply a kernel to every row. A loop with a traced bound has no derivative of its own."""
    return _forward(kernel, options, segment_ids, q, k, v)[0]


def _forward(kernel: Kernel, options: Options, *inputs: Array) -> tuple[Array, Arrays]:
    out, log_totals = over_rows(functools.partial(kernel.forward, options), *inputs)
    return out, (*inputs, out, log_totals)


def _backward(
    kernel: Kernel, options: Options, saved: Arrays, d_out: Array
) -> tuple[Array | None, ...]:
    return None, *over_rows(functools.partial(kernel.backward, options), *saved, d_out)


run.defvjp(_forward, _backward)
