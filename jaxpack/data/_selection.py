"""Which fields of the examples go into a batch, and which are spread over the tokens."""

import dataclasses
from collections.abc import Iterable, Mapping


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields that a batch takes from its examples. Pass it as `fields=`.

    >>> examples = [{"input_ids": [7, 8], "advantage": 0.5, "messages": [{"role": "user"}]}]
    >>> fields = Fields(keep=["input_ids"], spread=["advantage"])
    >>> jaxpack.data.pack_sequences(examples, buckets=3, max_segments=1, fields=fields)["advantage"]
    array([0.5, 0.5, 0. ])

    Attributes:
        keep: The fields to keep, or None for all. Those that `spread` or another argument names
            are kept too. The rest are never converted, but zeros in an `attention_mask` are still
            an error.
        spread: Fields with one value for each example, which every token of the example gets. In a
            batch they are `(capacity, ...)`, with `fill` on filler. This cannot go with `targets`.

    Raises:
        TypeError: if either holds anything but names.
    """

    __module__ = "jaxpack.data"

    keep: Iterable[str] | None = None
    spread: Iterable[str] = ()

    def __post_init__(self) -> None:
        if self.keep is not None:
            object.__setattr__(self, "keep", _field_names("the fields to keep", self.keep))
        object.__setattr__(self, "spread", _field_names("the fields to spread", self.spread))


def _field_names(what: str, given: object) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str | Mapping) else given
    names = tuple(names) if isinstance(names, Iterable) else (names,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{what} must be a list of names, got {given!r:.60}. "
            "Pass fields=['labels'], or fields=Fields(keep=['labels'], spread=['advantage'])."
        )
    return tuple(map(str, names))
