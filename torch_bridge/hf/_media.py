"""Join the images of a collator's examples, in the form that a model takes for one row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge.hf._inputs import TOKEN_TYPES

# The axes of one image, where it may come without an axis that counts the images.
_AXES = {"pixel_values": 3, "pixel_attention_mask": 2, "image_sizes": 1, "image_grid_thw": 1}


def join_media(features: Sequence[Mapping[str, Any]], names: list[str]) -> dict[str, Tensor]:
    """Each input of these `names` that some example has, with one image after another."""
    joined = {}
    # Such a model takes a row's images as (1, images, ...), and the others take (images, ...).
    by_row = "pixel_attention_mask" in names
    has_patches = "image_position_ids" in names
    has_sizes = any(x.keys() & {"image_sizes", "pixel_attention_mask"} for x in features)
    for name in (name for name in names if name not in TOKEN_TYPES):
        given = (torch.as_tensor(x[name]) for x in features if x.get(name) is not None)
        if parts := [x for x in given if x.numel()]:
            axes = None if has_patches else _AXES.get(name)
            parts = [x[None] if x.ndim == axes else x for x in parts]
            if by_row and axes:
                parts = [x.flatten(0, -axes - 1) for x in parts]
            joined[name] = _padded_together(name, parts, has_sizes)
            if by_row and axes:
                joined[name] = joined[name][None]
    return joined


def _padded_together(name: str, parts: list[Tensor], may_pad: bool) -> Tensor:
    shapes = {tuple(x.shape[1:]) for x in parts}
    if len(set(map(len, shapes))) > 1 or (len(shapes) > 1 and not may_pad):
        raise ValueError(
            f"{name} has the shapes {sorted(shapes)} after its first axis, which this model cannot "
            "take in one batch. Give each example what the model's processor returns for it."
        )
    widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    joined = parts[0].new_zeros(sum(map(len, parts)), *widest)
    for part, room in zip(parts, joined.split(list(map(len, parts))), strict=True):
        room[tuple(map(slice, part.shape))] = part
    return joined
