"""Compare two outputs on real tokens, and move a batch's padding to try it elsewhere."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_bridge.hf._call.inputs import read_mask, side_of
from torch_bridge.hf._model.packable import ANYWHERE, LEFT, RIGHT, Head

Inputs = dict[str, Any]

STRICT = 1e-4
_MASKED = 1e4


def real_of(inputs: Inputs) -> np.ndarray:
    return read_mask(inputs["attention_mask"], Head.CHOICE)


def differences_of(
    got: Any, expected: Any, inputs: Inputs, tolerance: float, pooled: tuple[str, ...]
) -> dict[str, float]:
    """It is an error if one is past the tolerance. The `pooled` outputs have no axis of tokens."""
    real = torch.from_numpy(real_of(inputs))
    packed = dict(_numbers(got))
    padded = dict(_numbers(expected))
    if not padded:
        raise ValueError("It returned no tensor or number to compare. Return its results.")
    differences = dict.fromkeys(packed.keys() - padded.keys(), math.inf)
    for name, theirs in padded.items():
        ours = packed.get(name)
        if ours is None or ours.shape != theirs.shape:
            differences[name] = math.inf
            continue
        ours, theirs = (
            _on_real_tokens(
                x.cpu().double() if x.itemsize > 4 else x.cpu().float(), real, name in pooled
            )
            for x in (ours, theirs)
        )
        if theirs.numel():
            gaps = (ours - theirs).abs().where(ours != theirs, 0)
            # Masked scores would make any difference look small.
            sizes = theirs.abs().where(theirs.abs() < _MASKED, 0)
            differences[name] = float(gaps.max() / sizes.max().clamp(min=1))
    if wrong := [f"{k} by {v:.2g}" for k, v in differences.items() if not v <= tolerance]:
        raise ValueError(
            f"packed and padded differ past the tolerance of {tolerance:.2g}: {', '.join(wrong)}. "
            "If they do in float32, something in this code reads the padding, or mixes tokens "
            "without taking a mask. Run it padded."
        )
    return differences


def refuse_equal_lengths(name: str, inputs: Inputs) -> None:
    if len(set(real_of(inputs).sum(1).tolist()) - {0}) < 2:
        raise ValueError(
            f"{name} is not listed as it is, and this batch cannot show that it is exact. "
            "Give at least two sequences of different lengths."
        )


def exact_sides(compare: Callable[[Inputs], object], inputs: Inputs) -> frozenset[str]:
    """Where the padding may lie, given that `compare` has passed on `inputs` as they are."""
    mask = inputs["attention_mask"]
    columns = torch.arange(mask.shape[-1], device=mask.device)
    lengths = (mask != 0).sum(-1, keepdim=True)
    masks = {
        RIGHT: columns < lengths,
        LEFT: columns >= len(columns) - lengths,
        ANYWHERE: (columns < lengths // 2) | (columns >= len(columns) - (lengths + 1) // 2),
    }
    sides = {side_of(real_of(inputs))}
    for side, other in masks.items():
        # A hole leaves the first and the last column real, which padding on both sides does not.
        if side not in sides and (side != ANYWHERE or sides == {RIGHT, LEFT}):
            # Unknown code may fail in any way on a batch that it was not written for.
            with contextlib.suppress(Exception):
                compare(_moved(inputs, other))
                sides.add(side)
    return frozenset(sides)


def _moved(inputs: Inputs, real: Tensor) -> Inputs:
    """The same batch with its tokens in the `real` cells."""
    mask = inputs["attention_mask"]

    def tokens_first(x: Tensor) -> Tensor:
        return (x.cpu() == 0).int().argsort(dim=-1, stable=True)

    columns = tokens_first(mask).gather(-1, tokens_first(real).argsort(-1))

    def move(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.shape[: mask.ndim] == mask.shape):
            return x
        index = columns.view(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return x.take_along_dim(index.to(x.device), mask.ndim - 1)

    return {name: move(x) for name, x in inputs.items()}


def _on_real_tokens(x: Tensor, real: Tensor, is_pooled: bool) -> Tensor:
    if not is_pooled:
        if x.shape[:2] == real.shape:
            return x[real]
        if x.shape[1:3] == real.shape:
            return x[:, real]
        if x.shape[:1] == (real.numel(),):
            return x[real.flatten()]
    return x[real.any(1)] if x.shape[:1] == real.shape[:1] else x


def _numbers(output: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor, array and number in an output, under its keys."""
    if isinstance(output, Tensor | np.ndarray | numbers.Real):
        yield path or "0", torch.as_tensor(output)
        return
    items: Any = ()
    if isinstance(output, Mapping):
        items = output.items()
    elif isinstance(output, list | tuple):
        items = enumerate(output)
    elif dataclasses.is_dataclass(output):
        items = ((x.name, getattr(output, x.name)) for x in dataclasses.fields(output))
    for key, x in items:
        yield from _numbers(x, f"{path}.{key}" if path else str(key))
