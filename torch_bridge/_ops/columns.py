"""The column functions for tensors: drop-ins for sentence-transformers' own."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.columns import switch
from jaxpack._core.columns.entries import Features, Model, as_columns
from jaxpack._core.columns.forward import Runner
from jaxpack._core.columns.merge import merge
from torch_bridge._interop import compat


def merge_feature_batches(
    features_list: Iterable[Features], *, pad_token_id: int = 0
) -> dict[str, Any] | None:
    """Stack columns of features into one batch, so that one forward pass serves them all.

    Narrow columns are filled on the right: ids with `pad_token_id`, labels with -100, and the rest
    with 0.

    >>> short = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> long = {"input_ids": torch.tensor([[6, 7]]), "attention_mask": torch.tensor([[1, 1]])}
    >>> merge_feature_batches([short, long], pad_token_id=9)["input_ids"].tolist()
    [[5, 9], [6, 7]]

    Args:
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        pad_token_id: the id that fills a narrow column.

    Returns:
        A dict of `(columns * batch, width)` features, one column after another. It is `None` where
        one batch could give other numbers than separate ones, and the reason is logged once if you
        can fix it.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the ids' dtype cannot hold `pad_token_id`.
    """
    return merge(TORCH, as_columns(features_list), pad_token_id)


def chunked_padded_forward(
    model: Model, features: Features, task: str | None = None, mini_batch_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Run `model` on a few rows at a time, each chunk without its trailing padding.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> ids = torch.tensor([[5, 0, 0], [6, 7, 0]])
    >>> features = {"input_ids": ids, "attention_mask": ids > 0}
    >>> chunked_padded_forward(model, features, None, 1)[0].shape
    torch.Size([2, 2, 1])

    Args:
        model: called as `model(features)`, or with `task=` if there is one. It returns a dict with
            `token_embeddings` and `attention_mask`.
        features: a padded, flattened or vision batch.
        task: handed to the model.
        mini_batch_size: the rows of one forward pass, or `None` for all.

    Returns:
        The token embeddings `(batch, tokens, dim)` and the model's mask `(batch, tokens)`, as wide
        as the widest chunk.

    Raises:
        ValueError: if `mini_batch_size` is below 1, or the batch's offsets or image counts are
            wrong.
        TypeError: if the model does not return both entries.
    """
    return Runner(TORCH, model).tokens(features, task, mini_batch_size)


def embed_columns(
    model: Model,
    features_list: Iterable[Features],
    separate_first: bool = True,
    *,
    pad_token_id: int = 0,
) -> list[Tensor]:
    """One embedding for each sequence, from one padded pass where the columns can merge.

    >>> column = {"input_ids": torch.tensor([[5, 6]])}
    >>> embed_columns(lambda features: features["input_ids"].sum(dim=1), [column] * 3)
    [tensor([11]), tensor([11]), tensor([11])]

    Args:
        model: returns `(rows, dim)` embeddings, or a dict with them under `sentence_embedding`.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        separate_first: run the first column, usually a short query, apart from the wide documents.
        pad_token_id: the id that fills a narrow column.

    Returns:
        A list with a `(batch, dim)` array for each column.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the model does not return a row for each sequence.
    """
    return Runner(TORCH, model, pad_token_id).sentences(features_list, separate_first)


def embed_columns_padded(
    model: Model,
    features_list: Iterable[Features],
    mini_batch_size: int | None = None,
    task_default: str | None = None,
    *,
    pad_token_id: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Token embeddings for each column, from merged and chunked padded passes.

    >>> def model(features):
    ...     return {**features, "token_embeddings": features["input_ids"][..., None] / 2}
    >>> short = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    >>> long = {"input_ids": torch.tensor([[6, 7]]), "attention_mask": torch.tensor([[1, 1]])}
    >>> embed_columns_padded(model, [short, long])[1]
    [tensor([[ True, False]]), tensor([[True, True]])]

    Args:
        model: called as `model(features)`, or with `task=` if there is one. It returns a dict with
            `token_embeddings` and `attention_mask`.
        features_list: one dict for each column, such as the query and the documents, with
            `input_ids` and `attention_mask` of shape `(batch, width)` and any other features.
        mini_batch_size: the rows of one forward pass, or `None` for all.
        task_default: the task of a column that has no `task` entry.
        pad_token_id: the id that fills a narrow column.

    Returns:
        Two lists with an entry for each column: the embeddings `(batch, tokens, dim)`, and bool
        masks `(batch, tokens)`.

    Raises:
        TypeError: if a column is not a dict.
        ValueError: if the model does not return a row for each sequence.
    """
    runner = Runner(TORCH, model, pad_token_id)
    return runner.token_columns(features_list, mini_batch_size, task_default)


@contextlib.contextmanager
def column_merging_disabled() -> Iterator[None]:
    """Give every column a forward pass of its own inside this block.

    If sentence-transformers is imported, its switch and this one each reach the functions of both
    libraries.

    >>> column = {"input_ids": torch.tensor([[5, 6]])}
    >>> with column_merging_disabled():
    ...     print(merge_feature_batches([column, column]))
    None

    Returns:
        A context manager. Blocks nest, and reach no other thread or task.
    """
    theirs = compat.their_column_switch()
    with contextlib.ExitStack() as switches:
        switches.enter_context(switch.column_merging_disabled())
        if theirs is not None and theirs is not column_merging_disabled:
            switches.enter_context(theirs())
        yield


class _Torch:
    def is_array(self, value: object) -> TypeGuard[Tensor]:
        return isinstance(value, Tensor)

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
        return torch.cat(
            [array if width is None else _widen(array, width, fill) for array in arrays]
        )

    def split(self, array: Tensor, rows: list[int]) -> list[Tensor]:
        return list(array.split_with_sizes(rows))

    def per_row(self, value: Tensor | int, mask: Tensor) -> Tensor:
        return torch.as_tensor(value).to(mask.device).expand(len(mask))

    def for_model(self, features: Features) -> Features:
        return features

    def merging_disabled(self, columns: Sequence[Features]) -> bool:
        return switch.merging_disabled() or compat.their_column_switch_is_on()


def _widen(array: Tensor, width: int, fill: int) -> Tensor:
    if not (missing := width - array.shape[1]):
        return array
    return torch.constant_pad_nd(array, (0, 0) * (array.ndim - 2) + (0, missing), fill)


TORCH = _Torch()
