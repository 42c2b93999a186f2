"""Working out, beside the program, which entries are exact and which are zero.

A taint has only the tracked axes of its array, each perhaps of size 1, so it is small. It is the
worst over the other axes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._transform.analysis.labels import is_known
from jaxpack._transform.rules.elementwise import Elementwise, Selection
from jaxpack._transform.rules.products import Contraction
from jaxpack._transform.rules.reductions import Reduction
from jaxpack._transform.rules.rule import (
    EXACT,
    ZERO,
    Across,
    Order,
    Range,
    Rule,
    Zeros,
    broadcast,
    limits,
)
from jaxpack._transform.run.faults import (
    HIDING,
    KEPT,
    PADDING,
    Taint,
    attributed,
    fault_in,
    is_constant,
    reads_padding,
)
from jaxpack._transform.run.frame import Frame, once_per_frame, refit
from jaxpack._transform.trace.graph import Node, Op


def taint_of(frame: Frame, node: Node) -> Taint:
    if node not in frame.taints:
        frame.taints[node] = derive(frame, node)
    return frame.taints[node]


def derive(frame: Frame, node: Node) -> Taint:
    """From the taints of its inputs, as if it were computed on the grid."""
    placed = frame.placement[node]
    if placed.is_zero:
        return ZERO
    if placed.is_tested:
        value = frame.lazy(node)
        is_zero = everywhere(frame, value == np.zeros((), node.dtype), node)
        is_zero = is_zero & is_constant(value) if node.is_float else is_zero
        return jnp.where(is_zero, jnp.int32(ZERO), EXACT)
    if isinstance(node.maker, Rule) and (placed.is_inexact or placed.may_be_zero):
        return _Derivation(frame, node.maker, node).taint()
    if node.maker and placed.is_inexact:
        # With no rule, any entry of the output may have read any of the inputs.
        inexact = (x for x in node.maker.inputs if frame.placement[x].is_inexact)
        fault = worst(*(fault_in(taint_of(frame, x)) for x in inexact))
        shape = [1] * len(frame.axes.tracked(node))
        return in_full(attributed(fault, reads_padding(node.maker)), shape)
    return EXACT


def in_full(taint: Taint, shape: Sequence[int]) -> Array:
    return broadcast(jnp.int32(taint) if isinstance(taint, int) else taint, shape)


def worst(*taints: Taint) -> Taint:
    arrays = list({id(x): x for x in taints if not isinstance(x, int)}.values())
    floor = max((x for x in taints if isinstance(x, int)), default=ZERO)
    return functools.reduce(jnp.maximum, arrays if arrays and floor == ZERO else [*arrays, floor])


def worst_over(taint: Taint, axes: Iterable[str]) -> Taint:
    """The worst of the devices along these mesh axes."""
    names = tuple(sorted(axes, key=str))
    return taint if isinstance(taint, int) or not names else lax.pmax(taint, names)


def read_by(frame: Frame, op: Op, node: Node, taint: Taint) -> Taint:
    """The taint of an output for which `op` has read other tokens."""
    found = attributed(taint, reads_padding(op))
    if node not in frame.axes.views or isinstance(taint, int):
        return found
    return jnp.where(frame.real(frame.axes.views[node], frame.axes.tracked(node)), found, taint)


def once_packed(taint: Taint, real: Array, may_be_zero: bool) -> Array:
    """A packed array is known on padding only where it is zero."""
    lost = jnp.where(taint == ZERO, ZERO, PADDING) if may_be_zero else PADDING
    return jnp.where(real, taint, lost).astype(jnp.int32)


def everywhere(frame: Frame, test: Array, node: Node) -> Array:
    """A test on the entries of `node`, on its tracked axes."""
    return refit(test, range(test.ndim), frame.axes.tracked(node), jnp.all)


def is_masked(frame: Frame, node: Node, gap: Array) -> Array:
    """Where `gap` is hugely negative, and would be whatever the padding held."""
    if node in frame.spared:
        return jnp.zeros([1] * len(frame.axes.tracked(node)), bool)
    return everywhere(frame, gap < -HIDING, node) & (_hugeness(frame, node, True) == ZERO)


@once_per_frame
def _hugeness(frame: Frame, node: Node, is_root: bool) -> Taint:
    """`ZERO` where `node` or one of its terms is exact and huge, so it moves as taints do."""
    terms = {x: _hugeness(frame, x, False) for x in frame.placement.terms(node)}
    found = []
    if terms and isinstance(op := node.maker, Rule):
        step = _Derivation(frame, op, node)
        if isinstance(op, Elementwise):
            found = [step.aligned(i, terms[x]) for i, x in enumerate(op.inputs) if x in terms]
        else:
            found = [step.moved(terms.__getitem__)]
    placed = frame.placement[node]
    if (is_root or not terms) and frame.axes.tracked(node) and not placed.is_packed:
        is_huge = everywhere(frame, jnp.abs(frame.lazy(node)) > HIDING, node)
        is_huge &= taint_of(frame, node) <= EXACT if placed.is_inexact else True
        found.append(jnp.where(is_huge, jnp.int32(ZERO), EXACT))
    arrays = [x for x in found if not isinstance(x, int)]
    return functools.reduce(jnp.minimum, arrays) if arrays else EXACT


def _union(frame: Frame, taints: list[Taint]) -> Taint:
    """As `worst`. Most operations join the same few taints, so each union is made once."""
    members = [frame.members.get(id(x), frozenset([id(x)])) for x in taints]
    everything = frozenset().union(*members)
    if everything in members:
        return taints[members.index(everything)]
    if everything not in frame.unions:
        # The operands are kept, so that their ids stay theirs.
        frame.unions[everything] = [worst(*taints), *taints]
        frame.members[id(frame.unions[everything][0])] = everything
    return frame.unions[everything][0]


class _Derivation:
    """The taint of one output of an operation."""

    def __init__(self, frame: Frame, op: Rule, node: Node) -> None:
        self.frame = frame
        self.axes = frame.axes
        self.op = op
        self.node = node
        self.tracked = frame.axes.tracked(node)
        self.out = frame.placement[node]
        self.inputs = [frame.placement[x] for x in op.inputs]

    def taint(self) -> Taint:
        op = self.op
        if isinstance(op, Contraction):
            taint = self._contracted(op)
        elif isinstance(op, Reduction) and op.favours and self.axes.is_mixed(op, 0):
            taint = self._extreme(op)
        elif op.across not in (Across.MOVES, Across.SPREADS) or self.axes.is_local(op):
            taint = self._masked(self._local())
        else:
            taint = self._kept_at_zero(self.moved(functools.partial(taint_of, self.frame)))
            taint = worst(taint, *self._of_controls())
        taint = worst_over(taint, op.mesh_axes)
        return read_by(self.frame, op, self.node, taint) if self._reads_others() else taint

    def _of_controls(self) -> list[Taint]:
        """An index that is not exact may have picked anything."""
        places = (i for i, x in enumerate(self.inputs) if x.is_inexact)
        taints = (self.aligned(i) for i in places if i not in self.op.data_places)
        code = reads_padding(self.op)
        return [
            jnp.where(x > EXACT, attributed(x, code), ZERO)
            for x in taints
            if not isinstance(x, int)
        ]

    def _reads_others(self) -> bool:
        inexact = [i for i, x in enumerate(self.inputs) if x.is_inexact]
        views = [self.axes.views.get(x) for x in (self.node, *(self.op.inputs[i] for i in inexact))]
        is_shifted = views[0] and len({view.tokens for view in views if view}) > 1
        if is_shifted and isinstance(self.op, Elementwise):
            return self.out.is_packed or not self.op.only_arranges
        if self.op.only_arranges or (self.out.is_packed and not self.out.starts_packing):
            return False
        labels = self.axes.labels[self.node]
        if self.op.order is Order.CUT and all(is_known(labels[axis]) for axis in self.tracked):
            return False
        return any(self.axes.is_mixed(self.op, i) for i in inexact)

    def aligned(self, place: int, taint: Taint = None) -> Taint:
        """An input's taint, on the tracked axes of the output."""
        x = self.op.inputs[place]
        own = [self.op.followed[place].get(axis) for axis in self.axes.tracked(x)]
        return refit(taint_of(self.frame, x) if taint is None else taint, own, self.tracked)

    def _holds(self, test: Array) -> Array:
        return everywhere(self.frame, test, self.node)

    def _kept_at_zero(self, taint: Taint) -> Taint:
        return taint if self.out.may_be_zero else worst(taint, EXACT)

    def _worst_input(self) -> Taint:
        """At best `EXACT`."""
        inexact = [i for i, x in enumerate(self.inputs) if x.is_inexact]
        taints = list(map(self.aligned, inexact))
        if all(self.inputs[i].may_be_zero for i in inexact):
            taints.append(EXACT)
        return _union(self.frame, taints)

    def _local(self) -> Taint:
        op = self.op
        if isinstance(op, Selection) and self.frame.placement.is_mask(op.inputs[0]):
            is_true = self._holds(self.frame.lazy(op.inputs[0]))
            first, second = map(self.aligned, op.data_places)
            either = jnp.where(self.aligned(0) == ZERO, first, worst(first, second))
            return jnp.where(is_true, second, either).astype(jnp.int32)
        if not self.out.may_be_zero:
            return self._worst_input()
        taints = {i: self.aligned(i) for i, x in enumerate(self.inputs) if x.may_be_zero}
        if isinstance(op, Elementwise) and op.underflows:
            is_zero = is_masked(self.frame, op.inputs[0], self.frame.lazy(op.inputs[0]))
        elif op.zeros is Zeros.ANY:
            is_zero = functools.reduce(jnp.logical_or, [x == ZERO for x in taints.values()])
        elif not op.controls:
            return _union(self.frame, list(map(self.aligned, op.data_places)))
        else:
            is_zero = worst(*(taints.get(i, EXACT) for i in op.data_places)) == ZERO
            if isinstance(op, Selection) and 0 in taints:
                is_zero |= (taints[0] == ZERO) & (taints[1] == ZERO)
        return _zero_or(is_zero, self._worst_input(), len(self.tracked))

    def _masked(self, taint: Taint) -> Taint:
        """`taint`, with what a predicate or a mask among the inputs says of each entry."""
        op = self.op
        if isinstance(taint, int) or not self.out.is_inexact:
            return taint
        if mask := self.frame.placement.covering_mask(op):
            value = self.frame.lazy(mask)
            ranges = [(value, value) if x is mask else _range_of(x) for x in op.inputs]
            low, high = op.bounds(*zip(*ranges, strict=True))
            return jnp.where(self._holds(low == high), jnp.minimum(taint, EXACT), taint)
        places = [0, 1] if isinstance(op, Elementwise) and op.zeros is Zeros.ANY else []
        if isinstance(op, Selection) and op.inputs[0].dtype == bool:
            is_at_hand = not (self.out.is_packed or self.node in self.frame.spared)
            if self.inputs[0].is_inexact and is_at_hand:
                taint = self._picked(taint)
            places = [] if self.frame.analysis.origins.learned.issuperset(op.inputs[1:]) else [0]
        for place in places:
            if (is_kept := self._is_kept(place)) is not None:
                taint = jnp.where(is_kept & (taint == PADDING), KEPT, taint)
        return taint

    def _picked(self, taint: Taint) -> Taint:
        """Where the predicate of a selection is known, only the case that it picks counts."""
        predicate = self.frame.lazy(self.op.inputs[0])
        is_exact = self.aligned(0) <= EXACT
        for place, is_picked in ((1, ~predicate), (2, predicate)):
            of_case = self._kept_at_zero(self.aligned(place))
            taint = jnp.where(is_exact & self._holds(is_picked), of_case, taint)
        return taint

    def _is_kept(self, place: int) -> Any:
        """Whether an input is masked, or is a mask, whose one value for a token may drop it."""
        x = self.op.inputs[place]
        if self.inputs[place].is_inexact:
            return self.aligned(place) == KEPT if self.inputs[place].may_be_zero else None
        if x in self.frame.analysis.origins.random or not any(map(is_known, self.axes.labels[x])):
            return None
        value = self.frame.lazy(x)
        varied = [axis for axis, size in enumerate(jnp.shape(value)) if size > 1]
        if not varied or varied != [axis for axis in self.tracked if self.node.shape[axis] > 1]:
            return None
        is_zero, is_one = (value == np.array(number, x.dtype) for number in (0, 1))
        has_both = is_zero.any(varied[-1]) & ~is_zero.all(varied[-1])
        return (is_zero | is_one).all() | has_both.any()

    def _extreme(self, op: Reduction) -> Taint:
        """An entry that a mask has put far from the maximum or minimum does not count."""
        (x,) = op.inputs
        taint = taint_of(self.frame, x)
        if self.inputs[0].is_inexact and x.is_float and self.frame.placement.may_be_masked(x):
            value = op.favours * lax.stop_gradient(self.frame.whole(x))
            gap = value - value.max(op.axes, keepdims=True)
            taint = jnp.where(is_masked(self.frame, x, gap), EXACT, taint)
        return self._kept_at_zero(self.aligned(0, taint))

    def _contracted(self, op: Contraction) -> Taint:
        left, right = (self.axes.labels[x] for x in op.inputs)
        summed = [(a, b) for a, b in zip(*op.contracted, strict=True) if left[a] or right[b]]
        if not summed or not self.out.may_be_zero:
            return self._local()
        added = range(self.node.ndim, self.node.ndim + len(summed))
        wanted = [*self.tracked, *added]
        sides = []
        for i, x in enumerate(op.inputs):
            places = {
                **op.followed[i],
                **{pair[i]: n for pair, n in zip(summed, added, strict=True)},
            }
            own = [places.get(axis) for axis in self.axes.tracked(x)]
            sides.append(refit(taint_of(self.frame, x), own, wanted))
        terms = _zero_or((sides[0] == ZERO) | (sides[1] == ZERO), worst(*sides), len(wanted))
        return refit(terms, wanted, self.tracked)

    def moved(self, of_input: Callable[[Node], Taint]) -> Taint:
        """Apply the operation to the taints, which have size 1 along the features."""

        def with_features(x: Node) -> Array:
            tracked = self.axes.tracked(x)
            shape = [size if axis in tracked else 1 for axis, size in enumerate(x.shape)]
            return in_full(refit(of_input(x), tracked, range(x.ndim)), shape)

        inputs = [
            with_features(x) if i in self.op.data_places else self.frame.lazy(x)
            for i, x in enumerate(self.op.inputs)
        ]
        moved = self.op.spread(inputs)[self.node.index or 0]
        return refit(moved, range(self.node.ndim), self.tracked)


def _range_of(node: Node) -> Range:
    """Bounds on integers or booleans, whatever the program reads."""
    source = node
    while isinstance(op := source.maker, Rule) and op.only_arranges and not op.inputs[0].is_float:
        if not np.can_cast(op.inputs[0].dtype, source.dtype):
            break
        source = op.inputs[0]
    low, high = limits(source.dtype)
    if isinstance(op, Reduction) and not op.is_associative:
        low, high = 0, min(op.inputs[0].shape[op.axes[0]] - 1, high)
    return jnp.full([1] * node.ndim, low, node.dtype), jnp.full([1] * node.ndim, high, node.dtype)


def _zero_or(is_zero: Any, taint: Taint, ndim: int) -> Taint:
    if isinstance(is_zero, bool):
        return ZERO if is_zero else taint
    found = jnp.where(is_zero, jnp.int32(ZERO), taint)
    return found if found.ndim == ndim else found.reshape([1] * ndim)
