"""Checking that rows which share a token agree on all that goes into it."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform import axes, meshes, rules, states
from jaxpack._transform.faults import ZERO, differs_between_rows, is_constant
from jaxpack._transform.graph import Node, Op
from jaxpack._transform.grid import Grid
from jaxpack._transform.labels import View
from jaxpack._transform.run import Run, State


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
    found = _by_cell(grid, differences(grid, lax.stop_gradient(value), view), view)
    if node.is_float:
        # Equal values may still have gradients of their own.
        found |= _has_other_origin(run, node, view) & ~is_constant(value)
    return found & grid.real(view)


def _by_cell(grid: Grid, flags: Array, view: View) -> Array:
    return grid.to_front(flags, view).reshape(grid.sizes.batch, view.width, -1).any(-1)


def _has_other_origin(run: Run, node: Node, view: View) -> Array:
    grid = run.grid
    places = grid.places(view)
    rows, columns = (grid.window(x[places.slots], view) for x in (places.rows, places.columns))
    shape = run.lazy(node).shape
    if view.row is None or shape[view.row] == 1:
        return columns != view.tokens.offset + jnp.arange(view.width)[None]
    is_other = rows != jnp.arange(run.batch)[:, None]
    if node.is_argument or view.is_flat or shape[view.column] > 1:
        return is_other & node.is_argument
    found = jnp.zeros_like(is_other)
    for source, axis in _arguments_by_row(node, view.row):
        given = run.whole(source)
        table = jnp.moveaxis(given, axis, 0).reshape(run.batch, -1)
        is_same = (table[:, None] == table[None]).all(-1) & is_constant(given)
        found |= is_other & ~jnp.take_along_axis(is_same, rows, 1)
    return found


def _arguments_by_row(node: Node, axis: int) -> list[tuple[Node, int]]:
    seen = {(node, axis): None}
    pending = [(node, axis)]
    while pending:
        node, axis = pending.pop()
        if op := node.maker:
            for each in zip(op.inputs, rules.along(op, axis) or (), strict=False):
                if each[1] is not None and each not in seen:
                    seen[each] = None  # type: ignore[index]
                    pending.append(each)  # type: ignore[arg-type]
    return [each for each in seen if each[0].is_argument]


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
