"""The records of a data file, in the format that its extension or a flag names."""

import collections
import contextlib
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxpack._core.runtime.extras import require
from jaxpack._core.sizes import INT32_MAX

Records = Iterator[tuple[str, object]]
"""Each record, after the words that say where in the file it is."""

FORMATS = {
    "text": "text, one sequence a line",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV with a header",
    "tsv": "tab-separated values with a header",
    "parquet": "Parquet",
}
_EXTENSIONS = {".ndjson": "jsonl", ".txt": "text", ".pq": "parquet"}
TABLES = ("csv", "tsv")
QUOTES = ("csv", "text")
QUOTES_ADVICE = "Give --quotes text if quotes are text, or --quotes csv if they enclose a cell."
_CHUNK = 2**16
_LIST_START = re.compile(r"\s*\[\s*")
_RECORD_END = re.compile(r"\s*(?:,\s*(?=\S)|(\]))")


def format_of(path: Path) -> str | None:
    """What the extension names, looking past `.gz`."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    return _EXTENSIONS.get(extension, extension[1:] if extension[1:] in FORMATS else None)


def read_records(path: Path, format: str, delimiter: str | None, quotes: str | None) -> Records:
    """One record at a time. Any fault in the file is a `ValueError` of one line."""
    if quotes is not None and format not in TABLES:
        raise ValueError("--quotes is only for csv and tsv.")
    if delimiter is not None and (format not in TABLES or len(delimiter) != 1):
        raise ValueError("--delimiter must be one character, and is only for csv and tsv.")
    try:
        for where, record in _records(path, format, delimiter, quotes):
            yield f"{path}, {where}", record
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(
            f"{path} is not UTF-8 text: it holds the byte {byte:#04x}. Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}.") from None


def _records(path: Path, format: str, delimiter: str | None, quotes: str | None) -> Records:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if format == "parquet":
        with opener(path, "rb") as file:
            yield from _parquet(file)
        return
    with opener(path, "rt", encoding="utf-8-sig") as file:
        if format == "json":
            yield from _json(file)
        elif format == "jsonl":
            advice = " If the file is one list, give --format json."
            yield from ((where, parse_json(line, where, advice)) for where, line in _numbered(file))
        elif format == "text":
            yield from ((where, {"text": line}) for where, line in _numbered(file))
        else:
            yield from _table(file, delimiter or ("," if format == "csv" else "\t"), quotes)


def _lines(file: IO[str]) -> Iterator[str]:
    for line in file:
        if "\0" in line:
            raise ValueError("it holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
        # Files that were joined end to end keep a byte order mark at the start of each part.
        yield line.removeprefix("\ufeff")


def _numbered(file: IO[str]) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(_lines(file), start=1):
        if line.strip():
            yield f"line {number}", line.removesuffix("\n")


def parse_json(text: str, where: str, advice: str = "") -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{where}: {text!r:.60} is not valid JSON.{advice}") from None


def _json(file: IO[str]) -> Records:
    """`json.load` would hold every record at once, so they are decoded one by one."""
    advice = "If it has one record a line, give --format jsonl."
    text = file.read(_CHUNK)
    if not (before := _LIST_START.match(text)):
        raise ValueError(f"expected a list of records, got {text!r:.40}. {advice}")
    decode = json.JSONDecoder().raw_decode
    at = before.end()
    if text[at:].strip() == "]":
        return
    for number in itertools.count(1):
        while True:
            with contextlib.suppress(ValueError, RecursionError):
                record, end = decode(text, at)
                if after := _RECORD_END.match(text, end):
                    break
            if not (more := file.read(max(_CHUNK, len(text) - at))):
                raise ValueError(f"record {number}: {text[at:]!r:.60} is not valid JSON. {advice}")
            text = text[at:] + more
            at = 0
        yield f"record {number}", record
        at = after.end()
        if after[1]:
            break
    if (text[at:] + file.read()).strip():
        raise ValueError(f"more follows the end of its list. {advice}")


class MaybeQuoted(str):
    """A cell without the quotes that stood around it, which may have been part of its text."""


class _Twice:
    """The cell of a column whose name is not unique. It is an error only if it is read."""

    def __repr__(self) -> str:
        return "several columns of that name"


def _table(file: IO[str], delimiter: str, quotes: str | None) -> Records:
    csv.field_size_limit(INT32_MAX)
    number = 0
    source: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal number
        for line in _lines(file):
            number += 1
            source.append(line)
            yield line

    def rows(skips_spaces: bool) -> Iterator[tuple[list[str], list[str]]]:
        """The cells of each row, and the lines that it was read from."""
        for row in csv.reader(
            lines(),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if quotes == "text" else csv.QUOTE_MINIMAL,
            skipinitialspace=skips_spaces,
            strict=True,
        ):
            written = source.copy()
            source.clear()
            if "".join(row).strip():
                yield row, written

    try:
        names, written = next(rows(skips_spaces=False), ([], []))
        header = [name.strip() for name in names]
        if len(header) == 1 and (others := set(",;|\t") & set(header[0]) - {delimiter}):
            flag = "--format tsv" if "\t" in others else f"--delimiter {min(others)!r}"
            raise ValueError(f"its header {header[0]!r:.60} has no {delimiter!r}. Give {flag}.")
        twice = {
            name: _Twice() for name, n in collections.Counter(header).items() if name and n > 1
        }
        is_in_doubt = delimiter == "\t" and not quotes and '"' not in "".join(written)
        is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        for row, written in rows(is_spaced):
            if is_in_doubt and '"' in written[0]:
                row = _with_doubts(row, written, len(header), number - len(written) + 1)
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} cells, but the header {header} has {len(header)}")
            if row == names and len(row) > 1:
                raise ValueError(f"line {number} repeats the header. Remove it.")
            yield f"line {number}", dict(zip(header, row, strict=True)) | twice
    except csv.Error as error:
        raise ValueError(
            f"line {number}: {error}. Check that the header comes first, that cells are parted by "
            f"{delimiter!r}, and that no number has that separator in it. If quotes belong to the "
            "text, give --quotes text."
        ) from None


def _with_doubts(row: list[str], written: list[str], width: int, line: int) -> list[str]:
    """Some programs quote the cells of a TSV file as in CSV, and others never do.

    Quotes are in doubt if the row's lines are whole rows as they stand, unless it is one line on
    which a cell had to be quoted for a quote of its own.
    """
    plain = [text.removesuffix("\n").split("\t") for text in written if text.strip()]
    if any(len(cells) != width for cells in plain):
        return row
    if len(plain) > 1:
        raise ValueError(f"line {line} has a cell that starts with a quote. {QUOTES_ADVICE}")
    pairs = list(zip(row, plain[0], strict=False))
    if any(cell != text and '"' in cell for cell, text in pairs):
        return row
    return [MaybeQuoted(cell) if text.startswith('"') else cell for cell, text in pairs]


def _parquet(file: IO[bytes]) -> Records:
    # With a buffer, a row group is read page by page, and not whole.
    table = require("pyarrow.parquet", "parquet").ParquetFile(
        file, buffer_size=2**16, pre_buffer=False
    )
    batches = table.iter_batches(64, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
