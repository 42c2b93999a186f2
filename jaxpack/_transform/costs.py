"""Where a program's work is, whether it runs packed, and if not, why."""

import enum
from collections.abc import Iterator, Set
from typing import NamedTuple

from jaxpack._transform.analysis import Analysis
from jaxpack._transform.analysis.labels import MIXED, UNSURE, Flat, Tokens
from jaxpack._transform.flops import of_equation
from jaxpack._transform.rules.calls import Call
from jaxpack._transform.rules.kernels import FusedAttention, PerToken
from jaxpack._transform.rules.products import Contraction, RaggedProduct
from jaxpack._transform.rules.rule import Across, Rule
from jaxpack._transform.run import faults
from jaxpack._transform.run.frame import summed_views
from jaxpack._transform.trace.graph import Body, Op


class Where(enum.Enum):
    PACKED = "it runs on the packed buffer"
    KERNEL = "an attention kernel, which runs on the grid and may skip some of it"
    PROBE = "the calls that ask such a kernel whom it sees"
    GRID = "a product, a loop or an operation with no rule, on the grid"
    BETWEEN = "arithmetic on the grid"
    ASIDE = "a product that does not work on the layout's tokens"


class Cost(NamedTuple):
    """`flops` are the padded program's. `reason` is an operation if that one is to blame."""

    op: Op
    flops: float
    where: Where
    reason: Op | str = ""


def costs_of(analysis: Analysis) -> list[Cost]:
    costs = list(_costs(analysis, analysis.graph.body, 1, None, frozenset()))
    masks = analysis.kernels
    by_mask = {masks[x.op].number: x for x in reversed(costs) if x.op in masks}
    return costs + [_of_probes(analysis, x) for x in by_mask.values()]


def _of_probes(analysis: Analysis, kernel: Cost) -> Cost:
    mask = analysis.kernels[kernel.op]
    once = of_equation(kernel.op.equation) * (
        mask.host.rounds(mask.host.params) if mask.host else 1
    )
    outside = {*analysis.graph.body.ops, None}
    flops = once if all(x.op in outside for x in mask.sources) else kernel.flops
    calls = 1 + mask.may_fade + analysis.sizes.is_shared
    return Cost(kernel.op, calls * flops, Where.PROBE, "packed calls it to learn its mask")


def reason_for(reader: Op | str) -> str:
    if isinstance(reader, PerToken):
        return f"{faults.described(reader)} {_NOT_SHRUNK}"
    if isinstance(reader, Op):
        has_rule = isinstance(reader, Rule) and reader.across is not Across.UNKNOWN
        what = "picks by an index that is not masked" if has_rule else "has no rule"
        return f"{faults.described(reader)} {what}, and may read the padding"
    return reader


_NOT_SHRUNK = (
    "cannot run at the packed size: it draws random numbers, fails at that size, reads rows, "
    "tokens or devices outside its argnums, or gets arrays that do not begin with rows and tokens"
)


def _costs(
    analysis: Analysis, body: Body, times: int, outer_reader: Op | str | None, ahead: Set[Op]
) -> Iterator[Cost]:
    for op in body.ops:
        reader = analysis.placement.padded_for.get(op, outer_reader)
        chunked = analysis.chunks.get(op)
        if analysis.axes.is_entered(op) and (chunked or not analysis.axes.loops_over_tokens(op)):
            early = {*chunked.ops} if chunked else ahead
            for inner in op.bodies if op.selector else op.bodies[:1]:
                yield from _costs(analysis, inner, times * op.rounds(op.params), reader, early)
        elif found := (Where.PACKED, "") if op in ahead else _where(analysis, op, reader):
            yield Cost(op, times * of_equation(op.equation), *found)


