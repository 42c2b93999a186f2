import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import segment_ids

MODES = ["sum", "mean", "max", "first", "last"]


@every_backend
def test_labels_never_cross_a_boundary(backend):
    def program(lib, ids):
        layout = lib.plan(ids != 0, align=2, capacity=6)
        return lib.next_token_labels(lib.pack(ids, layout), layout.segment_ids)

    labels = backend.run(program, ints([[1, 2, 3], [4, 5, 0]]))
    assert labels.tolist() == [2, 3, -100, -100, 5, -100]


@every_backend
def test_ids_from_positions_and_from_offsets(backend):
    assert backend.call("segment_ids_from_positions", ints([2, 3, 4, 2, 3])).tolist() == [
        1,
        1,
        1,
        2,
        2,
    ]
    assert backend.call("segment_ids_from_positions", ints([[0, 0, 1]])).tolist() == [[1, 2, 2]]
    ids = backend.call("segment_ids_from_cu_seqlens", ints([0, 0, 3, 3, 5]), capacity=6)
    assert (ids.tolist(), ids.dtype) == ([2, 2, 2, 4, 4, 0], np.int32)


@product_backends
def test_a_negative_position_is_filler(backend):
    ids = backend.call("segment_ids_from_positions", ints([-1, -1, 0, 1, -1, 0, -100]))
    assert ids.tolist() == [0, 0, 1, 1, 0, 2, 0]


@product_backends
def test_every_function_finds_the_same_segments(backend):
    def program(lib, x, ids):
        zeros = 0 * x[:, None, None]
        return (
            lib.segment_positions(ids),
            lib.next_token_labels(x, ids),
            lib.segment_pool(x, ids, num_segments=2),
            lib.segment_attention(zeros, zeros, x[:, None, None], ids)[:, 0, 0],
            lib.segment_mask(ids)[0].sum(-1),
        )

    found = backend.run(program, floats([1, 2, 3, 4, 5, 6, 7]), ints([2, -1, 1, 2, 0, 1, -1]))
    assert [x.tolist() for x in found] == [
        [0, 0, 0, 1, 0, 1, 0],
        [4, -100, 6, -100, -100, -100, -100],
        [4.5, 2.5],
        [2.5, 0, 4.5, 2.5, 0, 4.5, 0],
        [2, 1, 2, 2, 1, 2, 1],
    ]


@product_backends
@settings(max_examples=6)
@given(
    first=segment_ids(), second=arrays(np.int32, 12, elements=st.integers(-2, 4), fill=st.nothing())
)
def test_any_ids_match_the_reference(backend, first, second):
    def program(lib, x, ids):
        return (
            lib.segment_positions(ids),
            lib.segment_ids_from_positions(lib.segment_positions(ids)),
            lib.next_token_labels(x[..., 0], ids, ignore_index=-1),
            lib.segment_mask(ids, window=(2, 1)),
            lib.segment_mask(ids[0], causal=True),
            [lib.segment_pool(x, ids, num_segments=5, mode=mode) for mode in MODES],
        )

    ids = np.stack([first, second])
    x = normal(0, 2, 12, 3)
    x[ids <= 0] = np.nan
    got = backend.run(program, x, ids)
    expected = REFERENCE.run(program, x, ids)
    chex.assert_trees_all_close(got, expected, atol=1e-6)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, expected)


@product_backends
@pytest.mark.parametrize("mode", MODES)
def test_pooling_gradients_with_an_empty_row_and_nan_in_filler(backend, mode):
    def program(lib, x, ids):
        return lib.segment_pool(x, ids, num_segments=3, mode=mode)

    x = floats([-2, 0, np.nan, 6])
    ids = ints([1, 1, 0, 3])
    assert_gradients_match(backend, program, [x], ids)


@every_backend
def test_the_mean_of_an_empty_row_is_zero(backend):
    pooled = backend.call("segment_pool", floats([2, 4, 6]), ints([1, 1, 3]), num_segments=3)
    assert pooled.tolist() == [3, 0, 6]


@product_backends
@pytest.mark.parametrize(
    ("dtype", "mode", "expected"),
    [
        (np.float16, "mean", 100),
        (np.int8, "sum", 300_000),
        (np.int8, "mean", 100),
        (np.int32, "max", 100),
    ],
)
def test_pooling_does_not_overflow_a_narrow_dtype(backend, dtype, mode, expected):
    x = np.full(3000, 100, dtype)
    ids = np.ones(3000, np.uint8)
    assert backend.call("segment_pool", x, ids, num_segments=300, mode=mode)[0] == expected


@product_backends
def test_the_mean_of_large_integers_does_not_wrap(backend):
    assert backend.call("segment_pool", ints([2**30] * 4), ints([1] * 4), num_segments=1) == 2**30


@product_backends
def test_no_tokens(backend):
    def program(lib, x, ids):
        pooled = [lib.segment_pool(x, ids, num_segments=2, mode=mode) for mode in MODES]
        return lib.segment_positions(ids), lib.next_token_labels(ids, ids), pooled

    arrays = normal(0, 0, 3), ints([])
    chex.assert_trees_all_equal(backend.run(program, *arrays), REFERENCE.run(program, *arrays))


@product_backends
@pytest.mark.parametrize(
    ("function", "arguments", "options", "match"),
    [
        ("segment_pool", ([1, 2], [1, 3]), {"num_segments": 2}, "holds 3, but num_segments is 2"),
        ("segment_pool", ([1, 2], [1]), {"num_segments": 2}, r"x has shape \(2,\)"),
        ("segment_pool", ([1], [1]), {"num_segments": 2, "mode": "min"}, "mode must be one of"),
        ("next_token_labels", ([1, 2], [1]), {}, r"tokens has shape \(2,\)"),
        ("next_token_labels", ([1], [1]), {"ignore_index": 0.5}, "cannot hold"),
        ("segment_positions", (1,), {}, "got a scalar"),
        ("segment_mask", ([1],), {"window": 3}, r"window must be \(left, right\)"),
        ("segment_ids_from_cu_seqlens", ([2, 4],), {"capacity": 4}, "must start at 0"),
        ("segment_ids_from_cu_seqlens", ([0, 3, 2],), {"capacity": 4}, "never fall"),
        ("segment_ids_from_cu_seqlens", ([0, 5],), {"capacity": 4}, "ends at 5, but capacity is 4"),
    ],
)
def test_bad_input(backend, function, arguments, options, match):
    with backend.raises(match):
        backend.call(function, *map(ints, arguments), **options)
