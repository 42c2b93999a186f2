"""Read and check the inputs of a call, which stay on the caller's grid."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.checks import raise_first
from jaxpack._core.masks import check_grid, mask_faults
from jaxpack._core.runtime.extras import require
from torch_bridge._interop.exchange import to_host
from torch_bridge.hf._call.rows import (
    AnyLayout,
    layout_of,
)
from torch_bridge.hf._model.packable import ANYWHERE, LEFT, RIGHT, Head, Packable, Unpackable

CACHES = ("cache", "cache_params", "past_key_values")
LABELS = ("labels", "shift_labels")
SPANS = ("start_positions", "end_positions")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PER_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs", "position_ids", *TOKEN_TYPES)
ORIGINS = ("example_ids", "example_offsets")
"""What `jaxpack.data` says of each row, and transformers never reads."""
MEDIA = re.compile("image|pixel|video|vision|audio|input_features|grid|spatial_shapes|mm_encoder")
"""Matches transformers' own names for what has a value for each image, not for each token."""

_WITH_FEATURES = ("inputs_embeds", "per_layer_inputs")


def read_mask(mask: object, head: Head) -> np.ndarray:
    """`(rows, width)` bools. In multiple choice, each choice is a row."""
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"attention_mask must be a 2-D tensor, got {type(mask).__name__}. "
            "Pass the tokenizer's, made with return_tensors='pt'."
        )
    if head is Head.CHOICE and mask.ndim == 3:
        mask = mask.flatten(0, 1)
    check_grid("attention_mask", mask.shape, 1)
    values = to_host(mask)
    raise_first(mask_faults("attention_mask", values))
    return values != 0


def side_of(real: np.ndarray) -> str:
    """Where the padding lies."""
    if not (real[:, 1:] > real[:, :-1]).any():
        return RIGHT
    return ANYWHERE if (real[:, 1:] < real[:, :-1]).any() else LEFT


class Batch:
    """A call's inputs, and which cells of their grid are `real`."""

    def __init__(self, target: Packable, inputs: Mapping[str, Any], real: np.ndarray | None = None):
        """`real` is the mask, if it has been read already."""
        self.target = target
        self.given = {name: value for name, value in inputs.items() if value is not None}
        self.mask = self.given.pop("attention_mask", None)
        self.real = read_mask(self.mask, target.head) if real is None else real
        self.lengths = self.real.sum(1)
        self._check()

    @property
    def is_right_padded(self) -> bool:
        return self.side == RIGHT

    @property
    def side(self) -> str:
        return side_of(self.real)

    @property
    def has_holes(self) -> bool:
        runs = self.real[:, 0] + (self.real[:, 1:] > self.real[:, :-1]).sum(1)
        return bool((runs > 1).any())

    @functools.cached_property
    def is_real(self) -> Tensor:
        """`real` on the device."""
        return self.mask.reshape(self.real.shape) != 0

    @functools.cached_property
    def layout(self) -> AnyLayout:
        return layout_of(self.real, self.mask)

    @functools.cached_property
    def labels(self) -> dict[str, np.ndarray]:
        """Those that have a value for each token, on the host."""
        given = self.given
        return {x: to_host(given[x]) for x in LABELS if x in given and self.is_per_token(x)}

    def is_per_token(self, name: str) -> bool:
        if name in LABELS and self.target.head is Head.OTHER:
            return self.given[name].shape == self.real.shape
        return name in PER_TOKEN or (name in LABELS and self.target.head.scores_tokens)

    def _check(self) -> None:
        if not len(self.real):
            raise Unpackable("attention_mask has no rows. Give it one, which may be all padding.")
        if self.given.get("output_attentions"):
            raise Unpackable(
                "output_attentions cannot be used packed: packed attention never forms the "
                "attention weights. Leave it out."
            )
        for name, value in self.given.items():
            if self.is_per_token(name):
                _check_shape(name, value, tuple(self.mask.shape))
            elif not (is_option(value) or self._stays_outside_layers(name, value)):
                raise Unpackable(
                    f"{name} is not an input that {type(self.target.model).__name__} is known to "
                    "take exactly when packed. Leave it out, or run the model padded."
                )
        if ("input_ids" in self.given) == ("inputs_embeds" in self.given):
            raise Unpackable("Give one of input_ids and inputs_embeds, and None for the other.")

    def _stays_outside_layers(self, name: str, value: object) -> bool:
        if name in (*LABELS, *SPANS, *ORIGINS) or name in self.target.verdict.inputs:
            return True
        return self.is_media(name, value)

    def is_media(self, name: str, value: object) -> bool:
        has_grid = getattr(value, "shape", ())[:2] == self.real.shape
        points_into_text = has_grid and name.endswith(("indices", "mask")) and "pixel" not in name
        is_theirs = name in self.target.stock_parameters and MEDIA.search(name)
        return bool(is_theirs) and not points_into_text


def row_axis(name: str, x: Tensor) -> int:
    """Of an input with a value for each token. Positions of several kinds have those in front."""
    return int(name == "position_ids" and x.ndim == 3)


def is_cache(value: object) -> bool:
    return isinstance(value, require("transformers", "transformers").Cache)


def is_option(value: object) -> bool:
    """Whether it is an option, which cannot hold a value for each token."""
    if isinstance(value, list | tuple):
        return all(isinstance(x, int) for x in value)
    return isinstance(value, int | float | str) or (torch.is_tensor(value) and not value.ndim)


def _check_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Use torch.tensor.")
    got = value.shape[: len(shape)] if name in _WITH_FEATURES else value.shape
    if name == "position_ids" and value.ndim == len(shape) + 1:
        got = got[1:]
    serves_every_row = name in ("position_ids", *TOKEN_TYPES) and got == (1, shape[-1])
    if got != shape and not serves_every_row:
        raise Unpackable(
            f"{name} has shape {tuple(value.shape)}, but attention_mask has {shape}. "
            "Give one value for each entry of the mask."
        )
