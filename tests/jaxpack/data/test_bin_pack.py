import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import bin_pack


def best_fit_decreasing(lengths, capacity, max_segments):
    bins = []
    for length in sorted(lengths, reverse=True):
        fitting = [b for b in bins if sum(b) + length <= capacity and len(b) < max_segments]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            bins.append([length])
    return bins


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 24), max_size=80),
    st.integers(24, 70),
    st.sampled_from([1, 2, 8]),
    st.none() | st.integers(1, 5),
)
def test_every_index_is_in_one_bin_within_the_limits(lengths, capacity, align, max_segments):
    bins = bin_pack(lengths, capacity=capacity, align=align, max_segments=max_segments)
    slots = [n + -n % align for n in lengths]
    most = max_segments or len(lengths)
    assert sorted(at for b in bins for at in b) == list(range(len(lengths)))
    assert all(0 < len(b) <= most and sum(slots[at] for at in b) <= capacity for b in bins)
    assert all(type(at) is int for b in bins for at in b)
    assert len(bins) <= len(best_fit_decreasing(slots, capacity, most))


@pytest.mark.parametrize("scale", [1, 300, 100_000])
def test_loads_are_those_of_best_fit_decreasing(scale):
    lengths = np.random.default_rng(0).integers(1, 70 * scale, 400)
    bins = bin_pack(lengths, capacity=100 * scale)
    expected = best_fit_decreasing(lengths.tolist(), 100 * scale, 400)
    assert sorted(lengths[b].sum() for b in bins) == sorted(map(sum, expected))


def test_both_sorts_agree_on_many_lengths():
    lengths = np.random.default_rng(0).integers(1, 50, 600_000)
    bins = bin_pack(lengths, capacity=512)
    assert bins == bin_pack(lengths * 2**16, capacity=512 * 2**16)
    flat = np.concatenate(bins)
    assert (np.bincount(flat) == np.ones(len(lengths))).all()
    assert max(lengths[b].sum() for b in bins) == 512


def test_a_segment_limit_mixes_long_with_short():
    lengths = [50] * 20 + [5] * 60
    assert len(best_fit_decreasing(lengths, 100, 4)) == 25
    assert len(bin_pack(lengths, capacity=100, max_segments=4)) == 20


def test_narrow_dtypes_do_not_wrap_when_aligned():
    assert bin_pack(np.array([255, 255], np.uint8), capacity=500, align=8) == [[0], [1]]


def test_the_collector_is_left_as_it_was():
    bin_pack([1], capacity=1)
    assert gc.isenabled()
    gc.disable()
    try:
        bin_pack([1], capacity=1)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([3, 11], {}, ValueError, "sequence 1 needs 11 slots, but capacity is 10"),
        ([9], {"align": 4}, ValueError, r"12 slots \(9 tokens aligned to 4\)"),
        ([3, -1], {}, ValueError, r"lengths\[1\] is -1"),
        (np.array([2**63], np.uint64), {}, ValueError, r"lengths\[0\] is 9223372036854775808"),
        ([1.5], {}, TypeError, "must hold ints, got float64"),
        ([[1, 2], [3, 4]], {}, ValueError, r"shape \(2, 2\)"),
        ([[1, 2], [3]], {}, ValueError, "ragged"),
        (iter([1]), {}, ValueError, "got a list_iterator"),
        ([1], {"max_segments": 0}, ValueError, "max_segments must be at least 1"),
        ([1], {"align": 0}, ValueError, "align must be at least 1"),
    ],
)
def test_bad_input(lengths, options, error, message):
    with pytest.raises(error, match=message):
        bin_pack(lengths, capacity=10, **options)
