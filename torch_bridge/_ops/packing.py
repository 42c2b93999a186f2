"""`plan`, `pack` and `unpack` on tensors."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import jax
import torch
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.arrays import as_dicts, is_number_list
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_leading, raise_first
from jaxpack._core.fills import Fill, Scalar, fill_of, keys_by_leaf
from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.shared_layout import (
    Leading,
    SharedLayout,
    buffer_axis,
    check_any_layout,
    grid_axes,
    lost_tokens,
    sharing_faults,
)
from jaxpack._core.sizes import (
    static_count,
)
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import to_host
from torch_bridge._interop.operators import on_values, opaque
from torch_bridge._ops.arrays import fill_for, tensor
from torch_bridge._ops.attention.known_ids import remember
from torch_bridge._ops.moves import (
    filled_unless,
    on_device_of,
    repeat_rows,
    scatter_rows,
    take_rows,
    take_tokens,
)
from torch_bridge._ops.planner import Field, planned

_FIELDS: tuple[Field, ...] = (
    "indices", "segment_ids", "positions", "seqlens", "cu_seqlens", "cu_seqlens_padded",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ReadyLayout(Layout[Tensor]):
    """A layout that has its gather worked out, so that `pack` never waits for the device."""

    sources: Tensor
    filler_slots: Tensor | None

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        moved = on_values(super().to, device, non_blocking)
        if self.segment_ids.is_cpu and moved.segment_ids.is_cuda:
            on_values(remember, moved.segment_ids, to_host(self.segment_ids))
        return moved


# To JAX it is a plain `Layout`.
jax.tree_util.register_pytree_node(
    cast(type[Layout[Tensor]], _ReadyLayout),
    lambda x: (
        [vars(x)[name] for name in (*_FIELDS, "overflow")],
        (x.batch, x.seq_len, x.capacity),
    ),
    lambda sizes, arrays: Layout(*[*arrays, *sizes]),
)


def plan(mask: Tensor, *, capacity: int | Buckets | None = None, align: int = 1) -> Layout[Tensor]:
    """Work out where each real token of a padded batch goes in a packed buffer.

    It waits for the mask's device once, to learn the sizes.

    >>> plan(torch.tensor([[0, 1, 0], [1, 1, 1]])).indices
    tensor([1, 3, 4, 5])

    Args:
        mask: `(batch, seq_len)`, bool or 0/1 in any dtype. Padding may be on the left, on the right
            or in holes.
        capacity: the buffer's length, `Buckets` to pick it from, or `None` for the exact total.
        align: each row starts at a multiple of this.

    Returns:
        A `Layout` of tensors on the mask's device, for `pack` and `unpack`. Its `indices` is int64,
        and the rest int32.

    Raises:
        ValueError: if the mask is not 2-D, holds other values than 0 and 1, or does not fit.
    """
    mask = tensor("mask", mask)
    align = static_count("align", align)
    has_filler = capacity is not None or align > 1
    wanted: Sequence[Field] = (*_FIELDS, "sources", "filler_slots") if has_filler else _FIELDS
    indices, ids, positions, lengths, totals, offsets, *gather = planned(
        "mask", mask, wanted, align, capacity
    )
    sources, filler_slots = gather if has_filler else (indices, None)
    arrays = indices, ids, positions, lengths, totals, offsets, lengths.new_zeros(())
    return _ReadyLayout(*arrays, mask.shape[0], mask.shape[1], ids.shape[0], sources, filler_slots)


def pack(
    tree: PyTree,
    layout: Layout[Tensor] | SharedLayout[Tensor],
    *,
    fill: Fill = 0,
    check: bool = True,
) -> PyTree:
    """Gather the real tokens of a padded batch into a packed buffer.

    >>> ids = torch.tensor([[0, 11, 12], [21, 0, 0]])
    >>> pack({"labels": ids}, plan(ids != 0, capacity=4))
    {'labels': tensor([  11,   12,   21, -100])}

    Args:
        tree: an array `(batch, seq_len, ...)`, or any nested container of them.
        layout: the result of `plan` or `plan_shared` for this batch.
        fill: what filler holds: a number, or a dict by key in which omitted keys get 0. `labels`
            and `shift_labels` get -100, unless a dict names them. So do `label` and `label_ids`, if
            they hold one number for each token.
        check: with a shared layout, stop on values that differ between rows that share a token.
            Unchecked, the token is taken from one of its rows.

    Returns:
        The same container, with each array as `(capacity, ...)`.

    Raises:
        ValueError: if an array does not start with the layout's `(batch, seq_len)`, its dtype
            cannot hold its fill, or rows differ on a shared token.
    """
    check_any_layout(layout)
    _check_tensors(layout)
    if isinstance(layout, _ReadyLayout):
        sources = layout.sources
        filler_slots = layout.filler_slots
        is_token = None
    else:
        is_token = layout.indices != layout.batch * layout.seq_len
        sources = layout.indices * is_token
        filler_slots = None

    def move(name: str, leaf: Tensor, fill: Scalar) -> Tensor:
        taken = take_tokens(leaf, sources, filler_slots, fill)
        if is_token is None:
            return taken
        keep = is_token
        if check and isinstance(layout, SharedLayout):
            (keep,) = _unless_lost(keep, name, _lost_tokens(leaf.detach(), taken.detach(), layout))
        return filled_unless(keep[(..., *[None] * (taken.ndim - 1))], taken, fill)

    return map_torch_leaves(move, tree, fill, grid_axes(layout))


def _lost_tokens(grid: Tensor, packed: Tensor, layout: SharedLayout[Tensor]) -> Tensor:
    slots = on_device_of(layout.slots, grid)
    has_slot = slots < layout.capacity
    restored = take_rows(packed, (slots * has_slot).flatten()).view(grid.shape)
    return lost_tokens(grid, restored, has_slot)


@opaque(
    "unless_lost",
    "(Tensor passed, str name, Tensor is_lost)",
    lambda passed, *_: [torch.empty_like(passed)],
)
def _unless_lost(passed: Tensor, name: str, is_lost: Tensor) -> list[Tensor]:
    """`passed`, if nothing is lost. A compiler would drop a check whose result is not used."""
    raise_first(sharing_faults(name, to_host(is_lost)))
    return [passed]


def unpack(
    tree: PyTree, layout: Layout[Tensor] | SharedLayout[Tensor], *, fill: Fill = 0
) -> PyTree:
    """Return each token of a packed buffer to its own place in the grid. The inverse of `pack`.

    >>> unpack(torch.tensor([11, 12, 21]), plan(torch.tensor([[0, 1, 1], [1, 0, 0]])))
    tensor([[ 0, 11, 12],
            [21,  0,  0]])

    Args:
        tree: an array `(capacity, ...)`, or any nested container of them.
        layout: the layout that packed this batch. Every row gets a shared token, so their
            gradients add up on it.
        fill: what padding holds: a number, or a dict by key in which omitted keys get 0. `labels`
            and `shift_labels` get -100, unless a dict names them. So do `label` and `label_ids`, if
            they hold one number for each token.

    Returns:
        The same container, with each array as `(batch, seq_len, ...)`.

    Raises:
        ValueError: if an array does not start with the layout's capacity, or its dtype cannot hold
            its fill.
    """
    check_any_layout(layout)
    _check_tensors(layout)

    def move(_: str, leaf: Tensor, fill: Scalar) -> Tensor:
        return unpack_tensor(leaf, layout, fill)

    return map_torch_leaves(move, tree, fill, buffer_axis(layout))


def unpack_tensor(x: Tensor, layout: Layout[Tensor] | SharedLayout[Tensor], fill: Scalar) -> Tensor:
    grid = (layout.batch, layout.seq_len)
    if isinstance(layout, SharedLayout):
        rows = torch.cat([x, x.new_full((1, *x.shape[1:]), fill)])
        return repeat_rows(rows, layout.slots.flatten()).view(*grid, *x.shape[1:])
    is_exact = isinstance(layout, _ReadyLayout) and layout.filler_slots is None
    return scatter_rows(x, layout.indices.long(), grid, fill, has_filler=not is_exact)


def check_tensor_layout(layout: Layout[Tensor]) -> None:
    check_layout(layout)
    _check_tensors(layout)


def _check_tensors(layout: Layout[Tensor] | SharedLayout[Tensor]) -> None:
    if not isinstance(layout.indices, Tensor):
        raise TypeError("layout holds JAX arrays. Use torch_bridge.plan, or to_torch(layout).")


def map_torch_leaves(
    move: Callable[..., Tensor], tree: PyTree, fill: Fill | None, leading: Leading
) -> PyTree:
    """`move(its name, leaf, its fill)` for each leaf that torch's registry finds.

    `fill` is `None` for a move that fills nothing.
    """
    pytree = compat.pytree()
    found, structure = pytree.tree_flatten_with_path(tree, is_leaf=is_number_list)
    if any(isinstance(leaf, Mapping) for _, leaf in found):
        opened = pytree.tree_unflatten(as_dicts(leaf for _, leaf in found), structure)
        return map_torch_leaves(move, opened, fill, leading)
    keys = keys_by_leaf(fill, [path for path, _ in found])
    moved = []
    for (path, leaf), own in zip(found, keys, strict=True):
        if leaf is not None:
            name = "tree" + pytree.keystr(path)
            leaf = tensor(name, leaf)
            check_leading(name, leaf.shape, *leading)
            value = 0 if fill is None else fill_of(own, fill, leaf.shape[len(leading[0]) :])
            leaf = move(name, leaf, fill_for(f"the fill of {name}", value, leaf.dtype))
        moved.append(leaf)
    return pytree.tree_unflatten(moved, structure)
