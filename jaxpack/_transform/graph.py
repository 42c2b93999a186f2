"""A traced function as a graph of operations, in which `jit` is inlined."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxpack._core.runtime import compat
from jaxpack._transform.labels import Label, View

INLINED = {"jit": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
DEEPEST_DERIVATIVE = 2
"""A custom rule may call its own function, so the rules of rules are followed only this far."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One array. `axes.py` gives it its labels and its home, and `choice.py` its flags.

    Attributes:
        op: the operation that makes it, or that hands it to a body as a parameter.
        index: its place among that operation's outputs. Parameters and constants have `None`.
        home: how it would be packed.
        is_learned: it comes from a matrix product, as masks and positions do not.
        is_tangent: it comes from a tangent in a custom rule, so all work on it must be linear.
        is_inexact: some of its entries may differ from the padded program's.
        is_packed: it is computed packed. On padding it is then zero, or not known.
        is_pivot: it is packed by choice, and not because its inputs are.
        is_zero: it is the constant 0.
        may_be_zero: some entries may be known to be 0 when the program runs.
        is_tested: its values tell which those are.
        is_wanted_whole: its values on padding hold a mask, so they are computed too.
    """

    aval: Any
    op: "Op | None" = None
    index: int | None = None
    constant: Any = None
    labels: list[Label] = dataclasses.field(default_factory=list)
    home: View | None = None
    is_argument: bool = False
    is_learned: bool = False
    is_random: bool = False
    is_tangent: bool = False
    is_inexact: bool = False
    is_packed: bool = False
    is_pivot: bool = False
    is_zero: bool = False
    may_be_zero: bool = False
    is_tested: bool = False
    is_wanted_whole: bool = False

    def __post_init__(self) -> None:
        self.shape: tuple[int, ...] = getattr(self.aval, "shape", ())
        self.ndim = len(self.shape)
        self.dtype = getattr(self.aval, "dtype", None)
        self.labels = [None] * self.ndim

    @property
    def maker(self) -> "Op | None":
        return None if self.index is None else self.op

    @property
    def tracked(self) -> tuple[int, ...]:
        """The axes that may run along rows or tokens."""
        return tuple(axis for axis, label in enumerate(self.labels) if label is not None)

    @property
    def has_features(self) -> bool:
        return any(
            n > 1 and label is None for n, label in zip(self.shape, self.labels, strict=True)
        )

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)


@dataclasses.dataclass(eq=False, repr=False)
class Body:
    """The operations that `results` need, in order. They may read the nodes of bodies around."""

    params: list[Node]
    ops: list["Op"]
    results: list[Node]

    def for_results(self, results: Sequence[Node]) -> "Body":
        needed = set(results)
        ops = []
        for op in reversed(self.ops):
            if op.equation.effects or not needed.isdisjoint(op.outputs):
                ops.append(op)
                needed.update(op.inputs)
        return Body(self.params, ops[::-1], list(results))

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


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One operation.

    Attributes:
        callers: the traced calls that it lies in, from the innermost out.
        bodies: what a call runs. The results of each are its outputs.
        entries: each parameter of the bodies, and the input that it gets.
        derivative: the rule of a custom derivative, whose `extra` parameters are the tangents of
            its inputs or the cotangents of its outputs.
        padded_for: why it must be exact on padding too: an operation or a result that reads it.
        attention: what it computes, if it is the last product of attention.
        known: the answers of its rule so far.
        is_rewritten: it is a call with something inexact in it, so its bodies are interpreted.
    """

    equation: JaxprEqn
    inputs: list[Node]
    callers: tuple[JaxprEqn, ...]
    number: int
    outputs: list[Node] = dataclasses.field(default_factory=list)
    bodies: list[Body] = dataclasses.field(default_factory=list)
    entries: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)
    carried: int = 0
    derivative: Body | None = None
    extra: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)
    padded_for: "Op | str | None" = None
    attention: Any = None
    is_in_attention: bool = False
    is_rewritten: bool = False
    known: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name: str = self.equation.primitive.name
        self.params: dict[str, Any] = self.equation.params

    @property
    def all_bodies(self) -> list[Body]:
        return self.bodies + [self.derivative] * (self.derivative is not None)  # type: ignore[list-item]

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        primitive = self.equation.primitive
        found = primitive.bind(*inputs, **primitive.get_bind_params(self.params | changes))
        return list(found) if primitive.multiple_results else [found]


