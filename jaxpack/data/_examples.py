"""Reading examples, and their lengths, from whatever holds them."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from jaxpack.data._lengths import as_lengths
from jaxpack.data._options import Options

Record = Mapping[str, Any]


class Examples(Protocol):
    """A list, an array or a dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def as_record(example: object, options: Options) -> Record:
    if isinstance(example, Mapping):
        return example
    if isinstance(example, tuple) and example and np.ndim(example[0]):
        raise TypeError(
            f"an example is a tuple of {len(example)} fields, which have no names. "
            f"Make it a dict, with the tokens under {options.tokens!r}."
        )
    return {options.tokens: example}


def read(examples: Examples, ids: list[int], options: Options) -> list[Record]:
    """Hugging Face and torch datasets may offer `__getitems__`, which reads many at once."""
    read_many = getattr(examples, "__getitems__", None)
    found = read_many(ids) if ids and read_many else [examples[at] for at in ids]
    return [as_record(example, options) for example in found]


def field_of(record: Record, name: str, example: int) -> Any:
    try:
        return record[name]
    except KeyError:
        raise ValueError(
            f"example {example} has no field {name!r}, only {list(record)}. "
            "Check the names given as tokens=, images= and groups=."
        ) from None


def sizes_of(record: Record, example: int, options: Options) -> list[int]:
    """The example's number of tokens, then its number of entries in each image field."""
    tokens = field_of(record, options.tokens, example)
    images = [record.get(name) for name in options.images]
    try:
        if isinstance(tokens, str | bytes):
            raise TypeError
        return [len(tokens), *[0 if value is None else len(value) for value in images]]
    except TypeError:
        came = {name: type(record.get(name)).__name__ for name in (options.tokens, *options.images)}
        raise TypeError(
            f"example {example} must hold lists or arrays, got {came}. "
            "Tokenize text first, and put a single image in a list."
        ) from None


def measure(examples: Any, lengths: object, options: Options) -> np.ndarray:
    """`sizes_of` every example, as `(1 + image fields, examples)`."""
    names = [options.tokens, *options.images]
    if lengths is None and all(_is_arrow_column(examples, name) for name in names):
        lengths = {name: _arrow_lengths(examples, name) for name in names}
    if lengths is None:
        records = (as_record(examples[at], options) for at in range(len(examples)))
        sizes = (size for at, r in enumerate(records) for size in sizes_of(r, at, options))
        return np.fromiter(sizes, np.int64).reshape(-1, len(names)).T
    by_name = lengths if isinstance(lengths, Mapping) else {options.tokens: lengths}
    if set(by_name) != set(names):
        raise ValueError(
            f"lengths covers {list(by_name)}, but the plan needs {names}. "
            "Give a dict with the len() of each of those fields for every example."
        )
    columns = [as_lengths("lengths", by_name[name]) for name in names]
    for column in columns:
        _refuse_other_count("lengths", column, examples)
    return np.stack(columns)


def group_numbers(examples: Any, groups: Any, options: Options) -> np.ndarray:
    """Number the groups from 0, in the order in which they first appear."""
    keys: Iterable[object] = groups
    if isinstance(groups, str) and _is_arrow_column(examples, groups):
        keys = examples.with_format("arrow")[groups].to_pylist()
    elif isinstance(groups, str):
        records = (as_record(examples[at], options) for at in range(len(examples)))
        keys = (field_of(record, groups, at) for at, record in enumerate(records))
    elif not isinstance(groups, Iterable):
        raise TypeError(f"groups must be a field's name or a key for each example, got {groups!r}.")
    seen: dict[Hashable, int] = {}
    numbers = np.fromiter((seen.setdefault(group_key(key), len(seen)) for key in keys), np.int64)
    _refuse_other_count("groups", numbers, examples)
    return numbers


def group_key(value: object) -> Hashable:
    """A tensor hashes by identity, so it is replaced by its value."""
    key = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(key, int | str | bytes | tuple):
        raise TypeError(f"groups must hold an int or a string for each example, got {key!r:.60}.")
    return key


def _refuse_other_count(name: str, values: np.ndarray, examples: Examples) -> None:
    if len(values) != len(examples):
        raise ValueError(
            f"{name} has {len(values)} entries for {len(examples)} examples. Give one for each."
        )


def _is_arrow_column(examples: Any, name: str) -> bool:
    """Whether a Hugging Face dataset stores the field just as its examples will show it."""
    dataset = getattr(sys.modules.get("datasets"), "Dataset", ())
    return (
        isinstance(examples, dataset)
        and examples.format["type"] != "custom"
        and name in examples.column_names
    )


def _arrow_lengths(examples: Any, name: str) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    lengths = [np.zeros(0, np.int64)]
    for table in examples.select_columns(name).with_format("arrow").iter(10_000):
        for chunk in table[name].chunks:
            lists = chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk
            if not hasattr(lists, "value_lengths"):
                raise TypeError(
                    f"the column {name!r} must hold lists, got {lists.type}. "
                    "Tokenize text first, and put a single image in a list."
                )
            lengths.append(pc.fill_null(lists.value_lengths(), 0).to_numpy())
    return np.concatenate(lengths)
