"""Checking the tensors and fill values that callers pass."""

import torch
from torch import Tensor

from jaxpack._core.fills import Scalar, checked_fill


def tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        # A copy, since autograd cannot see a later write to a NumPy array that it has saved.
        converted = torch.as_tensor(value).clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, got {value!r:.60} ({error}).") from None
    return converted.long() if isinstance(value, list | tuple) and not value else converted


def integers(name: str, value: object) -> Tensor:
    found = tensor(name, value)
    if found.dtype.is_floating_point or found.dtype.is_complex or found.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got dtype {found.dtype}.")
    return found


def fill_for(name: str, value: Scalar, dtype: torch.dtype) -> Scalar:
    if type(value) is int and value == 0:
        return 0
    if dtype == torch.bool:
        return bool(checked_fill(name, value, dtype, True, 0, 1))
    whole = not (dtype.is_floating_point or dtype.is_complex)
    limits = torch.iinfo(dtype) if whole else torch.finfo(dtype)
    return checked_fill(name, value, dtype, whole, limits.min, limits.max)
