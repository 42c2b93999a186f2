import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack import Buckets
from jaxpack.data import Counts, PackedBatches
from tests.jaxpack.data.examples import (
    assert_same_batches,
    each_order,
    ids_of,
    make_examples,
    recovered_lengths,
    rows_of,
    skewed_lengths,
    whole,
)

LENGTHS = skewed_lengths(200)
EXAMPLES = make_examples(LENGTHS)


class Watched:
    def __init__(self, examples):
        self.examples = examples
        self.reads = []

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.examples[index]


@each_order
@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 28), max_size=50),
    st.none() | st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([1, 4]),
    st.none() | st.integers(1, 4),
)
def test_ranks_move_in_step_and_see_every_example_once(
    order, lengths, rows, num_ranks, align, most
):
    options = {"rows": rows, "num_ranks": num_ranks, "align": align, "max_segments": most}
    options |= order
    ranks = [
        PackedBatches(make_examples(lengths), buckets=[8, 16, 30], rank=rank, **options)
        for rank in range(num_ranks)
    ]
    steps = list(zip(*ranks, strict=True))
    batches = [batch for step in steps for batch in step]
    assert recovered_lengths(batches, align) == whole(lengths)
    leading = () if rows is None else (rows,)
    for step in steps:
        needed = max(
            sum(lengths[at] + -lengths[at] % align for at in ids_of(r)) for r in rows_of(step)
        )
        for batch in step:
            assert batch["input_ids"].shape == (*leading, Buckets([8, 16, 30]).size_for(needed))
            assert batch["reward"].shape == (*leading, most or ranks[0].max_segments)
    held = [len(ids_of(row)) for row in rows_of(batches)]
    assert 0 not in held or max(held) == 1
    slots = sum(batch["input_ids"].size for batch in batches)
    assert ranks[0].counts == Counts(len(lengths), sum(lengths), slots)


@each_order
def test_a_step_depends_only_on_its_total_of_rows(order):
    options = {"buckets": 64, **order}
    ranks = [PackedBatches(EXAMPLES, rows=2, rank=r, num_ranks=3, **options) for r in range(3)]
    joined = [
        {name: np.concatenate([batch[name] for batch in step]) for name in step[0]}
        for step in zip(*ranks, strict=True)
    ]
    assert_same_batches(joined, PackedBatches(EXAMPLES, rows=6, **options))


def test_the_last_step_is_spread_into_a_smaller_bucket():
    batches = PackedBatches([[1] * 4] * 20, buckets=[4, 16], rows=4)
    assert sorted(batch["input_ids"].shape for batch in batches) == [(4, 4), (4, 16)]
    assert batches.counts.fill == 1


def test_seed_and_epoch_change_both_order_and_company():
    orders = [
        [tuple(ids_of(row)) for row in PackedBatches(EXAMPLES, buckets=128, seed=s, epoch=e)]
        for s, e in [(0, 0), (1, 0), (0, 1)]
    ]
    for one, other in itertools.combinations(orders, 2):
        assert len(one) == len(other)
        assert set(one) != set(other)
        assert [LENGTHS[row[0]] for row in one] != [LENGTHS[row[0]] for row in other]


def test_epochs_follow_one_another_and_any_index_resumes():
    run = PackedBatches(EXAMPLES, buckets=256, epoch=2, num_epochs=3, order_version=3)
    expected = [b for epoch in (2, 3, 4) for b in PackedBatches(EXAMPLES, buckets=256, epoch=epoch)]
    assert_same_batches(run, expected)
    assert_same_batches(run[20:], expected[20:])
    assert_same_batches(run[::-7], expected[::-7])
    assert_same_batches([run[-1], run[np.int64(3)]], [expected[-1], expected[3]])
    assert_same_batches(pickle.loads(pickle.dumps(run[5:])), expected[5:])
    with pytest.raises(IndexError, match=f"there are {len(run)} batches"):
        run[len(run)]


def test_with_lengths_only_the_examples_of_the_batch_are_read():
    examples = Watched(EXAMPLES)
    options = {"lengths": LENGTHS, "rank": 1, "num_ranks": 2, "order_version": 3}
    batches = PackedBatches(examples, buckets=128, **options)[3:]
    repr(batches)
    assert examples.reads == []
    assert ids_of(batches[2]) == examples.reads


