"""The kernel in plain XLA. Each tile of queries reads only the keys of its own segments."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import loop
from jaxpack._jax.attention.dropout import dropout_factors
from jaxpack._jax.attention.filler import row_by_row
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions
from jaxpack._jax.attention.loop import NO_EXTRAS, Extras, Scored, TileLoop
from jaxpack._jax.attention.ranges import schedule_of


def _loop(options: KernelOptions, inputs: Inputs) -> TileLoop:
    readers: Any = jax.tree.map(loop.reader, inputs.mask)

    def hook(products: Array, _: Extras, first_query: Array, first_key: Array) -> Scored:
        size = products.shape[-1]
        if inputs.first_query is not None:
            first_query += inputs.first_query
        queries, keys = (x + jnp.arange(size, dtype=jnp.int32) for x in (first_query, first_key))
        sees = readers.sees(
            lambda read: read(first_query, size)[:, None],
            lambda read: read(first_key, size)[None],
            queries[:, None],
            keys[None],
        )
        factors = None
        if inputs.seeds is not None:
            factors = dropout_factors(options.dropout, inputs.seeds, queries, keys)
        return Scored(options.capped(products), sees, factors)

    return TileLoop(
        hook,
        lambda size: schedule_of(inputs.mask, size, inputs.of_queries),
        (options.precision, options.precision),
    )


def _forward(options: KernelOptions, inputs: Inputs) -> Arrays:
    found = loop.forward(_loop(options, inputs), inputs[:3], NO_EXTRAS, inputs.q.dtype)
    return found.out, found.top + found.log_total


def _backward(
    options: KernelOptions, inputs: Inputs, out: Array, logsumexp: Array, d_out: Array
) -> Arrays:
    return loop.backward(_loop(options, inputs), inputs[:3], NO_EXTRAS, out, [logsumexp], d_out)[0]


TILED = row_by_row(Kernel(_forward, _backward))
