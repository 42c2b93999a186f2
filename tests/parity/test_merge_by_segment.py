import importlib

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)
from tests.parity.test_multimodal import column, merge

IDS = ints([1, 9, 9, 2, 9, 0])
SEGMENTS = ints([1, 1, 1, 2, 2, 0])
ROWS = ints([[9, 1, 1], [2, 9, 9]])
BY_ROW = floats([[10, np.nan, np.nan], [20, 21, np.nan]])[..., None]


def owned(*owners, segments=SEGMENTS):
    return {"segment_ids": segments, "embedding_segment_ids": ints(owners)}


@every_backend
def test_embeddings_in_any_order_with_filler_anywhere(backend):
    merged = merge(backend, IDS, column(20, np.nan, 10, 11), 9, **owned(2, 0, 1, 1))
    assert merged == [5, 10, 11, 5, 20, 5]


@every_backend
@pytest.mark.parametrize(("of_tokens", "of_embeddings"), [(0, 0), (-1, -1), (-1, 0), (0, -1)])
def test_a_placeholder_on_filler_is_left_alone(backend, of_tokens, of_embeddings):
    options = owned(1, of_embeddings, segments=ints([1, of_tokens]))
    assert merge(backend, ints([9, 9]), column(10, 11), 9, **options) == [10, 5]


@product_backends
def test_one_id_for_each_image_or_for_a_list_of_parts(backend):
    images = floats([[20, 21], [10, 11], [np.nan] * 2])[..., None]
    options = owned(2, 1, 0, segments=ints([1, 1, 2, 2]))
    assert merge(backend, ints([9] * 4), images, 9, **options) == [10, 11, 20, 21]
    parts = [column(10, 11), column(), column(20)]
    assert merge(backend, IDS, parts, 9, **owned(1, 1, 2)) == [5, 10, 11, 5, 20, 5]


@product_backends
@pytest.mark.parametrize(
    "options",
    [
        {"num_embeddings": ints([1, 2])},
        {"num_embeddings": [1, 2], "counts_per_row": [1, 2]},
        owned([1, 0, 0], [1, 2, 0], segments=ints([[1, 1, 0], [1, 1, 2]])),
        {**owned([1] * 3, [1] * 3, segments=ints([[1] * 3] * 2)), "num_embeddings": ints([1, 2])},
    ],
)
def test_each_row_gets_its_own(backend, options):
    assert merge(backend, ROWS, BY_ROW, 9, **options) == [[10, 5, 5], [5, 20, 21]]


@product_backends
@pytest.mark.parametrize(
    ("ids", "embeddings", "options"),
    [
        (ROWS, BY_ROW, {"num_embeddings": ints(3)}),
        (ROWS, BY_ROW, {"num_embeddings": ints([3])}),
        (ROWS, BY_ROW[:, :, None], {"num_embeddings": 3}),
        (ROWS, list(BY_ROW), {"num_embeddings": 3}),
        (ROWS[None], BY_ROW, {"num_embeddings": 3}),
        (ROWS, BY_ROW[None], {"num_embeddings": 3}),
        (ROWS, BY_ROW, {"offset": 0}),
    ],
)
def test_one_count_cannot_go_with_embeddings_by_row(backend, ids, embeddings, options):
    with backend.raises("is one number, which counts through all 2 rows"):
        merge(backend, ids, embeddings, 9, **options)


@product_backends
def test_one_count_for_flat_embeddings_or_one_row(backend):
    flat = column(10, 20, 21, np.nan)
    assert merge(backend, ROWS, flat, 9, num_embeddings=3) == [[10, 5, 5], [5, 20, 21]]
    assert merge(backend, ROWS[:1], column(7, 8), 9, num_embeddings=ints([1])) == [[7, 5, 5]]


