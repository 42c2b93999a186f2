"""An attention's masks and biases, as formulas of a row, a query and a key.

A formula can be evaluated for any few pairs, from the small arrays that its terms are made of.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxpack._transform.analysis.origins import Origins
from jaxpack._transform.analysis.patterns import Pair, Path
from jaxpack._transform.rules import rule_for
from jaxpack._transform.rules.rule import Rule, without
from jaxpack._transform.rules.shapes import Arrangement
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Node

DEEPEST_FORMULA = 48
"""What lies further back is read as one array. XLA is very slow on the bounds of longer chains."""


class Reading(NamedTuple):
    """How a formula reads an array: its axes, and where query 0 and key 0 lie along them."""

    pair: Pair
    offsets: tuple[int, ...] = (0, 0)
    dtype: Any = None


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation on the values with these numbers. `None` stands for the scores.

    Steps are equal if they compute the same, as those of two layers do.
    """

    op: Rule = dataclasses.field(compare=False)
    operands: tuple[int | None, ...]
    pair: Pair
    signature: Hashable
    index: int = 0


class Formula(NamedTuple):
    """
    Attributes:
        values: each is made from earlier ones, or is read from the next of the leaves.
        path: what is done to the scores, which start with these `heads` and these axes.
        has_floats: it computes floats from the keys' values, and not only predicates.
    """

    values: tuple[Step | Reading, ...]
    path: tuple[Step, ...]
    heads: tuple[int, ...]
    pair: Pair
    dtype: Any
    has_floats: bool

    @property
    def readings(self) -> list[Reading]:
        return [x for x in self.values if isinstance(x, Reading)]


class Expansion:
    """Follows each term back for as long as it has an entry for each query and key.

    Attributes:
        has_mask: it reads an array with rows or tokens that is neither random nor from a product.
        has_random: it reads random numbers.
    """

    def __init__(self, path: Path, origins: Origins) -> None:
        self.leaves: list[Node] = []
        self._values: list[Step | Reading] = []
        self._random = origins.random
        self._numbers: dict[tuple[Node, Reading], int] = {}
        self._depth = 0
        steps = tuple(self._stage(*x) for x in path.stages if not x.op.is_annotation)
        heads = tuple(path.start.shape[axis] for axis in path.pair.heads(path.start))
        by_key = (x for x, reading in self._numbers if reading.pair.key is not None and x.is_float)
        has_floats = any(x in self.leaves or not isinstance(x.maker, Arrangement) for x in by_key)
        values = tuple(self._values)
        self.formula = Formula(values, steps, heads, path.pair, path.start.dtype, has_floats)
        by_token = (
            x
            for x, reading in zip(self.leaves, self.formula.readings, strict=True)
            if reading.pair != (None, None, None)
        )
        self.has_mask = any(x not in origins.random and x not in origins.learned for x in by_token)
        self.has_random = not origins.random.isdisjoint(self.leaves)

    def _stage(self, op: Rule, place: int, pair: Pair) -> Step:
        operands = [
            None if i == place else self._number(x, Reading(pair.of_input(op, i)))
            for i, x in enumerate(op.inputs)
        ]
        return _step(op, operands, pair)

    def _add(self, value: Step | Reading) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _number(self, node: Node, reading: Reading) -> int:
        if (node, reading) not in self._numbers:
            self._depth += 1
            self._numbers[node, reading] = self._expand(node, reading)
            self._depth -= 1
        return self._numbers[node, reading]

    def _expand(self, node: Node, reading: Reading) -> int:
        op = node.maker if self._depth < DEEPEST_FORMULA else None
        pair = reading.pair
        is_followed = isinstance(op, Rule) and not (op.mesh_axes or self._is_dropout(op, node))
        if isinstance(op, Rule) and is_followed and None not in pair[1:]:
            lost = {axis for axis, sources in enumerate(op.along) if sources is None}
            if lost.isdisjoint(pair):
                operands = [
                    self._number(x, reading._replace(pair=pair.of_input(op, i)))
                    for i, x in enumerate(op.inputs)
                ]
                step = _step(op, operands, pair, node.index or 0)
                return operands[0] if op.is_annotation else self._add(step)
            if lost <= {*pair[1:]} and all(op.landing(0, node, a) is not None for a in lost):
                return self._pieced(op, node, reading, sorted(lost))
        self.leaves.append(node)
        return self._add(reading._replace(dtype=node.dtype))

    def _is_dropout(self, op: Rule, node: Node) -> bool:
        """Whether it is a test on one array of random floats, and so is smaller than that."""
        arrays = [x.is_float for x in op.inputs if x.ndim]
        return node in self._random and node.dtype == bool and arrays == [True]

    def _pieced(self, op: Rule, node: Node, reading: Reading, cut: list[int]) -> int:
        """An array that is cut or joined along its queries or keys. Each pair picks its piece."""
        pair = reading.pair

        def piece(place: int) -> int:
            x = op.inputs[place]
            landings: Any = {axis: op.landing(place, node, axis) for axis in cut}
            starts = [landings.get(axis, 0) for axis in pair[1:]]
            inner = Reading(pair, (*np.subtract(reading.offsets, starts).tolist(),))
            return self._number(x, inner if x.ndim else Reading(Pair(None, None, None)))

        *earlier, last = (place for place, x in enumerate(op.inputs) if 0 not in x.shape)
        rest = piece(last)
        for place in earlier:
            number = piece(place)
            for axis in cut:
                stretch = op.landing(place, node, axis), op.inputs[place].shape[axis]
                select, inside = _choice(node.shape, node.dtype, axis, *stretch)
                operands = [self._number(inside, reading), rest, number]
                number = self._add(_step(select, operands, pair))
            rest = number
        return rest


@functools.lru_cache
def _choice(shape: tuple[int, ...], dtype: Any, axis: int, start: int, size: int) -> Any:
    """A selection between two such arrays, and a predicate that is true on one stretch."""
    places = np.arange(shape[axis]) - start
    inside = np.expand_dims((places >= 0) & (places < size), without(len(shape), [axis]))
    closed = jax.make_jaxpr(lax.select)(
        *(jax.ShapeDtypeStruct(shape, x) for x in (bool, dtype, dtype))
    )
    select = Builder(rule_for).graph(closed.jaxpr).body.ops[-1]
    return select, Node(jax.typeof(inside), constant=inside)


def _step(op: Rule, operands: list[Any], pair: Pair, index: int = 0) -> Step:
    signature = op.settings, tuple(x.aval for x in op.inputs)
    return Step(op, tuple(operands), pair, signature, index)
