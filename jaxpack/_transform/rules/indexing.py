"""Operations that move entries to places which other arrays decide."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._transform.rules.rule import (
    EXACT,
    ZERO,
    Aligned,
    Order,
    Sizes,
    Sources,
    define,
    sized,
    without,
)
from jaxpack._transform.rules.shapes import Move
from jaxpack._transform.trace.graph import Node


class DynamicSlice(Aligned, Move):
    data = slice(1)

    def mixes(self, axis: int) -> bool:
        return self.inputs[0].shape[axis] != self.outputs[0].shape[axis]

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        return {"slice_sizes": sized(self.params["slice_sizes"], sizes)}


class DynamicUpdate(Aligned, Move):
    data = slice(2)
    order = Order.KEPT

    def mixes(self, axis: int) -> bool:
        return self.inputs[0].shape[axis] != self.inputs[1].shape[axis]


class Gather(Move):
    data = slice(1)
    order = Order.PICKED

    @property
    def batched(self) -> dict[int, int]:
        """The axis of the indices for each axis of the table that runs along one."""
        numbers = self.params["dimension_numbers"]
        pairs = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        return dict(zip(*pairs, strict=True))

    def follow(self, axis: int) -> Sources:
        numbers = self.params["dimension_numbers"]
        table = self.inputs[0]
        if axis not in numbers.offset_dims:
            of_indices = without(self.outputs[0].ndim, numbers.offset_dims).index(axis)
            return [next((a for a, b in self.batched.items() if b == of_indices), None), of_indices]
        sliced = without(table.ndim, (*numbers.collapsed_slice_dims, *self.batched))
        source = sliced[numbers.offset_dims.index(axis)]
        is_whole = self.params["slice_sizes"][source] == table.shape[source]
        return [source, None] if is_whole and source not in numbers.start_index_map else None

    def resized(self, sizes: Sizes) -> dict[str, Any]:
        of_table, of_indices = self.followed
        whole = {a: sizes[b] for a, b in of_table.items() if b in {*sizes} - {*of_indices.values()}}
        return {"slice_sizes": sized(self.params["slice_sizes"], whole), **_UNORDERED}

    def mixed_into(self, axis: int) -> list[tuple[Node, int]]:
        return []

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        return self.apply(*taints, fill_value=EXACT)

    def unbatched(self, table: Array, indices: Array, axis: int, along_axis: Array) -> Array:
        """From a table whose batched axes have size 1, but for `axis`, which has its own index."""
        more = jnp.broadcast_to(along_axis, (*indices.shape[:-1], 1))
        numbers = self.params["dimension_numbers"]
        numbers = lax.GatherDimensionNumbers(
            numbers.offset_dims,
            tuple(sorted((*numbers.collapsed_slice_dims, *self.batched))),
            (*numbers.start_index_map, axis),
        )
        indices = jnp.concatenate([indices.astype(jnp.int32), more], -1)
        return self.bind(table, indices, dimension_numbers=numbers, **_UNORDERED)[0]


_UNORDERED = {"indices_are_sorted": False, "unique_indices": False}


class Scatter(Move):
    data = slice(0, None, 2)
    order = Order.KEPT

    def follow(self, axis: int) -> Sources:
        numbers = self.params["dimension_numbers"]
        table, _, updates = self.inputs
        batched = numbers.operand_batching_dims
        if axis in batched:
            of_indices = numbers.scatter_indices_batching_dims[batched.index(axis)]
            return [axis, of_indices, without(updates.ndim, numbers.update_window_dims)[of_indices]]
        if axis in (*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims):
            return None
        window = without(table.ndim, (*numbers.inserted_window_dims, *batched))
        of_updates = numbers.update_window_dims[window.index(axis)]
        return [axis, None, of_updates] if updates.shape[of_updates] == table.shape[axis] else None

    def spread(self, taints: Sequence[Array]) -> list[Array]:
        numbers, mode = (self.params[name] for name in ("dimension_numbers", "mode"))
        table, indices, updates = self.fitted(taints)[0]
        return [lax.scatter_max(table, indices, updates, numbers, mode=mode)]


class Assignment(Scatter):
    def spread(self, taints: Sequence[Array]) -> list[Array]:
        # Which of several updates to one place wins is not defined, so the worst counts.
        table, indices, updates = self.fitted(taints)[0]
        numbers, mode = (self.params[name] for name in ("dimension_numbers", "mode"))
        table = lax.scatter(table, indices, jnp.full_like(updates, ZERO), numbers, mode=mode)
        return super().spread([table, indices, updates])


define("dynamic_slice", DynamicSlice)
define("dynamic_update_slice", DynamicUpdate)
define("gather", Gather)
define("scatter-add scatter-sub", Scatter)
define("scatter", Assignment)
define("scatter-mul scatter-min scatter-max", Scatter, is_linear=False)
