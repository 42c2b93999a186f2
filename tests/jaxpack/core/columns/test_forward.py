import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jaxpack.core.columns.backends import Recorder, padded, plain

QUERY = [[1], [2]]
POSITIVE = [[3, 4], [5, 0]]
NEGATIVE = [[6, 7, 8], [9, 0, 0]]
SUMS = [[[1], [2]], [[7], [5]], [[21], [9]]]


@pytest.fixture
def columns(backend):
    return [backend.text(ids) for ids in (QUERY, POSITIVE, NEGATIVE)]


@pytest.mark.parametrize(("separate", "shapes"), [(True, [(2, 1), (4, 3)]), (False, [(6, 3)])])
def test_the_first_column_runs_apart_on_request(backend, model, columns, separate, shapes):
    assert plain(backend.api.embed_columns(model, iter(columns), separate)) == SUMS
    assert model.shapes() == shapes


def test_columns_that_cannot_merge_run_one_by_one(backend, model, columns):
    columns[2]["task"] = "other"
    assert plain(backend.api.embed_columns(model, columns)) == SUMS
    assert model.shapes() == [(2, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize("backend", ["jax", "torch"], indirect=True)
def test_a_column_that_runs_alone_is_given_its_own_dict(backend, model, columns):
    backend.api.embed_columns(model, columns[:2])
    backend.api.embed_columns_padded(model, columns[2:])
    assert all(call is column for call, column in zip(model.calls, columns, strict=True))


def test_no_columns_and_no_rows_work(backend, model):
    assert backend.api.embed_columns(model, []) == []
    assert backend.api.embed_columns_padded(model, [], 2) == ([], [])
    empty = [backend.text(np.zeros((0, width))) for width in (1, 2, 3)]
    assert [tuple(each.shape) for each in backend.api.embed_columns(model, empty)] == [(0, 1)] * 3


def test_the_pad_token_reaches_the_model(backend, model, columns):
    backend.api.embed_columns(model, columns[:2], False, pad_token_id=99)
    backend.api.embed_columns_padded(model, columns[:2], pad_token_id=99)
    assert model.seen("input_ids") == [[[1, 99], [2, 99], [3, 4], [5, 0]]] * 2


def test_token_embeddings_come_back_by_column_with_bool_masks(backend, model, columns):
    embeddings, masks = backend.api.embed_columns_padded(model, columns[1:], 3, "document")
    assert model.shapes() == [(3, 3), (1, 1)]
    assert model.keywords == [{"task": "document"}] * 2
    assert [plain(each[..., 0]) for each in embeddings] == [[[3, 4, 0], [5, 0, 0]], NEGATIVE]
    assert plain(masks) == [[[1, 1, 0], [1, 0, 0]], [[1, 1, 1], [1, 0, 0]]]
    assert all("bool" in str(mask.dtype) for mask in masks)


def test_a_column_may_name_its_own_task(backend, model, columns):
    columns[0]["task"] = "query"
    _, masks = backend.api.embed_columns_padded(model, columns[:2], task_default="document")
    assert model.keywords == [{"task": "query"}, {"task": "document"}]
    assert all("bool" in str(mask.dtype) for mask in masks)


def test_a_model_that_returns_the_wrong_thing_is_named(backend, columns):
    with pytest.raises(TypeError, match=r"'sentence_embedding', but returned the keys \['x'\]"):
        backend.api.embed_columns(lambda features: {"x": 1}, columns)
    with pytest.raises(ValueError, match=r"shape \(2, 3\) for 6 sequences"):
        backend.api.embed_columns(lambda features: features["input_ids"][:2], columns, False)


@pytest.mark.heavy
@settings(max_examples=10)
@given(data=st.data(), rows=st.integers(1, 3), size=st.integers(1, 4), left=st.booleans())
def test_merged_and_chunked_columns_keep_every_token_in_place(backend, data, rows, size, left):
    sequences = st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=rows, max_size=rows)
    grids = [padded(each, left=left) for each in data.draw(st.lists(sequences, max_size=3))]
    columns = [backend.text(grid) for grid in grids]
    embeddings, masks = backend.api.embed_columns_padded(Recorder(), columns, size)
    for grid, embedding, mask in zip(grids, embeddings, masks, strict=True):
        assert np.argwhere(np.asarray(mask)).tolist() == np.argwhere(grid).tolist()
        assert np.asarray(embedding)[np.asarray(mask), 0].tolist() == grid[grid > 0].tolist()
