"""The types of arrays, and telling them apart."""

import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
AnyArray = np.ndarray | jax.Array
ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)
"""The index arithmetic runs on either kind, and gives back the kind that it got."""
ArrayOrTensorT = TypeVar("ArrayOrTensorT", np.ndarray, jax.Array, "torch.Tensor")


@runtime_checkable
class HasShape(Protocol):
    """An array of any library, for code that checks or plans and moves no values."""

    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...


ShapedT = TypeVar("ShapedT", bound=HasShape)


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def as_dicts(leaves: Iterable[object]) -> list[object]:
    """Make a dict of each mapping that a registry took for a leaf, such as a `BatchEncoding`."""
    return [dict(leaf) if isinstance(leaf, Mapping) else leaf for leaf in leaves]


def is_number_list(value: object) -> bool:
    """A nested list of Python numbers is one array, where any other list is a container."""
    return isinstance(value, list) and bool(value) and all(map(_is_numbers, value))


def _is_numbers(item: object) -> bool:
    if isinstance(item, list):
        return all(map(_is_numbers, item))
    return isinstance(item, numbers.Number | np.generic)
