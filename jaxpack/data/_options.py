"""The arguments that `PackedBatches`, `pack_stream` and `pack_sequences` share, checked once."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.sizes import (
    INT32_MAX,
    MAX_COUNT,
    MAX_SLOTS,
    check_size,
    static_count,
    static_int,
)
from jaxpack.data._selection import Fields

Overlong = Literal["error", "truncate", "split", "drop"]
Capacities = Buckets | Iterable[int] | int

DEFAULT_ORDER = 3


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
    fields: Fields | Iterable[str] | None = None
    group_field: str | None = None
    shuffle: bool = True
    order_version: Any = None
    class_fields: tuple[str, ...] = ()
    """The fields that the dataset itself declares to be class labels."""
    pad_to: int | Mapping[str, int] | None = None
    widths: dict[str, int] = dataclasses.field(default_factory=dict, init=False)
    """With `pad_to`, the width of the tokens' grid, and then that of each target's."""
    names_order: bool = dataclasses.field(default=False, init=False)
    """Whether the caller, or a stored state, gave `order_version`."""
    spread: tuple[str, ...] = dataclasses.field(default=(), init=False)
    kept: tuple[str, ...] | None = dataclasses.field(default=None, init=False)
    """With a choice of fields, those chosen and all that another argument names."""

    def __post_init__(self) -> None:
        self.buckets = _as_buckets(self.buckets)
        self.seed = static_int("seed", self.seed)
        self.rank = static_int("rank", self.rank)
        self.num_ranks = static_count("num_ranks", self.num_ranks)
        self.align = static_count("align", self.align)
        if self.rows is not None:
            self.rows = static_count("rows", self.rows)
        if self.max_segments is not None:
            self.max_segments = static_int("max_segments", self.max_segments, minimum=1)
        check_size("max_segments", self.max_segments or 0)
        check_size("rows * num_ranks", self.step_rows, MAX_COUNT)
        if self.rank >= self.num_ranks:
            raise ValueError(f"rank must be below num_ranks ({self.num_ranks}), got {self.rank}.")
        if not self.capacity:
            raise ValueError(f"align is {self.align}, more than any of {self.buckets}. Lower it.")
        if self.overlong not in get_args(Overlong):
            raise ValueError(f"overlong must be in {get_args(Overlong)}, got {self.overlong!r}.")
        self._check_fields()
        self._choose_fields()
        self._check_order()
        self._check_widths()

    def _check_fields(self) -> None:
        self.per_example = _names(self.per_example)
        self.ragged = set(_names(self.ragged))
        images = _by_field("images", self.images, "'pixel_values': 8")
        targets = _by_field("targets", self.targets or None, "'labels': 128")
        if unknown := sorted(self.ragged - images.keys()):
            raise ValueError(f"ragged names {unknown}, so give their capacity in images too.")
        named = [self.tokens, *self.per_example, *images, *targets]
        if len(set(named)) < len(named):
            raise ValueError(
                f"tokens, per_example, images and targets name {named}. Name each field once."
            )
        self.targets = set(targets)
        self.image_buckets = dict(sorted((images | targets).items()))
        self.images = {name: buckets.sizes[-1] for name, buckets in self.image_buckets.items()}

    def _choose_fields(self) -> None:
        self.fields = self.fields if isinstance(self.fields, Fields) else Fields(self.fields)
        self.spread = tuple(self.fields.spread)
        if taken := [name for name in self.spread if name == self.tokens or name in self.images]:
            raise ValueError(
                f"spread names {taken}, and so does tokens, images or targets. "
                "Spread only fields that have one value for each example."
            )
        if self.spread and self.targets:
            raise ValueError(
                "spread cannot go with targets, since an example then has several sequences. Leave "
                "the value per example, and index it with the segment ids of one of them, minus 1."
            )
        self.per_example = tuple(name for name in self.per_example if name not in self.spread)
        if self.fields.keep is not None:
            named = [self.tokens, *self.per_example, *self.images, *self.spread, self.group_field]
            named += self.fill if isinstance(self.fill, Mapping) else ()
            self.kept = tuple(dict.fromkeys([*self.fields.keep, *filter(None, named)]))

    def _check_order(self) -> None:
        if self.shuffle not in (True, False):
            raise TypeError(f"shuffle must be True or False, got {self.shuffle!r:.60}.")
        self.names_order = self.order_version is not None
        self.order_version = _known_order(self.order_version) if self.names_order else DEFAULT_ORDER

    def _check_widths(self) -> None:
        if self.pad_to is None:
            return
        names = [self.tokens, *sorted(self.targets)]
        if not isinstance(self.pad_to, Mapping):
            self.widths = dict.fromkeys(names, static_int("pad_to", self.pad_to, minimum=1))
        elif set(self.pad_to) == set(names):
            self.widths = {
                x: static_int(f"pad_to[{x!r}]", self.pad_to[x], minimum=1) for x in names
            }
        else:
            raise ValueError(
                f"pad_to names {list(self.pad_to)}, but the tokens and targets are {names}. "
                "Give a width for each of those, or one int for all."
            )
        self.check_grid(self.max_segments or 1)

    def check_grid(self, max_segments: int) -> None:
        slots = (self.rows or 1) * max_segments * max(self.widths.values(), default=0)
        check_size("rows * max_segments * pad_to", slots, MAX_SLOTS)

    def in_order(self, version: int) -> "Options":
        options = copy.copy(self)
        options.order_version = _known_order(version)
        options.names_order = True
        return options

    def with_step_rows(self, step_rows: int) -> "Options":
        """The options of one rank that holds all the rows of a step."""
        options = copy.copy(self)
        options.rows = step_rows
        options.rank = 0
        options.num_ranks = 1
        return options

    def argument_for(self, field: str) -> str:
        """Where the caller gave a field's capacity."""
        return f"{'targets' if field in self.targets else 'images'}[{field!r}]"

    @property
    def capacity(self) -> int:
        """The aligned slots of the largest bucket."""
        return self.buckets.sizes[-1] // self.align * self.align

    @property
    def longest(self) -> int:
        """The most tokens in one segment."""
        return min(self.capacity, self.widths.get(self.tokens, self.capacity))

    @property
    def measured(self) -> list[str]:
        """The fields whose sizes decide the plan."""
        return [self.tokens, *self.images]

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


def _known_order(version: int) -> int:
    version = int(static_int("order_version", version, minimum=1))
    if version > DEFAULT_ORDER:
        raise ValueError(
            f"order_version is {version}, but this release has only 1 to {DEFAULT_ORDER}. "
            "Upgrade jaxpack."
        )
    return version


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
    check_size("the largest bucket", buckets.sizes[-1], INT32_MAX - 1)
    return buckets


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
