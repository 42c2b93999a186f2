"""Drop-ins for MindSpeed-RL's packing."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jaxpack._core import packed_seqs as core
from jaxpack._core.checks import check_same_shape, raise_first
from jaxpack._core.fills import Scalar
from jaxpack._core.masks import check_grid
from jaxpack._core.sizes import (
    static_count,
    static_int,
)
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import to_host
from torch_bridge._interop.operators import on_values, opaque, unknown_size
from torch_bridge._ops.arrays import fill_for, integers, tensor
from torch_bridge._ops.moves import on_device_of, pad_spans, scatter_rows, take_rows, take_tokens
from torch_bridge._ops.planner import Field, host_planner, planned, uses_jit

# A CPU copies row by row faster than it scatters, if the rows are few or have this many elements.
_FEW_ROWS = 8
_LARGE_ROW = 2**13
_IDS = {torch.int32, torch.int64}


def preprocess_packed_seqs(
    input_ids: Tensor,
    labels: Tensor | None,
    attention_mask_1d: Tensor,
    tp_size: int,
    *,
    label_pad_value: Scalar = 0,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor]:
    """Pack a batch into one row, with each sequence filled to a multiple of `tp_size`.

    Positions keep counting through a sequence's filler, where the ids hold 0.

    >>> ids = torch.tensor([[0, 0, 5], [6, 7, 8]])
    >>> preprocess_packed_seqs(ids, None, ids != 0, 2)[0]
    tensor([[5, 0, 6, 7, 8, 0]])

    Args:
        input_ids: `(batch, seq_len)`.
        labels: `(batch, seq_len)` in any dtype, or `None`.
        attention_mask_1d: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left,
            on the right or in holes.
        tp_size: the multiple that each sequence is filled to, for tensor parallelism.
        label_pad_value: what the labels hold on filler. The default is an id that `gather` can
            take. Pass -100 if a loss is to read the packed labels.

    Returns:
        The ids, positions and labels, each `(1, packed length)`, then the lengths `(batch,)` and
        the offsets of the rows `(batch + 1,)`.

    Raises:
        ValueError: if the shapes differ, the mask is not 0/1 or does not fit, or `tp_size` is below
            1.
    """
    align = static_count("tp_size", tp_size)
    ids = tensor("input_ids", input_ids)
    mask = tensor("attention_mask_1d", attention_mask_1d)
    check_same_shape("input_ids", ids.shape, "attention_mask_1d", mask.shape)
    fill: Scalar = 0
    if labels is not None:
        labels = tensor("labels", labels)
        check_same_shape("labels", labels.shape, "input_ids", ids.shape)
        fill = fill_for("label_pad_value", label_pad_value, labels.dtype)
    grids = [ids] if labels is None else [ids, labels]
    if compat.are_plain(mask, *grids) and {x.dtype for x in grids} <= _IDS and not uses_jit():
        return on_values(_packed_by_numpy, ids, labels, mask, align, fill)
    fields: list[Field] = [
        "sources",
        "filler_slots",
        "aligned_positions",
        "seqlens",
        "cu_seqlens_padded",
    ]
    sources, filler_slots, *rest = planned("attention_mask_1d", mask, fields, align)
    positions, seqlens, offsets = [on_device_of(part, ids) for part in rest]
    if labels is not None:
        labels = take_tokens(labels, sources, filler_slots, fill)[None]
    return take_tokens(ids, sources, filler_slots)[None], positions[None], labels, seqlens, offsets


def _packed_by_numpy(
    ids: Tensor, labels: Tensor | None, mask: Tensor, align: int, fill: Scalar
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor]:
    """On a small batch, starting torch's operators would take longer than all the rest."""
    check_grid("attention_mask_1d", mask.shape, align)
    planner = host_planner("attention_mask_1d", mask, align)
    sources, filler_slots = planner.sources, planner.filler_slots

    def packed(grid: Tensor, fill: Scalar) -> Tensor:
        tokens = to_host(grid).take(sources)
        tokens[filler_slots] = fill
        return torch.from_numpy(tokens[None])

    return (
        packed(ids, 0),
        torch.from_numpy(planner.aligned_positions[None]),
        None if labels is None else packed(labels, fill),
        torch.from_numpy(planner.seqlens),
        torch.from_numpy(planner.cu_seqlens_padded),
    )


