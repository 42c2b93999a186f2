"""Matrix products and convolutions."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxpack._transform.rules.rule import (
    EXACT,
    ZERO,
    Across,
    Order,
    Rule,
    Sources,
    Zeros,
    broadcast,
    define,
    shapes_of,
    sized,
    without,
)
from jaxpack._transform.trace.graph import Node


class Contraction(Rule):
    """A product of two sides. The output has their paired axes, and then each side's free ones."""

    zeros = Zeros.ANY
    across = Across.REDUCES

    @property
    def contracted(self) -> Sequence[Sequence[int]]:
        return self.params["dimension_numbers"][0]

    @property
    def paired(self) -> Sequence[Sequence[int]]:
        return self.params["dimension_numbers"][1]

    @property
    def precision(self) -> object:
        return self.params["precision"]

    @functools.cached_property
    def is_product(self) -> bool:  # type: ignore[override]
        return math.prod(self.inputs[0].shape[axis] for axis in self.contracted[0]) > 1

    def free(self, side: int) -> list[int]:
        return without(self.inputs[side].ndim, (*self.contracted[side], *self.paired[side]))

    def follow(self, axis: int) -> Sources:
        both: list[Sources] = list(zip(*self.paired, strict=True))
        left: list[Sources] = [[a, None] for a in self.free(0)]
        right: list[Sources] = [[None, b] for b in self.free(1)]
        return (both + left + right)[axis]

    def without_axis(self, inputs: Sequence[Array], axis: int) -> Array:
        dropped = self.along[axis] or ()

        def renumbered(sides: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
            return tuple(
                tuple(a - (gone is not None and a > gone) for a in own if a != gone)
                for own, gone in zip(sides, dropped, strict=True)
            )

        inputs = [x if a is None else x.squeeze(a) for x, a in zip(inputs, dropped, strict=True)]
        numbers = renumbered(self.contracted), renumbered(self.paired)
        return self.bind(*inputs, dimension_numbers=numbers)[0]

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float:
        (left, _), (out,) = shapes_of(equation.invars), shapes_of(equation.outvars)
        terms = math.prod(left[axis] for axis in equation.params["dimension_numbers"][0][0])
        return 2 * math.prod(out) * terms


class Convolution(Rule):
    zeros = Zeros.ANY
    across = Across.SPREADS
    order = Order.KEPT
    is_product = True

    def follow(self, axis: int) -> Sources:
        image, _, out = self.params["dimension_numbers"]
        is_batch = axis == out[0] and self.params["batch_group_count"] == 1
        return [image[0], None] if is_batch else None

    def kept_axis(self, axis: int) -> int | None:
        image, _, out = self.params["dimension_numbers"]
        return None if axis == out[1] else image[out.index(axis)]

    def mixed_into(self, axis: int) -> list[tuple[Node, int]]:
        return [(self.inputs[1], each) for each in self.params["dimension_numbers"][1][2:]]

    def opaque_axes(self) -> list[tuple[Node, int]]:
        image, kernel, out = self.params["dimension_numbers"]
        by_features, by_batch = (self.params[f"{x}_group_count"] > 1 for x in ("feature", "batch"))
        grouped = image[1] if by_features else image[0]
        found = (self.inputs[0], grouped), (self.inputs[1], kernel[0]), (self.outputs[0], out[1])
        return list(found) if by_features or by_batch else []

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        """Count, with the convolution itself, the terms that are not zero, and the tainted ones."""
        specs = self.params["dimension_numbers"][:2]
        features = max(x.shape[spec[1]] for x, spec in zip(taints, specs, strict=True))
        image, kernel = (
            broadcast(x, sized(node.shape, {spec[0]: x.shape[spec[0]], spec[1]: features}))
            for x, node, spec in zip(taints, self.inputs, specs, strict=True)
        )

        def meet(a: Array, b: Array) -> Array:
            plain = dict.fromkeys(("feature_group_count", "batch_group_count"), 1)
            counts = jnp.float32(a), jnp.float32(b)
            return self.bind(*counts, preferred_element_type=None, **plain)[0] > 0.5

        is_tainted = meet(image > EXACT, kernel > ZERO) | meet(image > ZERO, kernel > EXACT)
        known = jnp.where(meet(image > ZERO, kernel > ZERO), EXACT, ZERO)
        return [jnp.where(is_tainted, jnp.maximum(image.max(), kernel.max()), known)]

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float:
        (_, kernel), (out,) = shapes_of(equation.invars), shapes_of(equation.outvars)
        filters = kernel[equation.params["dimension_numbers"][1][0]]
        return 2 * math.prod(out) * math.prod(kernel) / max(filters, 1)


class RaggedProduct(Rule):
    """Each row of a matrix, times the weights of the group that it lies in."""

    across = Across.SPREADS
    order = Order.KEPT
    data = slice(2)
    is_product = True

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        numbers = equation.params["ragged_dot_dimension_numbers"]
        (left, _), paired = numbers.dot_dimension_numbers
        ranks = list(map(len, shapes_of(equation.invars)))
        is_plain = (tuple(left), tuple(numbers.lhs_ragged_dimensions)) == ((1,), (0,))
        return is_plain and ranks == [2, 3, 1] and not paired[0] and super().applies(equation)

    def follow(self, axis: int) -> Sources:
        return None

    def kept_axis(self, axis: int) -> int | None:
        return None if axis else 0

    def mixed_into(self, axis: int) -> list[tuple[Node, int]]:
        return [] if axis else [(self.inputs[0], 0)]

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        return [jnp.maximum(taints[0].max(1, keepdims=True), taints[1].max())]

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float:
        numbers = equation.params["ragged_dot_dimension_numbers"]
        (_, summed), (_, paired) = numbers.dot_dimension_numbers
        left, right, _ = shapes_of(equation.invars)
        free = without(len(right), (*summed, *paired, *numbers.rhs_group_dimensions))
        return 2 * math.prod(left) * math.prod(right[axis] for axis in free)


define("ragged_dot_general", RaggedProduct)
define("dot_general", Contraction)
define("conv_general_dilated", Convolution)
