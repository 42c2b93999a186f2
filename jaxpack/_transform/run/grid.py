"""Moving a traced array between the padded grid and a packed buffer that devices share evenly."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxpack._core.layout import Layout
from jaxpack._core.primitives import lookup, written
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._transform.analysis.labels import Extent, Geometry, View
from jaxpack._transform.rules.elementwise import varying_over
from jaxpack._transform.rules.rule import broadcast, sized
from jaxpack._transform.run.rings import take_from_ring
from jaxpack._transform.trace.graph import Node

AnyLayout = Layout[jax.Array] | SharedLayout[jax.Array]


class Places(NamedTuple):
    """The plan of one extent, in which padding has the slot -1.

    Filler repeats the first slot, and padding reads it. So both hold a real token's values, of
    which no operation on one token makes a NaN.
    """

    slots: Int[Array, "batch width"]
    rows: Int[Array, " slots"]
    columns: Int[Array, " slots"]
    ids: Int[Array, " slots"]
    last_ids: Int[Array, " slots"]
    positions: Int[Array, " slots"]


def real_cells(layout: AnyLayout) -> Bool[Array, "batch seq_len"]:
    if isinstance(layout, SharedLayout):
        return layout.slots < layout.capacity
    real = jnp.zeros(layout.batch * layout.seq_len, bool).at[layout.indices].set(True, mode="drop")
    return real.reshape(layout.batch, layout.seq_len)


def _places(layout: AnyLayout, extent: Extent, count: int) -> Places:
    """From the layout's slots, since a search of the grid would take time for its padding."""
    shape = extent.rows(layout.batch), extent.width
    size = math.prod(shape)
    if isinstance(layout, SharedLayout):
        tree = layout.branches
        cells, ids, last_ids, positions = (
            jnp.pad(x[:count], (0, max(count - len(x), 0)))
            for x in (layout.indices, tree.ids, tree.last_ids, tree.positions)
        )
        slots = jnp.where(layout.slots < layout.capacity, layout.slots, -1)
    else:
        rows, columns = split_cells(layout.indices, layout.seq_len)
        is_inside = (rows < layout.batch) & (extent.start <= columns) & (columns < extent.stop)
        own = rows * extent.width + columns - extent.start + extent.lead
        starts = range(0, size, layout.batch * extent.width)
        ends = np.r_[: extent.lead, extent.width - extent.trail : extent.width]
        added = np.add.outer(np.arange(shape[0]) * extent.width, ends).ravel().astype(np.int32)
        cells = jnp.concatenate([*(jnp.where(is_inside, own + x, size) for x in starts), added])
        cells = jnp.pad(jnp.sort(cells), (0, count), constant_values=size)[:count]
        ids = last_ids = jnp.where(cells < size, split_cells(cells, extent.width)[0] + 1, 0)
        positions = jnp.zeros_like(ids)
        numbers = jnp.arange(count, dtype=jnp.int32)
        slots = written(jnp.full(size, -1, jnp.int32), cells, numbers).reshape(shape)
    cells = jnp.where(ids != 0, cells, cells[0].clip(max=size - 1))
    rows, columns = split_cells(cells, extent.width)
    return Places(slots, rows, columns, ids, last_ids, positions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """Inside a `shard_map`, a plan holds one device's rows and slots, with the numbers of all.

    Attributes:
        alike: the axes of that `shard_map` along which the devices hold the same rows.
    """

    plans: dict[Extent, Places]
    sizes: Geometry = dataclasses.field(metadata={"static": True})
    alike: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, layout: AnyLayout, sizes: Geometry, extents: Iterable[Extent]) -> "Grid":
        whole = sorted({x._replace(shares=()) for x in extents})
        return cls({x: _places(layout, x, sizes.slots(x)) for x in whole}, sizes)

    def places(self, view: View) -> Places:
        return self.plans[view.tokens.extent]

    def _window(self, view: View) -> Int[Array, "batch width"]:
        return shifted(self.places(view).slots, view.tokens.offset, view.width, np.int32(-1))

    def real(self, view: View) -> Bool[Array, "batch width"]:
        return self._window(view) >= 0

    def slots(self, view: View) -> Int[Array, "batch width"]:
        return self._window(view).clip(0)

    def cells(self, view: View) -> tuple[Int[Array, " slots"], Int[Array, " slots"]]:
        """The row of each slot, and the view's column that is nearest to it."""
        places = self.places(view)
        return places.rows, (places.columns - view.tokens.offset).clip(0, view.width - 1)

    def is_token(self, view: View) -> Bool[Array, " slots"]:
        return (self.places(view).ids != 0) & self.is_inside(view)

    def is_copy(self, view: View) -> Bool[Array, "batch width"]:
        """The real cells whose slot is computed from another row."""
        extent = view.tokens.extent
        slots = self.slots(view)
        rows = jnp.arange(len(slots), dtype=jnp.int32)[:, None]
        if extent.shares:
            rows += lax.axis_index(extent.mesh_axes) * len(slots)
        return self.real(view) & (self._by_slot(self.places(view).rows, view) != rows)

    def depths(self, view: View) -> Int[Array, "batch width"]:
        """How many branches of the tree of prefixes lie before each cell's own."""
        ids = lax.cummax(
            jnp.where(self.real(view), self._by_slot(self.places(view).ids, view), 0), 1
        )
        before = shifted(ids, -1, view.width, np.int32(0))
        return ((ids > before) & (before > 0)).cumsum(1, dtype=jnp.int32)

    def _by_slot(self, values: Array, view: View) -> Array:
        slots = self.slots(view)
        if view.tokens.extent.shares:
            return self._take(values, slots.ravel(), view).reshape(slots.shape)
        return values[slots]

    def by_cell(self, test: Array, view: View) -> Bool[Array, "batch width"]:
        """Whether a test holds for any of a cell's entries."""
        return self.to_front(test, view).reshape(*self.slots(view).shape, -1).any(-1)

    def packed_sizes(self, view: View) -> dict[int, int]:
        slots = self.sizes.slots(view.tokens.extent)
        if view.is_flat or view.row is None:
            return {view.column: slots}
        return {view.row: self.sizes.devices, view.column: slots // self.sizes.devices}

    def along_slots(self, values: Array, view: View, ndim: int) -> Array:
        """A value for each slot, shaped to broadcast against a packed array."""
        return self._from_front(values.reshape(-1, *[1] * (ndim - len(view.axes))), view, True)

    def is_inside(self, view: View) -> Bool[Array, " slots"]:
        columns = self.places(view).columns - view.tokens.offset
        return (columns >= 0) & (columns < view.width)

    def tokens_only(self, x: Array, view: View) -> Array:
        """A packed array with zeros on filler, and on the tokens that are outside the view."""
        counts = self.along_slots(self.is_token(view), view, x.ndim)
        return jnp.where(counts, x, jnp.zeros((), x.dtype))

    def pack(self, x: Array, view: View, is_uniform: bool = False) -> Array:
        """`x` may have size 1 along rows or columns. With both, it comes back as it is.

        Inside a `shard_map`, only an array that `is_uniform` has the same for other devices' rows.
        """
        rows, columns = self.cells(view)
        if view.tokens.extent.shares and not is_uniform:
            sizes = [self.sizes.cells(view)] if len(view.axes) == 1 else self.slots(view).shape
            x = broadcast(x, sized(x.shape, dict(zip(view.axes, sizes, strict=True))))
            found = self._take(self.to_front(x, view), rows * view.width + columns, view)
            return self._from_front(found, view, True)
        if all(x.shape[axis] == 1 for axis in view.axes):
            return x
        table = self.to_front(x, view)
        width = view.width if x.shape[view.column] > 1 else 1
        if len(table) > width:
            cells = rows * width + columns if width > 1 else rows
            return self._from_front(self._take(table, cells, view), view, True)
        return self._from_front(lookup(table, columns), view, True)

    def unpack(self, x: Array, view: View) -> Array:
        # A shared token's gradients add up here.
        is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        table = self.to_front(
            x.astype(jnp.float32) if is_narrow and self.sizes.is_shared else x, view
        )
        found = self._take(table, self.slots(view).ravel(), view)
        return self._from_front(found, view, False).astype(x.dtype)

    def to_front(self, x: Array, view: View) -> Array:
        """The view's axes as one, before the others."""
        x = jnp.moveaxis(x, view.axes, range(len(view.axes)))
        return x.reshape(-1, *x.shape[len(view.axes) :])

    def _from_front(self, x: Array, view: View, is_packed: bool) -> Array:
        if len(view.axes) == 2:
            rows = self.sizes.devices if is_packed else view.tokens.extent.rows(self.sizes.batch)
            x = x.reshape(rows, -1, *x.shape[1:])
        return jnp.moveaxis(x, range(len(view.axes)), view.axes)

    def regrouped(self, x: Array, view: View, rows: int) -> Array:
        """A packed array with its slots in this many rows."""
        if len(view.axes) == 1:
            return x
        x = self.to_front(x, view)
        return jnp.moveaxis(x.reshape(rows, -1, *x.shape[1:]), (0, 1), view.axes)

    def placed_like(self, x: Array, node: Node, view: View | None) -> Array:
        """A new array, split between the devices as the rows of `node` are."""
        x = varying_over(x, tuple(node.aval.manual_axis_type.varying))
        if not (self.sizes.axes and view and view.row is not None):
            return x
        spec = [jax.P.UNCONSTRAINED] * view.row + [self.sizes.axes]
        spec += [jax.P.UNCONSTRAINED] * (x.ndim - len(spec))
        return lax.with_sharding_constraint(x, jax.NamedSharding(self.sizes.mesh, jax.P(*spec)))

    def broadcast(self, x: Array, shape: tuple[int, ...], view: View) -> Array:
        return broadcast(x, sized(shape, self.packed_sizes(view)))

    def on_devices(self, function: Callable[..., Any], *arrays: Any, whole: Any = ()) -> Any:
        """Call `function` on each device's share of the arrays' first axes, and then on `whole`."""
        mesh, axes = self.sizes.mesh, self.sizes.axes
        if not axes:
            return function(*arrays, *whole)
        specs = *(jax.P(axes) for _ in arrays), *(jax.P() for _ in whole)
        options: Any = {"out_specs": jax.P(axes), "axis_names": {*axes}, "check_vma": False}
        return jax.shard_map(function, mesh=mesh, in_specs=specs, **options)(*arrays, *whole)

    def take(self, table: Array, indices: Array, reach: int | None = None) -> Array:
        """`table[indices]`. No device holds more of the table than one other's share at a time.

        The shares go round a ring, or only to the devices within `reach`.
        """
        devices, axes = self.sizes.devices, self.sizes.axes
        if not axes:
            return lookup(table, indices)
        local = functools.partial(take_from_ring, axes, devices, reach)
        return self.on_devices(local, table, indices, jnp.arange(devices, dtype=jnp.int32))

    def _take(self, table: Array, indices: Array, view: View) -> Array:
        extent = view.tokens.extent
        if not extent.shares:
            return self.take(table, indices)
        device = lax.axis_index(extent.mesh_axes)[None]
        return take_from_ring(extent.mesh_axes, extent.devices, None, table, indices, device)


def shifted(x: Array, start: int, width: int, fill: Any) -> Array:
    """`x[:, start : start + width]`, with `fill` where that lies outside."""
    return lax.pad(x, fill, [(0, 0, 0), (-start, start + width - x.shape[1], 0)])


def at_cells(x: Array, row: Any, column: Any, *more: Any) -> Array:
    """`x[row, column, *more]`. Along an axis of size 1, every index reads its one entry."""
    row = row if x.shape[0] > 1 else jnp.zeros_like(row)
    column = column if x.shape[1] > 1 else jnp.zeros_like(column)
    return x.at[row, column, *more].get(mode="clip", wrap_negative_indices=False)


def split_cells(cells: Array, width: int) -> tuple[Array, Array]:
    """`divmod` for numbers from 0 up, in a tenth of the operations."""
    return lax.div(cells, np.int32(width)), lax.rem(cells, np.int32(width))


def noise(shape: tuple[int, ...], seed: int = 0) -> Array:
    """Fixed numbers between 0 and 1, which differ along every axis.

    They are made of integers, so that no two kernels that compute them round them differently.
    """
    start, *steps = (np.uint32((i + 2) ** 0.45 % 1 * 2**32) for i in (seed, *range(len(shape))))
    lines = jnp.ix_(
        *(jnp.arange(n, dtype=jnp.uint32) * x for n, x in zip(shape, steps, strict=True))
    )
    return jnp.float32(sum(lines, jnp.uint32(start)) >> 8) / 2**24


def scrambled(x: Array) -> Array:
    """Each bit of the result depends on every bit of `x`. This is MurmurHash3's last step."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def stand_in(x: Array, is_kept: Array) -> Array:
    """`x` where `is_kept`. Elsewhere it has no gradient, and is unlike any other token.

    Two equal tokens would make a NaN of their distance's gradient, though a mask then drops it.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return jnp.where(is_kept, x, lax.stop_gradient(x) * (0.9 - noise(x.shape) / 4).astype(x.dtype))
