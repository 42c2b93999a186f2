"""The records of a data file, in the format that its extension or a flag names."""

import csv
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxpack._core.runtime.extras import require
from jaxpack._core.sizes import INT32_MAX

Records = Iterator[tuple[str, object]]
"""Each record, after the words that say where in the file it is."""

_EXTENSIONS = {".ndjson": "jsonl", ".txt": "text", ".pq": "parquet"}


def format_of(path: Path) -> str | None:
    """What the extension names, looking past `.gz`."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    return _EXTENSIONS.get(extension, extension[1:] if extension[1:] in FORMATS else None)


def read_records(path: Path, name: str) -> Records:
    """Any fault in the file is a `ValueError` of one line."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if path.suffix.lower() == ".gz" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    try:
        for where, record in FORMATS[name][1](raw):
            yield f"{path}, {where}", record
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def _decoded(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"not {error.encoding} text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    return text


def _lines(raw: bytes) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(io.StringIO(_decoded(raw), newline=None), start=1):
        # Files that were joined end to end keep a byte order mark at the start of each part.
        if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
            yield f"line {number}", line


def _text(raw: bytes) -> Records:
    return ((where, {"text": line}) for where, line in _lines(raw))


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not JSON ({_reason(error)}).") from None


def _reason(error: Exception) -> object:
    return (
        "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    )


def _json_lines(raw: bytes) -> Records:
    return ((where, parse_json(line, where)) for where, line in _lines(raw))


def _json(raw: bytes) -> Records:
    """A list of records, or records one after another, as `datasets` writes to a `.json` file."""
    text = _decoded(raw)
    end = 0
    records = list[object]()
    while found := re.compile(r"\S").search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", text.count("\n", 0, found.start()) + 1)
            raise ValueError(f"line {line}: not JSON ({_reason(error)}).") from None
        records += value if isinstance(value, list) else [value]
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def _table(delimiter: str, raw: bytes) -> Records:
    csv.field_size_limit(INT32_MAX)
    reader = csv.reader(io.StringIO(_decoded(raw), newline=""), delimiter=delimiter, strict=True)
    try:
        rows = (row for row in reader if "".join(row).strip())
        header = [name.strip() for name in next(rows, [])]
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} cells, but the header {header} has {len(header)}")
            yield f"line {reader.line_num}", dict(zip(header, row, strict=True))
    except csv.Error as error:
        advice = f"Check its quotes, and that cells are parted by {delimiter!r}."
        raise ValueError(f"line {reader.line_num}: {error}. {advice}") from None


def _parquet(raw: bytes) -> Records:
    batches = require("pyarrow.parquet", "parquet").ParquetFile(io.BytesIO(raw)).iter_batches(1024)
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


FORMATS: dict[str, tuple[str, Callable[[bytes], Records]]] = {
    "text": ("text, one sequence a line", _text),
    "jsonl": ("JSON Lines", _json_lines),
    "json": ("JSON", _json),
    "csv": ("CSV with a header", functools.partial(_table, ",")),
    "tsv": ("tab-separated values with a header", functools.partial(_table, "\t")),
    "parquet": ("Parquet", _parquet),
}
"""For each format, how to describe it and how to read it."""
