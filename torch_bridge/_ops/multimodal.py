"""Drop-ins for vLLM's multimodal merge."""

import numpy as np
import torch
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core import multimodal as core
from jaxpack._core.arrays import is_number_list
from jaxpack._core.checks import raise_first
from jaxpack._core.multimodal import ByTokenId, Modality, TokenIds
from jaxpack._core.sizes import static_int
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._interop.operators import opaque, unknown_size
from torch_bridge._ops.arrays import integers, tensor
from torch_bridge._ops.moves import take_rows, write_rows
from torch_bridge._ops.planner import planned, real_tokens, uses_jit


def flatten_bn(
    x: Tensor | list[Tensor] | tuple[Tensor, ...], *, concat: bool = False
) -> Tensor | list[Tensor]:
    """Merge the batch axis and the item axis, as of several images for each sample.

    >>> flatten_bn(torch.ones(2, 3, 4)).shape
    torch.Size([6, 4])

    Args:
        x: an array `(B, N, ...)`, or a list of `B` arrays `(N_i, ...)`.
        concat: join a list into one array.

    Returns:
        An array `(B * N, ...)`. A list gives a list of all its items, or with `concat` one array.

    Raises:
        ValueError: if an array has fewer than two axes, or there is nothing to concatenate.
    """
    if isinstance(x, Tensor) and x.ndim > 1:
        return x.flatten(0, 1)
    return core.flatten_batches(x, concat, torch.cat)


def merge_multimodal_embeddings(
    input_ids: Tensor | None,
    inputs_embeds: Tensor,
    multimodal_embeddings: PyTree,
    placeholder_token_id: TokenIds | None = None,
    *,
    mask: Tensor | None = None,
    num_embeddings: ByTokenId = None,
    offset: ByTokenId = None,
    counts_per_row: ByTokenId = None,
    segment_ids: Tensor | None = None,
    embedding_segment_ids: ByTokenId = None,
) -> Tensor:
    """Replace the embeddings of placeholder tokens, in row-major order, padded or packed.

    It writes into `inputs_embeds`.

    >>> ids = torch.tensor([1, 9, 9])
    >>> text = torch.zeros(3, 1)
    >>> merge_multimodal_embeddings(ids, text, torch.tensor([[4.0], [5.0]]), 9).flatten()
    tensor([0., 4., 5.])

    Args:
        input_ids: `(*rows, tokens)`, or `None` if `mask` says which tokens to replace.
        inputs_embeds: `(*rows, tokens, hidden)`, the embeddings of the text.
        multimodal_embeddings: an array `(..., hidden)`, or nested lists and tuples of them. For
            several modalities, a dict of those by placeholder id; `num_embeddings`, `offset`,
            `counts_per_row` and `embedding_segment_ids` are then dicts too.
        placeholder_token_id: an id, or a collection of ids that means any of them.
        mask: `(*rows, tokens)`, 1 on the tokens to replace. Given with ids, a token must match
            both.
        num_embeddings: how many leading rows of a fixed-size array of embeddings are valid. If the
            embeddings are `(*rows, ..., hidden)`, give `(*rows,)`, a count for each row: one
            number is then an error.
        offset: for one chunk of a long prompt, the placeholders in earlier chunks.
        counts_per_row: `(*rows,)`, the placeholders that each row should have. A total can be right
            while one sample's image lands in another sample.
        segment_ids: `(*rows, tokens)`, for a packed batch. Each embedding then goes to a
            placeholder of its own segment and row, and each segment's count is checked.
        embedding_segment_ids: with those, `(*rows, count)`, the segment of each embedding, or of
            each image. 0 marks filler. The embeddings are then `(*rows, count, ..., hidden)`.

    Returns:
        `inputs_embeds` itself.

    Raises:
        ValueError: if the numbers of embeddings and placeholders differ, or the hidden sizes do.
            Nothing has been written by then.
        TypeError: if neither ids nor a mask say which tokens to replace.
    """
    embeds = inputs_embeds
    _check_writable(embeds)
    ids = None if input_ids is None else tensor("input_ids", input_ids)
    mask = None if mask is None else tensor("mask", mask)
    segments = None if segment_ids is None else integers("segment_ids", segment_ids)
    options = {
        "num_embeddings": num_embeddings,
        "offset": offset,
        "counts_per_row": counts_per_row,
        "embedding_segment_ids": embedding_segment_ids,
    }
    writes = [
        _prepare(embeds, ids, mask, segments, modality)
        for modality in core.read_modalities(
            multimodal_embeddings, placeholder_token_id, _parts, **options
        )
    ]
    flat = embeds.flatten(0, -2)
    for targets, rows in writes:
        write_rows(flat, targets, rows)
    if embeds.ndim > 2 and not embeds.is_contiguous():
        embeds.copy_(flat.view(embeds.shape))
    return embeds


def _check_writable(embeds: object) -> None:
    if not isinstance(embeds, Tensor):
        raise TypeError(f"inputs_embeds must be a tensor, got {type(embeds).__name__}.")
    if not embeds.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(embeds.shape, embeds.stride(), strict=True)
    ):
        raise ValueError(
            "inputs_embeds is expanded, so writing one token would change others. Clone it first."
        )


def _parts(embeddings: object) -> list[Tensor]:
    if isinstance(embeddings, Tensor):
        return [embeddings]
    if isinstance(embeddings, list | tuple) and not is_number_list(embeddings):
        return [part for inner in embeddings for part in _parts(inner)]
    return [] if embeddings is None else [tensor("multimodal_embeddings", embeddings)]


