"""Choosing what runs packed, from the program alone.

A product in which each token is on its own is packed, and so is what follows it token by token.
Its values on padding are then not known, so whatever comes before an operation that has no rule
stays on the grid.
"""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxpack._core.runtime import compat
from jaxpack._jax.attention.tiled import WIDEST_DENSE
from jaxpack._transform import axes, rules
from jaxpack._transform.attention.match import match_attention
from jaxpack._transform.graph import Body, Node, Op
from jaxpack._transform.labels import UNSURE, Extent, View
from jaxpack._transform.rules import Across, Zeros

EXTREMES = {"reduce_max": 1, "argmax": 1, "reduce_min": -1, "argmin": -1}
KEEPS_PADDING = (
    "a result that is not on the grid holds its padding, so multiply it by its mask, or pad it to "
    "(batch, seq_len)"
)
MAY_BE_MOVED = (
    "its rows or tokens may have moved, so a result's padding is not where the layout's is"
)


@dataclasses.dataclass
class Chooser:
    """
    Attributes:
        slots: the length of the packed buffer for each extent.
        is_shared: rows share tokens, so only what they must agree on may be packed.
    """

    batch: int
    slots: Callable[[Extent], int]
    is_shared: bool
    _feeds_product: set[Node] = dataclasses.field(default_factory=set)

    def choose(self, body: Body, whole_results: list[Node], moved_results: list[Node]) -> None:
        """Both kinds of result must equal the padded program's in every entry.

        The tokens of `moved_results` may not lie where their labels say, so no mask can help those.
        """
        if self.is_shared:
            products = (op for op in body.walk() if rules.is_product(op) and op.outputs[0].home)
            self._feeds_product = _ancestors(
                x for op in products if not _is_backward(op) for x in op.inputs
            )
        while True:
            self._flag_all(body, may_pack=True)
            reads: list[tuple[Node, Op | str]] = [
                (x, KEEPS_PADDING) for x in whole_results if _holds_padding(x)
            ]
            reads += [(x, MAY_BE_MOVED) for x in moved_results]
            reads += [(x, op) for op in _interpreted(body) for x in self._needed_whole(op, body)]
            if not any([_keep_padded(*read) for read in reads]):  # noqa: C419
                return

    def _needed_whole(self, op: Op, top: Body) -> list[Node]:
        if op.is_rewritten:
            is_lost = self.is_shared and op.name == "custom_vjp_call" and not _is_linear(op)
            return top.results if is_lost else []
        rule = rules.rule_of(op)
        inexact = [x for x in op.inputs if x.is_inexact]
        if not rule:
            return [x for x in inexact if x.tracked]
        mixed = [x for i, x in enumerate(op.inputs) if axes.is_mixed(op, x, i)]
        if rule.across is Across.UNKNOWN and not rules.is_elementwise(op):
            return inexact if mixed else []
        if rule.across is Across.MOVES and not is_local(op):
            return [x for x in rules.controls_of(op) if x.is_inexact]
        return inexact if rule.across is Across.CONVOLVES and _groups_tokens(op) else []

    def _flag_all(self, body: Body, may_pack: bool) -> None:
        for op in body.ops:
            op.attention = None
            op.is_in_attention = op.is_rewritten = False
            for out in op.outputs:
                out.is_inexact = out.is_packed = out.is_pivot = out.is_wanted_whole = False
                out.is_zero = out.may_be_zero = out.is_tested = False
            is_allowed = (
                may_pack and not op.padded_for and not (self.is_shared and _is_backward(op))
            )
            if op.bodies:
                self._flag_call(op, is_allowed)
            for out in op.outputs:
                if rules.rule_of(op):
                    self._flag(op, out, is_allowed)
                elif not out.is_inexact:
                    flag_as_given(out)

    def _flag(self, op: Op, out: Node, may_pack: bool) -> None:
        out.is_inexact = any(x.is_inexact for x in op.inputs)
        if may_pack and out.home and (views := self._views(op, out)):
            out.is_packed = self._inherits(op, out, views)
            out.is_pivot = not out.is_packed and rules.is_product(op) and self._gains(out, out.home)
        if may_pack and out.home and self._gains(out, out.home) and op.name == "dot_general":
            op.attention = match_attention(op, self.batch, self.is_shared)
            out.is_pivot |= op.attention is not None
        out.is_packed |= out.is_pivot
        out.is_inexact |= out.is_packed
        if op.attention is None:
            _flag_zeros(op, out)

    def _views(self, op: Op, out: Node) -> list[View | None] | None:
        return axes.input_views(out, out.home, self.batch) if out.home else None

    def _gains(self, out: Node, view: View) -> bool:
        slots = self.slots(view.tokens.extent)
        # With no padding, a CPU still gains from one axis of tokens and from skipping hidden pairs.
        is_long = view.width > WIDEST_DENSE and view.tokens.extent.width - view.width <= 1
        is_suited = is_long and out.dtype == np.float32 and jax.default_backend() == "cpu"
        return slots < self.batch * view.width or is_suited

    def _inherits(self, op: Op, out: Node, views: list[View | None]) -> bool:
        """Whether each of its entries on padding is zero or not known, so that none is needed."""
        pairs = list(zip(op.inputs, views, strict=True))
        held = [x for x, view in pairs if x.is_packed and view == x.home]
        # Rows that share a token still differ in its label, its weight and their advantage.
        is_own = any(view and x not in held for x, view in pairs)
        if not held or (self.is_shared and is_own and out not in self._feeds_product):
            return self.is_shared and bool(held) and rules.is_product(op)
        if op.name == "or" and covering_mask(op):
            return False
        zeros = rules.rule_of(op).zeros  # type: ignore[union-attr]
        picks = op.name in ("select_n", "pad")
        unknown = [x for x in (rules.controls_of(op) if picks else op.inputs) if x in held]
        if zeros is Zeros.ANY or any(not x.may_be_zero for x in unknown):
            return True
        return zeros is Zeros.ALL and all(x in held or x.is_zero for x in rules.data_of(op))

    def _flag_call(self, op: Op, may_pack: bool) -> None:
        may_pack &= not (self.is_shared and op.name == "custom_vjp_call")
        for given, param, _ in axes.entries(op):
            _flag_like(param, [given], may_pack)
        is_changed = True
        while is_changed:
            for body in op.bodies:
                self._flag_all(body, may_pack)
            is_changed = False
            for (param, result), (_, first) in zip(axes.carries(op), op.entries, strict=False):
                before = param.is_inexact, param.is_packed, param.may_be_zero
                _flag_like(param, [first, result, *[param] * param.is_inexact], may_pack)
                is_changed |= before != (param.is_inexact, param.is_packed, param.may_be_zero)
        inner = (x for body in op.bodies for each in body.walk() for x in each.outputs)
        op.is_rewritten = any(x.is_inexact for x in (*op.inputs, *inner))
        for i, out in enumerate(op.outputs):
            sources = [body.results[i] for body in op.bodies]
            if i < op.carried:
                sources = [op.entries[i][0]]
                out.home = sources[0].home
            _flag_like(out, sources, may_pack)
            if op.name == "custom_vjp_call" and out.is_inexact and out.may_be_zero:
                # Its rule may pass on the gradient of an entry that is zero, so that must arrive.
                out.is_packed = out.may_be_zero = False
            if op.name == "cond" and op.inputs[0].is_inexact:
                out.is_inexact = True
                out.is_tested = False
        if op.is_rewritten and op.derivative:
            for param, partner in op.extra:
                param.home = partner.home
                param.is_inexact = True
                param.is_tested = False
                param.is_packed = partner.is_packed
                param.may_be_zero = partner.may_be_zero or op.name == "custom_vjp_call"
            self._flag_all(op.derivative, may_pack)


