"""An unused segment and filler never hold a real class."""

import datasets
import numpy as np
import pytest

import jaxpack
from jaxpack.data import Fields, PackedBatches, pack_sequences, pack_stream

SIZES = {"buckets": 4, "max_segments": 3}
each_function = pytest.mark.parametrize(
    "packed",
    [
        lambda x, **options: PackedBatches(x, shuffle=False, **SIZES, **options)[0],
        lambda x, **options: next(pack_stream(x, shuffle=False, **SIZES, **options)),
        lambda x, **options: pack_sequences(x, **SIZES, **options),
    ],
    ids=["PackedBatches", "pack_stream", "pack_sequences"],
)


def examples(name, first, second):
    return [{"input_ids": [7, 8], name: first}, {"input_ids": [9], name: second}]


@each_function
@pytest.mark.parametrize("name", ["label", "labels", "label_ids"])
def test_a_label_is_ignored_where_there_is_no_example(packed, name):
    classes = examples(name, 0, 1)
    assert packed(classes)[name].tolist() == [0, 1, -100]
    assert packed(classes, fill=5)[name].tolist() == [0, 1, -100]
    assert packed(classes, fill={name: -1})[name].tolist() == [0, 1, -1]
    assert packed(classes, fields=Fields(spread=name))[name].tolist() == [0, 0, 1, -100]
    assert packed(examples(name, 0.0, 1.0))[name].tolist() == [0, 1, -100]
    assert packed(examples(name, [0, 2], [1]))[name].tolist() == [0, 2, 1, -100]
    assert packed(examples(name, [0], [1]), per_example=name)[name].tolist() == [[0], [1], [-100]]


@each_function
@pytest.mark.parametrize("dtype", [np.bool_, np.uint8])
def test_a_label_that_cannot_be_negative_needs_a_fill(packed, dtype):
    classes = examples("label", dtype(0), dtype(1))
    with pytest.raises(ValueError, match=r"cannot hold.*fill=\{'label': 0\}"):
        packed(classes)
    assert packed(classes, fill={"label": 0})["label"].tolist() == [0, 1, 0]


@each_function
def test_a_one_hot_label_and_other_fields_keep_zeros(packed):
    one_hot = packed(examples("label", [1, 0], [0, 1]), per_example="label")["label"]
    assert one_hot.tolist() == [[1, 0], [0, 1], [0, 0]]
    assert packed(examples("reward", 2, 3))["reward"].tolist() == [2, 3, 0]


@each_function
def test_a_column_that_the_dataset_declares_a_class_is_a_label(packed):
    classes = datasets.ClassLabel(num_classes=2)
    dataset = datasets.Dataset.from_list(examples("topic", 0, 1)).cast_column("topic", classes)
    dataset = dataset.add_column("tags", [[0, 1], [1]]).cast_column("tags", datasets.List(classes))
    batch = packed(dataset)
    assert batch["topic"].tolist() == [0, 1, -100]
    assert batch["tags"].tolist() == [0, 1, 1, -100]


def test_pack_knows_the_same_names():
    layout = jaxpack.plan([[1, 0]], capacity=2)
    buffers = jaxpack.pack({name: np.array([[3, 4]]) for name in ("label", "label_ids")}, layout)
    assert [x.tolist() for x in buffers.values()] == [[3, -100]] * 2


def test_a_vector_for_each_token_keeps_zeros_in_pack_and_unpack():
    layout = jaxpack.plan([[1, 0]], capacity=2)
    buffers = jaxpack.pack({"label": np.eye(2)[None]}, layout)
    assert buffers["label"].tolist() == [[1, 0], [0, 0]]
    assert jaxpack.unpack(buffers, layout)["label"].tolist() == [[[1, 0], [0, 0]]]
