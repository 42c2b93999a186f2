"""A few groups of a batch, in two sets that can run together or apart. All ranks pick the same."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxpack._core.micro_batches import Cut, MicroBatch, filled_up
from jaxpack._core.prefixes import find_tree
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._core.sizes import power_of_two, round_up
from jaxpack._jax.attention.loop import ACCELERATOR_TILE, CPU_TILE

_CANDIDATES = 16
_MOST_ROWS = 8
_FEWEST_SLOTS = 256


class Group(NamedTuple):
    tokens: int
    rows: list[int]


def candidates(cut: Cut, attempt: int) -> list[Group]:
    """Some groups that have tokens, at random. The batch's own lengths are the seed."""
    rng = np.random.default_rng([attempt, *cut.real[:_CANDIDATES].sum(1)])
    shuffled = (cut.groups[at] for at in rng.permutation(len(cut.groups)))
    found = (Group(_tokens(cut, rows), rows) for rows in shuffled)
    return list(itertools.islice((group for group in found if group.tokens), _CANDIDATES))


def _tokens(cut: Cut, rows: list[int]) -> int:
    if cut.ids is None or len(rows) == 1:
        return int(cut.real[rows].sum())
    return int(find_tree(cut.ids[rows], cut.real[rows]).own.sum())


def _needs(groups: list[Group]) -> tuple[int, int]:
    return sum(len(group.rows) for group in groups), sum(group.tokens for group in groups)


def _fits(groups: list[Group], rows: int, capacity: int) -> bool:
    needs = _needs(groups)
    return needs[0] <= rows and needs[1] <= capacity


def chosen(groups: list[Group], rows: int, capacity: int) -> list[Group]:
    """Two or more that fit this shape, or none. The earlier ones are preferred."""
    smallest = sorted(groups)[:2]
    taken: list[Group] = []
    for group in groups:
        if _fits([*taken, group] if taken else [group, smallest[0]], rows, capacity):
            taken.append(group)
    enough = (some for some in (taken, smallest) if len(some) > 1)
    return next((some for some in enough if _fits(some, rows, capacity)), [])


def covering(cut: Cut, rank: int, rows: int, capacity: int) -> Iterator[list[Group]]:
    """Sets of two or more that hold each of a rank's groups, if it fits beside another."""
    own = {row for held in cut.by_rank[rank] for row in held}
    found = (Group(_tokens(cut, held), held) for held in cut.groups if held[0] in own)
    left = [group for group in found if group.tokens]
    spare = sorted(candidates(cut, 0))[:2]
    while left:
        taken = [left.pop(0)]
        for group in left[: 2 * rows] + spare:
            if group not in taken and _fits([*taken, group], rows, capacity):
                taken.append(group)
        left = [group for group in left if group not in taken]
        if len(taken) > 1:
            yield taken


def small_shape(cut: Cut, groups: list[Group], last: tuple[int, int] | None) -> tuple[int, int]:
    """Rows and a capacity that cost little and hold two groups. It is `last` if that will do."""
    fewest_rows, fewest_slots = _needs(sorted(groups)[:2])
    rows, capacity = last or (0, max(_FEWEST_SLOTS, cut.budget // 4))
    while capacity < fewest_slots:
        capacity *= 2
    capacity = min(capacity, 2 * cut.budget)
    if not rows:
        # With fewer rows than a micro-batch has, a loss that depends on their number shows too.
        is_whole = len(cut.real) <= cut.fewest_rows
        most = min(cut.fewest_rows // (1 if is_whole else 2), _MOST_ROWS)
        fitting = _needs(chosen(groups, most, capacity))[0] // cut.unit
        rows = cut.unit * power_of_two(fitting + 1) // 2
    return max(rows, cut.unit * power_of_two(fewest_rows // cut.unit)), capacity


class Sample:
    """Two sets of groups. Each method gives a micro-batch of the same shape."""

    def __init__(self, cut: Cut, groups: list[Group], rows: int, capacity: int) -> None:
        self._cut = cut
        self._capacity = capacity
        self.tokens = _needs(groups)[1]
        # An odd number of groups comes first, so that neighbours that were a pair are one no more.
        split = len(groups) // 2 | 1
        self.first_rows = [row for group in groups[:split] for row in group.rows]
        self.second_rows = [row for group in groups[split:] for row in group.rows]
        # The last group takes the last place, so that both halves of the rows are in use.
        last = groups[-1].rows
        earlier = (self.first_rows + self.second_rows)[: -len(last)]
        self._rows = np.concatenate([filled_up(earlier, rows - len(last)), last], dtype=np.int32)
        self._is_second = np.arange(rows) >= len(self.first_rows)

    def together(self) -> MicroBatch[Array]:
        return self._cut.part_of(self._rows, self._capacity, self._is_second)

    def first(self) -> MicroBatch[Array]:
        return self._cut.part_of(filled_up(self.first_rows, len(self._rows)), self._capacity)

    def second(self) -> MicroBatch[Array]:
        return self._cut.part_of(filled_up(self.second_rows, len(self._rows)), self._capacity)

    def second_in_its_rows(self) -> MicroBatch[Array]:
        """Alone, but in the rows that it has in `together`."""
        return self._cut.part_of(np.where(self._is_second, self._rows, -1), self._capacity)

    def aligned(self) -> list[MicroBatch[Array]]:
        """Together, the first alone and the second alone, with each token in one row and slot.

        Filler at the front makes the second begin a tile. Attention then rounds each set the same
        way whether the other is there or not.
        """
        cut = self._cut
        tile = CPU_TILE if jax.default_backend() == "cpu" else ACCELERATOR_TILE
        before = _tokens(cut, self.first_rows)
        shift = -before % tile
        capacity = self._capacity
        if self.tokens + shift > capacity:
            capacity += round_up(tile, min(capacity, cut.budget))

        def part(is_held: np.ndarray, by: int) -> MicroBatch[Array]:
            found = cut.part_of(np.where(is_held, self._rows, -1), capacity, self._is_second)
            return dataclasses.replace(found, layout=_shifted(found.layout, by))

        is_second = self._is_second
        return [
            part(self._rows >= 0, shift),
            part(~is_second, shift),
            part(is_second, shift + before),
        ]


@jax.jit
def _shifted(layout: Any, by: ArrayLike) -> Any:
    """The same plan, with so much of its filler moved to the front of the buffer."""

    def rolled(x: Array) -> Array:
        return jnp.roll(x, by)

    def later(slots: Array) -> Array:
        return jnp.minimum(slots + by, layout.capacity)

    if isinstance(layout, SharedLayout):
        return dataclasses.replace(
            layout,
            indices=rolled(layout.indices),
            slots=later(layout.slots),
            parents=rolled(later(layout.parents)),
            branches=jax.tree.map(rolled, layout.branches),
        )
    return dataclasses.replace(
        layout,
        indices=rolled(layout.indices),
        segment_ids=rolled(layout.segment_ids),
        positions=rolled(layout.positions),
        cu_seqlens=later(layout.cu_seqlens),
        cu_seqlens_padded=later(layout.cu_seqlens_padded),
    )
