"""Moving values between a padded grid and one packed row."""

import copy

import numpy as np
from torch import Tensor

from jaxpack._core.fills import Scalar
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import filled, repeat_rows, take_rows, write_rows


class Places:
    """Where the tokens of a row lie in a grid. A tensor may have one more axis before those."""

    def __init__(self, shape: tuple[int, int], cells: np.ndarray, like: Tensor) -> None:
        """`cells` are flat indices in the grid."""
        self.shape = shape
        self.cells = from_host(cells, like)
        self.is_whole = np.array_equal(cells, np.arange(shape[0] * shape[1]))
        self.sources = self.cells
        self.repeats: Tensor | None = None

    def shared(self, sources: np.ndarray, repeats: np.ndarray) -> "Places":
        """For a row that holds only the cells `sources`. `repeats` has each cell's slot in it."""
        places = copy.copy(self)
        places.sources, places.repeats = (from_host(x, self.cells) for x in (sources, repeats))
        places.is_whole = False
        return places

    def axis_in_grid(self, x: object) -> int | None:
        """The axis of the rows, if `x` has a value for each cell or for each column."""
        return _find(x, (self.shape, (1, self.shape[1])))

    def is_ambiguous(self, x: Tensor) -> bool:
        """Whether its first axis may be the rows, or one of position kinds or of streams."""
        rows, width = self.shape
        return rows == width <= 4 and x.shape[:3] == (rows,) * 3

    def axis_in_row(self, x: object) -> int | None:
        return _find(x, ((1, self.sources.shape[0]),))

    def take(self, grid: Tensor, axis: int = 0) -> Tensor:
        """From `(batch or 1, width, ...)` to `(1, tokens, ...)`."""
        if axis:
            return self.take(grid.movedim(0, 2)).movedim(2, 0)
        if self.is_whole:
            return grid.expand(*self.shape, *grid.shape[2:]).flatten(0, 1)[None]
        sources = self.sources if len(grid) == self.shape[0] else self.sources % self.shape[1]
        return take_rows(grid.flatten(0, 1), sources)[None]

    def spread(self, row: Tensor, axis: int = 0, fill: Scalar = 0) -> Tensor:
        """The inverse of `take`, with `fill` on padding."""
        if axis:
            return self.spread(row.movedim(0, 2), fill=fill).movedim(2, 0)
        tokens = row.squeeze(0)
        if self.repeats is not None:
            tokens = repeat_rows(tokens, self.repeats)
        if not self.is_whole:
            grid = filled(tokens, (self.shape[0] * self.shape[1], *tokens.shape[1:]), fill)
            write_rows(grid, self.cells, tokens)
            tokens = grid
        return tokens.unflatten(0, self.shape)


def _find(x: object, shapes: tuple[tuple[int, int], ...]) -> int | None:
    if isinstance(x, Tensor):
        for axis in range(min(2, x.ndim - 1)):
            if any(x.shape[axis : axis + 2] == shape for shape in shapes):
                return axis
    return None
