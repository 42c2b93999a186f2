"""The arguments that `PackedBatches` and `pack_stream` share, checked once."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.sizes import refuse_past_int32, static_int

Overlong = Literal["error", "truncate", "split", "drop"]


@dataclasses.dataclass
class Options:
    buckets: Any
    rows: int | None
    rank: int
    num_ranks: int
    seed: int
    align: int
    max_segments: int | None
    overlong: Overlong
    tokens: str
    per_example: Any
    images: Any
    fill: Fill | None

    def __post_init__(self) -> None:
        if not isinstance(self.buckets, Buckets):
            many = isinstance(self.buckets, Iterable)
            self.buckets = Buckets(self.buckets if many else [self.buckets])
        refuse_past_int32("the largest bucket", self.buckets.sizes[-1])
        self.seed, self.rank = static_int("seed", self.seed), static_int("rank", self.rank)
        self.num_ranks = static_int("num_ranks", self.num_ranks, minimum=1)
        self.align = static_int("align", self.align, minimum=1)
        if self.rows is not None:
            self.rows = static_int("rows", self.rows, minimum=1)
        if self.max_segments is not None:
            self.max_segments = static_int("max_segments", self.max_segments, minimum=1)
        refuse_past_int32("max_segments", self.max_segments or 0)
        refuse_past_int32("rows * num_ranks", self.step_rows)
        if self.rank >= self.num_ranks:
            raise ValueError(f"rank must be below num_ranks ({self.num_ranks}), got {self.rank}.")
        if not self.capacity:
            raise ValueError(f"align is {self.align}, more than any of {self.buckets}. Lower it.")
        if self.overlong not in get_args(Overlong):
            raise ValueError(f"overlong must be in {get_args(Overlong)}, got {self.overlong!r}.")
        self._check_fields()

    def _check_fields(self) -> None:
        names = self.per_example
        self.per_example = (names,) if isinstance(names, str) else tuple(names)
        if not isinstance(self.images, Mapping | None):
            raise TypeError(
                "images must map each field to the most that a row holds, as in "
                f"{{'pixel_values': 8}}, got {self.images!r:.60}."
            )
        self.images = {
            name: static_int(f"images[{name!r}]", most, minimum=1)
            for name, most in sorted((self.images or {}).items())
        }
        named = [self.tokens, *self.per_example, *self.images]
        if len(set(named)) < len(named):
            raise ValueError(f"tokens, per_example and images name {named}. Name each field once.")

    @property
    def capacity(self) -> int:
        """The aligned slots of the largest bucket."""
        return self.buckets.sizes[-1] // self.align * self.align

    @property
    def limits(self) -> tuple[int, ...]:
        """What a row holds besides slots: each image field, then segments."""
        return (*self.images.values(), *([self.max_segments] if self.max_segments else []))

    @property
    def step_rows(self) -> int:
        """The rows of one step, over all ranks."""
        return (self.rows or 1) * self.num_ranks

    @property
    def own_rows(self) -> slice:
        """This rank's rows among those of a step."""
        return slice(self.rank * (self.rows or 1), (self.rank + 1) * (self.rows or 1))
