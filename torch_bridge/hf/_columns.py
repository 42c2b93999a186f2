"""`embed_columns_packed`, which takes a `SentenceTransformer` as well as any callable."""

from collections.abc import Iterable

from torch import Tensor

from jaxpack._core.columns.entries import Features, Model, as_columns
from jaxpack._core.columns.packed import embed_packed
from torch_bridge._ops.columns import TORCH
from torch_bridge._ops.packing import pack, plan
from torch_bridge.hf import _sentences


def embed_columns_packed(model: Model, features_list: Iterable[Features]) -> list[Tensor]:
    """One embedding for each sequence, from one pass over only the real tokens of all columns.

    >>> from torch_bridge import segment_pool
    >>> def model(packed):
    ...     ids, count = packed["input_ids"].float(), len(packed["seqlens"])
    ...     return segment_pool(ids, packed["segment_ids"], num_segments=count)
    >>> query = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> text = {"input_ids": torch.tensor([[6, 8, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])}
    >>> embed_columns_packed(model, [query, text])
    [tensor([5.]), tensor([7.])]

    Args:
        model: an unmodified `SentenceTransformer`, or a callable that gets a dict with each
            per-token feature as `(capacity, ...)`, and with `segment_ids`, `positions` and
            `seqlens` in place of the mask. It returns a row for each of the `len(seqlens)`
            sequences.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.

    Returns:
        A list with a `(batch, dim)` tensor for each column.

    Raises:
        ValueError: if a column has no 2-D mask or cannot be packed, or the model does not return a
            row for each sequence.
    """
    if _sentences.unwrap(model) is not None:
        return _sentences.embed_packed(model, as_columns(features_list))
    return embed_packed(TORCH, model, features_list, plan, pack)
