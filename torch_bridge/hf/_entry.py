"""The one way into a model: its `forward`, which sends each call on packed or as it is."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from jaxpack._core.runtime.extras import require
from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.stats import Stats
from torch_bridge.hf import _compat
from torch_bridge.hf._call.call import ModelCall
from torch_bridge.hf._call.callers import (
    Caller,
    Unguarded,
    callers,
    is_around,
    refuse_other_draws,
    refuse_unguarded,
    unchecked_callers,
)
from torch_bridge.hf._call.inputs import CACHES, Batch, read_mask
from torch_bridge.hf._call.padding import refuse_keeping_padding, refuse_reading_padding
from torch_bridge.hf._model.foreign import code_names
from torch_bridge.hf._model.layers import parameters
from torch_bridge.hf._model.packable import (
    RUN_PADDED,
    VERDICT,
    Packable,
    Unpackable,
    Verdict,
    head_of,
    packable,
)
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import (
    Method,
    PatchedForward,
    copying_methods,
    patch_forward,
    restore,
    route,
    routed,
)

SETTINGS = "jaxpack_settings"
"""The attribute that marks a model on which `enable_packing` was called."""

TRIAL = "trial"
"""The key of the route with which `check_packed` swaps settings: `(model, its own) -> others`."""

Serve = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""`(forward, inputs) -> output`, for one call of a model."""


@dataclasses.dataclass
class Settings:
    verdict: Verdict
    options: PackingOptions
    stats: Stats = dataclasses.field(default_factory=Stats)
    said: set[str] = dataclasses.field(default_factory=set)
    has_drawn: bool = False
    """Whether a call that ran padded as `Unguarded` has drawn random numbers."""
    on_trial: list[Caller] | None = None
    """In `check_packed`, unchecked callers are let through, and noted here."""


class _NothingToGain(Unpackable):
    """A call that runs padded, and deserves no warning."""


def install(model: nn.Module, settings: Settings) -> None:
    attributes = vars(model)
    attributes[SETTINGS] = settings
    attributes |= _methods(model)
    if not isinstance(attributes.get("forward"), PatchedForward):
        attributes["forward"] = PatchedForward(model, _intercept, attributes.get("forward"))


def uninstall(model: nn.Module) -> None:
    """A patch that other code has wrapped cannot be taken out, but does nothing from now on."""
    attributes = vars(model)
    if attributes.pop(SETTINGS, None):
        for name in _methods(model):
            attributes.pop(name, None)
        while isinstance(attributes.get("forward"), PatchedForward):
            restore(attributes, "forward", attributes["forward"].previous)
        # Accelerate keeps the `forward` that it wraps under another name.
        attributes |= {
            name: x.__wrapped__ for name, x in attributes.items() if isinstance(x, PatchedForward)
        }


def _methods(model: nn.Module) -> dict[str, Method]:
    """A new `forward` is patched before a call, or, since peft skips that, when the mode is set."""
    methods = copying_methods(model)
    for name in (_compat.CALL, "train"):
        if isinstance(vars(model).get(name), Method | None):
            methods[name] = Method(model, functools.partial(_after_patching, name))
    return methods


