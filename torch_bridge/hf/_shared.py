"""From a packed row to one that holds each common prefix once. Only equal inputs are shared."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.host_segments import Segments
from jaxpack._core.prefixes import plan_on_host
from jaxpack._core.primitives import int32_offsets
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.attention.placed import place
from torch_bridge.hf._attention import Row
from torch_bridge.hf._models import Packable

_PER_TOKEN = ("input_ids", "position_ids", "token_type_ids")
_PER_IMAGE = ("pixel_values", "pixel_attention_mask")


class Shared(NamedTuple):
    row: Row
    inputs: dict[str, Any]
    slots: np.ndarray
    """For each token of the plain row, its slot in this one."""
    parents: np.ndarray


class _Images(NamedTuple):
    inputs: dict[str, Tensor]
    """Each with one entry for each image."""
    is_placeholder: np.ndarray
    tokens_each: int


def unshared(row: Row, inputs: Mapping[str, Any]) -> Shared:
    slots = np.arange(sum(row.lengths))
    return Shared(row, dict(inputs), slots, slots - 1)


def shared(target: Packable, row: Row, inputs: Mapping[str, Any]) -> Shared:
    """`inputs` are all that the model takes for `row`."""
    tokens = {name: inputs[name] for name in _PER_TOKEN if name in inputs}
    keys = _numbered(*(to_host(x)[0] for x in tokens.values()))
    images, lengths = None, np.array(row.lengths, np.int32)
    if any(name in inputs for name in ("pixel_values", "mm_encoder_outputs")):
        if (images := _find_images(target, inputs, lengths)) is None:
            warnings.warn(
                "share_prefixes shares nothing in this batch, because it cannot tell which image "
                "belongs to which row. Pass pixel_values of one size, with no image_sizes.",
                stacklevel=4,
            )
            return unshared(row, inputs)
        keys = _numbered(keys, _image_marks(images, keys, lengths))
    real = np.arange(lengths.max()) < lengths[:, None]
    grid = np.zeros(real.shape, keys.dtype)
    grid[real] = keys
    layout = plan_on_host(grid, real, None, check=False)
    sources = (real.cumsum() - 1)[layout.indices]
    found = {name: x.index_select(1, from_host(sources, x)) for name, x in tokens.items()}
    if images is not None:
        found |= _images_in_order(images, sources, inputs["pixel_values"].ndim)
    tree = Row(
        row.lengths, segments=Segments.from_branches(layout.branches.ids, layout.branches.last_ids)
    )
    place(tree.segments, inputs["input_ids"])
    found |= tree.keywords(inputs["input_ids"].device)
    return Shared(tree, {**inputs, **found}, layout.slots[real], layout.parents)


def _numbered(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """One number for each token, which is the same only where all these values are."""
    keys = first.astype(np.int64)
    for other in others:
        keys, values = (np.unique(x, return_inverse=True)[1] for x in (keys, other))
        keys = keys * len(keys) + values
    return keys


def _find_images(
    target: Packable, inputs: Mapping[str, Any], lengths: np.ndarray
) -> _Images | None:
    """`None` unless each image fills the same number of placeholders, all in one row."""
    pixels = inputs.get("pixel_values")
    if not isinstance(pixels, Tensor) or "image_sizes" in inputs or "mm_encoder_outputs" in inputs:
        return None
    found = {name: inputs[name] for name in _PER_IMAGE if name in inputs}
    if pixels.ndim == 5:
        # Each row's images are padded to one count with images of zeros, which the model skips.
        real = from_host(np.flatnonzero(to_host((pixels != 0).flatten(2).any(2))), pixels)
        found = {name: x.flatten(0, 1).index_select(0, real) for name, x in found.items()}
    is_placeholder = to_host(inputs["input_ids"])[0] == target.model.config.image_token_id
    before_rows = int32_offsets(is_placeholder.astype(np.int32))[int32_offsets(lengths)]
    count, placeholders = len(found["pixel_values"]), int(before_rows[-1])
    each = placeholders // max(count, 1)
    if each * count != placeholders or (count and (not each or (before_rows % each).any())):
        return None
    return _Images(found, is_placeholder, each)


def _image_marks(images: _Images, keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """On each row's first placeholder, the first row that is the same up to its last one.

    So two rows share all their images or none, and no fork parts an image's placeholders.
    """
    marks, offsets, first_image = np.full(len(keys), -1), int32_offsets(lengths), 0
    needs_gradient = torch.is_grad_enabled() and images.inputs["pixel_values"].requires_grad
    known: dict[bytes, list[tuple[int, list[Tensor]]]] = {}
    for row, start in enumerate(offsets[:-1]):
        places = start + np.flatnonzero(images.is_placeholder[start : offsets[row + 1]])
        if not len(places):
            continue
        count = len(places) // images.tokens_each
        own = [x[first_image : first_image + count] for x in images.inputs.values()]
        first_image += count
        rivals = known.setdefault(keys[start : places[-1] + 1].tobytes(), [])
        equal = (other for other, theirs in rivals if all(map(torch.equal, own, theirs)))
        marks[places[0]] = twin = row if needs_gradient else next(equal, row)
        if twin == row:
            rivals.append((row, own))
    return marks


def _images_in_order(images: _Images, sources: np.ndarray, ndim: int) -> dict[str, Tensor]:
    """The images whose placeholders the shared row holds, as the model takes them."""
    if not images.tokens_each:
        return {}
    ranks = (images.is_placeholder.cumsum() - 1)[sources[images.is_placeholder[sources]]]
    chosen = ranks[:: images.tokens_each] // images.tokens_each
    taken = {name: x.index_select(0, from_host(chosen, x)) for name, x in images.inputs.items()}
    return {name: x[None] if ndim == 5 else x for name, x in taken.items()}
