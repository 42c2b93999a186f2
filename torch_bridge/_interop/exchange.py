"""Handing arrays between PyTorch and JAX through DLPack."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
import torch
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.runtime.forks import refuse_after_fork
from torch_bridge._interop import compat
from torch_bridge._interop.widths import narrowed

_XLA_ALIGNMENT = 16


def to_jax(tree: PyTree, *, allow_host_copy: bool = False) -> PyTree:
    """Turn each tensor into a JAX array of the same dtype, by DLPack. No gradient follows it.

    The array shares the tensor's memory if that is contiguous, not pinned, and aligned to 64 bytes
    (16 on a GPU). So do not write to the tensor while JAX may read it.

    >>> to_jax({"x": torch.ones(2, dtype=torch.bfloat16)})
    {'x': Array([1, 1], dtype=bfloat16)}

    Args:
        tree: a tensor, or any nested container. Other leaves are left as they are.
        allow_host_copy: copy a tensor to the host if it is on a device that JAX lacks.

    Returns:
        The same container, with arrays.

    Raises:
        ValueError: if a tensor is on a device that JAX lacks, and `allow_host_copy` is not set.
            Or if JAX's 64-bit types are off, and it is float64 or holds an integer past 32 bits.
    """
    refuse_after_fork()

    def convert(leaf: object) -> object:
        if isinstance(leaf, Mapping):
            return jax.tree.map(convert, dict(leaf))
        if not isinstance(leaf, Tensor):
            return leaf
        tensor = reachable(leaf, allow_host_copy)
        if not jax.enable_x64.value:
            # The first operation on the array would narrow it, so that must lose nothing.
            narrowed(tensor, "run this and JAX's work under jax.enable_x64(True)")
        with jax.enable_x64(True):
            return share(tensor)

    return jax.tree.map(convert, tree)


def to_torch(tree: PyTree) -> PyTree:
    """Turn each JAX array into a tensor, by DLPack, once JAX has computed it.

    The tensor shares the array's memory: clone it before writing to it if the array is still used.

    >>> to_torch([jnp.arange(3)])
    [tensor([0, 1, 2], dtype=torch.int32)]

    Args:
        tree: an array, or any nested container. Other leaves are left as they are.

    Returns:
        The same container, with tensors.

    Raises:
        TypeError: under `jit`, where an array has no memory yet.
    """
    return jax.tree.map(lambda x: adopt(x) if isinstance(x, jax.Array) else x, tree)


def adopt(array: jax.Array) -> Tensor:
    if isinstance(array, jax.core.Tracer):
        raise TypeError("a traced array has no memory to share. Call to_torch outside jit.")
    array.block_until_ready()
    if len(array.sharding.device_set) > 1:
        array = jax.device_put(array, array.addressable_shards[0].device)
    return torch.from_dlpack(array)


def share(tensor: Tensor) -> jax.Array:
    """Passing the tensor, not a capsule, makes JAX's stream wait for torch's current one."""
    # torch exports a lazily negated tensor with the wrong sign, and refuses a conjugated one.
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # torch exports memory that is pinned, for any accelerator, as CUDA's, which JAX refuses.
    if tensor.is_cpu and tensor.is_pinned():
        tensor = tensor.clone()
    if not compat.is_cuda(tensor):
        return jax.dlpack.from_dlpack(tensor)
    # JAX copies a misaligned buffer on the CPU, but refuses it on a GPU.
    if tensor.data_ptr() % _XLA_ALIGNMENT:
        tensor = tensor.clone()
    # torch exports a tensor only from the current device.
    with torch.cuda.device(tensor.device):
        return jax.dlpack.from_dlpack(tensor)


def check_reachable(tensor: Tensor, allow_host_copy: bool) -> None:
    if not (allow_host_copy or jax_shares(tensor)):
        raise ValueError(
            f"JAX has no backend for a tensor on {tensor.device}. Use plan, pack and unpack, which "
            "leave it there, or pass allow_host_copy=True."
        )


def reachable(tensor: Tensor, allow_host_copy: bool) -> Tensor:
    """The tensor, on a device that JAX has."""
    check_reachable(tensor, allow_host_copy)
    return tensor if jax_shares(tensor) else tensor.cpu()


def jax_shares(tensor: Tensor) -> bool:
    """Whether JAX can work on this tensor's memory."""
    return tensor.is_cpu or (compat.is_cuda(tensor) and _jax_platform() == "gpu")


def only_cpu() -> bool:
    return _jax_platform() == "cpu"


@functools.cache
def _jax_platform() -> str:
    return jax.default_backend()


@functools.cache
def jax_cpu() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def to_host(tensor: Tensor) -> np.ndarray:
    """A mask or other small tensor as a NumPy array; a view, for a tensor on the CPU."""
    if compat.is_inside_torch_func():
        return compat.outside_torch_func(to_host, tensor)
    try:
        return np.from_dlpack((tensor if tensor.is_cpu else tensor.cpu()).resolve_neg())
    except (BufferError, RuntimeError):
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def from_host(array: np.ndarray, like: Tensor) -> Tensor:
    if like.is_cpu:
        return torch.from_numpy(array)
    return upload(array, like.device, non_blocking=compat.is_cuda(like))


def upload(array: np.ndarray, device: torch.device, non_blocking: bool) -> Tensor:
    """`array` on `device`, fit to be saved for a backward pass even if made in inference mode.

    CUDA copies the bytes aside before it returns, so there it is safe not to block.
    """
    if compat.is_inside_torch_func():
        return compat.outside_torch_func(upload, array, device, non_blocking)
    with torch.inference_mode(False):
        return torch.from_numpy(array).to(device, non_blocking=non_blocking)
