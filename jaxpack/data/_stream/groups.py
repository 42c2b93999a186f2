"""The groups of a stream, each a run of examples with one key."""

import collections
import hashlib
import itertools
import zlib
from collections.abc import Hashable, Iterator

from jaxpack.data._options import Options
from jaxpack.data._read.dtypes import as_numbers
from jaxpack.data._read.examples import Record, field_of, group_key

# A stream need never end, so only this many of its first keys are known, and as many of its latest.
_REMEMBERED = 2**16
_STORED = 8


class Runs:
    """Refuses a key that comes back, unless its whole group does, as in a further epoch."""

    def __init__(self, options: Options, stored: dict[str, list[int]] | None = None) -> None:
        self._options = options
        # For the digest of a key, its run's first example, and a checksum of the run.
        self._first = dict(stored or {})
        self._latest: collections.OrderedDict[str, list[int]] = collections.OrderedDict()

    def get_state(self) -> dict[str, list[int]]:
        return dict(itertools.islice(self._first.items(), _STORED))

    def split(self, records: Iterator[tuple[int, Record]]) -> Iterator[list[Record]]:
        if (field := self._options.group_field) is None:
            yield from ([record] for _, record in records)
            return
        for key, run in itertools.groupby(
            records, lambda x: group_key(field_of(x[1], field, x[0]))
        ):
            numbers, members = zip(*run, strict=True)
            self._remember(key, numbers[0], members)
            yield list(members)

    def _remember(self, key: Hashable, start: int, members: tuple[Record, ...]) -> None:
        name = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
        tokens = [member.get(self._options.tokens) for member in members]
        run = [start, sum(map(checksum, tokens))]
        known = self._first.get(name) or self._latest.get(name)
        if known is None:
            (self._first if len(self._first) < _REMEMBERED else self._latest)[name] = run
            if len(self._latest) > _REMEMBERED:
                self._latest.popitem(last=False)
        elif known[0] != start and (len(members) == 1 or known[1] != run[1]):
            raise ValueError(
                f"examples {known[0]} and {start} both have {self._options.group_field}="
                f"{key!r:.60}, but other groups lie between them, so they cannot share a row. Sort "
                "the stream by that field, give each group a key of its own, or use PackedBatches."
            )


def checksum(tokens: object) -> int:
    """The same for the same numbers, in whichever type. Anything else is refused in its batch."""
    array = as_numbers(tokens)
    return 0 if array is None else zlib.crc32(array.astype("<f8").tobytes())
