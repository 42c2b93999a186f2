"""`pad_to`: the same examples in each batch, as a padded grid.

`released_states.json` holds states that a release without `pad_to` wrote, and the next two steps.
"""

import itertools
import json
import pathlib
import pickle

import grain
import numpy as np
import pytest

from jaxpack.data import Counts, Fields, PackedBatches, pack_stream
from tests.jaxpack.data.examples import (
    assert_same_batches,
    each_order,
    ids_of,
    make_examples,
    skewed_lengths,
    tokens_of,
)

RELEASED = json.loads(pathlib.Path(__file__).with_name("released_states.json").read_text())
LENGTHS = skewed_lengths(120)
EXAMPLES = make_examples(LENGTHS)


def stream(examples, **options):
    return pack_stream(examples, **{"max_segments": 8, "buffer_size": 30, **options})


each_maker = pytest.mark.parametrize("make", [PackedBatches, stream])


def pieces(batches):
    """Check every grid of `make_examples`, and return (example, start, length) for each row."""
    found = []
    for batch in batches:
        for at in np.ndindex(batch["example_ids"].shape):
            example = int(batch["example_ids"][at])
            start = int(batch["example_offsets"][at]) if "example_offsets" in batch else 0
            length = int(batch["attention_mask"][at].sum())
            tokens = tokens_of(example, start + length)[start:].tolist()
            padding = batch["input_ids"].shape[-1] - length
            assert batch["input_ids"][at].tolist() == tokens + [0] * padding
            assert batch["labels"][at].tolist() == [-x for x in tokens] + [-100] * padding
            assert batch["attention_mask"][at].tolist() == [1] * length + [0] * padding
            assert batch["reward"][at] == max(example, 0) / 2
            assert example >= 0 or not length
            found += [(example, start, length)] * (example >= 0)
    return found


def members(batches):
    rows = (np.atleast_2d(batch["example_ids"]) for batch in batches)
    return [[row[row >= 0].tolist() for row in step] for step in rows]


@each_maker
@each_order
@pytest.mark.parametrize(
    "options", [{}, {"buckets": [64, 128], "rows": 2, "num_ranks": 2, "rank": 1, "align": 4}]
)
def test_a_grid_holds_the_examples_of_the_packed_batch(make, order, options):
    options = {"buckets": 128, **order, **options}
    grids = list(make(EXAMPLES, pad_to=61, **options))
    assert members(grids) == members(make(EXAMPLES, **options))
    assert all((start, length) == (0, LENGTHS[at]) for at, start, length in pieces(grids))
    assert {x["input_ids"].shape for x in grids} == {(*grids[0]["example_ids"].shape, 61)}
    assert grids[0].keys() == {"input_ids", "labels", "reward", "attention_mask", "example_ids"}
    assert grids[0]["attention_mask"].dtype == grids[0]["input_ids"].dtype == np.int32


def test_a_grid_has_the_rows_that_the_fullest_batch_of_any_epoch_and_rank_needs():
    options = {"buckets": 256, "num_epochs": 3, "num_ranks": 2}
    ranks = [PackedBatches(EXAMPLES, pad_to=60, rank=rank, **options) for rank in range(2)]
    most = max(len(ids_of(batch)) for batches in ranks for batch in batches)
    assert [batches.max_segments for batches in ranks] == [most, most]
    assert most < PackedBatches(EXAMPLES, **options).max_segments
    assert ranks[0].counts == PackedBatches(EXAMPLES, **options).counts
    assert ranks[0].resume(ranks[0].state_at(len(ranks[0]) - 1))[0]["labels"].shape == (most, 60)
    assert PackedBatches(EXAMPLES, buckets=256, pad_to=60, max_segments=99).max_segments == 99


def test_endless_epochs_are_not_planned_ahead(caplog):
    batches = PackedBatches(EXAMPLES, buckets=256, pad_to=60, num_epochs=10**9)
    assert batches.max_segments == PackedBatches(EXAMPLES, buckets=256).max_segments
    assert "pass max_segments" in caplog.text


