"""Check the inputs of a padded batch, and pack them for a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.layout import Layout
from torch_bridge._ops.packing import pack, plan, unpack
from torch_bridge.hf._attention import Row
from torch_bridge.hf._models import DECODERS, Head, Packable

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_IMAGES = (
    "image_sizes",
    "mm_encoder_outputs",
    "pixel_attention_mask",
    "pixel_values",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)
_ANY_MODEL = ("num_items_in_batch", "output_hidden_states")
_ONLY_OFF = {
    "logits_to_keep": "it counts columns of the padded batch; response_log_probs selects tokens",
    "output_attentions": "packed attention never forms the attention weights",
    "output_router_logits": "the router's auxiliary loss reads the padded mask",
    "use_cache": "a cache would hold all the sequences as one",
}


@dataclasses.dataclass(frozen=True)
class Batch:
    """`tokens` holds the inputs with a value for each token, packed to (1, tokens, ...)."""

    layout: Layout[torch.Tensor]
    row: Row
    tokens: dict[str, torch.Tensor]
    others: dict[str, Any]

    def unpack(
        self, packed: torch.Tensor, layout: Layout[torch.Tensor] | None = None, fill: int = 0
    ) -> torch.Tensor:
        """Spread (1, tokens, ...) over the batch's own grid, or over that of another layout."""
        layout = self.layout if layout is None else layout
        if layout.capacity == layout.batch * layout.seq_len:
            # With no padding, a copy of the logits would be all that packing adds to a step.
            return packed.squeeze(0).unflatten(0, (layout.batch, layout.seq_len))
        return unpack(packed.squeeze(0), layout, fill=fill)

    def right_padded(self) -> tuple[torch.Tensor, Layout[torch.Tensor]]:
        """The mask and layout of the same sequences, each starting in column 0."""
        lengths = self.layout.seqlens
        mask = torch.arange(max(self.row.lengths), device=lengths.device) < lengths[:, None]
        return mask, plan(mask)


def pack_batch(target: Packable, attention_mask: torch.Tensor, inputs: Mapping[str, Any]) -> Batch:
    """Pack the inputs that have a value for each token, and refuse any that is not understood."""
    if not isinstance(attention_mask, torch.Tensor):
        raise TypeError(
            f"attention_mask must be a 2-D tensor, got {type(attention_mask).__name__}. "
            "Pass the tokenizer's, made with return_tensors='pt'."
        )
    layout = plan(attention_mask)
    tokens, others = _sort_inputs(target, inputs)
    grids = {name: _on_grid(name, value, attention_mask) for name, value in tokens.items()}
    if not layout.capacity:
        raise ValueError("attention_mask marks no token as real. Skip this batch.")
    packed = {name: value[None] for name, value in pack(grids, layout).items()}
    if target.head is Head.NEXT_TOKEN and "labels" in packed:
        # The model shifts labels by one: a sequence's first would go to the sequence before it.
        packed["labels"] = packed["labels"].masked_fill(layout.positions == 0, IGNORED_LABEL)
    return Batch(layout, Row(layout.seqlens.tolist()), packed, others)


def _sort_inputs(
    target: Packable, inputs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    per_token = [name for name in _PER_TOKEN if target.accepts(name)]
    whole = [*_ANY_MODEL, *(name for name in _IMAGES if target.accepts(name))]
    if target.head is not Head.NONE:
        (whole if target.head is Head.SEQUENCE else per_token).append("labels")
    if target.head is Head.NEXT_TOKEN:
        per_token.append("shift_labels")
    tokens, others = {}, {}
    for name, value in inputs.items():
        if value is None:
            continue
        if name in per_token:
            tokens[name] = value
        elif name in whole:
            others[name] = value
        elif name in _ONLY_OFF:
            if isinstance(value, torch.Tensor) or value:
                raise ValueError(f"{name} cannot be used packed: {_ONLY_OFF[name]}. Leave it out.")
        elif name != "token_type_ids":
            raise ValueError(
                f"{name} is not an input that {type(target.model).__name__} is known to take "
                f"exactly when packed. Those are {', '.join(sorted(per_token + whole))}. "
                "Leave it out, or run the model padded."
            )
    if ("input_ids" in tokens) == ("inputs_embeds" in tokens):
        raise ValueError("Give one of input_ids and inputs_embeds, and None for the other.")
    by_last_id = target.head is Head.SEQUENCE and target.text_config.model_type in DECODERS
    if by_last_id and "inputs_embeds" in tokens:
        raise ValueError(
            f"{type(target.model).__name__} finds the last token of a sequence by its id, so it "
            "cannot take inputs_embeds packed. Pass input_ids."
        )
    return tokens, others


def _on_grid(name: str, value: object, mask: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Use torch.tensor.")
    if name in ("position_ids", "token_type_ids") and value.shape == (1, mask.shape[1]):
        value = value.expand(mask.shape)
    if (value.shape[:-1] if name == "inputs_embeds" else value.shape) != mask.shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but attention_mask has {tuple(mask.shape)}. "
            "Give one value for each column of the mask."
        )
    return value
