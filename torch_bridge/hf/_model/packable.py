"""Describe a model for a packed call, or say why it cannot run packed."""

import dataclasses
import enum
import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any, NoReturn, cast

from packaging.version import Version
from torch import nn

from jaxpack._core.runtime.extras import require
from torch_bridge.hf import _compat
from torch_bridge.hf._model.layers import Layer, find_layers, names_in, parameters, parameters_of
from torch_bridge.hf._model.listed import EXACT, RIGHT_PADDED_ONLY

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

VERDICT = "jaxpack_verdict"
"""The attribute of a model that has passed `check_packed`."""

RUN_PADDED = "run padded"
"""The route of a model that is not to pack this call itself."""

RIGHT, LEFT, ANYWHERE = "on the right", "on the left", "in holes or on both sides"
SIDES = frozenset({RIGHT, LEFT, ANYWHERE})


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the list of types, or `check_packed`, has shown to be exact."""

    by_segment: bool = True
    """Whether its attention may run packed."""
    sides: frozenset[str] = SIDES
    """Where the padding may lie."""
    inputs: frozenset[str] = frozenset()
    """The tensors that it may take beyond those of transformers' own `forward`."""
    hooks: frozenset[int] = frozenset()
    """The hooks that may read and change tensors from its first layer on."""
    code: frozenset[str] = frozenset()
    """The names of the functions from other packages that it may run."""


class Unpackable(ValueError):
    """A model or a call that is right padded, but would not be right packed."""


class Head(enum.Enum):
    NONE = enum.auto()
    NEXT_TOKEN = enum.auto()
    MASKED_TOKEN = enum.auto()
    EACH_TOKEN = enum.auto()
    SEQUENCE = enum.auto()
    CHOICE = enum.auto()
    SPAN = enum.auto()
    OTHER = enum.auto()

    @property
    def scores_tokens(self) -> bool:
        return self in (Head.NONE, Head.NEXT_TOKEN, Head.MASKED_TOKEN, Head.EACH_TOKEN)


HEADS = {
    "ForCausalLM": Head.NEXT_TOKEN,
    "ForConditionalGeneration": Head.NEXT_TOKEN,
    "LMHeadModel": Head.NEXT_TOKEN,
    "ForMaskedLM": Head.MASKED_TOKEN,
    "ForTokenClassification": Head.EACH_TOKEN,
    "ForSequenceClassification": Head.SEQUENCE,
    "ForMultipleChoice": Head.CHOICE,
    "ForQuestionAnswering": Head.SPAN,
}

_REFUSED_OPTIONS = {
    "chunk_size_feed_forward": "a packed row does not divide into equal chunks",
    "output_attentions": "packed attention never forms the attention weights",
}
# Before this release of transformers, the sweep finds some of the listed types inexact.
_OLDEST_RELEASE = Version("5.17.dev0")
_TOKENWISE_ADAPTERS = ("LORA", "IA3")
_FIXED_ROPE = ("default", "linear", "llama3", "proportional", "yarn")


@dataclasses.dataclass(frozen=True)
class Packable:
    model: "PreTrainedModel"
    """What takes the padded batch: the model itself, or the encoder of an encoder-decoder."""
    inner: list["PreTrainedModel"]
    """The models inside it that hold its layers, the outermost first."""
    head: Head
    layers: list[Layer]
    verdict: Verdict
    max_positions: int | None

    @property
    def text_config(self) -> "PreTrainedConfig":
        return self.model.config.get_text_config()

    @property
    def has_packed_head(self) -> bool:
        """Whether its output layer and loss are transformers' own, which work on one long row."""
        is_known = self.head is Head.MASKED_TOKEN or shifts_labels(self.model)
        return bool(self.inner) and is_stock(self.model) and is_known

    @property
    def padded_routes(self) -> dict[object, str]:
        """The routes under which the model packs nothing."""
        return dict.fromkeys((self.model, *self.inner), RUN_PADDED)

    @functools.cached_property
    def modules_in_layers(self) -> list[nn.Module]:
        return [module for layer in self.layers for module in layer.module.modules()]

    @functools.cached_property
    def stock_parameters(self) -> set[str]:
        """The names in transformers' own signatures, of the model and of those inside it."""
        kinds = (kind for model in (self.model, *self.inner) for kind in type(model).__mro__)
        stock = (kind for kind in kinds if kind.__module__.startswith("transformers."))
        return {name for kind in stock for name in parameters_of(kind)}

    def accepts(self, name: str) -> bool:
        return name in parameters(self.model)

    def refuse_unless_language_model(self, advice: str) -> None:
        if self.head is not Head.NEXT_TOKEN or not self.inner:
            raise ValueError(
                "model must be a decoder that predicts the next token, got "
                f"{type(self.model).__name__}. {advice}"
            )


