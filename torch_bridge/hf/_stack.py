"""Run a model's layers packed, while the code between them sees a grid padded on the right."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxpack._core.shared_layout import Branches, SharedLayout
from torch_bridge._interop import compat
from torch_bridge.hf._attention import BySegment, PadAgain, pad_again
from torch_bridge.hf._groups import Groups, in_groups
from torch_bridge.hf._inputs import Batch
from torch_bridge.hf._layers import Layer, is_mask
from torch_bridge.hf._masks import MASKS, Rule
from torch_bridge.hf._routes import Handler, follow_route, wrap
from torch_bridge.hf._shared import tree_of


class Stack:
    """The layers' part of one call."""

    def __init__(self, batch: Batch, shared_ids: Tensor | None) -> None:
        """With `shared_ids`, the grid's ids, common prefixes run once."""
        self._target, self._real, self._mask = batch.target, batch.is_run, batch.mask
        self.places, self._shared_ids = batch.run, shared_ids
        self.tree: SharedLayout[np.ndarray] | None = None
        self._rules: list[Rule] = []
        self._notes: dict[Rule, BySegment | None] = {}
        self._taken: dict[Tensor, Tensor] = {}

    def routes(self) -> dict[object, Handler]:
        routes: dict[object, Handler] = {MASKS: self._make_mask}
        for layer in self._target.layers:
            wrap(type(layer.module), "__call__", follow_route)
            routes[layer.module] = functools.partial(self._run_layer, layer)
        return routes

    def spread_recorded(self, output: Any) -> None:
        """Put back on the grid what transformers' hooks recorded inside the layers."""
        places = self.places

        def on_grid(x: object) -> object:
            if isinstance(x, Tensor) and x.ndim == 2 and len(x) == len(places.sources):
                return places.spread(x[None]).flatten(0, 1)
            return self._spread(x)

        for name in ("hidden_states", "router_logits"):
            if isinstance(output, dict) and output.get(name) is not None:
                output[name] = compat.pytree().tree_map(on_grid, output[name])

    def _make_mask(self, make: Callable[..., Any], /, **arguments: Any) -> Any:
        """A stand-in for a mask. It is empty, so any use but ours fails and none mixes rows."""
        rows, width = self.places.shape
        sizes = tuple(arguments[name] for name in ("batch_size", "q_length", "kv_length"))
        kind = arguments["config"].get_text_config().model_type
        if sizes != (rows, width, width) or kind != self._target.text_config.model_type:
            return make(**arguments)
        self._rules.append(rule := Rule(make, arguments, self._real))
        if not any(layer.can_use_segments for layer in self._target.layers):
            return rule.dense
        # Its second axis numbers the rule, which so outlasts a slice or a change of dtype.
        return self.places.cells.new_empty((1, len(self._rules), 0, 0), dtype=torch.bool)

    def _run_layer(
        self,
        layer: Layer,
        usual: Callable[..., Any],
        module: nn.Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        names = layer.parameters[: len(args)]
        given = dict(zip(names, args, strict=True)) | kwargs
        masks = {name: given.pop(name) for name in list(given) if is_mask(name)}

        def run(inputs: dict[str, Any]) -> Any:
            first = [inputs.pop(name) for name in names]
            return compat.resuming_the_compiler(usual, module, *first, **inputs)

        hidden = given.pop(layer.parameters[0])
        if self._shared_ids is not None:
            self._share([hidden, *given.values()])
        axis = self.places.axis_in_grid(hidden)
        if axis is None or not masks:
            dense = {name: self._dense(mask) for name, mask in masks.items()}
            return run({layer.parameters[0]: hidden, **given, **dense})
        notes = {name: self._note(mask) for name, mask in masks.items() if mask is not None}
        by_segment = layer.can_use_segments and notes and all(notes.values())
        if by_segment:
            given = {name: self._take(x) for name, x in given.items()} | masks | notes
        else:
            for mixer in layer.mixers:
                wrap(type(mixer), "__call__", pad_again)
            given |= {name: self._take(given[name]) for name in layer.own_inputs if name in given}
            given |= {name: self._pad_again(x) for name, x in masks.items()}
        output = run({layer.parameters[0]: self.places.take(hidden, axis), **given})
        if isinstance(output, Tensor):
            return self._spread(output)
        rest = map(self._spread, output[1:]) if by_segment else output[1:]
        return type(output)([self._spread(output[0]), *rest])

    def _take(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self._take, x))
        if (axis := self.places.axis_in_grid(x)) is None:
            return x
        if x not in self._taken:
            self._taken[x] = self.places.take(x, axis)
        return self._taken[x]

    def _spread(self, x: Any) -> Any:
        axis = self.places.axis_in_row(x)
        return x if axis is None else self.places.spread(x, axis)

    def _rule(self, mask: object) -> Rule | None:
        is_stand_in = isinstance(mask, Tensor) and mask.ndim == 4 and not mask.numel()
        return self._rules[mask.shape[1] - 1] if is_stand_in else None  # type: ignore[attr-defined]

    def _pad_again(self, mask: object) -> PadAgain:
        """A recurrent or convolving module takes the batch's own mask, and may run in groups."""
        is_plain = (
            isinstance(mask, Tensor) and mask.ndim == 2 and mask.data_ptr() == self._mask.data_ptr()
        )
        return PadAgain(self.places, self._dense(mask), self._groups if is_plain else None)

    @functools.cached_property
    def _groups(self) -> Groups | None:
        return in_groups(self._real, self.tree, self._mask)

    def _dense(self, mask: object) -> object:
        return rule.dense if (rule := self._rule(mask)) else mask

    def _note(self, mask: object) -> BySegment | None:
        if (rule := self._rule(mask)) is None:
            return None
        if rule not in self._notes:
            self._notes[rule] = self._read(rule)
        return self._notes[rule]

    def _read(self, rule: Rule) -> BySegment | None:
        if (reach := rule.reach) is None:
            return None
        if self.tree is None:
            return BySegment(torch.from_numpy(reach.segment_ids), *reach[1:])
        if reach.segment_ids[-1] != self._real[:, 0].sum():
            return None
        branches = Branches(*map(torch.from_numpy, vars(self.tree.branches).values()))
        return BySegment(branches, *reach[1:])

    def _share(self, inputs: list[Any]) -> None:
        """Find the common prefixes from all that the first layer is given."""
        ids, self._shared_ids = self._shared_ids, None
        assert ids is not None
        reaches = [rule.reach for rule in self._rules]
        if not reaches or not all(reach and reach.causal for reach in reaches):
            warnings.warn(
                f"share_prefixes shares nothing here, because {type(self._target.model).__name__} "
                "does not show that its tokens see only those before them.",
                stacklevel=1,
            )
            return
        rows = [
            self.places.take(x, axis).movedim(axis + 1, 0)
            for x in compat.pytree().tree_leaves([ids, *inputs])
            if (axis := self.places.axis_in_grid(x)) is not None
        ]
        if tree := tree_of(rows, self._real):
            self.tree, self.places = tree, self.places.shared(tree.indices, tree.slots[self._real])
