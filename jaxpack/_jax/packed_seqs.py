"""Packing for tensor parallelism, in the shapes that MindSpeed-RL and verl use."""

import functools

import numpy as np
from jaxtyping import Array, ArrayLike, Integer, Shaped

from jaxpack._core import packed_seqs as core
from jaxpack._core.arrays import ArrayT
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_same_shape
from jaxpack._core.fills import Scalar, fill_for
from jaxpack._core.primitives import namespace
from jaxpack._core.sizes import (
    static_count,
    static_int,
)
from jaxpack._jax.arrays import in_jax_dtype, integers
from jaxpack._jax.checks import verify
from jaxpack._jax.moves import gather_grid, take_rows
from jaxpack._jax.planner import Request, make_plan, read_mask
from jaxpack._jax.routes import fetched_for, on_host_or_jitted


def preprocess_packed_seqs(
    input_ids: Shaped[ArrayLike, "batch seq_len"],
    labels: Shaped[ArrayLike, "batch seq_len"] | None,
    attention_mask_1d: Shaped[ArrayLike, "batch seq_len"],
    tp_size: int,
    *,
    capacity: int | Buckets | None = None,
    label_pad_value: Scalar = 0,
    check: bool = True,
) -> tuple[Array, Array, Array | None, Array, Array]:
    """Pack a batch into one row, with each sequence filled to a multiple of `tp_size`.

    Positions keep counting through a sequence's filler, where the ids hold 0.

    >>> ids = np.array([[0, 0, 5], [6, 7, 8]])
    >>> packed, positions, _, _, offsets = preprocess_packed_seqs(ids, None, ids != 0, 2)
    >>> print(packed, positions, offsets)
    [[5 0 6 7 8 0]] [[0 1 0 1 2 3]] [0 2 6]

    Args:
        input_ids: `(batch, seq_len)`.
        labels: `(batch, seq_len)` in any dtype, or `None`.
        attention_mask_1d: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left,
            on the right or in holes.
        tp_size: the multiple that each sequence is filled to, for tensor parallelism.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total. The
            last two read the mask's values, so they cannot be used under `jit`.
        label_pad_value: what the labels hold on filler. The default is an id that `gather` can
            take. Pass -100 if a loss is to read the packed labels.
        check: stop on a mask that is not 0/1 or does not fit.

    Returns:
        The ids, positions and labels, each `(1, packed length)`, then the lengths `(batch,)` and
        the offsets of the rows `(batch + 1,)`.

    Raises:
        ValueError: if the shapes differ, the mask is not 0/1 or does not fit, or `tp_size` is below
            1.
    """
    align = static_count("tp_size", tp_size)
    mask, request = read_mask("attention_mask_1d", attention_mask_1d, capacity, align, check)
    ids = in_jax_dtype("input_ids", input_ids)
    check_same_shape("input_ids", ids.shape, "attention_mask_1d", mask.shape)
    if labels is None:
        return _preprocess(ids, None, None, mask, request)
    targets = in_jax_dtype("labels", labels)
    check_same_shape("labels", targets.shape, "input_ids", ids.shape)
    fill = fill_for("label_pad_value", label_pad_value, targets.dtype)
    return _preprocess(ids, targets, fill, mask, request)


@on_host_or_jitted("preprocess_packed_seqs", 4)
def _preprocess(
    ids: ArrayT, labels: ArrayT | None, fill: ArrayLike | None, mask: ArrayT, request: Request
) -> tuple[ArrayT, ArrayT, ArrayT | None, ArrayT, ArrayT]:
    layout, planner = make_plan(mask, request)
    return (
        gather_grid(ids, layout.indices)[None],
        planner.aligned_positions[None],
        None if labels is None else gather_grid(labels, layout.indices, fill)[None],
        layout.seqlens,
        layout.cu_seqlens_padded,
    )


def postprocess_packed_seqs(
    output: Shaped[ArrayLike, "1 capacity *features"],
    seqlens_in_batch: Integer[ArrayLike, " batch"],
    cu_seqlens_padded: Integer[ArrayLike, " batch+1"],
    seq_len: int,
    prompt_length: Integer[ArrayLike, "..."] | int | None = None,
    *,
    check: bool = True,
) -> Shaped[Array, "batch seq_len *features"]:
    """Put a packed output back into rows, aligned to the left and padded with zeros.

    >>> postprocess_packed_seqs([[5, 0, 6, 7, 8, 0]], [1, 3], [0, 2, 6], 3)
    Array([[5, 0, 0],
           [6, 7, 8]], dtype=int32)

    Args:
        output: `(1, packed length, ...)`.
        seqlens_in_batch: `(batch,)`, the lengths that `preprocess_packed_seqs` gave.
        cu_seqlens_padded: `(batch + 1,)`, the offsets that it gave.
        seq_len: the width of the result.
        prompt_length: one int, `(batch,)` or `(batch, 1)`. A length p keeps
            `sequence[p - 1 : -1]`, the outputs that predict the response.
        check: stop on those faults in the values. Unchecked, a row that does not hold its prompt
            gives zeros.

    Returns:
        `(batch, seq_len, ...)`.

    Raises:
        ValueError: if the offsets do not fit the lengths or the output, a prompt is shorter than 1
            or longer than its row, or `seq_len` is too small for a row.
    """
    packed = in_jax_dtype("output", output)
    seq_len = static_int("seq_len", seq_len)
    spans = [
        integers("seqlens_in_batch", seqlens_in_batch),
        integers("cu_seqlens_padded", cu_seqlens_padded),
        *([] if prompt_length is None else [integers("prompt_length", prompt_length)]),
    ]
    spans = [array.astype(np.int32) for array in spans]
    prompts = None if prompt_length is None else spans[2]
    shapes = packed.shape, spans[0].shape, spans[1].shape, () if prompts is None else prompts.shape
    core.check_span_shapes(*shapes, seq_len)
    if prompts is not None and prompts.ndim == 2:
        spans[2] = prompts = prompts[:, 0]
    if check:
        verify(functools.partial(core.span_faults, packed.shape[1], seq_len), *spans)
    return _postprocess(packed, [fetched_for(packed, array) for array in spans], seq_len)


@on_host_or_jitted("postprocess_packed_seqs", 2)
def _postprocess(output: ArrayT, spans: list[ArrayT], seq_len: int) -> ArrayT:
    starts, kept = core.kept_spans(*spans)
    xp = namespace(output)
    columns = xp.arange(seq_len, dtype="int32")[None]
    sources = xp.where(columns < kept[:, None], starts[:, None] + columns, output.shape[1])
    return take_rows(output[0], sources.ravel()).reshape(*sources.shape, *output.shape[2:])