@each_maker
def test_every_kind_of_field(make):
    examples = [
        {"input_ids": [7, 8], "attention_mask": [1, 1], "segment_ids": [0, 1], "label": 2},
        {"input_ids": [], "attention_mask": [], "segment_ids": [], "label": 1},
        {"input_ids": [9], "attention_mask": [1], "segment_ids": [1], "label": 0},
    ]
    for at, example in enumerate(examples):
        example |= {"box": [at, at], "gain": at + 0.5, "name": "abc"[at]}
        example["pairs"] = np.ones((len(example["input_ids"]), 2), int)
    options = {"per_example": "box", "fields": Fields(spread="gain"), "fill": 5, "shuffle": False}
    (batch,) = make(examples, buckets=4, pad_to=2, max_segments=4, **options)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "example_ids": [0, 1, 2, -1],
        "input_ids": [[7, 8], [5, 5], [9, 5], [5, 5]],
        "attention_mask": [[1, 1], [0, 0], [1, 0], [0, 0]],
        "segment_ids": [[0, 1], [5, 5], [1, 5], [5, 5]],
        "pairs": [[[1, 1]] * 2, [[5, 5]] * 2, [[1, 1], [5, 5]], [[5, 5]] * 2],
        "label": [2, 1, 0, -100],
        "box": [[0, 0], [1, 1], [2, 2], [5, 5]],
        "gain": [[0.5, 0.5], [5, 5], [2.5, 5], [5, 5]],
        "name": ["a", "b", "c", None],
    }


@each_maker
def test_a_device_with_no_example_gets_a_grid_of_padding(make):
    (batch,) = make(EXAMPLES[:1], buckets=8, pad_to=20, num_ranks=2, rank=1, shuffle=False)
    assert pieces([batch]) == [] and batch["input_ids"].shape[1:] == (20,)


@each_maker
def test_images_lie_end_to_end_and_name_their_rows(make):
    examples = [{"input_ids": [1] * n, "pixels": np.full((n - 1, 2), n)} for n in (2, 1, 3)]
    options = {"buckets": 8, "images": {"pixels": 4}, "shuffle": False}
    (grid,), (row,) = make(examples, pad_to=3, **options), make(examples, **options)
    for name in ("pixels", "num_pixels", "pixels_segment_ids"):
        np.testing.assert_array_equal(grid[name], row[name])
    assert grid["attention_mask"].sum(1)[grid["pixels_segment_ids"][:3] - 1].tolist() == [2, 3, 3]


TEXTS = [{"input_ids": [1, 2, 3], "labels": [7, 8]}, {"input_ids": [4], "labels": []}]
WITH_TARGETS = {"buckets": 5, "max_segments": 2, "targets": {"labels": 4}, "shuffle": False}


@each_maker
def test_a_target_has_a_grid_of_its_own(make):
    (batch,) = make(TEXTS, pad_to={"input_ids": 3, "labels": 2}, **WITH_TARGETS)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "example_ids": [0, 1],
        "input_ids": [[1, 2, 3], [4, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[7, 8], [-100, -100]],
        "labels_attention_mask": [[1, 1], [0, 0]],
    }
    (batch,) = make(TEXTS, pad_to=2, overlong="truncate", **WITH_TARGETS)
    assert (batch["input_ids"].tolist(), batch["labels"].shape) == ([[1, 2], [4, 0]], (2, 2))


@each_maker
def test_a_target_is_never_cut(make):
    options = {"pad_to": {"input_ids": 3, "labels": 1}, **WITH_TARGETS}
    with pytest.raises(ValueError, match="example 0 has 2 tokens in 'labels', but its pad_to is 1"):
        list(make(TEXTS, overlong="truncate", **options))
    (batch,) = make(TEXTS, overlong="drop", **options)
    assert (ids_of(batch), batch["labels"].tolist()) == ([1], [[-100], [-100]])


def test_a_long_example_is_refused_before_any_batch():
    examples = make_examples([3, 9, 2])
    match = "example 1 has 9 tokens, but pad_to is 4. Raise pad_to, or pass overlong="
    with pytest.raises(ValueError, match=match):
        PackedBatches(examples, buckets=16, pad_to=4)
    with pytest.raises(ValueError, match=match):
        next(stream(examples, buckets=16, pad_to=4))


@each_maker
@pytest.mark.parametrize(("buckets", "pad_to"), [(16, 4), (4, 16)])
@pytest.mark.parametrize(
    ("overlong", "kept", "counted"),
    [
        ("truncate", [(1, 0, 4)], {"truncated": 1, "tokens_lost": 5}),
        ("split", [(1, 0, 4), (1, 4, 4), (1, 8, 1)], {"split": 1, "tokens_lost": 0}),
        ("drop", [], {"dropped": 1, "tokens_lost": 9}),
    ],
)
def test_overlong_applies_at_the_width(make, buckets, pad_to, overlong, kept, counted, caplog):
    options = {"counts": Counts()} if make is stream else {}
    examples = make_examples([3, 9, 4])
    batches = make(examples, buckets=buckets, pad_to=pad_to, overlong=overlong, **options)
    assert sorted(pieces(batches)) == [(0, 0, 3), *kept, (2, 0, 4)]
    assert counted.items() <= vars(options.get("counts") or batches.counts).items()
    assert "tokens were lost" in caplog.text


