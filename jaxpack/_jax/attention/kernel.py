"""What an attention kernel provides, and how one is made differentiable.

A kernel works on several packed rows at once:

    mask          a `Mask` of (rows, tokens) arrays
    seeds         (rows, 1, key_heads, group, 2) for dropout, or None
    first_query   (rows,), or None
    q, out        (rows, tokens, key_heads, group, dim)
    k, v          (rows, key tokens, key_heads, dim)
    logsumexp     (rows, tokens, key_heads, group), the log of each softmax denominator

Filler may hold anything. There the output and the gradients must be 0, and the logsumexp finite.
A NaN in one segment must reach no other's output. `filler.row_by_row` adds all that to a kernel
for one clean row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.rows import over_rows


class KernelOptions(NamedTuple):
    """The static arguments that say how the scores become weights."""

    scale: float
    precision: PrecisionLike = None
    soft_cap: float | None = None
    dropout: float = 0.0

    def capped(self, products: Array) -> Array:
        """The scores, from the products of queries and keys."""
        if self.soft_cap is None:
            return products * self.scale
        return self.soft_cap * jnp.tanh(products * (self.scale / self.soft_cap))


class Kernel(NamedTuple):
    forward: Callable[[KernelOptions, Inputs], Arrays]
    """Gives `(out, log_totals)`."""
    backward: Callable[[KernelOptions, Inputs, Array, Array, Array], Arrays]
    """Also takes `out, log_totals, d_out`, and gives `(dq, dk, dv)`."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run(kernel: Kernel, options: KernelOptions, inputs: Inputs, sinks: Array | None) -> Array:
    """Apply a kernel to every row. A loop with a traced bound has no derivative of its own.

    `sinks` has the shape of the logsumexp. Joining those only rescales the output, and a kernel's
    backward pass is right as it stands once it is given the rescaled results.
    """
    return _forward(kernel, options, inputs, sinks)[0]


Saved = tuple[Inputs, Array | None, Array, Array]


def _forward(
    kernel: Kernel, options: KernelOptions, inputs: Inputs, sinks: Array | None
) -> tuple[Array, Saved]:
    out, logsumexp = over_rows(functools.partial(kernel.forward, options), inputs)
    if sinks is not None:
        out = (out * jax.nn.sigmoid(logsumexp - sinks)[..., None]).astype(out.dtype)
        logsumexp = jnp.logaddexp(logsumexp, sinks)
    return out, (inputs, sinks, out, logsumexp)


def _backward(
    kernel: Kernel, options: KernelOptions, saved: Saved, d_out: Array
) -> tuple[Inputs, Array | None]:
    inputs, sinks, out, logsumexp = saved
    pull = functools.partial(kernel.backward, options)
    dq, dk, dv = over_rows(pull, inputs, out, logsumexp, d_out)
    gradients = Inputs(dq, dk, dv, jax.tree.map(lambda _: None, inputs.mask))
    if sinks is None:
        return gradients, None
    # On filler the output is 0, and its gradient may be anything.
    products = jnp.where(out == 0, 0, out.astype(sinks.dtype) * d_out.astype(sinks.dtype))
    return gradients, -jnp.exp(sinks - logsumexp) * products.sum(-1)


run.defvjp(_forward, _backward)
