"""The records of a data file, in the format that its extension or a flag names."""

import csv
import gzip
import json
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


def format_of(path: Path) -> str | None:
    """What the extension names, looking past `.gz`."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    return _EXTENSIONS.get(extension, extension[1:] if extension[1:] in FORMATS else None)


def read_records(path: Path, format: str, delimiter: str | None = None) -> Records:
    """Any fault in the file is a `ValueError` of one line."""
    if delimiter is not None and (format not in ("csv", "tsv") or len(delimiter) != 1):
        raise ValueError("--delimiter must be one character, and is only for csv and tsv.")
    try:
        for where, record in _records(path, format, delimiter):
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


def _records(path: Path, format: str, delimiter: str | None) -> Records:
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
            yield from _table(file, delimiter or ("," if format == "csv" else "\t"))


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
    advice = "If it has one record a line, give --format jsonl."
    try:
        records = json.loads("".join(_lines(file)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error}). {advice}") from None
    if not isinstance(records, list):
        raise ValueError(f"expected a list of records, got {records!r:.40}. {advice}")
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def _table(file: IO[str], delimiter: str) -> Records:
    csv.field_size_limit(INT32_MAX)
    reader = csv.reader(_lines(file), delimiter=delimiter, strict=True)
    try:
        rows = (row for row in reader if "".join(row).strip())
        header = [name.strip() for name in next(rows, [])]
        if len(header) == 1 and (others := set(",;|\t") & set(header[0]) - {delimiter}):
            flag = "--format tsv" if "\t" in others else f"--delimiter {min(others)!r}"
            raise ValueError(f"its header {header[0]!r:.60} has no {delimiter!r}. Give {flag}.")
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} cells, but the header {header} has {len(header)}")
            yield f"line {reader.line_num}", dict(zip(header, row, strict=True))
    except csv.Error as error:
        advice = f"Check its quotes, and that cells are parted by {delimiter!r}."
        raise ValueError(f"line {reader.line_num}: {error}. {advice}") from None


def _parquet(file: IO[bytes]) -> Records:
    batches = require("pyarrow.parquet", "parquet").ParquetFile(file).iter_batches(1024)
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
