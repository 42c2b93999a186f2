"""Checking that rows which share a token agree on all that goes into it."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform.analysis.labels import View
from jaxpack._transform.rules import holds
from jaxpack._transform.rules.calls import CustomVjp
from jaxpack._transform.rules.kernels import FusedAttention
from jaxpack._transform.rules.rule import ZERO
from jaxpack._transform.run.faults import Taint, differs_between_rows, is_constant
from jaxpack._transform.run.frame import Frame, Interpret, on_cells, once_per_frame, refit
from jaxpack._transform.run.grid import Grid, noise, shifted
from jaxpack._transform.run.taint import taint_of, worst
from jaxpack._transform.trace.graph import Body, Node, Op


def taint_in_view(
    frame: Frame, node: Node, view: View, axes: Sequence[int], op: Op, interpret: Interpret
) -> Taint:
    """The taint of `node` on these axes, once `op` reads it packed in `view`."""
    taint = refit(taint_of(frame, node), frame.axes.tracked(node), axes)
    if view == frame.packed_view(node):
        return taint
    return worst(taint, *disagreements(frame, node, view, axes, op, interpret))


def disagreements(
    frame: Frame, node: Node, view: View, axes: Sequence[int], op: Op, interpret: Interpret
) -> Iterator[Taint]:
    """A fault for each token whose slot was computed from other inputs than its own."""
    sources = _taken_from_grid(frame, node, view, {node}) if frame.grid.sizes.is_shared else ()
    for source, inner in dict.fromkeys(sources):
        if (differs := _differs(frame, source, inner, interpret)) is not None:
            start = view.tokens.offset - inner.tokens.offset
            differs = on_cells(shifted(differs, start, view.width, False), view, axes)
            yield jnp.where(differs, jnp.int32(differs_between_rows(op)), ZERO)


def _taken_from_grid(
    frame: Frame, node: Node, view: View, seen: set[object]
) -> Iterator[tuple[Node, View]]:
    views = frame.views_for(node, view)
    if views is None or node.op is None:
        yield node, view
        return
    for x, inner in zip(node.op.inputs, views, strict=True):
        if inner and inner != frame.packed_view(x) and (x, inner) not in seen:
            seen.add((x, inner))
            yield from _taken_from_grid(frame, x, inner, seen)


def differences(grid: Grid, value: Array, view: View) -> Array:
    """Where an array is not what its token's slot holds."""
    shared = grid.unpack(grid.pack(value, view), view)
    return (shared != value) & (shared == shared)


@once_per_frame
def _differs(frame: Frame, node: Node, view: View, interpret: Interpret) -> Array | None:
    """`(batch, width)`, or `None` for an array that is the same for all tokens."""
    grid = frame.grid
    value = frame.lazy(node)
    is_same = not any(node.shape[axis] > 1 and value.shape[axis] > 1 for axis in view.axes)
    if is_same and frame.axes.is_uniform(node, view):
        return None
    found = differences(grid, lax.stop_gradient(value), view)
    if (change := sensitivity(frame, node, interpret)) is not None:
        found |= differences(grid, change, view)
    return grid.by_cell(found, view) & grid.is_copy(view)


def sensitivity(frame: Frame, node: Node, interpret: Interpret) -> Array | None:
    """How `node` changes if all that is being differentiated changes a little.

    Two rows may hold equal values, and still have gradients of their own: from an input, or through
    a weight that starts at 0. Their changes then differ.
    """
    if not node.is_float or frame.is_probing:
        return None
    body, sources = _made_from(frame, node)
    values = [frame.own(x) if frame.packed_view(x) else frame.whole(x) for x in sources]
    taints = [taint_of(frame, x) if frame.placement[x].is_inexact else None for x in sources]
    varied = {i: values[i] for i, x in enumerate(sources) if x.is_float}
    if not varied:
        return None

    def made(some: dict[int, Array]) -> Array:
        inner = Frame(frame.analysis, frame.grid, is_probing=True)
        for i, x in enumerate(sources):
            inner.give(x, some.get(i, values[i]), taints[i])
        interpret(inner, body)
        return inner.whole(node)

    changes = {
        i: (noise(jnp.shape(x), i) * ~is_constant(x)).astype(x.dtype) for i, x in varied.items()
    }
    # Without a forward derivative, nothing shows that the rows agree.
    change = noise(node.shape)
    if not any(_lacks_forward_mode(frame, op) for op in body.walk()):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            change = jax.jvp(made, (lax.stop_gradient(varied),), (changes,))[1]
    value = frame.lazy(node)
    return jnp.where(is_constant(value), 0, lax.slice(change, [0] * node.ndim, jnp.shape(value)))


def _lacks_forward_mode(frame: Frame, op: Op) -> bool:
    is_entered = op in frame.placement.rewritten or isinstance(op, CustomVjp)
    is_opaque = not is_entered and holds(op.equation, (CustomVjp, FusedAttention))
    return op in frame.analysis.attention or is_opaque


def _made_from(frame: Frame, node: Node) -> tuple[Body, list[Node]]:
    """The operations on floats that lead to `node` on the grid, and the arrays that they read."""
    ops: set[Op] = set()
    sources: dict[Node, None] = {}
    pending = [node]
    while pending:
        x = pending.pop()
        op = x.maker
        is_on_grid = not frame.packed_view(x) or x in frame.placement.masked_sums
        if op and x.is_float and is_on_grid and not op.has_effects:
            pending += [] if op in ops else op.inputs
            ops.add(op)
        elif x.op or x.is_argument:
            sources[x] = None
    return Body([], sorted(ops, key=lambda op: op.number), [node]), list(sources)
