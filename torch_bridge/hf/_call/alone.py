"""For the functions that promise each sequence's numbers alone, move each one to column 0.

There the model's own code gives it the positions that it would have alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.fills import IGNORED_LABEL, Scalar
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import filled_unless, take_rows
from torch_bridge.hf._call.call import POOLED, STATES, ModelCall
from torch_bridge.hf._call.gradients import refuse_watching
from torch_bridge.hf._call.inputs import LABELS, MEDIA, SPANS, Batch, is_option, row_axis
from torch_bridge.hf._call.padding import refuse_labels_of_empty_rows, refuse_reading_padding
from torch_bridge.hf._call.rows import (
    AnyLayout,
    axis_in_grid,
    layout_of,
    to_full_grid,
    to_grid,
    to_row,
)
from torch_bridge.hf._model.packable import (
    Head,
    Unpackable,
    pools_last_token,
    refuse_long_positions,
)
from torch_bridge.hf._options import PackingOptions


class Alone(ModelCall):
    """The model gets a grid that is padded on the right, and the caller gets its own back."""

    has_zero_logits = True

    def __init__(self, batch: Batch, options: PackingOptions) -> None:
        target = batch.target
        given = dict(batch.given)
        if given.get("use_cache"):
            raise Unpackable(
                "use_cache cannot be used packed here: the cache would hold the sequences at other "
                "grid positions. Leave it out, or use hf.enable_packing."
            )
        if target.accepts("use_cache"):
            given["use_cache"] = False
        real = np.arange(_width(batch)) < batch.lengths[:, None]
        self._theirs = batch.layout
        self._ours = layout_of(real, batch.mask)
        given["attention_mask"] = batch.mask
        if target.head is not Head.CHOICE:
            for name in ["attention_mask", *filter(batch.is_per_token, batch.given)]:
                given[name] = self._inwards(batch, name, given[name])
        inner = Batch(target, given, real)
        inner.layout = self._ours
        if target.max_positions is not None:
            positions = given.get("position_ids")
            needed = real.shape[1] if positions is None else int(positions.max()) + 1
            refuse_long_positions(target.max_positions, needed)
        self._pools_last = target.head is Head.SEQUENCE and pools_last_token(target.model)
        if real.any() and self._pools_last:
            refuse_labels_of_empty_rows(target.model, given, real)
        elif real.any():
            refuse_reading_padding(inner)
        super().__init__(inner, options, batch)

    def logits_mover(self) -> Callable[[Tensor], Tensor]:
        if self.head:
            return self.head.mover()
        return functools.partial(_moved, self._ours, self._theirs)

    def after_backbone(self, output: Any) -> None:
        """A head that cannot tell padding by its id finds the last token in the last column."""
        super().after_backbone(output)
        if self._pools_last:
            states = output["last_hidden_state"]
            rows, width = self.batch.real.shape
            columns = np.minimum(np.arange(width), np.maximum(self.batch.lengths[:, None] - 1, 0))
            cells = from_host((columns + width * np.arange(rows)[:, None]).ravel(), states)
            output["last_hidden_state"] = take_rows(states.flatten(0, 1), cells).view(states.shape)

    def returned(self, name: str, x: Any) -> Any:
        moved = functools.partial(_moved, self._ours, self._theirs)
        if not isinstance(x, Tensor) or x.ndim < 2 or MEDIA.search(name):
            return x
        if name == "router_logits" and x.ndim == 2:
            copy = moved(x.unflatten(0, self.batch.real.shape)).flatten(0, 1)
            refuse_watching(name, x, copy)
            return copy
        if self.target.head is Head.SPAN and name.endswith("_logits"):
            return moved(x, fill=torch.finfo(x.dtype).min)
        if x.ndim > 2 and (axis := axis_in_grid(x, self._ours)) is not None:
            return self.moved_states(name, x, axis) if name in STATES else moved(x, axis)
        if x.shape in (self.batch.real.shape, (len(x), self.batch.real.shape[1] - 1)) and not (
            name == "pooler_output" or (name == "logits" and not self.target.head.scores_tokens)
        ):
            raise ValueError(
                f"the output {name} seems to have one number for each token, which cannot be told "
                "from features for each row. Give it a last axis, or use hf.enable_packing."
            )
        if name in POOLED and x.ndim == 2 and len(x) == len(self.batch.real):
            has_token = self.batch.is_real.any(1, keepdim=True)
            return x if self.batch.lengths.all() else filled_unless(has_token, x, 0)
        return x

    def moved_states(self, name: str, x: Tensor, axis: int) -> Tensor:
        """A sequence alone has no padding, so here the padding adds nothing to a sum."""
        may_be_watched = name == "hidden_states" and x.requires_grad
        if may_be_watched and np.array_equal(self.batch.real, self.outer.real):
            return x
        copy = to_full_grid(to_row(x, self._ours, axis), self._theirs, axis, faint=True)
        if may_be_watched:
            refuse_watching(name, x, copy)
        return copy

    def _inwards(self, batch: Batch, name: str, x: Tensor) -> Tensor:
        return _moved(self._theirs, self._ours, x, row_axis(name, x), _fill(batch, name))


def _moved(old: AnyLayout, new: AnyLayout, grid: Tensor, axis: int = 0, fill: Scalar = 0) -> Tensor:
    return to_grid(to_row(grid, old, axis), new, axis, fill)


def _fill(batch: Batch, name: str) -> Scalar:
    if name == "input_ids":
        config = batch.target.text_config
        pad = getattr(config, "pad_token_id", None) or 0
        return pad if 0 <= pad < getattr(config, "vocab_size", pad + 1) else 0
    return batch.given.get("ignore_index", IGNORED_LABEL) if name in LABELS else 0


def _width(batch: Batch) -> int:
    """Of the model's grid, which is the caller's if some input cannot be moved to another."""
    for name, value in batch.given.items():
        is_apart = name in (*LABELS, *SPANS) or is_option(value) or batch.is_media(name, value)
        if batch.target.head is Head.CHOICE or not (is_apart or batch.is_per_token(name)):
            if not batch.is_right_padded:
                raise Unpackable(f"{name} cannot be moved with its tokens. Pad on the right.")
            return batch.real.shape[1]
    width = max(2, int(batch.lengths.max()))
    # In 3 by 3 or 4 by 4, an axis of position kinds or of streams would look like the rows.
    return width + (width == len(batch.real) <= 4)