@pytest.mark.parametrize("library", ["jaxpack", "torch_bridge"])
def test_ids_that_differ_only_past_32_bits_are_two_segments(library):
    lib = importlib.import_module(library)
    array = np.array if library == "jaxpack" else importlib.import_module("torch").tensor
    ids = [2**32 + 1, 1]
    values = [[10.0], [20.0]]
    with jax.enable_x64(True):
        merged = lib.merge_multimodal_embeddings(
            array([9, 9]),
            array([[0.0], [0.0]]),
            array(values),
            9,
            segment_ids=array(ids),
            embedding_segment_ids=array(ids[::-1]),
        )
        pooled = lib.segment_pool(
            array(values), array(ids), num_segments=1, mode="sum", check=False
        )
    assert merged.tolist() == [[20], [10]]
    assert pooled.tolist() == [[20]]


@product_backends
def test_several_modalities(backend):
    embeddings = {1: column(7, 0), 9: column(20, 10, 11), 4: []}
    owners = {1: [1, 0], 9: [2, 1, 1]}
    merged = merge(backend, IDS, embeddings, segment_ids=SEGMENTS, embedding_segment_ids=owners)
    assert merged == [7, 10, 11, 5, 20, 5]


@product_backends
@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([8, 11]))
def test_any_batch_matches_the_reference(backend, seed, size):
    rng = np.random.default_rng(seed)
    ids = ints(9 * rng.integers(0, 2, (2, 8)))
    segments = ints(rng.integers(0, 4, (2, 8)))
    owners = rng.permuted(np.pad(segments * (ids == 9), ((0, 0), (0, size - 8))), axis=1)
    arguments = (ids, normal(seed, 2, size, 1), 9)
    options = owned(*owners, segments=segments)
    assert merge(backend, *arguments, **options) == merge(REFERENCE, *arguments, **options)


@product_backends
def test_gradients(backend):
    def program(lib, text, images, ids, segments, owners):
        options = {"segment_ids": segments, "embedding_segment_ids": owners}
        return lib.merge_multimodal_embeddings(ids, text, images, 9, **options)

    arrays = [normal(0, 6, 2), normal(1, 4, 2)]
    assert_gradients_match(backend, program, arrays, IDS, SEGMENTS, ints([2, 0, 1, 1]))


@product_backends
@pytest.mark.parametrize(
    ("ids", "embeddings", "options", "match"),
    [
        (
            IDS,
            column(1, 2, 3),
            owned(1, 2, 2),
            "1 multimodal tokens to 2 placeholders in segment 1",
        ),
        (IDS, column(1, 2, 3, 4), owned(1, 1, 2, 7), "1 multimodal tokens to 0 .* segment 7"),
        (IDS, [], {"segment_ids": SEGMENTS}, "0 multimodal tokens to 2 placeholders"),
        (ROWS, BY_ROW, {"num_embeddings": ints([2, 1])}, "2 multimodal tokens to 1 .* in row 0"),
        (ROWS, BY_ROW, {"num_embeddings": ints([1, 4])}, "each row has 3 embeddings"),
        (ROWS, BY_ROW, {"num_embeddings": ints([1, 1, 1])}, "one count for each row"),
        (ROWS, BY_ROW, {"num_embeddings": [1, 2], "counts_per_row": [2, 1]}, "row 0 has 1"),
        (ROWS, column(1, 2), {"num_embeddings": ints([1, 2])}, r"starts with the rows \(2,\)"),
        (ROWS, [BY_ROW, BY_ROW], {"num_embeddings": ints([1, 2])}, "must be one array"),
        (IDS, column(1, 2, 3), owned(1, 1), r"embedding_segment_ids has shape \(2,\)"),
        (IDS, column(1, 2, 3), owned(1, 1, 2, segments=IDS[1:]), r"segment_ids has shape \(5,\)"),
        (IDS, column(1, 2, 3), {"segment_ids": SEGMENTS}, (TypeError, "pass both")),
        (IDS, column(1, 2, 3), {"embedding_segment_ids": [1, 1, 2]}, (TypeError, "pass both")),
        (IDS, column(1, 2, 3), {**owned(1, 1, 2), "offset": 0}, (TypeError, "one prompt at a")),
    ],
)
def test_bad_input(backend, ids, embeddings, options, match):
    with backend.raises(match):
        merge(backend, ids, embeddings, 9, **options)
