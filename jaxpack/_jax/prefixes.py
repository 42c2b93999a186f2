"""`plan_shared`: from token ids and a mask to a `SharedLayout`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Integer, Shaped

from jaxpack._core import masks, prefixes
from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import Faults, check_same_shape
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._jax.arrays import as_numbers, integers
from jaxpack._jax.checks import verify
from jaxpack._jax.routes import jitted


def plan_shared(
    input_ids: Integer[ArrayLike, "batch seq_len"],
    mask: Shaped[ArrayLike, "batch seq_len"],
    *,
    capacity: int | Buckets | None = None,
    check: bool = True,
) -> SharedLayout[jax.Array]:
    """Plan a buffer in which rows that begin with the same tokens hold that beginning once.

    The rows may come in any order, and may fork again after a fork. A causal model then gives each
    row the values that it would get alone, as long as equal ids are equal inputs.

    >>> ids = np.array([[5, 6, 7], [9, 0, 0], [0, 5, 8]])
    >>> layout = plan_shared(ids, ids != 0)
    >>> jaxpack.pack(ids, layout), layout.positions
    (Array([5, 6, 7, 8, 9], dtype=int32), Array([0, 1, 2, 1, 0], dtype=int32))

    Args:
        input_ids: `(batch, seq_len)` integers. What padding holds does not matter.
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total. The
            last two read the values, so they cannot be used under `jit`.
        check: stop on a mask that is not 0/1, or a batch that does not fit. Unchecked, an overflow
            drops the buffer's tail, and is counted in `layout.overflow`.

    Returns:
        A `SharedLayout`, for `pack` and `unpack`. Its `branches` and `positions` go to the model.

    Raises:
        ValueError: if the shapes differ or are not 2-D, the mask holds other values than 0 and 1,
            or the distinct tokens do not fit.
        TypeError: if the ids are not integers, or an input is traced and `capacity` is not an int.
    """
    ids = integers("input_ids", input_ids)
    real = as_numbers("mask", mask)
    masks.check_grid("mask", real.shape, 1)
    check_same_shape("input_ids", ids.shape, "mask", real.shape)
    if not is_traced(ids, real):
        return jax.device_put(
            prefixes.plan_on_host(np.asarray(ids), np.asarray(real), capacity, check)
        )
    if capacity is None or isinstance(capacity, Buckets):
        raise TypeError(
            f"capacity={capacity} is worked out from the values of input_ids and mask, which are "
            "traced. Pass an int as a static argument, or plan outside jit."
        )
    return _plan(ids, real, masks.fixed_capacity(capacity), check)


@jitted("plan_shared", (2, 3))
def _plan(ids: Array, mask: Array, capacity: int, check: bool) -> SharedLayout[jax.Array]:
    def faults(mask: AnyArray, own: AnyArray) -> Faults:
        yield from masks.mask_faults("mask", mask)
        yield from prefixes.capacity_faults(capacity, own)

    tree = prefixes.find_tree(jnp.asarray(ids), mask != 0)
    if check:
        verify(faults, mask, tree.own)
    return prefixes.lay_out(tree, capacity)
