"""The value that filler and padding hold, for each leaf of a tree."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Scalar = bool | int | float
Fill = Scalar | Mapping[Any, Scalar]

IGNORED_LABEL = -100
# transformers' names for what a loss reads, and those that its collators rename to `labels`.
_LOSS_KEYS = ("labels", "shift_labels")
_CLASS_KEYS = ("label", "label_ids")


def fill_of(
    keys: Sequence[object],
    fill: Fill | None,
    entry: Sequence[int] = (),
    classes: Collection[object] = (),
) -> Scalar:
    """The fill of the array under these keys, outermost first. The innermost that has one wins.

    Labels get -100 unless a dict names them, since any other number may be a real token or class.
    `classes` are more keys like `label`. Those count only if `entry`, the shape of one entry, holds
    one number: in a vector, such as a one-hot one, zeros already name no class.
    """
    by_key = fill if isinstance(fill, Mapping) else {}
    is_number = all(size == 1 for size in entry)
    for key in reversed(keys):
        if key in by_key:
            return by_key[key]
        if key in _LOSS_KEYS or (is_number and (key in _CLASS_KEYS or key in classes)):
            return IGNORED_LABEL
    return 0 if fill is None or isinstance(fill, Mapping) else fill


def keys_by_leaf(fill: Fill | None, paths: Sequence[Sequence[object]]) -> list[list[object]]:
    """The keys above each leaf of a pytree, among which must be all that `fill` names."""
    keys = [[key for step in path for key in _key_of(step)] for path in paths]
    known = {key for path in keys for key in path}
    for key in fill if isinstance(fill, Mapping) else ():
        if key not in known:
            raise ValueError(
                f"fill has the key {key!r}, but the tree's keys are {sorted(known, key=str)}."
            )
    return keys


def _key_of(step: object) -> list[object]:
    """A dict's key, or the field of a named tuple or a dataclass. A list's item has none."""
    if hasattr(step, "key"):
        return [step.key]
    return [step.name] if hasattr(step, "name") else []


def checked_fill(name: str, value: Scalar, dtype: object, whole: bool, *limits: float) -> Scalar:
    """`value` as a Python number, if a dtype that lies within these two `limits` can hold it."""
    if not isinstance(value, bool | int | float):
        if isinstance(value, jax.core.Tracer) or getattr(value, "shape", None) != ():
            raise TypeError(
                f"{name} must be a number, got {value!r:.60}. Under jit, make it a static argument."
            )
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{name} needs a gradient, which a fill does not get. Pass a number.")
        value = value.item()
    finite = not isinstance(value, float) or math.isfinite(value)
    if (finite and not limits[0] <= value <= limits[1]) or (
        whole and not (finite and value == int(value))
    ):
        raise ValueError(
            f"{name} is {value}, which {dtype} cannot hold. Choose another value or dtype."
        )
    return int(value) if whole else value


def fill_for(name: str, value: Scalar, dtype: DTypeLike) -> np.ndarray:
    """`value` as a scalar of a JAX dtype."""
    whole = not jnp.issubdtype(dtype, jnp.inexact)
    if dtype == np.bool_:
        low = 0.0
        high = 1.0
    elif whole:
        low = jnp.iinfo(dtype).min
        high = jnp.iinfo(dtype).max
    else:
        low = float(jnp.finfo(dtype).min)
        high = float(jnp.finfo(dtype).max)
    return np.asarray(checked_fill(name, value, dtype, whole, low, high), dtype)