Ops = dict[Hashable, Op]
"""A body's operations in order, by what each computes."""


class Builder:
    """Makes graphs. Two with the same `key` compute the same function of their parameters."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.key: list[Hashable] = []
        self._numbers: dict[Node, int] = {}
        self._constants: dict[Hashable, Node] = {}
        self._derivatives = 0

    def top(self, jaxpr: Any) -> Body:
        params = [self._node(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        ops: Ops = {}
        return self._body(params, ops, self._run(jaxpr, params, ops, ()))

    def _body(self, params: list[Node], ops: Ops, results: list[Node]) -> Body:
        self.key.append(tuple(self._numbers[node] for node in results))
        return Body(params, [*ops.values()], results).for_results(results)

    def _node(self, aval: Any, op: Op | None = None, index: int | None = None) -> Node:
        node = Node(aval, op, index)
        self._numbers[node] = len(self._numbers)
        self.key.append(aval)
        return node

    def _constant(self, value: Any, aval: Any) -> Node:
        # A NumPy array may be changed between two calls.
        is_fixed = isinstance(value, jax.Array)
        key = aval, _Identity(value) if is_fixed else np.asarray(value).tobytes()
        if key not in self._constants:
            node = self._constants[key] = self._node(aval)
            node.constant = value
            is_number = not (is_fixed or aval.shape or aval.dtype == jax.dtypes.float0)
            node.is_zero = node.may_be_zero = is_number and bool(np.asarray(value) == 0)
            self.key.append(key)
        return self._constants[key]

    def _inline(self, closed: Any, given: list[Node], ops: Ops, callers: Any) -> list[Node]:
        constants = [self._constant(x, jax.typeof(x)) for x in getattr(closed, "consts", ())]
        return self._run(getattr(closed, "jaxpr", closed), constants + given, ops, callers)

    def _run(self, jaxpr: Any, given: list[Node], ops: Ops, callers: Any) -> list[Node]:
        nodes = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(var: Any) -> Node:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else nodes[var]

        for equation in jaxpr.eqns:
            inputs = list(map(read, equation.invars))
            avals = [var.aval for var in equation.outvars]
            if not equation.effects and all(0 in getattr(x, "shape", ()) for x in avals):
                outputs = [self._node(aval) for aval in avals]
            elif (inner := self._replacement(equation, inputs)) is not None:
                outputs = self._inline(inner, inputs, ops, (equation, *callers))
            else:
                # Each layer makes the same masks and rotations again.
                key: Hashable = equation.primitive, tuple(equation.params.items()), *inputs
                key = object() if equation.effects or "jaxpr" in "".join(equation.params) else key
                if key not in ops:
                    ops[key] = self._op(equation, inputs, callers)
                outputs = ops[key].outputs
            nodes.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _replacement(self, equation: JaxprEqn, inputs: list[Node]) -> Any:
        name = equation.primitive.name
        params = equation.params
        if name in INLINED:
            return params[INLINED[name]]
        if name in CUSTOM and self._derivatives >= DEEPEST_DERIVATIVE:
            return params["call_jaxpr"]
        is_plain = name == "custom_jvp_call" and not any(x.ndim for x in inputs[1:])
        if is_plain and compat.is_jax_softmax(params["call_jaxpr"]):
            return params["call_jaxpr"]
        if name == "reshape" and params["dimensions"] is not None:
            order = params["dimensions"]
            return _trace(lambda x: lax.transpose(x, order).reshape(params["new_sizes"]), inputs)
        return None

    def _op(self, equation: JaxprEqn, inputs: list[Node], callers: Any) -> Op:
        op = Op(equation, inputs, callers, len(self.ops))
        self.ops.append(op)
        op.outputs = [self._node(var.aval, op, i) for i, var in enumerate(equation.outvars)]
        if op.name == "remat2":
            self._add_body(op, op.params["jaxpr"], inputs)
        elif op.name == "cond" and "branches_platforms" not in op.params:
            for branch in op.params["branches"]:
                self._add_body(op, branch, inputs[1:])
        elif op.name == "scan":
            fixed, op.carried = compat.scan_counts(op.params)
            params = self._enter(op, inputs[fixed:], op.params["jaxpr"].in_avals[fixed:])
            self._add_body(op, op.params["jaxpr"], inputs[:fixed] + params)
        elif op.name in CUSTOM:
            params = self._enter(op, inputs, [x.aval for x in inputs])
            self._add_body(op, op.params["call_jaxpr"], params)
            self._add_derivative(op, params)
        described = {"jaxpr", "call_jaxpr", "branches"} if op.bodies else set()
        described |= {*op.params} if op.derivative else set()
        settings = tuple(item for item in op.params.items() if item[0] not in described)
        reads = tuple(self._numbers[x] for x in inputs)
        self.key.append((equation.primitive, settings, reads))
        return op

    def _enter(self, op: Op, inputs: list[Node], avals: Iterable[Any]) -> list[Node]:
        params = [self._node(aval, op) for aval in avals]
        op.entries = list(zip(params, inputs, strict=True))
        return params

    def _add_body(self, op: Op, closed: Any, given: list[Node]) -> None:
        ops: Ops = {}
        results = self._inline(closed, given, ops, (op.equation, *op.callers))
        op.bodies.append(self._body([param for param, _ in op.entries], ops, results))

    def _add_derivative(self, op: Op, params: list[Node]) -> None:
        """The rule is Python that may hold the padded shapes, so it is traced at those."""
        varied = differentiable(op)
        is_forward = op.name == "custom_jvp_call"
        partners = [params[i] for i in varied] if is_forward else floats(op.outputs)

        def rule(*arrays: Any) -> list[Any]:
            given = dict(enumerate(arrays[: len(params)]))

            def call(*some: Any) -> tuple[list[Any], list[Any]]:
                outputs = op.bind(*(given | dict(zip(varied, some, strict=True))).values())
                return list(itertools.compress(outputs, (x.is_float for x in op.outputs))), outputs

            primals = [given[i] for i in varied]
            extra = list(arrays[len(params) :])
            if is_forward:
                _, found, outputs = jax.jvp(call, primals, extra, has_aux=True)
            else:
                _, pull, outputs = jax.vjp(call, *primals, has_aux=True)
                found = pull(extra)
            return [*outputs, *found]

        try:
            with op.equation.ctx.manager:
                closed = _trace(rule, params + partners)
        except Exception:
            # It stays whole, and raises again if it is ever differentiated.
            op.bodies = []
            return
        op.extra = [(self._node(x.aval, op), x) for x in partners]
        for param, _ in op.extra:
            param.is_tangent = is_forward
        given = params + [param for param, _ in op.extra]
        ops: Ops = {}
        self._derivatives += 1
        results = self._inline(closed, given, ops, (op.equation, *op.callers))
        self._derivatives -= 1
        op.derivative = self._body(given, ops, results)
        op.bodies.append(op.derivative.for_results(results[: len(op.outputs)]))


def holds(equation: JaxprEqn, *names: str) -> bool:
    """Whether it is one of these primitives, or has one inside."""
    inner = (x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return equation.primitive.name in names or any(holds(x, *names) for x in inner)


def differentiable(op: Op) -> list[int]:
    """The inputs for which a custom rule gives derivatives."""
    return [i for i, x in enumerate(op.inputs) if x.is_float and i >= op.params["num_consts"]]


def floats(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.is_float]


def _trace(function: Callable[..., Any], like: Sequence[Node]) -> Any:
    return jax.make_jaxpr(function)(*(node.aval for node in like))


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
