"""The keys of cross-attention, which lie on another grid than the layout's. All count as real.

Those that no query sees are zeroed. An outer `packed` for their grid then finds them masked.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jaxtyping import Array, Bool

from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.analysis.labels import View
from jaxpack._transform.run import masks
from jaxpack._transform.run.faults import HIDING
from jaxpack._transform.run.frame import Frame, on_cells
from jaxpack._transform.run.grid import at_cells
from jaxpack._transform.trace.graph import Node, Op

QUERIES_AT_ONCE = 64


def seen_keys(
    scheme: Scheme, leaves: list[Any], is_asking: Bool[Array, "batch width"]
) -> Bool[Array, "batch keys"]:
    """Those that any of these queries sees."""
    tables = masks.tables_of(scheme, lax.stop_gradient(leaves[: len(scheme.before.readings)]))
    if all(x.shape[1] == 1 for x in tables):
        is_asking = is_asking.any(1, keepdims=True)
    batch, width = is_asking.shape

    def sees(row: Array, query: Array) -> Array:
        scores = masks.mask_scores(scheme, [at_cells(x, row, query) for x in tables])
        is_hidden = scores - scores.max(-1, keepdims=True) < -HIDING
        return ~is_hidden.reshape(-1, is_hidden.shape[-1]).all(0) & at_cells(is_asking, row, query)

    def step(found: Array, queries: Array) -> tuple[Array, None]:
        rows = jnp.arange(batch, dtype=jnp.int32)
        return found | jax.vmap(jax.vmap(sees, (None, 0)), (0, None))(rows, queries).any(1), None

    size = min(QUERIES_AT_ONCE, width)
    # Past the end, the last query is read again.
    tiles = jnp.arange(width + -width % size, dtype=jnp.int32).reshape(-1, size)
    return lax.scan(step, jnp.zeros_like(is_asking, shape=(batch, scheme.keys.width)), tiles)[0]


def only_seen(
    frame: Frame, node: Node, view: View, is_seen: Bool[Array, "batch keys"], reader: Op
) -> Array:
    """Keys or values, packed in their view. An outer `packed` blames the `reader` for a fault."""
    x = frame.whole(node)
    with source_info_util.user_context(reader.equation.source_info.traceback):
        return frame.grid.pack(jnp.where(on_cells(is_seen, view, range(x.ndim)), x, 0), view)