def test_no_examples_give_no_batches():
    assert list(PackedBatches([], buckets=8, rows=2)) == []


def test_the_callers_lengths_may_change_afterwards():
    lengths = np.array(LENGTHS)
    batches = PackedBatches(EXAMPLES, buckets=128, lengths=lengths)
    lengths[:] = 1
    assert recovered_lengths(batches) == whole(LENGTHS)


def test_a_wrong_length_is_named():
    with pytest.raises(ValueError, match=r"example 1 has lengths \[3\].*planned with \[2\]"):
        PackedBatches([[1], [2, 3, 4]], buckets=8, lengths=[1, 2])[0]


def test_an_index_error_in_the_examples_does_not_end_the_epoch():
    examples = Watched(list(EXAMPLES))
    batches = PackedBatches(examples, buckets=128)
    examples.examples.pop()
    with pytest.raises(IndexError):
        list(batches)


def test_a_matrix_is_one_example_a_row():
    matrix = np.arange(12, dtype=np.uint16).reshape(4, 3)
    batch = PackedBatches(matrix, buckets=12)[0]
    np.testing.assert_array_equal(batch["input_ids"], matrix[ids_of(batch)].ravel(), strict=True)


@pytest.mark.heavy
@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), max_size=24), st.booleans())
def test_groups_are_adjacent_in_one_row(pairs, limited):
    lengths = [n for n, _ in pairs]
    groups = [f"prompt {g}" for _, g in pairs]
    largest = max(map(groups.count, groups), default=1)
    options = {"groups": groups, "rows": 2, "max_segments": largest if limited else None}
    run = PackedBatches(make_examples(lengths), buckets=5 * largest, num_epochs=3, **options)
    assert recovered_lengths(run) == sorted(whole(lengths) * 3)
    for row in rows_of(run):
        for key, members in itertools.groupby(ids_of(row), groups.__getitem__):
            assert list(members) == [at for at, group in enumerate(groups) if group == key]


def test_groups_by_field_or_tensor():
    import torch

    examples = [{**example, "pair": at // 2} for at, example in enumerate(EXAMPLES)]
    expected = PackedBatches(examples, buckets=128, groups=np.arange(200) // 2)
    for groups in ("pair", torch.arange(200) // 2):
        assert_same_batches(PackedBatches(examples, buckets=128, groups=groups), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"examples": iter([[1]])}, TypeError, "use pack_stream"),
        ({"examples": {"train": [[1]]}}, TypeError, "Pick one split"),
        ({"examples": ["some text"]}, TypeError, "Tokenize text first"),
        ({"examples": [1, 2]}, TypeError, "must hold lists or arrays"),
        ({"examples": [([1, 2], [3, 4])]}, TypeError, "tuple of 2 fields"),
        ({"tokens": "ids"}, ValueError, "example 0 has no field 'ids'"),
        ({"rank": 2, "num_ranks": 2}, ValueError, r"below num_ranks \(2\), got 2"),
        ({"rows": 0}, ValueError, "rows must be at least 1"),
        ({"seed": None}, TypeError, "seed must be an int"),
        ({"align": 128}, ValueError, "align is 128"),
        ({"buckets": 2**31}, ValueError, "the limit"),
        ({"overlong": "wrap"}, ValueError, "got 'wrap'"),
        ({"lengths": [1]}, ValueError, "lengths has 1 entries for 200 examples"),
        ({"groups": [1]}, ValueError, "groups has 1 entries for 200 examples"),
        ({"groups": 2}, TypeError, "a key for each example"),
        ({"groups": [None] * 200}, TypeError, "an int or a string"),
        ({"images": ["pixels"]}, TypeError, "the most that a row holds"),
        ({"images": {"pixels": 1}, "lengths": LENGTHS}, ValueError, "the plan needs"),
        ({"per_example": ["input_ids"]}, ValueError, "Name each field once"),
        ({"order_version": 4}, ValueError, "Upgrade jaxpack"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        PackedBatches(**{"examples": EXAMPLES, "buckets": 64, **options})
