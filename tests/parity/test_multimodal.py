import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpack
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

IDS = ints([[1, 9, 9], [9, 2, 3]])


def column(*values):
    return floats(values)[:, None]


def merge(backend, ids, *args, **options):
    """Merge into text embeddings of 5, with a hidden size of 1."""
    text = np.full((*ids.shape, 1), 5, np.float32)
    merged = backend.call("merge_multimodal_embeddings", ids, text, *args, **options)
    assert merged.dtype == np.float32
    return merged[..., 0].tolist()


@every_backend
@pytest.mark.parametrize(
    "embeddings",
    [
        column(10, 11, 12),
        column(10, 11, 12)[None],
        [column(10), (column(11)[None], [floats([12])])],
        column(10, 11, 12).astype(np.float16),
    ],
)
def test_row_major_order_from_any_nesting_or_dtype(backend, embeddings):
    assert merge(backend, IDS, embeddings, 9) == [[5, 10, 11], [12, 5, 5]]


@every_backend
@pytest.mark.parametrize("token_ids", [[1, 3], (1, 3), {1, 3}, ints([1, 3])])
def test_a_collection_of_ids_means_any_of_them(backend, token_ids):
    assert merge(backend, IDS, column(10, 11), token_ids) == [[10, 5, 5], [5, 5, 11]]


@every_backend
@pytest.mark.parametrize("nothing", [[], column()])
def test_no_embeddings_and_no_placeholder(backend, nothing):
    assert merge(backend, IDS, nothing, 7) == [[5] * 3] * 2


@every_backend
def test_an_id_too_large_for_the_dtype_matches_nothing(backend):
    assert merge(backend, IDS.astype(np.uint8), [], 256 + 9) == [[5] * 3] * 2


@every_backend
@pytest.mark.parametrize("token_id", [9, None])
@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_an_explicit_mask_spares_a_typed_placeholder(backend, token_id, dtype):
    ids = ints([1, 9, 9, 2, 9])
    mask = np.array([0, 1, 1, 0, 0], dtype)
    assert merge(backend, ids, column(10, 11), token_id, mask=mask) == [5, 10, 11, 5, 5]


@every_backend
def test_two_modalities_interleaved(backend):
    ids = ints([8, 9, 8, 9, 1])
    assert merge(backend, ids, {8: column(10, 11), 9: column(20, 21)}) == [10, 20, 11, 21, 5]
    bucketed = {8: column(10, 11, np.nan), 9: column(19, 20, 21)}
    options = {"num_embeddings": {8: ints(2)}, "offset": {9: ints(1)}}
    assert merge(backend, ids, bucketed, **options) == [10, 20, 11, 21, 5]


@product_backends
@settings(max_examples=5)
@given(mask=masks(shapes=[(1, 12)]), spare=st.sampled_from([12, 20]))
def test_a_prompt_in_chunks_with_bucketed_embeddings(backend, mask, spare):
    ids = ints(9 * mask[0])
    count = mask.sum()
    embeddings = normal(0, spare, 1)
    embeddings[count:] = np.nan
    chunks = []
    for start in (0, 4, 8):
        options = {"num_embeddings": ints(count), "offset": ints(mask[0, :start].sum())}
        chunks += merge(backend, ids[start : start + 4], embeddings, 9, **options)
    assert chunks == merge(REFERENCE, ids, embeddings[:count], 9)


@product_backends
@pytest.mark.parametrize("offset", [None, 1])
def test_gradients(backend, offset):
    def program(lib, text, image, ids):
        options = {"num_embeddings": 3 + (offset or 0), "offset": offset}
        return lib.merge_multimodal_embeddings(ids, text, image, 9, **options)

    assert_gradients_match(backend, program, [normal(0, 2, 3, 2), normal(1, 5, 2)], IDS)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8, jnp.bool_])
@settings(max_examples=30)
@given(mask=masks(shapes=[(1, 6)]), valid=st.integers(-1, 6), offset=st.integers(0, 5))
def test_unchecked_every_route_replaces_the_same_tokens(dtype, mask, valid, offset):
    text = (9 * normal(0, 6, 2)).astype(dtype)
    images = (9 * normal(1, 4, 2)).astype(dtype)
    arguments = mask[0].astype(bool), text, images, ints(valid), ints(offset)
    np.testing.assert_array_equal(
        jax.jit(unchecked)(*arguments), unchecked(*arguments), strict=True
    )


