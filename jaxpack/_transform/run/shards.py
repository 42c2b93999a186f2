"""Interpreting the body of a `shard_map`. Each device has its share of rows and of slots."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxpack._transform.analysis.labels import Extent
from jaxpack._transform.rules.calls import Link, Shares
from jaxpack._transform.rules.collectives import OnShards
from jaxpack._transform.rules.elementwise import varying_over
from jaxpack._transform.run import meshes
from jaxpack._transform.run.calls import Boundary, Crossing
from jaxpack._transform.run.frame import Frame, refit
from jaxpack._transform.run.grid import Grid
from jaxpack._transform.run.taint import in_full, taint_of, worst_over
from jaxpack._transform.trace.graph import Op


class ShardBoundary(Boundary):
    """A taint crosses on the axes that are tracked outside, split as its array is."""

    op: OnShards

    def call(self, frame: Frame) -> None:
        op = self.op
        exits = op.exits

        def local(inner: Frame) -> list[Crossing]:
            self.interpret(inner, op.bodies[0])
            return [self._leaving(inner, link) for link in exits]

        specs = _specs(frame, exits, op.params["out_specs"])
        for link, (value, taint) in zip(
            exits, self._inside(frame, op.entries, local, specs), strict=True
        ):
            if view := frame.packed_view(link.outer):
                value = frame.grid.regrouped(value, view, frame.grid.sizes.devices)
            frame.give(link.outer, value, taint)

    def ask(self, frame: Frame, kernel: Op, answer: Callable[[Frame], Any]) -> Any:
        """A kernel's answers on each device, stacked, from a `shard_map` that computes no more."""
        axes = self._axes_of_answers(kernel)

        def local(inner: Frame) -> Any:
            return jax.tree.map(lambda x: varying_over(x[None], axes), answer(inner))

        return self._inside(
            frame, frame.analysis.kernels[kernel].entries, local, jax.P(axes or None)
        )

    def _axes_of_answers(self, kernel: Op) -> tuple[str, ...]:
        varying = kernel.outputs[0].aval.manual_axis_type.varying
        axes = self.op.mesh_axes
        return tuple(sorted(axes & varying if self.op.params["check_vma"] else axes))

    def _inside(
        self, frame: Frame, links: Sequence[Link], function: Callable[[Frame], Any], specs: Any
    ) -> Any:
        """Call `function` on each device, with a frame that has these parameters."""
        op, axes = self.op, frame.axes
        views = filter(None, map(axes.views.get, op.bodies[0].nodes()))
        extents = sorted({view.tokens.extent for view in views})
        sizes = frame.grid.sizes
        sizes = sizes._replace(axes=(), multiple=math.lcm(sizes.multiple, sizes.devices))
        masks = frame.analysis.kernels.items()
        known = {x.number: own for own, x in masks if x.host is op and x.number in frame.answers}

        def local(plans: list[Any], answers: Any, given: list[Crossing]) -> Any:
            grid = Grid(dict(zip(extents, plans, strict=True)), sizes, _alike(op, extents))
            inner = Frame(frame.analysis, grid, frame.is_probing)
            inner.answers = jax.tree.map(lambda x: x[0], answers)
            for link, (value, taint) in zip(links, given, strict=True):
                if taint is not None:
                    taint = refit(taint, axes.tracked(link.outer), axes.tracked(link.inner))
                inner.give(link.inner, value, taint)
            return function(inner)

        own = dict(zip(op.entries, op.params["in_specs"], strict=True))
        in_specs = (
            [jax.P(extent.mesh_axes or None) for extent in extents],
            {number: jax.P(self._axes_of_answers(x) or None) for number, x in known.items()},
            _specs(frame, links, [own[link] for link in links]),
        )
        mesh = meshes.automatic(op.params["mesh"])
        options: Any = {"axis_names": op.mesh_axes, "check_vma": op.params["check_vma"]}
        return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=specs, **options)(
            [frame.grid.plans[extent._replace(shares=())] for extent in extents],
            {number: frame.answers[number] for number in known},
            [self._entering(frame, link) for link in links],
        )

    def _entering(self, frame: Frame, link: Link) -> Crossing:
        x = link.outer
        taint = self.taint_like(frame, x, x) if frame.placement[x].is_inexact else None
        if not (inner := frame.packed_view(link.inner)):
            return frame.whole(x), taint
        view = frame.axes.views[x]
        return frame.grid.regrouped(frame.own(x), view, inner.tokens.extent.devices), taint

    def _leaving(self, frame: Frame, link: Link) -> Crossing:
        x = link.inner
        value = frame.own(x) if frame.packed_view(link.outer) else frame.whole(x)
        if not frame.placement[link.outer].is_inexact:
            return value, None
        tracked = frame.axes.tracked(link.outer)
        taint = refit(taint_of(frame, x), frame.axes.tracked(x), tracked)
        taint = in_full(taint, [x.shape[axis] for axis in tracked])
        split = jax.tree.leaves(tuple(_spec(link, tracked)))
        return value, varying_over(worst_over(taint, self.op.mesh_axes - {*split}), split)


def _specs(frame: Frame, links: Sequence[Link], of_values: Sequence[Any]) -> list[Any]:
    pairs = zip(links, of_values, strict=True)
    return [(spec, _spec(link, frame.axes.tracked(link.outer))) for link, spec in pairs]


def _spec(link: Link, axes: Sequence[int]) -> Any:
    splits: Sequence[Shares] = link.splits or ()
    return jax.P(*(tuple(name for name, _ in splits[axis]) or None for axis in axes))


def _alike(op: OnShards, extents: Sequence[Extent]) -> tuple[str, ...]:
    """The mesh axes along which the devices hold the same rows."""
    return tuple(sorted(op.mesh_axes.difference(*(extent.mesh_axes for extent in extents))))
