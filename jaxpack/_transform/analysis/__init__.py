"""The passes that decide how a graph runs. Each reads the tables before it, and returns its own."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from jaxpack._transform.analysis.arising import find_first_grids
from jaxpack._transform.analysis.attention import Attention, describe_attention
from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.chunks import Chunked, find_chunks
from jaxpack._transform.analysis.following import follow_axes
from jaxpack._transform.analysis.grids import ResultKinds, find_grids
from jaxpack._transform.analysis.kernels import KernelMask, describe_kernels
from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import Origins, descendants, find_origins
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.analysis.placement import place
from jaxpack._transform.rules.kernels import Sealed
from jaxpack._transform.rules.rule import is_product
from jaxpack._transform.trace.graph import Body, Graph, Node, Op


class Analysis(NamedTuple):
    """It holds none of a call's arrays. One that `is_counted` is not run, so needs no fallback."""

    graph: Graph
    sizes: Geometry
    origins: Origins
    axes: AxisTable
    results: ResultKinds
    placement: Placement
    attention: Mapping[Op, Attention]
    in_attention: frozenset[Op]
    kernels: Mapping[Op, KernelMask]
    chunks: Mapping[Op, Chunked]
    is_counted: bool = False


def analyse(graph: Graph, sizes: Geometry, marked: Sequence[int], returned: int) -> Analysis:
    """The `marked` parameters hold the batch, and the first `returned` results go back."""
    batch = [graph.body.params[i] for i in marked]
    grids, in_place = find_first_grids(graph, batch, sizes)
    _check_is_reached(graph.body, grids)
    origins = find_origins(graph)
    from_arguments, axes = follow_axes(graph, batch, grids, sizes, origins)
    shares = {view.tokens.extent.devices for view in axes.views.values()}
    sizes = sizes._replace(multiple=math.lcm(*shares))
    results = find_grids(graph.body, returned, in_place, sizes, from_arguments)
    placement = place(graph, sizes, origins, axes, results)
    attention = describe_attention(placement, origins)
    inside = frozenset(op for match in placement.matches.values() for op in match.inside)
    masks = describe_kernels(graph, placement, origins)
    chunks = find_chunks(graph, placement, sizes)
    return Analysis(
        graph, sizes, origins, axes, results, placement, attention, inside, masks, chunks
    )


def _check_is_reached(body: Body, grids: Set[Node]) -> None:
    reached = descendants(body, grids)
    readers = Body(
        [], [op for op in body.ops if not reached.isdisjoint((*op.inputs, *op.outputs))], []
    )
    has_products, reach_products = (any(map(_is_costly, x.walk())) for x in (body, readers))
    if not readers.ops or (has_products and not reach_products):
        raise ValueError(
            "the marked arguments reach no operation that can be packed. If the function closes "
            "over the batch, pass the batch as an argument instead, and name it in argnums."
        )


def _is_costly(op: Op) -> bool:
    return is_product(op) or isinstance(op, Sealed)
