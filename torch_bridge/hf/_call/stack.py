"""Run a model's layers packed, while the code between them sees the padded grid."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from jaxpack._core.runtime.extras import require
from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.shared_layout import Branches, SharedLayout
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import from_host
from torch_bridge.hf import _compat
from torch_bridge.hf._call import attention
from torch_bridge.hf._call.attention import BySegment, PackedMask, PadAgain
from torch_bridge.hf._call.cache import PackedCache
from torch_bridge.hf._call.gradients import PaddingGuard, refuse_watching
from torch_bridge.hf._call.groups import RowGroups, in_groups
from torch_bridge.hf._call.inputs import Batch, is_cache
from torch_bridge.hf._call.masks import MaskRule, making_masks
from torch_bridge.hf._call.prefixes import tree_of
from torch_bridge.hf._call.rows import (
    axis_in_grid,
    axis_in_row,
    is_ambiguous,
    layout_of,
    shared_layout_of,
    to_full_grid,
    to_row,
)
from torch_bridge.hf._model.layers import Layer, is_mask
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import patch_forward, routed, routed_list

MaskT = TypeVar("MaskT", bound=PackedMask)

_SAID: MutableMapping[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class _Lease:
    """The mixers stay patched for as long as one of these lives."""


class _Spread(NamedTuple):
    """A layer's output, as it left the layer and as the model got it."""

    row: Tensor
    grid: Tensor
    writes: int


