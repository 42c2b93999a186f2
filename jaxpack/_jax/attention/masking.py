"""Keeping filler and NaN away from a kernel that does not do so itself."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.kernel import Kernel, Options


def on_real(segment_ids: Array, x: Array) -> Array:
    """`x` with zeros on filler."""
    return jnp.where(jnp.expand_dims(segment_ids != 0, range(segment_ids.ndim, x.ndim)), x, 0)


def cleaned(segment_ids: Array, q: Array, k: Array, v: Array) -> Arrays:
    q, k, v = (on_real(segment_ids, x) for x in (q, k, v))
    # A weight of 0 would not keep a NaN in v from its neighbours. Moved into k, it is masked.
    finite = jnp.isfinite(v)
    k = jnp.where(finite if k.shape == v.shape else finite.all(-1, keepdims=True), k, jnp.nan)
    return q, k, jnp.where(finite, v, 0)


def row_by_row(one_row: Kernel) -> Kernel:
    """A whole kernel, from one that takes a single row whose filler is zero and whose v is finite.

    Each row then loops only for as long as its own segments need.
    """

    def forward(options: Options, ids: Array, q: Array, k: Array, v: Array) -> Arrays:
        out, log_totals = _in_turn(one_row.forward, options, ids, *cleaned(ids, q, k, v))
        return on_real(ids, out), log_totals

    def backward(options: Options, ids: Array, *arrays: Array) -> Arrays:
        q, k, v, out, log_totals, d_out = arrays
        clean = *cleaned(ids, q, k, v), out, log_totals, on_real(ids, d_out)
        return tuple(on_real(ids, x) for x in _in_turn(one_row.backward, options, ids, *clean))

    return Kernel(forward, backward)


def _in_turn(function: Callable[..., Arrays], options: Options, *arrays: Array) -> Arrays:
    if len(arrays[0]) == 1:
        return tuple(x[None] for x in function(options, *(x[0] for x in arrays)))
    return lax.map(lambda row: function(options, *row), arrays)
