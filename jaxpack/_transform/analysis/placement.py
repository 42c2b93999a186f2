"""The fourth pass: choosing what runs packed, from the program alone.

A product in which each token is on its own is packed, and so is what follows it token by token.
Its values on padding are then not known. So whatever comes before an operation that has no rule
stays on the grid, unless the program has masked what that operation reads.
"""

from collections.abc import Iterator
from types import MappingProxyType

import jax
import numpy as np

from jaxpack._jax.attention.loop import WIDEST_DENSE
from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.covering import covered
from jaxpack._transform.analysis.crossing import crosses_packed
from jaxpack._transform.analysis.grids import ResultKinds
from jaxpack._transform.analysis.kernels import can_probe, fitting
from jaxpack._transform.analysis.labels import Geometry, Tokens, View
from jaxpack._transform.analysis.origins import Origins, ancestors
from jaxpack._transform.analysis.patterns import Match, Matcher
from jaxpack._transform.analysis.placed import Placed, Placement
from jaxpack._transform.analysis.readers import holds_padding, needed_whole, read_whole
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.elementwise import Elementwise, Selection
from jaxpack._transform.rules.kernels import FusedAttention, PerToken, Sealed
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import Across, Growth, Rule, Zeros, is_product
from jaxpack._transform.trace.graph import Body, Graph, Node, Op
from jaxpack._transform.trace.promises import Version

KEEPS_PADDING = (
    "a result that is not on the grid holds its padding, so multiply it by its mask, or pad it to "
    "(batch, seq_len)"
)
MAY_BE_MOVED = (
    "its rows or tokens may have moved, so a result's padding is not where the layout's is"
)


def place(
    graph: Graph, sizes: Geometry, origins: Origins, axes: AxisTable, results: ResultKinds
) -> Placement:
    """Results that are not on the grid must equal the padded program's in every entry."""
    body = graph.body
    placer = _Placer(graph, sizes, origins, axes)
    table = placer.table
    whole = [x for i, x in enumerate(body.results) if i not in results.on_grid]
    while True:
        placer.visit(body, may_pack=True)
        reads: list[tuple[Node, Op | str]] = [
            *((x, KEEPS_PADDING) for x in whole if holds_padding(table, x)),
            *((body.results[i], MAY_BE_MOVED) for i in sorted(results.moved)),
            *(
                (x, op)
                for op in placer.interpreted(body)
                for x in needed_whole(graph, table, sizes, op)
            ),
        ]
        before = len(placer.padded_for)
        for read in reads:
            placer.keep_padded(*read)
        if len(placer.padded_for) == before:
            break
    masked = [op.inputs[0] for op in placer.interpreted(body) if placer.reads_added_mask(op)]
    masked += filter(table.has_added_mask, (body.results[i] for i in results.on_grid))
    terms = (x for each in masked for x, is_masked in table.masked_terms(each).items() if is_masked)
    return Placement(
        axes,
        MappingProxyType(placer.nodes),
        MappingProxyType(placer.padded_for),
        MappingProxyType(placer.matches),
        frozenset(placer.rewritten),
        MappingProxyType(placer.blocks),
        frozenset(filter(table.terms, terms)),
    )


