import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import PackedBatches, pack_sequences, pack_stream
from tests.jaxpack.data.examples import ids_of, rows_of


def one_batch(examples, **options):
    (batch,) = PackedBatches(examples, buckets=4, max_segments=3, shuffle=False, **options)
    return batch


def test_every_kind_of_field():
    def example(n):
        return {
            "input_ids": [2**32 + n] * n,
            "weights": np.full(n, n, jnp.bfloat16),
            "axes": np.full((n, 3), n, np.int8),
            "keep": [True] * n,
            "labels": n,
            "target": [n, -n],
            "text": "a" * n,
            "messages": [{"role": "user"}] * n,
        }

    batch = one_batch([example(2), example(1)], per_example=["target", "messages"])
    assert {name: array.tolist() for name, array in batch.items()} == {
        "segment_ids": [1, 1, 2, 0],
        "positions": [0, 1, 0, 0],
        "example_ids": [0, 1, -1],
        "input_ids": [2**32 + 2, 2**32 + 2, 2**32 + 1, 0],
        "weights": [2, 2, 1, 0],
        "axes": [[2] * 3, [2] * 3, [1] * 3, [0] * 3],
        "keep": [True, True, True, False],
        "labels": [2, 1, -100],
        "target": [[2, -2], [1, -1], [0, 0]],
        "text": ["aa", "a", None],
        "messages": [[{"role": "user"}] * 2, [{"role": "user"}], None],
    }
    assert [batch[name].dtype for name in ("weights", "axes", "keep")] == [jnp.bfloat16, "i1", bool]


def test_ints_beside_floats_are_not_rounded():
    batch = one_batch([{"input_ids": [1, 2], "reward": 1}, {"input_ids": [3], "reward": 0.5}])
    assert batch["reward"].tolist() == [1, 0.5, 0]


def test_a_row_of_empty_lists_keeps_the_dtype():
    batches = PackedBatches([[], [1, 2], []], buckets=4, max_segments=1)
    assert [batch["input_ids"].dtype for batch in batches] == [np.int64] * 3


@pytest.mark.parametrize(
    "pack", [PackedBatches, pack_stream, lambda *a, **k: [pack_sequences(*a, **k)]]
)
@pytest.mark.parametrize("targets", [None, {"labels": 4}])
@pytest.mark.parametrize(
    ("fill", "ids", "labels"),
    [(None, 0, -100), (7, 7, -100), ({"input_ids": 9}, 9, -100), ({"labels": -1}, 0, -1)],
)
def test_labels_are_filled_with_minus_100_unless_they_are_named(pack, targets, fill, ids, labels):
    example = {"input_ids": [1], "labels": [1]}
    (batch,) = pack([example], buckets=4, max_segments=1, targets=targets, fill=fill)
    assert (batch["input_ids"][-1], batch["labels"][-1]) == (ids, labels)


def with_images(at, count):
    example = {"input_ids": [9] * count + [1] * (at % 5), "patches": np.full((3 * count, 2), at)}
    pixels = [np.full((2, 2), 10 * at + n, np.float32) for n in range(count)]
    return {**example, "pixels": pixels} if count or at % 2 else example


@settings(max_examples=60)
@given(st.lists(st.integers(0, 3), max_size=40), st.booleans())
def test_images_follow_their_segments_in_static_shapes(counts, streamed):
    examples = [with_images(at, count) for at, count in enumerate([1, *counts])]
    options = {"buckets": 16, "rows": 2, "max_segments": 5, "images": {"pixels": 4, "patches": 10}}
    if streamed:
        rows = list(rows_of(pack_stream(examples, buffer_size=8, **options)))
    else:
        rows = list(rows_of(PackedBatches(examples, **options)))
    assert sorted(at for row in rows for at in ids_of(row)) == list(range(len(examples)))
    for row in rows:
        assert (row["pixels"].shape, row["pixels"].dtype) == ((4, 2, 2), np.float32)
        assert row["patches"].shape == (10, 2)
        for name in ("pixels", "patches"):
            given = [examples[at].get(name, []) for at in ids_of(row)]
            entries = [entry.tolist() for images in given for entry in images]
            owners = [number for number, images in enumerate(given, 1) for _ in images]
            used = row[f"num_{name}"]
            assert row[name][:used].tolist() == entries
            assert not row[name][used:].any()
            assert row[f"{name}_segment_ids"].tolist() == owners + [0] * (len(row[name]) - used)
        assert row["pixels_segment_ids"][: row["num_pixels"]].tolist() == (
            row["segment_ids"][row["input_ids"] == 9].tolist()
        )


def test_text_fills_the_rows_that_images_leave_open():
    examples = [{"input_ids": [1] * 2, "pixels": np.ones((1, 3))}] * 8 + [
        {"input_ids": [1] * 6}
    ] * 8
    assert PackedBatches(examples, buckets=8, images={"pixels": 1}).counts.fill == 1


def test_pil_images():
    from PIL import Image

    example = {"input_ids": [1], "photos": [Image.new("RGB", (3, 2), (1, 2, 3))]}
    batch = one_batch([example], images={"photos": 2})
    assert batch["photos"][:, 1, 2].tolist() == [[1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    ("first", "second", "options", "error", "message"),
    [
        ({"x": [1, 2]}, {"x": [1, 2]}, {}, ValueError, r"'x' of example 1 has shape \(2,\)"),
        ({"x": 1}, {"x": [1]}, {}, ValueError, r"'x' of example 0 has shape \(\)"),
        ({"x": np.ones((2, 3))}, {"x": np.ones((1, 1))}, {}, ValueError, r"\(1,\) in example 1"),
        ({"x": [1, 2]}, {"x": [1]}, {"per_example": "x"}, ValueError, r"\(1,\) in example 1"),
        ({"x": ["a", "b"]}, {"x": ["c"]}, {}, TypeError, "name it in per_example"),
        ({"x": 1}, {}, {}, ValueError, r"only one of examples 0 and 1 has \['x'\]"),
        ({"positions": 1}, {"positions": 1}, {}, ValueError, "which packing writes"),
        ({"attention_mask": [1, 1]}, {"attention_mask": [0]}, {}, ValueError, "1 has zeros"),
        ({"labels": True}, {"labels": False}, {}, ValueError, "-100, which bool cannot hold"),
        ({}, {}, {"fill": 0.5}, ValueError, "0.5, which int64 cannot hold"),
        ({}, {}, {"fill": [1, 2]}, TypeError, "must be a number"),
        ({}, {}, {"fill": {"lables": 0}}, ValueError, r"fill names \['lables'\]"),
        ({}, {}, {"per_example": ["y"]}, ValueError, r"per_example names \['y'\]"),
        ({}, {}, {"images": {"y": 1}}, ValueError, "their shape is unknown"),
    ],
)
def test_bad_fields(first, second, options, error, message):
    with pytest.raises(error, match=message):
        one_batch([{"input_ids": [1, 2], **first}, {"input_ids": [3], **second}], **options)
