"""`fields=` chooses what a batch takes from its examples, and spreads values over tokens."""

import datasets
import numpy as np
import pandas as pd
import pytest

from jaxpack.data import Fields, PackedBatches, pack_sequences, pack_stream

CHATS = [
    {"input_ids": [1, 2, 3], "labels": [4, 5, 6], "advantage": 1, "messages": [{"role": "user"}]},
    {"input_ids": [7], "labels": [8], "advantage": -0.5, "messages": [{"role": "user"}] * 2},
]
WRITTEN = {"segment_ids", "positions", "example_ids"}


@pytest.fixture(params=[PackedBatches, pack_stream, pack_sequences])
def pack(request):
    def first(examples, **options):
        options = {"buckets": 6, "max_segments": 3, **options}
        if request.param is pack_sequences:
            return pack_sequences(examples, **options)
        return next(iter(request.param(examples, shuffle=False, **options)))

    return first


def test_a_leftover_column_is_an_error_that_names_the_way_out(pack):
    with pytest.raises(TypeError, match=r"'messages' of example 0.*fields="):
        pack(CHATS)


@pytest.mark.parametrize("table", [list, datasets.Dataset.from_list])
def test_only_the_chosen_fields_and_the_tokens_are_kept(pack, table):
    batch = pack(table(CHATS), fields=["labels"])
    assert batch.keys() == {"input_ids", "labels"} | WRITTEN
    assert batch["labels"].tolist() == [4, 5, 6, 8, -100, -100]


@pytest.mark.parametrize("table", [list, datasets.Dataset.from_list, pd.DataFrame])
def test_a_value_is_spread_over_its_tokens_in_one_dtype(table):
    fields = Fields(keep=[], spread="advantage")
    batches = PackedBatches(table(CHATS), buckets=3, fields=fields, shuffle=False)
    assert [batch["advantage"].tolist() for batch in batches] == [[1, 1, 1], [-0.5, 0, 0]]
    assert {batch["advantage"].dtype for batch in batches} == {np.dtype(float)}


def test_an_array_is_spread_with_its_fill_in_the_gaps(pack):
    examples = [{"input_ids": [1] * n, "style": [n, -n]} for n in (1, 0, 2)]
    batch = pack(examples, fields=Fields(spread=["style"]), align=2, fill={"style": 9})
    assert batch["style"].tolist() == [[1, -1], [9, 9], [2, -2], [2, -2], [9, 9], [9, 9]]


def test_each_piece_of_a_split_example_gets_the_value():
    fields = Fields(keep=[], spread=["advantage"])
    batches = PackedBatches(CHATS, buckets=2, overlong="split", fields=fields, shuffle=False)
    assert [batch["advantage"].tolist() for batch in batches] == [[1, 1], [1, -0.5]]


def test_a_spread_value_loses_its_batch_axis_with_the_tokens(pack):
    examples = [{"input_ids": np.array([[1, 2]]), "advantage": np.array([0.5])}]
    batch = pack(examples, fields=Fields(spread=["advantage"]))
    assert batch["advantage"].tolist() == [0.5, 0.5, 0, 0, 0, 0]


def test_a_value_is_not_spread_over_a_source_when_the_loss_is_on_the_target(pack):
    with pytest.raises(ValueError, match="spread cannot go with targets"):
        pack(CHATS, targets={"labels": 6}, fields=Fields([], spread=["advantage"]))


@pytest.mark.parametrize("table", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("shaped", [list, lambda values: [values]])
def test_padding_is_refused_though_its_mask_is_left_out(pack, table, shaped):
    examples = [
        {"input_ids": shaped([5, 6, 0]), "attention_mask": shaped([1, 1, last])} for last in (1, 0)
    ]
    assert pack(table(examples[:1]), fields=[]).keys() == {"input_ids"} | WRITTEN
    with pytest.raises(ValueError, match="example 1 has zeros in its attention_mask"):
        pack(table(examples), fields=[])


def test_fields_that_other_arguments_name_are_kept(pack):
    examples = [CHATS[0] | {"pixels": [[1.0]]}, CHATS[1]]
    batch = pack(examples, fields=[], images={"pixels": 2}, targets={"labels": 4})
    assert batch["num_pixels"] == 1 and batch["labels"].tolist() == [4, 5, 6, 8]
    assert pack(CHATS, fields=[], fill={"advantage": 9})["advantage"].tolist() == [1, -0.5, 9]


@pytest.mark.parametrize("table", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (["label"], ValueError, "example 0 has no field 'label'"),
        (Fields(spread=["reward"]), ValueError, "example 0 has no field 'reward'"),
        (Fields(spread=["input_ids"]), ValueError, "Spread only fields that have one value"),
        (Fields([], spread=["labels"]), ValueError, "do not spread it if it is per token"),
        (Fields([], spread=["messages"]), TypeError, "must be a number or an array to be spread"),
        ({"spread": ["advantage"]}, TypeError, "must be a list of names"),
    ],
)
def test_a_wrong_choice_is_refused(pack, table, fields, error, message):
    with pytest.raises(error, match=message):
        pack(table(CHATS), fields=fields)