def _is_backward(op: Op) -> bool:
    """Rows that share a token have cotangents of their own for it."""
    return any(map(compat.is_of_backward_pass, (op.equation, *op.callers)))


def flag_as_given(node: Node) -> None:
    """An exact array, of which only its values tell where it is zero."""
    is_number = node.dtype is not None and any(
        jax.dtypes.issubdtype(node.dtype, kind) for kind in (np.number, np.bool_)
    )
    is_noise = node.is_random and node.has_features
    is_array = isinstance(node.aval, jax.core.ShapedArray)
    node.is_tested = node.may_be_zero = (
        bool(node.tracked) and is_array and is_number and not is_noise
    )


def _flag_like(node: Node, sources: list[Node], may_pack: bool) -> None:
    is_inexact = any(x.is_inexact for x in sources)
    node.is_packed = may_pack and node.home is not None and any(x.is_packed for x in sources)
    node.may_be_zero = any(x.may_be_zero for x in sources)
    node.is_inexact = is_inexact
    node.is_tested = False
    if not is_inexact:
        flag_as_given(node)


def _flag_zeros(op: Op, out: Node) -> None:
    zeros = rules.rule_of(op).zeros  # type: ignore[union-attr]
    data = rules.data_of(op)
    picks = not is_local(op) and rules.rule_of(op).across is Across.MOVES  # type: ignore[union-attr]
    if op.name == "select_n" and is_mask(op.inputs[0]):
        picks = True
    elif op.name == "select_n" and op.inputs[0].may_be_zero:
        data = data[:1]
    some = any if picks or zeros is Zeros.ANY else all
    out.may_be_zero = zeros is not Zeros.NEVER and some(x.may_be_zero for x in data)
    if out.is_inexact:
        if op.name == "exp" or (op.name == "logistic" and out.home is None):
            out.may_be_zero = may_be_masked(op.inputs[0], marks=True)
        elif op.name in EXTREMES and axes.is_mixed(op, data[0], 0):
            may_be_masked(data[0], marks=True)
        return
    out.is_zero = zeros is Zeros.ALL and all(x.is_zero for x in rules.data_of(op))
    is_arithmetic = op.name in ("add", "sub") or not out.may_be_zero
    if out.is_zero:
        out.may_be_zero = True
    elif not out.is_float or (is_arithmetic and not out.has_features):
        flag_as_given(out)
    elif not out.tracked:
        out.may_be_zero = False


