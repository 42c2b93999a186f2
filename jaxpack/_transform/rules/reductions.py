"""Operations that combine the entries along an axis."""

from collections.abc import Sequence

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._transform.rules.rule import (
    EXACT,
    Across,
    Aligned,
    OnOneAxis,
    Order,
    Rule,
    Sources,
    Zeros,
    define,
    without,
)


class Reduction(Rule):
    """
    Attributes:
        is_associative: it may reduce some of its axes first, and the others later.
        favours: 1 if only the highest entry counts, and -1 if only the lowest does.
    """

    zeros = Zeros.ALL
    across = Across.REDUCES
    is_associative = True
    favours = 0

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.params["axes"])

    def follow(self, axis: int) -> Sources:
        return [without(self.inputs[0].ndim, self.axes)[axis]]

    def only(self, x: Array, axes: tuple[int, ...]) -> Array:
        """Reduce some of the axes."""
        return self.bind(x, axes=axes)[0]


class Running(OnOneAxis):
    across = Across.SPREADS
    order = Order.KEPT

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        return [lax.cummax(taints[0], self.params["axis"], self.params["reverse"])]


class Pooling(Aligned):
    across = Across.SPREADS
    order = Order.KEPT

    def mixes(self, axis: int) -> bool:
        names = "window_dimensions", "window_strides", "base_dilation"
        is_padded = any(self.params["padding"][axis])
        return is_padded or any(self.params[name][axis] != 1 for name in names)

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        names = "window_dimensions window_strides padding base_dilation window_dilation"
        window = [self.params[name] for name in names.split()]
        return [lax.reduce_window(self.fitted(taints)[0][0], np.int32(EXACT), lax.max, *window)]


class Fourier(Aligned):
    order = Order.FILTERED

    def mixes(self, axis: int) -> bool:
        return axis >= self.inputs[0].ndim - len(self.params["fft_lengths"])


define("reduce_prod reduce_or reduce_and", Reduction)
define("reduce_sum", Reduction, is_linear=True)
define("reduce_max", Reduction, favours=1)
define("reduce_min", Reduction, favours=-1)
define("argmax", Reduction, favours=1, zeros=Zeros.NEVER, is_associative=False)
define("argmin", Reduction, favours=-1, zeros=Zeros.NEVER, is_associative=False)
define("cumsum cumprod cummax cummin", Running, zeros=Zeros.ALL)
define("cumlogsumexp", Running)
define("reduce_window_sum reduce_window_max reduce_window_min", Pooling)
define("sort", OnOneAxis, axis_name="dimension")
define("top_k", OnOneAxis)
define("approx_top_k", OnOneAxis, axis_name="reduction_dimension")
define("fft", Fourier)
