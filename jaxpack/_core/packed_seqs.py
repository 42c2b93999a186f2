"""Which slots of a packed output `postprocess_packed_seqs` keeps, for both backends."""

import numpy as np

from jaxpack._core.arrays import ArrayT, Shape
from jaxpack._core.checks import Faults
from jaxpack._core.sizes import (
    check_size,
)


def check_span_shapes(
    output: Shape, lengths: Shape, offsets: Shape, prompts: Shape, seq_len: int
) -> None:
    if len(output) < 2 or output[0] != 1:
        raise ValueError(
            f"output must have shape (1, packed length, ...), got {tuple(output)}. "
            "Keep the leading axis that preprocess_packed_seqs gave."
        )
    if len(lengths) != 1 or tuple(offsets) != (lengths[0] + 1,):
        raise ValueError(
            "seqlens_in_batch and cu_seqlens_padded must have shapes (batch,) and (batch + 1,), "
            f"got {tuple(lengths)} and {tuple(offsets)}."
        )
    if tuple(prompts) not in ((), (lengths[0],), (lengths[0], 1)):
        raise ValueError(
            f"prompt_length must be one int or have shape {tuple(lengths)} or {(lengths[0], 1)}, "
            f"got {tuple(prompts)}."
        )
    check_size("batch * seq_len", lengths[0] * seq_len)


def kept_spans(
    lengths: ArrayT, offsets: ArrayT, prompts: ArrayT | None = None
) -> tuple[ArrayT, ArrayT]:
    """Each row's first kept slot and their number. With a prompt: what predicts the response.

    A row that does not hold its prompt has no response.
    """
    if prompts is None:
        return offsets[:-1], lengths
    is_cut = (prompts >= 1) & (prompts <= lengths)
    return offsets[:-1] + is_cut * (prompts - 1), is_cut * (lengths - prompts)


def listed_spans(
    slots: int, seq_len: int, lengths: list[int], offsets: list[int], prompts: list[int] | None
) -> list[tuple[int, int]] | None:
    """`kept_spans` row by row, or None if `span_faults` has a fault to report.

    For a few rows, those two take ten times as long on arrays.
    """
    spans = []
    for row, kept in enumerate(lengths):
        start = offsets[row]
        if not 0 <= start <= start + kept <= offsets[row + 1] <= slots:
            return None
        if prompts is not None and kept:
            if not 1 <= prompts[row] <= kept:
                return None
            start += prompts[row] - 1
            kept -= prompts[row]
        if kept > seq_len:
            return None
        spans.append((start, kept))
    return spans


def span_targets(starts: np.ndarray, kept: np.ndarray, slots: int, seq_len: int) -> np.ndarray:
    """For each slot, its flat index in the padded output; `batch * seq_len` if it is not kept."""
    filler = len(kept) * seq_len
    cuts = np.zeros(2 * len(kept) + 2, np.int64)
    shifts = np.full(2 * len(kept) + 1, filler)
    cuts[1:-1:2] = starts
    cuts[2:-1:2] = starts + kept
    cuts[-1] = slots
    shifts[1::2] = np.arange(len(kept)) * seq_len - starts
    targets = shifts.repeat(cuts[1:] - cuts[:-1])
    targets += np.arange(slots)
    return np.minimum(targets, filler, out=targets)


def span_faults(
    slots: int, seq_len: int, lengths: ArrayT, offsets: ArrayT, prompts: ArrayT | None = None
) -> Faults:
    misplaced = (lengths < 0) | (lengths > offsets[1:] - offsets[:-1]) | (offsets[:-1] < 0)
    yield (
        misplaced.any(),
        lambda: (
            f"row {misplaced.argmax()} has {lengths[misplaced][0]} tokens, which do not lie "
            f"between its offsets {offsets[:-1][misplaced][0]} and {offsets[1:][misplaced][0]}. "
            "Pass seqlens_in_batch and cu_seqlens_padded as preprocess_packed_seqs gave them."
        ),
    )
    yield (
        offsets[-1] > slots,
        lambda: (
            f"output has {slots} slots, but cu_seqlens_padded ends at {offsets[-1]}. "
            "Gather a sharded output first."
        ),
    )
    if prompts is not None:
        too_short = (prompts < 1) & (lengths > 0)
        yield (
            too_short.any(),
            lambda: (
                f"prompt_length must be at least 1, but is not for row {too_short.argmax()}: "
                "no output predicts a sequence's first token."
            ),
        )
        too_long = (prompts > lengths) & (lengths > 0)
        yield (
            too_long.any(),
            lambda: (
                f"prompt_length is past the {lengths[too_long][0]} tokens of row "
                f"{too_long.argmax()}. Count only each prompt's real tokens, without its padding."
            ),
        )
    kept = kept_spans(lengths, offsets, prompts)[1]
    yield (
        (kept > seq_len).any(),
        lambda: f"seq_len is {seq_len}, but row {kept.argmax()} needs {kept.max()}. Raise seq_len.",
    )
