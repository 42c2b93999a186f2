"""The fourth pass's table: which arrays are packed, and what can be known of their zeros."""

import dataclasses
from collections.abc import Mapping, Set
from typing import NamedTuple

from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.labels import View
from jaxpack._transform.analysis.patterns import Match
from jaxpack._transform.rules.elementwise import Elementwise
from jaxpack._transform.rules.rule import Growth, Rule
from jaxpack._transform.trace.graph import Node, Op
from jaxpack._transform.trace.promises import Version


class Placed(NamedTuple):
    """
    Attributes:
        is_inexact: some of its entries may differ from the padded program's.
        is_packed: it is computed packed. On padding it is then zero, or not known.
        starts_packing: it is packed by choice, and not because its inputs are.
        is_zero: it is the constant 0.
        may_be_zero: some entries may be known to be 0 when the program runs.
        is_tested: its values tell which those are.
        is_nonzero: it is a reciprocal, as in a norm, so computing it on padding would find none.
        is_like_mask: it is exact, with one value for each token, so it may mask the padding.
        is_open: it is inexact, and no mask has hidden what was not computed.
        is_filled: it is inexact, and no mask has made it zero on padding.
        masks: what has hidden its padding. `None` is the pick of one token from each row.
    """

    is_inexact: bool = False
    is_packed: bool = False
    starts_packing: bool = False
    is_zero: bool = False
    may_be_zero: bool = False
    is_tested: bool = False
    is_nonzero: bool = False
    is_like_mask: bool = False
    is_open: bool = False
    is_filled: bool = False
    masks: frozenset[Node | None] = frozenset()


@dataclasses.dataclass(frozen=True)
class Placement:
    """
    Attributes:
        padded_for: why an operation must be exact on padding too: a later one, or a result.
        matches: the attention that each product ends.
        rewritten: the calls that have something inexact in them, so their bodies are interpreted.
        blocks: the kernels through which taints are followed, and the blocks that run packed, with
            the version of them that does.
        masked_sums: the arrays whose padding holds an added mask, so it is computed too.
    """

    axes: AxisTable
    nodes: Mapping[Node, Placed]
    padded_for: Mapping[Op, Op | str]
    matches: Mapping[Op, Match]
    rewritten: Set[Op]
    blocks: Mapping[Op, Version | None]
    masked_sums: Set[Node] = frozenset()

    def __getitem__(self, node: Node) -> Placed:
        return self.nodes[node]

    def packed_view(self, node: Node) -> View | None:
        return self.axes.views[node] if self[node].is_packed else None

    def is_mask(self, node: Node) -> bool:
        """Whether a predicate's values are at hand, and worth reading."""
        return node.dtype == bool and self[node].is_tested

    def covering_mask(self, op: Rule) -> Node | None:
        """An input that may decide the output on padding, as `~mask` or a label of -100 does."""
        if not (isinstance(op, Elementwise) and op.saturates) or op.inputs[0].is_float:
            return None
        tested = (x for x in op.inputs if self[x].is_tested)
        return next((x for x in tested if not self.axes.has_features(x)), None)

    def terms(self, node: Node) -> list[Node]:
        """The inputs that make `node` huge where they are. A softmax over features has none."""
        op = node.maker
        if not (isinstance(op, Rule) and self[node].is_inexact and self.axes.tracked(node)):
            return []
        inexact = [i for i, x in enumerate(op.inputs) if self[x].is_inexact]
        if op.growth is Growth.SCALES:
            is_scaled = len(inexact) == 1 and inexact[0] in op.data_places
            return [op.inputs[inexact[0]]] if is_scaled else []
        if op.subtracts and 1 in inexact:
            return [] if self[op.inputs[1]].is_packed else [op.inputs[0]]
        return list(op.inputs) if op.growth is Growth.KEEPS else []

    def masked_terms(self, node: Node) -> dict[Node, bool]:
        """`node` and its terms, and whether each may hold something exact and huge on padding."""
        found: dict[Node, bool] = {}

        def search(node: Node) -> bool:
            if node not in found:
                terms = [search(x) for x in self.terms(node)]
                found[node] = any(terms) if terms else self._is_on_grid(node)
            return found[node]

        search(node)
        return found

    def may_be_masked(self, node: Node) -> bool:
        return self._is_on_grid(node) or self.masked_terms(node)[node]

    def _is_on_grid(self, node: Node) -> bool:
        return bool(self.axes.tracked(node)) and not self[node].is_packed

    def has_added_mask(self, result: Node) -> bool:
        """Whether an exact array with one value for each token may have been added to it."""
        exact = (x for x in self.masked_terms(result) if not self[x].is_inexact)
        is_added = any(self.axes.tracked(x) and not self._has_own_features(x) for x in exact)
        is_open = result.is_float and self[result].is_inexact
        return is_open and is_added and self.may_be_masked(result)

    def _has_own_features(self, node: Node) -> bool:
        op = node.maker
        repeats = isinstance(op, Elementwise) and op.fills
        if isinstance(op, Rule) and (op.only_arranges or repeats) and self.axes.has_features(node):
            return any(map(self._has_own_features, op.inputs))
        return self.axes.has_features(node)
