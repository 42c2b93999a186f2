"""`explain`: what `packed` saves, and what it leaves on the padded grid."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpack._core.shared_layout import SharedLayout, check_any_layout
from jaxpack._transform.analysis import analyse
from jaxpack._transform.analysis.attention import in_tiles
from jaxpack._transform.costs import Cost, Where, costs_of, reason_for
from jaxpack._transform.flops import count_flops
from jaxpack._transform.program import graph_of
from jaxpack._transform.rules import name_of
from jaxpack._transform.rules.kernels import FusedAttention, Sealed
from jaxpack._transform.run.faults import line_of
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.run.results import run
from jaxpack._transform.trace.arguments import read_argnums
from jaxpack._transform.trace.graph import Body, Node, Op

WORTH_LISTING = 0.15
"""Arithmetic on the grid, and work on other things than tokens, are listed from this share up."""


class Unpacked(NamedTuple):
    """The costly operations of one kind, on one line of source, that run on the padded grid."""

    line: str
    operation: str
    reason: str
    flops: float

    def __str__(self) -> str:
        work = f", {self.flops:.3g} operations" if self.flops else ""
        return f"{self.line}: {self.operation}{work}: {self.reason}"


class Gap(NamedTuple):
    """What the packed program computes beyond `flops_allowed`.

    Attributes:
        unpacked: the share of padding in the operations that are listed as unpacked, and all
            of the probes of kernels.
        filler: the slots of the packed buffer that hold no token.
        other: tiles of attention that are partly hidden, light work on the grid, and the checks.
            It is below 0 where attention skips more than the padding.
    """

    unpacked: float
    filler: float
    other: float


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    flops_padded: float
    flops_packed: float
    unpacked: list[Unpacked]
    flops_allowed: float
    gap: Gap
    promises: list[str]

    def __repr__(self) -> str:
        saved, allowed = (
            self.flops_padded / max(x, 1) for x in (self.flops_packed, self.flops_allowed)
        )
        counts = f"Operations: {self.flops_padded:.3g} padded, {self.flops_packed:.3g} packed"
        lines = [
            f"{counts} ({saved:.2f}x).",
            "Still padded:" if self.unpacked else "No costly operation runs padded.",
            *(f"  {x}" for x in self.unpacked),
            f"The tokens allow {self.flops_allowed:.3g} ({allowed:.2f}x).",
            "Beyond that, padding takes {:.3g}, filler {:.3g}, and other work {:.3g}.".format(
                *self.gap
            ),
        ]
        if self.promises:
            lines += ["Taken on trust:", *(f"  {x}" for x in self.promises)]
        return "\n".join(lines)


def explain(
    fn: Callable[..., Any], layout: AnyLayout, *, argnums: int | Sequence[int]
) -> Callable[..., Explanation]:
    """Say what `packed` saves on one call, and which lines still run padded, and why.

    >>> def hidden(weights, x, mask):
    ...     return jnp.fft.fft(x @ weights, axis=1).real @ weights * mask[..., None]
    >>> mask = jnp.array([[1, 1, 1], [1, 0, 0]])
    >>> explained = explain(hidden, jaxpack.plan(mask), argnums=(1, 2))
    >>> report = explained(jnp.eye(64), jnp.ones((2, 3, 64)), mask)
    >>> report.flops_packed < report.flops_padded, [each.operation for each in report.unpacked]
    (True, ['dot_general', 'fft'])

    Args:
        fn: as for `packed`.
        layout: as for `packed`, but not traced.
        argnums: as for `packed`.

    Returns:
        A function of `fn`'s arguments, for use outside `jit`. It updates no module. Its result
        prints well, and has `flops_padded`, `flops_packed` and `unpacked`. The last lists the
        `line`, `operation`, `reason` and `flops` of the costly work that is left, largest first.
        `flops_allowed` is the real tokens' share of the padded count, and `gap` splits what lies
        between that and `flops_packed`. `promises` names each declared block that is relied on.

    Raises:
        ValueError: when it is called, if the marked arguments reach nothing that can be packed.
    """
    check_any_layout(layout)
    marked = read_argnums(argnums)

    def call(*args: Any, **kwargs: Any) -> Explanation:
        traced, graph, sizes = graph_of(fn, args, kwargs, marked, layout)
        analysis = analyse(graph, sizes._replace(axes=()), traced.batch, traced.returned)
        analysis = analysis._replace(attention=in_tiles(analysis.attention), is_counted=True)
        arrays = traced.constants + traced.marked
        padded = count_flops(functools.partial(_as_written, graph.body), arrays)
        packed = count_flops(functools.partial(run, analysis), layout, arrays)
        costs = costs_of(analysis)
        unpacked = _listed(costs, packed)
        cells = max(layout.batch * layout.seq_len, 1)
        tokens = _tokens_of(layout)
        of_probes = sum(x.flops for x in costs if x.where is Where.PROBE)
        of_padding = (sum(x.flops for x in unpacked) - of_probes) * (1 - tokens / cells) + of_probes
        spare = (min(layout.capacity, cells) - tokens) / cells
        of_filler = sum(x.flops for x in costs if x.where is Where.PACKED) * spare
        allowed = padded * tokens / cells
        gap = Gap(of_padding, of_filler, packed - allowed - of_padding - of_filler)
        blocks = (op for op in analysis.placement.blocks if isinstance(op, Sealed) and op.promise)
        promises = list(dict.fromkeys(f"{line_of(op)}: {op.promise}" for op in blocks))
        return Explanation(padded, packed, unpacked, allowed, gap, promises)

    return call


def _tokens_of(layout: AnyLayout) -> int:
    """A token that rows share counts once."""
    if isinstance(layout, SharedLayout):
        return int((layout.branches.ids != 0).sum())
    return int(layout.seqlens.sum())


def _as_written(body: Body, arrays: list[Any]) -> list[Any]:
    """The padded program. Like the packed one, it does not compute the same thing twice."""
    values = dict(zip(body.params, arrays, strict=True))

    def read(node: Node) -> Any:
        is_empty = node not in values and node.constant is None
        return jnp.zeros(node.shape, node.dtype) if is_empty else values.get(node, node.constant)

    for op in body.ops:
        with op.equation.ctx.manager:
            values.update(zip(op.outputs, Op.bind(op, *map(read, op.inputs)), strict=True))
    return list(map(read, body.results))


def _listed(costs: list[Cost], packed: float) -> list[Unpacked]:
    kinds = {Where.GRID, Where.KERNEL, Where.PROBE}
    for kind in (Where.ASIDE, Where.BETWEEN):
        if sum(x.flops for x in costs if x.where is kind) >= WORTH_LISTING * packed:
            kinds.add(kind)
    totals: dict[tuple[str, str, str], float] = collections.defaultdict(float)
    for op, flops, where, reason in costs:
        if where in kinds and (flops or where is not Where.BETWEEN):
            name = "attention_kernel" if isinstance(op, FusedAttention) else name_of(op.equation)
            totals[line_of(op), name, reason_for(reason)] += flops
    return sorted((Unpacked(*key, flops) for key, flops in totals.items()), key=lambda x: -x.flops)