def _where(analysis: Analysis, op: Op, reader: Op | str | None) -> tuple[Where, Op | str] | None:
    placement = analysis.placement
    is_packed = any(placement[x].is_packed for x in op.outputs)
    if isinstance(op, FusedAttention):
        return Where.KERNEL, "it is an attention kernel, which stays your own call"
    if is_packed or op in analysis.in_attention:
        return Where.PACKED, ""
    if isinstance(op, Contraction) and summed_views(analysis, op):
        return Where.PACKED, ""
    if isinstance(op, Call) and op.selector:
        return Where.GRID, "the devices of its shard_map may take different branches"
    if isinstance(op, Call):
        return Where.GRID, "it is a loop over the tokens, or over groups of rows"
    if not _has_tokens(analysis, op):
        is_costly = op.is_product if isinstance(op, Rule) else of_equation(op.equation) > 0
        aside = Where.ASIDE, "it does not work on the tokens of this layout"
        return aside if is_costly and not op.is_of_packed else None
    if isinstance(op, PerToken):
        return Where.GRID, reader or f"it {_NOT_SHRUNK}"
    if not isinstance(op, Rule) or op.across is Across.UNKNOWN:
        is_costly = any(x.is_float or x in analysis.origins.learned for x in op.inputs)
        is_small = not any(map(analysis.axes.has_features, op.inputs))
        is_light = is_small and any(placement[x].is_inexact for x in op.inputs)
        return (Where.GRID, "it has no rule for the tokens") if is_costly and not is_light else None
    if op.is_product:
        return Where.GRID, reader or _why_not_packed(analysis, op)
    (out, *_) = op.outputs
    if analysis.axes.has_features(out) and (reader or not analysis.axes.views.get(out)):
        return Where.BETWEEN, reader or "it works on tokens that have been moved or regrouped"
    return None


def _has_tokens(analysis: Analysis, op: Op) -> bool:
    labels = {label for x in op.inputs for label in analysis.axes.labels[x]}
    is_sure = MIXED in labels or any(isinstance(x, Tokens | Flat) for x in labels)
    # An image tower's axes are tracked too, once its output joins the text.
    is_likely = any(analysis.placement[x].is_inexact for x in op.inputs)
    is_plain = isinstance(op, Rule) and not isinstance(op, RaggedProduct)
    is_likely |= not (is_plain or analysis.origins.learned.isdisjoint(op.inputs))
    return is_sure or (UNSURE in labels and is_likely)


def _why_not_packed(analysis: Analysis, op: Rule) -> str:
    view = analysis.axes.views.get(op.outputs[0])
    if analysis.sizes.is_shared and op.is_backward:
        return "rows that share a token have gradients of their own, so put grad around packed"
    if isinstance(op, RaggedProduct):
        return "its tokens are sorted into groups, so declare the block with jaxpack.per_token"
    if not isinstance(op, Contraction):
        return "it reads neighbouring tokens"
    if view and analysis.sizes.slots(view.tokens.extent) >= analysis.sizes.cells(view):
        return "the packed buffer is no smaller than its grid"
    if any(label in (MIXED, UNSURE) for x in op.inputs for label in analysis.axes.labels[x]):
        return "its rows or tokens have been regrouped in a way that is not followed"
    if view and view.tokens.extent.shares:
        return (
            "inside a shard_map it combines tokens, or its weights differ between the rows' devices"
        )
    return "it combines tokens, and is not attention with a plain softmax"


def shortfall(analysis: Analysis) -> tuple[float, Cost] | None:
    """If less than half of the work is packed, that share, and the largest piece of the rest."""
    sizes = analysis.sizes
    costs = [x for x in costs_of(analysis) if x.where not in (Where.KERNEL, Where.PROBE)]
    total = sum(x.flops for x in costs)
    packed = sum(x.flops for x in costs if x.where is Where.PACKED)
    if sizes.capacity >= sizes.batch * sizes.seq_len or 2 * packed >= total:
        return None
    worst = max((x for x in costs if x.where is not Where.PACKED), key=lambda x: x.flops)
    return packed / total, worst
