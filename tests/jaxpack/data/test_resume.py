"""The state of `PackedBatches`."""

import collections
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import PackedBatches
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

EXAMPLES = make_examples(skewed_lengths(200))


def packed(examples=EXAMPLES, **options):
    return PackedBatches(examples, **{"buckets": [64, 128], "num_epochs": 2, **options})


def stored(state):
    return json.loads(json.dumps(state))


@each_order
@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 16), max_size=50),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 4)), max_size=4),
)
def test_each_example_comes_once_an_epoch_however_the_ranks_change(order, lengths, stints):
    state = None
    batches = []
    for rows, num_ranks, steps in [*stints, (2, 1, 10**6)]:
        options = {"buckets": [8, 24], "rows": rows, "num_ranks": num_ranks, "epoch": 3, **order}
        ranks = [packed(make_examples(lengths), rank=r, **options) for r in range(num_ranks)]
        ranks = [run.resume(state) if state else run for run in ranks]
        for step in zip(*(run[:steps] for run in ranks), strict=True):
            assert len({(x["input_ids"].shape, x["reward"].shape) for x in step}) == 1
            batches += step
        state, *others = (stored(run.state_at(min(steps, len(run)))) for run in ranks)
        assert all(other == state for other in others)
    assert recovered_lengths(batches) == sorted(whole(lengths) * 2)
    ids = [at for row in rows_of(batches) for at in ids_of(row)]
    arrange = list if "shuffle" in order else sorted
    assert arrange(ids[: len(lengths)]) == list(range(len(lengths)))


def test_half_the_ranks_take_over_groups_and_images_with_the_default_order():
    examples = [
        {"input_ids": [1] * n, "pixels": [at] * (at % 3), "pair": at // 2}
        for at, n in enumerate(skewed_lengths(1000))
    ]
    options = {"images": {"pixels": [4, 16]}, "groups": "pair", "num_epochs": 1}
    before = [packed(examples, rank=r, num_ranks=4, **options) for r in range(4)]
    state = stored(before[0].state_at(20))
    after = [packed(examples, rank=r, num_ranks=2, **options).resume(state) for r in range(2)]
    rows = [ids_of(batch) for run in [*(x[:20] for x in before), *after] for batch in run]
    assert collections.Counter(at for row in rows for at in row) == dict.fromkeys(range(1000), 1)
    assert all(at ^ 1 in row for row in rows for at in row)
    assert len(json.dumps(state)) < 400


@each_order
def test_as_many_rows_give_the_same_steps_in_the_order_of_the_state(order):
    state = packed(rows=4, rank=1, num_ranks=2, **order)[1:].state_at(1)
    resumed = packed(rows=8, shuffle=order.get("shuffle", True)).resume(stored(state))
    assert_same_batches(resumed, packed(rows=8, **order)[2:])
    assert repr(resumed) == repr(packed(rows=8, **order)[2:])


def test_a_resumed_run_is_a_source_like_any_other():
    resumed = packed(rows=3).resume(packed(rows=2).state_at(4))
    assert_same_batches(pickle.loads(pickle.dumps(resumed[2:])), list(resumed)[2:])
    assert_same_batches(packed(rows=3).resume(resumed.state_at(2)), resumed[2:])
    assert "begun=(0, [[2, 4]])" in repr(resumed)


def test_the_state_is_a_stored_format():
    state = {
        "format": "PackedBatches",
        "version": 1,
        "order_version": 3,
        "settings": {
            "examples": 8,
            "digest of lengths and groups": "4869c876d43a6a27",
            "shuffle": True,
            "seed": 0,
            "buckets": [8],
            "align": 1,
            "max_segments": None,
            "images and targets": {},
            "overlong": "error",
        },
        "epoch": 0,
        "read": [[1, 1]],
    }
    examples = [[1] * n for n in (3, 5, 3, 2, 7, 3, 1, 2)]
    assert PackedBatches(examples, buckets=8).state_at(1) == state
    resumed = PackedBatches(examples, buckets=8, rows=2).resume(state)
    assert list(map(ids_of, rows_of(resumed))) == [[3], [0, 6, 5], [1], [7, 2]]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"seed": 1}, {}, "saved with seed=0, but here it is 1"),
        ({"examples": EXAMPLES[::-1]}, {}, "digest of lengths and groups"),
        ({"buckets": 128}, {}, r"buckets=\[64, 128\]"),
        ({"order_version": 2}, {}, "order_version=3, but here it is 2"),
        ({"epoch": 1}, {}, "in epoch 0, but these batches have epochs 1 to 2"),
        ({}, {"epoch": 2}, "in epoch 2"),
        ({}, {"version": 2}, "Upgrade jaxpack"),
        ({}, {"order_version": 4}, "Upgrade jaxpack"),
        ({}, {"format": "pack_stream"}, "not a state of PackedBatches"),
        ({}, {"read": [[1, 999]]}, "read 999 steps"),
        ({}, {"read": [[2, 999]]}, "read 999 steps"),
        ({}, {"read": [[0, 1]]}, "must be at least 1"),
    ],
)
def test_the_state_of_other_batches_is_refused(options, changes, message):
    with pytest.raises(ValueError, match=message):
        packed(**options).resume(packed().state_at(3) | changes)


def test_what_has_no_position_is_refused():
    with pytest.raises(ValueError, match="count only the batches that have been used since"):
        packed().state_at(10**6)
    with pytest.raises(ValueError, match="stride"):
        packed()[::2].state_at(1)
    with pytest.raises(ValueError, match="a slice cannot resume"):
        packed()[:9].resume(packed().state_at(1))
    with pytest.raises(ValueError, match="not a state of PackedBatches"):
        packed().resume({"next_index": 7})
