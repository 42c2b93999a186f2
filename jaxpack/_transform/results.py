"""What a call gives back where it has computed nothing.

An entry that was not computed is 0 if it is known to lie on padding, and an error otherwise.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpack._transform import axes, choice, faults, rules, states
from jaxpack._transform.faults import EXACT, KEPT
from jaxpack._transform.graph import Body, Node, Op
from jaxpack._transform.grid import Sizes
from jaxpack._transform.labels import MIXED, ROWS, Flat, Tokens
from jaxpack._transform.rules import Across
from jaxpack._transform.run import Run

ABSORBED = 16.0
"""A sum whose rounding step is this large has lost any ordinary number that was added to it."""

_LABELLED_MOVES = ("reshape", "slice", "split", "pad", "concatenate")
"""The labels follow these exactly."""


def find_grids(
    body: Body, returned: int, given: list[Node], sizes: Sizes
) -> tuple[set[int], list[Node]]:
    """The places of the results whose padding is the layout's, and the results that only seem so.

    A product is packed by the layout wherever the labels allow it. If its tokens had been picked
    by an index, it would lose real ones. So a result counts only if it has stayed in place, or if
    every product has, since then no real token is ever lost.
    """
    like_grid = {i: x for i, x in enumerate(body.results[:returned]) if _is_like_grid(x, sizes)}
    if not like_grid:
        return set(), []
    in_place = set(given)
    _follow(body, in_place, sizes.batch)
    products = (op.outputs[0] for op in body.walk() if rules.is_product(op))
    loses_none = all(x in in_place for x in products if _has_cells(x, sizes.batch))
    on_grid = {i for i, x in like_grid.items() if loses_none or x in in_place}
    return on_grid, [x for i, x in like_grid.items() if i not in on_grid]


def _is_like_grid(node: Node, sizes: Sizes) -> bool:
    if node.shape[:2] != (sizes.batch, sizes.seq_len):
        return False
    rows, tokens = node.labels[:2]
    has_rows = rows in (ROWS, MIXED) or sizes.batch == 1
    return has_rows and (isinstance(tokens, Tokens) or tokens is MIXED or sizes.seq_len == 1)


def _has_cells(node: Node, batch: int) -> bool:
    has_rows = ROWS in node.labels or batch == 1
    return any(isinstance(x, Flat) or (has_rows and isinstance(x, Tokens)) for x in node.labels)


def _follow(body: Body, in_place: set[Node], batch: int) -> None:
    """Add the arrays that have their rows and tokens from one in `in_place`, in the same order."""
    for op in body.ops:
        if not op.bodies:
            found = op.outputs if _keeps_places(op, in_place) else []
        elif axes.loops_over_tokens(op):
            found = [] if in_place.isdisjoint(op.inputs) else op.outputs
        else:
            found = _through_call(op, in_place, batch)
        in_place.update(x for x in found if _has_cells(x, batch))


def _keeps_places(op: Op, in_place: set[Node]) -> bool:
    rule = rules.rule_of(op)
    sources = [(i, x) for i, x in enumerate(op.inputs) if x in in_place]
    if not rule or not sources:
        return False
    if rule.across not in (Across.MOVES, Across.UNKNOWN) or op.name in _LABELLED_MOVES:
        return True
    moved = [(i, x) for i, x in sources if x in rules.data_of(op) and (i or not rule.keeps_axes)]
    return not any(axes.is_mixed(op, x, i) for i, x in moved)


def _through_call(op: Op, in_place: set[Node], batch: int) -> list[Node]:
    entering = {param for param, given in op.entries if given in in_place}
    while True:
        inside = in_place | entering
        for body in op.bodies:
            _follow(body, inside, batch)
        lost = {param for param, result in axes.carries(op) if result not in inside}
        if entering.isdisjoint(lost):
            break
        entering -= lost
    in_place |= inside
    moved = {output for output, result, _ in axes.exits(op) if result not in inside}
    return [x for x in op.outputs if x not in moved]


def mark_masks(node: Node) -> bool:
    """Whether a mask may have been added to a result. Its sums are then computed on padding too."""
    seen = {node}
    pending = [node]
    while pending:
        terms = set(choice.terms_of(pending.pop())) - seen
        seen |= terms
        pending += terms
    is_added = any(x.tracked and not (x.is_inexact or _has_own_features(x)) for x in seen)
    return node.is_float and node.is_inexact and is_added and choice.may_be_masked(node, marks=True)


def _has_own_features(node: Node) -> bool:
    """False if it only repeats one value for each token, as a mask does."""
    op = node.maker
    if op and node.has_features and (rules.only_arranges(op) or op.name == "select_n"):
        return any(map(_has_own_features, op.inputs))
    return node.has_features


def with_padding(
    run: Run, node: Node, value: Array, real: Bool[Array, "batch seq_len"], has_masks: bool
) -> tuple[Array, Array]:
    """A result on the grid, with 0 for what was not computed on padding, and its faults."""
    assert node.op

    def spread(x: Array) -> Array:
        return states.refit(x, node.tracked, range(node.ndim))

    state = spread(states.in_full(run.state(node), [node.shape[axis] for axis in node.tracked]))
    is_missing = (state > EXACT) & ~jnp.expand_dims(real, range(2, node.ndim))
    is_kept = state == KEPT

    if has_masks:
        is_hidden = is_missing & spread(states.States(run).is_masked(node, -jnp.abs(value)))
        is_absorbed = jnp.abs(value) * jnp.finfo(node.dtype).eps >= ABSORBED
        is_weak = is_hidden & ~spread(states.holds_everywhere(is_absorbed, node))
        is_hidden &= ~is_weak | spread(states.holds_everywhere(value < 0, node))
        fault = jnp.where(is_weak & is_hidden, faults.weakly_masked(node.op), EXACT)
        state = jnp.where(is_hidden, fault, state)
        is_missing &= ~is_hidden
        is_kept |= is_hidden.any()
    on_padding = jnp.where(is_kept, jnp.int32(faults.kept_by_mask(node.op)), EXACT)
    return jnp.where(is_missing, jnp.zeros_like(value), value), jnp.where(
        is_missing, on_padding, state
    )


def at_risk(body: Body) -> list[int]:
    """The places of the results that must show a fault: all floats, and what a fault can change."""
    reached: set[Node] = set()
    for op in body.ops:
        is_source = op.is_rewritten or any(x.is_inexact for x in op.outputs)
        if is_source or not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return [i for i, x in enumerate(body.results) if x.is_float or x in reached]
