import chex
import numpy as np
import pytest
from hypothesis import given, settings

from tests.backends import (
    PRODUCT,
    REFERENCE,
    assert_gradients_match,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import masks

IDS = ints([[1, 2, 0], [0, 0, 3], [4, 0, 5]])
MASK = IDS != 0
INDICES = ints([0, 1, 5, 6, 8])


def unpad(backend, inputs, mask, *more):
    return backend.call("unpad_input", inputs, mask, *more, **backend.sized(np.count_nonzero(mask)))


@every_backend
def test_the_six_results(backend):
    tokens, indices, offsets, longest, positions, labels = unpad(
        backend, floats(IDS), MASK, ints([[7, 8, 9]]), IDS * 10
    )
    expected = (
        floats([1, 2, 3, 4, 5]),
        ints([0, 2, 3, 5]),
        ints([7, 8, 9, 7, 9]),
        ints([10, 20, 30, 40, 50]),
    )
    chex.assert_trees_all_equal((tokens, offsets, positions, labels), expected, strict=True)
    assert indices.tolist() == INDICES.tolist()
    assert longest == (3 if backend.is_traced else 2)
    if backend.name.startswith("torch"):
        assert (indices.dtype, type(longest)) == (np.int64, int)


@every_backend
def test_multi_axis_positions_when_the_batch_is_also_three(backend):
    positions = unpad(backend, IDS, MASK, np.stack([IDS, IDS * 2, IDS * 3]))[4]
    assert positions.tolist() == [[1, 2, 3, 4, 5], [2, 4, 6, 8, 10], [3, 6, 9, 12, 15]]


@every_backend
def test_a_batch_of_zero(backend):
    tokens, indices, offsets, longest, _, _ = unpad(
        backend, normal(0, 0, 4, 2), np.ones((0, 4), bool)
    )
    assert (tokens.shape, offsets.tolist(), longest) == ((0, 2), [0], 0)
    assert backend.call("pad_input", tokens, indices, 0, 4)[0].shape == (0, 4, 2)


@every_backend
def test_pad_fills_labels_and_drops_the_filler_index(backend):
    values = ints([1, 2, 7])
    padded, labels = backend.call("pad_input", values, ints([0, 3, 4]), 2, 2, values, -1)
    assert (padded.tolist(), labels.tolist()) == ([[1, 0], [0, 2]], [[1, -1], [-1, 2]])


@pytest.mark.heavy
@product_backends
@settings(max_examples=6)
@given(mask=masks(shapes=[(3, 5)]))
def test_any_mask_matches_the_reference(backend, mask):
    mask[0, 2] = True
    arguments = normal(0, 3, 5, 2), mask, ints(np.arange(10).reshape(2, 1, 5)), normal(1, 3, 5)
    got = unpad(backend, *arguments)
    expected = unpad(REFERENCE, *arguments)
    chex.assert_trees_all_equal(got[:3] + got[4:], expected[:3] + expected[4:])
    assert got[3] == (min(5, mask.sum()) if backend.is_traced else expected[3])
    padding = "pad_input", *expected[:2], 3, 5, expected[5]
    chex.assert_trees_all_equal(backend.call(*padding), REFERENCE.call(*padding), strict=True)


@product_backends
def test_gradients(backend):
    def program(lib, x, mask):
        sized = backend.sized(5) if lib.__name__ == "jaxpack" else {}
        tokens, indices = lib.unpad_input(x, mask, **sized)[:2]
        return lib.pad_input(tokens**2, indices, 3, 3)[0]

    assert_gradients_match(backend, program, [normal(0, 3, 3, 2)], MASK)


@product_backends
@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((IDS, IDS), "attention_mask must hold only 0 and 1"),
        ((IDS, MASK[:, :2]), r"inputs has shape \(3, 3\), but must start with \(3, 2\)"),
        ((IDS, MASK, None, IDS[:, :2]), r"labels has shape \(3, 2\)"),
        ((IDS, MASK, IDS[:2]), r"position_ids has shape \(2, 3\)"),
    ],
)
def test_bad_input_to_unpad(backend, arguments, match):
    with backend.raises(match):
        unpad(backend, *arguments)


@product_backends
@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((normal(0, 1, 2), INDICES, 3, 3), "one row for each index"),
        ((INDICES, INDICES, 3, 3, INDICES[:1]), r"labels has shape \(1,\)"),
        ((INDICES, INDICES, 3, 3, INDICES.astype(np.uint8)), "ignore_index is -100, which"),
        ((INDICES, INDICES, 2, 3), "indices holds 8, outside a grid of 6"),
        ((INDICES, INDICES - 1, 3, 3), "indices holds -1"),
        ((INDICES, floats(INDICES), 3, 3), (TypeError, "indices must hold integers")),
        ((INDICES, INDICES, 2**16, 2**16), "the limit"),
    ],
)
def test_bad_input_to_pad(backend, arguments, match):
    with backend.raises(match):
        backend.call("pad_input", *arguments)


@pytest.mark.parametrize("backend", [b for b in PRODUCT if "torch" in b.name], ids=lambda b: b.name)
def test_flash_attns_unused_mask_is_not_taken_for_positions(backend):
    mask = ints([[1, 1, 0], [1, 0, 0]])
    with backend.raises("bert_padding.unpad_input"):
        backend.call("unpad_input", mask, mask, 1 - mask)
    assert backend.call("unpad_input", mask[1:], mask[1:], 1 - mask[1:])[4].tolist() == [0]
