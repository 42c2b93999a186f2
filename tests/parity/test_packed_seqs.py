import itertools

import chex
import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpack
import torch_bridge
from jaxpack._core import packed_seqs as core
from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import masks

IDS = ints([[1, 2, 3], [0, 0, 0], [4, 0, 0]])
OUTPUT = floats([[1, 2, 3, 9, 4, 5, 9, 9]])
SEQLENS = ints([3, 0, 2])
OFFSETS = ints([0, 4, 4, 6])


def preprocess(backend, ids, labels, mask, tp_size, total, **options):
    options |= backend.sized(total)
    return backend.call("preprocess_packed_seqs", ids, labels, mask, tp_size, **options)


@every_backend
def test_values_shapes_and_dtypes(backend):
    got = preprocess(backend, IDS, floats(IDS / 2), IDS != 0, 2, 6)
    expected = (
        ints([[1, 2, 3, 0, 4, 0]]),
        ints([[0, 1, 2, 3, 0, 1]]),
        floats([[0.5, 1, 1.5, 0, 2, 0]]),
        ints([3, 0, 1]),
        ints([0, 4, 4, 6]),
    )
    chex.assert_trees_all_equal(got, expected, strict=True)


@every_backend
@pytest.mark.parametrize(("options", "filler"), [({}, 0), ({"label_pad_value": -100}, -100)])
def test_label_pad_value(backend, options, filler):
    labels = preprocess(backend, IDS, IDS, IDS != 0, 2, 6, **options)[2]
    assert labels.tolist() == [[1, 2, 3, filler, 4, filler]]


@every_backend
def test_left_padding_without_labels(backend):
    ids = ints([[0, 0, 7, 8]])
    packed, _, labels, _, _ = preprocess(backend, ids, None, ids != 0, 1, 2)
    assert (packed.tolist(), labels) == ([[7, 8]], None)


@every_backend
def test_a_batch_of_zero(backend):
    ids = np.zeros((0, 4), np.int32)
    packed, positions, labels, seqlens, offsets = preprocess(backend, ids, ids, ids, 2, 0)
    assert packed.shape == positions.shape == labels.shape == (1, 0)
    assert offsets.tolist() == [0]
    assert backend.call("postprocess_packed_seqs", packed, seqlens, offsets, 4).shape == (0, 4)


@pytest.mark.heavy
@product_backends
@settings(max_examples=6)
@given(mask=masks(shapes=[(3, 5)]), tp_size=st.sampled_from([1, 4]), prompt=st.integers(1, 6))
def test_any_mask_matches_the_reference(backend, mask, tp_size, prompt):
    mask[0, 2] = True
    arguments = ints(np.arange(15).reshape(3, 5)), normal(0, 3, 5), mask, tp_size
    expected = REFERENCE.call("preprocess_packed_seqs", *arguments)
    got = preprocess(backend, *arguments, expected[0].size)
    chex.assert_trees_all_equal(got, expected, strict=True)
    restoring = "postprocess_packed_seqs", *expected[2:], 5, ints(mask.sum(1).clip(0, prompt))
    chex.assert_trees_all_equal(backend.call(*restoring), REFERENCE.call(*restoring), strict=True)


@product_backends
@pytest.mark.parametrize(
    ("labels", "mask", "tp_size", "match"),
    [
        (IDS, IDS, 1, "attention_mask_1d must hold only 0 and 1.* segment ids"),
        (IDS, floats(-1e9 * (IDS == 0)), 1, "additive"),
        (IDS[:, :2], IDS != 0, 1, r"labels has shape \(3, 2\)"),
        (IDS, IDS[:, :2] != 0, 1, r"input_ids has shape \(3, 3\)"),
        (IDS, IDS != 0, 0, "tp_size must be at least 1, got 0"),
        (IDS, IDS != 0, -2, "tp_size must be at least 1, got -2"),
    ],
)
def test_bad_input_to_preprocess(backend, labels, mask, tp_size, match):
    with backend.raises(match):
        preprocess(backend, IDS, labels, mask, tp_size, 9)


@every_backend
@pytest.mark.parametrize(
    ("seq_len", "prompt_length", "expected"),
    [
        (4, None, [[1, 2, 3, 0], [0, 0, 0, 0], [4, 5, 0, 0]]),
        (2, 1, [[1, 2], [0, 0], [4, 0]]),
        (1, [2, 0, 2], [[2], [0], [0]]),
        (1, ints([3, 5, 1]), [[0], [0], [4]]),
    ],
)
def test_postprocess(backend, seq_len, prompt_length, expected):
    got = backend.call("postprocess_packed_seqs", OUTPUT, SEQLENS, OFFSETS, seq_len, prompt_length)
    assert got.tolist() == expected


