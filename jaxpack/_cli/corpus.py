"""Real text as token sequences: a user's file, or the standard library's docstrings."""

import argparse
import array
import ast
import sysconfig
from collections.abc import Callable, Mapping
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpack._cli import files
from jaxpack._cli.cells import as_ints, as_length
from jaxpack._cli.chats import Chat, read_chat
from jaxpack._cli.misreads import TextLines, Totals
from jaxpack._core.runtime.extras import require
from jaxpack._core.sizes import INT32_MAX

_KNOWN_FIELDS = {"input_ids": "ids", "text": "text", "messages": "messages", "length": "lengths"}
_ZERO = bytes(4)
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
    add("--delimiter", help="what separates the cells of a table, such as ';'")
    add("--quotes", choices=files.QUOTES, help="whether quotes enclose a cell, or are its text")
    add("--field", help=f"the field to read; by default the first of {', '.join(_KNOWN_FIELDS)}")
    add(
        "--holds",
        choices=_KNOWN_FIELDS.values(),
        help="what is in a line, or in a field of another name",
    )
    add("--tokenizer", metavar="NAME", help="a transformers tokenizer; without it, text is bytes")


def options_in(args: argparse.Namespace) -> dict[str, str | None]:
    names = "format", "field", "holds", "tokenizer", "delimiter", "quotes"
    return {name: getattr(args, name) for name in names}


def read_corpus(path: Path | None, **options: str | None) -> Corpus:
    """The options are those of the command line. Any fault is a `ValueError` of one line."""
    sequences: list[np.ndarray] = []
    description = _scan(path, lambda x: sequences.append(x.astype(np.int32, copy=False)), **options)
    return Corpus(sequences, description)


def read_lengths(path: Path | None, **options: str | None) -> tuple[np.ndarray, str]:
    """As `read_corpus`, but only the length of each sequence is kept."""
    lengths = array.array("q")
    description = _scan(path, lambda x: lengths.append(len(x)), **options)
    return np.frombuffer(lengths, np.int64), description


def _scan(
    path: Path | None,
    keep: Callable[[np.ndarray], None],
    format: str | None = None,
    field: str | None = None,
    holds: str | None = None,
    tokenizer: str | None = None,
    delimiter: str | None = None,
    quotes: str | None = None,
) -> str:
    """Give each sequence to `keep`, and say how the file was read."""
    records: files.Records
    lines = None
    if path is None:
        kind = "text"
        records = (("the docstrings", {"text": text}) for text in docstrings())
        source = "the standard library's docstrings"
    else:
        kind = format or files.format_of(path) or "text"
        records = files.read_records(path, kind, delimiter, quotes)
        source = f"{path} as {files.FORMATS[kind]}"
        if kind == "text" and not holds:
            lines = TextLines(path, is_format_given=bool(format))
    reader = None
    totals = None
    has_tokens = False
    for where, found in records:
        record = found if isinstance(found, Mapping) else _bare(found, where, field, holds)
        if reader is None:
            reader = _Reader(record, where, field, holds, tokenizer)
            if reader.holds == "lengths" or kind in files.TABLES:
                is_sheet = kind in (*files.TABLES, "text")
                totals = Totals(are_lengths=reader.holds == "lengths", is_sheet=is_sheet)
            if kind != "text" and record is found:
                source += f", from the field {reader.field!r}"
        sequence = reader.sequence(record, where)
        keep(sequence)
        has_tokens |= len(sequence) > 0
        if lines:
            lines.see(record["text"])
        if totals:
            totals.see(record, where, len(sequence))
    if reader is None:
        raise ValueError(f"{path} is empty. Give it one sequence a line.")
    if not has_tokens:
        raise ValueError(f"{path} holds no tokens: every record is empty.")
    if lines:
        lines.finish()
    if totals:
        totals.finish()
    return f"Read {source}. The unit is {reader.unit()}."


