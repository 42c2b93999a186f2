"""Writing image (or audio) embeddings over placeholder tokens."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Integer, PyTree, Shaped

from jaxpack._core import multimodal as core
from jaxpack._core.arrays import AnyArray, ArrayT, Shape, is_number_list, is_traced
from jaxpack._core.checks import Faults
from jaxpack._core.masks import mask_faults
from jaxpack._core.multimodal import ByTokenId, TokenIds
from jaxpack._core.primitives import namespace, true_indices, written
from jaxpack._core.sizes import refuse_past_int32
from jaxpack._jax.arrays import as_array, as_numbers, in_jax_dtype, integers
from jaxpack._jax.checks import verify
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
    check: bool = True,
) -> Shaped[Array, "*rows tokens hidden"]:
    """Replace the embeddings of placeholder tokens, in row-major order, padded or packed.

    Under a `jit` that donates `inputs_embeds`, only the replaced rows are written. `num_embeddings`
    and `offset` may be traced.

    >>> ids, text = np.array([8, 9, 8, 1]), np.full((4, 1), 5)
    >>> merge_multimodal_embeddings(ids, text, {8: [[10], [11]], 9: [[20]]}).ravel()
    Array([10, 20, 11,  5], dtype=int32)

    Args:
        input_ids: `(*rows, tokens)`, or `None` if `mask` says which tokens to replace.
        inputs_embeds: `(*rows, tokens, hidden)`, the embeddings of the text.
        multimodal_embeddings: an array `(..., hidden)`, or nested lists and tuples of them. For
            several modalities, a dict of those by placeholder id; `num_embeddings`, `offset` and
            `counts_per_row` are then dicts too.
        placeholder_token_id: an id, or a collection of ids that means any of them.
        mask: `(*rows, tokens)`, 1 on the tokens to replace. Given with ids, a token must match
            both.
        num_embeddings: how many leading rows of a fixed-size array of embeddings are valid.
        offset: for one chunk of a long prompt, the placeholders in earlier chunks.
        counts_per_row: `(*rows,)`, the placeholders that each row should have. A total can be right
            while one sample's image lands in another sample.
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
    refuse_past_int32("inputs_embeds", 2 * math.prod(embeds.shape[:-1]))
    options = {"num_embeddings": num_embeddings, "offset": offset, "counts_per_row": counts_per_row}
    writes = []
    for modality in core.read_modalities(
        multimodal_embeddings, placeholder_token_id, _parts, **options
    ):
        token_ids = _integers("placeholder_token_id", modality.token_ids)
        valid = _integers("num_embeddings", modality.num_embeddings, is_scalar=True)
        skipped = _integers("offset", modality.offset, is_scalar=True)
        counts = _integers("counts_per_row", modality.counts_per_row)
        core.check_merge_shapes(embeds, ids, chosen, modality)
        if counts is not None:
            core.check_counts_shape(counts, embeds)
        is_placeholder = _placeholders(ids, token_ids, chosen)
        if check:
            found = is_placeholder.sum(axis=-1, dtype=np.int32)
            _verify([part.shape for part in modality.parts], chosen, found, valid, skipped, counts)
        writes.append((is_placeholder, modality.parts, valid, skipped))
    return _overwrite_all(embeds, writes)


def _parts(embeddings: object) -> list[AnyArray]:
    leaves = jax.tree.leaves(embeddings, _is_one_array)
    return [in_jax_dtype("multimodal_embeddings", leaf) for leaf in leaves]


def _integers(name: str, value: object, is_scalar: bool = False) -> AnyArray | None:
    array = None if value is None else integers(name, value)
    if is_scalar and array is not None and array.ndim:
        raise ValueError(f"{name} must be one int, got shape {array.shape}.")
    return array


def _placeholders(
    ids: AnyArray | None, token_ids: AnyArray | None, mask: AnyArray | None
) -> AnyArray:
    # Concrete inputs stay on the host even inside a trace, where their check needs no callback.
    xp = jnp if is_traced(ids, token_ids, mask) else np
    if token_ids is None:
        return xp.asarray(mask).astype(bool)
    found = xp.isin(xp.asarray(ids), xp.asarray(token_ids))
    return found if mask is None else found & xp.asarray(mask).astype(bool)


def _verify(shapes: list[Shape], *given: ArrayLike | None) -> None:
    """`given` is the mask, and then the arguments of `count_faults`."""
    arrays, structure = jax.tree.flatten(given)

    def faults(*arrays: ArrayLike) -> Faults:
        mask, *counts = jax.tree.unflatten(structure, arrays)
        if mask is not None:
            yield from mask_faults("mask", mask)
        yield from core.count_faults(shapes, *counts)

    verify(faults, *arrays)


@on_host_or_jitted("merge_multimodal_embeddings")
def _overwrite_all(embeds: ArrayT, writes: PyTree) -> ArrayT:
    for write in writes:
        embeds = _overwrite(embeds, *write)
    return embeds


def _overwrite(
    embeds: ArrayT, where: ArrayT, parts: list[ArrayT], valid: ArrayT | None, offset: ArrayT | None
) -> ArrayT:
    tokens, hidden, xp = where.size, embeds.shape[-1], namespace(embeds)
    pieces = [
        part.reshape(math.prod(part.shape[:-1]), hidden).astype(embeds.dtype)
        for part in parts
        if part.size
    ]
    if not pieces:
        return embeds
    rows = xp.concatenate(pieces)
    count = len(rows) if valid is None else valid
    order = xp.arange(min(len(rows), tokens), dtype="int32")
    if offset is None:
        rows, sources = rows[: len(order)], order
    else:
        sources = order + offset.astype("int32")
        rows = take_rows(rows, sources)
    targets = true_indices(where, len(order))
    # Dropped rows get distinct indices past the end: unique indices make the gradient a gather.
    targets = xp.where((sources < count) & (targets < tokens), targets, tokens + order)
    return written(embeds.reshape(tokens, hidden), targets, rows, unique=True).reshape(embeds.shape)