@pytest.mark.parametrize("prompt", [0, 4])
def test_unchecked_a_row_that_does_not_hold_its_prompt_has_no_response(prompt):
    def responses(prompts):
        return jaxpack.postprocess_packed_seqs(OUTPUT, SEQLENS, OFFSETS, 3, prompts, check=False)

    for run in (responses, jax.jit(responses)):
        assert run(ints([prompt, 1, 1])).tolist() == [[0, 0, 0], [0, 0, 0], [4, 0, 0]]


@product_backends
@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((OUTPUT, SEQLENS, OFFSETS, 3, ints([1, 1, 0])), "at least 1, but is not for row 2"),
        ((OUTPUT, SEQLENS, OFFSETS, 3, ints([4, 1, 1])), "past the 3 tokens of row 0"),
        ((OUTPUT, SEQLENS, OFFSETS, 3, ints([[1], [1], [3]])), "past the 2 tokens of row 2"),
        ((OUTPUT, SEQLENS, OFFSETS, 3, ints(3)), "past the 2 tokens of row 2"),
        ((OUTPUT[:, :5], SEQLENS, OFFSETS, 3), "has 5 slots, but cu_seqlens_padded ends at 6"),
        ((OUTPUT, SEQLENS, OFFSETS, 2), "seq_len is 2, but row 0 needs 3"),
        ((OUTPUT, ints([5, 0, 2]), OFFSETS, 5), "row 0 has 5 tokens"),
        ((OUTPUT[0], SEQLENS, OFFSETS, 3), r"shape \(1, packed length"),
        ((OUTPUT, SEQLENS, OFFSETS[1:], 3), r"got \(3,\) and \(3,\)"),
        ((OUTPUT, SEQLENS, OFFSETS, 3, [1, 1]), "prompt_length must be one int or have shape"),
        ((OUTPUT, SEQLENS, OFFSETS, 3, 1.5), (TypeError, "prompt_length must hold integers")),
    ],
)
def test_bad_input_to_postprocess(backend, arguments, match):
    with backend.raises(match):
        backend.call("postprocess_packed_seqs", *arguments)


@product_backends
def test_gradients(backend):
    def program(lib, labels, mask):
        sized = backend.sized(6) if lib.__name__ == "jaxpack" else {}
        _, _, packed, seqlens, offsets = lib.preprocess_packed_seqs(mask, labels, mask, 2, **sized)
        return lib.postprocess_packed_seqs(packed**2, seqlens, offsets, 3, 1)

    assert_gradients_match(backend, program, [normal(0, 3, 3)], IDS != 0)


@pytest.mark.parametrize("prompts", [None, *itertools.product([0, 1, 3], repeat=2)], ids=str)
def test_spans_row_by_row_are_those_on_arrays_and_have_the_same_faults(prompts):
    for values in itertools.product([-1, 0, 1, 3], [-1, 0, 2], [-1, 0, 1], [0, 1, 3], [0, 3, 5]):
        given = [values[:2], values[2:], prompts]
        arrays = [np.array(x) for x in given if x is not None]
        for slots, seq_len in [(4, 3), (5, 1), (5, 3)]:
            expected = None
            if not any(is_faulty for is_faulty, _ in core.span_faults(slots, seq_len, *arrays)):
                expected = list(zip(*core.kept_spans(*arrays), strict=True))
            assert core.listed_spans(slots, seq_len, *given) == expected


@product_backends
@pytest.mark.parametrize(("batch", "features"), [(8, 1), (9, 1), (9, 2048)])
@pytest.mark.parametrize("prompt", [None, 1, 3])
def test_postprocess_of_few_rows_many_rows_and_large_rows(backend, batch, features, prompt):
    lengths = ints(np.resize([3, 0, 4], batch))
    offsets = ints(np.arange(batch + 1) * 5 + 1)
    output = normal(0, 1, 5 * batch + 2, features)

    def program(lib, output, lengths, offsets):
        return lib.postprocess_packed_seqs(output, lengths, offsets, 4, prompt)

    expected = REFERENCE.call("postprocess_packed_seqs", output, lengths, offsets, 4, prompt)
    np.testing.assert_array_equal(backend.run(program, output, lengths, offsets), expected)
    if features == 1:
        assert_gradients_match(backend, program, [output], lengths, offsets)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_postprocess_keeps_the_dtype_and_shares_no_memory(dtype):
    output = torch.ones(1, 2, 2, 3, 4).to(dtype)
    padded = torch_bridge.postprocess_packed_seqs(output, [2], [0, 2], 2)
    assert padded.dtype == dtype and padded.data_ptr() != output.data_ptr()
    assert torch.equal(padded.view(torch.uint8), output.view(torch.uint8))


def test_postprocess_is_contiguous_whatever_the_strides_of_the_output():
    output = torch.ones(1, 2, 3, 4, 5).movedim(-1, 2)
    assert torch_bridge.postprocess_packed_seqs(output, [2], [0, 2], 2).is_contiguous()
