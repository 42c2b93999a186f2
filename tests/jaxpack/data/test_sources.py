"""Examples as pandas, tokenizers, Arrow and generators really hand them over."""

import datasets
import numpy as np
import pandas
import pytest

from jaxpack.data import Counts, PackedBatches, pack_sequences, pack_stream
from tests.jaxpack.data.examples import ids_of

KEYS = [1, 1, 2, 2, 3, 3]
FRAME = pandas.DataFrame({"input_ids": [[key] * 2 for key in KEYS], "g": KEYS})
SHUFFLED = FRAME.iloc[[0, 2, 4, 1, 3, 5]]


@pytest.fixture(params=["indexed", "streamed"])
def pack(request):
    make = PackedBatches if request.param == "indexed" else pack_stream
    return lambda examples, **options: list(make(examples, **{"max_segments": 4, **options}))


def tensor(values):
    import torch

    return torch.tensor(values)


def real(batches, name="input_ids"):
    return sorted(n for b in batches for n in b[name][b["segment_ids"] != 0].tolist())


def by_example(batches, name):
    pairs = (zip(b["example_ids"].tolist(), b[name].tolist(), strict=True) for b in batches)
    return [value for at, value in sorted(p for each in pairs for p in each if p[0] >= 0)]


@pytest.mark.parametrize("make", [list, np.array, tensor])
def test_a_stream_copies_what_its_maker_reuses(make):
    def examples():
        record = {"input_ids": make([0, 0]), "notes": [{"n": 0}]}
        for n in (1, 2, 3):
            record["input_ids"][0] = record["input_ids"][1] = record["notes"][0]["n"] = n
            yield record

    batches = list(pack_stream(examples(), buckets=8, max_segments=3, per_example="notes"))
    assert real(batches) == [1, 1, 2, 2, 3, 3]
    assert by_example(batches, "notes") == [[{"n": n}] for n in (1, 2, 3)]


each_frame = pytest.mark.parametrize(
    "frame",
    [SHUFFLED, *map(SHUFFLED.set_axis, [list("bcadef"), [9, 8, 7, 5, 3, 1], [1, 1, 1, 0, 0, 0]])],
    ids=["shuffled", "named", "filtered", "repeated"],
)


@each_frame
def test_pandas_is_read_by_position(pack, frame):
    for examples in (frame.input_ids, frame):
        (batch,) = pack(examples, buckets=12, max_segments=6)
        assert batch["input_ids"][::2].tolist() == frame.g.iloc[ids_of(batch)].tolist()
        batch = pack_sequences(examples, buckets=12, max_segments=6)
        assert batch["input_ids"][::2].tolist() == frame.g.tolist()


@each_frame
@pytest.mark.parametrize("column", [lambda x: x, list, np.array], ids=["series", "list", "array"])
def test_groups_and_lengths_go_with_a_frames_rows(frame, column):
    frame = frame.assign(input_ids=[[key] * key for key in frame.g])
    batches = PackedBatches(
        frame, buckets=6, max_segments=2, groups=column(frame.g), lengths=column(frame.g)
    )
    assert sorted(batch["g"].tolist() for batch in batches) == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    "options",
    [
        {"groups": FRAME.g},
        {"groups": FRAME.g.to_dict()},
        {"lengths": FRAME.g},
        {"lengths": {"input_ids": FRAME.g}},
    ],
)
def test_labels_that_disagree_with_positions_are_refused(options):
    with pytest.raises(ValueError, match="labelled in another order"):
        PackedBatches(SHUFFLED, buckets=4, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_order_does_not_change_with_a_shuffled_index(version):
    with pytest.raises(ValueError, match=r"pass examples\.sort_index\(\)"):
        PackedBatches(SHUFFLED, buckets=4, order_version=version)


def test_groups_as_a_dict_by_index():
    examples = [[1, 1], [2, 2], [2, 2], [1, 1]]
    groups = {3: "a", 1: "b", 2: "b", 0: "a"}
    assert sorted(map(ids_of, PackedBatches(examples, buckets=4, groups=groups))) == [
        [0, 3],
        [1, 2],
    ]
    with pytest.raises(ValueError, match="no entry for example 1"):
        PackedBatches(examples, buckets=4, groups={0: "a"})


@pytest.mark.parametrize("make", [list, np.array, tensor, "arrow"])
def test_a_batch_axis_of_one(pack, make):
    rows = [[[1, 2, 3]], [[4]], [[5, 6]]]
    if make == "arrow":
        examples = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    else:
        examples = [{"input_ids": make(row), "labels": make(row)} for row in rows]
    (batch,) = pack(examples, buckets=8, shuffle=False)
    assert batch["input_ids"].tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert batch["labels"].tolist() == [1, 2, 3, 4, 5, 6, -100, -100]


def test_one_token_of_several_codes_is_no_batch_axis(pack):
    (batch,) = pack([np.array([[1, 2]]), np.array([[3, 4], [5, 6]])], buckets=3, shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("lengths", [None, [1] * 99 + [2]])
def test_a_late_example_shows_that_tokens_are_rows(lengths):
    examples = [np.ones((1, 4), int)] * 99 + [np.ones((2, 4), int)]
    assert PackedBatches(examples, buckets=128, lengths=lengths)[0]["input_ids"].shape == (128, 4)


def test_lengths_may_count_past_a_batch_axis():
    batches = PackedBatches([[[1, 2]], [[3]]], buckets=3, lengths=[2, 1], shuffle=False)
    assert batches[0]["input_ids"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 1, 0.5], "float64"),
        ([True, 2, 3], "int64"),
        ([2**63 + 1, 2**62 + 1, 1], "uint64"),
    ],
)
@pytest.mark.parametrize("buckets", [2, 6])
def test_a_field_has_one_dtype_and_exact_values(pack, values, dtype, buckets):
    batches = pack([{"input_ids": [1, 2], "x": value} for value in values], buckets=buckets)
    assert {batch["x"].dtype.name for batch in batches} == {dtype}
    assert by_example(batches, "x") == values


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_none_among_numbers_is_refused_unless_objects_are_asked_for(pack, make):
    examples = make([{"input_ids": [1, 2], "x": value} for value in (0.5, None, 1.5)])
    with pytest.raises(TypeError, match=r"'x' of example \d .* None or other objects in others"):
        pack(examples, buckets=2)
    assert by_example(pack(examples, buckets=2, per_example="x"), "x") == [0.5, None, 1.5]