def postprocess_packed_seqs(
    output: Tensor,
    seqlens_in_batch: Tensor,
    cu_seqlens_padded: Tensor,
    seq_len: int,
    prompt_length: Tensor | Sequence[int] | int | None = None,
) -> Tensor:
    """Put a packed output back into rows, aligned to the left and padded with zeros.

    >>> output = torch.tensor([[5, 0, 6, 7, 8, 0]])
    >>> postprocess_packed_seqs(output, [1, 3], [0, 2, 6], 2, prompt_length=1)
    tensor([[0, 0],
            [6, 7]])

    Args:
        output: `(1, packed length, ...)`.
        seqlens_in_batch: `(batch,)`, the lengths that `preprocess_packed_seqs` gave.
        cu_seqlens_padded: `(batch + 1,)`, the offsets that it gave.
        seq_len: the width of the result.
        prompt_length: one int, `(batch,)` or `(batch, 1)`. A length p keeps
            `sequence[p - 1 : -1]`, the outputs that predict the response.

    Returns:
        `(batch, seq_len, ...)`.

    Raises:
        ValueError: if the offsets do not fit the lengths or the output, a prompt is shorter than 1
            or longer than its row, or `seq_len` is too small for a row.
    """
    output = tensor("output", output)
    seq_len = static_int("seq_len", seq_len)
    lengths = integers("seqlens_in_batch", seqlens_in_batch)
    offsets = integers("cu_seqlens_padded", cu_seqlens_padded)
    prompts = None if prompt_length is None else integers("prompt_length", prompt_length)
    shapes = output.shape, lengths.shape, offsets.shape, () if prompts is None else prompts.shape
    core.check_span_shapes(*shapes, seq_len)
    if prompts is not None and prompts.ndim == 2:
        prompts = prompts[:, 0]
    rows = output[0]
    if _is_faster_by_row(rows, lengths.shape[0], seq_len):
        cuts = None if prompts is None else prompts.expand(lengths.shape).tolist()
        spans = core.listed_spans(rows.shape[0], seq_len, lengths.tolist(), offsets.tolist(), cuts)
        if spans:
            return pad_spans(rows, spans, seq_len)
    sources, targets = _destinations(lengths, offsets, prompts, rows.shape[0], seq_len)
    if torch.compiler.is_compiling() or targets.shape[0] < rows.shape[0]:
        rows = take_rows(rows, sources)
    return scatter_rows(rows, targets, (lengths.shape[0], seq_len))


def _is_faster_by_row(rows: Tensor, batch: int, seq_len: int) -> bool:
    if torch.compiler.is_compiling() or compat.is_inside_torch_func() or not rows.is_cpu:
        return False
    return batch <= _FEW_ROWS or seq_len * math.prod(rows.shape[1:]) >= _LARGE_ROW


@opaque(
    "destinations",
    "(Tensor lengths, Tensor offsets, Tensor? prompts, SymInt slots, SymInt seq_len)",
    lambda *_: list(map(torch.clone, torch.empty(2, unknown_size(), dtype=torch.int64))),
)
def _destinations(
    lengths: Tensor, offsets: Tensor, prompts: Tensor | None, slots: int, seq_len: int
) -> list[Tensor]:
    """The slots to read, and where each goes. Unless most are dropped, that is all of them."""
    spans = [to_host(x).astype(np.int64) for x in (lengths, offsets, prompts) if x is not None]
    raise_first(core.span_faults(slots, seq_len, *spans))
    starts, kept = core.kept_spans(*spans)
    targets = core.span_targets(starts, kept, slots, seq_len)
    if 2 * np.add.reduce(kept) >= slots:
        return [torch.arange(slots, device="cpu"), torch.from_numpy(targets)]
    sources = np.flatnonzero(targets < len(kept) * seq_len)
    return [torch.from_numpy(sources), torch.from_numpy(targets[sources])]
