"""`embed_columns_packed`, which takes a `SentenceTransformer` as well as any callable."""

from collections.abc import Iterable

from torch import Tensor

from jaxpack._core.columns.features import Features, Model, as_columns
from jaxpack._core.columns.packed import embed_packed
from torch_bridge._ops.columns import TORCH
from torch_bridge._ops.packing import pack, plan
from torch_bridge.hf import _sentences


def embed_columns_packed(model: Model, features_list: Iterable[Features]) -> list[Tensor]:
    """One `(batch, dim)` embedding for each column, from one pass over only the real tokens.

    `model` is an unmodified `SentenceTransformer`, or a callable that takes packed features as in
    `jaxpack.embed_columns_packed`.

    >>> from torch_bridge import segment_pool
    >>> def model(packed):
    ...     ids, count = packed["input_ids"].float(), len(packed["seqlens"])
    ...     return segment_pool(ids, packed["segment_ids"], num_segments=count)
    >>> query = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> text = {"input_ids": torch.tensor([[6, 8, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])}
    >>> embed_columns_packed(model, [query, text])
    [tensor([5.]), tensor([7.])]
    """
    if _sentences.unwrap(model) is not None:
        return _sentences.embed_packed(model, as_columns(features_list))
    return embed_packed(TORCH, model, features_list, plan, pack)
