"""Cross-attention, blocks, a cap on the scores and sinks, alone and together."""

import numpy as np
import pytest

from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    assert_matches_along_a_direction,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)

RNG = np.random.default_rng(0)
IDS = ints([np.repeat([2, 0, 1, 7], [90, 4, 40, 6]), RNG.choice([0, 1, 2, 141], 140)])
# Segment 7 has no key, and segment 5 no query.
KEY_IDS = ints([np.repeat([5, 1, 2, 0], [3, 70, 20, 7]), RNG.choice([0, 1, 2, 101], 100)])
BLOCKS = ints([np.repeat([0, 1, 0, 2, 1], [3, 70, 7, 30, 30]), RNG.choice([0, 0, 1, 141], 140)])

RULES = {
    "segments": ({}, {}),
    "window": ({"causal": True, "window": (20, 0)}, {}),
    "cross": ({}, {"key_segment_ids": KEY_IDS}),
    "blocks": ({"causal": True}, {"block_ids": BLOCKS}),
    "blocks in a window": ({"window": (9, 2)}, {"block_ids": BLOCKS}),
}


def qkv(queries, keys):
    return [normal(0, *queries, 4, 4), normal(1, *keys, 2, 4), normal(2, *keys, 2, 3)]


@product_backends
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("is_capped", [False, True], ids=["plain", "capped, with sinks"])
def test_values_and_gradients(backend, rule, is_capped):
    settings, arrays = RULES[rule]
    q, k, _ = qkv(IDS.shape, arrays.get("key_segment_ids", IDS).shape)
    inputs = [q, k, normal(2, *k.shape), *[floats([2, -1, 0, 4])] * is_capped]

    def program(lib, q, k, v, *rest):
        *sinks, ids, arrays = rest
        capped = {"sinks": sinks[0], "soft_cap": 1.5} if sinks else {}
        return lib.segment_attention(q, k, v, ids, **settings, **arrays, **capped)

    assert_matches_along_a_direction(backend, program, inputs, IDS, arrays)


@product_backends
@pytest.mark.parametrize("rule", RULES)
def test_the_dense_mask(backend, rule):
    settings, arrays = RULES[rule]
    got, expected = (
        b.call("segment_mask", IDS, **settings, **arrays) for b in (backend, REFERENCE)
    )
    np.testing.assert_array_equal(got, expected, strict=True)


@every_backend
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 3, 0, 0]),
        ({"key_segment_ids": ints([1, -1, -1, 1])}, [6, 6, 0, 0]),
        ({"causal": True, "block_ids": ints([-1, -1, -1, -1])}, [2, 3, 0, 0]),
    ],
)
def test_an_id_below_zero_marks_filler_or_no_block(backend, options, expected):
    v = floats([2, 4, 6, 10]).reshape(4, 1, 1)
    out = backend.call("segment_attention", 0 * v, 0 * v, v, ints([1, 1, -1, -1]), **options)
    np.testing.assert_allclose(out.ravel(), expected, rtol=1e-6)


@every_backend
def test_blocks_in_a_window_give_the_mask_of_gemma_3(backend):
    torch = pytest.importorskip("torch")
    gemma = pytest.importorskip("transformers.models.gemma3.modeling_gemma3")
    config = gemma.Gemma3TextConfig(sliding_window=3, attn_implementation="sdpa")
    is_image = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 0, 1, 1, 0]])
    blocks = gemma.get_block_sequence_ids_for_mask(is_image)
    embeddings = torch.zeros(*blocks.shape, 1)
    masks = gemma.create_masks_for_vision_model(config, embeddings, None, None, None, blocks)
    ids = np.ones(blocks.shape, np.int32)
    options = {"causal": True, "block_ids": ints(blocks.numpy() + 1)}
    for layer, window in (("full_attention", None), ("sliding_attention", (2, 0))):
        got = backend.call("segment_mask", ids, window=window, **options)
        np.testing.assert_array_equal(got, masks[layer])


@product_backends
@pytest.mark.parametrize("option", ["soft_cap", "sinks"])
def test_every_gradient_of_one_option_alone(backend, option):
    def program(lib, q, k, v, sinks, ids):
        options = {option: 0.8 if option == "soft_cap" else sinks}
        return lib.segment_attention(q, k, v, ids, causal=True, **options) + 0 * sinks[0]

    assert_gradients_match(backend, program, [*qkv([4], [4]), normal(3, 4)], ints([1, 1, 0, 2]))


@every_backend
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"causal": True, "block_ids": ints([1, 1, 0, 1])}, [3, 3, 4, 10]),
        ({"causal": True, "window": (1, 0), "block_ids": ints([1, 1, 1, 1])}, [4, 4, 5, 10]),
        ({"key_segment_ids": ints([0, 2, 2, 3])}, [0, 0, 0, 5]),
        ({"sinks": floats([0])}, [3, 3, 3, 5]),
        ({"sinks": floats([-np.inf])}, [4, 4, 4, 10]),
    ],
)
def test_known_values(backend, options, expected):
    v = floats([2, 4, 6, 10]).reshape(4, 1, 1)
    out = backend.call("segment_attention", 0 * v, 0 * v, v, ints([1, 1, 1, 2]), **options)
    np.testing.assert_allclose(out.ravel(), expected, rtol=1e-6)


@product_backends
@pytest.mark.parametrize("key_ids", [ints([]), ints([0, 9])])
def test_no_keys_at_all_give_zeros(backend, key_ids):
    arrays = *qkv([2], key_ids.shape), ints([1, 1])
    out = backend.call("segment_attention", *arrays, key_segment_ids=key_ids)
    np.testing.assert_array_equal(out, np.zeros((2, 4, 3)))


@product_backends
def test_filler_in_either_buffer_reaches_no_output_and_no_gradient(backend):
    ids = ints([1, 0, 2, 2])
    key_ids = ints([2, 1, 0, 1, 0])
    clean = [*qkv([4], [5]), normal(3, 4), normal(4, 4, 4, 3)]
    dirty = [x.copy() for x in clean]
    for at, own_ids in ((0, ids), (1, key_ids), (2, key_ids), (4, ids)):
        dirty[at][own_ids == 0] = np.nan

    def program(lib, q, k, v, sinks, ids, key_ids):
        return lib.segment_attention(
            q, k, v, ids, key_segment_ids=key_ids, sinks=sinks, soft_cap=2.0
        )

    got, expected = (
        backend.gradients(program, x[:4], [ids, key_ids], x[4]) for x in (dirty, clean)
    )
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(a, b)


ONES = np.ones(5, np.int32)


@product_backends
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"key_segment_ids": ONES[:4]}, r"k has shape.*\(4,\), the shape of key_segment_ids"),
        ({"key_segment_ids": ONES[None]}, "only their last axes may differ"),
        ({"key_segment_ids": ONES, "causal": True}, "neither before nor after"),
        ({"key_segment_ids": ONES, "window": (1, 1)}, "neither before nor after"),
        ({"key_segment_ids": ONES, "block_ids": ONES}, "neither before nor after"),
        ({"block_ids": ONES[:4]}, r"block_ids has shape \(4,\)"),
        ({"block_ids": floats(ONES)}, (TypeError, "block_ids must hold integers")),
        ({"soft_cap": 0}, "soft_cap must be above 0"),
        ({"sinks": floats([1, 2])}, "each of q's 4 heads"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1"),
    ],
)
def test_bad_input(backend, options, match):
    with backend.raises(match):
        backend.call("segment_attention", *qkv([5], [5]), ONES, **options)
