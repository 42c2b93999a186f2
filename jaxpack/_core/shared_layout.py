"""`SharedLayout`, the plan of a batch whose rows hold their common beginnings once."""

import dataclasses
import math
from typing import Any, Generic, Self

import jax
import numpy as np

from jaxpack._core.arrays import AnyArray, ArrayOrTensorT, Shape, is_traced
from jaxpack._core.checks import Faults
from jaxpack._core.layout import IntsT, Layout, check_layout, check_single, moved_to


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Branches(Generic[IntsT]):
    """A prefix tree, as attention reads it. It takes the place of `segment_ids`.

    The rows are sorted and numbered from 1, so those that share a token are neighbours. Each array
    is `(capacity,)`, and 0 on filler. `branches[None]` adds a leading axis to all three.

    Attributes:
        ids: the first row that holds each token.
        last_ids: the last row that holds it.
        positions: its rank in those rows.
    """

    ids: IntsT
    last_ids: IntsT
    positions: IntsT

    @property
    def shape(self) -> Shape:
        return self.ids.shape

    def __getitem__(self, index: object) -> "Branches[IntsT]":
        return Branches(self.ids[index], self.last_ids[index], self.positions[index])

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The same tree on another device, as `Layout.to` gives it."""
        return moved_to(self, device, non_blocking)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SharedLayout(Generic[IntsT]):
    """Where each token lies in a buffer that holds common prefixes once. See `plan_shared`.

    It is a frozen pytree of integer arrays or tensors, whose last three fields are static. It has
    no `segment_ids`, since a slot may belong to several rows.

    >>> jaxpack.plan_shared([[5, 6, 7], [5, 6, 8]], np.ones((2, 3)))
    SharedLayout(batch=2, seq_len=3, tokens=6, distinct=4, capacity=4)

    Attributes:
        indices: `(capacity,)`, each slot's flat index in the padded grid, in one of its rows.
            Filler has `batch * seq_len`.
        slots: `(batch, seq_len)`, each token's slot. Padding has `capacity`.
        parents: `(capacity,)`, the slot of the token before, whose output predicts this one. A
            row's first token, and filler, have `capacity`, which is no slot: do not score them.
        branches: what `segment_attention` and `SegmentMask` take in place of `segment_ids`.
        seqlens: `(batch,)`, the real tokens of each row, shared ones included.
        overflow: `()`, the distinct tokens that did not fit. Only `check=False` lets it pass 0.
        batch: the rows of the padded grid.
        seq_len: the width of the padded grid.
        capacity: the length of the packed buffer.
    """

    __module__ = "jaxpack"

    indices: IntsT
    slots: IntsT
    parents: IntsT
    branches: Branches[IntsT]
    seqlens: IntsT
    overflow: IntsT
    batch: int = dataclasses.field(metadata={"static": True})
    seq_len: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def positions(self) -> IntsT:
        """`(capacity,)`, each token's rank in its rows, and 0 on filler."""
        return self.branches.positions

    def __repr__(self) -> str:
        grid = f"batch={self.batch}, seq_len={self.seq_len}"
        seqlens = self.seqlens
        if is_traced(seqlens) or not hasattr(seqlens, "tolist") or seqlens.shape != (self.batch,):
            return f"SharedLayout({grid}, capacity={self.capacity})"
        distinct = sum(map(bool, self.branches.ids.tolist()))
        lost = self.overflow.tolist()
        sizes = f"tokens={sum(seqlens.tolist())}, distinct={distinct}, capacity={self.capacity}"
        return f"SharedLayout({grid}, {sizes}{f', overflow={lost}' if lost else ''})"

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The same plan on another device. Accelerate's `send_to_device` calls this.

        >>> import torch_bridge
        >>> ids = torch.ones(1, 2, dtype=torch.int64)
        >>> torch_bridge.plan_shared(ids, ids).to("meta").positions.device
        device(type='meta')

        Args:
            device: a torch device for a layout of tensors, or else a JAX device or sharding.
            non_blocking: do not wait for a copy of tensors from the host.

        Returns:
            A new layout, with the same values and dtypes.

        Raises:
            TypeError: if `device` is no device of the layout's own library.
        """
        moved = moved_to(self, device, non_blocking)
        return dataclasses.replace(moved, branches=self.branches.to(device, non_blocking))


PrefixTree = Branches[IntsT] | SharedLayout[IntsT]
"""What attention takes in place of segment ids."""


def check_any_layout(layout: object) -> None:
    if isinstance(layout, SharedLayout):
        check_single(layout.indices)
    else:
        check_layout(layout)


def lost_tokens(
    grid: ArrayOrTensorT, restored: ArrayOrTensorT, has_slot: ArrayOrTensorT
) -> ArrayOrTensorT:
    """`(batch, seq_len)`: the tokens of `grid` whose values packing and unpacking have changed."""
    are_both_nan = (grid != grid) & (restored != restored)
    differs = (grid != restored) & ~are_both_nan
    return differs.reshape(*grid.shape[:2], math.prod(grid.shape[2:])).any(-1) & has_slot


def sharing_faults(name: str, is_lost: AnyArray) -> Faults:
    def message() -> str:
        row, position = np.argwhere(is_lost)[0]
        return (
            f"{name} differs between rows that share a token, as at row {row}, grid position "
            f"{position}, but that token's slot holds one value. Keep labels and weights on the "
            "padded grid. For an input of the model, plan with ids that differ wherever it does."
        )

    yield is_lost.any(), message


Leading = tuple[Shape, str]
"""The shape that each leaf of a tree must start with, and how an error describes it."""


def grid_axes(layout: Layout[IntsT] | SharedLayout[IntsT]) -> Leading:
    return (layout.batch, layout.seq_len), "the layout's (batch, seq_len); move any other axis last"


def buffer_axis(layout: Layout[IntsT] | SharedLayout[IntsT]) -> Leading:
    return (layout.capacity,), "the layout's capacity"
