"""The table of rules, and the questions that a rule for an operation on arrays answers."""

import enum
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxpack._jax.arrays import vary_together
from jaxpack._transform.trace.graph import Node, Op

Sources = Sequence[int | None] | None
"""For each input, its axis that runs along an axis of the output, or `None` if it has none. In
place of the list, `None` says that the operation moves or mixes entries along that axis."""
Sizes = Mapping[int, int]
Range = tuple[Array, Array]
"""A lower and an upper bound on each entry."""

ZERO = -1
"""The taint of an entry that is 0 in both programs, and stays so under differentiation."""
EXACT = 0
"""The taint of any other entry that is the padded program's. `run/faults.py` has the rest."""

RULES: dict[str, type[Op]] = {}


def define(names: str, kind: type[Op], **facts: Any) -> None:
    """Give these primitives a rule of this kind, with other values for some of its attributes."""
    if unknown := [name for name in facts if not hasattr(kind, name)]:
        raise TypeError(f"a rule of kind {kind.__name__} has no attribute {unknown[0]}.")
    RULES.update(dict.fromkeys(names.split(), type(kind.__name__, (kind,), facts)))


class Zeros(enum.Enum):
    """When an entry of the output is 0, whatever else it reads."""

    NEVER = "not for certain"
    ALL = "if all the entries of the data that it reads are"
    ANY = "if one factor of each of its terms is"


class Across(enum.Enum):
    """Which entries the output reads along an axis that is not followed."""

    UNKNOWN = "any of them, in ways that no taint can follow"
    NONE = "every axis is followed"
    REDUCES = "all of them"
    MOVES = "those that the same primitive would pick from any other array"
    SPREADS = "its own, and the neighbours that `spread` finds"


class Order(enum.Enum):
    """What becomes of the order of the entries along an axis that is not followed."""

    KEPT = "each stays in its place"
    CUT = "they are cut or joined, at known places"
    REGROUPED = "they are split over several axes, or merged with another"
    FILTERED = "the axis keeps its meaning, but not its entries"
    PICKED = "the axis is a new one"
    LOST = "they may end up anywhere"


class Growth(enum.Enum):
    """Whether the output is huge where an input is, as after a mask was added."""

    NONE = "not for certain"
    KEEPS = "where any input is"
    SCALES = "where its data is, if all else is exact"


