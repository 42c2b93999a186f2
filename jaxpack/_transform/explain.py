"""`explain`: what `packed` saves, and what it leaves on the padded grid."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxpack._core.shared_layout import check_any_layout
from jaxpack._transform.analysis import Analysis, analyse
from jaxpack._transform.analysis.attention import in_tiles
from jaxpack._transform.analysis.labels import MIXED, UNSURE, Flat, Tokens
from jaxpack._transform.flops import count_flops, of_equation
from jaxpack._transform.program import graph_of, reason_for
from jaxpack._transform.rules import name_of
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.products import Contraction
from jaxpack._transform.rules.rule import Across, Rule
from jaxpack._transform.run.faults import line_of
from jaxpack._transform.run.frame import summed_views
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.run.results import run
from jaxpack._transform.trace.arguments import read_argnums, trace
from jaxpack._transform.trace.graph import Body, Op


class Unpacked(NamedTuple):
    """The costly operations of one kind, on one line of source, that run on the padded grid."""

    line: str
    operation: str
    reason: str
    flops: float

    def __str__(self) -> str:
        work = f", {self.flops:.3g} operations" if self.flops else ""
        return f"{self.line}: {self.operation}{work}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    flops_padded: float
    flops_packed: float
    unpacked: list[Unpacked]

    def __repr__(self) -> str:
        ratio = self.flops_padded / max(self.flops_packed, 1)
        counts = f"Operations: {self.flops_padded:.3g} padded, {self.flops_packed:.3g} packed"
        title = "Still padded:" if self.unpacked else "No costly operation runs padded."
        return "\n".join([f"{counts} ({ratio:.2f}x).", title, *(f"  {x}" for x in self.unpacked)])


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

    Raises:
        ValueError: when it is called, if the marked arguments reach nothing that can be packed.
    """
    check_any_layout(layout)
    marked = read_argnums(argnums)

    def call(*args: Any, **kwargs: Any) -> Explanation:
        traced = trace(fn, args, kwargs, marked, (layout.batch, layout.seq_len))
        graph, sizes = graph_of(traced, layout)
        analysis = analyse(graph, sizes._replace(axes=()), len(traced.marked), traced.returned)
        analysis = analysis._replace(attention=in_tiles(analysis.attention))
        totals: dict[tuple[str, str, str], float] = collections.defaultdict(float)
        for op, times, reason in _on_grid(analysis, graph.body, 1, None):
            totals[line_of(op), name_of(op.equation), reason] += times * of_equation(op.equation)
        unpacked = [Unpacked(*key, flops) for key, flops in totals.items()]
        return Explanation(
            count_flops(
                lambda *x: jax.core.eval_jaxpr(traced.jaxpr, *x), traced.constants, *traced.marked
            ),
            count_flops(functools.partial(run, analysis), layout, traced.constants + traced.marked),
            sorted(unpacked, key=lambda each: -each.flops),
        )

    return call


def _on_grid(
    analysis: Analysis, body: Body, times: int, outer_reader: Op | str | None
) -> Iterator[tuple[Op, int, str]]:
    for op in body.ops:
        reader = analysis.placement.padded_for.get(op, outer_reader)
        if isinstance(op, Call) and analysis.axes.loops_over_tokens(op):
            yield op, times, "it is a loop over the tokens, or over groups of rows"
        elif isinstance(op, Call):
            for inner in op.bodies if op.selector else op.bodies[:1]:
                yield from _on_grid(analysis, inner, times * op.rounds(op.params), reader)
        elif _has_tokens(analysis, op) and (reason := _reason(analysis, op, reader)):
            yield op, times, reason


def _has_tokens(analysis: Analysis, op: Op) -> bool:
    labels = {label for x in op.inputs for label in analysis.axes.labels[x]}
    is_sure = MIXED in labels or any(isinstance(x, Tokens | Flat) for x in labels)
    # An image tower's axes are tracked too, once its output joins the text.
    is_likely = any(analysis.placement[x].is_inexact for x in op.inputs)
    is_likely |= not (isinstance(op, Rule) or analysis.origins.learned.isdisjoint(op.inputs))
    return is_sure or (UNSURE in labels and is_likely)


def _reason(analysis: Analysis, op: Op, reader: Op | str | None) -> str | None:
    if not isinstance(op, Rule) or op.across is Across.UNKNOWN:
        is_costly = any(x.is_float or x in analysis.origins.learned for x in op.inputs)
        is_exact = not any(analysis.placement[x].is_inexact for x in op.inputs)
        return "it has no rule for the tokens" if is_costly and is_exact else None
    out = op.outputs[0]
    if not op.is_product or analysis.placement[out].is_packed or op in analysis.in_attention:
        return None
    if reader:
        return reason_for(reader)
    if not isinstance(op, Contraction):
        return "it reads neighbouring tokens"
    if summed_views(analysis, op):
        return None
    view = analysis.axes.views.get(out)
    if view and analysis.sizes.slots(view.tokens.extent) >= analysis.sizes.batch * view.width:
        return "the packed buffer is no smaller than its grid"
    if any(label in (MIXED, UNSURE) for x in op.inputs for label in analysis.axes.labels[x]):
        return "its rows or tokens have been regrouped in a way that is not followed"
    return "it combines tokens, and is not self-attention with a plain softmax"
