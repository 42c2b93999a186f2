"""The passes that score a batch outside the loss: those of the reference and of the old policy.

tunix's methods for these call one jitted function of their module. So one object gets a copy of
its method, in which that name is the packed function. All else in the method stays tunix's own.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxpack._transform.attempts import Attempt
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.trace.arguments import is_array
from jaxpack.trainers._packing import Packing
from jaxpack.trainers._patches import cannot_enter, patched, require_attributes
from jaxpack.trainers._tokens import BatchTokens
from jaxpack.trainers._tunix import masks
from jaxpack.trainers._tunix.experts import declare_experts
from jaxpack.trainers._tunix.modules import undone_if_faulty
from jaxpack.trainers._tunix.rows import on_the_mesh, row_axes

Function = Callable[..., Any]
Arguments = Mapping[str, Any]


class Scorer(NamedTuple):
    """One of tunix's jitted functions. Its arguments go by name.

    Attributes:
        weights: the arguments that hold the model.
        jit: the kind of `jit` that those need.
        tokens_of: from its other arguments to the tokens, or to why the batch must run padded.
        on_copy: from the function, a copy of the weights, the other arguments and the mask, to the
            results.
        row_axes: those of the mesh that split a batch's rows.
    """

    weights: tuple[str, ...]
    jit: Function
    tokens_of: Callable[[Arguments], BatchTokens | str]
    on_copy: Function
    row_axes: list[str]


@contextlib.contextmanager
def packed_preference_scoring(trainer: Any, packing: Packing) -> Iterator[None]:
    def tokens_of(given: Arguments) -> BatchTokens:
        named = {name: given[name] for name in ("attention_mask", "completion_mask")}
        return BatchTokens(_needed_tokens(named), [given["input_ids"]])

    def on_copy(score: Function, weights: Arguments, given: Arguments, _: Any) -> Any:
        declare_experts(weights["model"])
        return score(**weights, **given)

    scorer = Scorer(("model",), nnx.jit, tokens_of, on_copy, row_axes(trainer))
    takes = "input_ids", "attention_mask", "completion_mask"
    with entered(trainer, "_prepare_inputs", "compute_logps", takes, scorer, packing):
        yield


_needed_tokens = jax.jit(masks.needed_tokens)


@contextlib.contextmanager
def entered(
    owner: Any, method: str, name: str, takes: tuple[str, ...], scorer: Scorer, packing: Packing
) -> Iterator[None]:
    """`name` is how the method names the function, with at most one dot."""
    require_attributes(owner, "google-tunix", method)
    kinds = (x for x in type(owner).__mro__ if x.__module__.startswith("tunix."))
    stock: Any = getattr(next(kinds, type(owner)), method)
    first, _, second = name.partition(".")
    where = f"its {stock.__qualname__}"
    if not {first, second or first} <= {*stock.__code__.co_names}:
        cannot_enter("google-tunix", f"{where} does not call {name}")
    named = stock.__globals__[first]
    score = getattr(named, second) if second else named
    if missing := {*scorer.weights, *takes} - {*inspect.signature(score).parameters}:
        cannot_enter("google-tunix", f"its {name} takes no {min(missing)}")
    own = getattr(owner, method)
    replacement: Function
    if getattr(own, "__func__", None) is stock:
        packed: Any = _packed_scorer(score, scorer, packing, where)
        if second:
            packed = types.SimpleNamespace(**vars(named) | {second: packed})
        replacement = _with_globals(stock, {first: packed}).__get__(owner)
    else:
        replacement = _left_padded(own, packing)
    with patched(owner, **{method: replacement}):
        yield


def _with_globals(function: Any, names: Arguments) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__,
        function.__globals__ | names,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _left_padded(own: Function, packing: Packing) -> Function:
    reason = f"it is scored by {getattr(own, '__qualname__', own)}, which replaces tunix's method."
    return lambda *args, **kwargs: packing.run_padded(reason, 0, lambda: own(*args, **kwargs))


def _packed_scorer(score: Function, scorer: Scorer, packing: Packing, program: str) -> Function:
    signature = inspect.signature(score)

    @functools.partial(scorer.jit, static_argnums=0)
    def jitted(settings: Any, weights: Any, arrays: Any, mask: Any, layout: Any) -> Any:
        packing.count_compilation(arrays)
        if layout is None:
            return score(**weights, **arrays, **dict(settings))

        def on_copy(weights: Arguments, arrays: Arguments, mask: Any) -> Any:
            return scorer.on_copy(score, weights, {**arrays, **dict(settings)}, mask)

        attempt = Attempt(layout, scorer.row_axes)
        with undone_if_faulty(attempt, weights):
            result = attempt.packed(on_copy, (1, 2))(weights, arrays, on_the_mesh(mask, weights))
        return result, attempt.outcome()

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        weights = {name: given.pop(name) for name in scorer.weights}
        arrays = {name: x for name, x in given.items() if is_array(x)}
        settings = tuple((name, x) for name, x in given.items() if name not in arrays)
        tokens = scorer.tokens_of(given)
        if isinstance(tokens, str):
            return packing.run_padded(tokens, 0, lambda: score(*args, **kwargs))

        def run(layout: AnyLayout | None = None) -> Any:
            return jitted(settings, weights, arrays, tokens.mask, layout)

        return packing.run(program, tokens, run, run)

    return call
