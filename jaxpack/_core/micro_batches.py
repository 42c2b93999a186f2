"""`MicroBatch` and `MicroBatches`: all of `plan_micro_batches` that both backends share."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, overload

import jax
import numpy as np
from jaxtyping import PyTree

from jaxpack._core import masks
from jaxpack._core.arrays import as_dicts, is_number_list
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_leading, check_same_shape, raise_first
from jaxpack._core.cutting.rows import rows_of_groups, rows_of_parts
from jaxpack._core.fills import fill_of, keys_by_leaf
from jaxpack._core.layout import IntsT, Layout
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._core.sizes import power_of_two, static_count, static_int

_FEWEST_ROWS = 8


class Backend(NamedTuple):
    """What JAX and torch do differently. A row number of -1 stands for an empty row."""

    flatten: Callable[..., tuple[list[tuple[Any, Any]], Any]]
    """As `jax.tree.flatten_with_path`."""
    unflatten: Callable[[Any, list[Any]], PyTree]
    array: Callable[[str, Any], Any]
    """A leaf as an array, given its name."""
    take: Callable[[str, Any, Any, int, Any], Any]
    """From a name, a leaf, row numbers, an empty row's value if the leaf is a signed int, and a
    `MicroBatch._padding` whose value comes before that if the leaf holds ints or bools, or None."""
    join: Callable[[str, list[Any], list[Any], int], Any]
    """From a name, each micro-batch's leaf and row numbers, and the rows of the batch."""
    has_fixed_shapes: bool
    """Whether empty rows fill up every micro-batch to one count, so that a step seldom compiles."""

    def leaves(self, tree: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
        found, structure = self.flatten(tree, is_leaf=is_number_list)
        if any(isinstance(leaf, Mapping) for _, leaf in found):
            return self.leaves(self.unflatten(structure, as_dicts(leaf for _, leaf in found)))
        return found, structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MicroBatch(Generic[IntsT]):
    """Some rows of a batch, and their plan. It is a pytree, so it can be an argument of `jit`.

    Attributes:
        rows: the batch's rows that it holds. In JAX, empty rows follow as -1, up to a fixed count.
            In torch, only a micro-batch with nothing to do has them.
        layout: the plan of those rows: a `Layout`, or a `SharedLayout` if ids were given.
        batch: how many rows the whole batch has.
        _padding: private: the row and the grid position of some padding in the whole batch. The row
            is -1 if it has none.
        _backend: private: how `take` moves JAX arrays, or tensors.
    """

    __module__ = "jaxpack"

    rows: IntsT
    layout: Layout[IntsT] | SharedLayout[IntsT]
    batch: int = dataclasses.field(metadata={"static": True})
    _padding: IntsT = dataclasses.field(repr=False)
    _backend: Backend = dataclasses.field(metadata={"static": True}, repr=False)

    def take(self, tree: PyTree) -> PyTree:
        """Pick this micro-batch's rows from the whole batch.

        >>> mask = np.array([[1, 1], [1, 0], [0, 1]])
        >>> jaxpack.plan_micro_batches(mask, capacity=2)[1].take({"reward": np.array([7, 8, 9])})
        {'reward': Array([8, 9, 0, 0], dtype=int32)}

        Args:
            tree: an array `(batch, ...)`, or any nested container of them. Scalars pass unchanged.
                Under the key `position_ids`, it may be `(axes, batch, seq_len)`.

        Returns:
            The same container, with each array as `(len(rows), ...)`. An empty row is a row of
            padding: its tokens' ints and bools are those of the batch's padding. All else is 0,
            except that labels by token get -100 if the batch has no padding. In torch, labels
            always get -100. Their keys are those that `pack` knows.

        Raises:
            ValueError: if an array does not start with the batch's rows, or its rows could lie on
                either of its first two axes.
        """
        found, structure = self._backend.leaves(tree)
        keys = keys_by_leaf(0, [path for path, _ in found])
        taken = [
            leaf if leaf is None or _is_scalar(leaf) else self._taken(path, leaf, own)
            for (path, leaf), own in zip(found, keys, strict=True)
        ]
        return self._backend.unflatten(structure, taken)

    def _taken(self, path: Any, leaf: Any, keys: list[object]) -> Any:
        backend = self._backend
        name = "tree" + jax.tree_util.keystr(path)
        leaf = backend.array(name, leaf)
        grid = self.batch, self.layout.seq_len
        if has_axes_first(path, leaf.shape, grid):
            by_row = leaf.swapaxes(0, 1)
            check_leading(f"{name}[0]", leaf.shape[1:], grid, "the batch's (batch, seq_len)")
            return backend.take(name, by_row, self.rows, 0, None).swapaxes(0, 1)
        check_leading(name, leaf.shape, (self.batch,), "the rows of the whole batch")
        if tuple(leaf.shape[1:3]) == grid and self.batch not in (1, self.layout.seq_len):
            raise ValueError(
                f"{name} has shape {tuple(leaf.shape)}, so its {self.batch} rows could lie on "
                "either of the first two axes. Move its axes so that it starts with (batch, "
                "seq_len), or put positions of shape (axes, batch, seq_len) under the key "
                "'position_ids'."
            )
        is_by_token = _is_by_token(leaf.shape, grid[1])
        fill = int(fill_of(keys, 0, entry=leaf.shape[2 if is_by_token else 1 :]))
        if backend.has_fixed_shapes:
            # A class of -100 would give NaN where it is looked up, even under a mask.
            fill *= leaf.ndim > 1
        is_copied = is_by_token and (backend.has_fixed_shapes or not fill)
        return backend.take(name, leaf, self.rows, fill, self._padding if is_copied else None)


def _is_by_token(shape: Sequence[int], seq_len: int) -> bool:
    """Shifted ids may be one token wider or narrower than the mask. Pairs of tokens do not count.

    A wrong guess only changes what an empty row holds, which must count for nothing.
    """
    has_tokens = len(shape) > 1 and shape[1] > 0 and abs(shape[1] - seq_len) <= 1
    return has_tokens and seq_len not in shape[2:]


def _is_scalar(leaf: object) -> bool:
    return isinstance(leaf, int | float) or getattr(leaf, "shape", None) == ()


def has_axes_first(path: Any, shape: Sequence[int], grid: tuple[int, int]) -> bool:
    """Whether these are positions as transformers lays them out for models such as Qwen-VL."""
    key = getattr(path[-1], "key", getattr(path[-1], "name", None)) if path else None
    return key == "position_ids" and tuple(shape[1:]) in (grid, (1, grid[1]))


class MicroBatches(Sequence[MicroBatch[IntsT]]):
    """One rank's micro-batches, as a sequence of `MicroBatch`. See `plan_micro_batches`.

    Args:
        cut: private: the whole batch, and the rows of every rank's micro-batches.
        rank: whose micro-batches these are.
    """

    __module__ = "jaxpack"

    def __init__(self, cut: "Cut", rank: int) -> None:
        self._cut = cut
        self._rank = rank
        self._parts: list[MicroBatch[IntsT]] = list(map(cut.part, cut.by_rank[rank]))

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def __getitem__(self, index: int) -> MicroBatch[IntsT]: ...
    @overload
    def __getitem__(self, index: slice) -> list[MicroBatch[IntsT]]: ...
    def __getitem__(self, index: int | slice) -> MicroBatch[IntsT] | list[MicroBatch[IntsT]]:
        return self._parts[index]

    def __repr__(self) -> str:
        rows = [len(held) for held in self._cut.by_rank[self._rank]]
        return f"MicroBatches(rows={rows}, capacities={[x.layout.capacity for x in self]})"

    def join(self, results: Sequence[PyTree]) -> PyTree:
        """Put results for each row back in the batch's order. The inverse of `take`.

        >>> micro_batches = jaxpack.plan_micro_batches([[1, 0], [1, 1], [0, 1]], capacity=2)
        >>> rewards = np.array([7, 8, 9])
        >>> micro_batches.join([micro_batch.take(rewards) for micro_batch in micro_batches])
        Array([7, 8, 9], dtype=int32)

        Args:
            results: for each micro-batch, an array `(len(micro_batch.rows), ...)` or a container of
                them.

        Returns:
            The same container, with each array as `(batch, ...)`. Gradients flow through it. The
            rows of other ranks are zeros, so a sum over the ranks gives the whole.

        Raises:
            ValueError: if there is not one result for each micro-batch, an array does not start
                with its micro-batch's rows, or the results differ in structure, shape or dtype.
        """
        backend = self[0]._backend
        flat = [backend.leaves(result) for result in results]
        if len(flat) != len(self):
            raise ValueError(
                f"join needs a result for each of {len(self)} micro-batches, got {len(flat)}."
            )
        found, structure = flat[0]
        for number, (_, other) in enumerate(flat):
            if other != structure:
                raise ValueError(f"results[{number}] has another structure than results[0].")
        joined = [
            self._joined(path, [leaves[at][1] for leaves, _ in flat])
            for at, (path, _) in enumerate(found)
        ]
        return backend.unflatten(structure, joined)

    def _joined(self, path: Any, leaves: list[Any]) -> Any:
        if all(leaf is None for leaf in leaves):
            return None
        backend = self[0]._backend
        names = [f"results[{number}]{jax.tree_util.keystr(path)}" for number in range(len(self))]
        arrays = list(map(backend.array, names, leaves))
        is_axes_first = all(
            has_axes_first(path, array.shape, (part.layout.batch, part.layout.seq_len))
            for array, part in zip(arrays, self, strict=True)
        )
        if is_axes_first:
            arrays = [array.swapaxes(0, 1) for array in arrays]
        first = arrays[0]
        for name, array, part in zip(names, arrays, self, strict=True):
            check_leading(
                name, array.shape, part.rows.shape, "its micro-batch's rows, empty ones too"
            )
            check_same_shape(f"a row of {name}", array.shape[1:], "the first", first.shape[1:])
            if array.dtype != first.dtype:
                raise ValueError(f"{name} is {array.dtype}, but the first is {first.dtype}.")
        joined = backend.join(names[0], arrays, [part.rows for part in self], self[0].batch)
        return joined.swapaxes(0, 1) if is_axes_first else joined


PlanPart = Callable[[Any, np.ndarray | None, np.ndarray, int | Buckets], tuple[Any, Any]]
"""From some arrays, ids, a mask and a capacity on the host, to those arrays and a layout."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """What every rank knows of a batch. It makes a micro-batch of any of its rows."""

    backend: Backend
    plan_part: PlanPart
    real: np.ndarray
    ids: np.ndarray | None
    padding: np.ndarray
    """As `MicroBatch._padding`."""
    groups: list[list[int]]
    unit: int
    """The size of the groups if they have one. Rows come in multiples, so a loss can reshape."""
    fewest_rows: int
    capacity: int | Buckets
    by_rank: list[list[list[int]]]

    @property
    def budget(self) -> int:
        return _largest(self.capacity)

    @property
    def table(self) -> np.ndarray:
        """The rows of every rank's micro-batches, and then empty ones up to a power of two."""
        every = [held for own in self.by_rank for held in own]
        table = np.full((power_of_two(len(every)), self.fewest_rows), -1, np.int32)
        is_held = np.arange(self.fewest_rows) < np.array(list(map(len, every)))[:, None]
        table[: len(every)][is_held] = list(itertools.chain.from_iterable(every))
        return table

    def part(self, held: list[int], capacity: int | None = None) -> MicroBatch[Any]:
        return self.part_of(filled_up(held, self.fewest_rows), capacity or self.capacity)

    def part_of(
        self, rows: np.ndarray, capacity: int | Buckets, is_apart: np.ndarray | None = None
    ) -> MicroBatch[Any]:
        """The rows that `is_apart` marks share no token with the others, and follow them."""
        mask = self.real[rows] & (rows >= 0)[:, None]
        ids = None if self.ids is None else self.ids[rows]
        if ids is not None and is_apart is not None:
            ids = ids.astype(np.int64) + (is_apart.astype(np.int64) << 48)[:, None]
        (placed, padding), layout = self.plan_part((rows, self.padding), ids, mask, capacity)
        return MicroBatch(placed, layout, len(self.real), padding, self.backend)


def filled_up(held: list[int], count: int) -> np.ndarray:
    return np.array(held + [-1] * (count - len(held)), np.int32)


def _largest(capacity: int | Buckets) -> int:
    return capacity.sizes[-1] if isinstance(capacity, Buckets) else capacity


def plan_parts(
    backend: Backend,
    plan_part: PlanPart,
    mask: np.ndarray,
    input_ids: np.ndarray | None,
    capacity: int | Buckets,
    groups: object,
    num_ranks: int,
    rank: int,
) -> MicroBatches[Any]:
    masks.check_grid("mask", mask.shape, 1)
    raise_first(masks.mask_faults("mask", mask))
    if not len(mask):
        raise ValueError("mask has no rows. Give it one, which may be all padding.")
    if input_ids is not None:
        check_same_shape("input_ids", input_ids.shape, "mask", mask.shape)
    if not isinstance(capacity, Buckets):
        capacity = static_int("capacity", masks.fixed_capacity(capacity), minimum=1)
    num_ranks = static_count("num_ranks", num_ranks)
    if (rank := static_int("rank", rank)) >= num_ranks:
        raise ValueError(f"rank must be below num_ranks, {num_ranks}, got {rank}.")
    real = mask.astype(bool)
    members = rows_of_groups(groups, len(real))
    by_rank = rows_of_parts(real, input_ids, members, _largest(capacity), num_ranks)
    sizes = set(map(len, members.values()))
    count = unit = sizes.pop() if len(sizes) == 1 else 1
    if backend.has_fixed_shapes:
        most = max(len(rows) for own in by_rank for rows in own)
        count *= power_of_two(max(most, min(_FEWEST_ROWS, len(real))) // unit)
    ids = None if input_ids is None else input_ids.copy()
    batch = real, ids, _some_padding(real), list(members.values())
    return MicroBatches(Cut(backend, plan_part, *batch, unit, count, capacity, by_rank), rank)


def _some_padding(real: np.ndarray) -> np.ndarray:
    """At an end of the shortest row that has any there, so that it is padding when shifted too."""
    if real.all():
        return np.array([-1, 0], np.int32)
    lengths = masks.row_lengths(real)
    for column in (-1, 0):
        if len(rows := np.flatnonzero(~real[:, column])):
            return np.array([rows[lengths[rows].argmin()], column], np.int32)
    return np.array(divmod(int(real.argmin()), real.shape[1]), np.int32)
