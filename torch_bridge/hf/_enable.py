"""`enable_packing`, after which a model packs the padded batches that it is called with."""

from typing import TypeVar

from torch import nn

from jaxpack._core.stats import Stats
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf import _sentences
from torch_bridge.hf._entry import SETTINGS, Settings, install, uninstall
from torch_bridge.hf._model.packable import packable
from torch_bridge.hf._options import PackingOptions

ModelT = TypeVar("ModelT", bound=nn.Module)


def enable_packing(
    model: ModelT,
    *,
    share_prefixes: bool = False,
    loss_only: bool = False,
    implementation: Implementation | None = None,
) -> ModelT:
    """Make a model run every padded batch packed, whoever calls it. It is changed in place.

    The model is called as before, padded in and padded out, so any trainer gains. A call that would
    give other numbers packed runs padded, with one warning for each reason.

    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config).eval()
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> padded = model(ids, attention_mask=ids != 0).logits
    >>> packed = enable_packing(model)(ids, attention_mask=ids != 0).logits
    >>> torch.allclose(packed[ids != 0], padded[ids != 0], atol=1e-5)
    True

    Args:
        model: a transformers model, a `PeftModel`, a `SentenceTransformer` or a `CrossEncoder`.
        share_prefixes: run a beginning that several rows have in common, such as the prompt in DPO
            or GRPO, once. Those rows then also share that prefix's dropout.
        loss_only: in training mode, a language model that is given labels returns no logits, and
            runs its output layer only where there is a label.
        implementation: the attention kernel, as in `segment_attention`.

    Returns:
        `model`. Its loss, its gradients and its results on real tokens are those that it gave
        before, apart from dropout's draws. Padding holds stand-ins, and a gradient that reaches
        them is an error.

    Raises:
        ValueError: if the model is not listed as exact and has not passed `check_packed`, or has
            no use for an option.
        TypeError: if it is none of these kinds.
    """
    options = PackingOptions(implementation, share_prefixes, loss_only)
    targets = [packable(x) for x in _sentences.backbones(model) or [model]]
    for target in targets:
        options.check(target)
    for target in targets:
        settings = Settings(target.verdict, options)
        for part in (target.model, *target.inner):
            install(part, settings)
    return model


def disable_packing(model: ModelT) -> ModelT:
    """Undo `enable_packing`, in place.

    Args:
        model: what `enable_packing` was given, or anything that holds it.

    Returns:
        `model`.
    """
    for module in model.modules():
        uninstall(module)
    return model


def stats(model: nn.Module) -> Stats:
    """Count the calls since `enable_packing`, to see whether they run packed, and if not, why.

    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    >>> model = enable_packing(transformers.GPT2LMHeadModel(config))
    >>> ids = torch.tensor([[5, 6, 0, 0], [1, 2, 3, 4]])
    >>> _ = model(ids, attention_mask=ids != 0), model(ids[1:], attention_mask=ids[1:] != 0)
    >>> print(stats(model))
    calls: 1 packed, 1 padded
    the layers ran 10 tokens for 12 slots (83%)
    1 padded: it has no padding.

    Args:
        model: what `enable_packing` was given, or anything that holds it.

    Returns:
        The counts so far, for this process.

    Raises:
        ValueError: if packing is not enabled on it.
    """
    settings = (vars(module).get(SETTINGS) for module in model.modules())
    counts = {id(one): one.stats for one in settings if one is not None}
    if not counts:
        raise ValueError(
            f"Packing is not enabled on this {type(model).__name__}. Call hf.enable_packing first."
        )
    return sum(counts.values(), Stats())
