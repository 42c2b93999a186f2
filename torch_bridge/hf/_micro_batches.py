"""Scoring a batch in micro-batches that each fit a budget of tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxpack._core.cutting.rows import rows_of_groups, rows_of_parts
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.moves import take_rows
from torch_bridge.hf import _compat
from torch_bridge.hf._call.inputs import Batch, is_option, row_axis
from torch_bridge.hf._model.packable import Unpackable


def in_parts(
    score: Callable[[dict[str, Any], Tensor], Tensor],
    model: nn.Module,
    batch: Batch,
    marks: Tensor,
    max_tokens: int,
    share_prefixes: bool,
) -> Tensor:
    """`score(inputs, marks)` of each micro-batch's rows, in the batch's order.

    torch needs no fixed shapes, so the micro-batches get neither empty rows nor filler.
    """
    for name, value in batch.given.items():
        if not (batch.is_per_token(name) or is_option(value)):
            raise Unpackable(
                f"max_tokens cannot tell which rows {name} belongs to. Cut the batch with "
                f"torch_bridge.plan_micro_batches, and pass each micro-batch with its own {name}."
            )
    count = len(batch.real)
    ids = to_host(batch.given["input_ids"]) if share_prefixes else None
    groups = rows_of_groups(None, count)
    (parts,) = rows_of_parts(batch.real, ids, groups, max_tokens, 1, "max_tokens")
    parts = list(filter(None, parts))
    scores = []
    for number in range(_calls_on_every_rank(model, len(parts), batch.mask)):
        # A rank with fewer micro-batches than another stays in step on a row that is all padding.
        is_own = number < len(parts)
        rows = from_host(np.array(parts[number] if is_own else [0]), batch.mask)
        inputs = {name: _rows_of(batch, name, rows) for name in batch.given}
        inputs["attention_mask"] = take_rows(batch.mask, rows) * is_own
        scores.append(score(inputs, take_rows(marks, rows) * is_own))
    return take_rows(torch.cat(scores), from_host(np.concatenate(parts).argsort(), scores[0]))


def _rows_of(batch: Batch, name: str, rows: Tensor) -> Any:
    value = batch.given[name]
    if not batch.is_per_token(name):
        return value
    axis = row_axis(name, value)
    if value.shape[axis] < len(batch.real):
        return value
    return take_rows(value.movedim(axis, 0), rows).movedim(0, axis)


def _calls_on_every_rank(model: nn.Module, parts: int, like: Tensor) -> int:
    """Ranks that gather weights, or broadcast buffers as DDP does, wait for each other's calls."""
    wrapper = _compat.uncompiled(model) or model
    is_ddp = isinstance(wrapper, nn.parallel.DistributedDataParallel) and torch.is_grad_enabled()
    if not (is_ddp or _compat.gathers_weights(model)):
        return parts
    group = wrapper.process_group if is_ddp else None  # type: ignore[attr-defined]
    return most_on_any_rank(parts, like.device, group)


def most_on_any_rank(count: int, device: torch.device, group: Any = None) -> int:
    most = torch.tensor(count, device=device)
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX, group)
    return int(most)
