import numpy as np
import pytest
from hypothesis import given, settings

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

OPTIONS = [
    {},
    {"causal": True, "scale": 0.3},
    {"causal": True, "window": (70, 9)},
    {"window": (3, 40)},
]


def qkv(*tokens, dim=4, value_dim=4):
    return [
        normal(0, *tokens, 4, dim),
        normal(1, *tokens, 2, dim),
        normal(2, *tokens, 2, value_dim),
    ]


def attention(**options):
    return lambda lib, q, k, v, ids: lib.segment_attention(q, k, v, ids, **options)


def assert_matches(backend, arrays, ids, **options):
    got, expected = (b.run(attention(**options), *arrays, ids) for b in (backend, REFERENCE))
    np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


@every_backend
def test_a_causal_window(backend):
    v = floats([2, 4, 6, 10, 20]).reshape(5, 1, 1)
    program = attention(causal=True, window=(1, 0))
    out = backend.run(program, 0 * v, 0 * v, v, ints([1, 1, 1, 2, 2]))
    np.testing.assert_allclose(out.ravel(), [2, 3, 5, 10, 15], rtol=1e-6)


@product_backends
@pytest.mark.parametrize("options", OPTIONS)
@settings(max_examples=3)
@given(first=segment_ids(tokens=150), second=segment_ids(tokens=150))
def test_any_ids_match_the_reference(backend, options, first, second):
    assert_matches(backend, qkv(2, 150), np.stack([first, second]), **options)


@product_backends
@pytest.mark.parametrize("options", OPTIONS)
def test_segments_whose_tokens_are_not_adjacent(backend, options):
    ids = np.random.default_rng(0).choice(ints([0, 1, 2, 193, -7, 10**9]), (2, 150))
    ids[0, [0, 149]] = 5
    assert_matches(backend, qkv(2, 150), ids, **options)


@product_backends
def test_many_short_segments_and_another_value_dim(backend):
    ids = ints(np.repeat(np.arange(40), np.arange(40) % 3 + 1))
    assert_matches(backend, qkv(len(ids), value_dim=3), ids, causal=True)


@product_backends
@pytest.mark.parametrize("ids", [ints([]), ints([0, 0]), ints([1]), np.ones((0, 3), np.int32)])
def test_next_to_nothing(backend, ids):
    assert_matches(backend, qkv(*ids.shape), ids)


@product_backends
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1, 2)}])
def test_gradients(backend, options):
    ids = ints([1, 1, 1, 0, 2, 2, 1])
    assert_gradients_match(backend, attention(**options), qkv(7, dim=2, value_dim=2), ids)


@product_backends
@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_filler_reaches_no_output_and_no_gradient(backend, poison):
    ids = ints([1, 1, 0, 2, 2, 2, 0])
    clean = [*qkv(7), normal(3, 7, 4, 4)]
    dirty = [floats(np.where(ids[:, None, None] == 0, poison, x)) for x in clean]
    for run in (
        lambda x: [backend.run(attention(), *x[:3], ids)],
        lambda x: backend.gradients(attention(), x[:3], [ids], x[3]),
    ):
        for got, expected in zip(run(dirty), run(clean), strict=True):
            np.testing.assert_array_equal(got, expected)
            assert not got[ids == 0].any()


@product_backends
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [7.0, np.nan])
def test_changing_one_sequence_changes_no_other(backend, which, value):
    ids = ints([1, 1, 0, 2, 2, 2, 3])
    changed = qkv(7)
    changed[which][4] = value
    before, after = (backend.run(attention(), *x, ids) for x in (qkv(7), changed))
    np.testing.assert_array_equal(before[ids != 2], after[ids != 2])
    assert not np.allclose(before[4], after[4])


@product_backends
@pytest.mark.parametrize(
    ("shapes", "options", "match"),
    [
        ([(4, 2, 3), (5, 2, 3), (5, 2, 3)], {}, r"q has shape \(4, 2, 3\).* = \(5,\)"),
        ([(5, 2, 3), (5, 3), (5, 2, 3)], {}, r"k has shape \(5, 3\)"),
        ([(5, 2, 3), (5, 2, 4), (5, 2, 3)], {}, "one dim above 0, got 3 and 4"),
        ([(5, 3, 3), (5, 2, 3), (5, 2, 3)], {}, "3 in q, 2 in k and 2 in v"),
        ([(5, 2, 3), (5, 2, 3), (5, 1, 3)], {}, "2 in q, 2 in k and 1 in v"),
        ([(5, 2, 3)] * 3, {"window": (-1, 0)}, "window must be"),
        ([(5, 2, 3)] * 3, {"implementation": "flash"}, "implementation must be one of"),
    ],
)
def test_bad_input(backend, shapes, options, match):
    with backend.raises(match):
        backend.run(attention(**options), *(normal(0, *s) for s in shapes), np.ones(5, np.int32))
