"""Turning what callers pass into arrays, without changing a value."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.runtime.forks import refuse_after_fork

Arrays = tuple[jax.Array, ...]


def as_numbers(name: str, value: object, copy: bool = True) -> AnyArray:
    """`value` as a JAX or NumPy array of numbers, in its own dtype and without a transfer.

    A NumPy array is copied: JAX reads it after the call has returned, when its owner may refill it.
    """
    refuse_after_fork()
    if isinstance(value, jax.Array):
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is a torch tensor that needs gradients. Use torch_bridge.")
    if isinstance(value, list | tuple) and is_traced(*jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value).copy() if copy else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Pad them to one width.") from None
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.60}.")
    if array.dtype == np.float64 and isinstance(value, list | tuple):
        # NumPy reads an empty list, and a mix of signed and very large ints, as floats.
        items = jax.tree.leaves(value)
        if all(isinstance(item, numbers.Integral) for item in items):
            if items:
                raise ValueError(f"{name} holds integers that no 64-bit dtype can hold together.")
            return array.astype(np.int32)
    return array


def in_jax_dtype(name: str, value: object) -> AnyArray:
    """As `as_numbers`, in the dtype that JAX will use. An integer that would change is an error."""
    array = as_numbers(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or is_traced(array):
        return array
    array = np.asarray(array)
    if array.size and np.issubdtype(dtype, np.integer):
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(
                    f"{name} holds {extreme}, which JAX would narrow to another {dtype}. "
                    "Turn on 64-bit types with jax.enable_x64(True)."
                )
    return array.astype(dtype)


def as_array(name: str, value: object) -> jax.Array:
    return jnp.asarray(in_jax_dtype(name, value))


def integers(name: str, value: object) -> AnyArray:
    """As `in_jax_dtype`, for an argument that must have an integer dtype."""
    array = in_jax_dtype(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}.")
    return array


def tree_varying_together(tree: Any) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, vary_together(*arrays))


def vary_together(*arrays: Any) -> list[Any]:
    """Under `shard_map`, let all vary over the same mesh axes, as loops and `custom_vjp` need."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    axes = frozenset().union(*varying)
    return [
        array if own == axes else jax.lax.pcast(array, tuple(axes - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]