def test_a_group_has_adjacent_rows_and_is_cut_or_dropped_whole():
    examples = make_examples([3, 2, 9, 1])
    options = {"buckets": 16, "pad_to": 4, "groups": [0, 1, 0, 1], "shuffle": False}
    cut = PackedBatches(examples, overlong="truncate", **options)
    assert pieces(cut) == [(0, 0, 3), (2, 0, 4), (1, 0, 2), (3, 0, 1)]
    assert pieces(PackedBatches(examples, overlong="drop", **options)) == [(1, 0, 2), (3, 0, 1)]
    with pytest.raises(ValueError, match=r"example 2 has 9 tokens.*a group cannot be split"):
        PackedBatches(examples, overlong="split", **options)


@each_maker
@pytest.mark.parametrize(
    ("example", "options", "error", "match"),
    [
        ({}, {"pad_to": 0}, ValueError, "pad_to must be at least 1"),
        ({}, {"pad_to": [4, 8]}, TypeError, "pad_to"),
        ({}, {"pad_to": 10**12}, ValueError, r"max_segments \* pad_to is"),
        ({}, {"pad_to": 2**28}, ValueError, r"max_segments \* pad_to is"),
        ({}, {"pad_to": {"labels": 4}}, ValueError, "the tokens and targets are"),
        ({"attention_mask": [1, 0]}, {}, ValueError, "zeros in its attention_mask"),
        ({"attention_mask": 1}, {}, ValueError, "pad_to writes 'attention_mask'"),
        (
            {"pixels": np.ones((1, 2))},
            {"pad_to": 1, "images": {"pixels": 2}, "overlong": "truncate"},
            ValueError,
            "pad_to is 1.*part images from their placeholders",
        ),
    ],
)
def test_refusals(make, example, options, error, match):
    with pytest.raises(error, match=match):
        list(make([{"input_ids": [1, 2], **example}] * 2, **{"buckets": 8, "pad_to": 4, **options}))


@pytest.mark.parametrize("stored", RELEASED, ids=["1", "2", "3", "stream"])
@pytest.mark.parametrize("pad_to", [None, 60])
def test_a_released_state_means_the_same_batches(stored, pad_to):
    options = {"buckets": 128, "overlong": "truncate", "pad_to": pad_to}
    if stored["state"]["format"] == "pack_stream":
        (rest := stream(EXAMPLES, **options)).set_state(stored["state"])
        assert rest.get_state() == stored["state"]
    else:
        rest = PackedBatches(EXAMPLES, num_epochs=2, **options).resume(stored["state"])
        assert rest.state_at(0) == stored["state"]
    assert list(map(ids_of, itertools.islice(rest, 2))) == stored["next"]


def test_grids_resume_on_other_devices():
    options = {"buckets": 128, "pad_to": 20, "overlong": "split", "num_epochs": 2}
    run = PackedBatches(EXAMPLES, rows=3, **options)
    state = json.loads(json.dumps(run.state_at(2)))
    rest = pickle.loads(pickle.dumps(PackedBatches(EXAMPLES, rows=2, **options).resume(state)))
    assert sorted(pieces([*run[:2], *rest])) == sorted(pieces(run))
    assert len({batch["input_ids"].shape for batch in rest}) == 1


@pytest.mark.parametrize("overlong", ["truncate", "split", "drop"])
def test_a_width_that_cuts_is_part_of_the_state(overlong):
    options = {"buckets": 128, "overlong": overlong}
    for saved, given in ((None, 20), (20, None), (20, 30)):
        first, second = (PackedBatches(EXAMPLES, pad_to=x, **options) for x in (saved, given))
        assert repr(first) != repr(second)
        with pytest.raises(ValueError, match="cut or dropped at pad_to"):
            second.resume(first.state_at(1))
        first, second, same = (stream(EXAMPLES, pad_to=x, **options) for x in (saved, given, saved))
        next(first)
        with pytest.raises(ValueError, match="pad_to must cut or drop the same examples"):
            second.set_state(first.get_state())
        same.set_state(first.get_state())
        assert_same_batches(same, first)


def test_grains_checkpoint_of_packed_rows_resumes_as_grids():
    def loader(**options):
        batches = PackedBatches(EXAMPLES, buckets=128, **options)
        sampler = grain.samplers.IndexSampler(len(batches), num_epochs=1)
        return iter(grain.DataLoader(data_source=batches, sampler=sampler))

    rows, grids = loader(), loader(pad_to=64)
    next(rows)
    grids.set_state(rows.get_state())
    assert members(grids) == members(rows)
