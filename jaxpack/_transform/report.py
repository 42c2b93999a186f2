"""`explain`: what `packed` saves, and what it leaves on the padded grid."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxpack._core.shared_layout import check_any_layout
from jaxpack._transform import axes, rules
from jaxpack._transform.arguments import read_argnums, trace
from jaxpack._transform.faults import line_of
from jaxpack._transform.flops import count_flops, of_equation
from jaxpack._transform.graph import Body, Op
from jaxpack._transform.grid import AnyLayout, Sizes
from jaxpack._transform.interpreter import summed_views
from jaxpack._transform.labels import MIXED, UNSURE, Flat, Tokens
from jaxpack._transform.program import Program, reason_for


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
        traced = trace(fn, args, kwargs, marked, layout)
        program = Program(traced, layout, is_split=False)
        totals: dict[tuple[str, str, str], float] = collections.defaultdict(float)
        for op, times, reason in _on_grid(program.graph.body, program.sizes, 1, None):
            totals[line_of(op), op.name, reason] += times * of_equation(op.equation)
        unpacked = [Unpacked(*key, flops) for key, flops in totals.items()]
        return Explanation(
            count_flops(
                lambda *x: jax.core.eval_jaxpr(traced.jaxpr, *x), traced.constants, *traced.marked
            ),
            count_flops(program.graph.run, layout, program.arrays),
            sorted(unpacked, key=lambda each: -each.flops),
        )

    return call


def _on_grid(
    body: Body, sizes: Sizes, times: int, reader: Op | str | None
) -> Iterator[tuple[Op, int, str]]:
    for op in body.ops:
        if axes.loops_over_tokens(op):
            yield op, times, "it is a loop over the tokens, or over groups of rows"
        elif op.bodies:
            rounds = times * op.params.get("length", 1)
            for inner in op.bodies if op.name == "cond" else op.bodies[:1]:
                yield from _on_grid(inner, sizes, rounds, op.padded_for or reader)
        elif _has_tokens(op) and (reason := _reason(op, sizes, op.padded_for or reader)):
            yield op, times, reason


def _has_tokens(op: Op) -> bool:
    labels = {label for x in op.inputs for label in x.labels}
    is_sure = MIXED in labels or any(isinstance(x, Tokens | Flat) for x in labels)
    # An image tower's axes are tracked too, once its output joins the text.
    is_likely = any(x.is_inexact or (x.is_learned and not rules.rule_of(op)) for x in op.inputs)
    return is_sure or (UNSURE in labels and is_likely)


def _reason(op: Op, sizes: Sizes, reader: Op | str | None) -> str | None:
    rule = rules.rule_of(op)
    if rule is None or (rule.across is rules.Across.UNKNOWN and not rules.is_elementwise(op)):
        is_costly = any(x.is_float or x.is_learned for x in op.inputs)
        return (
            "it has no rule for the tokens"
            if is_costly and not any(x.is_inexact for x in op.inputs)
            else None
        )
    out = op.outputs[0]
    if not rules.is_product(op) or out.is_packed or op.is_in_attention:
        return None
    if reader:
        return reason_for(reader)
    if op.name != "dot_general":
        return "it reads neighbouring tokens"
    if summed_views(op, sizes.is_shared):
        return None
    if out.home and sizes.slots(out.home.tokens.extent) >= sizes.batch * out.home.width:
        return "the packed buffer is no smaller than its grid"
    if any(x in (MIXED, UNSURE) for each in op.inputs for x in each.labels):
        return "its rows or tokens have been regrouped in a way that is not followed"
    return "it combines tokens, and is not self-attention with a plain softmax"
