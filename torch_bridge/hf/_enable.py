"""`enable_packing`, after which a model packs the padded batches that it is called with."""

import importlib
import importlib.util
from typing import TypeVar

from torch import nn

from torch_bridge.hf import _sentences
from torch_bridge.hf._entry import SETTINGS, Settings, install, kinds_of
from torch_bridge.hf._models import packable

ModelT = TypeVar("ModelT", bound=nn.Module)


def enable_packing(
    model: ModelT, *, share_prefixes: bool = False, loss_only: bool = False
) -> ModelT:
    """Make a model run every padded batch packed, whoever calls it. It is changed in place.

    The model is called as before, padded in and padded out, so any trainer gains. `generate`, and a
    call that asks for a cache or cannot be packed, run as before. In training, that warns once.

    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    >>> model = enable_packing(transformers.GPT2LMHeadModel(config).eval())
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> logits = model(ids, attention_mask=ids != 0).logits
    >>> torch.allclose(logits[:1, 2:], model(ids[:1, 2:]).logits, atol=1e-5)
    True

    Args:
        model: a transformers model, a `PeftModel`, a `SentenceTransformer` or a `CrossEncoder`.
        share_prefixes: run a beginning that several rows have in common, such as the prompt in DPO
            or GRPO, once. Those rows then also share that prefix's dropout.
        loss_only: in training mode, a language model that is given labels returns no logits, and
            runs its output layer only where there is a label.

    Returns:
        `model`. On real tokens, its results and gradients are those of each sequence run alone.
        Padding holds zeros, and its labels count for nothing.

    Raises:
        ValueError: if the model is not listed as exact, and has not passed `check_packed`.
        TypeError: if it is none of these kinds.
    """
    targets = [packable(x) for x in _sentences.backbones(model) or [model]]
    if importlib.util.find_spec("peft"):
        # A trainer may put the model into a PeftModel later, and that must be met too.
        importlib.import_module("peft")
    for target in targets:
        settings = Settings(kinds_of(target), target.by_segment, share_prefixes, loss_only)
        install(settings.kinds)
        for part in (target.model, *target.inner):
            vars(part)[SETTINGS] = settings
    return model


def disable_packing(model: ModelT) -> ModelT:
    """Undo `enable_packing`, in place.

    Args:
        model: what `enable_packing` was given, or anything that holds it.

    Returns:
        `model`.
    """
    for module in model.modules():
        vars(module).pop(SETTINGS, None)
    return model
