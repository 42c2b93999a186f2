import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import balance
from jaxpack.data._balance import _best_trade


def least_capacity(lengths, parts):
    ways = np.array(list(itertools.product(range(parts), repeat=len(lengths))))
    return np.max([(ways == part) @ lengths for part in range(parts)], axis=0).min()


@settings(max_examples=200)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.integers(1, 3), st.booleans())
def test_the_tightest_cap_is_met_and_one_less_is_refused(lengths, parts, quadratic):
    lengths = np.array(lengths)
    capacity = max(least_capacity(lengths, parts), 1)
    costs = lengths**2 if quadratic else None
    shares = balance(lengths, parts=parts, capacity=capacity, costs=costs)
    assert len(shares) == parts
    assert sorted(at for share in shares for at in share) == list(range(len(lengths)))
    assert all(lengths[share].sum() <= capacity and share == sorted(share) for share in shares)
    assert sum(map(bool, shares)) == min(parts, len(lengths))
    if capacity > max(lengths.max(), 1):
        with pytest.raises(ValueError, match=f"cannot fit in {parts} parts"):
            balance(lengths, parts=parts, capacity=capacity - 1, costs=costs)


def test_a_cap_that_no_greedy_rule_meets():
    lengths = np.array([5, 5, 4, 4, 3, 3, 3, 3]) * 7 + [0, 1, 0, 0, 0, 0, 1, 0]
    shares = balance(lengths, parts=2, capacity=106)
    assert [lengths[share].sum() for share in shares] == [106, 106]


@pytest.mark.parametrize("count", [512, 20_000])
@pytest.mark.parametrize("power", [1, 2])
def test_work_is_even(count, power):
    lengths = np.random.default_rng(1).lognormal(5.5, 0.8, count).astype(int).clip(1, 2048)
    costs = lengths**power
    capacity = int(lengths.sum() / 8 * 1.05)
    shares = balance(lengths, parts=8, costs=costs, capacity=capacity)
    assert max(costs[share].sum() for share in shares) <= 1.005 * costs.sum() / 8
    assert max(lengths[share].sum() for share in shares) <= capacity


@pytest.mark.parametrize("seed", range(5))
def test_attention_cost_is_even_under_a_tight_cap(seed):
    lengths = np.random.default_rng(seed).lognormal(5.5, 1, 512).astype(int).clip(1, 4096)
    costs = lengths**2
    capacity = int(lengths.sum() / 8 * 1.002)
    shares = balance(lengths, parts=8, costs=costs, capacity=capacity)
    assert max(costs[share].sum() for share in shares) <= 1.005 * costs.sum() / 8
    assert max(lengths[share].sum() for share in shares) <= capacity


@pytest.mark.parametrize("headroom", [None, 1.002])
def test_work_is_even_on_many_ranks(headroom):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 3200).astype(int).clip(1, 2048)
    costs = lengths**2
    capacity = headroom and int(lengths.sum() / 100 * headroom)
    shares = balance(lengths, parts=100, costs=costs, capacity=capacity)
    assert sorted(at for share in shares for at in share) == list(range(3200))
    assert max(costs[share].sum() for share in shares) <= 1.001 * costs.sum() / 100
    assert max(lengths[share].sum() for share in shares) <= (capacity or np.inf)


def test_the_cap_wins_over_the_cost():
    lengths = [1, 4, 4]
    costs = [100, 1, 1]
    assert balance(lengths, parts=2, costs=costs) == [[0], [1, 2]]
    assert [1, 2] not in balance(lengths, parts=2, costs=costs, capacity=5)


def test_alignment_counts_against_the_cap():
    assert len(balance([1, 1, 1], parts=2, capacity=4)) == 2
    with pytest.raises(ValueError, match=r"12 slots.*Raise capacity to 8, or parts to 3"):
        balance([1, 1, 1], parts=2, capacity=4, align=4)


def test_a_search_that_gives_up_claims_no_proof():
    lengths = 2 * np.random.default_rng(0).integers(500, 1000, 60)
    lengths[0] += (2 - lengths.sum()) % 4
    with pytest.raises(ValueError, match="bounded search"):
        balance(lengths, parts=2, capacity=lengths.sum() // 2)


def test_no_sequences():
    assert balance([], parts=2) == [[], []]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"parts": 0}, ValueError, "parts must be at least 1"),
        ({"capacity": 2}, ValueError, "sequence 1 needs 3 slots"),
        ({"costs": [1]}, ValueError, r"costs has shape \(1,\)"),
        ({"costs": [1, np.nan]}, ValueError, r"costs\[1\] is nan"),
        ({"costs": [-1, 1]}, ValueError, r"costs\[0\] is -1"),
        ({"costs": np.square}, TypeError, "costs must hold numbers"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        balance([2, 3], **{"parts": 2, **options})


SMALL = st.integers(0, 12)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(SMALL, SMALL), min_size=1, max_size=4),
    st.lists(st.tuples(SMALL, SMALL, SMALL, SMALL), min_size=1, max_size=4),
    st.integers(0, 4),
)
def test_the_search_for_a_trade_finds_the_best_of_all_pairs(sequences, runs, room):
    sequences.sort()
    gains = {
        (give, take): min(work - work_back, gap - (work - work_back))
        for give, (slots, work) in enumerate(sequences)
        for take, (work_back, slots_back, gap, their_room) in enumerate(runs)
        if -room <= slots - slots_back <= their_room
    }
    best = max((pair for pair in gains if gains[pair] > 1), key=gains.get, default=None)
    slots, work = np.array(sequences, float).T
    assert _best_trade(work, slots, room, 1)(*np.array(runs, float).T) == best
