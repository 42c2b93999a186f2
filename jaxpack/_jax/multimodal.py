"""Writing image (or audio) embeddings over placeholder tokens."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Integer, PyTree, Shaped

from jaxpack._core import multimodal as core
from jaxpack._core.arrays import AnyArray, ArrayT, is_number_list, is_traced
from jaxpack._core.checks import Faults
from jaxpack._core.masks import mask_faults
from jaxpack._core.multimodal import ByTokenId, Number, TokenIds
from jaxpack._core.primitives import namespace, true_indices, written
from jaxpack._core.sizes import (
    INT32_MAX,
    check_size,
)
from jaxpack._jax.arrays import as_array, as_numbers, in_jax_dtype, integers
from jaxpack._jax.checks import verify
from jaxpack._jax.explicit import across_shards
from jaxpack._jax.moves import take_rows
from jaxpack._jax.routes import on_host_or_jitted


def flatten_bn(x: ArrayLike | Sequence[ArrayLike], *, concat: bool = False) -> Array | list[Array]:
    """Merge the batch axis and the item axis, as of several images for each sample.

    >>> flatten_bn([np.ones((2, 4)), np.ones((1, 4))], concat=True).shape
    (3, 4)

    Args:
        x: an array `(B, N, ...)`, or a list of `B` arrays `(N_i, ...)`.
        concat: join a list into one array.

    Returns:
        An array `(B * N, ...)`. A list gives a list of all its items, or with `concat` one array.

    Raises:
        ValueError: if an array has fewer than two axes, or there is nothing to concatenate.
    """
    arrays = jax.tree.map(lambda item: as_array("x", item), x, is_leaf=_is_one_array)
    return core.flatten_batches(arrays, concat, jnp.concatenate)


def _is_one_array(node: object) -> bool:
    return is_number_list(node) or not isinstance(node, list | tuple)


def merge_multimodal_embeddings(
    input_ids: Integer[ArrayLike, "*rows tokens"] | None,
    inputs_embeds: Shaped[ArrayLike, "*rows tokens hidden"],
    multimodal_embeddings: PyTree,
    placeholder_token_id: TokenIds | None = None,
    *,
    mask: Shaped[ArrayLike, "*rows tokens"] | None = None,
    num_embeddings: ByTokenId = None,
    offset: ByTokenId = None,
    counts_per_row: ByTokenId = None,
    segment_ids: Integer[ArrayLike, "*rows tokens"] | None = None,
    embedding_segment_ids: ByTokenId = None,
    check: bool = True,
) -> Shaped[Array, "*rows tokens hidden"]:
    """Replace the embeddings of placeholder tokens, in row-major order, padded or packed.

    Under a `jit` that donates `inputs_embeds`, the rows are replaced in place. `num_embeddings`
    and `offset` may be traced.

    >>> ids = np.array([8, 9, 8, 1])
    >>> text = np.full((4, 1), 5)
    >>> merge_multimodal_embeddings(ids, text, {8: [[10], [11]], 9: [[20]]}).ravel()
    Array([10, 20, 11,  5], dtype=int32)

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
        check: stop on a wrong count. Unchecked, spare placeholders keep their text embedding and
            spare embeddings go unused.

    Returns:
        A new array with the shape and dtype of `inputs_embeds`.

    Raises:
        ValueError: if the numbers of embeddings and placeholders differ, or the hidden sizes do.
            Nothing has been written by then.
        TypeError: if neither ids nor a mask say which tokens to replace.
    """
    embeds = in_jax_dtype("inputs_embeds", inputs_embeds)
    ids = None if input_ids is None else in_jax_dtype("input_ids", input_ids)
    chosen = None if mask is None else as_numbers("mask", mask)
    check_size("the number of tokens", math.prod(embeds.shape[:-1]), INT32_MAX // 2)
    options = {
        "num_embeddings": num_embeddings,
        "offset": offset,
        "counts_per_row": counts_per_row,
        "embedding_segment_ids": embedding_segment_ids,
    }
    segments = _integers("segment_ids", segment_ids)
    if check and chosen is not None:
        verify(functools.partial(mask_faults, "mask"), chosen)
    writes: list[_InOrder | _BySegment] = []
    for modality in core.read_modalities(
        multimodal_embeddings, placeholder_token_id, _parts, **options
    ):
        token_ids = _integers("placeholder_token_id", modality.token_ids)
        core.check_merge_shapes(embeds, ids, chosen, modality)
        where = _placeholders(ids, token_ids, chosen)
        if (counts := _integers("counts_per_row", modality.counts_per_row)) is not None:
            core.check_counts_shape(counts, embeds)
        valid = _integers("num_embeddings", modality.num_embeddings)
        skipped = _integers("offset", modality.offset)
        owners = _integers("embedding_segment_ids", modality.embedding_segment_ids)
        shared = where, modality.parts, valid, skipped, counts, check
        if core.is_by_segment(segments, owners, () if valid is None else valid.shape):
            writes.append(_by_segment(*shared, segments, owners))
        else:
            writes.append(_in_order(*shared))
    return across_shards(_overwrite_all, (embeds, writes), 0, kept=embeds.ndim)


class _InOrder(NamedTuple):
    where: AnyArray
    parts: list[AnyArray]
    valid: AnyArray | None
    offset: AnyArray | None


class _BySegment(NamedTuple):
    placeholders: AnyArray
    parts: list[AnyArray]
    owners: AnyArray


def _in_order(
    where: AnyArray,
    parts: list[AnyArray],
    valid: AnyArray | None,
    offset: AnyArray | None,
    counts: AnyArray | None,
    check: bool,
) -> _InOrder:
    shapes = [part.shape for part in parts]
    if offset is not None and offset.ndim:
        raise ValueError(f"offset must be one int, got shape {offset.shape}.")
    if valid is not None:
        valid = valid.reshape(())
        core.check_one_count("num_embeddings", where.shape[:-1], shapes)
    if offset is not None:
        core.check_one_count("offset", where.shape[:-1], shapes)
    if check:

        def faults(found: AnyArray, valid: Number, offset: Number, counts: Number) -> Faults:
            yield from core.count_faults(shapes, found.sum(), valid, offset)
            yield from core.row_faults(found, counts)

        _verify(faults, where.sum(axis=-1, dtype=np.int32), valid, offset, counts)
    return _InOrder(where, parts, valid, offset)


def _by_segment(
    where: AnyArray,
    parts: list[AnyArray],
    valid: AnyArray | None,
    offset: AnyArray | None,
    counts: AnyArray | None,
    check: bool,
    segments: AnyArray | None,
    ids: AnyArray | None,
) -> _BySegment:
    shapes = [part.shape for part in parts]
    size = core.embeddings_per_row(where.shape, shapes, segments, ids, valid, offset)
    xp = jnp if is_traced(where, segments, ids, valid) else np
    where, segments, ids, valid = jax.tree.map(xp.asarray, (where, segments, ids, valid))
    placeholders = core.placeholder_owners(where, segments)
    owners = core.embedding_owners(placeholders, size, ids, valid)
    if check:
        faults = functools.partial(core.segment_faults, has_segments=segments is not None)
        _verify(faults, placeholders, owners, valid)
        if counts is not None:
            _verify(core.row_faults, where.sum(axis=-1, dtype=np.int32), counts)
    return _BySegment(placeholders, parts, owners)


def _parts(embeddings: object) -> list[AnyArray]:
    leaves = jax.tree.leaves(embeddings, _is_one_array)
    return [in_jax_dtype("multimodal_embeddings", leaf) for leaf in leaves]


def _integers(name: str, value: object) -> AnyArray | None:
    return None if value is None else integers(name, value)


def _placeholders(
    ids: AnyArray | None, token_ids: AnyArray | None, mask: AnyArray | None
) -> AnyArray:
    # Concrete inputs stay on the host even inside a trace, where their check needs no callback.
    xp = jnp if is_traced(ids, token_ids, mask) else np
    if token_ids is None:
        return xp.asarray(mask).astype(bool)
    found = xp.isin(xp.asarray(ids), xp.asarray(token_ids))
    return found if mask is None else found & xp.asarray(mask).astype(bool)


def _verify(faults: Callable[..., Faults], *given: ArrayLike | None) -> None:
    """`verify`, for arguments that may be None."""
    arrays, structure = jax.tree.flatten(given)
    verify(lambda *arrays: faults(*jax.tree.unflatten(structure, arrays)), *arrays)


@on_host_or_jitted("merge_multimodal_embeddings")
def _overwrite_all(embeds: ArrayT, writes: PyTree) -> ArrayT:
    for write in writes:
        is_in_order = isinstance(write, _InOrder)
        embeds = _overwrite(embeds, *write) if is_in_order else _overwrite_rows(embeds, *write)
    return embeds


def _overwrite_rows(
    embeds: ArrayT, placeholders: ArrayT, parts: list[ArrayT], owners: ArrayT
) -> ArrayT:
    if not owners.size or not embeds.size:
        return embeds
    shape = (len(owners), -1, embeds.shape[-1])
    xp = namespace(embeds)
    values = xp.concatenate([part.reshape(shape) for part in parts if part.size], axis=1)

    def one_row(row: ArrayT, values: ArrayT, placeholders: ArrayT, owners: ArrayT) -> ArrayT:
        return written(row, core.row_targets(placeholders, owners), values, unique=True)

    rows = embeds.reshape(shape), values.astype(embeds.dtype), placeholders, owners
    if isinstance(embeds, np.ndarray):
        return np.stack(list(map(one_row, *rows))).reshape(embeds.shape)
    return jax.vmap(one_row)(*rows).reshape(embeds.shape)


def _overwrite(
    embeds: ArrayT, where: ArrayT, parts: list[ArrayT], valid: ArrayT | None, offset: ArrayT | None
) -> ArrayT:
    tokens = where.size
    hidden = embeds.shape[-1]
    xp = namespace(embeds)
    pieces = [
        part.reshape(math.prod(part.shape[:-1]), hidden).astype(embeds.dtype)
        for part in parts
        if part.size
    ]
    if not pieces or not tokens:
        return embeds
    rows = xp.concatenate(pieces)
    count = len(rows) if valid is None else valid
    order = xp.arange(min(len(rows), tokens), dtype="int32")
    if offset is None:
        rows = rows[: len(order)]
        sources = order
    else:
        sources = order + offset.astype("int32")
        rows = take_rows(rows, sources)
    # On a CPU, XLA scatters on one thread, but selects on all. Either is right on any platform,
    # and `packed` cannot look into `lax.platform_dependent`.
    is_selected = isinstance(embeds, jax.Array) and jax.default_backend() == "cpu"
    replace: Callable[..., Any] = _selected if is_selected else _scattered
    flat = replace(embeds.reshape(tokens, hidden), rows, where.ravel(), sources < count)
    return flat.reshape(embeds.shape)


def _scattered(embeds: ArrayT, rows: ArrayT, where: ArrayT, is_valid: ArrayT) -> ArrayT:
    """`embeds`, with the valid `rows`, which come first, on the tokens that `where` marks."""
    xp = namespace(embeds)
    tokens = len(embeds)
    targets = true_indices(where, len(rows))
    # Dropped rows get distinct indices past the end: unique indices make the gradient a gather.
    dropped = tokens + xp.arange(len(rows), dtype="int32")
    targets = xp.where(is_valid & (targets < tokens), targets, dropped)
    return written(embeds, targets, rows, unique=True)


@jax.custom_jvp
def _selected(embeds: Array, rows: Array, where: Array, is_valid: Array) -> Array:
    """The same, by a choice for each token. In place, a CPU skips those that it leaves."""
    ranks = jnp.cumsum(where, dtype="int32") - 1
    is_replaced = where & (ranks < is_valid.sum(dtype="int32"))

    def select() -> Array:
        found = rows.at[ranks].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(is_replaced[:, None], found, embeds)

    # The branch also keeps XLA from fusing a reshape into the choice, which would force a copy.
    return lax.cond(is_replaced.any(), select, lambda: embeds)


@_selected.defjvp
def _selected_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """The transpose of the selection would be a scatter of every token."""
    return _selected(*primals), _scattered(*tangents[:2], *primals[2:])
