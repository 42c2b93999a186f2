"""The column functions for tensors: drop-ins for sentence-transformers' own, and a packed one."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.columns import switch as _switch
from jaxpack._core.columns.features import Features, Model, as_columns
from jaxpack._core.columns.forward import embed_sentences, embed_token_columns, embed_tokens
from jaxpack._core.columns.merge import merge
from jaxpack._core.columns.packed import embed_packed
from torch_bridge._ops.packing import pack, plan

_THEIR_MODULE = "sentence_transformers.base.losses.merged_forward"


def merge_feature_batches(
    features_list: Iterable[Features], *, pad_token_id: int = 0
) -> dict[str, Any] | None:
    """Stack columns into one batch, or return None, as `jaxpack.merge_feature_batches` does.

    >>> short = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> long = {"input_ids": torch.tensor([[6, 7]]), "attention_mask": torch.tensor([[1, 1]])}
    >>> merge_feature_batches([short, long], pad_token_id=9)["input_ids"].tolist()
    [[5, 9], [6, 7]]
    """
    return merge(TORCH, as_columns(features_list), pad_token_id)


def chunked_padded_forward(
    model: Model, features: Features, task: str | None = None, mini_batch_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Run `model` on a few rows at a time, as `jaxpack.chunked_padded_forward` does.

    Returns token embeddings `(batch, tokens, dim)` and the model's mask `(batch, tokens)`.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> ids = torch.tensor([[5, 0, 0], [6, 7, 0]])
    >>> features = {"input_ids": ids, "attention_mask": ids > 0}
    >>> chunked_padded_forward(model, features, None, 1)[0].shape
    torch.Size([2, 2, 1])
    """
    return embed_tokens(TORCH, model, features, task, mini_batch_size)


def embed_columns(
    model: Model,
    features_list: Iterable[Features],
    separate_first: bool = True,
    *,
    pad_token_id: int = 0,
) -> list[Tensor]:
    """One `(batch, dim)` embedding for each column, as `jaxpack.embed_columns` gives.

    >>> column = {"input_ids": torch.tensor([[5, 6]])}
    >>> embed_columns(lambda features: features["input_ids"].sum(dim=1), [column] * 3)
    [tensor([11]), tensor([11]), tensor([11])]
    """
    return embed_sentences(TORCH, model, features_list, separate_first, pad_token_id)


def embed_columns_padded(
    model: Model,
    features_list: Iterable[Features],
    mini_batch_size: int | None = None,
    task_default: str | None = None,
    *,
    pad_token_id: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Token embeddings and a bool mask for each column, as `jaxpack.embed_columns_padded` gives.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> short = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> long = {"input_ids": torch.tensor([[6, 7]]), "attention_mask": torch.tensor([[1, 1]])}
    >>> embed_columns_padded(model, [short, long])[1]
    [tensor([[ True, False]]), tensor([[True, True]])]
    """
    return embed_token_columns(
        TORCH, model, features_list, mini_batch_size, task_default, pad_token_id
    )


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
    if "sentence_transformers" in sys.modules:
        from torch_bridge.hf import _sentences

        if _sentences.unwrap(model) is not None:
            return _sentences.embed_packed(model, as_columns(features_list))
    return embed_packed(TORCH, model, features_list, plan, pack)


@contextlib.contextmanager
def column_merging_disabled() -> Iterator[None]:
    """Give every column a forward pass of its own inside this block.

    This is jaxpack's switch. If sentence-transformers is imported, its switch and this one each
    reach the functions of both libraries.

    >>> column = {"input_ids": torch.tensor([[5, 6]])}
    >>> with column_merging_disabled():
    ...     print(merge_feature_batches([column, column]))
    None
    """
    theirs = getattr(sys.modules.get(_THEIR_MODULE), "column_merging_disabled", None)
    with contextlib.ExitStack() as switches:
        switches.enter_context(_switch.column_merging_disabled())
        if theirs not in (None, column_merging_disabled):
            switches.enter_context(theirs())
        yield


class _Torch:
    def is_array(self, value: Any) -> bool:
        return type(value) is Tensor or isinstance(value, Tensor)

    def is_traced(self, value: Any) -> bool:
        return False

    def is_inexact(self, array: Tensor) -> bool:
        dtype = array.dtype
        return dtype.is_floating_point or dtype.is_complex

    def holds(self, array: Tensor, value: int) -> bool:
        if array.dtype == torch.bool or self.is_inexact(array):
            return array.dtype != torch.bool
        limits = torch.iinfo(array.dtype)
        return limits.min <= value <= limits.max

    def equal(self, left: Tensor, right: Tensor) -> bool:
        return left.device == right.device and torch.equal(left, right)

    def to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def to_bool(self, array: Tensor) -> Tensor:
        return array.bool()

    def join(self, arrays: Sequence[Tensor], width: int | None = None, fill: int = 0) -> Tensor:
        if width is None:
            return torch.cat(list(arrays))
        first, shapes, rows = arrays[0], [], 0
        dtype, features = first.dtype, tuple(first.shape)[2:]
        for array in arrays:
            shapes.append(shape := tuple(array.shape))
            rows += shape[0]
            # Autograd would copy the whole gradient once for each write into a shared buffer.
            if array.requires_grad or array.dtype is not dtype or shape[2:] != features:
                return torch.cat([_widen(array, width, fill) for array in arrays])
        if min(shapes, key=itemgetter(1))[1] == width:
            return torch.cat(list(arrays))
        joined = first.new_full((rows, width, *features), fill)
        strides, start = joined.stride(), 0
        for array, shape in zip(arrays, shapes, strict=True):
            joined.as_strided(shape, strides, start).copy_(array)
            start += shape[0] * strides[0]
        return joined

    def split(self, array: Tensor, rows: list[int]) -> list[Tensor]:
        return list(array.split_with_sizes(rows))

    def per_row(self, value: Any, mask: Tensor) -> Tensor:
        return torch.as_tensor(value).to(mask.device).expand(len(mask))

    def for_model(self, features: Features) -> Any:
        return features

    def merging_disabled(self, columns: Sequence[Features]) -> bool:
        theirs = getattr(sys.modules.get(_THEIR_MODULE), "_MERGING_DISABLED", None)
        return _switch.merging_disabled() or (theirs is not None and theirs.get())


def _widen(array: Tensor, width: int, fill: int) -> Tensor:
    if not (missing := width - array.shape[1]):
        return array
    return torch.constant_pad_nd(array, (0, 0) * (array.ndim - 2) + (0, missing), fill)


TORCH = _Torch()
