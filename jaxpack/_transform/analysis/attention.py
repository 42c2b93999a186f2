"""The last pass: all that is static in each attention."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxpack._transform.analysis.formulas import Expansion, Formula
from jaxpack._transform.analysis.labels import View
from jaxpack._transform.analysis.origins import Origins
from jaxpack._transform.analysis.patterns import Match, Stage
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.analysis.plain import Plain, find_plain
from jaxpack._transform.analysis.softmax import literal
from jaxpack._transform.rules.elementwise import Elementwise, Selection
from jaxpack._transform.rules.rule import Rule
from jaxpack._transform.trace.graph import Node, Op


class Scheme(NamedTuple):
    """All that is static in one attention.

    Attributes:
        weights: the axes of the weights, as the values' heads, their groups, queries and keys.
        has_soft_mask: large scores could outweigh one of its masks.
        has_late_mask: it may zero all of a query's weights after the softmax.
        literals: the numbers of the leaves that the program spells out.
        plain: what a fused kernel would have to do, if one could stand in for the formulas.
    """

    before: Formula
    after: Formula
    weights: tuple[int, ...]
    value_heads: int
    queries: View
    keys: View
    precisions: tuple[Any, Any]
    has_soft_mask: bool
    has_late_mask: bool
    literals: frozenset[int]
    plain: Plain | None

    @property
    def is_cross(self) -> bool:
        return self.queries.tokens.extent != self.keys.tokens.extent

    @property
    def has_floats(self) -> bool:
        return self.before.has_floats or self.after.has_floats


class Attention(NamedTuple):
    match: Match
    scheme: Scheme
    leaves: tuple[Node, ...]
    """The arrays that the formula before the softmax reads, and then those of the one after it."""


def describe_attention(placement: Placement, origins: Origins) -> Mapping[Op, Attention]:
    found: dict[Op, Attention] = {}
    for op, match in placement.matches.items():
        before, after = (Expansion(path, origins) for path in (match.before, match.after))
        queries, keys = (x.view._replace(row=0, column=1) for x in match.operands[:2])
        values = match.operands[2]
        leaves = *before.leaves, *after.leaves
        scheme = Scheme(
            before.formula,
            after.formula,
            tuple(match.weights),
            math.prod(values.node.shape[axis] for axis in values.heads),
            queries,
            keys,
            (match.first.precision, match.last.precision),
            any(map(_is_soft, match.before.stages)),
            after.has_mask,
            frozenset(i for i, x in enumerate(leaves) if literal(x) is not None),
            find_plain(match, before, after),
        )
        found[op] = Attention(match, scheme, leaves)
    return MappingProxyType(found)


def in_tiles(found: Mapping[Op, Attention]) -> Mapping[Op, Attention]:
    """With none on a fused kernel, whose operations cannot be counted."""
    return {op: x._replace(scheme=x.scheme._replace(plain=None)) for op, x in found.items()}


def _is_soft(stage: Stage) -> bool:
    op = stage.op
    if not isinstance(op, Selection):
        return isinstance(op, Elementwise) and op.is_additive
    for fill in (op.inputs[i] for i in op.data_places if i != stage.place):
        while isinstance(fill.maker, Rule) and fill.maker.only_arranges:
            fill = fill.maker.inputs[0]
        is_known = isinstance(fill.constant, int | float | np.ndarray | np.number)
        if not (is_known and np.all(np.float64(fill.constant) <= -1e9)):
            return True
    return False