class Stack:
    """The layers' part of one call."""

    def __init__(
        self, batch: Batch, real: np.ndarray, mask: Tensor, options: PackingOptions
    ) -> None:
        """The layers work on the `real` cells, which `mask` marks for the model."""
        self._batch = batch
        self._target = batch.target
        self._real = real
        self._mask = mask
        self._options = options
        self._is_to_share = options.share_prefixes
        is_same = real is batch.real
        self.layout = batch.layout if is_same else layout_of(real, mask)
        self.tree: SharedLayout[np.ndarray] | None = None
        self.tokens = 0
        """How many tokens a packed layer has worked on."""
        self.guard = PaddingGuard(self._target.model)
        self._rules: list[MaskRule] = []
        self._notes: dict[MaskRule, BySegment | None] = {}
        self._taken: dict[Tensor, Tensor] = {}
        self._lease: _Lease | None = None
        configs = (self._target.model.config, self._target.text_config)
        is_default = any(getattr(x, "output_hidden_states", False) for x in configs)
        asked = batch.given.get("output_hidden_states", is_default)
        self._returns_states = asked is not False
        self._grids: dict[Tensor, Tensor] = {}
        """If the states are returned, the grid that each layer's row came from or went to."""
        self._last: _Spread | None = None
        self.embeddings: Tensor | None = None
        """The grid that the first packed layer got, which is computed on padding too."""

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """In this block, this thread's call of the model runs its layers packed."""
        target = self._target
        interface = require("transformers", "transformers").AttentionInterface
        interface.register(attention.ATTENTION, attention.attend)
        with contextlib.ExitStack() as context, contextlib.ExitStack() as patches:
            context.callback(self._forget)
            for place in {layer.place for layer in target.layers}:
                context.enter_context(routed_list(*place))
            for mixer in {mixer for layer in target.layers for mixer in layer.mixers}:
                patches.enter_context(
                    patch_forward(mixer, attention.mix, _compat.forward_slot(mixer))
                )
            routes = {x.module: functools.partial(self._run_layer, x) for x in target.layers}
            self._lease = _Lease()
            with routed(routes), making_masks(target.text_config, self._make_mask):
                yield
            weakref.finalize(self._lease, patches.pop_all().close)

    def spread_recorded(self, output: Any) -> None:
        """Put back on the grid what transformers' hooks recorded inside the layers."""

        def on_grid(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x in self._grids:
                return self._grids[x]
            if x.ndim == 2 and len(x) == self.layout.capacity:
                grid = to_full_grid(x[None], self.layout).flatten(0, 1)
            else:
                grid = self._spread(x)
            if grid is not x:
                refuse_watching(name, x, grid)
            return grid

        for name in ("hidden_states", "router_logits"):
            if isinstance(output, dict) and output.get(name) is not None:
                spread = functools.partial(on_grid, name)
                output[name] = compat.pytree().tree_map(spread, output[name])

    def _forget(self) -> None:
        self._lease = None
        self._last = None
        for held in (self._rules, self._notes, self._taken, self._grids):
            held.clear()

    def _make_mask(self, make: Callable[..., Any], /, **arguments: Any) -> Any:
        """A stand-in for a mask. It is empty, so any use but ours fails and none mixes rows."""
        rows, width = self._real.shape
        sizes = tuple(arguments[name] for name in ("batch_size", "q_length", "kv_length"))
        kind = arguments["config"].get_text_config().model_type
        is_ours = sizes == (rows, width, width) and kind == self._target.text_config.model_type
        if not is_ours or arguments["attention_mask"] is None:
            return make(**arguments)
        rule = MaskRule(make, arguments, self._real)
        self._rules.append(rule)
        if not any(layer.can_use_segments for layer in self._target.layers):
            return rule.dense
        # Its second axis numbers the rule, which so outlasts a slice or a change of dtype.
        return self.layout.indices.new_empty((1, len(self._rules), 0, 0), dtype=torch.bool)

    def _run_layer(self, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        names = layer.parameters[: len(args)]
        given = dict(zip(names, args, strict=True)) | kwargs
        masks = {name: given.pop(name) for name in list(given) if is_mask(name)}

        def run(inputs: dict[str, Any]) -> Any:
            first = [inputs.pop(name) for name in names]
            return _compat.resuming_the_compiler(layer.module, *first, **inputs)

        hidden = given.pop(layer.parameters[0])
        tensors = [x for x in compat.pytree().tree_leaves([hidden, given]) if torch.is_tensor(x)]
        axis = axis_in_grid(hidden, self.layout)
        if axis is None or not masks or any(is_ambiguous(x, self.layout) for x in tensors):
            self._is_to_share = False
            dense = {name: self._dense(mask) for name, mask in masks.items()}
            return run({layer.parameters[0]: hidden, **given, **dense})
        if self._is_to_share:
            self._share(tensors)
        if not self.tokens:
            self.embeddings = hidden
        self.tokens = self.layout.capacity
        notes = {name: self._note(mask) for name, mask in masks.items() if mask is not None}
        by_segment = layer.can_use_segments and notes and all(notes.values())
        caches = {}
        if by_segment:
            caches = {name: PackedCache(x) for name, x in given.items() if is_cache(x)}
            given = {name: self._take(x) for name, x in given.items()} | masks | notes | caches
        else:
            given |= {name: self._take(given[name]) for name in layer.own_inputs if name in given}
            given |= {name: self._pad_again(x) for name, x in masks.items()}
        with routed({attention.IN_PACKED_LAYER: True}):
            output = run({layer.parameters[0]: self._states_in(hidden, axis), **given})
        for cache in caches.values():
            cache.write(self.layout, self._guard_cache)
        if isinstance(output, Tensor):
            return self._states_out(output)
        rest = map(self._spread, output[1:]) if by_segment else output[1:]
        return type(output)([self._states_out(output[0]), *rest])

    def _guard_cache(self, grid: Tensor) -> None:
        if grid.requires_grad:
            self.guard.add("the cache", grid, self._batch.is_real, is_last=False)

    def _states_in(self, grid: Tensor, axis: int) -> Tensor:
        """States that the model hands on untouched need not be packed again."""
        last, self._last = self._last, None
        if last and last.grid is grid and last.writes == compat.write_count(grid):
            return last.row
        row = to_row(grid, self.layout, axis)
        if self._returns_states:
            self._grids[row] = grid
        return row

    def _states_out(self, row: Any) -> Any:
        grid = self._spread(row)
        if grid is row:
            return row
        if self._returns_states:
            self._grids[row] = grid
        elif not grid.is_inference():
            self._last = _Spread(row, grid, compat.write_count(grid))
        return grid

    def _take(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self._take, x))
        if (axis := axis_in_grid(x, self.layout)) is None:
            return x
        if x not in self._taken:
            self._taken[x] = to_row(x, self.layout, axis)
        return self._taken[x]

    def _spread(self, x: Any) -> Any:
        axis = axis_in_row(x, self.layout)
        return x if axis is None else to_full_grid(x, self.layout, axis)

    def _rule(self, mask: object) -> MaskRule | None:
        is_stand_in = isinstance(mask, Tensor) and mask.ndim == 4 and not mask.numel()
        return self._rules[mask.shape[1] - 1] if is_stand_in else None  # type: ignore[attr-defined]

    def _leased(self, mask: MaskT) -> MaskT:
        mask.lease = self._lease
        return mask

    def _pad_again(self, mask: object) -> PadAgain:
        """A recurrent or convolving module takes the batch's own mask, and may run in groups."""
        is_plain = (
            isinstance(mask, Tensor) and mask.ndim == 2 and mask.data_ptr() == self._mask.data_ptr()
        )
        groups = self._groups if is_plain else None
        return self._leased(PadAgain(self.layout, self._dense(mask), groups))

    @functools.cached_property
    def _groups(self) -> RowGroups | None:
        """How many there are depends on the data, which ranks that gather weights cannot allow."""
        mixers = (mixer for layer in self._target.layers for mixer in layer.mixers)
        if self._batch.has_holes or any(map(_compat.gathers_weights, mixers)):
            return None
        return in_groups(self._real, self.layout, self.tree, self._mask)

    def _dense(self, mask: object) -> object:
        return rule.dense if (rule := self._rule(mask)) else mask

    def _note(self, mask: object) -> BySegment | None:
        if (rule := self._rule(mask)) is None:
            return None
        if rule not in self._notes:
            self._notes[rule] = self._read(rule)
        return self._notes[rule]

    def _read(self, rule: MaskRule) -> BySegment | None:
        if (by_segments := rule.by_segments) is None:
            return None
        is_by_row = by_segments.segment_ids[-1] == self._real.any(1).sum()
        # Across a hole, some of transformers' kernels count columns, and others tokens.
        if self._batch.has_holes and (by_segments.window or not is_by_row):
            return None
        ids: Tensor | Branches[Tensor] = torch.from_numpy(by_segments.segment_ids)
        if self.tree is not None:
            if not is_by_row:
                return None
            ids = Branches(*map(torch.from_numpy, vars(self.tree.branches).values()))
        return self._leased(
            BySegment(ids, by_segments.causal, by_segments.window, self._options.implementation)
        )

    def _share(self, inputs: list[Tensor]) -> None:
        """Find the common prefixes from all that the first layer is given."""
        self._is_to_share = False
        if reason := self._why_nothing_is_shared():
            said = _SAID.setdefault(self._target.model, set())
            warn_once(f"share_prefixes shares nothing here, because {reason}.", said=said)
            return
        grids = [self._batch.given["input_ids"], *inputs]
        if not all(x.can_use_segments for x in self._target.layers) or self._batch.has_holes:
            # A module that is padded again may count columns.
            grids.append(from_host(np.arange(self._real.shape[1])[None], self._mask))
        rows = [
            to_row(x, self.layout, axis).movedim(axis + 1, 0)
            for x in grids
            if (axis := axis_in_grid(x, self.layout)) is not None
        ]
        tree, could_share_more = tree_of(rows, self._real)
        if could_share_more:
            warn_once(
                "share_prefixes could not share some beginnings that have equal ids, because their "
                "inputs differ, as under dropout or with other positions or images. So this call "
                "runs more tokens than its ids suggest, and may pass a micro-batch's capacity. "
                "Switch dropout off, or plan the micro-batches without input_ids.",
                said=_SAID.setdefault(self._target.model, set()),
            )
        if tree:
            self.tree = tree
            self.layout = shared_layout_of(tree, self._mask)

    def _why_nothing_is_shared(self) -> str | None:
        given = self._batch.given
        if "input_ids" not in given or given["input_ids"].shape != self._real.shape:
            return "the call has no input_ids of shape (batch, seq_len)"
        wants_gradient = any(torch.is_tensor(x) and x.requires_grad for x in given.values())
        if wants_gradient and torch.is_grad_enabled():
            return "equal inputs each need a gradient of their own"
        if self._returns_states and torch.is_grad_enabled():
            return "the hidden states that it returns each need a gradient of their own"
        rules = [rule.by_segments for rule in self._rules]
        if not rules or not all(by_segments and by_segments.causal for by_segments in rules):
            name = type(self._target.model).__name__
            return f"{name} does not show that its tokens see only those before them"
        return None
