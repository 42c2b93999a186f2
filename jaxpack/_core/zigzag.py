"""The zigzag order of context parallelism, for both backends.

Each sequence is cut into `2 * parts` chunks, and rank `r` holds chunk `r` and then chunk
`2 * parts - 1 - r`, so that every rank does the same work under a causal mask.
"""

from jaxpack._core.arrays import AnyArray, ArrayT
from jaxpack._core.checks import Faults
from jaxpack._core.primitives import count_passed, lookup, namespace
from jaxpack._core.sizes import (
    static_count,
)


def check_parts(parts: int, capacity: int) -> int:
    parts = static_count("parts", parts)
    if capacity % parts:
        raise ValueError(
            f"a capacity of {capacity} does not divide into {parts} parts. "
            f"Plan with align={2 * parts} and a capacity that is a multiple of it."
        )
    return parts


def alignment_faults(parts: int, offsets: AnyArray) -> Faults:
    uneven = offsets[1:] % (2 * parts if parts > 1 else 1) != 0
    yield (
        uneven.any(),
        lambda: (
            f"row {uneven.argmax()} ends at slot {offsets[1:][uneven][0]}, so it cannot be cut "
            f"into {2 * parts} equal chunks. Plan with align={2 * parts}, or a multiple of it."
        ),
    )


def shard_slots(offsets: ArrayT, parts: int, capacity: int) -> ArrayT:
    """`(parts, capacity // parts)`: the slots that each rank holds, in its order.

    The tail of filler is shared out like one more sequence.
    """
    xp = namespace(offsets)
    bounds = xp.append(offsets, xp.int32(capacity))
    local = xp.arange(capacity // parts, dtype="int32")[None]
    row = count_passed(bounds[1:] // parts, capacity // parts)[None]
    start = lookup(bounds, row)
    end = lookup(bounds, row + 1)
    share = (end - start) // parts
    front = share // 2
    within = local - start // parts
    back = share - front
    rank = xp.arange(parts, dtype="int32")[:, None]
    return xp.where(
        within < front, start + rank * front + within, end - (rank + 1) * back + within - front
    )
