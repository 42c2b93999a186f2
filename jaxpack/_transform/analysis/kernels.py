"""How blocks that cannot be rewritten run: at which size, and with which mask."""

import math
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from jaxpack._core.runtime import compat
from jaxpack._transform.analysis.labels import Geometry
from jaxpack._transform.analysis.origins import Origins
from jaxpack._transform.analysis.placed import Placement
from jaxpack._transform.rules.calls import Link
from jaxpack._transform.rules.collectives import OnShards
from jaxpack._transform.rules.kernels import FusedAttention, PerToken
from jaxpack._transform.rules.rule import Rule, sized
from jaxpack._transform.trace.graph import Graph, Node, Op
from jaxpack._transform.trace.promises import Version

DEEPEST_MASK = 24
"""A kernel's mask is compared with another's as far back as this many operations."""


def fitting(op: PerToken, table: Placement, sizes: Geometry) -> Version | None:
    """The first version whose smaller axes are those of the tokens, and that holds all slots."""
    axes = table.axes
    view = axes.views[op.tokens[0]]
    # An array for each row or token that is not in `argnums` would not be packed along.
    if any(axes.tracked(x) or not axes.is_uniform(x, view) for x in op.others):
        return None
    # A token may be computed on another device than its row's.
    if not compat.named_axes(op.equation).isdisjoint(view.tokens.extent.mesh_axes):
        return None
    if not all(x.ndim > max(view.axes) and axes.fits(x, view) for x in op.tokens):
        return None
    for version in op.smaller:
        shapes = [x.shape for x in version.closed.in_avals[: len(op.tokens)]]
        own = {axis: shapes[0][axis] for axis in view.axes}
        outputs = [x for x in op.outputs if op.shared_in(version, x)]
        fits = shapes == [sized(x.shape, own) for x in op.tokens]
        fits &= math.prod(own.values()) >= sizes.slots(view.tokens.extent)
        if fits and outputs and all(axes.views.get(x) == view for x in outputs):
            return version
    return None


def can_probe(op: FusedAttention, table: Placement, is_shared: bool) -> bool:
    """Whether to ask the kernel whom it sees. With shared prefixes, its output is packed too."""
    if any(table[x].is_inexact for x in op.others):
        return False
    if not is_shared:
        return any(table[x].is_inexact for x in op.tokens)
    views = [table.axes.views.get(x) for x in (*op.tokens, op.outputs[0])]
    are_whole = all(x and x.width == x.tokens.extent.width and not x.is_flat for x in views)
    return are_whole and len({x.tokens for x in views if x}) == 1 and views[1] == views[2]


class KernelMask(NamedTuple):
    """
    Attributes:
        number: kernels that have the same one are the same function of q, k and v.
        sources: the arrays that its other operands are made from, by operations that have rules.
        host: the `shard_map` that it lies in, and the `entries` of that which lead to the sources.
        may_fade: a bias or dropout may bring a key's weight to 0, though no mask hides the key.
    """

    number: int
    sources: frozenset[Node]
    host: OnShards | None
    entries: tuple[Link, ...]
    may_fade: bool


def describe_kernels(graph: Graph, table: Placement, origins: Origins) -> Mapping[Op, KernelMask]:
    kernels = [op for op in table.blocks if isinstance(op, FusedAttention)]
    maps = (op for op in graph.ops if kernels and isinstance(op, OnShards))
    hosts = {inner: op for op in maps for inner in op.bodies[0].walk()}
    numbers: dict[Hashable, int] = {}
    found: dict[Op, KernelMask] = {}
    for op in kernels:
        host = hosts.get(op)
        recipe = _Recipe(host, numbers)
        views = ((x.aval, table.axes.views.get(x)) for x in (*op.tokens, op.outputs[0]))
        key = op.settings, host and host.mesh_settings, *views, *map(recipe.name, op.others)
        may_fade = any(x.is_float or x in origins.random for x in op.others if 0 not in x.shape)
        may_fade |= op.promise is not None
        number = numbers.setdefault(key, len(numbers))
        found[op] = KernelMask(
            number, frozenset(recipe.sources), host, (*recipe.entries,), may_fade
        )
    return MappingProxyType(found)


class _Recipe:
    """Gives two arrays the same name if the same operations make them from the same sources."""

    def __init__(self, host: OnShards | None, numbers: dict[Hashable, int]) -> None:
        self.sources: set[Node] = set()
        self.entries: list[Link] = []
        self._links = {link.inner: link for link in host.entries} if host else {}
        self._numbers = numbers
        self._names: dict[Node, Hashable] = {}

    def name(self, node: Node, depth: int = 0) -> Hashable:
        if node not in self._names:
            self._names[node] = self._numbers.setdefault(self._key(node, depth), len(self._numbers))
        return self._names[node]

    def _key(self, node: Node, depth: int) -> Hashable:
        if 0 in node.shape:
            return node.aval
        if link := self._links.get(node):
            self.entries.append(link)
            return link.splits, self.name(link.outer, depth)
        if isinstance(op := node.maker, Rule) and depth < DEEPEST_MASK:
            return op.settings, node.index, *(self.name(x, depth + 1) for x in op.inputs)
        self.sources.add(node)
        return node
