"""The arrays of an attention call, as a kernel gets them. `kernel.py` gives their shapes."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array

from jaxpack._core.attention import Mask


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Mask[Array]
    seeds: Array | None = None
    first_query: Array | None = None
    """The slot at which q starts, if it is only one device's stretch. All rows have the same."""

    def of_queries(self, x: Array) -> Array:
        """q's stretch of `x`, which has a value for each token of one row or of several."""
        if self.first_query is None:
            return x
        return lax.dynamic_slice_in_dim(x, self.first_query.ravel()[0], self.q.shape[-4], -1)

    @property
    def query_ids(self) -> Array:
        return self.of_queries(self.mask.ids)
