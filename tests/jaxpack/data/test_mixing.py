"""The default order mixes as a shuffle does, and `shuffle=False` not at all."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import PackedBatches, pack_stream
from tests.jaxpack.data.examples import (
    assert_same_batches,
    ids_of,
    make_examples,
    recovered_lengths,
    rows_of,
    skewed_lengths,
    whole,
)

each_packer = pytest.mark.parametrize("pack", [PackedBatches, pack_stream])
by_name = pytest.mark.parametrize("name", ["PackedBatches", "pack_stream"])


@pytest.fixture
def mixing():
    """The benchmark's measures. Its harness imports torch, which the other tests do not need."""
    from benchmarks.suites import mixing

    return mixing


@pytest.mark.heavy
@by_name
def test_rows_are_full_mixed_and_new_in_each_epoch(mixing, name):
    lengths = mixing.log_normal(20_000)
    order = mixing.ORDERS[f"{name}, version 3"]
    rows, later = (mixing.rows_of(order(mixing.examples_of(lengths), e)) for e in (0, 1))
    assert sorted(np.concatenate(rows)) == list(range(len(lengths)))
    assert lengths.sum() / (len(rows) * mixing.CAPACITY) >= 0.995
    assert mixing.variance_within(rows, lengths) >= 0.8
    assert mixing.weight_of_long(rows, lengths) < 2.5
    assert mixing.recurring(mixing.with_company(rows), later) < 0.01


@pytest.mark.parametrize("pack", [PackedBatches, partial(pack_stream, max_segments=64)])
def test_truncated_examples_do_not_gather_in_rows_of_their_own(mixing, pack):
    """Two in five have 512 tokens, and four of those fill a row exactly."""
    lengths = np.minimum(mixing.log_normal(5000) * 8 // 5, 512)
    rows = mixing.rows_of(pack(mixing.examples_of(lengths), buckets=2048))
    assert np.mean([(lengths[row] == 512).all() for row in rows]) < 0.1
    assert mixing.variance_within(rows, lengths) >= 0.8


@by_name
def test_version_3_ends_what_version_1_does_to_small_sets_and_to_images(mixing, name):
    def faults(version):
        order = mixing.ORDERS[f"{name}, version {version}"]
        examples = mixing.examples_of(mixing.log_normal(500))
        rows = (mixing.with_company(mixing.rows_of(order(examples, e))) for e in (0, 1))
        return mixing.recurring(*rows), mixing.steps_without_images(order)

    assert min(faults(1)) > 0.05
    assert faults(3) == (0, 0)


@by_name
@pytest.mark.parametrize("field", ["images", "targets"])
def test_version_3_fills_images_and_targets_as_version_1_does_and_stays_mixed(mixing, name, field):
    first, second, third = (
        mixing.with_buckets(mixing.ORDERS[f"{name}, version {n}"], field) for n in (1, 2, 3)
    )
    assert third.fill >= first.fill > second.fill + 0.15
    assert third.variance_within >= 0.8 > first.variance_within


def test_epochs_keep_one_length_and_any_of_them_can_be_resumed():
    lengths = skewed_lengths(700)
    options = {"buckets": [64, 128], "rows": 3, "order_version": 2}
    run = PackedBatches(make_examples(lengths), num_epochs=4, **options)
    steps = len(run) // 4
    for epoch in (3, 0, 2):
        alone = PackedBatches(make_examples(lengths), epoch=epoch, **options)
        assert_same_batches(run[epoch * steps : (epoch + 1) * steps], alone)
        assert recovered_lengths(alone) == whole(lengths)


@each_packer
@pytest.mark.parametrize("order", [{}, {"shuffle": False}], ids=str)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(1, 6)), max_size=80))
def test_groups_images_and_targets_stay_with_their_examples(pack, order, sizes):
    examples = [
        {"input_ids": [at] * n, "pixels": np.full(k, at), "labels": [at] * m, "pair": at // 2}
        for at, (n, k, m) in enumerate(sizes)
    ]
    limits = {"images": {"pixels": [2, 5]}, "targets": {"labels": 16}, "max_segments": 6}
    rows = list(rows_of(pack(examples, buckets=[12, 24], rows=2, groups="pair", **limits, **order)))
    assert sorted(at for row in rows for at in ids_of(row)) == list(range(len(sizes)))
    for row in rows:
        ids = ids_of(row)
        assert all(ids[place - 1] == at - 1 for place, at in enumerate(ids) if at % 2)
        for name, prefix in (("input_ids", ""), ("pixels", "pixels_"), ("labels", "labels_")):
            expected = [value for at in ids for value in examples[at][name]]
            assert row[name][row[f"{prefix}segment_ids"] > 0].tolist() == expected


@each_packer
@settings(max_examples=60)
@given(st.lists(st.integers(0, 16), max_size=60), st.integers(1, 3), st.integers(0, 3))
def test_with_no_shuffle_the_ranks_give_the_examples_in_their_order(pack, lengths, ranks, seed):
    options = {"buckets": [8, 24], "rows": 2, "max_segments": 4, "num_ranks": ranks, "seed": seed}
    options |= {"buffer_size": 11} if pack is pack_stream else {"epoch": seed}
    each = [pack(make_examples(lengths), rank=r, shuffle=False, **options) for r in range(ranks)]
    rows = rows_of(itertools.chain.from_iterable(zip(*each, strict=True)))
    assert [at for row in rows for at in ids_of(row)] == list(range(len(lengths)))


@each_packer
@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        ({"order_version": 4}, ValueError, "this release has only 1 to 3"),
        ({"order_version": "2"}, TypeError, "order_version must be an int"),
        ({"shuffle": "no"}, TypeError, "shuffle must be True or False"),
    ],
)
def test_an_unknown_order_is_refused(pack, order, error, message):
    with pytest.raises(error, match=message):
        pack([[1]], buckets=2, max_segments=1, **order)
