"""Running a whole program, and what it gives back where it has computed nothing.

An entry that was not computed is 0 if it is known to lie on padding, and an error otherwise.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpack._transform.analysis import Analysis
from jaxpack._transform.rules.rule import EXACT
from jaxpack._transform.run import faults, meshes
from jaxpack._transform.run.frame import Frame, refit
from jaxpack._transform.run.grid import AnyLayout, Grid, real_cells
from jaxpack._transform.run.interpreter import interpret
from jaxpack._transform.run.taint import everywhere, in_full, is_masked, taint_of
from jaxpack._transform.trace.graph import Node, explicit_mesh

ABSORBED = 16.0
"""A sum whose rounding step is this large has lost any ordinary number that was added to it."""


def run(
    analysis: Analysis, layout: AnyLayout, arrays: list[Array]
) -> tuple[list[Array], list[Array]]:
    """The results, and the fault with the numbers for its message."""
    mesh = analysis.sizes.mesh
    explicit = explicit_mesh(analysis.graph.nodes)
    if explicit is None:
        return _run(analysis, layout, arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        given = jax.tree.map(functools.partial(meshes.moved_to, mesh), (layout, arrays))
        values, fault = _run(analysis, *given)
    pairs = zip(values, analysis.graph.body.results, strict=True)
    values = [meshes.moved_to(explicit, x, meshes.spec_of(node)) for x, node in pairs]
    return values, [meshes.moved_to(explicit, x) for x in fault]


def _run(
    analysis: Analysis, layout: AnyLayout, arrays: list[Array]
) -> tuple[list[Array], list[Array]]:
    sizes = analysis.sizes
    body = analysis.graph.body
    views = [*analysis.axes.views.values()] if sizes.batch * sizes.seq_len else []
    views += [x.scheme.keys for x in analysis.attention.values()]
    frame = Frame(analysis, Grid.of(layout, sizes, sorted({x.tokens.extent for x in views})))
    for node, array in zip(body.params, arrays, strict=True):
        frame.give(node, array)
    interpret(frame, body)
    values = [jnp.asarray(frame.whole(node)) for node in body.results]
    fault = jnp.where(layout.overflow > 0, jnp.int32(faults.OVERFLOW), EXACT)
    for i, node in enumerate(body.results):
        if node.op and analysis.placement[node].is_inexact:
            taint = taint_of(frame, node)
            if i in analysis.results.on_grid:
                values[i], taint = _with_padding(frame, node, values[i], real_cells(layout))
            taint = faults.attributed(taint, faults.reads_padding(node.op))
            fault = jnp.maximum(fault, faults.fault_in(taint))
    tokens = layout.capacity if sizes.is_shared else layout.seqlens.sum()
    return values, [fault, layout.overflow, jnp.int32(tokens)]


def _with_padding(frame: Frame, node: Node, value: Array, real: Array) -> tuple[Array, Array]:
    """A result on the grid, with 0 for what was not computed on padding, and its taint."""
    assert node.op
    tracked = frame.axes.tracked(node)

    def spread(x: Array) -> Array:
        return refit(x, tracked, range(node.ndim))

    taint = spread(in_full(taint_of(frame, node), [node.shape[axis] for axis in tracked]))
    is_missing = (taint > EXACT) & ~jnp.expand_dims(real, range(2, node.ndim))
    is_kept = taint == faults.KEPT
    if frame.placement.has_added_mask(node):
        is_hidden = is_missing & spread(is_masked(frame, node, -jnp.abs(value)))
        is_absorbed = jnp.abs(value) * jnp.finfo(node.dtype).eps >= ABSORBED
        is_weak = is_hidden & ~spread(everywhere(frame, is_absorbed, node))
        is_hidden &= ~is_weak | spread(everywhere(frame, value < 0, node))
        fault = jnp.where(is_weak & is_hidden, faults.weakly_masked(node.op), EXACT)
        taint = jnp.where(is_hidden, fault, taint)
        is_missing &= ~is_hidden
        is_kept |= is_hidden.any()
    on_padding = jnp.where(is_kept, jnp.int32(faults.kept_by_mask(node.op)), EXACT)
    taint = jnp.where(is_missing, on_padding, taint)
    return jnp.where(is_missing, jnp.zeros_like(value), value), taint
