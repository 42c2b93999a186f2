"""From a batch's mask, ids and groups to the rows of each micro-batch."""

import heapq
import numbers

import numpy as np

from jaxpack._core.cutting.search import cut
from jaxpack._core.cutting.units import Groups, SortedUnits, causal_pairs
from jaxpack._core.masks import row_lengths
from jaxpack._core.prefixes import find_tree


def rows_of_groups(groups: object, batch: int) -> dict[object, list[int]]:
    """The rows under each key. Without `groups`, each row is one."""
    if groups is None:
        return {row: [row] for row in range(batch)}
    keys = np.array(groups.tolist() if hasattr(groups, "tolist") else groups, object)
    if keys.shape != (batch,):
        raise ValueError(
            f"groups has shape {keys.shape}, but must have a key for each of {batch} rows. For "
            "pairs of neighbours, pass arange(batch) // 2."
        )
    members: dict[object, list[int]] = {}
    for row, key in enumerate(keys):
        if not isinstance(key, numbers.Integral | str | bytes):
            raise TypeError(f"groups[{row}] is {key!r:.60}, but a key must be an int or a string.")
        members.setdefault(key, []).append(row)
    return members


def rows_of_parts(
    real: np.ndarray,
    input_ids: np.ndarray | None,
    groups: dict[object, list[int]],
    capacity: int,
    ranks: int,
    name: str = "capacity",
) -> list[list[list[int]]]:
    """For each rank, the rows of each of its micro-batches, with each group's side by side."""
    lengths = row_lengths(real)
    if len(too_long := np.flatnonzero(lengths > capacity)):
        raise ValueError(
            f"row {too_long[0]} has {lengths[too_long[0]]} tokens, but {name} is {capacity}, and "
            f"no row is cut. Raise {name} to {lengths.max()}, or leave out the {len(too_long)} "
            "that are too long."
        )
    order = np.arange(len(real))
    common = np.zeros_like(lengths)
    if input_ids is not None:
        _, _, order, common = find_tree(input_ids, real)
    tokens = lengths[order].tolist()
    rows = SortedUnits(tokens, list(map(causal_pairs, tokens)), common.tolist())
    places = order.argsort().tolist()
    sized = {key: rows.bin(places[row] for row in members) for key, members in groups.items()}
    for key, group in sized.items():
        if group.tokens > capacity:
            raise ValueError(
                f"group {key!r}, which begins at row {groups[key][0]}, needs {group.tokens} slots, "
                f"but {name} is {capacity}. Raise {name}, or put in one group only the rows that "
                "one term of the loss reads together."
            )
    keys = sorted((key for key in groups if sized[key].tokens), key=lambda key: sized[key].units)
    by_rank = cut(Groups(rows, [sized[key] for key in keys]), capacity, ranks)
    parts = [[[groups[keys[x]] for x in each.units] for each in bins] for bins in by_rank]
    _spread([groups[key] for key in groups if not sized[key].tokens], parts)
    return [[[row for group in sorted(part) for row in group] for part in own] for own in parts]


def _spread(groups: list[list[int]], parts: list[list[list[list[int]]]]) -> None:
    """Put each group, which has no tokens, in the micro-batch with the fewest."""
    every = [part for own in parts for part in own]
    heap = sorted((len(part), number) for number, part in enumerate(every))
    for group in groups:
        held, number = heap[0]
        every[number].append(group)
        heapq.heapreplace(heap, (held + 1, number))
