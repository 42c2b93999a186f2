"""Which models run packed exactly. The tests run each entry of these tables."""

import dataclasses
import enum
import inspect
import sys
from typing import TYPE_CHECKING, NoReturn, cast

import torch
from torch import nn

from jaxpack._core.extras import require
from torch_bridge._interop import compat

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

DECODERS = (
    "cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral",
    "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2",
)  # fmt: skip
COUNT_FROM_PADDING = ("camembert", "roberta", "xlm-roberta")
ENCODERS = ("bert", "distilbert", "electra", "modernbert", "nomic_bert", *COUNT_FROM_PADDING)
WITH_IMAGES = ("idefics3", "llava", "smolvlm")


class Head(enum.Enum):
    NONE = enum.auto()
    NEXT_TOKEN = enum.auto()
    EACH_TOKEN = enum.auto()
    SEQUENCE = enum.auto()


HEADS = {
    "ForCausalLM": Head.NEXT_TOKEN,
    "ForConditionalGeneration": Head.NEXT_TOKEN,
    "LMHeadModel": Head.NEXT_TOKEN,
    "ForMaskedLM": Head.EACH_TOKEN,
    "ForTokenClassification": Head.EACH_TOKEN,
    "ForSequenceClassification": Head.SEQUENCE,
}

_REFUSED_OPTIONS = {
    "add_cross_attention": "cross-attention reads tokens outside the packed row",
    "attn_logit_softcapping": "packed attention does not cap its scores",
    "chunk_size_feed_forward": "a packed row does not divide into equal chunks",
    "output_attentions": "packed attention never forms the attention weights",
    "output_router_logits": "the router's auxiliary loss reads the padded mask",
    "use_bidirectional_attention": "its mask and its attention layers disagree on what is visible",
}
_TOKENWISE_ADAPTERS = ("LORA", "IA3")
_FIXED_ROPE = ("default", "linear", "llama3", "proportional", "yarn")


@dataclasses.dataclass(frozen=True)
class Packable:
    """A model that runs packed exactly. `outer` is what the user gave, `model` is unwrapped."""

    outer: nn.Module
    model: "PreTrainedModel"
    head: Head
    layers: int
    max_positions: int | None

    @property
    def text_config(self) -> "PreTrainedConfig":
        return self.model.config.get_text_config()

    @property
    def is_language_model(self) -> bool:
        """Whether this is a decoder, with or without images, whose `lm_head` gives the logits."""
        return self.head is Head.NEXT_TOKEN and self.text_config.model_type in DECODERS

    def accepts(self, name: str) -> bool:
        return name in inspect.signature(type(self.model).forward).parameters


def packable(outer: nn.Module) -> Packable:
    """Describe a model, or raise an error that says why it cannot run packed."""
    transformers = require("transformers", "transformers")
    model = _unwrap(outer, transformers.PreTrainedModel)
    kind, config = model.config.model_type, model.config.get_text_config()
    text_kinds = DECODERS if kind in WITH_IMAGES else DECODERS + ENCODERS
    if kind not in DECODERS + ENCODERS + WITH_IMAGES or config.model_type not in text_kinds:
        _refuse(
            model,
            f"the model type {config.model_type if kind in WITH_IMAGES else kind!r} is not known "
            "to be exact. Only self-attention is kept within each sequence: a model that mixes "
            "tokens outside attention (state-space layers such as Mamba's, convolutions, "
            "cross-attention) would leak between them. The known types are "
            + ", ".join(sorted(DECODERS + ENCODERS + WITH_IMAGES)),
        )
    head = _head(model)
    _check_options(model, config, head)
    text = model.get_decoder() if kind in WITH_IMAGES else model
    layers, mixing = 0, (*compat.convolutions_and_batch_norms(), nn.RNNBase, nn.MultiheadAttention)
    for name, module in text.named_modules():
        layers += isinstance(module, transformers.GradientCheckpointingLayer)
        if isinstance(module, mixing):
            _refuse(model, f"{name} ({type(module).__name__}) mixes tokens outside attention")
    layers = min(layers, config.num_hidden_layers)
    return Packable(outer, model, head, layers, _max_positions(model, config))


