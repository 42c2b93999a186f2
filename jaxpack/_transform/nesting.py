"""The order of two calls of `packed`, one directly around the other.

Cross-attention is packed by the layout of its queries, and only if that call is the inner one.
The other way round, the inner call's checks would read the scores of every padded query.
"""

import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxpack._transform.analysis import analyse
from jaxpack._transform.program import graph_of
from jaxpack._transform.run.grid import AnyLayout


class Wrapping(NamedTuple):
    """What `packed` was given."""

    fn: Callable[..., Any]
    layout: AnyLayout
    argnums: tuple[int, ...]


WRAPPINGS: weakref.WeakKeyDictionary[Callable[..., Any], Wrapping] = weakref.WeakKeyDictionary()
"""For each function that `packed` has returned."""


def belongs_outside(
    outer: Wrapping, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Wrapping | None:
    """The call that `outer` wraps, if the two must change places."""
    inner = WRAPPINGS.get(outer.fn) if isinstance(outer.fn, types.FunctionType) else None
    if inner is None:
        return None

    def attends_across(each: Wrapping) -> bool:
        traced, graph, sizes = graph_of(inner.fn, args, kwargs, each.argnums, each.layout)
        found = analyse(graph, sizes, traced.batch, traced.returned).attention.values()
        return any(x.scheme.is_cross for x in found)

    return inner if attends_across(outer) and not attends_across(inner) else None
