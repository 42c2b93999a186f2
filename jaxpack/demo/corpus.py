"""Real text as token sequences: a user's file, or the standard library's docstrings."""

import ast
import codecs
import json
import re
import sysconfig
from pathlib import Path

import numpy as np

from jaxpack._core.sizes import INT32_MAX

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstrings() -> list[str]:
    """The distinct docstrings of the standard library's top-level modules, each on one line."""
    found: dict[str, None] = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
        for node in nodes:
            if isinstance(node, _DOCUMENTED):
                nodes.extend(node.body)
                if text := " ".join((ast.get_docstring(node) or "").split()):
                    found[text] = None
    return list(found)


def as_tokens(text: str) -> np.ndarray:
    """One int32 token for each UTF-8 byte."""
    return np.frombuffer(text.encode("utf-8"), np.uint8).astype(np.int32)


def read_sequences(path: Path | None) -> list[np.ndarray]:
    """The sequences of a text or JSON Lines file, or the docstrings if there is no file.

    Any fault in the file is a `ValueError` of one line.
    """
    if path is None:
        return [as_tokens(text) for text in docstrings()]
    numbered = enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), start=1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not lines:
        raise ValueError(f"{path} is empty. Give it one sequence a line.")
    named_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if not named_json and not re.match(r'\s*\{\s*"', lines[0][1]):
        return [as_tokens(line) for _, line in lines]
    sequences = [_from_record(line, f"{path}, line {number}") for number, line in lines]
    if not any(map(len, sequences)):
        raise ValueError(f"{path} holds no tokens: every record is empty.")
    return sequences


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for bom, name in _BOMS.items() if raw.startswith(bom)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    # Files that were joined end to end keep a byte order mark at the start of each part.
    return re.sub("(?<=[\r\n])\ufeff", "", text)


def _from_record(line: str, where: str) -> np.ndarray:
    try:
        record = json.loads(line)
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{where}: not JSON ({reason}). Write one object a line.") from None
    if not isinstance(record, dict) or not {"text", "input_ids"} & record.keys():
        raise ValueError(f'{where}: expected an object with "text" or "input_ids".')
    if "input_ids" in record:
        ids = record["input_ids"]
        if not isinstance(ids, list) or not all(
            type(token) is int and 0 <= token <= INT32_MAX for token in ids
        ):
            raise ValueError(f'{where}: "input_ids" must be a list of ints from 0 to {INT32_MAX}.')
        return np.array(ids, np.int32)
    if not isinstance(record["text"], str):
        raise ValueError(f'{where}: "text" must be a string, got {record["text"]!r:.40}.')
    try:
        return as_tokens(record["text"])
    except UnicodeEncodeError:
        raise ValueError(f'{where}: "text" holds half of a surrogate pair.') from None
