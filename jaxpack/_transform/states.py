"""Working out, beside the program, which entries are exact and which are zero.

A state has only the tracked axes of its array, each perhaps of size 1, so it is small. It is the
worst over the other axes. A plain int stands for the same state everywhere.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._transform import axes, choice, meshes, rules
from jaxpack._transform.faults import EXACT, HIDING, KEPT, PADDING, ZERO, is_constant, reads_padding
from jaxpack._transform.graph import Node, Op
from jaxpack._transform.grid import broadcast
from jaxpack._transform.labels import View, is_known
from jaxpack._transform.rules import Across, Zeros
from jaxpack._transform.run import Run, State


def refit(
    state: State, own: Sequence[int | None], wanted: Sequence[int], join: Any = jnp.max
) -> State:
    """From the axes `own` to the axes `wanted`. `None` is an axis that is never wanted."""
    if isinstance(state, int) or tuple(own) == tuple(wanted):
        return state
    lost = tuple(i for i, axis in enumerate(own) if axis not in wanted)
    if lost:
        state = join(state, lost)
    kept = [wanted.index(axis) for axis in own if axis in wanted]
    if kept != sorted(kept):
        state = state.transpose(np.argsort(kept).tolist())
    return jnp.expand_dims(state, rules.without(len(wanted), kept))


def in_full(state: State, shape: Sequence[int]) -> Array:
    return broadcast(jnp.int32(state) if isinstance(state, int) else state, tuple(shape))


def worst(*states: State) -> State:
    arrays = list({id(x): x for x in states if not isinstance(x, int)}.values())
    floor = max((x for x in states if isinstance(x, int)), default=ZERO)
    return functools.reduce(jnp.maximum, arrays + [floor] * (floor > ZERO or not arrays))


def fault_in(state: State) -> State:
    return state if isinstance(state, int) else state.max(initial=EXACT)


def blamed(state: State, code: State) -> State:
    if isinstance(state, int):
        return state
    return jnp.where((state == PADDING) | (state == KEPT), code, state)


def on_cells(cells: Array, view: View, tracked: Sequence[int]) -> Array:
    """A `(batch, width)` array, with the tracked axes of an array that has this view."""
    if len(view.axes) == 1:
        return refit(cells.ravel(), view.axes, tracked)
    return refit(cells, view.axes, tracked)


def settled(state: State, real: Array, may_be_zero: bool) -> Array:
    """Once an array is packed, it is known on padding only where it is zero."""
    lost = jnp.where(state == ZERO, ZERO, PADDING) if may_be_zero else PADDING
    return jnp.where(real, state, lost).astype(jnp.int32)


def holds_everywhere(test: Array, node: Node) -> Array:
    """A test on the entries of `node`, on its tracked axes."""
    return refit(test, range(test.ndim), node.tracked, jnp.all)


class States:
    """The rules for states. They read values and other states from an interpreter."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def of(self, node: Node) -> State:
        if node.is_zero:
            return ZERO
        if node.is_tested:
            value = self.run.lazy(node)
            is_zero = holds_everywhere(value == np.zeros((), node.dtype), node)
            is_zero = is_zero & is_constant(value) if node.is_float else is_zero
            return jnp.where(is_zero, jnp.int32(ZERO), EXACT)
        op = node.maker
        if op is None or not (node.is_inexact or node.may_be_zero):
            return EXACT
        rule = rules.rule_of(op)
        assert rule
        if op.name == "dot_general":
            state = self._dot(op, node)
        elif rule.across is Across.CONVOLVES:
            state = self._convolution(op, node)
        elif op.name in choice.EXTREMES and axes.is_mixed(op, op.inputs[0], 0):
            state = self._extreme(op, node)
        elif choice.is_local(op) or rule.across in (Across.REDUCES, Across.UNKNOWN):
            state = self._masked(op, node, self._local(op, node))
        else:
            state = self._kept_at_zero(node, self._moved(op, node, self.run.state))
        return self.blame(op, node, state) if self._reads_others(op, node) else state

    def _reads_others(self, op: Op, node: Node) -> bool:
        if not node.is_inexact or rules.only_arranges(op) or (node.is_packed and not node.is_pivot):
            return node.is_packed and any(
                self._is_shifted(op, node, i) for i in range(len(op.inputs))
            )
        is_cut = op.name in ("slice", "pad", "concatenate", "split")
        if is_cut and all(is_known(node.labels[axis]) for axis in node.tracked):
            return False
        return any(
            x.is_inexact and (axes.is_mixed(op, x, i) or self._is_shifted(op, node, i))
            for i, x in enumerate(op.inputs)
        )

    def _is_shifted(self, op: Op, node: Node, place: int) -> bool:
        x = op.inputs[place]
        if not (x.is_inexact and x.home and node.home and rules.is_elementwise(op)):
            return False
        return x.home.tokens != node.home.tokens

    def blame(self, op: Op, node: Node, state: State) -> State:
        found = blamed(state, reads_padding(op))
        if node.home is None or isinstance(state, int):
            return found
        return jnp.where(self.run.real(node.home, node.tracked), found, state)

    def _aligned(self, op: Op, place: int, node: Node, state: State = None) -> State:
        """An input's state, on the tracked axes of the output."""
        x = op.inputs[place]
        followed = axes.followed(op, place)
        state = self.run.state(x) if state is None else state
        return refit(state, [followed.get(axis) for axis in x.tracked], node.tracked)

    def _unknown(self, op: Op, node: Node, places: Sequence[int]) -> State:
        """The worst of these inputs, and at best `EXACT`."""
        inexact = [i for i in places if op.inputs[i].is_inexact]
        floor = [EXACT] * all(op.inputs[i].may_be_zero for i in inexact)
        return self.run.worst(*(self._aligned(op, i, node) for i in inexact), *floor)

    def _local(self, op: Op, node: Node) -> State:
        everything = range(len(op.inputs))
        data = everything[rules.RULES[op.name].data]
        if op.name == "select_n" and choice.is_mask(op.inputs[0]):
            is_true = holds_everywhere(self.run.lazy(op.inputs[0]), node)
            is_false = self._aligned(op, 0, node) == ZERO
            first, second = (self._aligned(op, i, node) for i in data)
            either = jnp.where(is_false, first, worst(first, second))
            return jnp.where(is_true, second, either).astype(jnp.int32)
        if not node.may_be_zero:
            return self._unknown(op, node, everything)
        zeros = rules.rule_of(op).zeros  # type: ignore[union-attr]
        states = {i: self._aligned(op, i, node) for i in everything if op.inputs[i].may_be_zero}
        if op.name in ("exp", "logistic"):
            is_zero = self.is_masked(op.inputs[0], self.run.lazy(op.inputs[0]))
        elif zeros is Zeros.ANY:
            is_zero = functools.reduce(jnp.logical_or, [x == ZERO for x in states.values()])
        elif len(data) == len(everything):
            return self.run.worst(*(self._aligned(op, i, node) for i in data))
        else:
            is_zero = worst(*(states.get(i, EXACT) for i in data)) == ZERO
            if op.name == "select_n" and 0 in states:
                is_zero |= (states[0] == ZERO) & (states[1] == ZERO)
        return _zero_or(is_zero, self._unknown(op, node, everything), len(node.tracked))

    def _masked(self, op: Op, node: Node, state: State) -> State:
        """`state`, with what a predicate or a mask among the inputs says of each entry."""
        if isinstance(state, int) or not node.is_inexact:
            return state
        if op.name == "or" and (mask := choice.covering_mask(op)):
            is_true = holds_everywhere(self.run.lazy(mask), mask)
            return jnp.where(self._aligned(op, op.inputs.index(mask), node, is_true), EXACT, state)
        is_where = op.name == "select_n" and op.inputs[0].dtype == bool
        if is_where and op.inputs[0].is_inexact and not node.is_packed:
            state = self._picked(op, node, state)
        has_fill = is_where and not all(x.is_learned for x in op.inputs[1:])
        places = [0] if has_fill else [0, 1] if op.name in ("mul", "and") else []
        for place in places:
            if (is_kept := self._is_kept(op, place, node)) is not None:
                state = jnp.where(is_kept & (state == PADDING), KEPT, state)
        return state

    def _picked(self, op: Op, node: Node, state: State) -> State:
        """Where the predicate of a selection is known, only the case that it picks counts."""
        predicate = self.run.lazy(op.inputs[0])
        is_known = self._aligned(op, 0, node) <= EXACT
        for place, is_picked in ((1, ~predicate), (2, predicate)):
            of_case = self._kept_at_zero(node, self._aligned(op, place, node))
            state = jnp.where(is_known & holds_everywhere(is_picked, node), of_case, state)
        return state

    def _is_kept(self, op: Op, place: int, node: Node) -> Any:
        """Whether an input is masked, or is a mask, whose one value for a token may drop it."""
        x = op.inputs[place]
        if x.is_inexact:
            return self._aligned(op, place, node) == KEPT if x.may_be_zero else None
        if x.is_random or not any(map(is_known, x.labels)):
            return None
        value = self.run.lazy(x)
        varied = tuple(axis for axis, size in enumerate(jnp.shape(value)) if size > 1)
        if not varied or varied != tuple(a for a in node.tracked if node.shape[a] > 1):
            return None
        is_zero, is_one = (value == np.array(number, x.dtype) for number in (0, 1))
        has_both = is_zero.any(varied[-1]) & ~is_zero.all(varied[-1])
        return (is_zero | is_one).all() | has_both.any()

    def is_masked(self, node: Node, gap: Array) -> Array:
        """Where `gap` is hugely negative, and would be whatever the padding held."""
        return holds_everywhere(gap < -HIDING, node) & (self._hugeness(node, {}) == ZERO)

    def _hugeness(self, node: Node, seen: dict[Node, State]) -> State:
        """`ZERO` where `node` or one of its terms is exact and huge, so it moves as states do."""
        if node in seen:
            return seen[node]
        is_root = not seen
        seen[node] = EXACT
        op = node.maker
        terms = {x: self._hugeness(x, seen) for x in choice.terms_of(node)}
        found: list[State] = []
        if op and terms and rules.is_elementwise(op):
            places = (i for i, x in enumerate(op.inputs) if x in terms)
            found += [self._aligned(op, i, node, terms[op.inputs[i]]) for i in places]
        elif op and terms:
            found.append(self._moved(op, node, terms.__getitem__))
        if (is_root or not terms) and node.tracked and not node.is_packed:
            is_huge = holds_everywhere(jnp.abs(self.run.lazy(node)) > HIDING, node)
            is_huge &= self.run.state(node) <= EXACT if node.is_inexact else True
            found.append(jnp.where(is_huge, jnp.int32(ZERO), EXACT))
        arrays = [x for x in found if not isinstance(x, int)]
        seen[node] = functools.reduce(jnp.minimum, arrays) if arrays else EXACT
        return seen[node]

    def _extreme(self, op: Op, node: Node) -> State:
        """An entry that a mask has put far from the maximum or minimum does not count."""
        x = op.inputs[0]
        state = self.run.state(x)
        if x.is_inexact and x.is_float and choice.may_be_masked(x):
            value = choice.EXTREMES[op.name] * lax.stop_gradient(self.run.whole(x))
            gap = value - value.max(op.params["axes"], keepdims=True)
            state = jnp.where(self.is_masked(x, gap), EXACT, state)
        return self._kept_at_zero(node, self._aligned(op, 0, node, state))

    def _kept_at_zero(self, node: Node, state: State) -> State:
        return state if node.may_be_zero else worst(state, EXACT)

    def _dot(self, op: Op, node: Node) -> State:
        pairs = list(zip(*op.params["dimension_numbers"][0], strict=True))
        summed = [x for x in pairs if op.inputs[0].labels[x[0]] or op.inputs[1].labels[x[1]]]
        if not summed or not node.may_be_zero:
            return self._local(op, node)
        wanted = [*node.tracked, *range(node.ndim, node.ndim + len(summed))]
        sides = []
        for i, x in enumerate(op.inputs):
            places = axes.followed(op, i) | {
                pair[i]: node.ndim + n for n, pair in enumerate(summed)
            }
            sides.append(refit(self.run.state(x), [places.get(a) for a in x.tracked], wanted))
        terms = _zero_or((sides[0] == ZERO) | (sides[1] == ZERO), worst(*sides), len(wanted))
        return refit(terms, wanted, node.tracked)

    def _convolution(self, op: Op, node: Node) -> State:
        """Count, with the convolution itself, the terms that are not zero, and the unknown ones."""
        specs = op.params["dimension_numbers"]
        full = [
            [a in spec[2:] or bool(x.labels[a]) for a in range(x.ndim)]
            for x, spec in zip(op.inputs, specs, strict=False)
        ]
        full[0][specs[0][1]] = full[1][specs[1][1]] = full[0][specs[0][1]] or full[1][specs[1][1]]
        image, kernel = (
            _spread(
                x,
                self.run.state(x),
                [n if is_full else 1 for n, is_full in zip(x.shape, each, strict=True)],
            )
            for x, each in zip(op.inputs, full, strict=True)
        )

        def meet(a: Array, b: Array) -> Array:
            plain = {
                "feature_group_count": 1,
                "batch_group_count": 1,
                "preferred_element_type": None,
            }
            return meshes.bind(op, a.astype(jnp.float32), b.astype(jnp.float32), **plain)[0] > 0.5

        is_unknown = meet(image > EXACT, kernel > ZERO) | meet(image > ZERO, kernel > EXACT)
        known = jnp.where(meet(image > ZERO, kernel > ZERO), EXACT, ZERO)
        code = jnp.maximum(image.max(), kernel.max())
        state = refit(jnp.where(is_unknown, code, known), range(node.ndim), node.tracked)
        return self._kept_at_zero(node, state)

    def _moved(self, op: Op, node: Node, state_of: Callable[[Node], State]) -> State:
        """Apply the operation to the states, with size 1 along the features that it follows."""
        rule = rules.RULES[op.name]
        data = range(len(op.inputs))[rule.data]
        narrow: list[dict[int, int]] = [{} for _ in op.inputs]
        sizes = {}
        for axis in rules.without(node.ndim, node.tracked):
            found = [(i, a) for i, a in enumerate(rules.along(op, axis) or ()) if a is not None]
            if found and all(i in data and not op.inputs[i].labels[a] for i, a in found):
                sizes[axis] = 1
                for i, a in found:
                    narrow[i][a] = 1
        if op.name == "reshape":
            narrow[0], sizes = _untracked_blocks(op.inputs[0], node)
        inputs = [
            _spread(x, state_of(x), rules.sized(x.shape, narrow[i]))
            if i in data
            else self.run.whole(x)
            for i, x in enumerate(op.inputs)
        ]
        moved = self._applied(op, inputs, sizes)[node.index or 0]
        return refit(moved, range(node.ndim), node.tracked)

    def _applied(self, op: Op, states: list[Array], sizes: Mapping[int, int]) -> list[Array]:
        rule = rules.RULES[op.name]
        given = op.params
        if rule.across is Across.ACCUMULATES:
            return [lax.cummax(states[0], given["axis"], given["reverse"])]
        if rule.across is Across.SLIDES:
            names = "window_dimensions window_strides padding base_dilation window_dilation"
            window = [given[name] for name in names.split()]
            return [lax.reduce_window(states[0], np.int32(EXACT), lax.max, *window)]
        if op.name.startswith("scatter"):
            is_set = op.name == "scatter" and given["unique_indices"]
            table, indices, updates = states
            scatter = functools.partial(lax.scatter, mode=given["mode"])
            if op.name == "scatter" and not is_set:
                # Which of several updates to one place wins is not defined.
                table = scatter(
                    table, indices, jnp.full_like(updates, ZERO), given["dimension_numbers"]
                )
            scatter = scatter if is_set else functools.partial(lax.scatter_max, mode=given["mode"])
            return [scatter(table, indices, updates, given["dimension_numbers"])]
        fill = {"fill_value": EXACT} if op.name == "gather" else {}
        return meshes.bind(op, *states, **rule.resized(op, sizes), **fill)


def _spread(node: Node, state: State, shape: Sequence[int]) -> Array:
    return in_full(refit(state, node.tracked, range(node.ndim)), shape)


def _zero_or(is_zero: Any, state: State, ndim: int) -> State:
    if isinstance(is_zero, bool):
        return ZERO if is_zero else state
    found = jnp.where(is_zero, jnp.int32(ZERO), state)
    return found if found.ndim == ndim else found.reshape([1] * ndim)


def _untracked_blocks(old: Node, new: Node) -> tuple[dict[int, int], dict[int, int]]:
    """The axes on either side of a reshape that share no indices with a tracked one."""
    kept_old = {a for axis in new.tracked for a in axes.overlapping(new, axis, old)} | {
        *old.tracked
    }
    kept_new = {a for axis in kept_old for a in axes.overlapping(old, axis, new)}
    kept_old |= {a for axis in kept_new for a in axes.overlapping(new, axis, old)}
    return (
        dict.fromkeys(rules.without(old.ndim, kept_old), 1),
        dict.fromkeys(rules.without(new.ndim, kept_new), 1),
    )
