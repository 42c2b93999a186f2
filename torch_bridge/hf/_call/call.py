"""One packed call of a model, which sees the caller's grid everywhere but inside its layers."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import filled_unless, on_device_of
from torch_bridge.hf import _compat
from torch_bridge.hf._call.attention import IN_PACKED_LAYER
from torch_bridge.hf._call.gradients import through_copy
from torch_bridge.hf._call.head import SCORES_ONLY, PackedHead
from torch_bridge.hf._call.inputs import Batch
from torch_bridge.hf._call.stack import Stack
from torch_bridge.hf._model import hooks
from torch_bridge.hf._model.foreign import refuse_foreign_parts
from torch_bridge.hf._model.packable import Head, Unpackable, is_stock
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import route, routed

STATES = ("hidden_states", "last_hidden_state")
POOLED = ("logits", "pooler_output")
_SPAN_LOGITS = ("start_logits", "end_logits")
_OF_EACH_LAYER = ("hidden_states", "router_logits")
# A softmax gives what lies this far below its least input a small share, but not none.
_UNLIKELY = 10


class ModelCall:
    """Making one checks the model and the inputs, and runs nothing."""

    has_zero_logits = False
    """Whether the logits of padding are zeros."""

    def __init__(self, batch: Batch, options: PackingOptions, outer: Batch | None = None) -> None:
        self.batch = batch
        self.outer = outer or batch
        """The batch as the caller gave it."""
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
        self.has_left_grid = False

    def make_head(self) -> PackedHead | None:
        return PackedHead(self.batch, self.options.loss_only, self.outer.real)

    def run(self, forward: Callable[..., Any]) -> Any:
        """`forward` is the model's own, and takes keywords."""
        target = self.target
        inputs = self.inputs | (self.head.inputs if self.head else {})
        as_dict = inputs.pop("return_dict", target.model.config.return_dict)
        with contextlib.ExitStack() as context:
            ours = {(ModelCall, target.model): self, hooks.PROGRESS: self}
            context.enter_context(routed(target.padded_routes | ours))
            for guard in hooks.guards(target):
                context.enter_context(guard)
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
        pytree = compat.pytree()
        done = self.head.spread(output, with_zeros=self.has_zero_logits) if self.head else {}
        for name in [name for name in output if name not in done]:
            done[name] = pytree.tree_map(functools.partial(self.returned, name), output[name])
        if self._is_empty:
            zero = self._touch_parameters()
            return {
                name: pytree.tree_map(functools.partial(_emptied, zero, name in STATES), x)
                for name, x in done.items()
            }
        loss = done.get("loss")
        logits = output.get("logits")
        grid = done.get("logits")
        if torch.is_tensor(loss) and grid is not None and grid is not logits and grid.ndim > 2:
            done["loss"] = through_copy(loss, logits, grid, self.logits_mover())
        if torch.is_grad_enabled() and self.stack.tokens:
            self.guard_outputs(done)
        return done

    def logits_mover(self) -> Callable[[Tensor], Tensor]:
        """A function from the model's logits to the caller's, where those are not the same."""
        assert self.head is not None
        return self.head.mover()

    def guard_outputs(self, outputs: dict[str, Any]) -> None:
        last = outputs.get("last_hidden_state")
        for name in (*STATES, *POOLED, *_SPAN_LOGITS, "router_logits"):
            for x in compat.pytree().tree_leaves(outputs.get(name)):
                if name != "hidden_states" or x is not last:
                    self._guard_on(self.outer, name, x)

    @property
    def has_packed(self) -> bool:
        return bool(self.stack.tokens)

    @property
    def is_on_grid(self) -> bool:
        is_moved = self.has_packed and not np.array_equal(self.batch.real, self.outer.real)
        return not (route(IN_PACKED_LAYER) or self.has_left_grid or is_moved)

    def guard(self, name: str, x: Tensor) -> None:
        self._guard_on(self.batch, name, x)

    def _guard_on(self, batch: Batch, name: str, x: Any) -> None:
        if not (isinstance(x, Tensor) and x.requires_grad) or self._is_empty:
            return
        if x is not self.stack.embeddings and (is_real := _real_cells(batch, name, x)) is not None:
            self.stack.guard.add(name, x, is_real, is_last=name not in _OF_EACH_LAYER)

    def after_backbone(self, output: Any) -> None:
        """Change what the head is about to get."""
        if self.head:
            self.has_left_grid = True
            output["last_hidden_state"] = self.head.select(output["last_hidden_state"])

    @property
    def _is_this_thread(self) -> bool:
        return route((ModelCall, self.target.model)) is self

    def _enter(self, model: Any, args: object) -> None:
        # Llama 4 keeps its output layer in a second model, around the backbone.
        if self._is_this_thread and self.backbone is None and not model.get_output_embeddings():
            self.backbone = model

    def _spread(self, model: nn.Module, args: object, output: Any) -> None:
        if self._is_this_thread:
            self.stack.spread_recorded(output)

    def _leave(self, model: Any, args: object, output: Any) -> Any:
        if not (self._is_this_thread and model is self.backbone):
            return None
        if not is_stock(self.target.model):
            self._guard_on(self.batch, "last_hidden_state", output.get("last_hidden_state"))
        # A hook may have kept the output itself.
        output = copy.copy(output)
        self.after_backbone(output)
        return output

    def returned(self, name: str, x: Any) -> Any:
        """An output as the caller gets it. No answer to a question may lie in the padding."""
        if not (
            name in _SPAN_LOGITS and isinstance(x, Tensor) and x.shape == self.batch.real.shape
        ):
            return x
        is_real = on_device_of(self.batch.is_real, x)
        if x.requires_grad:
            return x.where(is_real, x.detach().amin(1, keepdim=True) - _UNLIKELY)
        return filled_unless(is_real, x, torch.finfo(x.dtype).min)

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


def _real_cells(batch: Batch, name: str, x: Tensor) -> Tensor | None:
    """A mask over the leading axes of an output, or `None` if none of it stands for padding."""
    rows, width = batch.real.shape
    if name in _SPAN_LOGITS:
        return batch.is_real if x.shape == (rows, width) else None
    if name == "router_logits" and x.ndim == 2:
        return batch.is_real.flatten() if len(x) == rows * width else None
    if name in POOLED and x.ndim == 2:
        return batch.is_real.any(1) if len(x) == rows and not batch.lengths.all() else None
    if name == "logits" and (kept := batch.given.get("logits_to_keep")):
        return batch.is_real[:, -kept:]
    for axis in range(min(2, x.ndim - 2)):
        if x.shape[axis : axis + 2] == (rows, width):
            return batch.is_real[None] if axis else batch.is_real
    return None


def _emptied(zero: Tensor | int, keeps_values: bool, x: object) -> object:
    """An output of a batch with no token. It gives every parameter a gradient of zero."""
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    nothing = x.where(torch.zeros_like(x, dtype=torch.bool), x.detach() if keeps_values else 0)
    return nothing + (zero.to(x) if isinstance(zero, Tensor) else zero)