def _prepare(
    embeds: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    segments: Tensor | None,
    modality: Modality[Tensor],
) -> tuple[Tensor, Tensor]:
    core.check_merge_shapes(embeds, ids, mask, modality)
    token_ids, parts, valid, offset, counts, owners = modality
    if counts is not None:
        counts = integers("counts_per_row", counts)
        core.check_counts_shape(counts, embeds)
    found = None if token_ids is None or ids is None else _matches(ids, token_ids)
    rows = _joined(parts, embeds)
    if torch.compiler.is_compiling():
        parts = [part.detach() for part in parts]
    if segments is None and owners is None and valid is None and offset is None:
        return _find_placeholders(found, mask, parts, None, None, counts)[0], rows
    shapes = [tuple(part.shape) for part in parts]
    tokens = tuple(embeds.shape[:-1])
    if isinstance(valid, list | tuple | np.ndarray):
        valid = integers("num_embeddings", valid)
    if core.is_by_segment(segments, owners, getattr(valid, "shape", ())):
        owners = None if owners is None else integers("embedding_segment_ids", owners)
        valid = None if valid is None else integers("num_embeddings", valid)
        size = core.embeddings_per_row(tokens, shapes, segments, owners, valid, offset)
        sources, targets = _match_segments(found, mask, segments, owners, valid, counts, size)
        return targets, take_rows(rows, sources)
    if valid is not None:
        valid = static_int("num_embeddings", valid, minimum=None)
        core.check_one_count("num_embeddings", tokens[:-1], shapes)
    if offset is not None:
        offset = static_int("offset", offset, minimum=None)
        core.check_one_count("offset", tokens[:-1], shapes)
    (targets,) = _find_placeholders(found, mask, parts, valid, offset, counts)
    return targets, rows.narrow(0, offset or 0, targets.shape[0])


def _joined(parts: list[Tensor], embeds: Tensor) -> Tensor:
    """`(count, hidden)`, in the dtype and on the device of `embeds`."""
    pieces = [part if part.ndim == 2 else part[None].flatten(0, -2) for part in parts]
    if len(pieces) == 1:
        return pieces[0].to(embeds)
    if not pieces:
        return embeds.new_empty(0, embeds.shape[-1])
    return torch.cat([piece.to(embeds) for piece in pieces])


def _matches(ids: Tensor, token_ids: TokenIds) -> Tensor:
    # A narrow dtype would wrap a large placeholder id around to a small one.
    ids = ids if ids.dtype == torch.int64 else ids.long()
    if type(token_ids) is int:
        return ids == token_ids
    wanted = integers("placeholder_token_id", token_ids).to(ids.device).reshape(-1)
    return (ids[..., None] == wanted).any(-1)


def _target_shapes(found: Tensor | None, mask: Tensor, *_: object) -> list[Tensor]:
    return [(mask if found is None else found).new_empty(unknown_size(), dtype=torch.int64)]


@opaque(
    "find_placeholders",
    "(Tensor? found, Tensor? mask, Tensor[] parts, SymInt? valid, SymInt? offset, Tensor? counts)",
    _target_shapes,
)
def _find_placeholders(
    found: Tensor | None,
    mask: Tensor | None,
    parts: list[Tensor],
    valid: int | None,
    offset: int | None,
    counts: Tensor | None,
) -> list[Tensor]:
    """The flat indices of the tokens both `found` and in the `mask`, if their count is right."""
    chosen = _chosen(found, mask)
    if uses_jit():
        rows = torch.atleast_2d(chosen).flatten(0, -2)
        targets, lengths = planned("mask", rows, ["indices", "seqlens"])
        per_row = None if counts is None else to_host(lengths)
    else:
        real = real_tokens("mask", chosen)
        targets = from_host(real.ravel().nonzero()[0], chosen)
        per_row = None if counts is None else real.sum(-1).ravel()
    raise_first(core.count_faults([part.shape for part in parts], targets.shape[0], valid, offset))
    if per_row is not None and counts is not None:
        raise_first(core.row_faults(per_row, to_host(counts).ravel()))
    return [targets]


def _chosen(found: Tensor | None, mask: Tensor | None) -> Tensor:
    chosen = found if mask is None else mask if found is None else mask * found.to(mask.device)
    assert chosen is not None
    return chosen


def _pair_shapes(found: Tensor | None, mask: Tensor, *_: object) -> list[Tensor]:
    (sources,) = _target_shapes(found, mask)
    return [sources, torch.empty_like(sources)]


@opaque(
    "match_segments",
    "(Tensor? found, Tensor? mask, Tensor? segments, Tensor? owners, Tensor? valid, "
    "Tensor? counts, SymInt size)",
    _pair_shapes,
)
def _match_segments(
    found: Tensor | None,
    mask: Tensor | None,
    segments: Tensor | None,
    owners: Tensor | None,
    valid: Tensor | None,
    counts: Tensor | None,
    size: int,
) -> list[Tensor]:
    """The flat indices of the real embeddings and of their tokens, if each segment's agree."""
    chosen = _chosen(found, mask)
    where = real_tokens("mask", chosen)
    ids, given, limits, expected = (
        None if x is None else to_host(x) for x in (segments, owners, valid, counts)
    )
    placeholders = core.placeholder_owners(where, ids)
    embeddings = core.embedding_owners(placeholders, size, given, limits)
    raise_first(core.segment_faults(placeholders, embeddings, limits, ids is not None))
    raise_first(core.row_faults(where.sum(-1), expected))
    targets = np.zeros(embeddings.shape, np.int64)
    for row, sides in enumerate(zip(placeholders, embeddings, strict=True)):
        targets[row] = core.row_targets(*sides) + row * where.shape[-1]
    sources = np.flatnonzero(embeddings)
    return [from_host(indices, chosen) for indices in (sources, targets.ravel()[sources])]
