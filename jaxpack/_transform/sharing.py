"""Checking that rows which share a token agree on all that goes into it."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform import axes, meshes, states
from jaxpack._transform.faults import ZERO, differs_between_rows, is_constant
from jaxpack._transform.graph import Body, Node, Op, holds
from jaxpack._transform.grid import Grid, noise
from jaxpack._transform.labels import View
from jaxpack._transform.run import Run, State

PROBING = "probing"
"""In an interpreter's memo while it computes a sensitivity."""


def doubted(
    run: Run, state: State, node: Node, view: View, tracked: Sequence[int], op: Op
) -> State:
    """`state`, and a fault for each token whose slot was computed from other inputs."""
    if not run.grid.sizes.is_shared:
        return state
    for source, inner in dict.fromkeys(_taken_from_grid(run, node, view, {node})):
        if ("differs", source, inner) not in run.memo:
            run.memo["differs", source, inner] = _differs(run, source, inner)
        if (differs := run.memo["differs", source, inner]) is None:
            continue
        cells = jnp.zeros_like(run.grid.places(view).real)
        cells = lax.dynamic_update_slice_in_dim(cells, differs, inner.tokens.offset, 1)
        differs = states.on_cells(run.grid.window(cells, view), view, tracked)
        state = states.worst(state, jnp.where(differs, jnp.int32(differs_between_rows(op)), ZERO))
    return state


def _taken_from_grid(
    run: Run, node: Node, view: View, seen: set[object]
) -> Iterator[tuple[Node, View]]:
    views = run.views_for(node, view)
    if views is None or node.op is None:
        yield node, view
        return
    for x, inner in zip(node.op.inputs, views, strict=True):
        if inner and not (x.is_packed and inner == x.home) and (x, inner) not in seen:
            seen.add((x, inner))
            yield from _taken_from_grid(run, x, inner, seen)


def differences(grid: Grid, value: Array, view: View) -> Array:
    """Where an array is not what its token's slot holds."""
    shared = grid.unpack(grid.pack(value, view), view)
    return (shared != value) & (shared == shared)


def _differs(run: Run, node: Node, view: View) -> Array | None:
    """`(batch, width)`, or `None` for an array that is the same for all tokens."""
    grid = run.grid
    value = run.lazy(node)
    if not any(node.shape[axis] > 1 and value.shape[axis] > 1 for axis in view.axes):
        return None
    found = differences(grid, lax.stop_gradient(value), view)
    if (change := sensitivity(run, node)) is not None:
        found |= differences(grid, change, view)
    by_cell = grid.to_front(found, view).reshape(grid.sizes.batch, view.width, -1).any(-1)
    return by_cell & grid.real(view)


def sensitivity(run: Run, node: Node) -> Array | None:
    """How `node` changes if all that is being differentiated changes a little.

    Two rows may hold equal values, and still have gradients of their own: from an input, or through
    a weight that starts at 0. Their changes then differ.
    """
    if not node.is_float or PROBING in run.memo:
        return None
    body, sources = _made_from(node)
    values = [run.at(x, x.home) if x.is_packed else run.whole(x) for x in sources]
    known = [run.state(x) if x.is_inexact else None for x in sources]
    varied = {i: values[i] for i, x in enumerate(sources) if x.is_float}
    if not varied:
        return None

    def made(some: dict[int, Array]) -> Array:
        inner = run.apart()
        inner.memo[PROBING] = True
        for i, x in enumerate(sources):
            inner.give(x, some.get(i, values[i]), known[i])
        inner.run(body)
        return inner.whole(node)

    changes = {
        i: (noise(jnp.shape(x), i) * ~is_constant(x)).astype(x.dtype) for i, x in varied.items()
    }
    # Without a forward derivative, nothing shows that the rows agree.
    change = noise(node.shape)
    if not any(map(_lacks_forward_mode, body.walk())):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            change = jax.jvp(made, (lax.stop_gradient(varied),), (changes,))[1]
    value = run.lazy(node)
    return jnp.where(is_constant(value), 0, lax.slice(change, [0] * node.ndim, value.shape))


def _lacks_forward_mode(op: Op) -> bool:
    is_entered = op.is_rewritten or (op.name == "custom_vjp_call" and op.bodies)
    return bool(op.attention) or (not is_entered and holds(op.equation, "custom_vjp_call"))


def _made_from(node: Node) -> tuple[Body, list[Node]]:
    """The operations on floats that lead to `node` on the grid, and the arrays that they read."""
    ops: set[Op] = set()
    sources: dict[Node, None] = {}
    pending = [node]
    while pending:
        x = pending.pop()
        op = x.maker
        if op and x.is_float and not x.is_packed and not op.equation.effects:
            pending += [] if op in ops else op.inputs
            ops.add(op)
        elif x.op or x.is_argument:
            sources[x] = None
    return Body([], sorted(ops, key=lambda op: op.number), [node]), list(sources)


def picked(run: Run, op: Op) -> Array | None:
    """Each row's own entries of a packed array, such as its labels' logits, without unpacking."""
    table, indices = op.inputs
    view = table.home
    numbers = op.params["dimension_numbers"]
    if not table.is_packed or table.may_be_zero or run.grid.sizes.axes or view is None:
        return None
    batched = numbers.operand_batching_dims
    if sorted(batched) != sorted(view.axes) or axes.is_mixed(op, table, 0):
        return None
    paired = dict(zip(batched, numbers.start_indices_batching_dims, strict=True))
    of_indices = view._replace(row=paired.get(view.row), column=paired[view.column])
    slots = run.grid.window(run.grid.places(view).slots, view)
    slots = states.on_cells(slots, of_indices, range(indices.ndim))
    starts = run.whole(indices).astype(jnp.int32)
    starts = jnp.concatenate([starts, jnp.broadcast_to(slots, (*starts.shape[:-1], 1))], -1)
    numbers = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        tuple(sorted((*numbers.collapsed_slice_dims, *batched))),
        (*numbers.start_index_map, view.column),
    )
    changes = {"dimension_numbers": numbers, "indices_are_sorted": False, "unique_indices": False}
    return meshes.bind(op, run.at(table, view), starts, **changes)[0]