def _bare(value: object, where: str, field: str | None, holds: str | None) -> Mapping[str, Any]:
    """A record that has no fields. A number can only be a length, but a list could be several."""
    if field or not (holds or isinstance(value, Number)):
        advice = "Leave out --field." if field else "Give --holds, to say what it is."
        raise ValueError(f"{where}: expected an object with fields, got {value!r:.40}. {advice}")
    names = {kind: name for name, kind in _KNOWN_FIELDS.items()}
    return {names[holds or "lengths"]: value}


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
                f"{list(first)!s:.200}. Give --field and --holds. A table needs its header first."
            )
        if not (holds := holds or _KNOWN_FIELDS.get(field.lower())):
            raise ValueError(f"give --holds, to say what is in the field {field!r}.")
        if tokenizer and holds not in ("text", "messages"):
            raise ValueError(f"--tokenizer needs text or messages, but {field!r} holds {holds}.")
        self.field = field
        self.holds = holds
        self._name = tokenizer
        self._was_padded = False
        self._is_template_checked = False
        self._tokenizer = _load(tokenizer) if tokenizer else None

    def unit(self) -> str:
        if self.holds in ("ids", "lengths"):
            unpadded = ", without the padding that attention_mask marks" * self._was_padded
            return f"the token, as the file's {self.holds} give it{unpadded}"
        if self._tokenizer is None:
            return "the UTF-8 byte, which counts as a token here; give --tokenizer for real ones"
        template = ", under its chat template" * (self.holds == "messages")
        return f"the token of {self._name}{template}"

    def sequence(self, record: Mapping[str, Any], where: str) -> np.ndarray:
        if self.field not in record:
            raise ValueError(f"{where}: no field {self.field!r}, only {list(record)!s:.200}.")
        value = record[self.field]
        what = f'{where}: "{self.field}"'
        if self.holds == "text":
            return self._from_text(value, what)
        if self.holds == "messages":
            return self._from_chat(read_chat(record, self.field, what))
        if self.holds == "lengths":
            return np.ndarray(as_length(value, what), np.int32, _ZERO, strides=(0,))
        ids = as_ints(value, what, INT32_MAX)
        keys = {key.lower(): key for key in record}
        own_mask = f"{self.field.lower().removesuffix('input_ids')}attention_mask"
        name = keys.get(own_mask) or keys.get("attention_mask", "")
        if not name or (mask := record[name]) is None:
            return ids
        what = f'{where}: "{name}"'
        real = as_ints(mask, what, 1).astype(bool)
        if real.shape != ids.shape:
            raise ValueError(f"{what} has {len(real)} entries for {len(ids)} ids.")
        self._was_padded |= not real.all()
        return ids[real]

    def _from_text(self, text: object, what: str) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"{what} must be a string, got {text!r:.40}.")
        if isinstance(text, files.MaybeQuoted):
            raise ValueError(f"{what} is in quotes. {files.QUOTES_ADVICE}")
        try:
            as_bytes = np.frombuffer(text.encode("utf-8"), np.uint8)
        except UnicodeEncodeError:
            raise ValueError(f"{what} holds half of a surrogate pair.") from None
        if self._tokenizer is None:
            return as_bytes
        return np.array(self._tokenizer(text, verbose=False)["input_ids"], np.int32)

    def _from_chat(self, chat: Chat) -> np.ndarray:
        if self._tokenizer is None:
            return self._from_text(chat.text(), chat.what)
        if not chat.messages:
            return np.zeros(0, np.int32)
        if not self._tokenizer.chat_template:
            raise ValueError(f"the tokenizer {self._name} has no chat template for messages.")
        if not self._is_template_checked:
            chat.check_template(self._tokenizer)
            self._is_template_checked = True
        return np.array(chat.ids(self._tokenizer), np.int32)


def _load(name: str) -> Any:
    try:
        return require("transformers", "transformers").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"cannot load the tokenizer {name!r}: {reason}") from None
