"""Operations that run other programs: `jit`, `remat`, branches, loops and custom derivatives."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpack._core.runtime import compat
from jaxpack._transform.rules.rule import define
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Body, Node, Op, hashable

DEEPEST_DERIVATIVE = 2
"""A custom rule may call its own function, so the rules of rules are followed only this far."""
WITHOUT_RULES = DEEPEST_DERIVATIVE + 1
"""As a depth of derivatives, it leaves only what a program computes, with no custom rule at all."""

Counted = tuple[list[Any], Any]
"""A program's outputs, and how many operations it took."""
Count = Callable[..., Counted]
"""Runs a closed jaxpr on its inputs."""
Runnable = Callable[[list[Any]], list[Any]]
"""A body, from a value for each of its parameters to one for each of its results."""


Shares = tuple[tuple[str, int], ...]
"""The names and sizes of the mesh axes over which one axis of an array is split."""


class Link(NamedTuple):
    """One array on either side of a call.

    A loop runs over the first axis of a `sliced` one. `shard_map` `splits` each axis.
    """

    outer: Node
    inner: Node
    sliced: int = 0
    splits: tuple[Shares, ...] | None = None


class Call(Op):
    """
    Attributes:
        program: the parameter that holds what it runs.
        entries: the input that each parameter of the bodies gets.
        extra: the other parameters of the derivative, and the nodes that they are derivatives of.
        carried: how many of the parameters and results pass from round to round of a loop.
        selector: the input that chooses a body.
        has_own_gradient: its backward pass is the user's, and it has no forward derivative.
        must_recompute: it is the backward pass of `remat`, which must not reuse the forward one.
    """

    program = "jaxpr"
    entries: Sequence[Link] = ()
    extra: Sequence[Link] = ()
    carried = 0
    selector: Node | None = None
    is_loop = has_own_gradient = must_recompute = False

    def run(self, bodies: Sequence[Runnable], given: list[Any], selector: Any) -> list[Any]:
        """Make the same call, on other bodies and values."""
        raise NotImplementedError

    @classmethod
    def counted(cls, params: dict[str, Any], inputs: list[Any], count: Count) -> Counted:
        return count(params[cls.program], *inputs)

    @property
    def settings(self) -> Hashable:
        others = {name: x for name, x in self.params.items() if name != self.program}
        return self.equation.primitive, hashable(others)

    @property
    def exits(self) -> list[Link]:
        return [
            Link(output, result, int(self.is_loop and i >= self.carried))
            for body in self.bodies
            for i, (output, result) in enumerate(zip(self.outputs, body.results, strict=True))
        ]

    @property
    def carries(self) -> list[tuple[Node, Node]]:
        """Each parameter of a loop's carry, and the result that it gets in the next round."""
        body = self.bodies[0]
        return list(zip(body.params[: self.carried], body.results, strict=False))

    @property
    def derivatives(self) -> list[tuple[Node, Node]]:
        """Each derivative that a custom rule gives, and the node that it is the derivative of."""
        return []


class Jit(Call):
    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        return equation.params[cls.program]


class Remat(Call):
    def open(self, builder: Builder) -> bool:
        self.bodies = [builder.body_of(self, self.params[self.program], self.inputs)]
        self.must_recompute = bool(self.params["differentiated"] and self.params["prevent_cse"])
        return True

    def run(self, bodies: Sequence[Runnable], given: list[Any], selector: Any) -> list[Any]:
        prevent_cse = self.params["prevent_cse"] is not False
        again = jax.checkpoint(bodies[0], prevent_cse=prevent_cse, policy=self.params["policy"])
        return again(given)


