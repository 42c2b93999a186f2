"""How well a batch is cut: how few parts, how even, and what stays together."""

import itertools

import numpy as np
import pytest

import jaxpack
from jaxpack._core.cutting.units import PAIRS_PER_TOKEN
from tests.parity.test_micro_batches import held


def mask_of(lengths):
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def grid_of(rows):
    mask = mask_of([len(row) for row in rows])
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def parts_of(rows, capacity, **options):
    ids, mask = grid_of(rows)
    return jaxpack.plan_micro_batches(mask, capacity=capacity, input_ids=ids, **options)


def slots_used(parts):
    return [int((part.layout.branches.ids > 0).sum()) for part in parts]


def fewest_bins(lengths, capacity):
    """By the best (bins, tokens in the last) for every subset."""
    best = [(1, 0)]
    for subset in range(1, 2 ** len(lengths)):
        ends = ((best[subset ^ 1 << i], x) for i, x in enumerate(lengths) if subset >> i & 1)
        best.append(min((n, m + x) if m + x <= capacity else (n + 1, x) for (n, m), x in ends))
    return best[-1][0]


def long_tailed(seed, count):
    return np.random.default_rng(seed).lognormal(6, 0.9, count).clip(8, 4096).astype(int)


def test_a_small_batch_gets_the_fewest_parts():
    rng = np.random.default_rng(0)
    cases = [(rng.integers(10, 50, 8).tolist(), int(rng.integers(50, 100))) for _ in range(60)]
    cases += [([18, 22, 25, 27, 31, 32, 32, 33], 80), ([3, 3, 2, 2, 2, 2], 7)]
    for lengths, capacity in cases:
        parts = jaxpack.plan_micro_batches(mask_of(lengths), capacity=capacity)
        assert len(parts) == fewest_bins(lengths, capacity)


@pytest.mark.parametrize("seed", range(3))
def test_long_tailed_rows_fill_their_parts_evenly(seed):
    lengths = np.sort(long_tailed(seed, 512))
    parts = jaxpack.plan_micro_batches(mask_of(lengths), capacity=8192)
    assert len(parts) == -(-lengths.sum() // 8192)
    tokens = [lengths[held(part)].sum() for part in parts]
    assert max(tokens) < 1.02 * min(tokens)
    assert len(parts[0].rows) <= 32


@pytest.mark.parametrize(("count", "capacity"), [(64, 4096), (64, 65536), (512, 8192)])
def test_ranks_get_equal_work(count, capacity):
    lengths = long_tailed(1, count)
    work = lengths + lengths * (lengths + 1) / 2 / PAIRS_PER_TOKEN
    shares = [
        jaxpack.plan_micro_batches(mask_of(lengths), capacity=capacity, num_ranks=4, rank=rank)
        for rank in range(4)
    ]
    assert len({(len(parts), len(parts[0].rows)) for parts in shares}) == 1
    assert max(sum(work[held(x)].sum() for x in parts) for parts in shares) < 1.02 * work.sum() / 4


def test_the_rank_with_a_very_long_row_gets_fewer_tokens():
    lengths = np.array([16384] + [256] * 128)
    options = {"capacity": 32768, "num_ranks": 2}
    shares = [jaxpack.plan_micro_batches(mask_of(lengths), rank=x, **options)[0] for x in (0, 1)]
    with_it, without = sorted(shares, key=lambda part: 0 not in held(part))
    assert lengths[held(without)].sum() - lengths[held(with_it)].sum() > 10_000


def test_a_rank_with_no_rows_gets_an_empty_part():
    options = {"capacity": 8, "num_ranks": 3}
    shares = [jaxpack.plan_micro_batches(mask_of([2, 3]), rank=x, **options) for x in range(3)]
    assert sorted([held(part) for part in parts] for parts in shares) == [[[]], [[0]], [[1]]]


def test_rows_with_no_tokens_are_spread():
    parts = jaxpack.plan_micro_batches(mask_of([4] * 4 + [0] * 28), capacity=4)
    assert [len(held(part)) for part in parts] == [8] * 4


def rollouts(prompts, responses, prompt, response, start=()):
    """Rows whose prompts, and whose responses, differ from their first token on."""
    pairs = itertools.product(range(prompts), range(responses))
    return [[*start, *[1 + p] * prompt, *[1000 + r] * response] for p, r in pairs]


def test_the_rollouts_of_a_prompt_stay_together_in_any_order():
    order = np.random.default_rng(0).permutation(32)
    parts = parts_of([rollouts(8, 4, 100, 10, [7])[row] for row in order], 350)
    assert slots_used(parts) == [281] * 4
    assert [len(set(order[held(part)] // 4)) for part in parts] == [2] * 4


def test_a_group_that_is_too_large_is_split_evenly():
    assert slots_used(parts_of(rollouts(1, 8, 100, 20), 240)) == [180, 180]


def test_turns_are_split_at_the_first_fork():
    rows = [[1] * 50 + [2 + a] * 40 + [9 + b] * 5 for b in range(3) for a in range(2)]
    assert sorted(map(held, parts_of(rows, 150))) == [[0, 2, 4], [1, 3, 5]]


def test_a_system_prompt_counts_once_in_a_part_and_two_do_not_mix():
    rows = rollouts(8, 2, 10, 5, [500] * 100) + rollouts(8, 2, 10, 5, [600] * 100)
    assert slots_used(parts_of(rows, 180)) == [180] * 4


def test_a_cheap_prefix_is_repeated_to_save_a_part_and_a_dear_one_is_not():
    assert len(parts_of(rollouts(3, 4, 4, 24), 152)) == 2
    assert slots_used(parts_of(rollouts(3, 4, 40, 15), 170)) == [100] * 3


def test_one_prompt_is_split_between_ranks_that_would_idle():
    shares = [parts_of(rollouts(1, 8, 20, 20), 256, num_ranks=2, rank=x) for x in (0, 1)]
    assert list(map(slots_used, shares)) == [[100], [100]]


@pytest.mark.parametrize("seed", range(3))
def test_sharing_never_needs_more_parts_than_plain_packing(seed):
    rng = np.random.default_rng(seed)
    ids, mask = grid_of([rng.integers(1, 4, n) for n in rng.integers(20, 200, 100)])
    shared = jaxpack.plan_micro_batches(mask, capacity=400, input_ids=ids)
    assert len(shared) <= len(jaxpack.data.bin_pack(mask.sum(1), capacity=400))


def test_a_pair_counts_its_prompt_once():
    parts = parts_of(rollouts(2, 2, 10, 2), 14, groups=np.arange(4) // 2)
    assert sorted(map(held, parts)) == [[0, 1], [2, 3]]


def test_groups_that_span_two_prompts_share_both():
    parts = parts_of(rollouts(2, 16, 200, 4), 700, groups=np.arange(32) % 16)
    assert slots_used(parts) == [528]


@pytest.mark.heavy
def test_pairs_from_any_two_prompts_never_pass_the_capacity():
    for seed in range(0, 200, 5):
        rng = np.random.default_rng(seed)
        ids = rng.integers(0, 50, (48, 24))
        ids[:, :16] = ids[rng.integers(0, 6, 48), :16]
        parts = parts_of(list(ids), 60 + seed, groups=np.arange(48) // 2)
        assert max(slots_used(parts)) <= 60 + seed
        assert sorted(row for part in parts for row in held(part)) == list(range(48))


def test_a_tree_deeper_than_the_recursion_limit():
    parts = parts_of([[1] * depth + [2] for depth in range(1200)], 1600)
    assert len(parts) == 2
