"""A padded batch in, the model's usual output out, and no work on padding in between."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf._call.alone import Alone
from torch_bridge.hf._call.call import ModelCall
from torch_bridge.hf._call.inputs import CACHES, LABELS, TOKEN_TYPES, Batch
from torch_bridge.hf._entry import served
from torch_bridge.hf._model.layers import parameters
from torch_bridge.hf._model.packable import Head, Packable, Unpackable, packable, unwrap
from torch_bridge.hf._options import PackingOptions

_FOR_ANY_MODEL = (
    "logits_to_keep",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "use_cache",
    *TOKEN_TYPES,
)


@torch.compiler.disable
def packed_forward(
    model: nn.Module,
    input_ids: torch.Tensor | None,
    attention_mask: torch.Tensor,
    *,
    implementation: Implementation | None = None,
    **inputs: object,
) -> Any:
    """Run an unmodified transformers model packed, and return its usual output, padded again.

    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config).eval()
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> logits = packed_forward(model, ids, ids != 0).logits
    >>> torch.allclose(logits[:1, 2:], model(ids[:1, 2:]).logits, atol=1e-5)
    True

    Args:
        model: a transformers model, bare or inside `DistributedDataParallel`, FSDP, DeepSpeed's
            engine, `torch.compile` or a `PeftModel`.
        input_ids: `(batch, seq_len)`, or `None` with `inputs_embeds`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        implementation: the attention kernel, as in `segment_attention`.
        **inputs: the model's own, such as `labels`, `token_type_ids` or `pixel_values`.

    Returns:
        The model's usual output. On real tokens, results and gradients are those of each sequence
        run alone. On padding, logits are zeros, states are stand-ins, and labels count for
        nothing. A gradient that reaches an output on padding is an error.

    Raises:
        ValueError: if the model or an input is not known to be exact when packed.
    """
    target = packable(model)
    options = PackingOptions(implementation).check(target)
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **inputs}
    return run_packed(model, target, inputs, lambda batch: Alone(batch, options))


def run_packed(
    model: nn.Module,
    target: Packable,
    inputs: Mapping[str, Any],
    make_call: Callable[[Batch], ModelCall],
) -> Any:
    """Call `model` through its wrappers, and have the call packed once it is inside them."""
    whole = unwrap(model)
    known = {*parameters(whole), *_FOR_ANY_MODEL, *target.verdict.inputs} - set(CACHES)
    if target.head is not Head.NONE:
        known.update(LABELS)
    for name, value in inputs.items():
        if value is not None and name not in known:
            raise Unpackable(
                f"{name} is not an input that {type(whole).__name__} takes when packed. "
                "Leave it out, or run the model padded."
            )
    calls = 0

    def serve(forward: Callable[..., Any], given: dict[str, Any]) -> Any:
        nonlocal calls
        calls += 1
        return make_call(Batch(target, given)).run(forward)

    with served(target, serve):
        output = model(**{name: x for name, x in inputs.items() if x is not None})
    if not calls:
        raise Unpackable(f"{type(whole).__name__} ran padded, since its forward was bypassed.")
    return output
