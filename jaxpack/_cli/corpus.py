"""Real text as token sequences: a user's file, or the standard library's docstrings."""

import argparse
import ast
import contextlib
import re
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpack._cli import files
from jaxpack._core.runtime.extras import require
from jaxpack._core.sizes import INT32_MAX, MAX_SLOTS

_KNOWN_FIELDS = {"input_ids": "ids", "text": "text", "messages": "messages", "length": "lengths"}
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
    """The sequences of a file with no options, or the docstrings if there is no file."""
    return read_corpus(path).sequences


class Corpus(NamedTuple):
    sequences: list[np.ndarray]
    """If the file holds only lengths, these are zeros that take no memory."""
    description: str
    """How the file was read, and in what unit."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        nargs="?",
        metavar="FILE",
        help="your data, perhaps with .gz; without it, the standard library's docstrings",
    )
    add("--format", choices=files.FORMATS, help="by default, what the extension names")
    add("--delimiter", help="what parts the cells of a table, such as ';'")
    add("--field", help=f"the field to read; by default the first of {', '.join(_KNOWN_FIELDS)}")
    add("--holds", choices=_KNOWN_FIELDS.values(), help="what is in a field of another name")
    add("--tokenizer", metavar="NAME", help="a transformers tokenizer; without it, text is bytes")


def from_arguments(args: argparse.Namespace) -> Corpus:
    return read_corpus(
        args.file, args.format, args.field, args.holds, args.tokenizer, args.delimiter
    )


def read_corpus(
    path: Path | None,
    format: str | None = None,
    field: str | None = None,
    holds: str | None = None,
    tokenizer: str | None = None,
    delimiter: str | None = None,
) -> Corpus:
    """Any fault in the file is a `ValueError` of one line."""
    records: files.Records
    named = None if path is None else format or files.format_of(path)
    if path is None:
        records = (("the docstrings", {"text": text}) for text in docstrings())
        source = "the standard library's docstrings"
    else:
        records = files.read_records(path, named or "text", delimiter)
        source = f"{path} as {files.FORMATS[named or 'text']}"
    reader = None
    sequences = []
    for where, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f"{where}: expected an object with fields, got {record!r:.40}.")
        if reader is None:
            if path and not named and re.match(r'\s*[\[{]+\s*"', record["text"]):
                raise ValueError(f"the extension of {path} names no format. Give --format.")
            reader = _Reader(record, where, field, holds, tokenizer)
        sequences.append(reader.sequence(record, where))
    if reader is None:
        raise ValueError(f"{path} is empty. Give it one sequence a line.")
    if not any(map(len, sequences)):
        raise ValueError(f"{path} holds no tokens: every record is empty.")
    has_fields = named not in (None, "text")
    where = f", from the field {reader.field!r}" if has_fields else ""
    return Corpus(sequences, f"Read {source}{where}. The unit is {reader.unit()}.")


class _Reader:
    """Turns one field of each record into tokens. The first record decides which."""

    def __init__(
        self,
        first: Mapping[str, Any],
        where: str,
        field: str | None,
        holds: str | None,
        tokenizer: str | None,
    ) -> None:
        known = [key for name in _KNOWN_FIELDS for key in first if key.lower() == name]
        if tokenizer:
            known.sort(key=lambda key: key.lower() not in ("text", "messages"))
        if not (field := field or next(iter(known), None)):
            raise ValueError(
                f"{where}: expected one of the fields {list(_KNOWN_FIELDS)}, got "
                f"{list(first)!s:.200}. Give --field and --holds."
            )
        if not (holds := holds or _KNOWN_FIELDS.get(field.lower())):
            raise ValueError(f"give --holds, to say what is in the field {field!r}.")
        if tokenizer and holds not in ("text", "messages"):
            raise ValueError(f"--tokenizer needs text or messages, but {field!r} holds {holds}.")
        self.field = field
        self._holds = holds
        self._name = tokenizer
        self._was_padded = False
        self._tokenizer = _load(tokenizer) if tokenizer else None

    def unit(self) -> str:
        if self._holds in ("ids", "lengths"):
            unpadded = ", without the padding that attention_mask marks" * self._was_padded
            return f"the token, as the file's {self._holds} give it{unpadded}"
        if self._tokenizer is None:
            return "the UTF-8 byte, which counts as a token here; give --tokenizer for real ones"
        template = ", under its chat template" * (self._holds == "messages")
        return f"the token of {self._name}{template}"

    def sequence(self, record: Mapping[str, Any], where: str) -> np.ndarray:
        if self.field not in record:
            raise ValueError(f"{where}: no field {self.field!r}, only {list(record)!s:.200}.")
        value = record[self.field]
        what = f'{where}: "{self.field}"'
        if self._holds == "text":
            return self._from_text(value, what)
        if self._holds == "messages":
            return self._from_messages(_parsed(value, what), what)
        if self._holds == "lengths":
            return np.broadcast_to(np.int32(0), _length(value, what))
        ids = _ints(_parsed(value, what), what, INT32_MAX)
        keys = {key.lower(): key for key in record}
        own_mask = f"{self.field.lower().removesuffix('input_ids')}attention_mask"
        name = keys.get(own_mask) or keys.get("attention_mask", "")
        if not name or (mask := record[name]) is None:
            return ids
        what = f'{where}: "{name}"'
        real = _ints(_parsed(mask, what), what, 1).astype(bool)
        if real.shape != ids.shape:
            raise ValueError(f"{what} has {len(real)} entries for {len(ids)} ids.")
        self._was_padded |= not real.all()
        return ids[real]

    def _from_text(self, text: object, what: str) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"{what} must be a string, got {text!r:.40}.")
        try:
            as_bytes = as_tokens(text)
        except UnicodeEncodeError:
            raise ValueError(f"{what} holds half of a surrogate pair.") from None
        if self._tokenizer is None:
            return as_bytes
        return np.array(self._tokenizer(text, verbose=False)["input_ids"], np.int32)

    def _from_messages(self, messages: object, what: str) -> np.ndarray:
        if not isinstance(messages, list) or not all(
            isinstance(m, dict) and isinstance(m.get("content"), str | None) and "role" in m
            for m in messages
        ):
            raise ValueError(f'{what} must be a list of objects with "role" and a text "content".')
        if self._tokenizer is None or not messages:
            return self._from_text("".join(m.get("content") or "" for m in messages), what)
        if not self._tokenizer.chat_template:
            raise ValueError(f"the tokenizer {self._name} has no chat template for messages.")
        try:
            chat = self._tokenizer.apply_chat_template(messages, return_dict=True)
        except Exception as error:
            raise ValueError(f"{what} is refused by the chat template: {error}") from None
        return np.array(chat["input_ids"], np.int32)


def _load(name: str) -> Any:
    try:
        return require("transformers", "transformers").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"cannot load the tokenizer {name!r}: {reason}") from None


def _parsed(value: object, what: str) -> object:
    """A cell of a table, or a line of text, holds its number or its list as JSON."""
    return files.parse_json(value, what) if isinstance(value, str) else value


def _is_whole(value: Any, most: int) -> bool:
    """pandas and spreadsheets write 3 as 3.0."""
    kinds = (int, float, bool) if most == 1 else (int, float)
    return type(value) in kinds and 0 <= value <= most and value == int(value)


def _length(value: Any, what: str) -> int:
    with contextlib.suppress(ValueError):
        if _is_whole(number := float(value) if isinstance(value, str) else value, MAX_SLOTS):
            return int(number)
    raise ValueError(f"{what} must be a whole number from 0 to {MAX_SLOTS}, got {value!r:.40}.")


def _ints(values: object, what: str, most: int) -> np.ndarray:
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        (values,) = values
    wrong = [x for x in values if not _is_whole(x, most)] if isinstance(values, list) else [values]
    if wrong:
        raise ValueError(f"{what} must be a list of ints from 0 to {most}, got {wrong[0]!r:.40}.")
    return np.array(values, np.int32)
