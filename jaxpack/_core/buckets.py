"""The capacities that a packed buffer may have."""

import bisect
import dataclasses
import errno
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxpack._core.sizes import (
    MAX_COUNT,
    check_size,
    round_up,
    static_int,
)

_FORMAT = "jaxpack.buckets"
_VERSION = 1


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Buckets:
    """The capacities that a packed buffer may have. A jitted step compiles once for each.

    >>> buckets = Buckets([16, 8])
    >>> buckets
    Buckets([8, 16])
    >>> buckets.size_for(12)
    16

    Attributes:
        sizes: a sorted tuple without repeats.

    Args:
        sizes: the capacities, in any order.

    Raises:
        ValueError: if there is no size, or one is below 1.
        TypeError: if a size is not an int.
    """

    __module__ = "jaxpack"

    sizes: tuple[int, ...]

    def __init__(self, sizes: Iterable[int]) -> None:
        if not isinstance(sizes, Iterable):
            raise TypeError(f"sizes must be a list of ints, got {sizes!r}. Try Buckets([{sizes}]).")
        unique = {static_int("a bucket size", size, minimum=1) for size in sizes}
        if not unique:
            raise ValueError("sizes is empty. Give at least one bucket size.")
        object.__setattr__(self, "sizes", tuple(sorted(unique)))

    def __repr__(self) -> str:
        return f"Buckets({list(self.sizes)})"

    @classmethod
    def geometric(
        cls, max_size: int, *, min_size: int = 128, max_waste: float = 0.125, multiple: int = 8
    ) -> "Buckets":
        """Sizes that grow by a constant factor, for when you do not know your batches.

        >>> Buckets.geometric(1024, max_waste=0.5)
        Buckets([128, 256, 512, 1024])

        Args:
            max_size: the largest size, before it is rounded up.
            min_size: the smallest.
            max_waste: a total above `min_size` leaves at most this share of its bucket as filler,
                unless a single step of `multiple` is already more.
            multiple: every size is a multiple of this.

        Returns:
            The buckets.

        Raises:
            ValueError: if a size is below 1, or `max_waste` is not between 0 and 1.
        """
        multiple = static_int("multiple", multiple, minimum=1)
        largest = round_up(static_int("max_size", max_size, minimum=1), multiple)
        smallest = round_up(static_int("min_size", min_size, minimum=1), multiple)
        if not 0 < max_waste < 1:
            raise ValueError(f"max_waste must lie between 0 and 1, got {max_waste}.")
        sizes = [min(smallest, largest)]
        while sizes[-1] < largest:
            widest = int((sizes[-1] + 1) / (1 - max_waste)) // multiple * multiple
            check_size("the number of buckets", len(sizes), MAX_COUNT)
            sizes.append(min(max(widest, sizes[-1] + multiple), largest))
        return cls(sizes)

    @classmethod
    def fit(cls, totals: Iterable[int], *, count: int, multiple: int = 8) -> "Buckets":
        """The sizes that leave the least filler on batches that you have measured.

        >>> Buckets.fit([30, 31, 60, 100, 101], count=2)
        Buckets([32, 104])

        Args:
            totals: the number of real tokens in each batch.
            count: how many sizes to choose.
            multiple: every size is a multiple of this.

        Returns:
            `count` buckets, or fewer if fewer already fit every total to the nearest `multiple`.

        Raises:
            ValueError: if `totals` is empty.
        """
        count = static_int("count", count, minimum=1)
        multiple = static_int("multiple", multiple, minimum=1)
        needed = [round_up(max(static_int("a total", total), 1), multiple) for total in totals]
        if not needed:
            raise ValueError("totals is empty. Give the token count of at least one batch.")
        sizes, repeats = np.unique(needed, return_counts=True)
        return cls(_least_filler(sizes.tolist(), [0, *repeats.cumsum().tolist()], count))

    def size_for(self, n: int) -> int:
        """Pick the bucket for a batch.

        Args:
            n: the slots that the batch needs.

        Returns:
            The smallest size that is at least `n`.

        Raises:
            ValueError: if `n` is past the largest size.
        """
        at = bisect.bisect_left(self.sizes, static_int("n", n))
        if at == len(self.sizes):
            raise ValueError(
                f"{n} slots are needed, but the largest bucket is {self.sizes[-1]}. "
                "Add a larger bucket, or split the batch with jaxpack.data.bin_pack."
            )
        return self.sizes[at]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sizes as versioned JSON, which every later release can `load`.

        The file is replaced in one step, so a save that fails leaves the old one as it was.

        Args:
            path: the file to write.

        Raises:
            OSError: if the file or its folder cannot be written.
        """
        record = {"format": _FORMAT, "version": _VERSION, "sizes": self.sizes}
        try:
            _replace(Path(path), json.dumps(record) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Buckets":
        """Read a file that `save` wrote.

        Args:
            path: the file to read.

        Returns:
            The buckets.

        Raises:
            ValueError: if the file is not such a file, or comes from a later format.
        """
        try:
            record = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON ({error}). Write it with save().") from None
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            raise ValueError(f'{path} lacks "format": "{_FORMAT}". Write it with save().')
        if (version := record.get("version")) != _VERSION:
            is_later = isinstance(version, int) and version > _VERSION
            raise ValueError(
                f"{path} has format version {version!r:.60}, but this release reads version "
                f"{_VERSION}. {'Upgrade jaxpack' if is_later else 'Write it with save()'}."
            )
        if not isinstance(sizes := record.get("sizes"), list) or not sizes:
            raise ValueError(f'{path} has no list of "sizes". Write it with save().')
        for size in sizes:
            if type(size) is not int or size < 1:
                raise ValueError(f"{path} has the size {size!r:.60}, which is no int from 1 up.")
        return cls(sizes)


def _replace(path: Path, text: str) -> None:
    """Write beside the file and then rename. A link stays a link, and the permissions are kept."""
    if path.exists() and not path.is_file():
        # A pipe or a device has no content to lose, and must not be renamed over.
        path.write_text(text, encoding="utf-8")
        return
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".jaxpack-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def _least_filler(sizes: list[int], below: list[int], count: int) -> list[int]:
    """Choose `count` of `sizes`, where `below[j]` batches fit in the first `j` of them.

    With one more bucket, `slots[j] = min over i of before[i] + sizes[j-1] * (below[j] - below[i])`.
    Each `i` is a line in `sizes[j-1]`, so a lower envelope finds every minimum in linear time.
    """
    if count >= len(sizes):
        return sizes
    slots = [0] + [size * batches for size, batches in zip(sizes, below[1:], strict=True)]
    cuts = [[0] * len(slots)]
    for _ in range(count - 1):
        before = slots
        slots = [0]
        cut = [0]
        envelope: deque[int] = deque()
        for new, size in enumerate(sizes):
            while len(envelope) > 1:
                a = envelope[-2]
                b = envelope[-1]
                rise = (before[new] - before[b]) * (below[b] - below[a])
                if rise > (before[b] - before[a]) * (below[new] - below[b]):
                    break
                envelope.pop()
            envelope.append(new)
            while len(envelope) > 1:
                a = envelope[0]
                b = envelope[1]
                if before[b] - before[a] > size * (below[b] - below[a]):
                    break
                envelope.popleft()
            best = envelope[0]
            slots.append(before[best] + size * (below[new + 1] - below[best]))
            cut.append(best)
        cuts.append(cut)
    chosen = []
    end = len(sizes)
    while end:
        chosen.append(sizes[end - 1])
        end = cuts.pop()[end]
    return chosen
