"""Find the code that is calling a model, and may go on to read its outputs on padding.

A module does not know what holds it, so only the call stack shows that. Nothing is taken from it
but which methods are running, and on which objects.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxpack._core.runtime.extras import require
from torch_bridge.hf import _compat
from torch_bridge.hf._call.inputs import Batch
from torch_bridge.hf._call.padding import check_head
from torch_bridge.hf._model.foreign import is_known, is_known_home
from torch_bridge.hf._model.packable import (
    VERDICT,
    Head,
    Unpackable,
    has_decoder,
    head_of,
    is_stock,
)
from torch_bridge.hf._model.sentences import reads_padding

CHECKED = "jaxpack_checked"
"""The attribute of a caller that has passed `check_packed`: the sides of padding, by method."""

_LOSS_METHODS = ("compute_loss", "prediction_step")


class Caller(NamedTuple):
    """A method of a module or of a `Trainer`."""

    owner: Any
    method: str
    is_own: bool
    """Whether its code is the user's, and not that of a library which we know."""

    def vouch(self, sides: frozenset[str]) -> None:
        vars(self.owner)[CHECKED] = {**vars(self.owner).get(CHECKED, {}), self.method: sides}

    def is_exact(self, side: str | None) -> bool:
        return side in vars(self.owner).get(CHECKED, {}).get(self.method, ())


class Unguarded(Unpackable):
    """A call from unchecked code, in which no gradient would show that it reads the padding."""


def as_outermost(function: Callable[[], Any]) -> Any:
    """Call `function`, and hide from `callers` whatever is calling this."""
    return function()


def callers(model: nn.Module) -> list[Caller]:
    kinds = (nn.Module, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))
    found = []
    in_own_code = False
    for frame in _frames():
        code = frame.f_code
        if code is _compat.module_call():
            # A `forward` need not be a method: it may be a closure, or compiled code.
            if in_own_code and (module := _receiver(frame)) is not model:
                found.append(Caller(module, "forward", is_own=True))
            in_own_code = False
        elif code is nn.Sequential.forward.__code__:
            in_own_code = True
        elif not _home(frame).startswith(("torch.", "torch_bridge.")):
            in_own_code = not is_known_home(_home(frame))
            if _may_be_method(frame, kinds) and isinstance(owner := _receiver(frame), kinds):
                found.append(Caller(owner, code.co_name, in_own_code))
    return found


def _receiver(frame: FrameType) -> Any:
    """The object whose method this is."""
    return frame.f_locals.get(frame.f_code.co_varnames[0])


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _may_be_method(frame: FrameType, kinds: Any) -> bool:
    """No other frame is opened: before Python 3.13, that keeps its objects alive past a `del`."""
    if not frame.f_code.co_argcount:
        return False
    scope = frame.f_code.co_qualname.rpartition(".")[0]
    if not scope or scope.endswith("<locals>"):
        # trl gives a model a plain function as its `forward`.
        return _home(frame).startswith("trl.")
    kind = frame.f_globals.get(scope)
    return not isinstance(kind, type) or _is_part_of(kind, kinds)


def _is_part_of(kind: type, kinds: Any) -> bool:
    """Whether it is one of `kinds`, or is mixed into one."""
    children: list[type] = type.__subclasses__(kind)
    return issubclass(kind, kinds) or any(_is_part_of(x, kinds) for x in children)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code is not as_outermost.__code__:
        yield frame


def is_around(owner: object, model: nn.Module) -> bool:
    """Whether it is a transformers model that holds `model`."""
    pretrained = require("transformers", "transformers").PreTrainedModel
    return isinstance(owner, pretrained) and owner is not model and model in owner.modules()


def unchecked_callers(batch: Batch, found: list[Caller], side: str | None) -> list[Caller]:
    """Those that may read the padding, and have not passed a check with it on this `side`."""
    suspects = []
    for caller in found:
        owner, method, is_own = caller
        if not isinstance(owner, nn.Module):
            is_suspect = _evaluates_own_loss(caller) and _returns_padding(batch)
        elif (method == "forward" or not is_own) and is_around(owner, batch.target.model):
            is_suspect = _check_outer_model(owner, batch)
        else:
            is_suspect = is_own or reads_padding(owner)
        if is_suspect and not caller.is_exact(side):
            suspects.append(caller)
    return suspects


def refuse_unguarded(batch: Batch, suspects: list[Caller], has_drawn: bool) -> None:
    """Unchecked code may call a packed model only in training, where `PaddingGuard` covers it.

    `has_drawn` says that such a call has drawn random numbers while it ran padded. A checkpoint or
    a gradient cache repeats that call with gradients, and must then draw the same ones.
    """
    for owner, method, is_own in suspects:
        name = f"{type(owner).__name__}.{method}"
        advice = "If hf.check_packed passes on that code, it may be packed."
        if is_around(owner, batch.target.model):
            if method == "forward" and not _has_known_head(owner):
                raise Unpackable(f"it is called by {name}, which may read the padding. {advice}")
            if not is_own:
                advice = "Call hf.enable_packing on that model."
        if has_drawn or not (getattr(owner, "training", False) and _has_gradient(batch)):
            raise Unguarded(
                f"it is called by {name}, which may read the padding, and outside training no "
                f"gradient would show that. {advice}"
            )


def refuse_other_draws(has_drawn: bool) -> None:
    """A checkpoint repeats a call in the backward pass, where its callers no longer show."""
    if has_drawn and _compat.backward_pass() >= 0:
        raise Unguarded("a checkpoint repeats a call that drew its random numbers padded.")


def _has_gradient(batch: Batch) -> bool:
    tensors = (*batch.given.values(), *batch.target.model.parameters())
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def _evaluates_own_loss(caller: Caller) -> bool:
    """To smooth the labels, or for a loss of the user's, a `Trainer` keeps them from the model."""
    trainer = caller.owner
    if caller.method not in _LOSS_METHODS or torch.is_grad_enabled() or trainer.model.training:
        return False
    function = trainer.compute_loss_func
    return caller.is_own or bool(trainer.label_smoother or (function and not is_known(function)))


def _returns_padding(batch: Batch) -> bool:
    """A stock classifier returns one result for each row, unless it is asked for more."""
    model = batch.target.model
    pools = batch.target.head in (Head.SEQUENCE, Head.CHOICE) and is_stock(model)
    wants_more = any(
        batch.given.get(name, getattr(model.config, name, False))
        for name in ("output_hidden_states", "output_router_logits")
    )
    return not pools or wants_more or not batch.lengths.all()


def _has_known_head(model: Any) -> bool:
    return VERDICT in vars(model) or (is_stock(model) and head_of(model) is not Head.OTHER)


def _check_outer_model(model: Any, batch: Batch) -> bool:
    """Whether it may read the padding by its labels, which we have not seen."""
    if has_decoder(model):
        if not batch.lengths.all():
            raise Unpackable("a row of attention_mask is empty, so its decoder reads padding.")
        return not is_stock(model) and VERDICT not in vars(model)
    if not _has_known_head(model):
        return True
    check_head(model, batch.given, {}, batch.real)
    head = head_of(model)
    pools = head in (Head.SEQUENCE, Head.CHOICE)
    return not batch.lengths.all() if pools else head is not Head.NONE
