"""One packed call of a model, padded in and padded out. Every entry point comes through here."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_bridge._interop import compat
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import filled_unless
from torch_bridge.hf._head import SCORES_ONLY, PackedHead
from torch_bridge.hf._inputs import LABELS, MEDIA, Batch
from torch_bridge.hf._models import Unpackable
from torch_bridge.hf._routes import Handler, as_usual, follow_route, routed, wrap
from torch_bridge.hf._stack import Stack


class Call:
    """Making one checks the inputs, and runs nothing."""

    def __init__(
        self, batch: Batch, *, share_prefixes: bool = False, loss_only: bool = False
    ) -> None:
        self.batch, self.target, given = batch, batch.target, batch.given
        if kept := given.get("logits_to_keep"):
            is_simple = isinstance(kept, int) and not given.keys() & set(LABELS)
            if not (is_simple and self.target.has_packed_head):
                raise Unpackable("logits_to_keep cannot be used packed in this call. Leave it out.")
        if given.get(SCORES_ONLY) and not self.target.has_packed_head:
            raise Unpackable(f"{SCORES_ONLY} cannot be used packed with this model's head.")
        self.head = PackedHead(batch, loss_only) if self.target.has_packed_head else None
        self.inputs = batch.inputs()
        # Equal values that each need a gradient of their own cannot be shared.
        is_plain = not any(torch.is_tensor(x) and x.requires_grad for x in given.values())
        can_share = share_prefixes and (is_plain or not torch.is_grad_enabled())
        shared_ids = self.inputs.get("input_ids") if can_share else None
        self.stack = Stack(batch, shared_ids)
        self._pooled_ids = batch.ids_for_pooling(self.inputs.get("input_ids"))
        self.backbone: nn.Module | None = None
        """The model inside that the head calls, once it has."""

    def run(
        self, forward: Callable[..., Any], routes: Mapping[object, Handler] | None = None
    ) -> Any:
        """`forward` is the model's own, and takes keywords. `routes` replace those that pack."""
        model, inputs = self.target.model, self.inputs | (self.head.inputs if self.head else {})
        as_dict = inputs.pop("return_dict", model.config.return_dict)
        if self.target.accepts("use_cache"):
            inputs["use_cache"] = False
        if self._pooled_ids is not None:
            inputs["input_ids"] = self._pooled_ids
        with routed(routes or self._routes()):
            output = forward(**inputs, return_dict=True)
        if not self.target.inner:
            self.stack.spread_recorded(output)
        if not hasattr(output, "to_tuple"):
            return self.outputs({"": output})[""]
        output = dataclasses.replace(output, **self.outputs(output))
        return output if as_dict else output.to_tuple()

    def outputs(self, output: Any) -> dict[str, Any]:
        """What the caller gets in place of the model's own outputs."""
        tree_map = compat.pytree().tree_map
        done = self.head.spread(output) if self.head else {}
        for name in [name for name in output if name not in done and not MEDIA.search(name)]:
            done[name] = tree_map(functools.partial(self._moved, name), output[name])
        if len(self.batch.cells):
            return done
        return tree_map(functools.partial(_zeroed, self._touch_parameters()), done)

    def after_backbone(self, output: Any) -> None:
        """Change what the head is about to get."""
        if self.head:
            output["last_hidden_state"] = self.head.select(output["last_hidden_state"])

    def _routes(self) -> dict[object, Handler]:
        routes = self.stack.routes() | {self.target.model: as_usual}
        routes |= dict.fromkeys(self.target.inner, self._run_inner)
        embeddings = self.target.model.get_input_embeddings()
        if "input_ids" in self.inputs and compat.has_hooks(embeddings):
            wrap(type(embeddings), "__call__", follow_route)
            routes[embeddings] = self._embed
        return routes

    def _run_inner(
        self, usual: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Llama 4 keeps its output layer in a second model, around the backbone.
        if is_backbone := self.backbone is None and model.get_output_embeddings() is None:
            self.backbone = model

        def embeddable(x: object) -> object:
            return self.inputs["input_ids"] if x is not None and x is self._pooled_ids else x

        output = usual(
            model, *map(embeddable, args), **{k: embeddable(x) for k, x in kwargs.items()}
        )
        self.stack.spread_recorded(output)
        if is_backbone:
            self.after_backbone(output)
        return output

    def _embed(
        self, usual: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Hooks on the embeddings see the caller's own grid."""
        batch = self.batch
        if len(args) != 1 or args[0].shape != batch.inner.shape or not len(batch.cells):
            return usual(module, *args, **kwargs)
        ids = batch.given["input_ids"]
        if args[0] is not self.inputs["input_ids"]:
            ids = batch.outer.spread(batch.inner.take(args[0]), fill=batch.fill("input_ids"))
        return batch.inner.spread(batch.outer.take(usual(module, ids, **kwargs)))

    def _moved(self, name: str, x: Any) -> Any:
        batch, (rows, width) = self.batch, self.batch.inner.shape
        if not isinstance(x, Tensor) or x.ndim < 2:
            return x
        if name == "router_logits" and x.ndim == 2:
            return batch.outwards(x.unflatten(0, (rows, width))).flatten(0, 1)
        if x.ndim > 2 and (axis := batch.inner.axis_in_grid(x)) is not None:
            return batch.outwards(x, axis)
        if len(x) == rows and not batch.lengths.all():
            return filled_unless(from_host(batch.lengths[:, None] > 0, x), x, 0)
        return x

    def _touch_parameters(self) -> Tensor | int:
        """A zero that depends on the parameters which a batch may not reach, as with no image.

        FSDP gives those a gradient itself, and does not let them be read here.
        """
        model = self.target.model
        if any(map(compat.is_sharded, model.modules())):
            return 0
        in_layers = {x for layer in self.target.layers for x in layer.module.parameters()}
        others = (x for x in model.parameters() if x.requires_grad and x not in in_layers)
        return sum(x.flatten()[:0].sum().to(self.batch.mask.device) for x in others)


def _zeroed(zero: Tensor | int, x: object) -> object:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    nothing = x.where(torch.zeros_like(x, dtype=torch.bool), 0)
    return nothing + (zero.to(x) if isinstance(zero, Tensor) else zero)
