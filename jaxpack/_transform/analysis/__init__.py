"""The passes that decide how a graph runs. Each reads the tables before it, and returns its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxpack._transform.analysis.attention import Attention, describe_attention
from jaxpack._transform.analysis.axes import AxisTable
from jaxpack._transform.analysis.following import follow_axes
from jaxpack._transform.analysis.grids import ResultKinds, find_grids
from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import Origins, descendants, find_origins
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.analysis.placement import place
from jaxpack._transform.rules.rule import is_product
from jaxpack._transform.trace.graph import Body, Graph, Node, Op


class Analysis(NamedTuple):
    """It holds none of a call's arrays."""

    graph: Graph
    sizes: Geometry
    origins: Origins
    axes: AxisTable
    results: ResultKinds
    placement: Placement
    attention: Mapping[Op, Attention]
    in_attention: frozenset[Op]


def analyse(graph: Graph, sizes: Geometry, marked: int, returned: int) -> Analysis:
    """The last `marked` parameters hold the batch, and the first `returned` results go back."""
    batch = graph.body.params[len(graph.body.params) - marked :]
    grids = [x for x in batch if x.shape[1:2] == (sizes.seq_len,)]
    _check_is_reached(graph.body, grids)
    origins = find_origins(graph)
    from_arguments, axes = follow_axes(graph, batch, sizes, origins)
    results = find_grids(graph.body, returned, grids, sizes, from_arguments)
    placement = place(graph, sizes, origins, axes, results)
    attention = describe_attention(placement, origins)
    inside = frozenset(op for match in placement.matches.values() for op in match.inside)
    return Analysis(graph, sizes, origins, axes, results, placement, attention, inside)


def _check_is_reached(body: Body, batch: Sequence[Node]) -> None:
    reached = descendants(body, batch)
    readers = Body([], [op for op in body.ops if not reached.isdisjoint(op.inputs)], [])
    has_products, reach_products = (any(map(is_product, x.walk())) for x in (body, readers))
    if not readers.ops or (has_products and not reach_products):
        raise ValueError(
            "the marked arguments reach no operation that can be packed. If the function closes "
            "over the batch, pass the batch as an argument instead, and name it in argnums."
        )
