"""Examples whose every token says where it came from, and a check of the batches made of them."""

import numpy as np
import pytest

ORDERS = {f"{n}": {"order_version": n} for n in (1, 2, 3)} | {"unshuffled": {"shuffle": False}}
each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


def tokens_of(example, length):
    return 1000 * (example + 1) + np.arange(length, dtype=np.int32)


def make_examples(lengths):
    return [
        {"input_ids": tokens_of(at, n), "labels": -tokens_of(at, n), "reward": at / 2}
        for at, n in enumerate(lengths)
    ]


def skewed_lengths(count, longest=60):
    return [1 + (at * 7919 % 97) ** 2 * longest // 97**2 for at in range(count)]


def rows_of(batches):
    for batch in batches:
        if batch["segment_ids"].ndim == 1:
            yield batch
        else:
            for row in range(len(batch["segment_ids"])):
                yield {name: array[row] for name, array in batch.items()}


def ids_of(row):
    return [example for example in row["example_ids"].tolist() if example >= 0]


def recovered_lengths(batches, align=1):
    """Check every row of `make_examples`, and return (example, start, length) for each segment."""
    found = []
    for row in rows_of(batches):
        ids = ids_of(row)
        offset = 0
        expected = {name: np.zeros(len(row["segment_ids"]), int) for name in row}
        for at, example in enumerate(ids):
            length = int((row["segment_ids"] == at + 1).sum())
            start = int(row["example_offsets"][at]) if "example_offsets" in row else 0
            span = slice(offset, offset + length)
            expected["input_ids"][span] = tokens_of(example, start + length)[start:]
            expected["segment_ids"][span] = at + 1
            expected["positions"][span] = range(length)
            offset += length + -length % align
            found.append((example, start, length))
        expected["labels"] = np.where(expected["input_ids"], -expected["input_ids"], -100)
        for name in ("input_ids", "labels", "segment_ids", "positions"):
            assert row[name].dtype == np.int32
            np.testing.assert_array_equal(row[name], expected[name])
        assert offset <= len(row["segment_ids"])
        assert row["reward"].tolist() == [max(at, 0) / 2 for at in row["example_ids"]]
    return sorted(found)


def whole(lengths):
    return [(at, 0, length) for at, length in enumerate(lengths)]


def assert_same_batches(ours, theirs):
    for left, right in zip(ours, theirs, strict=True):
        assert left.keys() == right.keys()
        for name in left:
            np.testing.assert_array_equal(left[name], right[name])
