"""Reading examples, and their lengths, from whatever holds them."""

import copy
from array import array as typed_list
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NoReturn, Protocol

import numpy as np

from jaxpack._core.columns.entries import MASK
from jaxpack.data._lengths import as_lengths
from jaxpack.data._options import Options
from jaxpack.data._read import tables
from jaxpack.data._read.dtypes import Dtypes, as_numbers

Record = Mapping[str, Any]


class Examples(Protocol):
    """A list, an array or a dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


class Source:
    """The examples of a dataset as records, and the dtypes of those that have been seen."""

    def __init__(self, examples: Examples, options: Options) -> None:
        if options.kept is not None:
            examples = tables.only_columns(examples, options.kept, MASK)
        self.examples = examples
        self.options = options
        self.dtypes = Dtypes()
        self._integers = tables.integer_columns(examples)
        self._lengths: np.ndarray | None = None

    def read(self, ids: list[int]) -> list[Record]:
        """Hugging Face and torch datasets may offer `__getitems__`, which reads many at once."""
        read_many = getattr(self.examples, "__getitems__", None)
        try:
            found = read_many(ids) if ids and read_many else [self.examples[at] for at in ids]
            return [self._record(example, at) for example, at in zip(found, ids, strict=True)]
        except StopIteration as error:
            raise RuntimeError(
                f"reading examples {ids!s:.60} raised StopIteration, which a loop would take for "
                "the end of the batches. Mend the dataset's __getitem__."
            ) from error

    def __iter__(self) -> Iterator[Record]:
        return (self._record(self.examples[at], at) for at in range(len(self.examples)))

    def _record(self, example: object, number: int) -> Record:
        record = as_record(example, number, self.options)
        if not self._integers and _is_plain(record.get(self.options.tokens)):
            return record
        if has_batch_axis(record, self.options) and not self._tokens_are_rows:
            record = without_batch_axis(record, self.options)
        refuse_nulls(record, number, self.options, self._integers)
        return record

    @cached_property
    def _tokens_are_rows(self) -> bool:
        def record(at: int) -> Record:
            return as_record(self.examples[at], at, self.options)

        if self._lengths is None:
            return any(
                tokens_are_rows(record(at), self.options) for at in range(len(self.examples))
            )
        longest = int(self._lengths.argmax())
        return self._lengths[longest] == _length(record(longest).get(self.options.tokens))

    def measure(self, lengths: object) -> np.ndarray:
        """`sizes_of` every example, as `(1 + image fields, examples)`."""
        examples = self.examples
        options = self.options
        names = options.measured
        if lengths is None and all(tables.is_arrow_column(examples, name) for name in names):
            chosen = (*options.spread, *(options.kept or ()))
            if len(examples) and not all(tables.is_arrow_column(examples, x) for x in chosen):
                # A wrong name is refused now, and not at the first batch.
                self.read([0])
            found = {name: tables.arrow_lengths(examples, name) for name in names}
            for name in options.images.keys() - options.targets:
                patches, is_ragged = tables.arrow_patches(examples, name)
                if patches is not None and (is_ragged or name in options.ragged):
                    options.ragged.add(name)
                    found[name] = patches
            # If no example seems longer than one token, what Arrow counted may be a batch axis.
            lengths = found if found[options.tokens].max(initial=0) > 1 else None
        if lengths is None:
            return self._read_sizes()
        by_name = lengths if isinstance(lengths, Mapping) else {options.tokens: lengths}
        if set(by_name) != set(names):
            raise ValueError(
                f"lengths covers {list(by_name)}, but the plan needs {names}. "
                "Give a dict with the len() of each of those fields for every example."
            )
        columns = [as_lengths("lengths", by_name[name]) for name in names]
        for column in columns:
            self._refuse_other_count("lengths", column)
        self._lengths = columns[0]
        telling = tables.telling_examples(examples)
        for at, record in zip(telling, self.read(telling), strict=True):
            see(record, at, self.dtypes, options)
        return np.stack(columns)

    def _read_sizes(self) -> np.ndarray:
        options = self.options
        sizes = typed_list("q")
        for at, record in enumerate(self):
            if notice_ragged_images(record, options):
                # Earlier examples were counted in images, and not in patches.
                return self._read_sizes()
            sizes.extend(sizes_of(record, at, options))
            see(record, at, self.dtypes, options)
        return np.array(sizes, np.int64).reshape(-1, 1 + len(options.images)).T

    def group_numbers(self, groups: Any) -> np.ndarray:
        """Number the groups from 0, in the order in which they first appear."""
        examples: Any = self.examples
        keys: Iterable[object] = groups
        if isinstance(groups, str) and tables.is_arrow_column(examples, groups):
            keys = examples.with_format("arrow")[groups].to_pylist()
        elif isinstance(groups, str):
            keys = (field_of(record, groups, at) for at, record in enumerate(self))
        elif isinstance(groups, Mapping):
            if missing := [at for at in range(len(examples)) if at not in groups]:
                raise ValueError(
                    f"groups has no entry for example {missing[0]}. Give one for each."
                )
            keys = [groups[at] for at in range(len(examples))]
        elif isinstance(groups, set | frozenset) or not isinstance(groups, Iterable):
            raise TypeError(
                f"groups must be a field's name or a key for each example, got {groups!r:.60}."
            )
        seen: dict[Hashable, int] = {}
        numbers = np.fromiter((seen.setdefault(group_key(k), len(seen)) for k in keys), np.int64)
        self._refuse_other_count("groups", numbers)
        return numbers

    def _refuse_other_count(self, name: str, values: np.ndarray) -> None:
        if len(values) != (count := len(self.examples)):
            raise ValueError(
                f"{name} has {len(values)} entries for {count} examples. Give one for each."
            )


def as_record(example: object, number: int, options: Options) -> Record:
    """The example's fields, or those of them that were chosen."""
    record = example if isinstance(example, Mapping) else _unnamed(example, options)
    if options.kept is None and not options.spread:
        return record
    for name in options.kept or options.spread:
        if name not in record and (name not in options.images or name in options.targets):
            field_of(record, name, number)
    if options.kept is None:
        return record
    # A mask that is kept is checked in its batch.
    if MASK in record and MASK not in options.kept and _hides(record[MASK], record[options.tokens]):
        refuse_padded(number)
    return {name: record[name] for name in record if name in options.kept}


