"""Running the work on single tokens of a loop over chunks beforehand, on the real tokens alone."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.primitives import lookup, true_indices
from jaxpack._transform.analysis.chunks import Cells, Chunked
from jaxpack._transform.rules.rule import Rule, broadcast
from jaxpack._transform.run import meshes
from jaxpack._transform.run.calls import Boundary, Crossing
from jaxpack._transform.run.frame import Frame, on_cells, refit
from jaxpack._transform.trace.graph import Body, Node


class ChunkBoundary(Boundary):
    """The loop also runs over what was computed ahead, and over which of its cells are real."""

    def entering(self, frame: Frame) -> list[Crossing]:
        chunked = frame.analysis.chunks[self.op]
        real = _real_cells(frame, chunked)
        order = _Order(frame, real, chunked.shape)
        given = [
            order.gathered(frame.whole(x.outer), chunked.cells[x.inner]) for x in chunked.given
        ]
        step = functools.partial(_on_one_chunk, chunked, _from_outside(frame, chunked))
        if remat := chunked.remat:
            step = functools.partial(remat.run, [step], selector=None)
        pairs = zip(lax.map(step, given), chunked.results, strict=True)
        found = [order.scattered(x, chunked.cells[node]) for x, node in pairs]
        return [*super().entering(frame), (found, real)]  # type: ignore[list-item]

    def through(self, frame: Frame, body: Body, given: list[Crossing]) -> list[Crossing]:
        chunked = frame.analysis.chunks[self.op]
        *given, (values, real) = given
        frame = frame.nested()
        frame.spared |= {x for op in chunked.ops for x in op.outputs}
        for node, value in zip(chunked.results, values, strict=True):
            frame.ahead[node] = value, refit(real, chunked.cells[node], frame.axes.tracked(node))
        return super().through(frame, body, given)


def _real_cells(frame: Frame, chunked: Chunked) -> Array:
    """`(chunks, *cells)`."""
    first = chunked.first
    source = chunked.cutting[0].inputs[0] if chunked.cutting else first.outer
    real = on_cells(frame.grid.real(chunked.view), chunked.view, range(source.ndim))
    for op in chunked.cutting:
        (real,) = op.apply(real)
    axes = [0, *(axis + 1 for axis in chunked.cells[first.inner])]
    real = refit(real, range(real.ndim), axes, jnp.any)
    return broadcast(real, [first.outer.shape[axis] for axis in axes])


def _from_outside(frame: Frame, chunked: Chunked) -> dict[Node, Array]:
    own = {x for op in chunked.ops for x in op.outputs} | {x.inner for x in chunked.given}
    return {x: frame.whole(x) for op in chunked.ops for x in op.inputs if x not in own}


def _on_one_chunk(chunked: Chunked, outside: dict[Node, Array], given: list[Array]) -> list[Array]:
    values = outside | {link.inner: x for link, x in zip(chunked.given, given, strict=True)}
    for op in chunked.ops:
        inputs = [values[x] for x in op.inputs]
        if isinstance(op, Rule):
            own = chunked.cells.get(op.outputs[0], ())
            found = op.apply(*(_thin(op, i, x, own, chunked) for i, x in enumerate(inputs)))
        else:
            found = meshes.bind_unknown(op, inputs)
        values.update(zip(op.outputs, found, strict=True))
    return [values[x] for x in chunked.results]


def _thin(op: Rule, place: int, x: Array, cells: Cells, chunked: Chunked) -> Array:
    """An input that is the same for all cells, with size 1 along them, to fit any chunk."""
    for axis, to in op.followed[place].items():
        if to in cells and op.inputs[place] not in chunked.cells:
            x = lax.slice_in_dim(x, 0, 1, axis=axis)
    return x


class _Order:
    """Moves the real cells of stacked chunks to the first few chunks, and back.

    A chunk's first cell axis, which a mesh usually splits, comes before the chunks in the tables.
    """

    def __init__(self, frame: Frame, real: Array, shape: tuple[int, ...]) -> None:
        self.whole = real.swapaxes(0, 1).shape
        self.few = shape[1], shape[0], *shape[2:]
        is_even = not any(x[0] % frame.grid.sizes.devices for x in (self.whole, self.few))
        self.take = frame.grid.take if is_even else lookup
        real = real.swapaxes(0, 1).ravel()
        cells = true_indices(real, math.prod(self.few))
        # The spare places repeat a real token, as filler does.
        self.cells = jnp.where(cells < real.size, cells, cells[0].clip(max=real.size - 1))
        self.places = jnp.where(real, real.cumsum(dtype=jnp.int32) - 1, 0)

    def gathered(self, x: Array, cells: tuple[int, ...]) -> Array:
        return self._moved(x, cells, self.cells, self.few)

    def scattered(self, x: Array, cells: tuple[int, ...]) -> Array:
        return self._moved(x, cells, self.places, self.whole)

    def _moved(
        self, x: Array, cells: tuple[int, ...], picks: Array, shape: tuple[int, ...]
    ) -> Array:
        axes = [cells[0] + 1, 0, *(axis + 1 for axis in cells[1:])]
        x = jnp.moveaxis(x, axes, range(len(axes)))
        found = self.take(x.reshape(-1, *x.shape[len(axes) :]), picks)
        return jnp.moveaxis(found.reshape(*shape, *found.shape[1:]), range(len(axes)), axes)
