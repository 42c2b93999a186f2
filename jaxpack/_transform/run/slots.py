"""What attention knows of each slot of its queries and its keys, on one device."""

from typing import NamedTuple

from jaxtyping import Array


class QuerySlots(NamedTuple):
    """`first` and `stop` bound the keys that a query sees. `top` is its masks' highest score."""

    ids: Array
    positions: Array
    top: Array
    first: Array
    stop: Array


class KeySlots(NamedTuple):
    """A key is in every segment from its id up to its stop."""

    ids: Array
    stop_ids: Array
    positions: Array
    rows: Array
    columns: Array


class Spans(NamedTuple):
    """For each query, what a fused kernel needs besides.

    Attributes:
        own: where its own token lies among the keys. The queries' tokens are neighbours there.
        is_plain: it sees all of its row's keys between its bounds, and only scales their scores.
    """

    own: Array
    is_plain: Array


class Slotted(NamedTuple):
    """
    Attributes:
        columns: the column of each position in each row, if rows share tokens.
        limits: infinite, but for a tainted key. That counts as seen if its score, less the highest
            that the masks give, is above its limit.
    """

    queries: QuerySlots
    keys: KeySlots
    spans: Spans | None
    columns: Array | None
    limits: Array | None