def test_none_among_numbers_is_refused_in_its_batch_if_nothing_is_read_ahead():
    examples = [{"input_ids": [1], "x": value} for value in (0.5, None)]
    with pytest.raises(TypeError, match="'x' of example 1 is None"):
        PackedBatches(examples, buckets=2, lengths=[1, 1])[0]


@pytest.mark.parametrize("values", [[[1, 1], [1, 0.5]], [[1, 2], [2**63 + 1, 3]]])
def test_a_field_for_each_token_has_one_dtype_too(pack, values):
    batches = pack([{"input_ids": [1, 2], "x": value} for value in values], buckets=2)
    assert len({batch["x"].dtype for batch in batches}) == 1
    assert real(batches, "x") == sorted(n for value in values for n in value)


@pytest.mark.parametrize("values", [[2**63 + 1, -1], [2**60 + 1, 0.5]])
def test_integers_that_no_dtype_holds_together_are_refused(pack, values):
    with pytest.raises(ValueError, match=r"'x' of example \d holds integers that would change"):
        pack([{"input_ids": [1], "x": value} for value in values], buckets=2)


def test_an_arrow_column_has_one_dtype():
    values = np.array([1, 2**63, 2], np.uint64)
    examples = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 3, "x": values})
    batches = list(PackedBatches(examples, buckets=2))
    assert len({batch["x"].dtype for batch in batches}) == 1
    assert by_example(batches, "x") == list(values)


def test_a_dtype_that_could_not_be_known_ahead_is_warned_of(caplog):
    examples = [{"input_ids": [1], "x": value} for value in (0, 0.5)]
    batches = PackedBatches(examples, buckets=1, lengths=[1, 1], shuffle=False)
    assert [batch["x"].item() for batch in batches] == [0, 0.5]
    assert "'x' was int64 in earlier batches, and is float64" in caplog.text
    assert batches[0]["x"].dtype == np.int64, "a step does not depend on those read before"


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
@pytest.mark.parametrize("name", ["input_ids", "labels"])
def test_a_null_token_is_refused(pack, kind, name):
    pytest.importorskip(kind or "numpy")
    columns = {"input_ids": [[1, 2, 3]], "labels": [[1, 2, 3]], name: [[1, None, 3]]}
    with pytest.raises((TypeError, ValueError), match=f"'{name}' of example 0"):
        pack(datasets.Dataset.from_dict(columns).with_format(kind), buckets=4)


def test_a_nan_is_a_null_only_among_whole_numbers(pack):
    assert np.isnan(pack([np.array([0.5, np.nan])], buckets=2)[0]["input_ids"][1])
    with pytest.raises(ValueError, match="holds a null"):
        pack(datasets.Dataset.from_dict({"x": [[1, None]]}).to_pandas().x, buckets=2)


def test_labels_of_a_whole_example_survive_truncation(pack, caplog):
    example = {"input_ids": [1, 2], "labels": [-100, 1]}
    (batch,) = pack([example], buckets=1, overlong="truncate", per_example="labels")
    assert batch["labels"][0].tolist() == [-100, 1] and "label" not in caplog.text


@pytest.mark.parametrize(("prompt", "is_lost"), [(3, False), (4, True), (6, False)])
def test_truncating_every_label_is_reported(pack, caplog, prompt, is_lost):
    example = {"input_ids": [1] * 6, "labels": [-100] * prompt + [1] * (6 - prompt)}
    pack([{"input_ids": [1], "labels": [1]}, example], buckets=4, overlong="truncate")
    assert ("every label of 1 examples, such as example 1" in caplog.text) == is_lost


def test_the_error_for_a_long_group_suggests_only_what_works():
    with pytest.raises(ValueError, match="overlong='truncate' or 'drop'"):
        PackedBatches([[1] * 3, [2] * 3], buckets=4, groups=[0, 0])


@pytest.mark.parametrize(("empty", "options"), [(1000, {}), (3, {}), (1000, {"max_segments": 99})])
def test_many_empty_examples_are_warned_of(caplog, empty, options):
    PackedBatches([[1, 2]] * 8 + [[]] * empty, buckets=8, **options)
    assert ("from 4 to 1004" in caplog.text) == bool(caplog.text) == (empty > 3 and not options)


def test_a_buffer_too_small_for_a_step_names_a_size_that_fills_it(caplog):
    def fill(buffer_size):
        counts = Counts()
        options = {"buckets": 64, "rows": 8, "max_segments": 32, "shuffle": False}
        list(pack_stream([[1] * 4] * 4096, buffer_size=buffer_size, counts=counts, **options))
        return counts.fill

    assert fill(32) == 0.25
    (record,) = caplog.records
    assert fill(int(record.getMessage().split()[-1][:-1])) > 0.95 and len(caplog.records) == 1
