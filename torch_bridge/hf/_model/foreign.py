"""What other code has put into a model, or around it, that packing would bypass or mislead."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from jaxpack._core.runtime.extras import require
from torch_bridge._interop import compat
from torch_bridge.hf import _compat
from torch_bridge.hf._model.packable import Packable, Unpackable
from torch_bridge.hf._patches import PatchedForward, replaced, route

HAS_PACKED = "has packed"
"""The key of a route, which says whether a layer of this call has got a packed row yet."""

# Their hooks on keywords: one drops the mask, and the other gives each row its own adapter.
_REWRITING = {"accelerate": "context parallelism", "peft": "an adapter for each row"}
# Code from these treats every token alike, or is covered by the list of types.
_KNOWN = (
    "accelerate.",
    "bitsandbytes.",
    "deepspeed.",
    "kernels.",
    "liger_kernel.",
    "peft.",
    "torch._dynamo.",
    "torch.amp.",
    "torch.distributed.",
    "torch.nn.",
    "torch.utils.",
    "torch_bridge.",
    "transformers.",
    "trl.",
)


def refuse_foreign_parts(target: Packable) -> None:
    _refuse_replaced_attention(target)
    for module in target.modules_in_layers:
        for hook in _compat.hooks_on_keywords(module):
            if purpose := _REWRITING.get(_home(hook).partition(".")[0]):
                raise Unpackable(f"the model has hooks for {purpose}, which need the padded rows.")
        if torch.is_grad_enabled() and not all(map(_is_known, _compat.backward_hooks(module))):
            raise Unpackable("a backward hook inside its layers would get one packed row.")
    if unchecked := foreign_code(target) - target.verdict.code:
        raise Unpackable(
            f"it runs {min(unchecked)}, which may mix tokens or read the padding. "
            "If hf.check_packed passes on it, it may be packed."
        )


def foreign_code(target: Packable) -> set[str]:
    """The name of each `forward` and loss that is not known, in the parts that packing reaches."""
    modules = list(_reached(target))
    functions = [vars(x).get("forward") for x in modules] + [_compat.loss_function(target.model)]
    names = {name for function in filter(None, functions) for name in _names(function)}
    for kind in set(map(type, modules)):
        owner = next(x for x in kind.__mro__ if "forward" in vars(x))
        names.update(_names(vars(owner)["forward"]))
    return {name for name in names if not name.startswith(_KNOWN)}


def users_hooks(target: Packable) -> Iterator[tuple[_compat.Functions, int]]:
    """Where each hook is kept that is not known to treat every token alike."""
    of_modules = (hooks for module in _reached(target) for hooks in _compat.hooks(module))
    for hooks in (*_compat.global_hooks(), *of_modules):
        for key, hook in tuple(hooks.items()):
            is_guarded = isinstance(hook, functools.partial) and hook.func is _guarded
            if is_guarded or not _is_known(hook):
                yield hooks, key


def guards(target: Packable) -> Iterator[AbstractContextManager[None]]:
    """Under these, a hook may look at packed states, but only a checked one may change them."""
    for hooks, key in users_hooks(target):
        if key not in target.verdict.hooks:
            yield replaced(hooks, key, lambda hook: functools.partial(_guarded, hook))


def _refuse_replaced_attention(target: Packable) -> None:
    name = _compat.attention_implementation(target.text_config)
    attention = require("transformers.modeling_utils", "transformers").ALL_ATTENTION_FUNCTIONS
    masks = require("transformers.masking_utils", "transformers").ALL_MASK_ATTENTION_FUNCTIONS
    functions = [("attention", attention.get(name)), ("mask", masks.get(name))]
    if name == "eager":
        kinds = {type(x) for layer in target.layers if layer.can_use_segments for x in layer.mixers}
        files = (getattr(inspect.unwrap(kind.forward), "__globals__", {}) for kind in kinds)
        stock = (x for x in files if x.get("__name__", "").startswith("transformers."))
        functions += [("attention", x.get("eager_attention_forward")) for x in stock]
    for kind, function in functions:
        if function and not _home(function).startswith(("transformers.", "torch_bridge.")):
            raise Unpackable(
                f"the {kind} function {name!r} is not transformers' own, as under DeepSpeed's "
                "Ulysses, and packed attention would bypass it."
            )
    if _compat.is_sdpa_replaced():
        raise Unpackable(
            "scaled_dot_product_attention has been replaced, as under context parallelism, and "
            "packed attention would bypass it."
        )


def _reached(target: Packable) -> Iterator[nn.Module]:
    """All modules but embeddings and towers, which run on the grid before any layer."""
    configs = (type(target.text_config), *(type(x.config) for x in (target.model, *target.inner)))
    modules: list[nn.Module] = [target.model]
    for module in modules:
        yield module
        for child in module.children():
            is_tower = "config" in vars(child) and not isinstance(child.config, configs)
            if not (is_tower or isinstance(child, nn.Embedding)):
                modules.append(child)


def _home(function: Any) -> str:
    """The module whose code this is, whatever `functools.wraps` has written on it."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def _is_known(function: Callable[..., Any]) -> bool:
    return _home(function).startswith(_KNOWN)


def _names(function: Any) -> Iterator[str]:
    """Of a function, and of those that it wraps."""
    while function is not None:
        if not isinstance(function, PatchedForward):
            yield f"{_home(function)}.{getattr(function, '__qualname__', 'forward')}"
        function = getattr(function, "__wrapped__", None)


def _guarded(hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    has_packed = route(HAS_PACKED)
    if not (has_packed and has_packed()):
        return hook(module, *given)
    before = {id(x): _mark(x) for x in _tensors(given)}
    result = hook(module, *given)
    if not all(id(x) in before and _is_as(before[id(x)], x) for x in _tensors((given, result))):
        raise ValueError(
            f"A hook on {type(module).__name__} changes tensors, which there are packed, or zero "
            "on padding. If hf.check_packed passes with that hook in place, it may stay. "
            "Otherwise run the model padded."
        )
    return result


def _tensors(tree: object) -> list[Tensor]:
    return list(filter(torch.is_tensor, compat.pytree().tree_leaves(tree)))


def _mark(x: Tensor) -> Tensor | int:
    """torch does not count the writes to a tensor that was made in inference mode."""
    return x.clone() if x.is_inference() else compat.write_count(x)


def _is_as(mark: Tensor | int, x: Tensor) -> bool:
    if isinstance(mark, int):
        return mark == compat.write_count(x)
    return torch.allclose(mark, x, rtol=0, atol=0, equal_nan=True)
