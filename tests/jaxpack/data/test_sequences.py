import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpack.data import PackedBatches, pack_sequences, split_sequences
from tests.compilations import compilations

BUCKETS = [4, 16, 64]


@given(
    st.lists(st.lists(st.integers(0, 2**40), max_size=6), max_size=6),
    st.sampled_from([1, 4]),
    st.sampled_from([list, lambda ids: {"input_ids": ids}, lambda ids: np.array(ids, np.int64)]),
)
def test_there_and_back(sequences, align, make):
    batch = pack_sequences(map(make, sequences), buckets=BUCKETS, max_segments=6, align=align)
    expected = []
    for number, ids in enumerate(sequences, 1):
        expected += [(token, number, at) for at, token in enumerate(ids)]
        expected += [(0, 0, 0)] * (-len(expected) % align)
    expected += [(0, 0, 0)] * (min(n for n in BUCKETS if n >= len(expected)) - len(expected))
    columns = (batch[key].tolist() for key in ("input_ids", "segment_ids", "positions"))
    assert list(zip(*columns, strict=True)) == expected
    assert batch["input_ids"].dtype == np.int64
    assert batch["example_ids"].tolist() == [*range(len(sequences))] + [-1] * (6 - len(sequences))
    back = split_sequences(batch["input_ids"], batch["segment_ids"], num_segments=len(sequences))
    assert [ids.tolist() for ids in back] == sequences


@pytest.mark.parametrize(
    "examples",
    [
        [[1, 2], [3]],
        [[1, 2], [0.5]],
        [[1, 0.5], [-3]],
        [[1, True], [np.int8(-3)]],
        [[1, 2**63]],
        [[True, False], [True]],
        [[[1, 2]], [[3]]],
        [
            {"input_ids": [1, 2], "labels": [3, 4], "r": 1},
            {"input_ids": [5], "labels": [6], "r": 0},
        ],
    ],
)
@pytest.mark.parametrize("more", [{}, {"align": 2}, {"fill": 1}])
def test_it_lays_a_batch_out_as_packed_batches_does(examples, more):
    options = {"buckets": [4, 8], "max_segments": 3, **more}
    got = pack_sequences(examples, **options)
    (expected,) = PackedBatches(examples, shuffle=False, **options)
    assert list(got) == list(expected)
    for key in expected:
        np.testing.assert_array_equal(got[key], expected[key], strict=True)
        assert got[key].flags.writeable


@pytest.mark.parametrize(
    ("examples", "options", "error", "message"),
    [
        (
            [[1] * 3, [1] * 2],
            {},
            ValueError,
            "2 examples need 5 slots, but the largest bucket is 4",
        ),
        ([[1], [1] * 3], {"align": 2}, ValueError, r"6 slots \(4 tokens aligned to 2\)"),
        ([[1]] * 3, {}, ValueError, "there are 3 examples, but max_segments is 2"),
        ([{"input_ids": [1], "p": [1, 2]}], {"images": {"p": 1}}, ValueError, "2 slots of 'p'"),
        (["text"], {}, TypeError, "Tokenize text first"),
        ([1, 2], {}, TypeError, "example 0 must hold lists"),
        ([[1], [2, None]], {}, TypeError, r"of example 1 is \[2, None\]"),
        ({"input_ids": [[1]]}, {}, TypeError, "a list of examples, got a dict"),
    ],
)
def test_a_bad_request(examples, options, error, message):
    with pytest.raises(error, match=message):
        pack_sequences(examples, buckets=4, max_segments=2, **options)


def test_a_negative_id_marks_filler():
    assert [x.tolist() for x in split_sequences([5, 6, 7, 8], [1, -1, 1, 2])] == [[5, 7], [8]]


def test_splitting_rows_of_jax_arrays_compiles_nothing():
    values = jax.device_put(np.arange(16, dtype=np.int32).reshape(2, 4, 2))
    with compilations() as seen:
        found = split_sequences(values, jax.device_put(np.array([[3, 1, 0, 3], [1, 0, 0, 0]])))
    assert [x.tolist() for x in found] == [[[2, 3]], [], [[0, 1], [6, 7]], [[8, 9]]]
    assert not seen


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([1, 2], {"num_segments": 1}, ValueError, "holds 2, but ids go from 1 to 1"),
        ([1, 2**40], {}, ValueError, "the number of sequences"),
        ([1], {}, ValueError, "the shape of segment_ids"),
        ([1.0, 2.0], {}, TypeError, "must hold integers"),
    ],
)
def test_bad_ids(ids, options, error, message):
    with pytest.raises(error, match=message):
        split_sequences([7, 8], ids, **options)
