"""64-bit tensors, which JAX would narrow without a word while its 64-bit types are off."""

import torch
from torch import Tensor

_WIDE_FLOATS = (torch.float64, torch.complex128)
_NARROW_INTS = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def narrowed(tensor: Tensor, remedy: str) -> Tensor:
    """The same values in at most 32 bits, or an error that ends with `remedy`."""
    if tensor.dtype in _WIDE_FLOATS:
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} is {tensor.dtype}, which JAX would round to "
            f"32 bits. Convert it yourself, or {remedy}."
        )
    if tensor.dtype not in _NARROW_INTS:
        return tensor
    narrow = tensor.to(_NARROW_INTS[tensor.dtype])
    if not torch.equal(narrow.long(), tensor.long()):
        values = tensor.cpu().numpy()
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} holds "
            f"{values[values != narrow.cpu().numpy()][0]}, which {narrow.dtype} cannot hold. "
            f"To keep 64 bits, {remedy}."
        )
    return narrow
