import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxpack import Buckets
from jaxpack.trainers._capacities import FULLEST, Capacities

CELLS = 16 * 512


def totals(seed, rows, steps):
    """Of rows with log-normal lengths, about 30% real."""
    lengths = np.random.default_rng(seed).lognormal(np.log(118), 0.8, (steps, rows))
    return lengths.clip(1, 512).astype(int).sum(1)


def chosen(needed, cells=CELLS, buckets=None):
    capacities = Capacities(cells, buckets)
    return [capacities.choose(int(tokens)) for tokens in needed]


@pytest.mark.parametrize(("rows", "share"), [(16, 0.82), (64, 0.87)])
def test_a_run_compiles_few_buckets_and_they_hold_little_filler(rows, share):
    shares = []
    counts = []
    for seed in range(40):
        needed = totals(seed, rows, 200)
        sizes = chosen(needed, rows * 512)
        counts.append(len(set(sizes)))
        shares.append(needed.sum() / sum(sizes))
    assert max(counts) <= 5
    assert counts.count(5) <= 1
    assert np.mean(shares) > share


def test_a_long_run_earns_tighter_buckets_but_only_a_few():
    needed = totals(0, 16, 20_000)
    sizes = chosen(needed)
    assert len(set(sizes)) <= 8
    assert needed[-1000:].sum() / sum(sizes[-1000:]) > 0.9


def test_batches_of_one_size_end_with_almost_no_filler():
    sizes = chosen([2500] * 1000)
    assert len(set(sizes)) <= 2
    assert sizes[0] <= 2500 * 1.125
    assert sizes[-1] <= 2500 * 1.03


def test_batches_that_keep_growing_compile_few_buckets():
    assert len(set(chosen(range(100, 7000, 10)))) <= 7


def test_a_compiled_bucket_is_preferred_until_a_smaller_one_has_paid():
    sizes = chosen([4000] + [900] * 20, buckets=Buckets([1024, 2048, 4096]))
    assert sizes == [4096] * 3 + [1024] * 18


@hypothesis.given(
    st.integers(0, 3000),
    st.lists(st.floats(0, 1), min_size=1, max_size=60),
    st.none() | st.lists(st.integers(1, 3000), min_size=1, max_size=5).map(Buckets),
)
def test_a_bucket_holds_its_batch_and_is_smaller_than_the_grid(cells, fills, buckets):
    needed = [int(cells * fill) for fill in fills]
    for tokens, size in zip(needed, chosen(needed, cells, buckets), strict=True):
        if size is not None:
            assert tokens <= size <= FULLEST * cells
            assert buckets is None or size in buckets.sizes
        elif buckets:
            assert not any(tokens <= x <= FULLEST * cells for x in buckets.sizes)
        else:
            assert tokens > 0.8 * cells - 1