def packable(outer: nn.Module, verdict: Verdict | None = None) -> Packable:
    """Describe a model. Give a `verdict` to try one that nothing vouches for."""
    pretrained = require("transformers", "transformers").PreTrainedModel
    whole = unwrap(outer)
    verdict = verdict or verdict_on(whole)
    model = whole.get_encoder() if has_decoder(whole) else whole
    _check_options(whole)
    config = model.config.get_text_config()
    text = model if config is model.config else model.get_decoder()
    layers = list(find_layers(text, config))
    if not layers:
        _refuse(whole, "none of its layers takes a mask, so nothing shows where tokens are mixed")
    for index, layer in enumerate(layers):
        if layer.mixes_itself:
            _refuse(whole, f"layer {index} mixes tokens outside the modules that take a mask")
    if not verdict.by_segment:
        layers = [layer._replace(can_use_segments=False) for layer in layers]
    path = next(name for name, x in model.named_modules() if x is layers[0].module).split(".")
    above = (model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path)))
    inner = [module for module in above if isinstance(module, pretrained)]
    return Packable(model, inner, head_of(model), layers, verdict, _max_positions(whole, config))


def shifts_labels(model: "PreTrainedModel") -> bool:
    """Whether its loss is transformers' own for the next token."""
    stock = require("transformers.loss.loss_utils", "transformers").ForCausalLMLoss
    calls_it = head_of(model) is Head.NEXT_TOKEN and "loss_function" in _names_in_forward(model)
    return calls_it and _compat.loss_function(model) is stock


def pools_last_token(model: "PreTrainedModel") -> bool:
    """Whether its head finds the last token of each row, by the ids."""
    return bool(_names_in_forward(model) & {"score", "last_non_pad_token"})


def _names_in_forward(model: "PreTrainedModel") -> frozenset[str]:
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    return frozenset().union(*map(names_in, forwards))


def refuse_long_positions(max_positions: int | None, needed: int) -> None:
    if max_positions is not None and needed > max_positions:
        raise Unpackable(
            f"a sequence takes {needed} positions. Past {max_positions}, this model's RoPE scaling "
            "depends on the longest sequence in the batch, which would change the others. "
            "Run that sequence alone, or use a fixed scaling such as yarn."
        )


def unwrap(model: Any) -> "PreTrainedModel":
    pretrained = require("transformers", "transformers").PreTrainedModel
    peft = sys.modules.get("peft")
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = () if fsdp is None else (fsdp.FullyShardedDataParallel,)
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    while not isinstance(model, pretrained):
        if isinstance(model, (nn.parallel.DistributedDataParallel, *sharded, engine)):
            model = cast(Any, model).module
        elif (inner := _compat.uncompiled(model)) is not None:
            model = inner
        elif peft is not None and isinstance(model, peft.PeftModel):
            _check_adapters(model)
            model = model.get_base_model()
        else:
            raise TypeError(
                "model must be a transformers model, bare or inside DistributedDataParallel, FSDP, "
                f"DeepSpeedEngine, torch.compile or PeftModel, got {type(model).__name__}. "
                "Pass the model inside it."
            )
    _check_adapters(model)
    return model


