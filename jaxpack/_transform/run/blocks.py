"""Running a block that was declared `per_token` on the packed buffer."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._transform.analysis.labels import View
from jaxpack._transform.rules.kernels import PerToken
from jaxpack._transform.rules.rule import EXACT, broadcast
from jaxpack._transform.run import meshes
from jaxpack._transform.run.faults import fault_in, reads_padding
from jaxpack._transform.run.frame import Frame, Interpret, refit
from jaxpack._transform.run.grid import Grid
from jaxpack._transform.run.sharing import taint_in_view
from jaxpack._transform.run.taint import once_packed, taint_of, worst


def run_per_token(frame: Frame, op: PerToken, interpret: Interpret) -> None:
    grid = frame.grid
    version = frame.placement.blocks[op]
    assert version
    view = frame.axes.views[op.tokens[0]]
    sizes = [version.closed.in_avals[0].shape[axis] for axis in view.axes]
    inputs = [_resized(grid, frame.at(x, view), view, sizes) for x in op.tokens]
    found = meshes.bind_unknown(op, inputs + list(map(frame.whole, op.others)), version.run)
    taints = [taint_in_view(frame, x, view, view.axes, op, interpret) for x in op.tokens]
    of_others = (fault_in(taint_of(frame, x)) for x in op.others if frame.placement[x].is_inexact)
    taint = once_packed(worst(EXACT, *taints, *of_others), frame.real(view, view.axes), False)
    for out, value in zip(op.outputs, found, strict=True):
        tracked = frame.axes.tracked(out)
        if frame.packed_view(out):
            packed = _resized(grid, value, view, list(grid.packed_sizes(view).values()))
            frame.give(out, packed, refit(taint, view.axes, tracked))
        else:
            fault = broadcast(jnp.int32(reads_padding(op)), [1] * len(tracked))
            frame.give(out, jnp.zeros(out.shape, out.dtype), fault)


def _resized(grid: Grid, x: Array, view: View, sizes: list[int]) -> Array:
    """The slots over axes of these sizes. Any more of them repeat the last."""
    x = grid.to_front(x, view)[: math.prod(sizes)]
    x = jnp.pad(x, [(0, math.prod(sizes) - len(x))] + [(0, 0)] * (x.ndim - 1), "edge")
    return jnp.moveaxis(x.reshape(*sizes, *x.shape[1:]), range(len(sizes)), view.axes)
