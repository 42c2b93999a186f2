"""Signs that a record is not the sequence that it seems to be. Each only ever stops the run."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_NUMBERS = re.compile(r"[\W_]*+\d(?:[\W\d_]|(?<=\d)[eE])*+")
_JSON = re.compile(r'\s*[\[{][\s\[{]*["\']')
_NAME_AND_NUMBER = re.compile(r"[^\s,;]++[\t,;] ?\d++")
_TOTAL = r"(grand |sub-?)?totals?( tokens| length)?|sum"
_TOTALS = re.compile(rf"\W*({_TOTAL})\W*(\(.*\))?", re.IGNORECASE)
_SUMMARIES = re.compile(rf"\W*({_TOTAL}|mean|average|avg|median)\W*(\(.*\))?", re.IGNORECASE)
# Among fewer sequences, one is often as long as the others together.
_FEWEST_SUMMED = 3


class TextLines:
    """Refuses a text file in which at least half of the lines are numbers, JSON or cells."""

    def __init__(self, path: Path, is_format_given: bool) -> None:
        self._path = path
        self._is_format_given = is_format_given
        self._lines = 0
        self._numbers = 0
        self._records = 0

    def see(self, line: str) -> None:
        self._lines += 1
        self._numbers += bool(_NUMBERS.fullmatch(line))
        self._records += bool(_JSON.match(line) or _NAME_AND_NUMBER.fullmatch(line))

    def finish(self) -> None:
        if 2 * self._numbers >= self._lines > 0:
            raise ValueError(
                f"{self._numbers:,} of the {self._lines:,} lines of {self._path} hold only "
                "numbers. Give --holds lengths, --holds ids, or --holds text to count their digits."
            )
        if 2 * self._records >= self._lines > 0 and not self._is_format_given:
            raise ValueError(
                f"{self._path} seems to hold JSON or a table, but its extension does not say so. "
                "Give --format jsonl, json, csv, tsv or text."
            )


class _LengthRow(NamedTuple):
    where: str
    length: int
    label: str | None


class Totals:
    """Refuses a row that sums up the others, as a spreadsheet adds it.

    A name like "Total" proves it in the last row, or beside the sum or the mean of the rows above.
    Without such a name, it is the first or the last row of a file that a spreadsheet can save, and
    holds the sum of the others.
    """

    def __init__(self, are_lengths: bool, is_sheet: bool) -> None:
        self._are_lengths = are_lengths
        self._is_sheet = is_sheet
        self._sum = 0
        self._count = 0
        self._labels: collections.Counter[str | None] = collections.Counter()
        self._ends: list[_LengthRow] = []

    def see(self, record: Mapping[str, Any], where: str, length: int) -> None:
        row = _LengthRow(where, length, self._label_of(record))
        if row.label and self._are_lengths and self._count > 1:
            is_mean = abs(length - self._sum / self._labels.total()) < 1
            if is_mean or length == self._sum:
                _refuse(row)
        self._labels[row.label] += 1
        self._ends[1:] = [row]
        self._sum += length
        self._count += length > 0

    def _label_of(self, record: Mapping[str, Any]) -> str | None:
        """Beside text, any word may be data, so only a total in the first column counts."""
        if len(record) < 2:
            return None
        cells = list(record.values())
        names, cells = (_SUMMARIES, cells) if self._are_lengths else (_TOTALS, cells[:1])
        short = (cell for cell in cells if isinstance(cell, str) and len(cell) < 40)
        return next(filter(names.fullmatch, short), None)

    def finish(self) -> None:
        for row in self._ends:
            is_sum = self._are_lengths and 2 * row.length == self._sum > 0
            if is_sum and (row.label or (self._is_sheet and self._count > _FEWEST_SUMMED)):
                _refuse(row)
        # A word that several rows have is a category, such as the rating "average".
        last = self._ends[-1]
        if last.label and len(self._ends) > 1 and self._labels[last.label] == 1:
            _refuse(last)


def _refuse(row: _LengthRow) -> NoReturn:
    sign = f"it says {row.label!r}" if row.label else f"{row.length} is the sum of all the others"
    raise ValueError(
        f"{row.where} looks like a total or another summary: {sign}. Remove it. If it is a "
        "sequence, swap it with another row."
    )
