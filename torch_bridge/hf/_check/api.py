"""The public function, which checks a model in one way and any other code in another."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from jaxpack._core.checks import check_choice
from torch_bridge._ops.attention.choice import KERNELS, Implementation
from torch_bridge.hf._check.caller import check_caller
from torch_bridge.hf._check.compare import real_of
from torch_bridge.hf._check.model import check_model
from torch_bridge.hf._model.packable import unwrap


def check_packed(
    model: Callable[..., Any],
    input_ids: Tensor | None,
    attention_mask: Tensor,
    *,
    tolerance: float | None = None,
    implementation: Implementation | None = None,
    **inputs: Any,
) -> dict[str, float]:
    """Confirm that your model, or your code around it, gives the same numbers packed as untouched.

    Both runs have dropout and gradients off. Code that is not listed may be packed once it has
    passed: a subclass, remote code, a patch, a hook, or a module of your own that calls the model.
    Such code is compared in float32, and with random numbers for the weights that are still zero.
    Give it sequences of different lengths, some longer than the model's attention windows, and
    every input that it will get later.

    >>> import torch, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> sorted(check_packed(model, ids, ids != 0, labels=ids))
    ['logits', 'loss']

    Args:
        model: a transformers model, bare or inside `DistributedDataParallel`, FSDP,
            `torch.compile` or a `PeftModel`. Labels that it predicts from padding are left out.
            Or any module or function that calls such models, and returns tensors or numbers. It is
            given the inputs as keywords or, if it has other names, the ids and the mask first.
        input_ids: `(batch, seq_len)`, or `None` with `inputs_embeds`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        tolerance: by default 1e-4 in float32, and 8 roundings in a 16-bit dtype.
        implementation: the attention kernel, as in `segment_attention`.
        **inputs: the model's own, such as `labels`, `token_type_ids` or `pixel_values`.

    Returns:
        Each output's largest difference on real tokens, as a share of its largest value where that
        is above 1.

    Raises:
        ValueError: if a difference is past the tolerance, or this call cannot run packed.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
    check_choice("implementation", implementation, tuple(KERNELS))
    inputs = {name: x for name, x in (inputs | {"input_ids": input_ids}).items() if x is not None}
    inputs["attention_mask"] = attention_mask
    real_of(inputs)
    try:
        unwrap(model)
    except TypeError:
        return check_caller(model, inputs, tolerance, implementation)
    return check_model(cast(nn.Module, model), inputs, tolerance, implementation)
