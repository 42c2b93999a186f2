"""A source and a target of different lengths, in two buffers."""

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpack
from jaxpack.data import PackedBatches, pack_sequences, pack_stream
from tests import reference
from tests.backends import normal
from tests.jaxpack.data.examples import ids_of, rows_of

PAIRS = [{"input_ids": [1, 2, 3], "labels": [7, 8]}, {"input_ids": [4], "labels": [9]}]
OPTIONS = {"buckets": [5], "max_segments": 2, "targets": {"labels": 4}}
EXPECTED = {
    "input_ids": [1, 2, 3, 4, 0],
    "segment_ids": [1, 1, 1, 2, 0],
    "positions": [0, 1, 2, 0, 0],
    "labels": [7, 8, 9, -100],
    "labels_segment_ids": [1, 1, 2, 0],
    "labels_positions": [0, 1, 0, 0],
    "num_labels": 3,
    "example_ids": [0, 1],
}


@pytest.mark.parametrize(
    "pack",
    [
        lambda examples: PackedBatches(examples, shuffle=False, **OPTIONS)[0],
        lambda examples: next(pack_stream(examples, shuffle=False, **OPTIONS)),
        lambda examples: pack_sequences(examples, **OPTIONS),
    ],
)
@pytest.mark.parametrize(
    "examples",
    [
        PAIRS,
        datasets.Dataset.from_list(PAIRS),
        [{name: np.array([x]) for name, x in pair.items()} for pair in PAIRS],
    ],
    ids=["lists", "arrow", "return_tensors"],
)
def test_known_values(pack, examples):
    assert {name: x.tolist() for name, x in pack(examples).items()} == EXPECTED


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5)), min_size=1, max_size=30))
def test_every_pair_is_whole_and_has_one_id_in_both_buffers(sizes):
    examples = [{"input_ids": [at] * n, "t": [-at] * m} for at, (n, m) in enumerate(sizes)]
    batches = PackedBatches(examples, buckets=[8, 16], rows=2, targets={"t": [3, 7]})
    for row in rows_of(batches):
        assert row["t"].dtype == np.int64
        for number, at in enumerate(ids_of(row), 1):
            own = row["t_segment_ids"] == number
            assert row["t"][own].tolist() == examples[at]["t"]
            assert row["t_positions"][own].tolist() == [*range(own.sum())]
            assert (
                row["input_ids"][row["segment_ids"] == number].tolist() == examples[at]["input_ids"]
            )
    assert sorted(at for row in rows_of(batches) for at in ids_of(row)) == [*range(len(sizes))]


def test_each_target_attends_to_its_own_source():
    batch = pack_sequences(PAIRS, **OPTIONS)
    table = normal(0, 10, 2, 4)
    q = table[batch["labels"].clip(0)]
    k = table[batch["input_ids"]]
    ids = batch["labels_segment_ids"]
    out = jaxpack.segment_attention(q, k, k, ids, key_segment_ids=batch["segment_ids"])
    for got, pair in zip(jaxpack.data.split_sequences(out, ids), PAIRS, strict=True):
        q = table[pair["labels"]]
        k = table[pair["input_ids"]]
        ones = np.ones(len(q), int), np.ones(len(k), int)
        alone = reference.segment_attention(q, k, k, ones[0], key_segment_ids=ones[1])
        np.testing.assert_allclose(got, alone, atol=1e-5)


@pytest.mark.parametrize(("empty", "dtype"), [([], np.int64), (np.zeros(0, "f"), np.float32)])
def test_an_empty_target_keeps_its_dtype(empty, dtype):
    assert pack_sequences([{"input_ids": [1], "labels": empty}], **OPTIONS)["labels"].dtype == dtype


def test_a_source_can_be_truncated_and_its_target_stays_whole():
    batch = PackedBatches(PAIRS[:1], buckets=2, targets={"labels": 2}, overlong="truncate")[0]
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([1, 2], [7, 8])


@pytest.mark.parametrize(
    ("examples", "options", "match"),
    [
        (PAIRS, {"targets": {"labels": 1}, "overlong": "truncate"}, r"targets\['labels'\] is 1"),
        (PAIRS, {"buckets": 2, "overlong": "split"}, "cannot be split from its target"),
        (PAIRS, {"images": {"labels": 4}}, "Name each field once"),
        (PAIRS, {"targets": "labels"}, "targets must map each field"),
        (PAIRS, {"targets": None}, "images= or targets="),
        ([*PAIRS, {"input_ids": [1]}], {}, "example 2 has no field 'labels'"),
        ([{"input_ids": [1], "labels": "text"}], {}, "Tokenize text first"),
    ],
)
def test_bad_input(examples, options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        list(PackedBatches(examples, **OPTIONS | options))
