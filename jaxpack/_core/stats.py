"""What packing has done for a model or a trainer so far."""

import collections
import dataclasses
from typing import Self


@dataclasses.dataclass
class Stats:
    """What `stats` returns.

    Attributes:
        packed: the number of calls that ran packed.
        padded: the number of calls that ran padded, for each reason.
        tokens: the tokens that the layers worked on. In a padded call, those are all its slots.
        slots: the sum of `batch * seq_len` over all calls.
    """

    packed: int = 0
    padded: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    tokens: int = 0
    slots: int = 0

    def __add__(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return type(self)(**sums)

    def __str__(self) -> str:
        share = f" ({self.tokens / self.slots:.0%})" if self.slots else ""
        lines = [
            f"calls: {self.packed:,} packed, {self.padded.total():,} padded",
            f"the layers ran {self.tokens:,} tokens for {self.slots:,} slots{share}",
            *(f"{count:,} padded: {reason}" for reason, count in self.padded.most_common()),
        ]
        return "\n".join(lines)


Stats.__module__ = "torch_bridge.hf"
