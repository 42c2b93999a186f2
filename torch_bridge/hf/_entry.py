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
from torch_bridge.hf import _compat
from torch_bridge.hf._call.call import Call
from torch_bridge.hf._call.inputs import CACHES, Batch, read_mask
from torch_bridge.hf._call.padding import (
    Callers,
    callers,
    refuse_callers_reading_padding,
    refuse_keeping_padding,
    refuse_reading_padding,
)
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
from torch_bridge.hf._options import Options
from torch_bridge.hf._patches import PatchedForward, patch_forward, restore, route, routed
from torch_bridge.hf._stats import Stats

SETTINGS = "jaxpack_settings"
"""The attribute that marks a model on which `enable_packing` was called."""

Serve = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""`(forward, inputs) -> output`, for one call of a model."""


@dataclasses.dataclass
class Settings:
    verdict: Verdict
    options: Options
    stats: Stats = dataclasses.field(default_factory=Stats)
    said: set[str] = dataclasses.field(default_factory=set)


class _NothingToGain(Unpackable):
    """A call that runs padded, and deserves no warning."""


def install(model: nn.Module, settings: Settings) -> None:
    attributes = vars(model)
    attributes[SETTINGS] = settings
    attributes[_compat.REPLICATE] = functools.partial(_replicate, model)
    if not isinstance(attributes.get("forward"), PatchedForward):
        attributes["forward"] = PatchedForward(model, _intercept, attributes.get("forward"))


def uninstall(model: nn.Module) -> None:
    """A patch that other code has wrapped cannot be taken out, but does nothing from now on."""
    attributes = vars(model)
    if attributes.pop(SETTINGS, None):
        del attributes[_compat.REPLICATE]
        while isinstance(attributes.get("forward"), PatchedForward):
            restore(attributes, "forward", attributes["forward"].previous)
        # Accelerate keeps the `forward` that it wraps under another name.
        attributes |= {
            name: x.__wrapped__ for name, x in attributes.items() if isinstance(x, PatchedForward)
        }


def _replicate(model: nn.Module) -> nn.Module:
    """`DataParallel` copies attributes as they are, so a replica's patch would call `model`."""
    replica = getattr(type(model), _compat.REPLICATE)(model)
    uninstall(replica)
    install(replica, vars(model)[SETTINGS])
    return replica


@contextlib.contextmanager
def served(target: Packable, serve: Serve) -> Iterator[None]:
    """Let `serve` answer this thread's calls of the model, through whatever wraps it."""
    with patch_forward(target.model, _intercept), routed({target.model: serve}):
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
    else:
        output = call.run(forward)
        if call.stack.tokens:
            stats.packed += 1
            stats.tokens += call.stack.tokens
        else:
            reason = "the shapes that its layers get do not show where each token is."
            _note_padded(settings, Unpackable(reason), slots)
        return output
    with routed({x: RUN_PADDED for x in model.modules() if SETTINGS in vars(x)}):
        return _compat.resuming_the_compiler(forward, *args, **kwargs)


def _note_padded(settings: Settings, error: Unpackable, slots: int) -> None:
    settings.stats.padded[str(error)] += 1
    settings.stats.tokens += slots
    if not isinstance(error, _NothingToGain):
        warn_once(f"This call runs padded: {error}", said=settings.said)


def _plan(model: Any, inputs: dict[str, Any], settings: Settings) -> Call:
    mask = inputs.get("attention_mask")
    ids = inputs.get("input_ids")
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
    target = packable(model, vars(model).get(VERDICT, settings.verdict))
    batch = Batch(target, {**inputs, "attention_mask": mask}, real)
    found = callers(model)
    _patch_outermost(found)
    if real.any():
        refuse_reading_padding(batch)
        refuse_callers_reading_padding(batch, found)
        refuse_keeping_padding(batch)
    return Call(batch, options)


def _patch_outermost(found: Callers) -> None:
    """trl's trainers give a model a `forward` that skips the one before it, and so ours."""
    for caller in (caller for caller, _ in found if SETTINGS in vars(caller)):
        if inspect.unwrap(caller.forward) is inspect.unwrap(type(caller).forward):
            install(caller, vars(caller)[SETTINGS])


def _count_slots(inputs: dict[str, Any]) -> int:
    ids = inputs.get("input_ids")
    embeddings = inputs.get("inputs_embeds")
    if torch.jit.is_tracing():
        return 0
    if torch.is_tensor(ids):
        return ids.numel()
    return math.prod(embeddings.shape[:-1]) if torch.is_tensor(embeddings) else 0
