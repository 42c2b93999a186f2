"""Whether a fused kernel could do all that an attention does to its scores.

A kernel scales the scores, may cap them, and hides some. Any other step must leave the scores that
a query sees as they are, which only the masks' values can show.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpack._transform.analysis import softmax
from jaxpack._transform.analysis.formulas import Expansion, Reading, Step
from jaxpack._transform.analysis.patterns import Match
from jaxpack._transform.rules.elementwise import Elementwise, Quotient, Selection


class Plain(NamedTuple):
    """
    Attributes:
        factors: the leaves that scale the scores too, each with its power, 1 or -1.
        masking: the steps before the softmax that must change nothing, by their place in its path.
    """

    scale: float
    soft_cap: float | None
    factors: tuple[tuple[int, int], ...]
    masking: tuple[int, ...]


def find_plain(match: Match, before: Expansion, after: Expansion) -> Plain | None:
    is_weighed = after.has_random or (after.leaves and not after.has_mask)
    if is_weighed or before.has_random or not _keeps_heads(match):
        return None
    scales = [1.0]
    factors: list[tuple[int, int]] = []
    masking: list[int] = []
    for number, step in enumerate(before.formula.path):
        op = step.op
        place = step.operands.index(None)
        if op.only_arranges and not op.stops_gradient and op.outputs[0].dtype.itemsize > 1:
            continue
        if not isinstance(op, Elementwise) or (op.subtracts and place):
            return None
        leaf = _scalar(before, step) if place in op.scaled and not op.only_arranges else None
        power = -1 if isinstance(op, Quotient) else 1
        if op.caps and len(scales) == 1:
            scales.append(1.0)
        elif leaf is not None and (value := softmax.literal(before.leaves[leaf])):
            scales[-1] *= value**power
        elif leaf is not None and len(scales) == 1:
            factors.append((leaf, power))
        elif isinstance(op, Selection) or op.is_additive or (op.scaled and len(op.inputs) == 2):
            masking.append(number)
        else:
            return None
    if not all(0 < x < math.inf for x in scales):
        return None
    soft_cap = scales[1] if len(scales) > 1 else None
    return Plain(math.prod(scales), soft_cap, tuple(factors), tuple(masking))


def _scalar(expansion: Expansion, step: Step) -> int | None:
    """The leaf that is a step's other operand, if it is one number for all the scores."""
    values = expansion.formula.values
    (number,) = (i for i in step.operands if i is not None)
    while isinstance(value := values[number], Step):
        if not (value.op.only_arranges and value.op.inputs[0].is_float):
            return None
        number = value.operands[0] or 0
    leaf = sum(isinstance(x, Reading) for x in values[:number])
    return leaf if math.prod(expansion.leaves[leaf].shape) == 1 else None


def _keeps_heads(match: Match) -> bool:
    """Whether the scores of each head of the keys meet the same head of the values."""
    heads = softmax.numbered(match.before.start, match.before.pair)
    heads = softmax.carried(heads, [*match.before.stages, *match.after.stages])
    rows: Sequence[int] = [axis for axis in range(heads.ndim) if axis not in match.weights]
    in_order = heads.transpose(*rows, *match.weights).ravel()
    keys, values = (math.prod(x.node.shape[axis] for axis in x.heads) for x in match.operands[1:])
    return keys == values and np.array_equal(in_order, np.arange(heads.size))
