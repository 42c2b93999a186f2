"""The arguments of `unpad_input` and `pad_input`, on both backends."""

from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from jaxpack._core.arrays import AnyArray, HasShape, Shape
from jaxpack._core.checks import Faults, check_leading, check_same_shape
from jaxpack._core.sizes import (
    check_size,
    static_int,
)

if TYPE_CHECKING:
    import torch

GridT = TypeVar("GridT", bound="AnyArray | torch.Tensor")


def as_grid(values: GridT | None, grid: Shape) -> GridT | None:
    """Fold a flat array that has a value for each slot of the grid. Leave any other as it is."""
    if values is not None and values.ndim == 1 and values.shape[0] == grid[0] * grid[1]:
        return cast(GridT, values.reshape(grid))
    return values


def check_unpad_shapes(
    grid: Shape, inputs: HasShape, position_ids: HasShape | None, labels: HasShape | None
) -> None:
    check_leading("inputs", inputs.shape, grid, "the shape of attention_mask")
    if labels is not None:
        check_same_shape("labels", labels.shape, "attention_mask", grid)
    if position_ids is not None and position_ids.shape[-2:] not in (grid, (1, grid[1])):
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}, but must end with "
            f"{tuple(grid)}, the shape of attention_mask, or with (1, {grid[1]})."
        )


def check_pad_shapes(
    inputs: HasShape, indices: HasShape, batch: int, seqlen: int, labels: HasShape | None
) -> tuple[int, int]:
    grid = static_int("batch", batch), static_int("seqlen", seqlen)
    check_size("batch * seqlen", grid[0] * grid[1])
    if indices.ndim != 1:
        raise ValueError(f"indices must have shape (tokens,), got {tuple(indices.shape)}.")
    check_leading("inputs", inputs.shape, indices.shape, "one row for each index")
    if labels is not None:
        check_same_shape("labels", labels.shape, "indices", indices.shape)
    return grid


def index_faults(filler: int, indices: AnyArray) -> Faults:
    outside = (indices < 0) | (indices > np.int32(filler))
    yield (
        outside.any(),
        lambda: (
            f"indices holds {indices[outside][0]}, outside a grid of {filler} slots. "
            "Pass the batch and seqlen that unpad_input was given."
        ),
    )
