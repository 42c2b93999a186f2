"""One traced call, compiled. The latest are kept, so a call outside `jit` only has to be traced."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxpack._core import masks
from jaxpack._core.arrays import is_traced
from jaxpack._core.runtime import compat
from jaxpack._core.runtime.compiling import warn_if_many
from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._transform.analysis import Analysis, analyse
from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import descendants
from jaxpack._transform.costs import Cost, reason_for, shortfall
from jaxpack._transform.rules import rule_for
from jaxpack._transform.run import faults, meshes
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.run.results import run
from jaxpack._transform.trace.arguments import Traced, arrays_in, trace
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Graph, Op
from jaxpack._transform.trace.promises import BufferSizes, buffers

MOST_KEPT = 16
_FEWER_PROGRAMS = (
    "Pass numbers that change as arrays, or call it under jax.jit. Plan with a few buckets, and "
    "pad batches to a few widths."
)


class Compiled:
    """
    Attributes:
        shortfall: how little is packed and why, if that is worth a warning.
        at_risk: the results that must show a fault: all floats, and what a fault can change.
    """

    def __init__(self, analysis: Analysis) -> None:
        placement = analysis.placement
        body = analysis.graph.body
        self.run = jax.jit(functools.partial(run, analysis))
        self.shortfall = shortfall(analysis)
        inexact = (x for x in analysis.graph.nodes if placement[x].is_inexact)
        reached = descendants(body, inexact, placement.rewritten.__contains__)
        self.at_risk = [i for i, x in enumerate(body.results) if x.is_float or x in reached]


_KEPT: collections.OrderedDict[Hashable, Compiled] = collections.OrderedDict()
_COMPILATIONS: collections.Counter[int] = collections.Counter()
"""Those outside `jit`, for each series of primitives."""


def graph_of(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: tuple[int, ...],
    layout: AnyLayout,
    row_axes: Sequence[str] | None = None,
) -> tuple[Traced, Graph, Geometry]:
    static = layout.batch, layout.seq_len, layout.capacity
    arrays = [x for x in arrays_in(args, argnums) if isinstance(x, jax.Array)]
    by_row = [x for x in arrays if x.shape[:1] == static[:1]] or arrays
    is_shared = isinstance(layout, SharedLayout)
    sizes = Geometry(*static, is_shared, *meshes.split_of_rows(by_row, layout.batch, row_axes))
    with buffers((*buffers.value, BufferSizes(*static, sizes.devices))), compat.with_plain_calls():
        traced = trace(fn, args, kwargs, argnums, layout.batch)
        return traced, Builder(rule_for).graph(traced.jaxpr), sizes


def run_packed(traced: Traced, graph: Graph, sizes: Geometry, layout: AnyLayout) -> list[Array]:
    compiled = compiled_for(traced, graph, sizes)
    values, fault = compiled.run(layout, traced.constants + traced.marked)
    message = functools.partial(_message, graph.ops, sizes.capacity)
    checked = faults.guarded({i: values[i] for i in compiled.at_risk}, message, *fault)
    return [checked.get(i, x) for i, x in enumerate(values)]


def compiled_for(traced: Traced, graph: Graph, sizes: Geometry) -> Compiled:
    arrays = traced.constants + traced.marked
    settings = sizes, traced.batch, traced.returned
    if (compiled := _KEPT.pop((graph.key, settings), None)) is None:
        compiled = Compiled(analyse(graph, *settings))
        if not is_traced(*(arrays[i] for i in traced.batch)):
            series = hash(tuple(op.equation.primitive for op in graph.ops))
            _COMPILATIONS[series] += 1
            warn_if_many(_COMPILATIONS[series], "a function under jaxpack.packed", _FEWER_PROGRAMS)
    _KEPT[graph.key, settings] = compiled
    if len(_KEPT) > MOST_KEPT:
        _KEPT.popitem(last=False)
    # A `packed` around this one may pack the rest.
    if compiled.shortfall and not buffers.value:
        _warn(graph, *compiled.shortfall)
    return compiled


def _warn(graph: Graph, share: float, cost: Cost) -> None:
    # The kept program may come from other lines of source.
    op = graph.ops[cost.op.number]
    reason = f"{faults.described(op)} runs padded, since {cost.reason}"
    if isinstance(cost.reason, Op):
        reason = reason_for(graph.ops[cost.reason.number])
    packs = f"only {share:.0%} of the work" if share else "nothing"
    warn_once(f"jaxpack.packed packs {packs} here: {reason}. jaxpack.explain says more.")


def _message(ops: Sequence[Op], capacity: int, code: int, lost: int, tokens: int) -> str:
    if code != faults.OVERFLOW:
        return faults.message_for(ops, code)
    return next(masks.capacity_faults(np.array([max(tokens, capacity) + lost]), 1, capacity))[1]()
