"""The arguments that `PackedBatches`, `pack_stream` and `pack_sequences` share, checked once."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.sizes import refuse_past_int32, static_int

Overlong = Literal["error", "truncate", "split", "drop"]
Capacities = Buckets | Iterable[int] | int


@dataclasses.dataclass
class Options:
    buckets: Any
    rows: int | None = None
    rank: int = 0
    num_ranks: int = 1
    seed: int = 0
    align: int = 1
    max_segments: int | None = None
    overlong: Overlong = "error"
    tokens: str = "input_ids"
    per_example: Any = ()
    images: Any = None
    """Once checked, the largest capacity of each field that has its own. That includes targets."""
    fill: Fill | None = None
    ragged: Any = ()
    targets: Any = ()
    """Once checked, their names."""

    def __post_init__(self) -> None:
        self.buckets = _as_buckets(self.buckets)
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
        self.per_example, self.ragged = _names(self.per_example), set(_names(self.ragged))
        images = _by_field("images", self.images, "'pixel_values': 8")
        targets = _by_field("targets", self.targets or None, "'labels': 128")
        if unknown := sorted(self.ragged - images.keys()):
            raise ValueError(f"ragged names {unknown}, so give their capacity in images too.")
        named = [self.tokens, *self.per_example, *images, *targets]
        if len(set(named)) < len(named):
            raise ValueError(
                f"tokens, per_example, images and targets name {named}. Name each field once."
            )
        self.targets, self.image_buckets = set(targets), dict(sorted((images | targets).items()))
        self.images = {name: buckets.sizes[-1] for name, buckets in self.image_buckets.items()}

    def argument_for(self, field: str) -> str:
        """Where the caller gave a field's capacity."""
        return f"{'targets' if field in self.targets else 'images'}[{field!r}]"

    @property
    def capacity(self) -> int:
        """The aligned slots of the largest bucket."""
        return self.buckets.sizes[-1] // self.align * self.align

    @property
    def all_buckets(self) -> list[Buckets]:
        """Those of the tokens, and then of each image field."""
        return [self.buckets, *self.image_buckets.values()]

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


def _by_field(argument: str, capacities: object, example: str) -> dict[str, Buckets]:
    if not isinstance(capacities, Mapping | None):
        raise TypeError(
            f"{argument} must map each field to the most that a row holds, as in "
            f"{{{example}}}, got {capacities!r:.60}."
        )
    return {
        name: _as_buckets(x if _is_many(x) else static_int(f"{argument}[{name!r}]", x, minimum=1))
        for name, x in (capacities or {}).items()
    }


def _is_many(sizes: object) -> bool:
    return isinstance(sizes, Buckets | Iterable) and getattr(sizes, "ndim", 1) > 0


def _as_buckets(sizes: Any) -> Buckets:
    buckets = (
        sizes if isinstance(sizes, Buckets) else Buckets(sizes if _is_many(sizes) else [sizes])
    )
    refuse_past_int32("the largest bucket", buckets.sizes[-1])
    return buckets


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
