"""What an axis of a traced array runs along: the batch's rows, its tokens, or neither."""

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpack._core.sizes import round_up
from jaxpack._transform.rules.calls import Shares


class Extent(NamedTuple):
    """Columns `start` to `stop` of the grid, between `lead` and `trail` others that are all real.

    A program makes the others when it puts an image or a first token before its text.

    Attributes:
        copies: the program has joined this many grids along their rows.
        shares: inside a `shard_map`, the mesh axes over which the rows and the slots are split.
    """

    start: int
    stop: int
    lead: int = 0
    trail: int = 0
    copies: int = 1
    shares: Shares = ()

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.shares)

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shares)

    def rows(self, batch: int) -> int:
        return batch * self.copies // self.devices

    @property
    def added(self) -> int:
        return self.lead + self.trail

    @property
    def width(self) -> int:
        return self.stop - self.start + self.added


class Tokens(NamedTuple):
    """Index `i` is column `i + offset` of the extent."""

    extent: Extent
    offset: int = 0

    def shifted(self, by: int) -> "Tokens":
        return Tokens(self.extent, self.offset + by)

    def widened(self, size: int, before: int, after: int) -> "Tokens":
        """The label once an axis of this `size` has got more entries on either side."""
        extent = self.extent
        if before <= self.offset and self.offset + size + after <= extent.width:
            return self.shifted(-before)
        first = self.offset - extent.lead
        start, stop = (min(max(x, 0) + extent.start, extent.stop) for x in (first, first + size))
        lead = before + min(max(-first, 0), size)
        trail = before + size + after - lead - (stop - start)
        return Tokens(extent._replace(start=start, stop=stop, lead=lead, trail=trail))

    def but(self, **changes: Any) -> "Tokens":
        """The same tokens, in an extent with these changes."""
        return Tokens(self.extent._replace(**changes), self.offset)


class Flat(NamedTuple):
    """The rows one after another, each with `width` tokens."""

    tokens: Tokens
    width: int


class Kind(enum.Enum):
    ROWS = "the batch's rows"
    MIXED = "rows or tokens, still in their order, but regrouped or filtered"
    UNSURE = "perhaps rows or tokens, and perhaps moved"


ROWS = Kind.ROWS
MIXED = Kind.MIXED
UNSURE = Kind.UNSURE

Label = Tokens | Flat | Kind | None
"""`None` is an axis of features. Labels only choose what is packed, so none can change a number."""


def is_known(label: Label) -> bool:
    return label is ROWS or isinstance(label, Tokens | Flat)


def tokens_in(label: Label) -> Tokens | None:
    tokens = label.tokens if isinstance(label, Flat) else label
    return tokens if isinstance(tokens, Tokens) else None


class View(NamedTuple):
    """One way to pack an array. Its `row` axis becomes the devices, and its `column` their slots.

    The two are the same axis if the rows are flattened. A batch of one row needs no `row`.
    """

    row: int | None
    column: int
    tokens: Tokens
    width: int

    @property
    def is_flat(self) -> bool:
        return self.row == self.column

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.column,) if self.row is None or self.is_flat else (self.row, self.column)

    def moved(self, axes: Mapping[int, int]) -> "View":
        """The same view of an array in which its axes have these numbers."""
        row = None if self.row is None else axes[self.row]
        return self._replace(row=row, column=axes[self.column])


class Geometry(NamedTuple):
    """What is static in a layout, and the axes of the mesh over which its rows are split.

    Attributes:
        multiple: what the slots are a multiple of, so that each `shard_map` can split them.
    """

    batch: int
    seq_len: int
    capacity: int
    is_shared: bool
    mesh: Any = None
    axes: tuple[str, ...] = ()
    multiple: int = 1

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def slots(self, extent: Extent) -> int:
        cells = self.batch * (extent.stop - extent.start)
        count = (min(self.capacity, cells) + self.batch * extent.added) * extent.copies
        return round_up(max(count, 1), math.lcm(self.devices, self.multiple)) // extent.devices

    def cells(self, view: View) -> int:
        return view.tokens.extent.rows(self.batch) * view.width
