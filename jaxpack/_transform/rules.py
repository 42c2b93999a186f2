"""What `packed` knows of each JAX primitive. One that is not listed runs on the padded grid."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from jaxpack._transform.graph import Node, Op

Axes = list[int | None] | None
"""For each input, its axis that runs along an axis of the output, or `None` if it has none. In
place of the list, `None` says that the operation moves or mixes entries along that axis."""
Sizes = Mapping[int, int]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Zeros(enum.Enum):
    """When an entry of the output is 0, whatever else it reads."""

    NEVER = enum.auto()
    ALL = enum.auto()
    """If all the entries of the data that it reads are."""
    ANY = enum.auto()
    """If one factor of each of its terms is."""


class Across(enum.Enum):
    """Which entries the output reads along an axis that `along` does not follow."""

    UNKNOWN = enum.auto()
    REDUCES = enum.auto()
    """All of them."""
    MOVES = enum.auto()
    """Those that the same primitive would pick from any other array."""
    ACCUMULATES = enum.auto()
    SLIDES = enum.auto()
    CONVOLVES = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """
    Attributes:
        along: the `Axes` of one axis of the output.
        resized: the parameters that change when followed axes of the output get other sizes.
        data: the inputs whose entries it combines. The others choose among those, or divide them.
        keeps_axes: each axis is still the first input's, even where it is not followed.
    """

    along: Callable[[Op, int], Axes]
    zeros: Zeros = Zeros.NEVER
    across: Across = Across.UNKNOWN
    resized: Callable[[Op, Sizes], dict[str, Any]] = lambda op, sizes: {}
    data: slice = dataclasses.field(default_factory=lambda: slice(None))
    keeps_axes: bool = False


def sized(shape: Any, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def without(count: int, left_out: Any) -> list[int]:
    return [axis for axis in range(count) if axis not in left_out]


def _new_shape(name: str) -> Callable[[Op, Sizes], dict[str, Any]]:
    return lambda op, sizes: {name: sized(op.params[name], sizes)}


def elementwise(op: Op, axis: int) -> Axes:
    size = op.outputs[0].shape[axis]
    return [axis if x.ndim and x.shape[axis] == size else None for x in op.inputs]


def _except(is_mixed: Callable[[Op, int], bool]) -> Callable[[Op, int], Axes]:
    return lambda op, axis: None if is_mixed(op, axis) else elementwise(op, axis)


def _except_in(name: str) -> Callable[[Op, int], Axes]:
    def is_mixed(op: Op, axis: int) -> bool:
        named = op.params.get(name, op.inputs[0].ndim - 1)
        return axis in (named if isinstance(named, tuple) else (named,))

    return _except(is_mixed)


def _dropping(name: str) -> Callable[[Op, int], Axes]:
    def along(op: Op, axis: int) -> Axes:
        named = op.params[name]
        return [without(op.inputs[0].ndim, named if isinstance(named, tuple) else (named,))[axis]]

    return along


def _stack(op: Op, axis: int) -> Axes:
    new = op.params["axis"]
    return None if axis == new else [axis - (axis > new)] * len(op.inputs)


def _broadcast(op: Op, axis: int) -> Axes:
    kept = op.params["broadcast_dimensions"]
    is_kept = axis in kept and op.inputs[0].shape[kept.index(axis)] == op.params["shape"][axis]
    return [kept.index(axis) if is_kept else None]


def _reshape(op: Op, axis: int) -> Axes:
    old = op.inputs[0].shape
    new = op.outputs[0].shape
    for each, size in enumerate(old):
        if size == new[axis] and math.prod(old[:each]) == math.prod(new[:axis]):
            return [each]
    return [None] if new[axis] == 1 else None


def _changes_size(op: Op, axis: int) -> bool:
    return op.inputs[0].shape[axis] != op.outputs[0].shape[axis]


def _is_partly_updated(op: Op, axis: int) -> bool:
    return op.inputs[0].shape[axis] != op.inputs[1].shape[axis]


def _is_transformed(op: Op, axis: int) -> bool:
    return axis >= op.inputs[0].ndim - len(op.params["fft_lengths"])


def _is_in_window(op: Op, axis: int) -> bool:
    names = "window_dimensions", "window_strides", "base_dilation"
    return any(op.params[name][axis] != 1 for name in names) or any(op.params["padding"][axis])


def free_axes(op: Op, side: int) -> list[int]:
    """The axes that only this side of a product has."""
    contracted, batch = op.params["dimension_numbers"]
    return without(op.inputs[side].ndim, (*contracted[side], *batch[side]))


def _dot(op: Op, axis: int) -> Axes:
    both: list[Axes] = [[a, b] for a, b in zip(*op.params["dimension_numbers"][1], strict=True)]
    left: list[Axes] = [[a, None] for a in free_axes(op, 0)]
    right: list[Axes] = [[None, b] for b in free_axes(op, 1)]
    return (both + left + right)[axis]


def _convolution(op: Op, axis: int) -> Axes:
    image, _, out = op.params["dimension_numbers"]
    return [image[0], None] if axis == out[0] and op.params["batch_group_count"] == 1 else None


def _gather(op: Op, axis: int) -> Axes:
    numbers = op.params["dimension_numbers"]
    table = op.inputs[0]
    if axis not in numbers.offset_dims:
        of_indices = without(op.outputs[0].ndim, numbers.offset_dims).index(axis)
        paired = zip(
            numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        return [dict(paired).get(of_indices), of_indices]
    sliced = without(table.ndim, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    source = sliced[numbers.offset_dims.index(axis)]
    is_whole = op.params["slice_sizes"][source] == table.shape[source]
    return [source, None] if is_whole and source not in numbers.start_index_map else None


def _gather_sizes(op: Op, sizes: Sizes) -> dict[str, Any]:
    found = ((_gather(op, axis), size) for axis, size in sizes.items())
    whole = {axes[0]: size for axes, size in found if axes and axes[1] is None}
    changes = {"indices_are_sorted": False, "unique_indices": False}
    return {"slice_sizes": sized(op.params["slice_sizes"], whole), **changes}  # type: ignore[arg-type]


def _scatter(op: Op, axis: int) -> Axes:
    numbers = op.params["dimension_numbers"]
    table, _, updates = op.inputs
    if axis in numbers.operand_batching_dims:
        of_indices = numbers.scatter_indices_batching_dims[
            numbers.operand_batching_dims.index(axis)
        ]
        return [axis, of_indices, without(updates.ndim, numbers.update_window_dims)[of_indices]]
    if axis in (*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims):
        return None
    window = without(table.ndim, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    of_updates = numbers.update_window_dims[window.index(axis)]
    return [axis, None, of_updates] if updates.shape[of_updates] == table.shape[axis] else None


def _slice_sizes(op: Op, sizes: Sizes) -> dict[str, Any]:
    return {
        "start_indices": sized(op.params["start_indices"], dict.fromkeys(sizes, 0)),
        "limit_indices": sized(op.params["limit_indices"], sizes),
    }


def _pad_sizes(op: Op, sizes: Sizes) -> dict[str, Any]:
    widths = enumerate(op.params["padding_config"])
    return {"padding_config": tuple((0, 0, 0) if a in sizes else each for a, each in widths)}


def shift(op: Op, axis: int) -> int | None:
    """If the output's entry `i` along `axis` is just the input's `i + shift`, that shift."""
    if op.name == "slice" and (op.params["strides"] or {axis: 1})[axis] == 1:
        return op.params["start_indices"][axis]
    if op.name == "pad" and not op.params["padding_config"][axis][2]:
        return -op.params["padding_config"][axis][0]
    return None


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _moves(along: Callable[[Op, int], Axes], **fields: Any) -> Rule:
    return Rule(along, Zeros.ALL, Across.MOVES, **fields)


FIRST = slice(0, 1)
SAME = "convert_element_type copy name stage stop_gradient reshard sharding_constraint pvary"
"""The operations that leave each entry as it is."""

RULES: dict[str, Rule] = {
    **_each(
        """acos acosh atan2 bessel_i0e bessel_i1e cos cosh digamma eq erfc exp exp2 ge gt igamma
        igammac integer_pow is_finite le lgamma log logistic lt ne nextafter not polygamma pow
        rsqrt zeta clz eq_to le_to lt_to acospi atan2pi cospi fma fmuladd log2 one_minus_square""",
        Rule(elementwise),
    ),
    **_each(
        f"""{SAME} abs add add_any asin asinh atan atanh cbrt ceil clamp complex conj erf erf_inv
        expm1 floor imag log1p max min neg or population_count real reduce_precision round sign sin
        sinh sqrt square sub tan tanh xor asinpi atanpi exp2m1 log2p1 sinpi tanpi""",
        Rule(elementwise, Zeros.ALL),
    ),
    **_each("mul and", Rule(elementwise, Zeros.ANY)),
    **_each(
        "div rem shift_left shift_right_arithmetic shift_right_logical",
        Rule(elementwise, Zeros.ALL, data=FIRST),
    ),
    "select_n": Rule(elementwise, Zeros.ALL, data=slice(1, None)),
    **_each(
        "reduce_sum reduce_max reduce_min reduce_prod reduce_or reduce_and",
        Rule(_dropping("axes"), Zeros.ALL, Across.REDUCES),
    ),
    **_each("argmax argmin", Rule(_dropping("axes"), across=Across.REDUCES)),
    "dot_general": Rule(_dot, Zeros.ANY, Across.REDUCES),
    "conv_general_dilated": Rule(_convolution, Zeros.ANY, Across.CONVOLVES),
    **_each(
        "cumsum cumprod cummax cummin",
        Rule(_except_in("axis"), Zeros.ALL, Across.ACCUMULATES, keeps_axes=True),
    ),
    "cumlogsumexp": Rule(_except_in("axis"), across=Across.ACCUMULATES, keeps_axes=True),
    **_each(
        "reduce_window_sum reduce_window_max reduce_window_min",
        Rule(_except(_is_in_window), across=Across.SLIDES, keeps_axes=True),
    ),
    "sort": Rule(_except_in("dimension")),
    "fft": Rule(_except(_is_transformed)),
    "top_k": Rule(_except_in("axis")),
    "broadcast_in_dim": _moves(_broadcast, resized=_new_shape("shape")),
    "reshape": _moves(_reshape, resized=_new_shape("new_sizes")),
    "transpose": _moves(lambda op, axis: [op.params["permutation"][axis]]),
    "squeeze": _moves(_dropping("dimensions")),
    "unstack": _moves(_dropping("axis")),
    "stack": _moves(_stack),
    "split": _moves(_except_in("axis")),
    "concatenate": _moves(_except_in("dimension")),
    "rev": _moves(_except_in("dimensions")),
    "tile": _moves(_except(_changes_size)),
    "slice": _moves(_except(_changes_size), resized=_slice_sizes),
    "pad": _moves(
        _except(lambda op, axis: any(op.params["padding_config"][axis])), resized=_pad_sizes
    ),
    "dynamic_slice": _moves(_except(_changes_size), resized=_new_shape("slice_sizes"), data=FIRST),
    "dynamic_update_slice": _moves(_except(_is_partly_updated), data=slice(2), keeps_axes=True),
    "gather": _moves(_gather, resized=_gather_sizes, data=FIRST),
    **_each(
        "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max",
        _moves(_scatter, data=slice(0, None, 2), keeps_axes=True),
    ),
}


def kept_in_op(function: FunctionT) -> FunctionT:
    """For an answer that only the shapes and parameters of the operation decide."""

    @functools.wraps(function)
    def recall(op: Op, *rest: int) -> Any:
        if (key := (function, rest)) not in op.known:
            op.known[key] = function(op, *rest)
        return op.known[key]

    return cast(FunctionT, recall)


@kept_in_op
def rule_of(op: Op) -> Rule | None:
    if op.name == "integer_pow" and op.params["y"] > 0:
        return RULES["square"]
    if op.name == "tile" and op.inputs[0].ndim != op.outputs[0].ndim:
        return None
    is_empty = any(0 in node.shape for node in op.inputs)
    return None if is_empty and op.name != "concatenate" else RULES.get(op.name)


@kept_in_op
def along(op: Op, axis: int) -> Axes:
    rule = rule_of(op)
    return rule.along(op, axis) if rule else None


def is_elementwise(op: Op) -> bool:
    rule = rule_of(op)
    return rule is not None and rule.along is elementwise


def only_arranges(op: Op) -> bool:
    """Whether it gives its one input's entries again, all of them."""
    return op.name in ("broadcast_in_dim", "reshape", "transpose", "squeeze", *SAME.split())


def data_of(op: Op) -> list[Node]:
    return op.inputs[RULES[op.name].data]


def controls_of(op: Op) -> list[Node]:
    data = range(len(op.inputs))[RULES[op.name].data]
    return [x for i, x in enumerate(op.inputs) if i not in data]


def is_product(op: Op) -> bool:
    """Whether it multiplies and sums, which is where a model's work is."""
    if op.name == "dot_general":
        contracted = op.params["dimension_numbers"][0][0]
        return math.prod(op.inputs[0].shape[axis] for axis in contracted) > 1
    return op.name == "conv_general_dilated"
