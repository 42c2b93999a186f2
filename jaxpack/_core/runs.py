"""Where the tokens of each row lie, from one pass over a mask of JAX."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, Shaped


class TokenRuns(NamedTuple):
    """With padding only on the left and the right, a row is one run of tokens.

    Attributes:
        lengths: the tokens of each row.
        firsts: the column of each row's first token.
        has_holes: whether any row has padding between its tokens.
        is_binary: whether the mask holds only 0 and 1.
    """

    lengths: Int32[Array, " batch"]
    firsts: Int32[Array, " batch"]
    has_holes: Bool[Array, ""]
    is_binary: Bool[Array, ""]


def find_runs(mask: Shaped[Array, "batch seq_len"]) -> TokenRuns:
    """One reduction finds all four. On a CPU, each takes longer alone than they do together."""
    real = mask.astype(bool)
    width = np.int32(mask.shape[1])
    columns = lax.broadcasted_iota(jnp.int32, mask.shape, 1)
    each_cell = (
        real.astype(jnp.int32),
        jnp.where(real, columns, width),
        jnp.where(real, columns + 1, 0),
        (mask != real.astype(mask.dtype)).astype(jnp.int32),
    )

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return a[0] + b[0], lax.min(a[1], b[1]), lax.max(a[2], b[2]), a[3] | b[3]

    zero = np.int32(0)
    lengths, firsts, ends, odd = lax.reduce(each_cell, (zero, width, zero, zero), combine, (1,))
    return TokenRuns(lengths, firsts, (ends - firsts > lengths).any(), ~odd.any())
