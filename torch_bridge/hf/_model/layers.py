"""Find a model's layers, and in each the modules that mix tokens.

A module that mixes tokens must know where the padding is, so it takes a mask. The rest of a layer
works on each token alone. Nothing here proves that: the list of types and `check_packed` do.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from torch_bridge.hf import _compat
from torch_bridge.hf._patches import PatchedForward

# With these, attention counts the columns of its input itself.
_COUNTS_COLUMNS = {"arange", "position_bias"}


class Layer(NamedTuple):
    module: nn.Module
    """As it stands in the model's list, perhaps inside a wrapper."""
    place: tuple[nn.Module, str]
    """The module that holds that list, and its name there."""
    parameters: tuple[str, ...]
    mixers: list[nn.Module]
    can_use_segments: bool
    """Whether every mixer leaves all its mixing to transformers' attention function."""
    mixes_itself: bool
    """Whether it has a convolution or the like outside its mixers, where no mask reaches."""

    @property
    def own_inputs(self) -> set[str]:
        """Those that are not for its mixers, such as Gemma 4's embedding for each layer."""
        theirs = {name for mixer in self.mixers for name in parameters(mixer)}
        return {x for x in self.parameters if x not in theirs and "position" not in x}


def find_layers(module: nn.Module, config: object) -> Iterator[Layer]:
    """The members of the outermost lists that take a mask.

    A part with another kind of config than the text's, such as a vision tower, is passed over.
    """
    for name, child in module.named_children():
        if type(child) is nn.ModuleList:
            for member in child.children():
                if inner := next(_taking_masks(member), None):
                    mixers = list(_mixers(inner))
                    attends = bool(mixers) and all(map(_only_attends, mixers))
                    place = (module, name)
                    mixes = _mixes_itself(inner)
                    yield Layer(member, place, parameters(inner), mixers, attends, mixes)
        elif type(vars(child).get("config", config)) is type(config):
            yield from find_layers(child, config)


def is_mask(name: str) -> bool:
    return name.endswith("mask")


def parameters(module: nn.Module) -> tuple[str, ...]:
    kind: type = type(module)
    return parameters_of(kind)


@functools.cache
def parameters_of(kind: type) -> tuple[str, ...]:
    """The named parameters of `forward`, or of its parent's if it only passes them on."""
    for owner in kind.__mro__:
        if "forward" in vars(owner):
            found = list(inspect.signature(vars(owner)["forward"]).parameters.values())[1:]
            if names := [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]:
                return tuple(names)
    return ()


@functools.cache
def names_in(function: Callable[..., Any]) -> frozenset[str]:
    """The attributes and variables that a function's code mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset(code.co_names + code.co_varnames if code else ())


def _taking_masks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that take a mask."""
    if any(map(is_mask, parameters(module))):
        yield module
    else:
        for child in module.children():
            yield from _taking_masks(child)


def _mixers(module: nn.Module) -> Iterator[nn.Module]:
    for part in (part for child in module.children() for part in _taking_masks(child)):
        inner = [] if _mixes_itself(part) else list(_mixers(part))
        yield from inner or [part]


def _mixes_itself(module: nn.Module) -> bool:
    return "get_interface" in names_in(type(module).forward) or _holds_mixing(module)


def _holds_mixing(module: nn.Module) -> bool:
    """Whether it has a convolution or the like, other than in a part that takes a mask."""
    mixing = (*_compat.convolutions_and_batch_norms(), nn.RNNBase, nn.MultiheadAttention)
    return any(
        isinstance(child, mixing) or _holds_mixing(child)
        for child in module.children()
        if not any(map(is_mask, parameters(child)))
    )


def _only_attends(mixer: nn.Module) -> bool:
    names = names_in(type(mixer).forward)
    current = vars(mixer).get(_compat.forward_slot(mixer))
    while isinstance(current, PatchedForward):
        current = current.previous
    return (
        "get_interface" in names
        and not names & _COUNTS_COLUMNS
        and (current is None or getattr(current, "__func__", None) is type(mixer).forward)
        and not _holds_mixing(mixer)
        and not any(part for child in mixer.children() for part in _taking_masks(child))
    )
