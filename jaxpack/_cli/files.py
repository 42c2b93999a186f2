"""The records of a data file, in the format that its extension or a flag names."""

import collections
import csv
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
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
QUOTES = {"csv": csv.QUOTE_MINIMAL, "text": csv.QUOTE_NONE}
# Python cannot print a value that is nested much deeper.
_DEEPEST = 200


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
            yield from ((where, parse_json(line, where)) for where, line in _numbered(file))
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


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{where}: {text!r:.60} is not valid JSON.") from None


def _json(file: IO[str]) -> Records:
    import ijson

    advice = "If it has one record a line, give --format jsonl."
    # `ijson.items` keeps a path for each value, which takes memory by the square of the depth.
    events = ijson.basic_parse(SimpleNamespace(read=lambda size: file.read(size).encode()))
    builder = ijson.ObjectBuilder()
    number = 1
    depth = 0
    try:
        if next(events)[0] != "start_array":
            raise ValueError(f"expected a list of records, which starts with '['. {advice}")
        for event, value in events:
            depth += (event in ("start_map", "start_array")) - (event in ("end_map", "end_array"))
            if depth > _DEEPEST:
                raise ijson.JSONError("it is nested too deeply")
            if depth >= 0:
                builder.event(event, value)
            if depth == 0:
                yield f"record {number}", builder.value
                number += 1
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise ValueError(
            f"not valid JSON near record {number} ({reason}). JSON has no NaN, comments or "
            f"trailing commas. {advice}"
        ) from None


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
            quoting=QUOTES[quotes or "csv"],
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
            if is_in_doubt and _quotes_may_be_text(row, written, len(header)):
                raise ValueError(
                    f"line {number - len(written) + 1} has a cell that starts with a quote. Give "
                    "--quotes text if quotes are text, or --quotes csv if they enclose a cell."
                )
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


def _quotes_may_be_text(row: list[str], written: list[str], width: int) -> bool:
    """Some programs quote the cells of a TSV file as in CSV, and others never do.

    A row is in doubt if its lines are whole rows as they stand, unless it is one line on which a
    cell had to be quoted for a quote of its own.
    """
    plain = [line.removesuffix("\n").split("\t") for line in written if line.strip()]
    if not any(cell.startswith('"') for cell in plain[0]):
        return False
    return all(len(x) == width for x in plain) and (len(plain) > 1 or '"' not in "".join(row))


def _parquet(file: IO[bytes]) -> Records:
    # With a buffer, a row group is read page by page, and not whole.
    table = require("pyarrow.parquet", "parquet").ParquetFile(
        file, buffer_size=2**16, pre_buffer=False
    )
    batches = table.iter_batches(64, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
