"""Operations on each entry alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxpack._transform.rules.rule import (
    Across,
    Aligned,
    Growth,
    Range,
    Zeros,
    broadcast,
    define,
    hull,
    limits,
)
from jaxpack._transform.trace.graph import explicit_mesh

Point = Sequence[Array]
"""A value for each input."""


class Elementwise(Aligned):
    """
    Attributes:
        scaled: the inputs that it only multiplies by something.
        ordinary: the inputs in which 0 can stand for any ordinary score, beside a mask's huge ones.
        is_additive: it adds or subtracts two arrays.
        underflows: it is 0 where its input is hugely negative.
        is_activation: models also use it on features, where no mask is to be expected.
        is_reciprocal: it is 0 only at infinity.
        caps: it is the `tanh` of a soft cap, which some attention kernels apply.
        saturates: one input may decide it, if the other is known to lie within bounds.
    """

    across = Across.NONE
    scaled: Sequence[int] = ()
    ordinary: Sequence[int] = ()
    is_additive = underflows = is_activation = is_reciprocal = caps = saturates = False

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        shape = jnp.broadcast_shapes(*map(jnp.shape, values))
        return [broadcast(x, shape) if jnp.ndim(x) else x for x in values], {}

    def without_axis(self, inputs: Sequence[Array], axis: int) -> Array | None:
        if len({jnp.shape(x) for x in inputs} - {()}) == 1:
            return None
        return self.bind(*(x.squeeze(axis) if jnp.ndim(x) else x for x in inputs))[0]


class Exponential(Elementwise):
    underflows = True


class Power(Elementwise):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.zeros = Zeros.ALL if self.params["y"] > 0 else Zeros.NEVER
        self.is_reciprocal = self.params["y"] < 0


class Bitcast(Elementwise):
    """Between types of different widths, it adds or drops an axis."""

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        types: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
        return len({x.shape for x in types}) == 1

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float:
        return 0


class Monotone(Elementwise):
    """It only rises or only falls with each input, so its bounds lie at the inputs' own."""

    ordinary: Sequence[int] = range(3)
    may_wrap = is_less = False

    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        """Points among which are those of the lowest and the highest output, if any are known."""
        ends = ([x] if x is high else [x, high] for x, high in zip(lows, highs, strict=True))
        return list(itertools.product(*ends))

    def bounds(self, lows: Point, highs: Point) -> Range:
        dtype = self.outputs[0].dtype
        may_wrap = self.may_wrap and jnp.issubdtype(dtype, jnp.integer)
        points = [] if any(map(jnp.iscomplexobj, lows)) else self.extremes(lows, highs)
        if not points or (may_wrap and jnp.issubdtype(dtype, jnp.unsignedinteger)):
            return super().bounds(lows, highs)
        low, high = hull([self.apply(*each)[0] for each in points])
        if not may_wrap:
            return low, high
        least, most = limits(dtype)
        sizes = [jnp.abs(self.apply(*map(jnp.float32, each))[0]) for each in points]
        fits = hull(sizes)[1] < float(most) / 2
        return jnp.where(fits, low, least), jnp.where(fits, high, most)


class Equality(Monotone):
    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        nearest = [jnp.minimum(jnp.maximum(*lows), high) for high in highs]
        return [*super().extremes(lows, highs), nearest]


class Magnitude(Monotone):
    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        (low,), (high,) = lows, highs
        return [lows, highs, [jnp.zeros_like(low).clip(low, high)]]


class Logical(Monotone):
    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        return super().extremes(lows, highs) if self.outputs[0].dtype == bool else []


class Quotient(Monotone):
    data = slice(1)
    scaled = ordinary = (0,)

    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        return super().extremes(lows, highs) if lows[1] is highs[1] else []


class Selection(Monotone):
    data = slice(1, None)

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        return list(jnp.broadcast_arrays(*values)), {}

    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        points = [(pick, *cases[1:]) for pick in (lows[0], highs[0]) for cases in (lows, highs)]
        return list(points) if self.inputs[0].dtype == bool else []


class Unchanged(Monotone):
    zeros = Zeros.ALL
    growth = Growth.KEEPS
    is_linear = only_arranges = True


class Cast(Unchanged):
    scaled = (0,)

    def extremes(self, lows: Point, highs: Point) -> list[Point]:
        (x,), (out,) = self.inputs, self.outputs
        return [lows, highs] if out.is_float or np.can_cast(x.dtype, out.dtype) else []