def is_mask(node: Node) -> bool:
    """Whether a predicate's values are at hand, and worth reading."""
    return node.dtype == bool and node.is_tested


def covering_mask(op: Op) -> Node | None:
    """The input of an `or` that may be true on padding, and so decide the output there."""
    return next((x for x in op.inputs if is_mask(x) and not x.has_features), None)


def is_local(op: Op) -> bool:
    """Whether each entry of the output reads only its own row and token of the data."""
    if any(rules.along(op, axis) is None for out in op.outputs for axis in out.tracked):
        return False
    data = rules.data_of(op)
    return not any(x in data and axes.is_mixed(op, x, i) for i, x in enumerate(op.inputs))


def may_be_masked(node: Node, marks: bool = False) -> bool:
    """Whether it has a term that may be exact and huge on padding, as a mask that is added is.

    With `marks`, the sums on the way are flagged to be computed on padding too.
    """
    found: dict[Node, bool] = {}

    def search(node: Node) -> bool:
        if node not in found:
            terms = [search(x) for x in terms_of(node)]
            found[node] = any(terms) or (not terms and bool(node.tracked) and not node.is_packed)
            node.is_wanted_whole |= marks and any(terms)
        return found[node]

    return search(node) or (bool(node.tracked) and not node.is_packed)


def terms_of(node: Node) -> list[Node]:
    """The inputs that make `node` huge where they are. A softmax over features has none."""
    op = node.maker
    rule = op and rules.rule_of(op)
    if not (op and rule and node.is_inexact and node.tracked):
        return []
    inexact = [x for x in op.inputs if x.is_inexact]
    if op.name in ("mul", "div"):
        return inexact if len(inexact) == 1 and inexact[0] in rules.data_of(op) else []
    if op.name == "sub" and op.inputs[1].is_inexact:
        return [] if op.inputs[1].is_packed else op.inputs[:1]
    is_moved = rules.only_arranges(op) or op.name in ("concatenate", "pad", "slice")
    return op.inputs if is_moved or op.name in ("add", "sub", "neg", "max", "min") else []


def _groups_tokens(op: Op) -> bool:
    image, kernel, out = op.params["dimension_numbers"]
    is_grouped = op.params["feature_group_count"] > 1 or op.params["batch_group_count"] > 1
    grouped = image[1] if op.params["feature_group_count"] > 1 else image[0]
    labels = (
        op.inputs[0].labels[grouped],
        op.inputs[1].labels[kernel[0]],
        op.outputs[0].labels[out[1]],
    )
    return is_grouped and any(labels)


def _holds_padding(node: Node) -> bool:
    is_like_grid = node.is_packed or (len(node.tracked) > 1 and node.labels[1] is UNSURE)
    return is_like_grid and node.is_inexact and not node.may_be_zero


def _is_linear(op: Op) -> bool:
    """Whether a backward rule gives the same for the sum of several rows' cotangents."""
    assert op.derivative
    varying = {param for param, _ in op.extra}
    for each in op.derivative.ops:
        if reading := [x for x in each.inputs if x in varying]:
            varying.update(each.outputs)
            rule = rules.rule_of(each)
            if not rule or any(x in varying for x in rules.controls_of(each)):
                return False
            is_sum = each.name in ("add", "add_any", "sub", "neg", "div", "select_n", "reduce_sum")
            is_moved = rule.across is Across.MOVES or rules.only_arranges(each)
            if not (is_sum or is_moved or (rule.zeros is Zeros.ANY and len(reading) == 1)):
                return False
    return True


def _interpreted(body: Body) -> Iterable[Op]:
    for op in body.ops:
        yield op
        for inner in op.all_bodies * op.is_rewritten:
            yield from _interpreted(inner)


def _keep_padded(node: Node, reason: Op | str) -> bool:
    pending = [node]
    is_changed = False
    while pending:
        node = pending.pop()
        if node.is_inexact and node.op and not node.op.padded_for:
            node.op.padded_for = reason
            is_changed = True
            pending += node.op.inputs
    return is_changed


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and (op := node.op):
            found.add(node)
            if not op.bodies:
                pending += op.inputs
            elif node.index is not None:
                pending += [body.results[node.index] for body in op.bodies]
            else:
                pending += [x for param, x in op.entries + axes.carries(op) if param is node]
    return found
