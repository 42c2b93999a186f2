"""`plan`, `pack` and `unpack` on tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill, fills_by_leaf
from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.masks import check_leading
from jaxpack._core.sizes import static_int
from jaxpack._jax.arrays import is_number_list
from torch_bridge._ops.arrays import fill_for, tensor
from torch_bridge._ops.moves import spread_rows, take_tokens
from torch_bridge._ops.planner import planned

_PLANNED = "indices segment_ids positions seqlens cu_seqlens cu_seqlens_padded"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ReadyLayout(Layout[Tensor]):
    """A layout that has its gather worked out, so that `pack` never waits for the device."""

    sources: Tensor
    blank: Tensor | None


def _flatten(layout: Any) -> Any:
    arrays = [getattr(layout, field) for field in (*_PLANNED.split(), "overflow")]
    return arrays, (layout.batch, layout.seq_len, layout.capacity)


def _as_plain_layout(sizes: Any, arrays: Any) -> Any:
    return Layout(*[*arrays, *sizes])


jax.tree_util.register_pytree_node(_ReadyLayout, _flatten, _as_plain_layout)


def plan(
    mask: Tensor, *, capacity: int | Buckets | None = None, align: int = 1, check: bool = True
) -> Layout[Tensor]:
    """As `jaxpack.plan`. The layout holds tensors on the mask's device; `indices` is int64.

    The values are read for the sizes anyway, so they are checked whatever `check` says.

    >>> plan(torch.tensor([[0, 1, 0], [1, 1, 1]])).indices
    tensor([1, 3, 4, 5])
    """
    mask, align = tensor("mask", mask), static_int("align", align, minimum=1)
    if capacity is None and align == 1:
        fields: Any = planned("mask", mask, _PLANNED)
        sources, blank = fields[0], None
    else:
        *fields, sources, blank = planned(
            "mask", mask, f"{_PLANNED} sources blank", align, capacity
        )
    overflow = sources.new_zeros((), dtype=torch.int32)
    fields += [overflow, *mask.shape, sources.shape[0], sources, blank]
    return _ReadyLayout(*fields)


def pack(tree: Any, layout: Layout[Tensor], *, fill: Fill = 0) -> Any:
    """As `jaxpack.pack`: each tensor goes from `(batch, seq_len, ...)` to `(capacity, ...)`.

    >>> ids = torch.tensor([[0, 11, 12], [21, 0, 0]])
    >>> pack({"labels": ids}, plan(ids != 0, capacity=4), fill={"labels": -100})
    {'labels': tensor([  11,   12,   21, -100])}
    """
    check_tensor_layout(layout)
    if isinstance(layout, _ReadyLayout):
        sources, blank = layout.sources, layout.blank
    else:
        is_filler = layout.segment_ids == 0
        sources = layout.indices.masked_fill(is_filler, 0)
        (blank,) = planned("layout", is_filler[None], "indices")
    return map_leaves(
        lambda leaf, fill: take_tokens(leaf, sources, blank, fill),
        tree,
        fill,
        (layout.batch, layout.seq_len),
        "the layout's (batch, seq_len); move any other axis last",
    )


def unpack(tree: Any, layout: Layout[Tensor], *, fill: Fill = 0) -> Any:
    """As `jaxpack.unpack`: each token returns to its own column.

    >>> unpack(torch.tensor([11, 12, 21]), plan(torch.tensor([[0, 1, 1], [1, 0, 0]])))
    tensor([[ 0, 11, 12],
            [21,  0,  0]])
    """
    check_tensor_layout(layout)
    targets, grid = layout.indices.long(), (layout.batch, layout.seq_len)
    return map_leaves(
        lambda leaf, fill: spread_rows(leaf, targets, grid, fill),
        tree,
        fill,
        (layout.capacity,),
        "the layout's capacity",
    )


def check_tensor_layout(layout: Any) -> None:
    check_layout(layout)
    if not isinstance(layout.indices, Tensor):
        raise TypeError("layout holds JAX arrays. Use torch_bridge.plan, or to_torch(layout).")


def map_leaves(
    move: Callable[..., Tensor], tree: Any, fill: Fill, leading: Any, meaning: str
) -> Any:
    found, structure = pytree.tree_flatten_with_path(tree, is_leaf=is_number_list)
    fills = fills_by_leaf(fill, [path for path, _ in found])
    moved = []
    for (path, leaf), value in zip(found, fills, strict=True):
        if leaf is not None:
            name = "tree" + pytree.keystr(path)
            leaf = tensor(name, leaf)
            check_leading(name, leaf.shape, leading, meaning)
            leaf = move(leaf, fill_for(f"the fill of {name}", value, leaf.dtype))
        moved.append(leaf)
    return pytree.tree_unflatten(moved, structure)
