"""`MicroBatches` and its parts: all of `plan_micro_batches` that is the same on both backends."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, overload

import jax
import numpy as np
from jaxtyping import PyTree

from jaxpack._core import masks
from jaxpack._core.arrays import as_dicts, is_number_list
from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_leading, check_same_shape, raise_first
from jaxpack._core.cutting.rows import rows_of_groups, rows_of_parts
from jaxpack._core.fills import fills_by_leaf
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
    take: Callable[[str, Any, Any, int], Any]
    """From a name, a leaf, row numbers, and an empty row's value if the leaf is a signed int."""
    join: Callable[[str, list[Any], list[Any], int], Any]
    """From a name, each part's leaf, each part's row numbers, and the rows of the batch."""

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
        rows: the batch's rows that it holds. Then come empty rows, as -1, up to a fixed count.
        layout: the plan of those rows: a `Layout`, or a `SharedLayout` if ids were given.
        batch: how many rows the whole batch has.
        _backend: private: how `take` moves JAX arrays, or tensors.
    """

    __module__ = "jaxpack"

    rows: IntsT
    layout: Layout[IntsT] | SharedLayout[IntsT]
    batch: int = dataclasses.field(metadata={"static": True})
    _backend: Backend = dataclasses.field(metadata={"static": True}, repr=False)

    def take(self, tree: PyTree) -> PyTree:
        """Pick this part's rows from the whole batch.

        >>> mask = np.array([[1, 1], [1, 0], [0, 1]])
        >>> jaxpack.plan_micro_batches(mask, capacity=2)[1].take({"reward": np.array([7, 8, 9])})
        {'reward': Array([8, 9, 0, 0], dtype=int32)}

        Args:
            tree: an array `(batch, ...)`, or any nested container of them. Scalars pass unchanged.

        Returns:
            The same container, with each array as `(len(rows), ...)`. An empty row is zeros,
            except that tokens under the keys `labels` and `shift_labels` get -100.

        Raises:
            ValueError: if an array does not start with the batch's rows.
        """
        found, structure = self._backend.leaves(tree)
        taken = []
        for (path, leaf), fill in zip(found, fills_by_leaf(0, [x for x, _ in found]), strict=True):
            if leaf is not None and not _is_scalar(leaf):
                name = "tree" + jax.tree_util.keystr(path)
                leaf = self._backend.array(name, leaf)
                check_leading(name, leaf.shape, (self.batch,), "the rows of the whole batch")
                leaf = self._backend.take(name, leaf, self.rows, int(fill) if leaf.ndim > 1 else 0)
            taken.append(leaf)
        return self._backend.unflatten(structure, taken)


def _is_scalar(leaf: object) -> bool:
    return isinstance(leaf, int | float) or getattr(leaf, "shape", None) == ()


class MicroBatches(Sequence[MicroBatch[IntsT]]):
    """One rank's parts of a batch, as a sequence of `MicroBatch`. See `plan_micro_batches`.

    Args:
        by_rank: for each rank, the rows of each of its parts.
        rank: whose parts these are.
        make: gives the part that holds some rows.
    """

    __module__ = "jaxpack"

    def __init__(
        self,
        by_rank: list[list[list[int]]],
        rank: int,
        make: Callable[..., MicroBatch[IntsT]],
    ) -> None:
        self._by_rank = by_rank
        self._rank = rank
        self._make = make
        self._parts = list(map(make, by_rank[rank]))

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def __getitem__(self, index: int) -> MicroBatch[IntsT]: ...
    @overload
    def __getitem__(self, index: slice) -> list[MicroBatch[IntsT]]: ...
    def __getitem__(self, index: int | slice) -> MicroBatch[IntsT] | list[MicroBatch[IntsT]]:
        return self._parts[index]

    def __repr__(self) -> str:
        rows = [len(held) for held in self._by_rank[self._rank]]
        return f"MicroBatches(rows={rows}, capacities={[x.layout.capacity for x in self]})"

    def join(self, results: Sequence[PyTree]) -> PyTree:
        """Put results for each row back in the batch's order. The inverse of `take`.

        >>> parts = jaxpack.plan_micro_batches([[1, 0], [1, 1], [0, 1]], capacity=2)
        >>> parts.join([part.take(np.array([7, 8, 9])) for part in parts])
        Array([7, 8, 9], dtype=int32)

        Args:
            results: for each part, an array `(len(part.rows), ...)` or a container of them.

        Returns:
            The same container, with each array as `(batch, ...)`. Gradients flow through it. The
            rows of other ranks are zeros, so a sum over the ranks gives the whole.

        Raises:
            ValueError: if there is not one result for each part, an array does not start with its
                part's rows, or the results differ in structure, shape or dtype.
        """
        backend = self[0]._backend
        flat = [backend.leaves(result) for result in results]
        if len(flat) != len(self):
            raise ValueError(f"join needs a result for each of {len(self)} parts, got {len(flat)}.")
        found, structure = flat[0]
        for number, (_, other) in enumerate(flat):
            if other != structure:
                raise ValueError(f"results[{number}] has another structure than results[0].")
        joined = [
            self._joined(jax.tree_util.keystr(path), [leaves[at][1] for leaves, _ in flat])
            for at, (path, _) in enumerate(found)
        ]
        return backend.unflatten(structure, joined)

    def _joined(self, path: str, leaves: list[Any]) -> Any:
        if all(leaf is None for leaf in leaves):
            return None
        first = self[0]
        arrays = []
        for number, leaf in enumerate(leaves):
            name = f"results[{number}]{path}"
            arrays.append(array := first._backend.array(name, leaf))
            check_leading(name, array.shape, first.rows.shape, "its part's rows, empty ones too")
            check_same_shape(name, array.shape, f"results[0]{path}", arrays[0].shape)
            if array.dtype != arrays[0].dtype:
                raise ValueError(f"{name} is {array.dtype}, but the first is {arrays[0].dtype}.")
        return first._backend.join(name, arrays, [part.rows for part in self], first.batch)


def parts_of_other_ranks(parts: MicroBatches[IntsT]) -> Iterator[MicroBatch[IntsT]]:
    for rank, theirs in enumerate(parts._by_rank):
        if rank != parts._rank:
            yield from map(parts._make, filter(None, theirs))


def empty_part(parts: MicroBatches[IntsT], capacity: int) -> MicroBatch[IntsT]:
    return parts._make([], capacity=capacity)


PlanPart = Callable[[np.ndarray, np.ndarray | None, np.ndarray, int | Buckets], tuple[Any, Any]]
"""From a part's rows, ids, mask and capacity on the host, to its `rows` and its `layout`."""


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
    largest = capacity.sizes[-1] if isinstance(capacity, Buckets) else capacity
    num_ranks = static_count("num_ranks", num_ranks)
    if (rank := static_int("rank", rank)) >= num_ranks:
        raise ValueError(f"rank must be below num_ranks, {num_ranks}, got {rank}.")
    real = mask.astype(bool)
    members = rows_of_groups(groups, len(real))
    by_rank = rows_of_parts(real, input_ids, members, largest, num_ranks)
    count = _row_count(max(len(rows) for own in by_rank for rows in own), members, len(real))
    ids = None if input_ids is None else input_ids.copy()
    make = functools.partial(_part, backend, plan_part, real, ids, count, capacity=capacity)
    return MicroBatches(by_rank, rank, make)


def _row_count(most: int, groups: dict[object, list[int]], batch: int) -> int:
    """A power of two, times the size of the groups if they have one, so that a loss can reshape."""
    sizes = set(map(len, groups.values()))
    size = sizes.pop() if len(sizes) == 1 else 1
    return size * power_of_two(max(most, min(_FEWEST_ROWS, batch)) // size)


def _part(
    backend: Backend,
    plan_part: PlanPart,
    real: np.ndarray,
    ids: np.ndarray | None,
    count: int,
    held: list[int],
    capacity: int | Buckets,
) -> MicroBatch[Any]:
    rows = np.array(held + [-1] * (count - len(held)), np.int32)
    mask = real[rows]
    mask[len(held) :] = False
    placed, layout = plan_part(rows, None if ids is None else ids[rows], mask, capacity)
    return MicroBatch(placed, layout, len(real), backend)