class Rule(Op):
    """An operation on arrays. A subclass needs `follow`; all else has a safe default.

    Attributes:
        data: the inputs whose entries it combines. The others choose among those, or divide them.
        is_product: it multiplies and sums, which is where a model's work is.
        is_linear: it is linear in its data, taken together.
        only_arranges: it gives its one input's entries again, all of them.
        is_annotation: it changes nothing at all, but tells the compiler something.
        stops_gradient: nothing is differentiated through it.
        fills: an entry of the output comes from just one of the data.
        interleaves: it makes room between the entries of its first input.
        subtracts: it takes its second input from its first.
        mesh_axes: it reads the same entries on the other devices along these.
    """

    zeros = Zeros.NEVER
    across = Across.UNKNOWN
    order = Order.LOST
    growth = Growth.NONE
    data = slice(None)
    is_product = is_linear = only_arranges = is_annotation = False
    stops_gradient = fills = interleaves = subtracts = False
    mesh_axes: tuple[Any, ...] = ()

    def follow(self, axis: int) -> Sources:
        raise NotImplementedError

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        """The parameters that change when followed or shifted axes of the output get `sizes`."""
        return {}

    def shift(self, axis: int) -> int | None:
        """If the output's entry `i` along `axis` is just the input's `i + shift`, that shift."""
        return None

    def landing(self, place: int, out: Node, axis: int) -> int | None:
        """Where an input's first entry along a cut axis lies in an output."""
        shift = self.shift(axis)
        return None if shift is None else -shift

    def kept_axis(self, axis: int) -> int | None:
        """If the order is kept, the first input's axis that this one of the output is."""
        return axis

    def mixed_into(self, axis: int) -> list[tuple[Node, int]]:
        """The inputs' axes that go into an axis which is not followed."""
        return [(x, axis) for x in self.inputs if x.ndim == self.outputs[0].ndim]

    def opaque_axes(self) -> list[tuple[Node, int]]:
        """The axes, of inputs or outputs, along which `spread` cannot follow a taint."""
        return []

    def bounds(self, lows: Sequence[Array], highs: Sequence[Array]) -> Range:
        """Bounds on the output, for any inputs between these."""
        out = self.outputs[0]
        low, high = (jnp.full([1] * out.ndim, x) for x in limits(out.dtype))
        return low, high

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        """The outputs' taints, from those of the data and the values of the other inputs."""
        return self.apply(*taints)

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        return not any(0 in shape for shape in shapes_of(equation.invars))

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float:
        if cls.across is Across.MOVES or cls.only_arranges:
            return 0
        size = sum(map(math.prod, shapes_of(equation.outvars)))
        return max([size, *map(math.prod, shapes_of(equation.invars))])

    @functools.cached_property
    def along(self) -> Sequence[Sources]:
        """What `follow` says of each axis of the output."""
        return [self.follow(axis) for axis in range(self.outputs[0].ndim)]

    @functools.cached_property
    def followed(self) -> Sequence[Mapping[int, int]]:
        """For each input, the output's axis for each of its own that is followed."""
        known = [(axis, sources) for axis, sources in enumerate(self.along) if sources]
        return [
            {own: axis for axis, sources in known if (own := sources[place]) is not None}
            for place in range(len(self.inputs))
        ]

    @property
    def data_places(self) -> range:
        return range(len(self.inputs))[self.data]

    @property
    def controls(self) -> list[Node]:
        return [x for i, x in enumerate(self.inputs) if i not in self.data_places]

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        """On arrays of the current mesh, whose axes are automatic."""
        unplaced = {name: None for name in ("sharding", "out_sharding") if name in self.params}
        is_manual = jax.sharding.get_abstract_mesh().manual_axes
        return super().bind(*vary_together(*inputs) if is_manual else inputs, **changes, **unplaced)

    def apply(self, *values: Any, **changes: Any) -> list[Array]:
        """As `bind`, on arrays that may have any size along followed axes, and 1 along any axis."""
        inputs, sizes = self.fitted(values)
        return self.bind(*inputs, **self.resized(sizes) if sizes else {}, **changes)

    def without_axis(self, inputs: Sequence[Array], axis: int) -> Array | None:
        """The output less an axis of size 1, if that axis would slow its gradient on a CPU."""
        return None

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        """The values, broadcast no further than they must be, and the output's changed sizes."""
        shapes = [list(x.shape) for x in self.inputs]
        sizes = {}
        for axis, sources in enumerate(self.along):
            if sources is not None:
                found = [(i, own) for i, own in enumerate(sources) if own is not None]
                sizes[axis] = max((jnp.shape(values[i])[own] for i, own in found), default=1)
                for i, own in found:
                    shapes[i][own] = sizes[axis]
        changed = {axis: n for axis, n in sizes.items() if n != self.outputs[0].shape[axis]}
        return list(map(broadcast, values, shapes)), changed


class Aligned(Rule):
    """Each input has the output's axes, or is a scalar."""

    def mixes(self, axis: int) -> bool:
        return False

    def follow(self, axis: int) -> Sources:
        size = self.outputs[0].shape[axis]
        sources = [axis if x.ndim and x.shape[axis] == size else None for x in self.inputs]
        return None if self.mixes(axis) else sources


class OnOneAxis(Aligned):
    axis_name = "axis"

    def mixes(self, axis: int) -> bool:
        return axis == self.params[self.axis_name] % self.outputs[0].ndim


def is_product(op: Op) -> bool:
    return isinstance(op, Rule) and op.is_product


def shapes_of(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(var.aval, "shape", ()) for var in variables]


def sized(shape: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def without(count: int, left_out: Container[Any]) -> list[int]:
    return [axis for axis in range(count) if axis not in left_out]


def broadcast(x: Array, shape: Sequence[int]) -> Array:
    """Along the axes of size 1. A scalar becomes any shape."""
    if jnp.shape(x) == tuple(shape):
        return x
    return lax.broadcast_in_dim(x, shape, tuple(range(jnp.ndim(x))))


def limits(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype == np.bool_ else [-np.inf, np.inf], dtype)


def hull(points: Sequence[Array]) -> Range:
    """The lowest and the highest of some arrays. A NaN could be anything."""
    low, high = (functools.reduce(pick, points) for pick in (jnp.minimum, jnp.maximum))
    if not jnp.issubdtype(low.dtype, jnp.floating):
        return low, high
    return jnp.where(low == low, low, -jnp.inf), jnp.where(high == high, high, jnp.inf)