class _Placer:
    def __init__(self, graph: Graph, sizes: Geometry, origins: Origins, axes: AxisTable) -> None:
        self.graph = graph
        self.sizes = sizes
        self.origins = origins
        self.axes = axes
        self.nodes = {x: self._given(x) if x.is_argument else _constant(x) for x in graph.nodes}
        self.padded_for: dict[Op, Op | str] = {}
        self.matches: dict[Op, Match] = {}
        self.rewritten: set[Op] = set()
        self.blocks: dict[Op, Version | None] = {}
        tables = self.nodes, self.padded_for, self.matches, self.rewritten, self.blocks
        self.table = Placement(axes, *tables)
        self.read = {x for op in graph.ops for x in op.inputs} | {*graph.body.results}
        self.read |= {x for op in graph.ops for body in op.all_bodies for x in body.results}
        self.matcher = Matcher(
            axes, sizes.is_shared, self._carriers, lambda x: self.nodes[x].is_zero
        )
        products = filter(is_product, graph.body.walk() if sizes.is_shared else ())
        forward = (op for op in products if op.outputs[0] in axes.views and not op.is_backward)
        self.feeds_product = ancestors(x for op in forward for x in op.inputs)

    def visit(self, body: Body, may_pack: bool) -> None:
        for op in body.ops:
            is_allowed = may_pack and op not in self.padded_for
            # Rows that share a token have cotangents of their own for it.
            is_allowed = is_allowed and not (self.sizes.is_shared and op.is_backward)
            if self.axes.is_entered(op):
                self._visit_call(op, is_allowed)
            elif isinstance(op, Rule):
                for x in op.outputs:
                    self.nodes[x] = self._placed(op, x, is_allowed)
                    self.nodes[x] = covered(self.table, op, x)
            elif not (isinstance(op, Sealed) and self._visit_block(op, is_allowed)):
                self._visit_unknown(op)

    def _visit_unknown(self, op: Op) -> None:
        """One with effects stops the program at a fault. Any other passes the fault on."""
        inputs = {x for x in op.inputs if self.nodes[x].is_inexact} - {
            *read_whole(self.graph, self.table, op)
        }
        passing = Placed(is_inexact=True, is_filled=True) if inputs and not op.has_effects else None
        self.nodes.update({x: passing or self._given(x) for x in op.outputs})

    def _visit_block(self, op: Sealed, may_pack: bool) -> bool:
        self.blocks.pop(op, None)
        view = self.axes.views.get(op.tokens[0]) if op.tokens else None
        packs = may_pack and view is not None and self._gains(op.tokens[0], view)
        unknown = Placed(is_inexact=True, is_open=True, is_filled=True)
        packed = unknown._replace(is_packed=True, starts_packing=True)
        if isinstance(op, PerToken) and packs and (version := fitting(op, self.table, self.sizes)):
            self.blocks[op] = version
            self.nodes.update(
                {x: packed if op.shared_in(version, x) else unknown for x in op.outputs}
            )
        elif isinstance(op, FusedAttention) and self.read.isdisjoint(op.outputs[1:]):
            is_shared = self.sizes.is_shared
            if can_probe(op, self.table, is_shared) and (packs or not is_shared):
                self.blocks[op] = None
                self.nodes.update(dict.fromkeys(op.outputs[1:], Placed()))
                # A query that sees no key gets zeros.
                self.nodes[op.outputs[0]] = (packed if is_shared else unknown)._replace(
                    may_be_zero=True
                )
        return op in self.blocks

    def _given(self, node: Node) -> Placed:
        """An exact array, of which only its values tell where it is zero."""
        is_array = isinstance(node.aval, jax.core.ShapedArray)
        is_number = is_array and any(
            jax.dtypes.issubdtype(node.dtype, kind) for kind in (np.number, np.bool_)
        )
        is_noise = node in self.origins.random and self.axes.has_features(node)
        is_tested = bool(self.axes.tracked(node)) and is_number and not is_noise
        is_like_mask = (
            is_tested and self.axes.is_like_grid(node) and not self.axes.has_features(node)
        )
        sizes = (node.shape[axis] for axis in self.axes.tracked(node))
        is_like_mask &= node not in self.origins.random and 1 not in sizes
        return Placed(may_be_zero=is_tested, is_tested=is_tested, is_like_mask=is_like_mask)

    def _placed(self, op: Rule, out: Node, may_pack: bool) -> Placed:
        self.matches.pop(op, None)
        view = self.axes.views.get(out) if may_pack else None
        gains = view is not None and self._gains(out, view)
        # The loop over tiles cannot trade keys between the devices of a `shard_map`.
        may_attend = view and gains and not view.tokens.extent.shares and len(op.outputs) == 1
        if may_attend and (match := self.matcher.match(op)):
            self.matches[op] = match
            return Placed(is_inexact=True, is_packed=True, starts_packing=True)
        views = self.axes.input_views(out, view) if view else None
        inherits = views is not None and self._inherits(op, out, views)
        # A product on a narrow slice of the grid would work on all the slots.
        if view and op.is_product and not gains:
            inherits &= self.sizes.slots(view.tokens.extent) <= self.sizes.cells(view)
        starts = views is not None and not inherits and op.is_product and gains
        if not (inherits or starts or any(self.nodes[x].is_inexact for x in op.inputs)):
            return self._exact(op, out)
        may_be_zero = self._may_be_zero(op)
        if self._underflows(op, out):
            may_be_zero = self.table.may_be_masked(op.inputs[0])
        return Placed(True, inherits or starts, starts, may_be_zero=may_be_zero)

    def _gains(self, out: Node, view: View) -> bool:
        # With no padding, one axis of tokens is still faster, and so is skipping hidden pairs.
        is_long = view.width > WIDEST_DENSE and view.tokens.extent.width - view.width <= 1
        is_suited = is_long and out.dtype == np.float32 and not view.tokens.extent.shares
        return self.sizes.slots(view.tokens.extent) < self.sizes.cells(view) or is_suited

    def _carriers(self, op: Op) -> list[int]:
        """The inexact inputs, or else those from a product of tokens with tokens, as no mask is."""
        return [i for i, x in enumerate(op.inputs) if self.nodes[x].is_inexact] or [
            i
            for i, x in enumerate(op.inputs)
            if x in self.origins.learned
            and sum(isinstance(label, Tokens) for label in self.axes.labels[x]) > 1
        ]

    def _inherits(self, op: Rule, out: Node, views: list[View | None]) -> bool:
        """Whether each of its entries on padding is zero or not known, so that none is needed."""
        pairs = list(zip(op.inputs, views, strict=True))
        held = [x for x, view in pairs if view and view == self.table.packed_view(x)]
        # Rows that share a token still differ in its label, its weight and their advantage.
        is_own = any(view and x not in held for x, view in pairs)
        if not held or (self.sizes.is_shared and is_own and out not in self.feeds_product):
            return bool(held) and op.is_product
        if self.table.covering_mask(op):
            return False
        unknown = [x for x in (op.controls if op.fills else op.inputs) if x in held]
        if op.zeros is Zeros.ANY or any(not self.nodes[x].may_be_zero for x in unknown):
            return True
        is_lost = all(x in held or self.nodes[x].is_zero for x in op.inputs[op.data])
        return op.zeros is Zeros.ALL and is_lost

    def _may_be_zero(self, op: Rule) -> bool:
        data = op.inputs[op.data]
        picks = op.across is Across.MOVES and not (self.axes.is_local(op) or op.interleaves)
        if isinstance(op, Selection) and self.table.is_mask(op.inputs[0]):
            picks = True
        elif isinstance(op, Selection) and self.nodes[op.inputs[0]].may_be_zero:
            data = data[:1]
        some = any if picks or op.zeros is Zeros.ANY else all
        return op.zeros is not Zeros.NEVER and some(self.nodes[x].may_be_zero for x in data)

    def _exact(self, op: Rule, out: Node) -> Placed:
        if op.zeros is Zeros.ALL and all(self.nodes[x].is_zero for x in op.inputs[op.data]):
            return Placed(is_zero=True, may_be_zero=True)
        if out.is_float and self._is_nonzero(op):
            return Placed(is_nonzero=True)
        may_be_zero = self._may_be_zero(op)
        is_arithmetic = (isinstance(op, Elementwise) and op.is_additive) or not may_be_zero
        if not out.is_float or (is_arithmetic and not self.axes.has_features(out)):
            return self._given(out)
        return Placed(may_be_zero=may_be_zero and bool(self.axes.tracked(out)))

    def _is_nonzero(self, op: Rule) -> bool:
        data = [self.nodes[x].is_nonzero for x in op.inputs[op.data] if self.axes.tracked(x)]
        if op.only_arranges or op.growth is Growth.SCALES:
            return all(data) and bool(data or op.controls)
        return isinstance(op, Elementwise) and op.is_reciprocal

    def _underflows(self, op: Op, out: Node) -> bool:
        if not isinstance(op, Elementwise) or (op.is_activation and out in self.axes.views):
            return False
        return op.underflows

    def reads_added_mask(self, op: Op) -> bool:
        """Whether a hugely negative entry of its input on padding would not count."""
        if not (op.outputs and self.nodes[op.outputs[0]].is_inexact):
            return False
        is_extreme = isinstance(op, Reduction) and op.favours and self.axes.is_mixed(op, 0)
        return bool(is_extreme) or self._underflows(op, op.outputs[0])

    def _like(self, node: Node, sources: list[Node], may_pack: bool) -> Placed:
        found = Placed(*map(any, zip(*(self.nodes[x][:-1] for x in sources), strict=True)))  # type: ignore[arg-type]
        is_packed = may_pack and found.is_packed and node in self.axes.views
        placed = Placed(True, is_packed, may_be_zero=found.may_be_zero)
        placed = placed._replace(masks=frozenset().union(*(self.nodes[x].masks for x in sources)))
        is_filled = found.is_filled or not found.may_be_zero
        placed = placed._replace(
            is_open=found.is_open or (is_packed and is_filled), is_filled=is_filled
        )
        return placed if found.is_inexact else self._given(node)

    def _visit_call(self, op: Call, may_pack: bool) -> None:
        nodes = self.nodes
        may_pack &= not (self.sizes.is_shared and op.has_own_gradient)
        for link in op.entries:
            packs = may_pack and crosses_packed(link, self.axes)
            nodes[link.inner] = self._like(link.inner, [link.outer], packs)
        is_changed = True
        while is_changed:
            for body in op.bodies:
                self.visit(body, may_pack)
            is_changed = False
            for (param, result), link in zip(op.carries, op.entries, strict=False):
                before = nodes[param]
                sources = [link.outer, result, param] if before.is_inexact else [link.outer, result]
                nodes[param] = self._like(param, sources, may_pack)
                is_changed |= nodes[param] != before
        inner = (x for body in op.bodies for each in body.walk() for x in each.outputs)
        self.rewritten.discard(op)
        if any(nodes[x].is_inexact for x in (*op.inputs, *inner)):
            self.rewritten.add(op)
        on_grid = {link.outer for link in op.exits if not crosses_packed(link, self.axes)}
        for i, out in enumerate(op.outputs):
            sources = [op.entries[i].inner] if i < op.carried else [x.results[i] for x in op.bodies]
            placed = nodes[out] = self._like(out, sources, may_pack and out not in on_grid)
            if op.has_own_gradient and placed.is_inexact and placed.may_be_zero:
                # Its rule may pass on the gradient of an entry that is zero, so that must arrive.
                nodes[out] = Placed(is_inexact=True, is_open=placed.is_open, is_filled=True)
            if op.selector and nodes[op.selector].is_inexact:
                nodes[out] = placed._replace(is_inexact=True, is_tested=False)
        if op in self.rewritten and op.derivative:
            for partner, param, *_ in op.extra:
                may_be_zero = nodes[partner].may_be_zero or op.has_own_gradient
                placed = Placed(True, nodes[partner].is_packed, may_be_zero=may_be_zero)
                nodes[param] = placed._replace(is_open=nodes[partner].is_open, is_filled=True)
            self.visit(op.derivative, may_pack)

    def interpreted(self, body: Body) -> Iterator[Op]:
        for op in body.ops:
            yield op
            for inner in op.all_bodies if op in self.rewritten else ():
                yield from self.interpreted(inner)

    def keep_padded(self, node: Node, reason: Op | str) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if self.nodes[node].is_inexact and node.op and node.op not in self.padded_for:
                self.padded_for[node.op] = reason
                pending += node.op.inputs


def _constant(node: Node) -> Placed:
    value = node.constant
    is_number = not (value is None or isinstance(value, jax.Array) or node.shape)
    is_zero = is_number and node.dtype != jax.dtypes.float0 and bool(np.asarray(value) == 0)
    return Placed(is_zero=is_zero, may_be_zero=is_zero)