class Varying(Unchanged):
    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        return [varying_over(inputs[0], self.params["axes"])]


class Reshard(Unchanged):
    target = "dst_sharding"
    is_hint = False

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        return [broadcast(values[0], self.inputs[0].shape)], {}

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        if self.is_hint and not explicit_mesh(self.inputs):
            return [self.equation.primitive.bind(*inputs, **self.params)]
        spec = self.params[self.target].spec
        return [lax.with_sharding_constraint(inputs[0], spec) if any(spec) else inputs[0]]


class Transfer(Unchanged):
    """It moves an array to other devices, or to another kind of memory."""

    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        def one_by_one(*arrays: Array) -> list[Array]:
            own = [
                {k: x[i : i + 1] for k, x in equation.params.items()} for i in range(len(arrays))
            ]
            return [equation.primitive.bind(x, **own[i])[0] for i, x in enumerate(arrays)]

        types = [var.aval for var in equation.invars]
        with equation.ctx.manager:
            return jax.make_jaxpr(one_by_one)(*types) if len(types) > 1 else None

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        return [broadcast(values[0], self.inputs[0].shape)], {}

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        (target,) = self.params["devices"]
        if not (isinstance(target, jax.NamedSharding) and target.mesh.explicit_axes):
            return super().bind(*inputs)
        return [lax.with_sharding_constraint(inputs[0], target.spec)]


def varying_over(x: Array, axes: Sequence[str]) -> Array:
    missing = {*axes} - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


_LINEAR = {"zeros": Zeros.ALL, "is_linear": True, "may_wrap": True}

define(
    """acos acosh atan2 bessel_i0e bessel_i1e cos cosh digamma erfc exp2 igamma igammac is_finite
    lgamma log nextafter polygamma pow zeta clz eq_to le_to lt_to acospi atan2pi cospi fma fmuladd
    log2 one_minus_square""",
    Elementwise,
)
define(
    """asin asinh atan atanh cbrt ceil complex conj erf erf_inv expm1 floor imag log1p
    population_count real round sign sin sinh sqrt square tan xor asinpi atanpi exp2m1 log2p1 sinpi
    tanpi""",
    Elementwise,
    zeros=Zeros.ALL,
)
define("rem shift_left", Elementwise, zeros=Zeros.ALL, data=slice(1))
define("shift_right_arithmetic shift_right_logical", Elementwise, zeros=Zeros.ALL, data=slice(1))
define("rsqrt", Elementwise, is_reciprocal=True)
define("exp", Exponential)
define("integer_pow", Power)
define("bitcast_convert_type", Bitcast)
define("ge gt le", Monotone, saturates=True)
define("lt", Monotone, is_less=True, saturates=True)
define("logistic", Monotone, underflows=True, is_activation=True)
define("clamp reduce_precision", Monotone, zeros=Zeros.ALL)
define("tanh", Monotone, zeros=Zeros.ALL, caps=True)
define("max min", Monotone, zeros=Zeros.ALL, growth=Growth.KEEPS, saturates=True)
define("neg", Monotone, **_LINEAR, growth=Growth.KEEPS)
define("add add_any", Monotone, **_LINEAR, growth=Growth.KEEPS, is_additive=True)
define("sub", Monotone, **_LINEAR, growth=Growth.KEEPS, is_additive=True, subtracts=True)
define("mul", Monotone, zeros=Zeros.ANY, growth=Growth.SCALES, scaled=(0, 1), may_wrap=True)
define("div", Quotient, **_LINEAR, growth=Growth.SCALES)
define("eq ne", Equality, saturates=True)
define("abs", Magnitude, zeros=Zeros.ALL, ordinary=(), may_wrap=True)
define("not", Logical)
define("and", Logical, zeros=Zeros.ANY)
define("or", Logical, zeros=Zeros.ALL, saturates=True)
define("select_n", Selection, zeros=Zeros.ALL, is_linear=True, fills=True)
define("convert_element_type", Cast)
define("stop_gradient", Unchanged, stops_gradient=True)
define("copy name", Unchanged, is_annotation=True)
define("device_put", Transfer, is_annotation=True)
define("pvary", Varying, is_annotation=True)
define("reshard", Reshard, is_annotation=True)
define("sharding_constraint", Reshard, is_annotation=True, target="sharding", is_hint=True)
