"""A traced function as a graph of operations. Nothing changes it once it is built."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxpack._core.runtime import compat


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array.

    Attributes:
        op: the operation that makes it, or that hands it to a body as a parameter.
        index: its place among that operation's outputs. Parameters and constants have `None`.
        is_argument: it is a parameter of the whole program.
    """

    aval: Any
    op: "Op | None" = None
    index: int | None = None
    constant: Any = None
    is_argument: bool = False

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @functools.cached_property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def maker(self) -> "Op | None":
        return None if self.index is None else self.op


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """The operations that `results` need, in order. They may read the nodes of bodies around."""

    params: Sequence[Node]
    ops: Sequence["Op"]
    results: Sequence[Node]

    def for_results(self, results: Sequence[Node]) -> "Body":
        needed = set(results)
        ops = []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                ops.append(op)
                needed.update(op.inputs)
        return Body(self.params, ops[::-1], results)

    def nodes(self) -> Iterator[Node]:
        yield from self.params
        for op in self.ops:
            yield from op.outputs
            for body in op.all_bodies:
                yield from body.nodes()

    def walk(self) -> Iterator["Op"]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()


class Op:
    """One operation, of which nothing is known. Each rule is a subclass that says more.

    Attributes:
        callers: the traced calls that it lies in, from the innermost out.
        number: its place among all the program's operations.
        bodies: what a call runs. The results of each are its outputs.
        derivative: the rule of a custom derivative, as a body.
    """

    bodies: Sequence[Body] = ()
    derivative: Body | None = None

    def __init__(
        self, equation: JaxprEqn, inputs: Sequence[Node], callers: Sequence[JaxprEqn], number: int
    ) -> None:
        self.equation = equation
        self.params: dict[str, Any] = equation.params
        self.inputs = inputs
        self.outputs = [Node(var.aval, self, i) for i, var in enumerate(equation.outvars)]
        self.callers = callers
        self.number = number

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        """Whether this rule covers this use of its primitive."""
        return True

    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        """A jaxpr to inline in its place, if any. It lies inside this many custom derivatives."""
        return None

    @classmethod
    def simplified(
        cls, equation: JaxprEqn, inputs: Sequence[Node]
    ) -> tuple[Any, list[Node]] | None:
        """A jaxpr to inline in its place, and its inputs, if the makers of these allow one."""
        return None

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float | None:
        """`None` if they are those of the programs inside it, times its `rounds`."""
        return None

    @classmethod
    def rounds(cls, params: dict[str, Any]) -> int:
        return 1

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to the backward pass of a gradient that the function takes itself."""
        return any(map(compat.is_of_backward_pass, (self.equation, *self.callers)))

    @property
    def is_of_packed(self) -> bool:
        """Whether it belongs to a `packed` inside this one, for another layout."""
        programs = (x.params.get("jaxpr") for x in self.callers)
        sources = (compat.source_of(x) for x in programs if hasattr(x, "consts"))
        return any(file.endswith("/jaxpack/_transform/run/results.py") for _, file in sources)

    @property
    def has_effects(self) -> bool:
        """Whether it does more than give its outputs. To name a mesh axis is no such thing."""
        return len(self.equation.effects) > len(compat.named_axes(self.equation))

    def open(self, builder: Any) -> bool:
        """Have `builder` make the bodies. False if they turn out not to be traceable."""
        return True

    @property
    def settings(self) -> Hashable:
        """What decides its outputs, besides its inputs and its bodies."""
        return self.equation.primitive, hashable(self.params)

    @property
    def all_bodies(self) -> Sequence[Body]:
        return [*self.bodies, self.derivative] if self.derivative else self.bodies

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        primitive = self.equation.primitive
        found = primitive.bind(*inputs, **primitive.get_bind_params(self.params | changes))
        return list(found) if primitive.multiple_results else [found]


class Graph(NamedTuple):
    """
    Attributes:
        key: two graphs with the same one compute the same function of their parameters.
    """

    body: Body
    ops: Sequence[Op]
    nodes: Sequence[Node]
    key: Hashable


class Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def hashable(params: Mapping[str, Any]) -> Hashable:
    """A kernel's parameters may hold lists. Such a parameter equals only itself."""

    def frozen(value: object) -> Hashable:
        try:
            hash(value)
        except TypeError:
            return Identity(value)
        return value

    return tuple((name, frozen(value)) for name, value in params.items())


def explicit_mesh(nodes: Sequence[Node]) -> Any:
    """The mesh in the nodes' types, if it has explicit axes."""
    meshes = (x.aval.sharding.mesh for x in nodes if hasattr(x.aval, "sharding"))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
