"""What pandas and Hugging Face datasets need. Neither is imported unless the caller uses it."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np


def _is(value: object, module: str, *names: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def by_position(examples: Any) -> Any:
    """The rows of a pandas frame or series as a list. Anything else is returned as it is."""
    if _is(examples, "pandas", "DataFrame"):
        return examples.to_dict("records")
    return examples.tolist() if _is(examples, "pandas", "Series") else examples


def refuse_other_index(examples: Any, name: str, column: object) -> None:
    """Labels that disagree with positions could mean either."""
    if not _is(examples, "pandas", "Series", "DataFrame"):
        return
    if isinstance(column, Mapping):
        agrees = examples.index.tolist() == list(range(len(examples)))
    else:
        agrees = not _is(column, "pandas", "Series") or examples.index.equals(column.index)  # type: ignore[attr-defined]
    if not agrees:
        raise ValueError(
            f"{name} is labelled in another order than the examples, which are read by position. "
            "Give a list in the examples' order, or a Series with their index."
        )


def refuse_shuffled_index(examples: Any, order_version: int) -> None:
    """A position stored in order 1 or 2 counts such examples by their labels."""
    if order_version > 2 or not _is(examples, "pandas", "Series", "DataFrame"):
        return
    index = examples.index
    if not index.is_monotonic_increasing and set(index) == set(range(len(index))):
        raise ValueError(
            f"the examples have a shuffled index, by which order {order_version} numbers them, but "
            "they are read by position. To resume a stored run, pass examples.sort_index(). "
            "Otherwise, pass examples.reset_index(drop=True)."
        )


def is_hugging_face_stream(examples: object) -> bool:
    return _is(examples, "datasets", "IterableDataset")


def is_arrow_column(examples: Any, name: str) -> bool:
    """Whether a Hugging Face dataset stores the field just as its examples will show it."""
    return (
        _is(examples, "datasets", "Dataset")
        and examples.format["type"] != "custom"
        and name in examples.column_names
    )


def only_columns(examples: Any, names: Collection[str], optional: str) -> Any:
    """A Hugging Face dataset that reads no other columns. Anything else is returned as it is."""
    if not all(is_arrow_column(examples, name) for name in names):
        return examples
    return examples.select_columns([x for x in examples.column_names if x in (*names, optional)])


def arrow_lengths(examples: Any, name: str) -> np.ndarray:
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


def arrow_patches(examples: Any, name: str) -> tuple[np.ndarray | None, bool]:
    """For a column of lists of lists, each example's inner entries, and whether any is ragged."""
    import pyarrow as pa

    def plain(array: Any) -> Any:
        return array.storage if isinstance(array, pa.ExtensionArray) else array

    totals = [np.zeros(0, np.int64)]
    is_ragged = False
    for table in examples.select_columns(name).with_format("arrow").iter(10_000):
        for lists in map(plain, table[name].chunks):
            if not hasattr(images := plain(lists.flatten()), "value_lengths"):
                return None, False
            counts, sizes = (x.value_lengths().fill_null(0).to_numpy() for x in (lists, images))
            owners = np.arange(len(lists)).repeat(counts)
            totals.append(np.bincount(owners, sizes, len(lists)).astype(np.int64))
            is_ragged |= bool(((np.diff(owners) == 0) & (np.diff(sizes) != 0)).any())
    return np.concatenate(totals), is_ragged


def integer_columns(examples: Any) -> set[str]:
    """The fields that Arrow stores as integers, in lists or not. A NaN in one was a null."""
    is_custom = _is(examples, "datasets", "Dataset") and examples.format["type"] == "custom"
    if is_custom or not _is(examples, "datasets", "Dataset", "IterableDataset"):
        return set()
    import pyarrow as pa

    def holds_integers(kind: Any) -> bool:
        inner = getattr(kind, "value_type", None)
        return (
            holds_integers(inner) if isinstance(inner, pa.DataType) else pa.types.is_integer(kind)
        )

    schema = examples.features.arrow_schema if examples.features else ()
    return {field.name for field in schema if holds_integers(field.type)}


def class_columns(examples: Any) -> tuple[str, ...]:
    """The fields that a Hugging Face dataset declares as `ClassLabel`, or as lists of them."""
    if not _is(examples, "datasets", "Dataset", "IterableDataset"):
        return ()
    return tuple(
        name
        for name, kind in (examples.features or {}).items()
        if _is(getattr(kind, "feature", kind), "datasets", "ClassLabel")
    )


def telling_examples(examples: Any) -> list[int]:
    """For each column of numbers in Arrow, the examples that show all of its Python types."""
    if not _is(examples, "datasets", "Dataset") or examples.format["type"] is not None:
        return []
    import pyarrow as pa
    import pyarrow.compute as pc

    found = set()
    for field in examples.data.schema:
        has_nulls = pa.types.is_primitive(field.type) and examples.data[field.name].null_count
        if has_nulls or field.type == pa.uint64():
            column = examples.select_columns(field.name).with_format("arrow")[:][field.name]
            found |= {pc.index(column.is_null(), True), pc.index(column, pc.max(column))}
    return sorted(at.as_py() for at in found if at.as_py() >= 0)
