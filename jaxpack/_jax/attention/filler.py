"""Keeping filler and NaN away from a kernel that does not do so itself."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions


def on_real(segment_ids: Array, x: Array) -> Array:
    """`x` with zeros on filler."""
    return jnp.where(jnp.expand_dims(segment_ids != 0, range(segment_ids.ndim, x.ndim)), x, 0)


def _each_on_real(inputs: Inputs, q: Array, k: Array, v: Array) -> Arrays:
    key_ids = inputs.mask.ids_of_keys
    return on_real(inputs.query_ids, q), on_real(key_ids, k), on_real(key_ids, v)


def cleaned(inputs: Inputs) -> Inputs:
    q, k, v = _each_on_real(inputs, *inputs[:3])
    # A weight of 0 would not keep a NaN in v from its neighbours. Moved into k, it is masked.
    finite = jnp.isfinite(v)
    faults = lax.stop_gradient(v - v)  # A constant NaN would trip `jax.debug_nans`.
    k += faults if k.shape == v.shape else faults.sum(-1, keepdims=True)
    return inputs._replace(q=q, k=k, v=jnp.where(finite, v, 0))


def row_by_row(one_row: Kernel) -> Kernel:
    """A whole kernel, from one that takes a single row whose filler is zero and whose v is finite.

    Each row then loops only for as long as its own segments need.
    """

    def forward(options: KernelOptions, inputs: Inputs) -> Arrays:
        out, logsumexp = _in_turn(functools.partial(one_row.forward, options), cleaned(inputs))
        return on_real(inputs.query_ids, out), logsumexp

    def backward(
        options: KernelOptions, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
    ) -> Arrays:
        pull = functools.partial(one_row.backward, options)
        d_out = on_real(inputs.query_ids, d_out)
        return _each_on_real(inputs, *_in_turn(pull, cleaned(inputs), out, logsumexp, d_out))

    return Kernel(forward, backward)


def _in_turn(function: Callable[..., Arrays], inputs: Inputs, *others: Array) -> Arrays:
    if len(inputs.q) == 1:
        return tuple(x[None] for x in function(*jax.tree.map(lambda x: x[0], (inputs, *others))))
    return lax.map(lambda row: function(*row), (inputs, *others))
