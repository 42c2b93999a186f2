"""`plan_shared` on tensors."""

import torch
from torch import Tensor

from jaxpack._core import masks
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_same_shape
from jaxpack._core.prefixes import plan_on_host
from jaxpack._core.shared_layout import Branches, SharedLayout
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._interop.operators import opaque, unknown_size
from torch_bridge._ops.arrays import integers, tensor
from torch_bridge._ops.attention.known_ids import remember_branches
from torch_bridge._ops.planner import as_sizes, from_sizes


def plan_shared(
    input_ids: Tensor, mask: Tensor, *, capacity: int | Buckets | None = None
) -> SharedLayout[Tensor]:
    """Plan a buffer in which rows that begin with the same tokens hold that beginning once.

    The rows may come in any order, and may fork again after a fork. A causal model then gives each
    row the values that it would get alone, as long as equal ids are equal inputs. The ids and the
    mask are read on the host, under any `planning`.

    >>> ids = torch.tensor([[5, 6, 7], [9, 0, 0], [0, 5, 8]])
    >>> plan_shared(ids, ids != 0).indices
    tensor([0, 1, 2, 8, 3])

    Args:
        input_ids: `(batch, seq_len)` integers. What padding holds does not matter.
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total.

    Returns:
        A `SharedLayout` of tensors on the mask's device, for `pack` and `unpack`. Its `indices`,
        `slots` and `parents` are int64, and the rest int32.

    Raises:
        ValueError: if the shapes differ or are not 2-D, the mask holds other values than 0 and 1,
            or the distinct tokens do not fit.
        TypeError: if the ids are not integers.
    """
    ids = integers("input_ids", input_ids)
    mask = tensor("mask", mask)
    masks.check_grid("mask", mask.shape, 1)
    check_same_shape("input_ids", ids.shape, "mask", mask.shape)
    indices, slots, parents, first, last, positions, seqlens = _plan(ids, mask, *as_sizes(capacity))
    arrays = indices, slots, parents, Branches(first, last, positions), seqlens
    sizes = mask.shape[0], mask.shape[1], indices.shape[0]
    return SharedLayout(*arrays, seqlens.new_zeros(()), *sizes)


def _plan_shapes(ids: Tensor, mask: Tensor, sizes: list[int], is_buckets: bool) -> list[Tensor]:
    size = sizes[0] if len(sizes) == 1 else unknown_size()
    wide = [mask.new_empty(shape, dtype=torch.int64) for shape in ((size,), mask.shape, (size,))]
    return wide + [mask.new_empty(n, dtype=torch.int32) for n in (size, size, size, mask.shape[0])]


@opaque("plan_shared", "(Tensor ids, Tensor mask, SymInt[] sizes, bool is_buckets)", _plan_shapes)
def _plan(ids: Tensor, mask: Tensor, sizes: list[int], is_buckets: bool) -> list[Tensor]:
    layout = plan_on_host(to_host(ids), to_host(mask), from_sizes(sizes, is_buckets), check=True)
    tree = layout.branches
    wide = [x.astype("int64") for x in (layout.indices, layout.slots, layout.parents)]
    narrow = [x.astype("int32") for x in (tree.ids, tree.last_ids, tree.positions, layout.seqlens)]
    parts = [from_host(x, mask) for x in wide + narrow]
    remember_branches(Branches(*parts[3:6]), tree)
    return parts
