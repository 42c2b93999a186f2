"""One packed call of a model, which sees the caller's grid everywhere but inside its layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import filled_unless
from torch_bridge.hf import _compat
from torch_bridge.hf._call.head import SCORES_ONLY, PackedHead
from torch_bridge.hf._call.inputs import Batch
from torch_bridge.hf._call.rows import (
    axis_in_grid,
)
from torch_bridge.hf._call.stack import Stack
from torch_bridge.hf._model.foreign import refuse_foreign_parts
from torch_bridge.hf._model.packable import Head, Unpackable
from torch_bridge.hf._options import Options
from torch_bridge.hf._patches import route, routed

_ON_GRID = ("hidden_states", "last_hidden_state", "logits")
_POOLED = ("logits", "pooler_output")
_SPAN_LOGITS = ("start_logits", "end_logits")


class Call:
    """Making one checks the model and the inputs, and runs nothing."""

    def __init__(self, batch: Batch, options: Options) -> None:
        self.batch = batch
        self.target = target = batch.target
        self.options = options
        given = batch.given
        refuse_foreign_parts(target)
        kept = given.get("logits_to_keep", 0)
        if torch.is_tensor(kept) or (kept and (batch.labels or not target.has_packed_head)):
            raise Unpackable("logits_to_keep cannot be used packed in this call. Leave it out.")
        if given.get(SCORES_ONLY) and not target.has_packed_head:
            raise Unpackable(f"{SCORES_ONLY} cannot be used packed with this model's head.")
        self.inputs = {**given, "attention_mask": batch.mask}
        self._is_empty = not batch.lengths.any()
        if self._is_empty:
            self.inputs |= {x: torch.full_like(given[x], IGNORED_LABEL) for x in batch.labels}
        # A head that pools needs a token in each row, and every layer must run on every rank.
        is_run = batch.real
        if (self._is_empty or target.head is Head.SEQUENCE) and not batch.lengths.all():
            is_run = is_run.copy()
            is_run[batch.lengths == 0, 0] = True
            mask = from_host(is_run, batch.mask).to(batch.mask.dtype)
            self.inputs["attention_mask"] = mask.view(batch.mask.shape)
        self.stack = Stack(batch, is_run, self.inputs["attention_mask"], options)
        self.head = self.make_head() if target.has_packed_head else None
        self.backbone: nn.Module | None = None
        """The model inside that the head calls, once it has."""

    def make_head(self) -> PackedHead | None:
        return PackedHead(self.batch, self.options.loss_only, self.batch.real)

    def run(self, forward: Callable[..., Any]) -> Any:
        """`forward` is the model's own, and takes keywords."""
        target = self.target
        inputs = self.inputs | (self.head.inputs if self.head else {})
        as_dict = inputs.pop("return_dict", target.model.config.return_dict)
        with contextlib.ExitStack() as context:
            context.enter_context(routed(target.padded_routes | {(Call, target.model): self}))
            context.enter_context(self.stack.packing())
            for model in target.inner:
                context.enter_context(model.register_forward_pre_hook(self._enter))
                context.enter_context(model.register_forward_hook(self._spread, prepend=True))
                context.enter_context(model.register_forward_hook(self._leave))
            output = forward(**inputs, return_dict=True)
        if not target.inner:
            self.stack.spread_recorded(output)
        if not hasattr(output, "to_tuple"):
            return self.outputs({"": output})[""]
        output = dataclasses.replace(output, **self.outputs(output))
        return output if as_dict else output.to_tuple()

    def outputs(self, output: Any) -> dict[str, Any]:
        """What the caller gets in place of the model's own outputs."""
        tree_map = compat.pytree().tree_map
        done = self.head.spread(output) if self.head else {}
        for name in [name for name in output if name not in done]:
            done[name] = tree_map(functools.partial(self.returned, name), output[name])
        if not self._is_empty:
            return done
        return tree_map(functools.partial(_zeroed, self._touch_parameters()), done)

    def after_backbone(self, output: Any) -> None:
        """Change what the head is about to get."""
        if self.head:
            output["last_hidden_state"] = self.head.select(output["last_hidden_state"])

    @property
    def _is_this_thread(self) -> bool:
        return route((Call, self.target.model)) is self

    def _enter(self, model: Any, args: object) -> None:
        # Llama 4 keeps its output layer in a second model, around the backbone.
        if self._is_this_thread and self.backbone is None and not model.get_output_embeddings():
            self.backbone = model

    def _spread(self, model: nn.Module, args: object, output: Any) -> None:
        if self._is_this_thread:
            self.stack.spread_recorded(output)

    def _leave(self, model: Any, args: object, output: Any) -> None:
        if self._is_this_thread and model is self.backbone:
            self.after_backbone(output)

    def returned(self, name: str, x: Any) -> Any:
        """The same output, with no number that was made of padding."""
        real = self.batch.real
        if not isinstance(x, Tensor):
            return x
        if name in _SPAN_LOGITS and x.shape == real.shape:
            return filled_unless(self._is_real, x, torch.finfo(x.dtype).min)
        axis = axis_in_grid(x, self.stack.layout)
        if name in _ON_GRID and axis is not None and x.ndim > axis + 2:
            return filled_unless(self._is_real.view(*real.shape, *[1] * (x.ndim - axis - 2)), x, 0)
        if name in _POOLED and x.ndim == 2 and len(x) == len(real) and not real.any(1).all():
            return filled_unless(self._is_real.any(1, keepdim=True), x, 0)
        return x

    @functools.cached_property
    def _is_real(self) -> Tensor:
        return self.batch.mask.reshape(self.batch.real.shape) != 0

    def _touch_parameters(self) -> Tensor | int:
        """A zero that depends on the parameters which a batch may not reach, as with no image.

        FSDP and ZeRO-3 give those a gradient themselves, and do not let them be read here.
        """
        model = self.target.model
        if any(map(_compat.is_sharded, model.modules())) or _compat.gathers_weights(model):
            return 0
        in_layers = {x for layer in self.target.layers for x in layer.module.parameters()}
        others = (x for x in model.parameters() if x.requires_grad and x not in in_layers)
        return sum(x.flatten()[:0].sum().to(self.batch.mask.device) for x in others)


def _zeroed(zero: Tensor | int, x: object) -> object:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    nothing = x.where(torch.zeros_like(x, dtype=torch.bool), 0)
    return nothing + (zero.to(x) if isinstance(zero, Tensor) else zero)
