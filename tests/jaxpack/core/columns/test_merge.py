import numpy as np
import pytest

from tests.jaxpack.core.columns.backends import notes, plain

SHORT = [[1, 2], [3, 0]]
LONG = [[4, 5, 6], [7, 0, 0]]


def merge(backend, *columns, **options):
    return plain(backend.api.merge_feature_batches(list(columns), **options))


def test_order_is_column_major(backend):
    assert merge(backend, backend.text(SHORT, task="a"), backend.text(LONG, task="a")) == {
        "input_ids": [[1, 2, 0], [3, 0, 0], [4, 5, 6], [7, 0, 0]],
        "attention_mask": [[1, 1, 0], [1, 0, 0], [1, 1, 1], [1, 0, 0]],
        "task": "a",
    }


def test_left_padded_columns_are_filled_on_the_right(backend):
    merged = merge(backend, backend.text([[0, 1]]), backend.text([[0, 2, 3]]))
    assert merged["input_ids"] == [[0, 1, 0], [0, 2, 3]]


def test_added_labels_are_ignored_and_added_ids_are_the_pad_token(backend):
    columns = backend.text([[1]], labels=[[8]]), backend.text([[2, 3]], labels=[[6, 7]])
    assert merge(backend, *columns, pad_token_id=9) == {
        "input_ids": [[1, 9], [2, 3]],
        "attention_mask": [[1, 0], [1, 1]],
        "labels": [[8, -100], [6, 7]],
    }


def test_dtypes_and_trailing_axes_are_kept(backend):
    def column(width):
        return backend.features(
            input_ids=np.ones((1, width), np.int16),
            attention_mask=np.ones((1, width), bool),
            boxes=np.ones((1, width, 2), np.int8),
            weight=np.full(1, width, np.float32),
        )

    merged = backend.api.merge_feature_batches([column(1), column(2)])
    dtypes = [str(value.dtype).removeprefix("torch.") for value in merged.values()]
    assert dtypes == ["int16", "bool", "int8", "float32"]
    assert plain(merged["boxes"]) == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    assert plain(merged["weight"]) == [1, 2]


def test_the_columns_are_left_as_they_were(backend):
    columns = [backend.text(SHORT), backend.text(LONG)]
    before = plain(columns)
    merge(backend, *columns)
    assert plain(columns) == before


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({"token_type_ids": SHORT}, {}, "token_type_ids"),
        ({"task": "query"}, {"task": "document"}, "task"),
        ({"prompt_length": 1}, {"prompt_length": 2}, "prompt_length"),
        ({"prompt_length": [1]}, {"prompt_length": [2]}, "prompt_length"),
        ({"prompt_length": [1, 1]}, {"prompt_length": [2, 2]}, "prompt_length"),
        ({"prompt_length": [1, 1]}, {"prompt_length": 1}, "prompt_length"),
        ({"weights": np.ones((2, 2))}, {"weights": np.ones((2, 3))}, "floats"),
        ({"weights": SHORT}, {"weights": np.ones((2, 3))}, "floats"),
        ({"pixel_values": np.ones((5, 4))}, {"pixel_values": np.ones((5, 4))}, "each sample"),
        ({"scale": np.array(1)}, {"scale": np.array(1)}, "each sample"),
        ({"boxes": np.ones((2, 2, 4), int)}, {"boxes": np.ones((2, 3, 5), int)}, "trailing"),
        ({"boxes": [1, 2]}, {"boxes": LONG}, "trailing"),
        ({"boxes": SHORT}, {"boxes": "none"}, "only some"),
        ({"image_sizes": SHORT}, {"image_sizes": LONG}, "does not cover"),
        ({"labels": np.uint8(SHORT)}, {"labels": np.uint8(LONG)}, "-100"),
        ({"extra": (np.ones(2),)}, {"extra": (np.ones(2),)}, "cannot be compared"),
    ],
)
def test_columns_that_differ_are_refused_and_the_reason_is_logged_once(
    backend, caplog, first, second, named
):
    for _ in range(2):
        assert merge(backend, backend.text(SHORT, **first), backend.text(LONG, **second)) is None
    [note] = notes(caplog)
    assert named in note


def test_different_row_counts_are_refused(backend):
    assert merge(backend, backend.text(SHORT), backend.text(SHORT[:1])) is None


def test_what_the_caller_cannot_fix_is_refused_in_silence(backend, caplog):
    flattened = backend.features(input_ids=[[1, 2, 3]], cu_seq_lens_q=[0, 3])
    token_stream = backend.features(input_ids=[1, 2], offsets=[0, 1])
    assert merge(backend, flattened, flattened) is None
    assert merge(backend, token_stream, token_stream) is None
    assert merge(backend) is None
    assert not notes(caplog)


def test_floats_merge_where_they_need_no_padding(backend):
    pixels = np.ones((2, 3, 4), np.float32)
    columns = backend.text(SHORT, pixel_values=pixels), backend.text(LONG, pixel_values=2 * pixels)
    assert merge(backend, *columns)["pixel_values"] == [*pixels.tolist(), *(2 * pixels).tolist()]


@pytest.mark.parametrize("length", [2, [2], [2, 2]])
def test_prompt_length_is_compared_not_concatenated(backend, length):
    columns = [backend.text(ids, prompt_length=length) for ids in (SHORT, LONG)]
    assert merge(backend, *columns)["prompt_length"] == length


def test_without_a_mask_only_equal_widths_merge(backend):
    short = backend.features(input_ids=SHORT)
    long = backend.features(input_ids=LONG)
    assert merge(backend, short, long) is None
    assert merge(backend, short, short) == {"input_ids": SHORT * 2}


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("width", [3, 4])
def test_position_axes_are_not_taken_for_rows(backend, rows, width):
    column = backend.text(np.ones((rows, width)), position_ids=np.ones((3, rows, width), int))
    assert merge(backend, column, column) is None


def test_position_axes_that_come_last_merge(backend):
    columns = [
        backend.text(np.ones((3, width)), position_ids=np.ones((3, width, 3), int))
        for width in (4, 5)
    ]
    assert np.shape(merge(backend, *columns)["position_ids"]) == (6, 5, 3)


def test_bad_arguments_are_named(backend):
    narrow = backend.features(input_ids=np.int8([[1]]), attention_mask=[[1]])
    with pytest.raises(ValueError, match=r"pad_token_id is 300.*int8"):
        merge(backend, narrow, backend.text([[1, 2]]), pad_token_id=300)
    with pytest.raises(TypeError, match="pad_token_id must be an int, got None"):
        merge(backend, narrow, narrow, pad_token_id=None)
    with pytest.raises(TypeError, match=r"features_list.*\[features\]"):
        backend.api.merge_feature_batches(narrow)
