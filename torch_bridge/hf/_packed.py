"""Run a model on tokens that are already packed into one row."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from jaxpack._core.primitives import int32_offsets
from jaxpack._core.segments import ids_from_offsets, ranks
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.attention.placed import place
from torch_bridge.hf._attention import KEYWORD, Row, install
from torch_bridge.hf._models import (
    COUNT_FROM_PADDING,
    Head,
    Packable,
    packable,
    refuse_long_positions,
)

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

_hook_lock = threading.Lock()


def run_packed(
    model: nn.Module, inputs: Mapping[str, torch.Tensor], lengths: list[int], **kwargs: object
) -> "ModelOutput":
    """Run a base model on `inputs` of shape (1, tokens), which hold sequences of `lengths`.

    The output stays packed, except `pooler_output`, which has a row for each sequence.
    """
    target = packable(model)
    if target.head is not Head.NONE:
        raise ValueError(
            f"model must have no head, got {type(target.model).__name__}. Pass model.base_model."
        )
    row = Row(lengths)
    output = call(target, row, {**kwargs, **row_inputs(target, row, inputs)})
    pool_each(target.model, output, row)
    return output


def row_inputs(target: Packable, row: Row, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """`inputs`, with all else that keeps a packed row exact: positions, boundaries, no cache."""
    tokens = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]
    if tokens.shape[:2] != (1, sum(row.lengths)):
        raise ValueError(
            f"the packed tokens have shape {tuple(tokens.shape)}, but their lengths call for "
            f"(1, {sum(row.lengths)}). Remove the padding and filler."
        )
    positions = inputs.get("position_ids")
    if positions is None:
        positions = _positions(target, inputs.get("input_ids"), row, tokens)
    refuse_long_positions(target.max_positions, positions)
    place(row.segments, tokens)
    return {**inputs, **row.keywords(tokens.device), "position_ids": positions, "use_cache": False}


def call(target: Packable, row: Row, inputs: Mapping[str, Any]) -> "ModelOutput":
    """Call the model through its wrappers, and make sure that every layer attended packed."""
    install()
    output = target.outer(**{**inputs, "return_dict": True})
    if row.layers < target.layers:
        raise ValueError(
            f"{type(target.model).__name__} cannot run packed: only {row.layers} of its "
            f"{target.layers} layers used packed attention, so its attention has been replaced. "
            "Run it padded."
        )
    return output


def zero_empty(values: torch.Tensor, row: Row) -> torch.Tensor:
    """Zero the rows of `values` (sequences, features) that stand for an empty sequence."""
    if all(row.lengths):
        return values
    empty = torch.tensor([[not length] for length in row.lengths], device=values.device)
    return values.masked_fill(empty, 0)


def pool_each(base: Any, output: "ModelOutput", row: Row) -> None:
    """Replace a `pooler_output` made from the row's first token with one for each sequence."""
    if output.get("pooler_output") is None:
        return
    hidden = output["last_hidden_state"].squeeze(0)
    starts = int32_offsets(np.array(row.lengths))[:-1]
    first = from_host(starts.clip(max=len(hidden) - 1), hidden)
    output["pooler_output"] = zero_empty(base.pooler(hidden.index_select(0, first)[:, None]), row)


@contextlib.contextmanager
def around_base(
    target: Packable,
    row: Row,
    *,
    after: Callable[["ModelOutput"], None],
    inputs: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """While the head's forward runs for `row`, give its base model `inputs`, and call `after`.

    Calls from other threads pass by. One that races with the removal gets no keywords.
    """

    def is_ours(rest: tuple[Any, ...], size: int) -> bool:
        return len(rest) == size and rest[0].get(KEYWORD) is row

    @torch.compiler.disable
    def enter(
        module: nn.Module, args: object, *rest: Any
    ) -> tuple[tuple[()], dict[str, object]] | None:
        return ((), {**rest[0], **inputs}) if inputs and is_ours(rest, 1) else None

    @torch.compiler.disable
    def leave(module: nn.Module, args: object, *rest: Any) -> None:
        if is_ours(rest, 2):
            after(rest[1])

    base = target.model.base_model
    with contextlib.ExitStack() as hooks:
        with _hook_lock:
            hooks.enter_context(base.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(base.register_forward_hook(leave, with_kwargs=True))
        yield


def _positions(
    target: Packable, input_ids: torch.Tensor | None, row: Row, like: torch.Tensor
) -> torch.Tensor:
    """The position ids that each sequence would get alone."""
    config = target.text_config
    segment_ids = ids_from_offsets(int32_offsets(np.array(row.lengths)), sum(row.lengths))
    positions = torch.from_numpy(ranks(segment_ids)).long()
    if config.model_type in COUNT_FROM_PADDING:
        first = torch.arange(len(positions)) - positions
        positions += 1
        if input_ids is not None:
            # These models do not count a pad token, even one that the mask calls real.
            counted = (input_ids[0].cpu() != config.pad_token_id).long()
            seen = counted.cumsum(0)
            positions = (seen - (seen - counted)[first]) * counted
        positions += config.pad_token_id
    return from_host(positions[None].numpy(), like)
