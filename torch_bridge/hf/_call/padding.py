"""Find the calls whose results depend on the states of padding, which packing does not compute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop.exchange import to_host
from torch_bridge.hf._call.inputs import LABELS, SPANS, Batch
from torch_bridge.hf._model.packable import (
    Head,
    Unpackable,
    head_of,
    pools_last_token,
    shifts_labels,
)


def refuse_other_sides(batch: Batch) -> None:
    target = batch.target
    if batch.side not in target.verdict.sides:
        sides = " or ".join(sorted(target.verdict.sides))
        raise Unpackable(
            f"{type(target.model).__name__} is exact only with the padding {sides}: "
            "elsewhere, the padding may reach its real tokens."
        )


def refuse_reading_padding(batch: Batch) -> None:
    target = batch.target
    refuse_other_sides(batch)
    if target.head in (Head.NONE, Head.OTHER) and any(
        getattr(x, "pooler", None) for x in (target.model, *target.inner[:1])
    ):
        _check_pooled(batch.real, np.zeros_like(batch.lengths))
    check_head(target.model, batch.given, batch.labels, batch.real)


def refuse_keeping_padding(batch: Batch) -> None:
    """As `generate` would with no cache, to choose a token after the padding."""
    kept = batch.given.get("logits_to_keep", 0)
    if isinstance(kept, int) and (batch.real.any(1) & ~batch.real[:, -kept:].any(1)).any():
        raise Unpackable("logits_to_keep keeps only the padding of some row. Pad on the left.")


def refuse_labels_of_empty_rows(model: Any, inputs: Mapping[str, Any], real: np.ndarray) -> None:
    labels = inputs.get("labels")
    is_empty = real.sum(1) == 0
    if labels is not None and is_empty.any() and not _ignores(model, labels, is_empty):
        raise Unpackable(
            "a row of attention_mask is empty, so its label would be scored against nothing. "
            "Remove that row, or give it the label -100 if each row has one class."
        )


def _ignores(model: Any, labels: torch.Tensor, rows: np.ndarray) -> bool:
    """Whether the loss leaves these rows out. A regression knows no -100."""
    config = model.config
    has_classes = (
        head_of(model) is Head.SEQUENCE
        and config.num_labels > 1
        and getattr(config, "problem_type", None) in (None, "single_label_classification")
        and labels.dtype in (torch.int32, torch.int64)
        and labels.numel() == len(rows)
    )
    return has_classes and bool((to_host(labels).ravel()[rows] == IGNORED_LABEL).all())


def check_head(
    model: Any, inputs: Mapping[str, Any], labels: Mapping[str, np.ndarray], real: np.ndarray
) -> None:
    head = head_of(model)
    if head is Head.SPAN and any(inputs.get(name) is not None for name in SPANS):
        raise Unpackable("the loss of question answering is a softmax over the padding too.")
    if head in (Head.SEQUENCE, Head.CHOICE):
        refuse_labels_of_empty_rows(model, inputs, real)
        _check_pooled(real, _pooled_columns(model, inputs.get("input_ids"), real))
    elif labels:
        is_shifted = "shift_labels" in labels
        is_label = labels[LABELS[is_shifted]] != inputs.get("ignore_index", IGNORED_LABEL)
        is_read = is_label
        if head is Head.NEXT_TOKEN and not is_shifted:
            predicts = np.pad(is_label[:, 1:], ((0, 0), (0, 1)))
            is_read = predicts if shifts_labels(model) else predicts | is_label
        if (is_read & ~real).any():
            raise Unpackable(
                "some labels are predicted from padding. Set those on padding to -100, and in a "
                "language model also that of the first token after any padding."
            )


def _pooled_columns(model: Any, ids: torch.Tensor | None, real: np.ndarray) -> np.ndarray:
    """The column that the head reads in each row."""
    rows, width = real.shape
    if not pools_last_token(model):
        summary = getattr(getattr(model, "sequence_summary", None), "summary_type", "first")
        if summary != "first":
            raise Unpackable(f"its summary_type is {summary!r}, which may read the padding.")
        return np.zeros(rows, int)
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if ids is None or pad is None:
        return np.full(rows, width - 1)
    return ((to_host(ids) != pad) * np.arange(width)).argmax(1)


def _check_pooled(real: np.ndarray, columns: np.ndarray) -> None:
    if (real.any(1) & ~real[np.arange(len(real)), columns]).any():
        raise Unpackable(
            "the token that it pools is padding in some row. Pad on the right, with the "
            "pad_token_id of its config."
        )
