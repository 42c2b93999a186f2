import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack import Buckets
from tests.jaxpack.core.columns.backends import backend_named, notes, padded, plain

JAX = backend_named("jax")
NUMPY = backend_named("numpy")
SEQUENCES = [[[1], [2, 3]], [[4, 5, 6], [7]], [[8, 9], [1, 3, 5, 7, 9]]]


@pytest.fixture
def columns():
    return [JAX.text(padded(rows)) for rows in SEQUENCES]


def test_merging_composes_with_vmap(columns):
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), columns)
    merged = jax.vmap(jaxpack.merge_feature_batches)(stacked)
    assert plain(merged["input_ids"][1]) == plain(2 * padded(sum(SEQUENCES, [])))  # noqa: RUF017


@pytest.mark.parametrize("key", ["prompt_length", "temperature"])
def test_traced_metadata_merges_only_if_it_is_one_object(columns, key):
    @jax.jit
    def merge(columns, one, other):
        return [
            jaxpack.merge_feature_batches([{**columns[0], key: one}, {**columns[1], key: second}])
            for second in (one, other)
        ]

    same, different = merge(columns, 2, 2)
    assert same[key] == 2
    assert different is None


def test_concrete_metadata_is_compared_under_jit(columns):
    lengths = [jnp.array([2]), jnp.array([2]), jnp.array([3])]

    @jax.jit
    def merges(columns):
        tagged = [
            {**c, "task": "a", "prompt_length": n} for c, n in zip(columns, lengths, strict=True)
        ]
        return [
            jaxpack.merge_feature_batches(pair) is not None for pair in (tagged[:2], tagged[1:])
        ]

    assert plain(merges(columns)) == [True, False]


def test_under_jit_only_a_concrete_mask_is_trimmed(model, columns):
    def embed(columns):
        return jaxpack.embed_columns_padded(model, columns, 2)

    jax.eval_shape(embed, columns)
    jax.eval_shape(lambda: embed(columns))
    assert model.shapes() == [(2, 5)] * 3 + [(2, 2), (2, 3), (2, 5)]


def test_traced_offsets_run_in_one_pass_and_concrete_ones_in_chunks(model, caplog):
    features = JAX.features(input_ids=[[1, 2, 3]], cu_seq_lens_q=[0, 2, 3])

    def embed(traced):
        return jaxpack.chunked_padded_forward(model, {**features, **traced}, None, 1)

    jax.eval_shape(embed, features)
    jax.eval_shape(embed, {"input_ids": features["input_ids"]})
    assert model.shapes() == [(1, 3), (1, 2), (1, 1)]
    assert "'cu_seq_lens_q' is traced" in notes(caplog)[0]


def test_buckets_round_the_merged_width():
    column = NUMPY.text([[1, 2, 3]], labels=[[4, 5, 6]], image_grid_thw=[[1, 1, 1]])
    merged = jaxpack.merge_feature_batches([column], pad_token_id=9, buckets=Buckets([2, 4]))
    assert all(isinstance(value, jax.Array) for value in merged.values())
    assert plain(merged) == {
        "input_ids": [[1, 2, 3, 9]],
        "attention_mask": [[1, 1, 1, 0]],
        "labels": [[4, 5, 6, -100]],
        "image_grid_thw": [[1, 1, 1]],
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_mask": None},
        {"weights": [[0.5, 0.5, 0.5]]},
        {"position_ids": np.ones((3, 1, 3), int)},
        {"pair_mask": np.ones((1, 3, 3), bool)},
    ],
)
def test_a_width_that_cannot_be_rounded_safely_is_kept(model, caplog, changes):
    column = {**JAX.text([[1, 2, 3]]), **JAX.features(**changes)}
    column = {key: value for key, value in column.items() if value is not None}
    jaxpack.embed_columns(model, [column], buckets=Buckets([4]))
    assert model.shapes() == [(1, 3)]
    assert next(iter(changes)) in notes(caplog)[0]


@pytest.mark.parametrize(
    "embed",
    [jaxpack.embed_columns, functools.partial(jaxpack.embed_columns_padded, mini_batch_size=2)],
)
def test_a_jitted_model_compiles_once_for_each_bucket(model, embed):
    jitted = jax.jit(model.__call__)
    for width in range(1, 9):
        columns = [NUMPY.text(np.ones((2, size))) for size in (width, 9 - width)]
        embed(jitted, columns, buckets=Buckets([4, 8]))
    assert sorted(model.shapes()) == [(2, 4), (2, 8)]


def test_a_jitted_packed_model_compiles_once_for_each_bucket():
    seen = []

    @jax.jit
    def model(packed):
        seen.append(packed["labels"].shape)
        return jnp.broadcast_to(packed["labels"][-1], packed["seqlens"].shape)

    for width in (1, 2, 3, 4):
        columns = [NUMPY.text(np.ones((1, n)), labels=np.ones((1, n), int)) for n in (1, width)]
        last_label, _ = jaxpack.embed_columns_packed(model, columns, capacity=Buckets([4, 8]))
        assert last_label[0] == (1 if width == 3 else -100)
    assert seen == [(4,), (8,)]


def test_sizes_that_are_too_small_are_errors(model, columns):
    with pytest.raises(ValueError, match="5 tokens wide, but the largest of buckets is 4"):
        jaxpack.merge_feature_batches(columns, buckets=Buckets([4]))
    with pytest.raises(TypeError, match="buckets must be a Buckets"):
        jaxpack.embed_columns(model, columns, buckets=[8])

    def embed(columns):
        return jaxpack.embed_columns_packed(lambda packed: packed["seqlens"], columns, capacity=8)

    with pytest.raises(ValueError, match=r"14.*8"):
        embed(columns)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"14.*8"):
        jax.block_until_ready(jax.jit(embed)(columns))


def test_unchecked_packing_leaves_no_callback(columns):
    def embed(columns, check):
        return jaxpack.embed_columns_packed(
            lambda packed: packed["seqlens"], columns, capacity=16, check=check
        )

    lowered = jax.jit(embed, static_argnums=1).lower
    assert "callback" in lowered(columns, True).as_text()
    assert "callback" not in lowered(columns, False).as_text()


def test_64_bit_ids_stay_exact_or_raise():
    column = NUMPY.text([[7, 4294967301]])
    with pytest.raises(ValueError, match="4294967301"):
        jaxpack.merge_feature_batches([column, column])
    with jax.enable_x64(True):
        assert plain(jaxpack.merge_feature_batches([column])["input_ids"]) == [[7, 4294967301]]


@pytest.mark.parametrize(("dtype", "loud"), [(jnp.float32, np.nan), (jnp.int32, -(2**31))])
@pytest.mark.parametrize("run", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_every_unchecked_fault_marks_its_own_sequences(dtype, loud, run):
    def count(packed):
        ones = jnp.ones_like(packed["input_ids"], dtype)
        ids = packed["segment_ids"]
        return jaxpack.segment_pool(ones, ids, num_segments=6, mode="sum")

    def embed(*masks):
        columns = [{"input_ids": mask, "attention_mask": mask} for mask in masks]
        return jaxpack.embed_columns_packed(count, columns, capacity=5, check=False)

    got = run(embed)(np.array([[1, 1], [2, 0]]), np.array([[1, 0], [1, 1], [0, 0], [1, 0]]))
    np.testing.assert_array_equal(np.concatenate(got), [2, loud, 1, loud, 0, loud])