def verdict_on(model: "PreTrainedModel") -> Verdict:
    """It is an error if nothing vouches for it."""
    if VERDICT in vars(model):
        return vars(model)[VERDICT]
    advice = "If hf.check_packed passes on it, it may be packed"
    release = require("transformers", "transformers").__version__
    if Version(release) < _OLDEST_RELEASE:
        oldest = _OLDEST_RELEASE.base_version
        _refuse(model, f"transformers {release} is installed, and {oldest} is needed. {advice}")
    kinds = [model.config.model_type]
    if (text := model.config.get_text_config().model_type) and not text.startswith(kinds[0]):
        kinds.append(text)
    for kind in kinds:
        if kind.removesuffix("_text_model") not in EXACT:
            _refuse(model, f"the model type {kind!r} is not known to be exact. {advice}")
    if not is_stock(model):
        _refuse(model, f"its forward is not transformers' own. {advice}")
    if head_of(model) is Head.OTHER:
        _refuse(model, f"its head is not known to be exact, as {', '.join(HEADS)} are. {advice}")
    return Verdict(sides=SIDES if RIGHT_PADDED_ONLY.isdisjoint(kinds) else frozenset({RIGHT}))


def is_stock(model: "PreTrainedModel") -> bool:
    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    homes = (owner.__module__, inspect.unwrap(vars(owner)["forward"]).__module__)
    return all(home.startswith("transformers.") for home in homes)


def has_decoder(model: "PreTrainedModel") -> bool:
    return bool(model.config.is_encoder_decoder) and "decoder_input_ids" in parameters(model)


def _check_adapters(model: nn.Module) -> None:
    for name, adapter in getattr(model, "peft_config", {}).items():
        searches_row = getattr(adapter, "alora_invocation_tokens", None)
        if adapter.peft_type not in _TOKENWISE_ADAPTERS or searches_row:
            _refuse(
                model, f"the adapter {name!r} is not plain LoRA or IA3, which act on each token"
            )


def head_of(model: "PreTrainedModel") -> Head:
    for kind in type(model).__mro__:
        for suffix, head in HEADS.items():
            if kind.__name__.endswith(suffix):
                return head
    if model.can_generate() and model.get_output_embeddings() is not None:
        return Head.NEXT_TOKEN
    takes_targets = {"labels", "start_positions"} & set(parameters(model))
    return Head.NONE if model.base_model is model or not takes_targets else Head.OTHER


def _check_options(model: "PreTrainedModel") -> None:
    config = model.config.get_text_config()
    for option, reason in _REFUSED_OPTIONS.items():
        if value := getattr(config, option, None) or getattr(model.config, option, None):
            _refuse(model, f"its config has {option}={value!r}, and {reason}")
    attention = _compat.attention_implementation(config)
    if getattr(config, "attn_logit_softcapping", None) and attention == "sdpa":
        _refuse(model, "sdpa does not cap its scores. Load it with attn_implementation='eager'")
    if getattr(config, "reorder_and_upcast_attn", False) and attention == "eager":
        _refuse(model, "with reorder_and_upcast_attn, its eager attention cannot be replaced")


def _max_positions(model: nn.Module, config: "PreTrainedConfig") -> int | None:
    """The most positions at which rotary embeddings do not yet depend on the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    for options in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = options["rope_type"]
        if kind == "dynamic":
            limits.append(config.max_position_embeddings - 1)
        elif kind == "longrope":
            limits.append(options["original_max_position_embeddings"])
        elif kind not in _FIXED_ROPE:
            _refuse(model, f"the RoPE type {kind!r} is not known to be exact")
    return min(limits, default=None)


def _refuse(model: nn.Module, reason: str) -> NoReturn:
    raise Unpackable(f"{type(model).__name__} cannot run packed: {reason}.")