def _after_patching(name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _patch_if_bypassed(model)
    return getattr(type(model), name)(model, *args, **kwargs)


def _patch_if_bypassed(model: nn.Module) -> bool:
    """trl's trainers give a model a `forward` that skips the one before it, and so ours."""
    forward = model.forward
    is_bypassed = (
        SETTINGS in vars(model)
        and not isinstance(forward, PatchedForward)
        and any(name.startswith("trl.") for name in code_names(forward))
        and inspect.unwrap(forward) is inspect.unwrap(type(model).forward)
    )
    if is_bypassed:
        install(model, vars(model)[SETTINGS])
    return is_bypassed


def listening(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """In this block, the model follows the routes even if packing is not enabled on it."""
    return patch_forward(model, _intercept)


@contextlib.contextmanager
def served(target: Packable, serve: Serve) -> Iterator[None]:
    """Let `serve` answer this thread's calls of the model, through whatever wraps it."""
    with listening(target.model), routed({target.model: serve}):
        yield


def _intercept(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler can trace this as long as the call is an export, or a step of decoding."""
    has_cache = any(kwargs.get(name) is not None for name in CACHES)
    if torch.compiler.is_exporting() or (torch.compiler.is_compiling() and has_cache):
        return forward(*args, **kwargs)
    return _dispatch(model, forward, args, kwargs)


@_compat.pausing_the_compiler
def _dispatch(
    model: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    serve = route(model)
    settings: Any = vars(model).get(SETTINGS)
    if swap := route(TRIAL):
        settings = swap(model, settings)
    if serve is RUN_PADDED or not (serve or settings):
        return forward(*args, **kwargs)
    inputs = dict(zip(parameters(model)[: len(args)], args, strict=True)) | kwargs
    if "segment_ids" in inputs and "segment_ids" not in parameters(model):
        raise ValueError(
            f"{type(model).__name__} takes no segment_ids, so the sequences of this packed batch "
            "would see each other. Give it a padded batch and its attention_mask."
        )
    if serve:
        return serve(forward, inputs)
    stats = settings.stats
    slots = _count_slots(inputs)
    stats.slots += slots
    try:
        call = _plan(model, inputs, settings)
    except Unpackable as error:
        _note_padded(settings, error, slots)
        is_unguarded = isinstance(error, Unguarded) and model.training
    else:
        output = call.run(forward)
        if call.stack.tokens:
            stats.packed += 1
            stats.tokens += call.stack.tokens
        else:
            reason = "the shapes that its layers get do not show where each token is."
            _note_padded(settings, Unpackable(reason), slots)
        return output
    pretrained = require("transformers", "transformers").PreTrainedModel
    before = _random_state(model) if is_unguarded else None
    with routed({x: RUN_PADDED for x in model.modules() if isinstance(x, pretrained)}):
        output = _compat.resuming_the_compiler(forward, *args, **kwargs)
    if before is not None and not torch.equal(before, _random_state(model)):
        settings.has_drawn = True
    return output


def _random_state(model: Any) -> torch.Tensor:
    device = model.device
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _note_padded(settings: Settings, error: Unpackable, slots: int) -> None:
    settings.stats.padded[str(error)] += 1
    settings.stats.tokens += slots
    if not isinstance(error, _NothingToGain):
        warn_once(f"This call runs padded: {error}", said=settings.said)


def _plan(model: Any, inputs: dict[str, Any], settings: Settings) -> ModelCall:
    mask = inputs.get("attention_mask")
    ids = inputs.get("input_ids")
    if not {"input_ids", "inputs_embeds"} & {*parameters(model), *inputs}:
        raise _NothingToGain(f"{type(model).__name__} takes {model.main_input_name}, not tokens.")
    if any(inputs.get(name) is not None for name in CACHES):
        raise _NothingToGain("it is given a cache, as in generation.")
    if require("transformers.utils.import_utils", "transformers").is_tracing(mask):
        raise _NothingToGain("it is being traced.")
    options = settings.options
    if not model.training:
        options = dataclasses.replace(options, loss_only=False)
    gains_anyway = options.share_prefixes or options.loss_only
    if mask is None:
        if not gains_anyway or ids is None:
            raise _NothingToGain("it has no attention_mask.")
        mask = torch.ones_like(ids)
    try:
        real = read_mask(mask, head_of(model))
    except (TypeError, ValueError) as error:
        raise Unpackable("its attention_mask is not a 2-D tensor of zeros and ones.") from error
    if real.all() and not gains_anyway:
        raise _NothingToGain("it has no padding.")
    if real.all() and inputs.get("position_ids") is not None:
        raise Unpackable("it has position_ids and no padding, so its rows may be packed already.")
    verdict = vars(model).get(VERDICT) if settings.on_trial is None else None
    target = packable(model, verdict or settings.verdict)
    batch = Batch(target, {**inputs, "attention_mask": mask}, real)
    found = callers(model)
    if any(is_around(x.owner, model) and _patch_if_bypassed(x.owner) for x in found):
        raise _NothingToGain("it is the first since trl replaced the model's forward.")
    if real.any():
        refuse_reading_padding(batch)
        refuse_keeping_padding(batch)
        if settings.on_trial is not None:
            settings.on_trial += unchecked_callers(batch, found, None)
        elif not real.all():
            refuse_unguarded(batch, unchecked_callers(batch, found, batch.side), settings.has_drawn)
            refuse_other_draws(settings.has_drawn)
    return ModelCall(batch, options)


def _count_slots(inputs: dict[str, Any]) -> int:
    ids = inputs.get("input_ids")
    embeddings = inputs.get("inputs_embeds")
    if torch.jit.is_tracing():
        return 0
    if torch.is_tensor(ids):
        return ids.numel()
    return math.prod(embeddings.shape[:-1]) if torch.is_tensor(embeddings) else 0
