"""Check the inputs of a call, and move them to a grid in which each sequence starts at column 0.

On that grid the model's own code gives each sequence the positions that it would have alone.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.checks import raise_first
from jaxpack._core.fills import IGNORED_LABEL, Scalar
from jaxpack._core.masks import check_grid, mask_faults
from jaxpack._core.segments import is_start, ranks
from torch_bridge._interop.exchange import to_host
from torch_bridge.hf._layers import names_in
from torch_bridge.hf._models import Head, Packable, Unpackable, refuse_long_positions
from torch_bridge.hf._places import Places

ROW = "jaxpack_row"
"""The input that marks a batch from the collator: its segment ids, 0 on filler."""

CACHES = ("cache", "cache_params", "past_key_values")
LABELS = ("labels", "shift_labels")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
MEDIA = re.compile("image|pixel|video|vision|audio|input_features|grid|spatial_shapes|mm_encoder")
"""Matches the names of inputs and outputs that have a value for each image, not for each token."""

_PER_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs", "position_ids", *TOKEN_TYPES)
_WITH_FEATURES = ("inputs_embeds", "per_layer_inputs")
# The collator adds these for other kernels. They describe its row, not our grid.
_OF_THE_ROW = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ONLY_OFF = {
    "output_attentions": "packed attention never forms the attention weights",
    "use_cache": "a cache would hold all the sequences as one",
}


def read_mask(mask: object) -> np.ndarray:
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"attention_mask must be a 2-D tensor, got {type(mask).__name__}. "
            "Pass the tokenizer's, made with return_tensors='pt'."
        )
    check_grid("attention_mask", mask.shape, 1)
    values = to_host(mask)
    raise_first(mask_faults("attention_mask", values))
    return values != 0


class Batch:
    """A call's inputs. `outer` and `inner` are its tokens in the caller's grid and in ours."""

    def __init__(self, target: Packable, inputs: Mapping[str, Any], real: np.ndarray | None = None):
        """`real` is the mask, if it has been read already."""
        self.target = target
        self.given = {name: value for name, value in inputs.items() if value is not None}
        mask = self.given.pop("attention_mask", None)
        if ROW in self.given:
            mask, real, self.lengths = self._read_row()
        else:
            real = read_mask(mask) if real is None else real
            self.lengths = real.sum(1)
        self._check(real.shape)
        self.cells = np.flatnonzero(real)
        # A head that pools needs a token in each row, and every layer must run on every rank.
        least = np.full(len(self.lengths), target.head is Head.SEQUENCE or not len(self.cells))
        run_lengths = np.maximum(self.lengths, least)
        width = max(2, run_lengths.max())
        # In 3 by 3 or 4 by 4, an axis of position kinds or of streams would look like the rows.
        columns = np.arange(width + (width == len(run_lengths) <= 4))
        self.is_run = columns < run_lengths[:, None]
        """Which cells of our grid the layers work on. `run` and `mask` hold the same."""
        self.outer = Places(real.shape, self.cells, mask)
        self.inner = self.run = Places(self.is_run.shape, np.flatnonzero(self.is_run), mask)
        if (run_lengths != self.lengths).any():
            self.inner = Places(
                self.run.shape, np.flatnonzero(columns < self.lengths[:, None]), mask
            )
        self.mask = self.run.spread(mask.new_ones(1, len(self.run.cells)))

    def inputs(self) -> dict[str, Any]:
        """What the model is called with."""
        moved = {name: self.inwards(name, x) for name, x in self.given.items()}
        return {**moved, "attention_mask": self.mask}

    def inwards(self, name: str, x: Any) -> Any:
        if not self._is_per_token(name):
            return x
        axis = int(name == "position_ids" and x.ndim == 3)
        return self.inner.spread(self.outer.take(x, axis), axis, self.fill(name))

    def outwards(self, x: Tensor, axis: int = 0) -> Tensor:
        """From our grid to the caller's, with zeros on padding."""
        return self.outer.spread(self.inner.take(x, axis), axis)

    def ids_for_pooling(self, ids: Tensor | None) -> Tensor | None:
        """A head finds the padding by the pad id, even one such as -1 that has no embedding."""
        pad = getattr(self.target.text_config, "pad_token_id", None)
        if (
            ids is None
            or self.target.head is not Head.SEQUENCE
            or pad in (None, self.fill("input_ids"))
        ):
            return None
        return ids.masked_fill(self.mask == 0, pad)

    @property
    def ranks(self) -> np.ndarray:
        """The place of each real token in its sequence."""
        return ranks(np.arange(1, len(self.lengths) + 1).repeat(self.lengths))

    def _read_row(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        row = self.given.pop(ROW)
        for name in _OF_THE_ROW:
            self.given.pop(name, None)
        positions = self.given.get("position_ids")
        plain = [positions] if positions is not None and positions.shape == row.shape else []
        ids, *given = to_host(torch.stack([row, *plain]))
        real = ids != 0
        if given and np.array_equal(given[0][real], ranks(ids)[real]):
            # These are the collator's own, and the model may count in another way, as RoBERTa does.
            del self.given["position_ids"]
        starts = np.flatnonzero(is_start(ids)[real])
        return row, real, np.diff(starts, append=real.sum()) if len(starts) else np.zeros(1, int)

    def _is_per_token(self, name: str) -> bool:
        if name in LABELS and self.target.head is Head.OTHER:
            return self.given[name].shape == self.outer.shape
        return name in _PER_TOKEN or (name in LABELS and self.target.head is not Head.SEQUENCE)

    def fill(self, name: str) -> Scalar:
        if name == "input_ids":
            config = self.target.text_config
            pad = getattr(config, "pad_token_id", None) or 0
            return pad if 0 <= pad < getattr(config, "vocab_size", pad + 1) else 0
        return IGNORED_LABEL if name in LABELS else 0

    def _check(self, shape: tuple[int, ...]) -> None:
        given, kind = self.given, type(self.target.model).__name__
        if not shape[0]:
            raise Unpackable("attention_mask has no rows. Give it one, which may be all padding.")
        for name, value in given.items():
            if name in _ONLY_OFF and value:
                raise Unpackable(f"{name} cannot be used packed: {_ONLY_OFF[name]}. Leave it out.")
            is_labels = name in LABELS and self.target.head not in (Head.SEQUENCE, Head.OTHER)
            if name in _PER_TOKEN or is_labels:
                _check_shape(name, value, shape)
            elif not (name in LABELS or _is_media(name, value, shape) or is_option(value)):
                raise Unpackable(
                    f"{name} is not an input that {kind} is known to take exactly when packed. "
                    "Leave it out, or run the model padded."
                )
        if ("input_ids" in given) == ("inputs_embeds" in given):
            raise Unpackable("Give one of input_ids and inputs_embeds, and None for the other.")
        if self.target.head is Head.SEQUENCE:
            self._check_pooled()
        if self.target.max_positions is not None:
            positions = given.get("position_ids")
            needed = self.lengths.max() if positions is None else positions.max() + 1
            refuse_long_positions(self.target.max_positions, int(needed))

    def _check_pooled(self) -> None:
        model = self.target.model
        if "inputs_embeds" in self.given and names_in(type(model).forward) & {
            "score",
            "last_non_pad_token",
        }:
            raise Unpackable(
                f"{type(model).__name__} finds the last token of a sequence by its id, so it "
                "cannot take inputs_embeds packed. Pass input_ids."
            )
        if "labels" in self.given and self.lengths.any() and not self.lengths.all():
            raise Unpackable(
                f"row {self.lengths.argmin()} of attention_mask is empty, so its label would be "
                "scored against nothing. Remove that row."
            )


def _is_media(name: str, value: object, shape: tuple[int, ...]) -> bool:
    points_into_text = (
        name.endswith(("indices", "mask")) and getattr(value, "shape", ())[:2] == shape
    )
    return bool(MEDIA.search(name)) and not (points_into_text and "pixel" not in name)


def is_option(value: object) -> bool:
    """Whether it is an option, which cannot hold a value for each token."""
    if isinstance(value, list | tuple):
        return all(isinstance(x, int) for x in value)
    return isinstance(value, int | float | str) or (torch.is_tensor(value) and not value.ndim)


def _check_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Use torch.tensor.")
    got = value.shape[:2] if name in _WITH_FEATURES else value.shape
    if name == "position_ids" and value.ndim == 3:
        got = got[1:]
    serves_every_row = name in ("position_ids", *TOKEN_TYPES) and got == (1, shape[1])
    if got != shape and not serves_every_row:
        raise Unpackable(
            f"{name} has shape {tuple(value.shape)}, but attention_mask has {shape}. "
            "Give one value for each column of the mask."
        )