def _hides(mask: object, tokens: Any) -> bool:
    """Whether the mask is that of these tokens, and has a zero."""
    array = as_numbers(mask)
    return array is not None and not array.all() and array.shape == np.shape(tokens)[: array.ndim]


def refuse_padded(example: int) -> NoReturn:
    raise ValueError(
        f"example {example} has zeros in its attention_mask, so its padding would be packed as "
        "tokens. Tokenize without padding."
    )


def _unnamed(example: object, options: Options) -> Record:
    if isinstance(example, tuple) and example and np.ndim(example[0]):
        raise TypeError(
            f"an example is a tuple of {len(example)} fields, which have no names. "
            f"Make it a dict, with the tokens under {options.tokens!r}."
        )
    return {options.tokens: example}


def snapshot(record: Record, options: Options) -> Record:
    """A copy that the example's maker cannot change by reusing its dict, lists or arrays."""

    def copied(name: str, value: Any) -> object:
        is_array = hasattr(value, "shape") or (isinstance(value, list) and value)
        array = as_numbers(value) if is_array and name not in options.per_example else None
        return copy.deepcopy(value) if array is None else array.copy()

    return {name: copied(name, value) for name, value in record.items()}


def see(record: Record, example: int, dtypes: Dtypes, options: Options) -> None:
    for name, value in record.items():
        if name not in options.images or name in options.targets:
            dtypes.see(name, value)
            if dtypes.is_mixed(name) and name not in options.per_example:
                refuse_mixed(name, example, value)