def refuse_long_positions(max_positions: int | None, positions: torch.Tensor) -> None:
    if max_positions is not None and (needed := int(positions.max()) + 1) > max_positions:
        raise ValueError(
            f"a sequence takes {needed} positions. Past {max_positions}, this model's RoPE scaling "
            "depends on the longest sequence in the batch, which would change the others. "
            "Run that sequence alone, or use a fixed scaling such as yarn."
        )


def finish_logits(config: "PreTrainedConfig", logits: torch.Tensor) -> torch.Tensor:
    """What a language model does to the result of its output layer."""
    if config.model_type == "cohere":
        return logits * config.logit_scale
    if config.model_type == "granite":
        return logits / config.logits_scaling
    if config.model_type == "gemma3_text" and (cap := config.final_logit_softcapping) is not None:
        return torch.tanh(logits / cap) * cap
    return logits


def _unwrap(model: object, pretrained: type["PreTrainedModel"]) -> "PreTrainedModel":
    peft = sys.modules.get("peft")
    while not isinstance(model, pretrained):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := compat.uncompiled(model)) is not None:
            model = inner
        elif peft is not None and isinstance(model, peft.PeftModel):
            _check_adapters(model)
            model = model.get_base_model()
        else:
            raise TypeError(
                "model must be a transformers model, bare or inside DistributedDataParallel, "
                f"torch.compile or PeftModel, got {type(model).__name__}. Pass the model inside it."
            )
    _check_adapters(model)
    return model


def _check_adapters(model: nn.Module) -> None:
    for name, adapter in getattr(model, "peft_config", {}).items():
        searches_row = getattr(adapter, "alora_invocation_tokens", None)
        if adapter.peft_type not in _TOKENWISE_ADAPTERS or searches_row:
            _refuse(
                model, f"the adapter {name!r} is not plain LoRA or IA3, which act on each token"
            )


def _head(model: "PreTrainedModel") -> Head:
    classes = (
        cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")
    )
    stock = cast(type[nn.Module] | None, next(classes, None))
    if stock is None or type(model).forward is not stock.forward:
        _refuse(model, "its forward is not transformers' own, so it is not known to be exact")
    if model.base_model is model:
        return Head.NONE
    for suffix, head in HEADS.items():
        if stock.__name__.endswith(suffix):
            return head
    _refuse(
        model,
        f"its head is not known to be exact. The known heads are {', '.join(HEADS)}; for another, "
        "run model.base_model packed and apply the head to its output",
    )


def _check_options(model: "PreTrainedModel", config: "PreTrainedConfig", head: Head) -> None:
    for option, reason in _REFUSED_OPTIONS.items():
        if value := getattr(config, option, None) or getattr(model.config, option, None):
            _refuse(model, f"its config has {option}={value!r}, and {reason}")
    is_eager = compat.attention_implementation(config) == "eager"
    if getattr(config, "reorder_and_upcast_attn", False) and is_eager:
        _refuse(model, "with reorder_and_upcast_attn, its eager attention cannot be replaced")
    decoder = config.model_type in DECODERS
    stated = getattr(config, "is_causal", None)
    if stated is not None and stated != decoder:
        if not decoder or getattr(config, "sliding_window", None):
            _refuse(model, f"with is_causal={stated}, its mask and its attention layers disagree")
        decoder = False
    if head is Head.NEXT_TOKEN and not (decoder or getattr(config, "is_decoder", False)):
        _refuse(model, "it predicts the next token, but its attention is not causal")


def _max_positions(model: nn.Module, config: "PreTrainedConfig") -> int | None:
    """The most positions at which rotary embeddings do not yet depend on the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = parameters["rope_type"]
        if kind == "dynamic":
            limits.append(config.max_position_embeddings - 1)
        elif kind == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif kind not in _FIXED_ROPE:
            _refuse(model, f"the RoPE type {kind!r} is not known to be exact")
    return min(limits, default=None)


def _refuse(model: nn.Module, reason: str) -> NoReturn:
    raise ValueError(f"{type(model).__name__} cannot run packed: {reason}. Run it padded.")
