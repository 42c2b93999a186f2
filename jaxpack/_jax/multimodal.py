"""Writing image (or audio) embeddings over placeholder tokens."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, Shaped

from jaxpack._core.masks import mask_faults
from jaxpack._core.multimodal import (
    Modality,
    check_counts_shape,
    check_merge_shapes,
    count_faults,
    flatten_batches,
    read_modalities,
)
from jaxpack._core.primitives import true_indices
from jaxpack._core.sizes import refuse_past_int32
from jaxpack._jax.arrays import as_array, exact, integers, is_number_list, is_traced, readable
from jaxpack._jax.checks import Faults, verify
from jaxpack._jax.packing import take_rows


def flatten_bn(x: Any, *, concat: bool = False) -> Any:
    """Merge the batch and item axes: `(B, N, ...)` becomes `(B * N, ...)`.

    A list of `B` arrays becomes a list of their items, or one array with `concat=True`.

    >>> flatten_bn([np.ones((2, 4)), np.ones((1, 4))], concat=True).shape
    (3, 4)
    """
    if isinstance(x, list | tuple) and not is_number_list(x):
        x = jax.tree.map(lambda item: as_array("x", item), x, is_leaf=is_number_list)
    else:
        x = as_array("x", x)
    return flatten_batches(x, concat, jnp.concatenate)


def merge_multimodal_embeddings(
    input_ids: Int[ArrayLike, "*rows tokens"] | None,
    inputs_embeds: Shaped[ArrayLike, "*rows tokens hidden"],
    multimodal_embeddings: PyTree,
    placeholder_token_id: ArrayLike | Collection[int] | None = None,
    *,
    mask: Shaped[ArrayLike, "*rows tokens"] | None = None,
    num_embeddings: Any = None,
    offset: Any = None,
    counts_per_row: Any = None,
    check: bool = True,
) -> Shaped[Array, "*rows tokens hidden"]:
    """Replace the embeddings of placeholder tokens, in row-major order, padded or packed.

    Under a `jit` that donates `inputs_embeds`, only the replaced rows are written.

    >>> ids, text = np.array([8, 9, 8, 1]), np.full((4, 1), 5)
    >>> merge_multimodal_embeddings(ids, text, {8: [[10], [11]], 9: [[20]]}).ravel()
    Array([10, 20, 11,  5], dtype=int32)

    Args:
        multimodal_embeddings: an array `(..., hidden)`, or nested lists and tuples of them. For
            several modalities, a dict of those by placeholder id; `num_embeddings`, `offset` and
            `counts_per_row` are then dicts too.
        placeholder_token_id: an id, or a collection of ids that means any of them.
        mask: 1 on the tokens to replace. Given with ids, a token must match both.
        num_embeddings: how many leading rows of a bucketed array are valid. May be traced.
        offset: for one chunk of a long prompt, the placeholders in earlier chunks. May be traced.
        counts_per_row: the placeholders that each row should have. A total can be right while one
            sample's image lands in another sample.
        check: stop on a wrong count. Unchecked, spare placeholders keep their text embedding and
            spare embeddings go unused.
    """
    embeds = exact("inputs_embeds", inputs_embeds)
    ids = None if input_ids is None else exact("input_ids", input_ids)
    chosen = None if mask is None else readable("mask", mask)
    refuse_past_int32("inputs_embeds", 2 * math.prod(embeds.shape[:-1]))
    options = {"num_embeddings": num_embeddings, "offset": offset, "counts_per_row": counts_per_row}
    modalities = read_modalities(multimodal_embeddings, placeholder_token_id, options, _parts)
    writes = []
    for modality in map(_with_arrays, modalities):
        check_merge_shapes(embeds, ids, chosen, modality)
        if modality.counts_per_row is not None:
            check_counts_shape(modality.counts_per_row, embeds)
        is_placeholder = _placeholders(ids, modality.token_ids, chosen)
        if check:
            _verify(is_placeholder, chosen, modality)
        writes.append((is_placeholder, modality.parts, modality.num_embeddings, modality.offset))
    for write in writes:
        embeds = _overwrite(embeds, *write)
    return jnp.asarray(embeds)


def _parts(embeddings: Any) -> list[Any]:
    leaves = jax.tree.leaves(
        embeddings, lambda node: is_number_list(node) or not isinstance(node, list | tuple)
    )
    return [exact("multimodal_embeddings", leaf) for leaf in leaves]


def _with_arrays(modality: Modality) -> Modality:
    arrays = {}
    for field in ("token_ids", "num_embeddings", "offset", "counts_per_row"):
        if (value := getattr(modality, field)) is not None:
            name = "placeholder_token_id" if field == "token_ids" else field
            arrays[field] = integers(name, value)
            if field in ("num_embeddings", "offset") and arrays[field].ndim:
                raise ValueError(f"{name} must be one int, got shape {arrays[field].shape}.")
    return modality._replace(**arrays)


def _placeholders(ids: Any, token_ids: Any, mask: Any) -> Any:
    # Concrete inputs stay on the host even inside a trace, where their check needs no callback.
    xp: Any = jnp if is_traced(ids, token_ids, mask) else np
    if token_ids is None:
        return xp.asarray(mask).astype(bool)
    found = xp.isin(xp.asarray(ids), xp.asarray(token_ids))
    return found if mask is None else found & xp.asarray(mask).astype(bool)


def _verify(is_placeholder: Any, mask: Any, modality: Modality) -> None:
    shapes = [part.shape for part in modality.parts]
    found = is_placeholder.sum(axis=-1, dtype=np.int32)
    given = (mask, found, modality.num_embeddings, modality.offset, modality.counts_per_row)
    arrays, structure = jax.tree.flatten(given)

    def faults(*arrays: Any) -> Faults:
        mask, *counts = jax.tree.unflatten(structure, arrays)
        if mask is not None:
            yield from mask_faults("mask", mask)
        yield from count_faults(shapes, *counts)

    verify(faults, *arrays)


@jax.jit
def _overwrite(
    embeds: Array, is_placeholder: Array, parts: list[Array], valid: Any, offset: Any
) -> Array:
    tokens, hidden = is_placeholder.size, embeds.shape[-1]
    pieces = [
        part.reshape(math.prod(part.shape[:-1]), hidden).astype(embeds.dtype)
        for part in parts
        if part.size
    ]
    if not pieces:
        return embeds
    rows = jnp.concatenate(pieces)
    valid = len(rows) if valid is None else valid
    order = jnp.arange(min(len(rows), tokens), dtype=jnp.int32)
    if offset is None:
        rows, sources = rows[: len(order)], order
    else:
        sources = order + offset.astype(jnp.int32)
        rows = take_rows(rows, sources, jnp.zeros((), rows.dtype))
    targets = true_indices(is_placeholder, len(order))
    # Dropped rows get distinct indices past the end: unique indices make the gradient a gather.
    targets = jnp.where((sources < valid) & (targets < tokens), targets, tokens + order)
    flat = embeds.reshape(tokens, hidden).at[targets]
    written = flat.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
    return written.reshape(embeds.shape)
