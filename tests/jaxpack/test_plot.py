import importlib
import sys

import numpy as np
import pytest

import jaxpack
from jaxpack import plot


@pytest.fixture(params=["jaxpack", "torch_bridge"])
def lib(request):
    return importlib.import_module(request.param)


def test_a_token_has_one_colour_in_both_pictures(lib):
    mask = np.array([[0, 1, 0], [1, 1, 0]], bool)
    padded, packed = (a.images[0].get_array() for a in plot.padded_and_packed(lib.plan(mask)).axes)
    np.testing.assert_array_equal(padded[mask], packed[0])
    assert len(np.unique(padded.reshape(-1, 4), axis=0)) == 3


def test_tiles_start_at_a_segments_first_token():
    (axes,) = plot.attention_tiles([1, 2, 2, 2, 0, 0], causal=True, tile=2).axes
    assert [patch.get_xy() for patch in axes.patches] == [(0, 0), (1, 2), (3, 2)]


def test_a_block_of_the_tree_spans_the_rows_that_share_it(lib):
    ids = np.array([[5, 6, 7], [9, 0, 0], [5, 6, 8]])
    (axes,) = plot.prefix_tree(lib.plan_shared(ids, ids != 0, capacity=8)).axes
    blocks = [(x.get_x(), x.get_width(), round(x.get_height())) for x in axes.patches]
    assert blocks == [(0, 2, 2), (2, 1, 1), (2, 1, 1), (0, 1, 1)]


def test_the_tiles_of_another_branch_are_not_visited():
    branches = jaxpack.plan_shared([[5, 6], [5, 7]], np.ones((2, 2))).branches
    (axes,) = plot.attention_tiles(branches, causal=True, tile=1).axes
    assert [patch.get_xy() for patch in axes.patches] == [(0, 0), (0, 1), (1, 1), (0, 2), (2, 2)]


def test_more_buckets_waste_less():
    waste = plot.bucket_waste(np.arange(1, 400), batch_size=4).axes[0].lines[0].get_ydata()
    assert len(waste) == 8 and (np.diff(waste) < 0).all()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: plot.length_histogram([]), "lengths must be"),
        (lambda: plot.bucket_waste([3, -1], batch_size=1), "lengths must be"),
        (lambda: plot.attention_tiles([[1]]), "one row"),
        (lambda: plot.padded_and_packed(jaxpack.plan([[0]])), "no slots"),
    ],
)
def test_bad_input(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def test_a_missing_extra_names_its_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("matplotlib.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.length_histogram([1])
