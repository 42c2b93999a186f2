"""Operations that move entries to places which the program's shapes decide."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxpack._transform.rules.rule import (
    Across,
    Aligned,
    Growth,
    OnOneAxis,
    Order,
    Range,
    Rule,
    Sizes,
    Sources,
    Zeros,
    broadcast,
    define,
    shapes_of,
    sized,
    without,
)
from jaxpack._transform.trace.graph import Node, Op


class Iota(Rule):
    def follow(self, axis: int) -> Sources:
        return None if axis == self.params["dimension"] else []

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {"shape": sized(self.params["shape"], sizes)}


class RandomBits(Op):
    """It runs as it is, so that it draws the very numbers of the padded program."""


class Move(Rule):
    zeros = Zeros.ALL
    across = Across.MOVES
    is_linear = True

    def bounds(self, lows: Sequence[Array], highs: Sequence[Array]) -> Range:
        if self.controls or len(self.outputs) > 1:
            return super().bounds(lows, highs)
        return self.apply(*lows)[0], self.apply(*highs)[0]


class Arrangement(Move):
    growth = Growth.KEEPS
    only_arranges = True


class Broadcast(Arrangement):
    def follow(self, axis: int) -> Sources:
        kept = self.params["broadcast_dimensions"]
        size = self.params["shape"][axis]
        is_kept = axis in kept and self.inputs[0].shape[kept.index(axis)] == size
        return [kept.index(axis) if is_kept else None]

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {"shape": sized(self.params["shape"], sizes)}


class Transpose(Arrangement):
    def follow(self, axis: int) -> Sources:
        return [self.params["permutation"][axis]]


class Squeeze(Arrangement):
    def follow(self, axis: int) -> Sources:
        return [without(self.inputs[0].ndim, self.params["dimensions"])[axis]]


class Reshape(Arrangement):
    order = Order.REGROUPED

    @classmethod
    def replacement(cls, equation: JaxprEqn, derivatives: int) -> Any:
        order, shape = (equation.params[name] for name in ("dimensions", "new_sizes"))
        if order is None:
            return None
        trace = jax.make_jaxpr(lambda x: lax.transpose(x, order).reshape(shape))
        return trace(equation.invars[0].aval)

    def follow(self, axis: int) -> Sources:
        old = self.inputs[0].shape
        new = self.outputs[0].shape
        for each, size in enumerate(old):
            if size == new[axis] and math.prod(old[:each]) == math.prod(new[:axis]):
                return [each]
        return [None] if new[axis] == 1 else None

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {"new_sizes": sized(self.params["new_sizes"], sizes)}

    def mixed_into(self, axis: int) -> list[tuple[Node, int]]:
        (x,), (out,) = self.inputs, self.outputs
        return [(x, each) for each in overlapping(out, axis, x)]

    def fitted(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
        """Axes that are regrouped keep size 1 if all of the group have it."""
        (value,), (x,), (out,) = values, self.inputs, self.outputs
        kept: dict[int, int] = {}
        sizes = {}
        for axis in (axis for axis, size in enumerate(out.shape) if size > 1):
            group = overlapping(out, axis, x)
            if group and (self.along[axis] or all(value.shape[each] == 1 for each in group)):
                kept |= {each: value.shape[each] for each in group}
                sizes[axis] = value.shape[group[0]]
        return [broadcast(value, sized(x.shape, kept))], sizes


class Stacking(Move):
    order = Order.PICKED

    def follow(self, axis: int) -> Sources:
        new = self.params["axis"]
        return None if axis == new else [axis - (axis > new)] * len(self.inputs)


class Unstacking(Move):
    def follow(self, axis: int) -> Sources:
        return [axis + (axis >= self.params["axis"])]


class Reversal(Aligned, Move):
    def mixes(self, axis: int) -> bool:
        return axis in self.params["dimensions"]


class Repetition(Aligned, Move):
    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        (old,), (new,) = shapes_of(equation.invars), shapes_of(equation.outvars)
        return len(old) == len(new) and super().applies(equation)

    def mixes(self, axis: int) -> bool:
        return self.inputs[0].shape[axis] not in (1, self.outputs[0].shape[axis])

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {"reps": sized(self.params["reps"], dict.fromkeys(sizes, 1))}


class Cutting(Aligned, Move):
    order = Order.CUT
    growth = Growth.KEEPS


class Slice(Cutting):
    def mixes(self, axis: int) -> bool:
        return self.inputs[0].shape[axis] != self.outputs[0].shape[axis]

    def shift(self, axis: int) -> int | None:
        strides = self.params["strides"]
        return None if strides and strides[axis] != 1 else self.params["start_indices"][axis]

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {
            "start_indices": sized(self.params["start_indices"], dict.fromkeys(sizes, 0)),
            "limit_indices": sized(self.params["limit_indices"], sizes),
        }


class Pad(Cutting):
    fills = True

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.interleaves = any(between for _, _, between in self.params["padding_config"])

    def mixes(self, axis: int) -> bool:
        return any(self.params["padding_config"][axis])

    def shift(self, axis: int) -> int | None:
        before, _, between = self.params["padding_config"][axis]
        return None if between else -before

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        widths = enumerate(self.params["padding_config"])
        return {"padding_config": tuple((0, 0, 0) if a in sizes else each for a, each in widths)}


class Splitting(Cutting, OnOneAxis):
    growth = Growth.NONE

    def landing(self, place: int, out: Node, axis: int) -> int | None:
        return -sum(self.params["sizes"][: out.index])


class Concatenation(Cutting, OnOneAxis):
    axis_name = "dimension"

    @classmethod
    def applies(cls, equation: JaxprEqn) -> bool:
        return True

    def landing(self, place: int, out: Node, axis: int) -> int | None:
        return sum(x.shape[axis] for x in self.inputs[:place])


def is_same_along(node: Node, axis: int) -> bool:
    """Whether an array is known to be a broadcast along this axis."""
    while node.ndim and node.shape[axis] > 1:
        op = node.maker
        if not (isinstance(op, Rule) and op.only_arranges) or (sources := op.along[axis]) is None:
            return False
        if sources[0] is None:
            return True
        node, axis = op.inputs[0], sources[0]
    return True


def overlapping(node: Node, axis: int, other: Node) -> list[int]:
    """The axes of `other`, a reshape of `node`, that share indices with `axis`."""
    start, stop = (math.prod(node.shape[:end]) for end in (axis, axis + 1))
    ends = [math.prod(other.shape[:end]) for end in range(other.ndim + 1)]
    common = set(ends) & {math.prod(node.shape[:end]) for end in range(node.ndim + 1)}
    start = max(end for end in common if end <= start)
    stop = min(end for end in common if end >= stop)
    return [a for a in range(other.ndim) if start <= ends[a] < ends[a + 1] <= stop]


define("iota", Iota)
define("random_bits", RandomBits)
define("broadcast_in_dim", Broadcast)
define("transpose", Transpose)
define("squeeze", Squeeze)
define("reshape", Reshape)
define("stack", Stacking)
define("unstack", Unstacking)
define("rev", Reversal)
define("tile", Repetition)
define("slice", Slice)
define("pad", Pad)
define("split", Splitting)
define("concatenate", Concatenation)
