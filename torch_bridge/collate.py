"""A `DataLoader` collator that packs examples into one row. It never starts JAX."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.segments import ids_from_offsets, ranks
from jaxpack._core.sizes import refuse_past_int32, static_int
from torch_bridge.hf._entry import install, kinds_of
from torch_bridge.hf._inputs import MEDIA, ROW, TOKEN_TYPES
from torch_bridge.hf._layers import parameters
from torch_bridge.hf._media import join_media
from torch_bridge.hf._models import packable, refuse_long_positions

__all__ = ["FlatteningCollator"]

_READ = frozenset({"input_ids", "labels", "attention_mask"})


class FlatteningCollator:
    """Pack examples for a causal language model, like `DataCollatorWithFlattening`.

    >>> collate = FlatteningCollator(capacity=jaxpack.Buckets([6, 12]))
    >>> batch = collate([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    >>> batch["labels"]
    tensor([[-100,    2,    3, -100,    5, -100]])
    >>> batch["position_ids"]
    tensor([[0, 1, 2, 0, 1, 0]])

    Args:
        model: give it whenever you can. The collator then adds the keys that make `model(**batch)`
            attend within each sequence, skip the rest and build no cache, and it carries the
            examples' images and token types. Without it the keys are transformers' own, and as
            there, the sequences see each other unless the model runs with `use_cache=False`, which
            `Trainer` sets.
        capacity: an int or `Buckets`. The row is filled up to it, in extra segments that have no
            labels.
        pad_token_id: the id of that filler.
        return_position_ids: add `position_ids`, which start again at each sequence.
        return_flash_attn_kwargs: add flash-attn's offsets and longest length.
        return_seq_idx: add `seq_idx`, the number of each token's sequence.
        separator_id: the label of each sequence's first token.
        position_ids_start: the first position of each sequence.
        return_tensors: `"pt"` for tensors, or `"np"` for NumPy arrays.

    Raises:
        ValueError: if `model` is not exact when packed, or is given with options that would change
            its loss.
    """

    def __init__(
        self,
        *,
        model: torch.nn.Module | None = None,
        capacity: int | Buckets | None = None,
        pad_token_id: int = 0,
        return_position_ids: bool = True,
        return_flash_attn_kwargs: bool = False,
        return_seq_idx: bool = False,
        separator_id: int = IGNORED_LABEL,
        position_ids_start: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        if return_tensors not in ("pt", "np"):
            raise ValueError(f"return_tensors must be 'pt' or 'np', got {return_tensors!r}.")
        if capacity is not None and not isinstance(capacity, Buckets):
            capacity = Buckets([static_int("capacity", capacity, minimum=1)])
        self._buckets = capacity
        self._pad_token_id = static_int("pad_token_id", pad_token_id)
        self._separator_id = static_int("separator_id", separator_id, minimum=None)
        self._first_position = static_int("position_ids_start", position_ids_start)
        self._with_positions = return_position_ids
        self._with_offsets = return_flash_attn_kwargs
        self._with_seq_idx = return_seq_idx
        self._as_tensors = return_tensors == "pt"
        self._for_model = model is not None
        self._carried: list[str] = []
        self._max_positions = None if model is None else self._prepare_for(model)

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pack examples into one row.

        Args:
            features: dicts with `input_ids`, and perhaps `labels` and an `attention_mask`, whose
                padding is removed. With `model`, also what its processor gives for their images.

        Returns:
            A batch whose `input_ids`, `labels` and `position_ids` are int64, of shape `(1,
            tokens)`.

        Raises:
            ValueError: if an example is malformed, all are empty, or they do not fit the capacity.
        """
        columns = _read(features, self._carried)
        lengths = [len(sequence) for sequence in columns["input_ids"]]
        total, longest = sum(lengths), max(lengths)
        capacity = total if self._buckets is None else self._buckets.size_for(total)
        refuse_past_int32("the batch", capacity)
        # No segment of filler outgrows the longest sequence, so its positions fit the model.
        whole, rest = divmod(capacity - total, longest)
        offsets = int32_offsets(np.array(lengths + [longest] * whole + [rest] * bool(rest)))
        segment_ids = ids_from_offsets(offsets, capacity)[None]

        fills = {"input_ids": self._pad_token_id, "labels": IGNORED_LABEL}
        batch: dict[str, Any] = {
            name: _join(values, capacity, fills.get(name, 0)) for name, values in columns.items()
        }
        batch["labels"][0, offsets[: len(lengths)]] = self._separator_id
        if self._with_positions:
            batch["position_ids"] = ranks(segment_ids).astype(np.int64) + self._first_position
        if self._with_seq_idx:
            batch["seq_idx"] = segment_ids - 1
        if self._with_offsets:
            batch.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets.copy())
        if self._as_tensors:
            batch = {name: torch.from_numpy(value) for name, value in batch.items()}
        if self._with_offsets:
            batch.update(max_length_q=longest, max_length_k=longest)
        if self._for_model:
            refuse_long_positions(self._max_positions, longest)
            if "transformers" in sys.modules:
                # This may be a copy of the collator, in another process that trains.
                install()
            real = torch.arange(capacity)[None] < total
            batch[ROW] = real * torch.from_numpy(segment_ids)
            batch["attention_mask"] = real.long()
            batch.update(join_media(features, self._carried))
        return batch

    def _prepare_for(self, model: torch.nn.Module) -> int | None:
        """Check the model and return its limit of positions. Workers never get the model itself."""
        target = packable(model)
        target.refuse_unless_language_model("Pad the batches, and call hf.enable_packing(model).")
        usual = self._with_positions and self._as_tensors and not self._first_position
        if not usual or self._separator_id != IGNORED_LABEL:
            raise ValueError(
                "with a model, return_position_ids, position_ids_start, separator_id and "
                "return_tensors must keep their defaults, or the loss would change. Leave them out."
            )
        install(kinds_of(target))
        self._carried = [x for x in parameters(target.model) if MEDIA.search(x) or x in TOKEN_TYPES]
        return target.max_positions


def _read(features: Sequence[Mapping[str, Any]], carried: list[str]) -> dict[str, list[np.ndarray]]:
    """The ids, labels and token types of each example that has tokens."""
    columns: dict[str, list[np.ndarray]] = {"input_ids": [], "labels": []}
    types = (name for name in TOKEN_TYPES if name in carried)
    columns |= {name: [] for name in types if any(name in example for example in features)}
    unread, labelled = set[str](), None
    for index, example in enumerate(features):
        if not isinstance(example, Mapping) or "input_ids" not in example:
            raise ValueError(f"example {index} is not a dict with input_ids. Tokenize it first.")
        unread.update(example.keys() - _READ)
        ids = labels = _column(example, "input_ids", index)
        if not len(ids):
            continue
        labelled = "labels" in example if labelled is None else labelled
        if ("labels" in example) != labelled:
            raise ValueError(
                f"example {index} {'lacks' if labelled else 'has'} labels, unlike those before it. "
                "Give labels to all or none."
            )
        if labelled:
            labels = _column(example, "labels", index, len(ids))
        own = {"input_ids": ids, "labels": labels}
        for name in columns.keys() - own.keys():
            own[name] = _column(example, name, index, len(ids)) if name in example else 0 * ids
        if "attention_mask" in example and (real := _real(example, index, len(ids))) is not None:
            own = {name: values[real] for name, values in own.items()}
        if len(own["input_ids"]):
            for name, values in own.items():
                columns[name].append(values)
    if not columns["input_ids"]:
        raise ValueError("every example of the batch is empty. Filter out the empty examples.")
    if unread := unread.difference(carried):
        warnings.warn(
            f"FlatteningCollator leaves {sorted(unread)} out of the batch. Remove these columns, "
            "or fold them into labels.",
            stacklevel=3,
        )
    return columns


def _real(example: Mapping[str, Any], index: int, length: int) -> np.ndarray | None:
    """Which tokens the example's mask calls real, or None if all are."""
    mask = example["attention_mask"]
    if isinstance(mask, list) and len(mask) == length == mask.count(1):
        return None
    mask = _column(example, "attention_mask", index, length)
    real = mask == 1
    if np.count_nonzero(mask) != np.count_nonzero(real):
        raise ValueError(
            f"attention_mask of example {index} holds values other than 0 and 1. "
            "If they are segment ids, make each segment an example."
        )
    return real


def _column(
    example: Mapping[str, Any], name: str, index: int, length: int | None = None
) -> np.ndarray:
    value = example[name]
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    kinds = "biuf" if name == "attention_mask" else "iu"
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ValueError(
            f"{name} of example {index} must be a flat list of integers, got {array.dtype} of "
            f"shape {array.shape}. Give one value for each token."
        )
    if length is not None and len(array) != length:
        raise ValueError(
            f"{name} of example {index} has {len(array)} values, but its input_ids has {length}. "
            "Give one value for each token."
        )
    return array


def _join(sequences: list[np.ndarray], capacity: int, fill: int) -> np.ndarray:
    row = np.empty((1, capacity), np.int64)
    total = sum(map(len, sequences))
    np.concatenate(sequences, out=row[0, :total])
    row[0, total:] = fill
    return row