class Barrier(Call):
    """It gives its inputs again, once all of them are ready."""

    def open(self, builder: Builder) -> bool:
        self.entries = [Link(x, builder.add(Node(x.aval, self))) for x in self.inputs]
        params = [link.inner for link in self.entries]
        self.bodies = [Body(params, [], params)]
        return True

    def run(self, bodies: Sequence[Runnable], given: list[Any], selector: Any) -> list[Any]:
        values, taints = zip(*bodies[0](given), strict=True)
        return list(zip(lax.optimization_barrier(values), taints, strict=True))


class CustomVmap(Call):
    program = "call"

    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        return equation.params[cls.program] if derivatives == WITHOUT_RULES else None

    def open(self, builder: Builder) -> bool:
        self.entries = [Link(x, builder.add(Node(x.aval, self))) for x in self.inputs]
        params = [link.inner for link in self.entries]
        self.bodies = [builder.body_of(self, self.params[self.program], params, params)]
        return True


class Branch(Call):
    program = "branches"

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        return "branches_platforms" not in equation.params

    def open(self, builder: Builder) -> bool:
        self.selector, *given = self.inputs
        self.bodies = [builder.body_of(self, each, given) for each in self.params[self.program]]
        return True

    def run(self, bodies: Sequence[Runnable], given: list[Any], selector: Any) -> list[Any]:
        return lax.switch(selector, bodies, given)

    @classmethod
    def counted(cls, params: dict[str, Any], inputs: list[Any], count: Count) -> Counted:
        branches = [functools.partial(count, each, *inputs[1:]) for each in params[cls.program]]
        return lax.switch(inputs[0], branches)


class Scan(Call):
    is_loop = True

    def open(self, builder: Builder) -> bool:
        closed = self.params[self.program]
        fixed, self.carried = compat.scan_counts(self.params)
        params = [builder.add(Node(aval, self)) for aval in closed.in_avals[fixed:]]
        pairs = enumerate(zip(self.inputs[fixed:], params, strict=True))
        self.entries = [Link(*pair, int(i >= self.carried)) for i, pair in pairs]
        self.bodies = [builder.body_of(self, closed, [*self.inputs[:fixed], *params], params)]
        return True

    def run(self, bodies: Sequence[Runnable], given: list[Any], selector: Any) -> list[Any]:
        return _scanned(self.params, bodies[0], given)

    @classmethod
    def rounds(cls, params: dict[str, Any]) -> int:
        return params["length"]

    @classmethod
    def counted(cls, params: dict[str, Any], inputs: list[Any], count: Count) -> Counted:
        fixed = compat.scan_counts(params)[0]

        def step(given: list[Any]) -> list[Any]:
            outputs, operations = count(params[cls.program], *inputs[:fixed], *given)
            return [*outputs, operations]

        *outputs, operations = _scanned(params, step, inputs[fixed:])
        return outputs, operations.sum()


def _scanned(params: dict[str, Any], body: Runnable, given: list[Any]) -> list[Any]:
    carried = compat.scan_counts(params)[1]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(carry + sliced)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, given[:carried], given[carried:], **options)
    return carry + stacked


class While(Call):
    """It runs as it is. Only its operations are counted."""

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        return False

    @classmethod
    def counted(cls, params: dict[str, Any], inputs: list[Any], count: Count) -> Counted:
        of_test = params["cond_nconsts"]
        fixed = of_test + params["body_nconsts"]

        def goes_on(state: Counted) -> Any:
            return count(params["cond_jaxpr"], *inputs[:of_test], *state[0])[0][0]

        def repeat(state: Counted) -> Counted:
            carry, operations = count(params["body_jaxpr"], *inputs[of_test:fixed], *state[0])
            # Under `vmap`, the lanes that have finished keep their values.
            lanes = goes_on(state)
            pairs = zip(carry, state[0], strict=True)
            if lanes.ndim:
                carry = [jnp.where(lanes.T, new.T, old.T).T for new, old in pairs]
            return carry, state[1] + operations

        return lax.while_loop(lambda x: goes_on(x).any(), repeat, (inputs[fixed:], jnp.float32(0)))


