import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jaxpack.core.columns.backends import notes, padded, plain

QUERY = [[1], [2]]
TEXT = [[0, 3, 4], [5, 0, 6]]
SUMS = [[1, 2], [7, 11]]


class Summer:
    def __init__(self, backend):
        self.api = backend.api
        self.calls = []

    def __call__(self, packed):
        self.calls.append(packed)
        ids = packed["input_ids"] * 1.0
        count = len(packed["seqlens"])
        sums = self.api.segment_pool(ids, packed["segment_ids"], num_segments=count, mode="sum")
        return {"sentence_embedding": sums}


@pytest.fixture
def model(backend):
    return Summer(backend)


def embed(backend, model, *columns):
    return plain(backend.api.embed_columns_packed(model, iter(columns)))


def test_every_column_shares_one_pass_with_no_padding(backend, model):
    nan = float("nan")
    query = backend.text(QUERY, task="a", scores=[[0.5], [1.5]], weight=[1, 2], prompt_length=1)
    text = backend.text(TEXT, task="a", scores=[[nan, 2, 3], [4, nan, 5]], weight=[3, 4])
    assert embed(backend, model, query, text) == SUMS
    assert plain(model.calls) == [
        {
            "input_ids": [1, 2, 3, 4, 5, 6],
            "scores": [0.5, 1.5, 2, 3, 4, 5],
            "segment_ids": [1, 2, 3, 3, 4, 4],
            "positions": [0, 0, 0, 1, 0, 1],
            "seqlens": [1, 1, 2, 2],
            "weight": [1, 2, 3, 4],
            "prompt_length": [1, 1, 0, 0],
            "task": "a",
        }
    ]


def test_images_stay_in_the_order_of_their_tokens(backend, model):
    query = backend.text(QUERY, pixel_values=[[1.0]], num_images_per_sample=[0, 1])
    text = backend.text(TEXT, pixel_values=[[2.0], [3.0], [4.0]], num_images_per_sample=[2, 1])
    embed(backend, model, query, text)
    [call] = plain(model.calls)
    assert call["pixel_values"] == [[1], [2], [3], [4]]
    assert call["num_images_per_sample"] == [0, 1, 2, 1]


def test_columns_with_other_metadata_get_a_packed_pass_of_their_own(backend, model, caplog):
    query = backend.text(QUERY, task="query")
    text = backend.text(TEXT, task="document")
    assert embed(backend, model, text, query, text) == [SUMS[1], SUMS[0], SUMS[1]]
    passes = [(call["task"], len(call["input_ids"])) for call in model.calls]
    assert passes == [("document", 8), ("query", 2)]
    assert "['task']" in notes(caplog)[0]


def test_the_switch_gives_each_column_its_own_pass(backend, model):
    with backend.api.column_merging_disabled():
        assert embed(backend, model, backend.text(QUERY), backend.text(TEXT)) == SUMS
    assert [len(call["input_ids"]) for call in model.calls] == [2, 4]


def test_no_columns_need_no_pass(backend, model):
    assert embed(backend, model) == []
    assert not model.calls


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mask": None}, "needs an 'attention_mask'"),
        ({"attention_mask": [[1, 1, 2], [1, 2, 2]]}, "segment ids"),
        ({"cu_seq_lens_q": [0, 3]}, "already flattened"),
        ({"query_expansion_positions": TEXT}, "embed_columns_padded"),
        ({"segment_ids": TEXT}, "overwrite"),
        ({"input_ids": QUERY}, r"'input_ids' has shape \(2, 1\)"),
        ({"position_ids": np.ones((3, 2, 3), int)}, "axes last"),
        ({"regions": [1, 2, 3]}, "a row for each sequence"),
        ({"pair_mask": np.ones((2, 3, 3), bool)}, "two token axes"),
        ({"prompt_length": [1, 1, 1]}, "one for each row"),
    ],
)
def test_what_cannot_be_packed_is_an_error_before_any_pass(backend, model, changes, message):
    bad = {**backend.text(TEXT), **backend.features(**changes)}
    with pytest.raises(ValueError, match=message):
        embed(backend, model, backend.text(QUERY), bad)
    assert not model.calls


@settings(max_examples=6)
@given(
    columns=st.lists(
        st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=3), min_size=1, max_size=3
    ),
    left=st.booleans(),
)
def test_columns_of_any_rows_and_widths_get_their_own_results(backend, columns, left):
    features = [backend.text(padded(rows, left=left)) for rows in columns]
    expected = [[sum(row) for row in rows] for rows in columns]
    assert embed(backend, Summer(backend), *features) == expected
