"""What the entries of a feature dict mean, and the array operations that a backend supplies."""

import enum
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np

from jaxpack._core.arrays import ShapedT, is_traced
from jaxpack._core.runtime.warn import warn_once

Features = Mapping[str, Any]
Model = Callable[..., Any]

MASK = "attention_mask"
OFFSETS = "cu_seq_lens_q"
PROMPT_LENGTH = "prompt_length"

_MEDIA = re.compile("pixel|grid|_sizes$|spatial_shapes|aspect_ratio|^(image|video)_position_ids$")
_OTHER_STREAM = re.compile("^decoder_|^input_(features|values)|^feature_attention_mask$")


class ColumnBackend(Protocol[ShapedT]):
    """The few things that differ between JAX arrays and tensors."""

    def is_array(self, value: object) -> TypeGuard[ShapedT]: ...

    def is_inexact(self, array: ShapedT) -> bool: ...

    def holds(self, array: ShapedT, value: int) -> bool:
        """Whether the dtype of `array` can hold `value`."""

    def equal(self, left: ShapedT, right: ShapedT) -> bool:
        """Whether two concrete arrays have the same shape and values."""

    def to_host(self, array: ShapedT) -> np.ndarray:
        """The values of a concrete mask, or of concrete counts."""

    def to_bool(self, array: ShapedT) -> ShapedT: ...

    def join(self, arrays: Sequence[ShapedT], width: int | None = None, fill: int = 0) -> ShapedT:
        """Concatenate rows, after filling axis 1 on the right up to `width`, if that is given."""

    def split(self, array: ShapedT, rows: list[int]) -> Sequence[ShapedT]: ...

    def per_row(self, value: ShapedT | int, mask: ShapedT) -> ShapedT:
        """An int or an array, broadcast to one value for each row of `mask`."""

    def for_model(self, features: Features) -> Features:
        """`features` as the model takes them: the same object, unless an entry must change."""

    def merging_disabled(self, columns: Sequence[Features]) -> bool: ...


class Role(enum.Enum):
    """What a key's name says about the axes of its array."""

    MEDIA = "axis 1 never counts tokens"
    OTHER_STREAM = "axis 1 counts the mask's slots only where there is no text beside it"
    POSITIONS = "may be (axes, batch, seq_len)"
    PAIRS = "may be (batch, ..., seq_len, seq_len)"
    LABELS = "filled with the ignored value"
    PLAIN = "axis 1 counts tokens if it is as wide as the mask"


# A plain dict, because torch.compile warns of functools' caches and then ignores them.
_ROLES: dict[str, Role] = {}


def role(key: str) -> Role:
    return _ROLES.get(key) or _ROLES.setdefault(key, _read_role(str(key)))


def _read_role(key: str) -> Role:
    if _MEDIA.search(key):
        return Role.MEDIA
    if _OTHER_STREAM.search(key):
        return Role.OTHER_STREAM
    if key.endswith(("position_ids", "positions")):
        return Role.POSITIONS
    if key.endswith(("mask", "bias")):
        return Role.PAIRS
    return Role.LABELS if key.endswith("labels") else Role.PLAIN


def token_axis(features: Features, key: str, shape: Sequence[int], width: int | None) -> int | None:
    """The axis of an entry that counts the `width` slots of a row, if one does."""
    if len(shape) < 2:
        return None
    kind = role(key)
    if kind is Role.MEDIA or (kind is Role.OTHER_STREAM and "input_ids" in features):
        return None
    if has_leading_axes(features, key, shape):
        return 2 if shape[2] == width else None
    return 1 if shape[1] == width else None


def has_leading_axes(features: Features, key: str, shape: Sequence[int]) -> bool:
    """Whether an entry holds positions of shape `(axes, batch, seq_len)`."""
    if len(shape) != 3 or role(key) is not Role.POSITIONS:
        return False
    grid = getattr(features.get("input_ids", features.get(MASK)), "shape", None)
    return grid is None or tuple(shape[1:]) == tuple(grid[:2])


def spans_token_pairs(key: str, shape: Sequence[int], width: int | None) -> bool:
    """Whether an entry has two token axes, so that its batch must keep its width."""
    return len(shape) > 2 and shape[-1] == shape[-2] == width and role(key) is Role.PAIRS


def mask_width(backend: ColumnBackend[ShapedT], features: Features) -> int | None:
    """The width of a `(batch, seq_len)` mask, or None if there is no such mask."""
    mask = features.get(MASK)
    return mask.shape[1] if backend.is_array(mask) and mask.ndim == 2 else None


def count_rows(backend: ColumnBackend[ShapedT], features: Features) -> int:
    """The number of sequences in a padded or flattened batch."""
    if OFFSETS in features:
        return len(features[OFFSETS]) - 1
    for key in ("input_ids", MASK, *features):
        value = features.get(key)
        if key != PROMPT_LENGTH and backend.is_array(value) and value.ndim:
            return value.shape[0]
    raise ValueError(
        f"features has no array with a row for each sequence, only the keys {list(features)}. "
        "Give it 'input_ids' or 'attention_mask'."
    )


def as_columns(features_list: Iterable[Features]) -> list[Features]:
    columns = list(features_list)
    for column in columns:
        if type(column) is not dict and not isinstance(column, Mapping):
            raise TypeError(
                f"features_list must hold one dict of features for each column, but holds a "
                f"{type(column).__name__}. For a single column, pass [features]."
            )
    return columns


def same_metadata(backend: ColumnBackend[ShapedT], first: object, other: object) -> bool:
    """Whether two values are known to be equal. Traced ones are only if they are one object."""
    if first is other and (type(first) is str or is_traced(first)):
        return True
    if is_traced(first, other):
        return False
    if backend.is_array(first) or backend.is_array(other):
        return backend.is_array(first) and backend.is_array(other) and backend.equal(first, other)
    try:
        return bool(first == other)
    except (RuntimeError, TypeError, ValueError):
        return False


def log_once(message: str) -> None:
    warn_once(message, logger="jaxpack.columns")
