import numpy as np
import pytest

from jaxpack.data import Counts, PackedBatches, pack_stream
from tests.jaxpack.data.examples import make_examples, recovered_lengths


@pytest.fixture(params=["indexed", "streamed"])
def pack(request):
    def pack(examples, **options):
        options = {"buckets": 10, "max_segments": 4, **options}
        if request.param == "indexed":
            batches = PackedBatches(examples, **options)
            return list(batches), batches.counts
        counts = Counts()
        return list(pack_stream(examples, buffer_size=2, counts=counts, **options)), counts

    return pack


def paired(lengths):
    return [{**example, "pair": at // 2} for at, example in enumerate(make_examples(lengths))]


def test_it_is_an_error_that_names_the_example(pack):
    with pytest.raises(ValueError, match="example 3 needs 11 slots, but the largest bucket is 10"):
        pack(make_examples([10, 3, 4, 11]))
    with pytest.raises(ValueError, match=r"example 0 needs 12 slots \(9 tokens aligned to 4\)"):
        pack(make_examples([9]), align=4)


@pytest.mark.parametrize(
    ("overlong", "align", "pieces", "outcome"),
    [
        ("truncate", 1, [(0, 10)], {"truncated": 1, "tokens_lost": 13}),
        ("truncate", 4, [(0, 8)], {"truncated": 1, "tokens_lost": 15}),
        ("split", 1, [(0, 10), (10, 10), (20, 3)], {"split": 1}),
        ("split", 4, [(0, 8), (8, 8), (16, 7)], {"split": 1}),
        ("drop", 1, [], {"dropped": 1, "tokens_lost": 23}),
    ],
)
def test_the_chosen_outcome_is_counted_and_logged(pack, caplog, overlong, align, pieces, outcome):
    batches, counts = pack(make_examples([3, 23, 8]), overlong=overlong, align=align)
    expected = [(0, 0, 3), *((1, *piece) for piece in pieces), (2, 0, 8)]
    assert recovered_lengths(batches, align) == expected
    assert counts == Counts(3, 34 - counts.tokens_lost, 10 * len(batches), **outcome)
    assert f"{counts.tokens_lost} tokens were lost" in caplog.text


def test_nothing_is_logged_when_everything_fits(pack, caplog):
    pack(make_examples([10]), overlong="drop")
    assert not caplog.records


def test_everything_dropped(pack):
    assert pack(make_examples([11]), overlong="drop") == ([], Counts(1, dropped=1, tokens_lost=11))


def test_a_group_is_truncated_from_its_longest_member(pack):
    batches, counts = pack(paired([3, 9, 8, 9]), groups="pair", overlong="truncate")
    assert recovered_lengths(batches) == [(0, 0, 3), (1, 0, 7), (2, 0, 5), (3, 0, 5)]
    assert (counts.truncated, counts.tokens_lost) == (3, 9)


def test_a_group_is_dropped_whole(pack):
    batches, counts = pack(paired([3, 9, 4, 5]), groups="pair", overlong="drop")
    assert recovered_lengths(batches) == [(2, 0, 4), (3, 0, 5)]
    assert (counts.dropped, counts.tokens_lost) == (2, 12)


def test_a_lone_example_is_split_beside_groups(pack):
    batches, _ = pack(paired([3, 4, 12]), groups="pair", overlong="split")
    assert recovered_lengths(batches) == [(0, 0, 3), (1, 0, 4), (2, 0, 10), (2, 10, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"the group of examples \[0, 1\] needs 12 slots"),
        ({"overlong": "split"}, "a group cannot be split"),
        ({"overlong": "truncate", "align": 8}, "would leave no tokens"),
        ({"overlong": "truncate", "max_segments": 1}, "needs 2, but max_segments is 1"),
    ],
)
def test_groups_that_cannot_be_cut(pack, options, message):
    with pytest.raises(ValueError, match=message):
        pack(paired([3, 9]), groups="pair", **options)


@pytest.mark.parametrize("overlong", ["truncate", "split"])
def test_an_example_with_images_is_never_cut(pack, overlong):
    examples = [{"input_ids": [1] * 11, "pixels": np.ones((2, 3))}]
    with pytest.raises(ValueError, match="part images from their placeholders"):
        pack(examples, images={"pixels": 2}, overlong=overlong)
    with pytest.raises(ValueError, match=r"example 0 needs 2, but images\['pixels'\] is 1"):
        pack(examples, images={"pixels": 1}, overlong=overlong, buckets=16)
