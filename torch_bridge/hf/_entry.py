"""Where a call of a model is met, and sent on packed or left as it is."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from jaxpack._core.extras import require
from torch_bridge._interop import compat
from torch_bridge.hf._attention import look_up_attention
from torch_bridge.hf._call import Call
from torch_bridge.hf._inputs import CACHES, ROW, Batch, read_mask
from torch_bridge.hf._layers import parameters
from torch_bridge.hf._masks import look_up_mask
from torch_bridge.hf._models import Packable, Unpackable, packable
from torch_bridge.hf._routes import any_routes, as_usual, route, routed, wrap

SETTINGS = "jaxpack_settings"
"""The attribute that marks a model on which `enable_packing` was called."""

Serve = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""`(forward, inputs) -> output`, for one call of a model."""


@dataclasses.dataclass
class Settings:
    kinds: list[type]
    by_segment: bool
    share_prefixes: bool
    loss_only: bool
    has_warned: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled model may be opened in a process that has wrapped nothing yet."""
        vars(self).update(state)
        install(self.kinds)


def kinds_of(target: Packable) -> list[type]:
    """The classes that define the `forward` of the model, and of those inside it."""
    return [
        next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
        for model in (target.model, *target.inner)
    ]


def install(kinds: Iterable[type] = ()) -> None:
    """Wrap what a call of such models passes through.

    `__call__` comes before whatever a trainer puts in place of `forward`, and `forward` is for
    those who skip `__call__`, as PEFT and sentence-transformers do.
    """
    transformers = require("transformers", "transformers")
    wrap(transformers.AttentionInterface, "get_interface", look_up_attention)
    wrap(transformers.AttentionMaskInterface, "__getitem__", look_up_mask)
    wrap(transformers.GenerationMixin, "generate", _generate)
    wrap(transformers.PreTrainedModel, "__call__", _meet)
    if peft := sys.modules.get("peft"):
        wrap(peft.PeftModel, "__call__", _meet)
    for kind in kinds:
        wrap(kind, "forward", _meet)


@contextlib.contextmanager
def served(target: Packable, serve: Serve) -> Iterator[None]:
    """Let `serve` answer this thread's calls of the model, through whatever wraps it."""
    install(kinds_of(target))

    def handler(usual: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return serve(functools.partial(usual, model), _by_name(model, args, kwargs))

    with routed({target.model: handler}):
        yield


def _meet(usual: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler can trace this as long as the call is not ours."""
    has_cache = any(kwargs.get(name) is not None for name in CACHES)
    is_enabled = getattr(model, SETTINGS, None) is not None and (model.training or not has_cache)
    # PEFT hands these to its layers by hooks, one for each row, which an encoder would not see.
    if "adapter_names" in kwargs:
        is_enabled = any(SETTINGS in vars(x) for x in model.modules())
    if is_enabled or ROW in kwargs or (any_routes() and not has_cache):
        return _dispatch(usual, model, args, kwargs)
    return usual(model, *args, **kwargs)


@compat.pausing_the_compiler
def _dispatch(
    usual: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # A PeftModel leaves the call to a route of the model inside it.
    base = _base(model)
    if handler := route(base):
        return (handler if base is model else as_usual)(usual, model, *args, **kwargs)
    settings, call = getattr(model, SETTINGS, None), None
    if ROW in kwargs:
        call = _from_collator(model, _by_name(model, args, kwargs), settings)
    elif settings is not None:
        try:
            call = _if_worth_packing(model, _by_name(model, args, kwargs), settings)
        except Unpackable as reason:
            if model.training and torch.is_grad_enabled() and not settings.has_warned:
                settings.has_warned = True
                warnings.warn(f"This training call runs padded: {reason}", stacklevel=1)
    elif "adapter_names" not in kwargs:
        return usual(model, *args, **kwargs)
    if call is not None:
        return call.run(functools.partial(usual, model))
    with _left_alone(base):
        return usual(model, *args, **kwargs)


def _if_worth_packing(model: nn.Module, inputs: dict[str, Any], settings: Settings) -> Call | None:
    mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
    loss_only = settings.loss_only and model.training
    gains_anyway = settings.share_prefixes or loss_only
    # Position ids on a batch with no padding may describe a row that is packed already.
    gains_anyway = gains_anyway and inputs.get("position_ids") is None
    if mask is None:
        if not gains_anyway or ids is None:
            return None
        mask = torch.ones_like(ids)
    try:
        real = read_mask(mask)
    except (TypeError, ValueError) as error:
        raise Unpackable(str(error)) from None
    is_a_later_step = ids is not None and real.shape[1] > ids.shape[-1]
    if is_a_later_step and all(inputs.get(name) is None for name in CACHES):
        warnings.warn(
            "attention_mask is wider than input_ids, but there is no cache. A packed call returns "
            "none: pass use_cache=True to the call before this one.",
            stacklevel=1,
        )
    if real.all() and not gains_anyway:
        return None
    target = packable(model, settings.by_segment)
    batch = Batch(target, {**inputs, "attention_mask": mask}, real)
    return Call(batch, share_prefixes=settings.share_prefixes, loss_only=loss_only)


def _from_collator(model: nn.Module, inputs: dict[str, Any], settings: Settings | None) -> Call:
    target = packable(model, settings.by_segment if settings else None)
    batch = Batch(target, inputs)
    if not (model.training or torch.is_grad_enabled()) and len(batch.lengths) > len(inputs[ROW]):
        warnings.warn(
            "A batch from FlatteningCollator is one row, so a trainer's predictions and metrics "
            "get a row for each batch, not for each example. The loss is right. To get rows for "
            "examples, pad the batches and call hf.enable_packing(model).",
            stacklevel=1,
        )
    return Call(batch, loss_only=bool(settings and settings.loss_only and model.training))


def _generate(usual: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _left_alone(model):
        return usual(model, *args, **kwargs)


def _left_alone(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Keep the models inside this one from packing the call themselves."""
    marked = [x for x in model.modules() if SETTINGS in vars(x)]
    return routed(dict.fromkeys(marked, as_usual)) if marked else contextlib.nullcontext()


def _by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = parameters(model) or parameters(_base(model))
    return dict(zip(names[: len(args)], args, strict=True)) | kwargs


def _base(model: Any) -> nn.Module:
    """The model inside a `PeftModel`, or any other model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
