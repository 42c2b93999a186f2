"""One traced call, compiled. The latest are kept, so a call outside `jit` only has to be traced."""

import collections
import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxpack._core import masks
from jaxpack._core.arrays import is_traced
from jaxpack._core.runtime.compiling import warn_if_many
from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._transform.analysis import Analysis, analyse
from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import descendants
from jaxpack._transform.rules import rule_for
from jaxpack._transform.rules.rule import is_product
from jaxpack._transform.run import faults, meshes
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.run.results import run
from jaxpack._transform.trace.arguments import Traced
from jaxpack._transform.trace.builder import Builder
from jaxpack._transform.trace.graph import Graph, Op

MOST_KEPT = 16
_FEWER_PROGRAMS = (
    "Pass numbers that change as arrays, or call it under jax.jit. Plan with a few buckets, and "
    "pad batches to a few widths."
)


class Compiled:
    """
    Attributes:
        idle_for: why nothing is packed, if that is worth a warning.
        at_risk: the results that must show a fault: all floats, and what a fault can change.
    """

    def __init__(self, analysis: Analysis) -> None:
        placement = analysis.placement
        body = analysis.graph.body
        self.run = jax.jit(functools.partial(run, analysis))
        self.idle_for = _why_all_is_padded(analysis)
        inexact = (x for x in analysis.graph.nodes if placement[x].is_inexact)
        reached = descendants(body, inexact, placement.rewritten.__contains__)
        self.at_risk = [i for i, x in enumerate(body.results) if x.is_float or x in reached]


_KEPT: collections.OrderedDict[Hashable, Compiled] = collections.OrderedDict()
_COMPILATIONS: collections.Counter[int] = collections.Counter()
"""Those outside `jit`, for each series of primitives."""


def graph_of(traced: Traced, layout: AnyLayout) -> tuple[Graph, Geometry]:
    static = layout.batch, layout.seq_len, layout.capacity, isinstance(layout, SharedLayout)
    sizes = Geometry(*static, *meshes.split_of_rows(traced.marked, layout.batch))
    return Builder(rule_for).graph(traced.jaxpr), sizes


def run_packed(traced: Traced, layout: AnyLayout) -> list[Array]:
    graph, sizes = graph_of(traced, layout)
    settings = sizes, len(traced.marked), traced.returned
    if (compiled := _KEPT.pop((graph.key, settings), None)) is None:
        compiled = Compiled(analyse(graph, *settings))
        if not is_traced(*traced.marked):
            series = hash(tuple(op.equation.primitive for op in graph.ops))
            _COMPILATIONS[series] += 1
            warn_if_many(_COMPILATIONS[series], "a function under jaxpack.packed", _FEWER_PROGRAMS)
    _KEPT[graph.key, settings] = compiled
    if len(_KEPT) > MOST_KEPT:
        _KEPT.popitem(last=False)
    if reader := compiled.idle_for:
        # The kept program may come from other lines of source.
        reason = reason_for(graph.ops[reader.number] if isinstance(reader, Op) else reader)
        warn_once(f"jaxpack.packed packs nothing here: {reason}. jaxpack.explain says more.")
    values, fault = compiled.run(layout, traced.constants + traced.marked)
    message = functools.partial(_message, graph.ops, sizes.capacity)
    checked = faults.guarded({i: values[i] for i in compiled.at_risk}, message, *fault)
    return [checked.get(i, x) for i, x in enumerate(values)]


def _why_all_is_padded(analysis: Analysis) -> Op | str | None:
    placement, sizes = analysis.placement, analysis.sizes
    ops = list(analysis.graph.body.walk())
    if any(op in placement.rewritten or placement[x].is_packed for op in ops for x in op.outputs):
        return None
    is_costly = any(map(is_product, ops)) and sizes.capacity < sizes.batch * sizes.seq_len
    readers = filter(None, map(placement.padded_for.get, reversed(ops)))
    return next(readers, "no product works on each token alone" if is_costly else None)


def reason_for(reader: Op | str) -> str:
    if isinstance(reader, Op):
        return f"{faults.described(reader)} has no rule, and may read the padding"
    return reader


def _message(ops: Sequence[Op], capacity: int, code: int, lost: int, tokens: int) -> str:
    if code != faults.OVERFLOW:
        return faults.message_for(ops, code)
    return next(masks.capacity_faults(np.array([max(tokens, capacity) + lost]), 1, capacity))[1]()
