"""Blocks that run whole, since they cannot be rewritten, but of which something is known."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxpack._core.runtime import compat
from jaxpack._transform.rules.calls import WITHOUT_RULES
from jaxpack._transform.rules.rule import define, shapes_of
from jaxpack._transform.rules.shapes import RandomBits, Transpose
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Graph, Node, Op
from jaxpack._transform.trace.promises import Version, buffers

FUSED = {
    "_dot_product_attention": "/jax/_src/cudnn/fused_attention_stablehlo.py",
    "_splash_attention_custom": "/splash_attention_kernel.py",
    "_flash_attention": "/jax/experimental/pallas/ops/tpu/flash_attention.py",
    "mha": "/jax/experimental/pallas/ops/gpu/attention.py",
    "run": "/jaxpack/_jax/attention/kernel.py",
}
"""The functions with a custom gradient that are softmax attention, and the files they are in.
Their first three arrays of floats are q, k and v, whose last axes are the features."""


class PallasCall(Op):
    """It runs as it is. Only its operations are counted."""

    @classmethod
    def rounds(cls, params: dict[str, Any]) -> int:
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float | None:
        return getattr(equation.params["cost_estimate"], "flops", None)


class Sealed(Op):
    """
    Attributes:
        token_places: the inputs that hold tokens. The outputs begin with the first one's axes.
        promise: the name of the function with which a user has vouched for it, if any.
    """

    token_places: Sequence[int] = ()
    promise: str | None = None
    _key: Hashable = None

    @property
    def tokens(self) -> list[Node]:
        return [self.inputs[i] for i in self.token_places]

    @property
    def others(self) -> list[Node]:
        return [x for i, x in enumerate(self.inputs) if i not in self.token_places]

    @property
    def settings(self) -> Hashable:
        return self.equation.primitive, self._key

    def shared_axes(self, out: Node) -> int:
        """How many leading axes an output has from the first input with tokens."""
        raise NotImplementedError

    def bind(self, *inputs: Any, **changes: Any) -> list[Any]:
        # A `packed` around this one needs the promise too.
        if self.promise and not buffers.value:
            return Version(self.params["jaxpr"], self.params["places"]).run(*inputs)
        return super().bind(*inputs)


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class FusedAttention(Sealed):
    """Its first output is attention of the first input with tokens to the other two."""

    program = "call_jaxpr"

    @classmethod
    def recognises(cls, equation: JaxprEqn) -> bool:
        closed = equation.params[cls.program]
        name, file = compat.source_of(closed)
        return (name in FUSED and file.endswith(FUSED[name])) or compat.is_tokamax_attention(closed)

    @classmethod
    def qkv_places(cls, equation: JaxprEqn) -> list[int]:
        inputs = enumerate(Node(var.aval) for var in equation.invars)
        return [i for i, x in inputs if x.is_float and i >= equation.params["num_consts"]][:3]

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float | None:
        """For every pair of a row. How many of them the kernel skips cannot be seen."""
        queries, keys, values = (shapes_of(equation.invars)[i] for i in cls.qkv_places(equation))
        name, _ = compat.source_of(equation.params[cls.program])
        count = keys[-2 if name in ("_splash_attention_custom", "_flash_attention") else -3]
        return 2 * math.prod(queries[:-1]) * count * (queries[-1] + values[-1])

    def open(self, builder: Builder) -> bool:
        self.token_places = self.qkv_places(self.equation)
        # A library's own rules are the same in each call, though they are new objects.
        graph = builder.apart(self.params[self.program], 0 if self.promise else WITHOUT_RULES)
        self._key = graph.key, self.params.get("places")
        _, keys, values = self.tokens
        return keys.shape[:-1] == values.shape[:-1] and self._is_plain(graph)

    def _is_plain(self, graph: Graph) -> bool:
        """`vmap` may have moved the output's axes, and cuDNN's dropout differs in each call."""
        given = {graph.body.params[i] for i in self.token_places}
        moves = (op for op in graph.ops if isinstance(op, Transpose) and op.inputs[0] in given)
        if any(op.along[axis] != [axis] for op in moves for axis in range(len(op.along) - 2)):
            return False
        has_dropout = any(op.params.get("dropout_rate") for op in graph.ops)
        return self.tokens[0].shape[:-1] == self.outputs[0].shape[:-1] and not has_dropout

    def shared_axes(self, out: Node) -> int:
        is_first = out is self.outputs[0]
        return _common(self.tokens[0].shape[:-1], out.shape[:-1]) if is_first else 0


class DeclaredAttention(FusedAttention):
    program = "jaxpr"
    promise = "attention_kernel"

    @classmethod
    def qkv_places(cls, equation: JaxprEqn) -> list[int]:
        return [0, 1, 2]

    @classmethod
    def flops(cls, equation: JaxprEqn) -> float | None:
        return None

    def _is_plain(self, graph: Graph) -> bool:
        return not any(isinstance(op, RandomBits) for op in graph.ops)


class PerToken(Sealed):
    """
    Attributes:
        smaller: the same block, traced for fewer tokens.
    """

    promise = "per_token"
    smaller: Sequence[Version] = ()

    def open(self, builder: Builder) -> bool:
        self.token_places = range(self.params["count"])
        versions = Version(self.params["jaxpr"], self.params["places"]), *self.params["smaller"]
        graphs = [builder.apart(x.closed) for x in versions]
        self._key = tuple((graph.key, x.places) for graph, x in zip(graphs, versions, strict=True))
        self.smaller = versions[1:]
        return True

    def shared_axes(self, out: Node) -> int:
        return max((self.shared_in(version, out) for version in self.smaller), default=0)

    def shared_in(self, version: Version, out: Node) -> int:
        """0 unless the output shrinks with the tokens, along the same axes and no others."""
        small, small_out = (
            version.closed.in_avals[0].shape,
            version.closed.out_avals[out.index].shape,
        )
        count = min(_common(self.tokens[0].shape, out.shape), _common(small, small_out))
        has_tokens = small_out != out.shape and small_out[count:] == out.shape[count:]
        return count if has_tokens else 0


define("pallas_call", PallasCall)
define("attention_kernel", DeclaredAttention)
define("per_token", PerToken)