def refuse_mixed(name: str, example: int, value: object) -> NoReturn:
    raise TypeError(
        f"{name!r} of example {example} is {value!r:.60}, so the field holds numbers in some "
        "examples, and None or other objects in others. Replace those values, list the other "
        "fields in fields=, or name this one in per_example= to get objects."
    )


def _is_plain(tokens: object) -> bool:
    """The usual case, which has neither a batch axis nor a NaN."""
    return isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "iu"


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else 0


def has_batch_axis(record: Record, options: Options) -> bool:
    """Whether the tokens are integers of shape `(1, n)`, as `return_tensors` gives them."""
    if _length(tokens := record.get(options.tokens)) != 1 or (array := as_numbers(tokens)) is None:
        return False
    return array.ndim == 2 and (array.dtype.kind in "iu" or not array.size)


def tokens_are_rows(record: Record, options: Options) -> bool:
    """Whether each of several tokens is a row of numbers. Then `(1, n)` is one such token."""
    tokens: Any = record.get(options.tokens)
    return _length(tokens) > 1 and np.ndim(tokens[0]) > 0


def without_batch_axis(record: Record, options: Options) -> Record:
    shape = np.shape(record[options.tokens])
    whole = {*options.per_example, *options.images}.difference(options.targets)

    def opened(name: str, value: object) -> object:
        if name in whole or _length(value) != 1 or (array := as_numbers(value)) is None:
            return value
        has_axis = array.ndim > 1 if name in options.targets else array.shape[:2] == shape
        return array[0] if has_axis or name in options.spread else value

    return {name: opened(name, value) for name, value in record.items()}


def refuse_nulls(record: Record, example: int, options: Options, integers: Collection[str]) -> None:
    """Arrow turns a list of integers with a null into floats with a NaN."""
    for name in (options.tokens, *options.targets, *integers):
        value: Any = record.get(name)
        if not hasattr(value, "dtype") or (name not in integers and np.ndim(value) != 1):
            continue
        array = np.asarray(value)
        if array.dtype.kind != "f" or not (is_null := np.isnan(array)).any():
            continue
        if name in integers or (array[~is_null] % 1 == 0).all():
            raise ValueError(
                f"{name!r} of example {example} holds a null, which has become NaN. "
                "Fill it in, or filter the example out."
            )


def has_ragged_images(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_
    return is_list and len({_length(image) for image in value}) > 1


def notice_ragged_images(record: Record, options: Options) -> bool:
    """Add the fields with images of different sizes to `options.ragged`. Say if any was new."""
    regular = (name for name in options.images if name not in {*options.ragged, *options.targets})
    found = [name for name in regular if has_ragged_images(record.get(name))]
    options.ragged.update(found)
    return bool(found)


def field_of(record: Record, name: str, example: int) -> Any:
    try:
        return record[name]
    except KeyError:
        raise ValueError(
            f"example {example} has no field {name!r}, only {list(record)}. "
            "Check the names given as tokens=, images=, targets=, groups=, fill= and fields=."
        ) from None


def sizes_of(record: Record, example: int, options: Options) -> list[int]:
    """The example's number of tokens, then its number of entries in each image field."""
    tokens = field_of(record, options.tokens, example)

    def count(sequence: Any) -> int:
        if isinstance(sequence, str | bytes):
            raise TypeError
        return len(sequence)

    def entries(name: str) -> int:
        if name in options.targets:
            return count(field_of(record, name, example))
        if (value := record.get(name)) is None:
            return 0
        return sum(map(len, value)) if name in options.ragged else len(value)

    try:
        return [count(tokens), *map(entries, options.images)]
    except TypeError:
        came = {name: type(record.get(name)).__name__ for name in options.measured}
        raise TypeError(
            f"example {example} must hold lists or arrays, got {came}. "
            "Tokenize text first, and put a single image in a list."
        ) from None


def group_key(value: object) -> Hashable:
    """A tensor hashes by identity, so it is replaced by its value."""
    key = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(key, int | str | bytes | tuple):
        raise TypeError(f"groups must hold an int or a string for each example, got {key!r:.60}.")
    return key
