import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpack
from jaxpack.data import bin_pack, shared_lengths


@given(st.lists(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=5), max_size=4))
def test_a_group_takes_one_slot_for_each_distinct_prefix(groups):
    expected = [len({tuple(x[: n + 1]) for x in group for n in range(len(x))}) for group in groups]
    assert shared_lengths(groups).tolist() == expected


def test_eight_responses_to_a_long_prompt_fit_a_bucket_of_4096():
    groups = np.arange(3 * 8 * 1200).reshape(3, 8, 1200)
    groups[:, :, :1000] = groups[:, :1, :1000]
    sizes = shared_lengths(groups, groups >= 0)
    assert sizes.tolist() == [2600] * 3
    for chosen in bin_pack(sizes, capacity=4096):
        ids = groups[chosen].reshape(-1, 1200)
        layout = jaxpack.plan_shared(ids, ids >= 0, capacity=jaxpack.Buckets([2048, 4096]))
        assert layout.capacity == 4096


@pytest.mark.parametrize(
    "grid",
    [[[1, 2, 3, 0], [1, 2, 0, 0]], [[0, 1, 2, 3], [0, 0, 1, 2]], [[1, 0, 2, 3], [0, 1, 2, 0]]],
)
def test_a_grids_padding_is_not_counted(grid):
    grid = np.array(grid)
    assert shared_lengths([grid], [grid != 0]).tolist() == [3]
    assert jaxpack.plan_shared(grid, grid != 0).capacity == 3
    for groups in ([grid], grid[None]):
        with pytest.raises(ValueError, match="group 0 is a grid"):
            shared_lengths(groups)


@pytest.mark.parametrize(
    ("mask", "message"),
    [([], "0 entries for 1 groups"), ([[[1]]], "must both be"), ([[[1, 2]]], "only 0 and 1")],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        shared_lengths([[[7, 8]]], mask)


@pytest.mark.parametrize("groups", [[[1, 2, 3]], [["some text"]], [[[0.5]]]])
def test_what_is_not_a_list_of_groups_is_refused(groups):
    with pytest.raises(TypeError, match="group 0 must hold sequences of token ids"):
        shared_lengths(groups)
