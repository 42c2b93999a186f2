"""Operations that move entries to places which other arrays decide."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxpack._transform.rules.elementwise import Monotone, Selection
from jaxpack._transform.rules.rule import (
    EXACT,
    ZERO,
    Aligned,
    Order,
    Rule,
    Sizes,
    Sources,
    define,
    sized,
    without,
)
from jaxpack._transform.rules.shapes import Concatenation, Iota, Move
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


class Indexed(Move):
    """
    Attributes:
        fields: the names of its dimension numbers: the table's axes that are picked from, those
            that the indices name, those that are batched, and the indices' axes for those.
    """

    fields: Sequence[str] = ()

    @classmethod
    def simplified(
        cls, equation: JaxprEqn, inputs: Sequence[Node]
    ) -> tuple[Any, list[Node]] | None:
        """`x[arange(n), picks]` reads each row alone, so it is the same with a batched axis."""
        table, indices = inputs[:2]
        numbers = equation.params["dimension_numbers"]
        picked, named, *batched = (getattr(numbers, name) for name in cls.fields)
        pairs = dict(zip(*batched, strict=True))
        pieces = indices.maker.inputs if isinstance(indices.maker, Concatenation) else []
        if len(pieces) != len(named) or any(x.shape[-1] != 1 for x in pieces):
            return None
        for own, axis in zip(named, map(_counted_axis, pieces), strict=True):
            is_free = own in picked and axis is not None and axis not in pairs.values()
            if is_free and 1 < table.shape[own] == indices.shape[axis]:  # type: ignore[index]
                pairs[own] = axis
        kept = [i for i, own in enumerate(named) if own not in pairs]
        if len(kept) in (0, len(named)):
            return None
        left = (tuple(own for own in each if own not in pairs) for each in (picked, named))
        found = *left, *zip(*sorted(pairs.items()), strict=True)
        numbers = numbers._replace(**dict(zip(cls.fields, found, strict=True)))
        params = equation.params | {"dimension_numbers": numbers, "indices_are_sorted": False}

        def simpler(table: Array, *rest: Array) -> Array:
            indices = jnp.concatenate(rest[: len(kept)], -1)
            return equation.primitive.bind(table, indices, *rest[len(kept) :], **params)

        given = [table, *(pieces[i] for i in kept), *inputs[2:]]
        with equation.ctx.manager:
            return jax.make_jaxpr(simpler)(*(x.aval for x in given)), given


def _counted_axis(node: Node) -> int | None:
    """The axis along which an array holds 0, 1, 2 and so on, if it is known to."""
    op = node.maker
    if isinstance(op, Iota):
        is_wide = node.dtype.itemsize >= 4 and not node.is_float
        return op.params["dimension"] if is_wide else None
    if isinstance(op, Selection) and _is_test_for_negative(op.inputs[0], op.inputs[1]):
        return _counted_axis(op.inputs[1])
    if isinstance(op, Rule) and op.only_arranges and node.dtype == op.inputs[0].dtype:
        return op.followed[0].get(_counted_axis(op.inputs[0]))  # type: ignore[arg-type]
    return None


def _is_test_for_negative(test: Node, x: Node) -> bool:
    op = test.maker
    if not (isinstance(op, Monotone) and op.is_less and op.inputs[0] is x):
        return False
    return not op.inputs[1].ndim and op.inputs[1].constant == 0


class Gather(Indexed):
    data = slice(1)
    order = Order.PICKED
    fields = (
        "collapsed_slice_dims",
        "start_index_map",
        "operand_batching_dims",
        "start_indices_batching_dims",
    )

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


class Scatter(Indexed):
    data = slice(0, None, 2)
    order = Order.KEPT
    fields = (
        "inserted_window_dims",
        "scatter_dims_to_operand_dims",
        "operand_batching_dims",
        "scatter_indices_batching_dims",
    )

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