class Custom(Call):
    """A function with a custom derivative. Its second body is the one that the derivative runs."""

    program = "call_jaxpr"

    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        return equation.params[cls.program] if derivatives >= DEEPEST_DERIVATIVE else None

    def differentiate(self, call: Callable[..., Any], primals: list[Any], extra: list[Any]) -> Any:
        """The outputs and the derivatives of a function that gives its floats and its outputs."""
        raise NotImplementedError

    @property
    def settings(self) -> Hashable:
        return self.equation.primitive

    @property
    def varied(self) -> list[int]:
        """The inputs for which the rule gives derivatives."""
        fixed = self.params["num_consts"]
        return [i for i, x in enumerate(self.inputs) if x.is_float and i >= fixed]

    @property
    def partners(self) -> tuple[list[Node], list[Node]]:
        """The nodes whose derivatives the rule takes, and those whose derivatives it gives."""
        params = [self.entries[i].inner for i in self.varied]
        outputs = [x for x in self.outputs if x.is_float]
        return (outputs, params) if self.has_own_gradient else (params, outputs)

    @property
    def derivatives(self) -> list[tuple[Node, Node]]:
        assert self.derivative
        found = self.derivative.results[len(self.outputs) :]
        return list(zip(found, self.partners[1], strict=True))

    def open(self, builder: Builder) -> bool:
        """The rule is Python that may hold the padded shapes, so it is traced at those."""
        self.entries = [Link(x, builder.add(Node(x.aval, self))) for x in self.inputs]
        self.extra = [Link(x, builder.add(Node(x.aval, self))) for x in self.partners[0]]
        params = [link.inner for link in self.entries]
        given = params + [link.inner for link in self.extra]
        try:
            with self.equation.ctx.manager:
                closed = jax.make_jaxpr(self._derive)(*(x.aval for x in given))
        except Exception:
            # It stays whole, and raises again if it is ever differentiated.
            return False
        primal = builder.body_of(self, self.params[self.program], params, params)
        self.derivative = builder.body_of(self, closed, given, given, is_derivative=True)
        outputs = self.derivative.results[: len(self.outputs)]
        self.bodies = [primal, self.derivative.for_results(outputs)]
        return True

    def _derive(self, *arrays: Any) -> list[Any]:
        given = dict(enumerate(arrays[: len(self.inputs)]))

        def call(*some: Any) -> tuple[list[Any], list[Any]]:
            outputs = self.bind(*(given | dict(zip(self.varied, some, strict=True))).values())
            return list(itertools.compress(outputs, (x.is_float for x in self.outputs))), outputs

        primals = [given[i] for i in self.varied]
        return self.differentiate(call, primals, list(arrays[len(self.inputs) :]))


class CustomJvp(Custom):
    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        body = equation.params[cls.program]
        has_floats = any(x.ndim and x.dtype != bool for x in body.in_avals[1:])
        is_plain = not has_floats and compat.is_jax_softmax(body)
        return body if is_plain else super().replacement(equation, derivatives)

    def differentiate(self, call: Callable[..., Any], primals: list[Any], extra: list[Any]) -> Any:
        _, tangents, outputs = jax.jvp(call, primals, extra, has_aux=True)
        return [*outputs, *tangents]


class CustomVjp(Custom):
    has_own_gradient = True

    def differentiate(self, call: Callable[..., Any], primals: list[Any], extra: list[Any]) -> Any:
        _, pull, outputs = jax.vjp(call, *primals, has_aux=True)
        return [*outputs, *pull(extra)]


define("jit", Jit)
define("remat2", Remat)
define("optimization_barrier", Barrier)
define("custom_vmap_call", CustomVmap)
define("cond", Branch)
define("scan", Scan)
define("while", While)
define("custom_jvp_call", CustomJvp)
define("custom_vjp_call", CustomVjp)
define("closed_call eval_jaxpr", Jit, program="call_jaxpr")
