"""Whether a wrapped function runs with JAX's 64-bit types, and what that does to its tensors."""

import warnings
from collections.abc import Sequence

import jax
import torch
from torch import Tensor

from torch_bridge._interop.exchange import WIDE_DTYPES

_NARROW_FLOATS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_NARROW_INTS = {torch.int64: torch.int32, torch.uint64: torch.uint32}


class Widths:
    """One wrapped function's `x64`, which its derivatives share."""

    def __init__(self, x64: bool | None) -> None:
        if not isinstance(x64, bool | None):
            raise TypeError(f"x64 must be True, False or None, got {x64!r:.60}.")
        self.x64, self._has_warned = x64, False

    def is_wide(self, tensors: Sequence[Tensor]) -> bool:
        if self.x64 is not None:
            return self.x64
        return any(x.dtype in WIDE_DTYPES for x in tensors) or jax.enable_x64.value

    def with_floats_narrowed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Autograd follows this, so it comes before the call."""
        if self.x64 is not False:
            return tensors
        return [x.to(_NARROW_FLOATS.get(x.dtype, x.dtype)) for x in tensors]

    def with_ints_narrowed(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """This reads values, so it comes inside the call."""
        return list(map(_narrow_ints, tensors)) if self.x64 is False else tensors

    def warn_if_widened(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """For a call that switched 64-bit types on."""
        if self.x64 or self._has_warned or not any(x.dtype in _NARROW_FLOATS for x in outputs):
            return
        floats = {x.dtype for x in inputs if x.is_floating_point() or x.is_complex()}
        if floats and floats.isdisjoint(_NARROW_FLOATS):
            self._has_warned = True
            warnings.warn(
                "a wrapped function gave float64 for narrower floats, because a 64-bit integer "
                "argument switched JAX's 64-bit types on. That changes its random numbers too. "
                "Pass wrap(..., x64=False) to run it as JAX does, or x64=True to keep this.",
                stacklevel=2,
            )


def _narrow_ints(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _NARROW_INTS:
        return tensor
    narrow = tensor.to(_NARROW_INTS[tensor.dtype])
    if not torch.equal(narrow.long(), tensor.long()):
        values = tensor.cpu().numpy()
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} holds "
            f"{values[values != narrow.cpu().numpy()][0]}, which {narrow.dtype} cannot hold. "
            "Wrap the function with x64=True."
        )
    return narrow
