"""Moving a traced array between the padded grid and a packed buffer that devices share evenly."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxpack._core.layout import Layout
from jaxpack._core.primitives import true_indices
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._core.sizes import round_up
from jaxpack._transform.labels import Extent, View
from jaxpack._transform.rules import sized

AnyLayout = Layout[jax.Array] | SharedLayout[jax.Array]


class Sizes(NamedTuple):
    """What is static in a layout, and the axes of the mesh over which its rows are split."""

    batch: int
    seq_len: int
    capacity: int
    is_shared: bool
    mesh: Any = None
    axes: tuple[str, ...] = ()

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def slots(self, extent: Extent) -> int:
        cells = self.batch * (extent.stop - extent.start)
        return round_up(max(min(self.capacity, cells) + self.batch * extent.added, 1), self.devices)


class Places(NamedTuple):
    """The plan of one extent. Filler repeats the first slot, and padding reads that slot.

    So they hold a real token's values, of which no operation on one token makes a NaN.
    """

    real: Bool[Array, "batch width"]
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


def _places(layout: AnyLayout, real: Array, extent: Extent, count: int) -> Places:
    widths = (0, 0), (extent.lead, extent.trail)
    real = jnp.pad(real[:, extent.start : extent.stop], widths, constant_values=True)
    if isinstance(layout, SharedLayout):
        tree = layout.branches
        cells, ids, last_ids, positions = (
            jnp.pad(x[:count], (0, max(count - len(x), 0)))
            for x in (layout.indices, tree.ids, tree.last_ids, tree.positions)
        )
        slots = layout.slots
    else:
        cells = true_indices(real, count)
        ids = last_ids = jnp.where(cells < real.size, cells // extent.width + 1, 0)
        positions = jnp.zeros_like(ids)
        slots = real.ravel().cumsum(dtype=jnp.int32).reshape(real.shape) - 1
    cells = jnp.where(ids != 0, cells, cells[0] % real.size)
    rows, columns = jnp.divmod(cells, extent.width)
    return Places(real, jnp.where(real, slots, 0), rows, columns, ids, last_ids, positions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    plans: dict[Extent, Places]
    sizes: Sizes = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, layout: AnyLayout, sizes: Sizes, extents: Iterable[Extent]) -> "Grid":
        real = real_cells(layout)
        return cls({x: _places(layout, real, x, sizes.slots(x)) for x in extents}, sizes)

    def places(self, view: View) -> Places:
        return self.plans[view.tokens.extent]

    def window(self, cells: Array, view: View) -> Array:
        """The view's columns of an array on its extent."""
        return cells[:, view.tokens.offset : view.tokens.offset + view.width]

    def real(self, view: View) -> Bool[Array, "batch width"]:
        return self.window(self.places(view).real, view)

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
        counts = self.along_slots((self.places(view).ids != 0) & self.is_inside(view), view, x.ndim)
        return jnp.where(counts, x, jnp.zeros((), x.dtype))

    def pack(self, x: Array, view: View) -> Array:
        """`x` may have size 1 along rows or columns. With both, it comes back as it is."""
        if all(x.shape[axis] == 1 for axis in view.axes):
            return x
        table = self.to_front(x, view)
        places = self.places(view)
        width = view.width if x.shape[view.column] > 1 else 1
        has_rows = len(table) > width
        columns = (places.columns - view.tokens.offset).clip(0, width - 1)
        if has_rows:
            return self._from_front(self.take(table, places.rows * width + columns), view, True)
        return self._from_front(_rows_of(table, columns), view, True)

    def unpack(self, x: Array, view: View) -> Array:
        # A shared token's gradients add up here.
        is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        table = self.to_front(
            x.astype(jnp.float32) if is_narrow and self.sizes.is_shared else x, view
        )
        found = self.take(table, self.window(self.places(view).slots, view).ravel())
        return self._from_front(found, view, False).astype(x.dtype)

    def to_front(self, x: Array, view: View) -> Array:
        """The view's axes as one, before the others."""
        x = jnp.moveaxis(x, view.axes, range(len(view.axes)))
        return x.reshape(-1, *x.shape[len(view.axes) :])

    def _from_front(self, x: Array, view: View, is_packed: bool) -> Array:
        if len(view.axes) == 2:
            x = x.reshape(self.sizes.devices if is_packed else self.sizes.batch, -1, *x.shape[1:])
        return jnp.moveaxis(x, range(len(view.axes)), view.axes)

    def broadcast(self, x: Array, shape: tuple[int, ...], view: View) -> Array:
        return broadcast(x, sized(shape, self.packed_sizes(view)))

    def on_devices(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Call `function` on each device's share of the arrays' first axes."""
        mesh, axes = self.sizes.mesh, self.sizes.axes
        if not axes:
            return function(*arrays)
        spec = jax.P(axes)
        return jax.shard_map(
            function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={*axes}, check_vma=False
        )(*arrays)

    def take(self, table: Array, indices: Array, reach: int | None = None) -> Array:
        """`table[indices]`. No device holds more of the table than one other's share at a time.

        The shares go round a ring, or only to the devices within `reach`.
        """
        devices, axes = self.sizes.devices, self.sizes.axes
        if not axes:
            return _rows_of(table, indices)
        first = 0 if reach is None or 2 * reach >= devices else -reach
        hops = jnp.arange(first, -first + 1 if first else devices, dtype=jnp.int32)

        def passed(share: Array, by: int) -> Array:
            return lax.ppermute(share, axes, [(i, (i + by) % devices) for i in range(devices)])

        def local(share: Array, indices: Array, device: Array) -> Array:
            def hop(carry: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
                share, found = carry
                inside = indices - (device - number) % devices * len(share)
                is_here = jnp.expand_dims(
                    (inside >= 0) & (inside < len(share)), range(1, share.ndim)
                )
                return (passed(share, 1), jnp.where(is_here, _rows_of(share, inside), found)), None

            found = jnp.zeros_like(share, shape=(len(indices), *share.shape[1:]))
            return lax.scan(hop, (passed(share, first) if first else share, found), hops)[0][1]

        return self.on_devices(local, table, indices, jnp.arange(devices, dtype=jnp.int32))


def _rows_of(table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)


def broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    """Along the axes of size 1. A scalar becomes any shape."""
    if jnp.shape(x) == shape:
        return x
    return lax.broadcast_in_dim(x, shape, tuple(range(jnp.ndim(x))))


def noise(shape: tuple[int, ...], seed: int = 0) -> Array:
    """Fixed numbers between 0 and 1, which differ along every axis."""
    indices = (lax.broadcasted_iota(jnp.float32, shape, axis) for axis in range(len(shape)))
    total = sum((x * (axis + 2) ** 0.45 for axis, x in enumerate(indices)), (seed + 2) ** 0.45)
    return jnp.broadcast_to(jnp.float32(total - jnp.floor(total)), shape)


def stand_in(x: Array, is_kept: Array) -> Array:
    """`x` where `is_kept`. Elsewhere it has no gradient, and is unlike any other token.

    Two equal tokens would make a NaN of their distance's gradient, though a mask then drops it.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return jnp.where(is_kept, x, lax.stop_gradient(x) * (0.9 - noise(x.shape) / 4).astype(x.dtype))
