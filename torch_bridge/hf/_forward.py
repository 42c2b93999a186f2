"""A padded batch in, the model's usual output out, and no work on padding in between."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torch_bridge.hf._attention import KEYWORD
from torch_bridge.hf._batch import Batch, pack_batch
from torch_bridge.hf._models import Head, Packable, packable
from torch_bridge.hf._packed import around_base, call, pool_each, row_inputs, zero_empty

if TYPE_CHECKING:
    from transformers.utils import ModelOutput


@torch.compiler.disable
def packed_forward(
    model: nn.Module, input_ids: torch.Tensor | None, attention_mask: torch.Tensor, **inputs: object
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
        model: a transformers model, bare or inside `DistributedDataParallel`, `torch.compile` or a
            `PeftModel`.
        input_ids: `(batch, seq_len)`, or `None` with `inputs_embeds`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        **inputs: the model's own, such as `labels`, `token_type_ids` or `pixel_values`.

    Returns:
        The model's usual output. On real tokens, results and gradients are those of each sequence
        run alone. Padding holds zeros, and its labels count for nothing.

    Raises:
        ValueError: if the model or an input is not known to be exact when packed, or no token is
            real.
    """
    target = packable(model)
    return_dict = inputs.pop("return_dict", None)
    batch = pack_batch(target, attention_mask, {"input_ids": input_ids, **inputs})
    output = run_batch(target, batch)
    as_dict = target.model.config.return_dict if return_dict is None else return_dict
    return output if as_dict else output.to_tuple()


def run_batch(target: Packable, batch: Batch) -> "ModelOutput":
    packed = row_inputs(target, batch.row, batch.tokens)
    if target.head is Head.SEQUENCE:
        output = _classify(target, batch, packed)
    else:
        output = call(target, batch.row, {**batch.others, **packed})
        pool_each(target.model, output, batch.row)
    _pad_again(output, batch)
    return output


def _classify(target: Packable, batch: Batch, packed: dict[str, Any]) -> "ModelOutput":
    """Run the base model packed, and show its head the sequences padded on the right.

    There, every head finds the first token, the last and the mean as it would in a sequence alone.
    """
    row = batch.row
    if "labels" in batch.others and not all(row.lengths):
        raise ValueError(
            f"row {row.lengths.index(0)} of attention_mask is empty, so its label would be scored "
            "against nothing. Remove that row."
        )
    mask, layout = batch.right_padded()
    # A mean over an empty row would put NaN into the head's gradients.
    mask[:, 0] = True
    name = "input_ids" if "input_ids" in packed else "inputs_embeds"
    fill = (target.text_config.pad_token_id or 0) if name == "input_ids" else 0
    shown = {name: batch.unpack(packed[name], layout, fill), "attention_mask": mask, KEYWORD: row}

    def pad_for_head(output: "ModelOutput") -> None:
        pool_each(target.model.base_model, output, row)
        output["last_hidden_state"] = batch.unpack(output["last_hidden_state"], layout)

    with around_base(target, row, inputs=packed, after=pad_for_head):
        output = call(target, row, {**batch.others, **shown})
    output["logits"] = zero_empty(output["logits"], row)
    return output


def _pad_again(output: "ModelOutput", batch: Batch) -> None:
    if output.get("last_hidden_state") is not None:
        output["last_hidden_state"] = batch.unpack(output["last_hidden_state"])
    if output.get("logits") is not None and output["logits"].ndim == 3:
        output["logits"] = batch.unpack(output["logits"])
    if output.get("hidden_states") is not None:
        output["hidden_states"] = tuple(
            None if layer is None else batch.unpack(layer) for layer in output["hidden_states"]
        )