def unchecked(mask, text, images, valid=None, offset=None):
    options = {"num_embeddings": valid, "offset": offset, "check": False}
    return jaxpack.merge_multimodal_embeddings(None, text, images, mask=mask, **options)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_derivatives_of_any_order_follow_the_values_under_vmap(dtype):
    def energy(images):
        merged = jax.vmap(unchecked)(IDS == 9, jnp.ones((2, 3, 1), dtype), images)
        return (merged**3).sum()

    images = jnp.full((2, 2, 1), 2, dtype)
    gradient, curvature = jax.jvp(jax.grad(energy), (images,), (images,))
    assert gradient.ravel().tolist() == [12, 12, 12, 0]
    assert curvature.ravel().tolist() == [24, 24, 24, 0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_donated_merge_copies_no_text(dtype):
    arguments = np.eye(8, 64, dtype=bool), jnp.ones((8, 64, 256), dtype), jnp.ones((8, 256), dtype)
    compiled = jax.jit(unchecked, donate_argnums=1).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arguments[1].nbytes / 4


def test_an_accelerator_writes_only_the_replaced_rows(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # No other test has this hidden size, so no cached trace does.
    arguments = IDS == 9, normal(0, 2, 3, 37), normal(1, 3, 37)
    assert "gather" not in jax.jit(unchecked).lower(*arguments).as_text()
    np.testing.assert_array_equal(jax.jit(unchecked)(*arguments), unchecked(*arguments))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_packed_packs_the_layers_on_both_sides_of_a_merge(dtype):
    def loss(images, x, is_real):
        weights = jnp.ones((8, 8), dtype)
        merged = unchecked(is_real & (IDS == 9), x @ weights, images)
        return (merged @ weights * is_real[..., None].astype(dtype)).sum()

    arguments = jnp.ones((3, 8), dtype), jnp.ones((2, 3, 8), dtype), jnp.asarray(IDS != 3)
    layout = jaxpack.plan(IDS != 3)
    assert "No costly" in str(jaxpack.explain(loss, layout, argnums=(1, 2))(*arguments))
    got, expected = (
        jax.value_and_grad(f, (0, 1))(*arguments)
        for f in (jaxpack.packed(loss, layout, argnums=(1, 2)), loss)
    )
    chex.assert_trees_all_equal(got, expected)


@product_backends
def test_right_counts_for_each_row_pass(backend):
    merged = merge(backend, IDS, column(10, 11, 12), 9, counts_per_row=[2, 1])
    assert merged == [[5, 10, 11], [12, 5, 5]]


@product_backends
@pytest.mark.parametrize(
    ("embeddings", "options", "match"),
    [
        (
            [column(1, 2, 3)[None], column(4)],
            {},
            r"Attempted to assign 1 x 3 \+ 1 = 4 multimodal tokens to 3 placeholders(\n|$)",
        ),
        ([], {}, "assign 0 = 0 multimodal tokens to 3 placeholders"),
        (column(1, 2, 3, 4), {"num_embeddings": ints(2)}, "= 2 multimodal tokens to 3 place"),
        (column(1, 2), {"num_embeddings": ints(3)}, "num_embeddings is 3, but .* has 2 rows"),
        (column(1, 2, 3, 4), {"offset": ints(2)}, "3 placeholders after an offset of 2"),
        (column(1, 2, 3, 4), {"offset": ints(-1)}, "offset must be at least 0"),
        (column(1, 2, 3), {"counts_per_row": ints([1, 2])}, "row 0 has 2 .* expects 1"),
        (column(1, 2, 3), {"counts_per_row": ints([3])}, "one count for each row"),
        (column(1, 2, 3), {"mask": IDS}, "mask must hold only 0 and 1"),
        (column(1, 2, 3), {"mask": IDS[0] == 9}, r"mask has shape \(3,\)"),
        (normal(0, 3, 2), {}, "hidden size of inputs_embeds is 1"),
        ({9: column(1, 2, 3)}, {}, (TypeError, "Leave placeholder_token_id out")),
    ],
)
def test_bad_input(backend, embeddings, options, match):
    with backend.raises(match):
        merge(backend, IDS, embeddings, 9, **options)


@product_backends
def test_a_hidden_size_of_one_is_not_broadcast(backend):
    with backend.raises("hidden size of inputs_embeds is 4"):
        backend.call("merge_multimodal_embeddings", IDS, normal(0, 2, 3, 4), column(1, 2, 3), 9)


@product_backends
def test_nothing_says_which_tokens(backend):
    with backend.raises((TypeError, "pass placeholder_token_id or mask")):
        merge(backend, IDS, column(1))


@every_backend
def test_flatten_bn(backend):
    x = ints(np.arange(12).reshape(2, 3, 2))
    rows = x.reshape(6, 2)
    ragged = [x[0], x[1, :1]]
    chex.assert_trees_all_equal(backend.call("flatten_bn", x), rows)
    chex.assert_trees_all_equal(backend.call("flatten_bn", ragged), list(rows[:4]))
    chex.assert_trees_all_equal(backend.call("flatten_bn", ragged, concat=True), rows[:4])
