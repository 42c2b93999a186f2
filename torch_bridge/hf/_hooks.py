"""What other code has put into a model, or around it, that packing would bypass or mislead."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from jaxpack._core.extras import require
from torch_bridge._interop import compat
from torch_bridge.hf import _compat
from torch_bridge.hf._attention import IN_PACKED_LAYER
from torch_bridge.hf._doors import replaced, route
from torch_bridge.hf._models import Packable, Unpackable

# Their hooks on keywords: one drops the mask, and the other gives each row its own adapter.
_REWRITING = {"accelerate": "context parallelism", "peft": "an adapter for each row"}
# Their other hooks gather weights, move or cast tensors, or record them.
_TOKENWISE = ("accelerate", "deepspeed", "peft", "torch", "transformers")


def refuse_replaced_parts(target: Packable) -> None:
    name = _compat.attention_implementation(target.text_config)
    attention = require("transformers.modeling_utils", "transformers").ALL_ATTENTION_FUNCTIONS
    masks = require("transformers.masking_utils", "transformers").ALL_MASK_ATTENTION_FUNCTIONS
    for kind, function in (("attention", attention.get(name)), ("mask", masks.get(name))):
        if function and _compat.package_of(function) not in ("transformers", "torch_bridge"):
            raise Unpackable(
                f"the {kind} function {name!r} is not transformers' own, as under DeepSpeed's "
                "Ulysses, and packed attention would bypass it."
            )
    if _compat.is_sdpa_replaced():
        raise Unpackable(
            "scaled_dot_product_attention has been replaced, as under context parallelism, and "
            "packed attention would bypass it."
        )
    for module in target.modules_in_layers:
        for hook in _compat.hooks_on_keywords(module):
            if purpose := _REWRITING.get(_compat.package_of(hook)):
                raise Unpackable(f"the model has hooks for {purpose}, which need the padded rows.")


def users_hooks(target: Packable) -> Iterator[tuple[_compat.Functions, int]]:
    """Where each hook inside the layers is kept that is not known to treat every token alike."""
    for module in target.modules_in_layers:
        for hooks in _compat.hooks(module):
            for key, hook in tuple(hooks.items()):
                if _compat.package_of(hook) not in _TOKENWISE:
                    yield hooks, key


def guards(target: Packable) -> Iterator[AbstractContextManager[None]]:
    """Under these, a hook may look at a packed row, but only one that was checked may change it."""
    for hooks, key in users_hooks(target):
        if key not in target.verdict.hooks:
            yield replaced(hooks, key, lambda hook: hook and functools.partial(_guarded, hook))


def _guarded(hook: Callable[..., Any], module: torch.nn.Module, *given: Any) -> Any:
    if not route(IN_PACKED_LAYER):
        return hook(module, *given)
    before = _write_counts(given)
    result = hook(module, *given)
    # What a hook after `forward` only returns again is not changed.
    if _write_counts((given, result)) != before:
        raise ValueError(
            f"A hook on {type(module).__name__} changes tensors, and there it gets all sequences "
            "in one row. If hf.check_packed passes with that hook in place, it may stay. "
            "Otherwise run the model padded."
        )
    return result


def _write_counts(tree: object) -> dict[int, int]:
    leaves = compat.pytree().tree_leaves(tree)
    tensors = filter(torch.is_tensor, leaves)
    return {id(x): 0 if x.is_inference() else compat.write_count(x) for x in tensors}
