"""`torch_bridge.bert_padding`, on every torch backend."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tests.backends import PRODUCT, Torch, ints, normal
from tests.parity.strategies import masks
from torch_bridge import bert_padding

on_torch = pytest.mark.parametrize(
    "backend",
    [b for b in PRODUCT if isinstance(b, Torch) and not b.is_traced],
    ids=lambda b: b.name,
)
X = normal(0, 2, 4, 3)
MASK = ints([[0, 1, 1, 0], [1, 0, 0, 0]])


def call(backend, name, *arrays, **sizes):
    return backend.run(lambda _, *xs: getattr(bert_padding, name)(*xs, **sizes), *arrays)


@on_torch
@settings(max_examples=10)
@given(mask=masks(shapes=[(3, 5), (0, 5)]))
def test_there_and_back(backend, mask):
    x = normal(0, *mask.shape, 2)
    lengths = mask.sum(1).tolist()
    mask = mask.astype(bool)
    tokens, indices, offsets, longest, used = call(backend, "unpad_input", x, mask)
    np.testing.assert_array_equal(tokens, x[mask], strict=True)
    np.testing.assert_array_equal(indices, np.flatnonzero(mask), strict=True)
    np.testing.assert_array_equal(offsets, ints(np.cumsum([0, *lengths])), strict=True)
    np.testing.assert_array_equal(used, ints(lengths), strict=True)
    assert (type(longest), longest) == (int, max([0, *lengths]))
    padded = call(backend, "pad_input", tokens, indices, batch=len(x), seqlen=5)
    np.testing.assert_array_equal(padded, x * mask[..., None], strict=True)


@on_torch
def test_unused_slots_are_kept_but_not_counted_as_used(backend):
    unused = ints([[0, 0, 0, 1], [0, 0, 0, 0]])
    _, indices, offsets, longest, used = call(backend, "unpad_input", X, MASK, unused)
    assert [x.tolist() for x in (indices, offsets, used)] == [[1, 2, 3, 4], [0, 3, 4], [2, 1]]
    assert longest == 3


@on_torch
def test_several_sequences_in_a_row(backend):
    lengths = ints([[1, 0, 2, 0], [4, 0, 0, 0]])
    found = call(backend, "unpad_input_for_concatenated_sequences", X, lengths)
    np.testing.assert_array_equal(found[0], np.concatenate([X[0, :3], X[1]]))
    np.testing.assert_array_equal(found[1], np.array([0, 1, 2, 4, 5, 6, 7]), strict=True)
    np.testing.assert_array_equal(found[2], ints([0, 1, 3, 7]), strict=True)
    assert found[3:] == (4,)


@on_torch
def test_gradients(backend):
    def program(_, x, indices):
        rows, whole = bert_padding.index_first_axis_residual(input=x, indices=indices)
        return whole + bert_padding.index_put_first_axis(3 * rows, indices, first_axis_dim=4)

    factors = np.float32([[4], [1], [4], [1]])
    indices = ints([2, 0])
    np.testing.assert_allclose(backend.run(program, X[0], indices), X[0] * factors, rtol=1e-6)
    (gradient,) = backend.gradients(program, [X[0]], [indices], X[1])
    np.testing.assert_allclose(gradient, X[1] * factors, rtol=1e-6)


@on_torch
@pytest.mark.parametrize(
    ("name", "arrays", "sizes", "match"),
    [
        ("unpad_input", (X, 2 * MASK), {}, "attention_mask must hold only 0 and 1"),
        ("unpad_input", (X, MASK, MASK), {}, r"attention_mask \+ unused_mask must hold only"),
        ("unpad_input", (X, MASK, MASK[:1]), {}, "unused_mask has shape"),
        ("unpad_input", (X[:, 1:], MASK), {}, "hidden_states has shape"),
        ("unpad_input_for_concatenated_sequences", (X, 3 * MASK), {}, r"row 0 .* \[3, 3\]"),
        ("unpad_input_for_concatenated_sequences", (X, -MASK), {}, "must be positive"),
        ("pad_input", (X[0], ints([0])), {"batch": 2, "seqlen": 4}, "the shape of indices"),
        ("index_first_axis", (X, MASK), {}, r"indices must have shape \(total,\)"),
    ],
)
def test_bad_input(backend, name, arrays, sizes, match):
    with backend.raises(match):
        call(backend, name, *arrays, **sizes)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_is_never_dropped(index):
    with pytest.raises(IndexError):
        bert_padding.pad_input(torch.ones(1, 1), torch.tensor([index]), 1, 2)
    for rows in (0, 2):
        with pytest.raises(IndexError):
            bert_padding.index_first_axis(torch.ones(rows, 1), torch.tensor([index]))


def test_it_agrees_with_the_copy_in_transformers():
    theirs = pytest.importorskip("transformers.modeling_flash_attention_utils")
    x, mask, unused = map(torch.tensor, (X, MASK, ints([[0, 0, 0, 1], [0, 1, 0, 0]])))
    *ours, longest, used = bert_padding.unpad_input(x, mask, unused)
    *expected, most, real = theirs._unpad_input(x, mask, unused)
    torch.testing.assert_close((ours, longest, used), (expected, int(most), real))


def test_verls_imports_and_calls():
    from torch_bridge.bert_padding import (
        index_first_axis,
        pad_input,
        rearrange,
        repeat,
        unpad_input,
    )

    mask = torch.tensor(MASK)
    positions = repeat(torch.arange(4), "s -> b s", b=2).unsqueeze(-1)
    tokens, indices, *_ = unpad_input(positions, attention_mask=mask)
    taken = index_first_axis(rearrange(positions, "b s ... -> (b s) ..."), indices)
    assert tokens.tolist() == taken.tolist() == [[1], [2], [0]]
    padded = pad_input(hidden_states=taken, indices=indices, batch=2, seqlen=4)
    assert torch.equal(padded, positions * mask[..., None])
