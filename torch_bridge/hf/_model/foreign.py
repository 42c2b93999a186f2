"""What other code has put into a model, or around it, that packing would bypass or mislead."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from jaxpack._core.runtime.extras import require
from torch_bridge.hf import _compat
from torch_bridge.hf._model.packable import Packable, Unpackable
from torch_bridge.hf._patches import PatchedForward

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
    "sentence_transformers.",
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
        if torch.is_grad_enabled() and not all(map(is_known, _compat.backward_hooks(module))):
            raise Unpackable("a backward hook inside its layers would get one packed row.")
    if unchecked := foreign_code(target) - target.verdict.code:
        raise Unpackable(
            f"it runs {min(unchecked)}, which may mix tokens or read the padding. "
            "If hf.check_packed passes on it, it may be packed."
        )


def foreign_code(target: Packable) -> set[str]:
    """The name of each `forward` and loss that is not known, in the parts that packing reaches."""
    modules = list(reached(target))
    functions = [vars(x).get("forward") for x in modules] + [_compat.loss_function(target.model)]
    names = {name for function in filter(None, functions) for name in code_names(function)}
    for kind in set(map(type, modules)):
        owner = next(x for x in kind.__mro__ if "forward" in vars(x))
        names.update(code_names(vars(owner)["forward"]))
    return {name for name in names if not name.startswith(_KNOWN)}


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


def reached(target: Packable) -> Iterator[nn.Module]:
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


def is_known(function: Callable[..., Any]) -> bool:
    return is_known_home(_home(function))


def is_known_home(module_name: str) -> bool:
    return module_name.startswith(_KNOWN)


def code_names(function: Any) -> Iterator[str]:
    """Of a function, and of those that it wraps."""
    while function is not None:
        if not isinstance(function, PatchedForward):
            yield f"{_home(function)}.{getattr(function, '__qualname__', 'forward')}"
        function = getattr(function, "__wrapped__", None)
