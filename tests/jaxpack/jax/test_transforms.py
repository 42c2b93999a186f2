"""What only the JAX side has: transformations, compilation counts, unchecked runs, 64 bits."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpack
from tests import reference
from tests.backends import ints, normal
from tests.compilations import compilations
from tests.parity.strategies import masks
from tests.processes import output_of

FITS = np.arange(4) < ints([[[1], [2]], [[3], [1]], [[0], [4]]])
OVERFLOWS = np.arange(4) < ints([[[1], [2]], [[3], [2]], [[0], [4]]])
X = normal(0, 3, 2, 4)


def energy(x, mask):
    layout = jaxpack.plan(mask, capacity=4)
    return jaxpack.unpack(jaxpack.pack(x, layout) ** 2, layout).sum()


TRANSFORMS = {
    "vmap": lambda x, masks: jax.vmap(energy)(x, masks).sum(),
    "nested vmap": lambda x, masks: jax.vmap(jax.vmap(energy))(x[None], masks[None]).sum(),
    "scan": lambda x, masks: jax.lax.scan(lambda s, b: (s + energy(*b), None), 0.0, (x, masks))[0],
    "remat": lambda x, masks: jax.vmap(jax.checkpoint(energy))(x, masks).sum(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_gradients_and_faults_under_transformations(name):
    function = jax.jit(jax.value_and_grad(TRANSFORMS[name]))
    chex.assert_trees_all_close(function(X, FITS), ((X**2 * FITS).sum(), 2 * X * FITS), rtol=1e-6)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"needs 5 slots \(5 tokens\), but capa"):
        jax.block_until_ready(function(X, OVERFLOWS))
    assert np.isfinite(function(X, FITS)[0])


def test_a_fault_under_shard_map_on_one_device():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    spec = jax.P("rows")
    mapped = jax.jit(jax.shard_map(jax.vmap(energy), mesh=mesh, in_specs=spec, out_specs=spec))
    chex.assert_trees_all_close(mapped(X, FITS), (X**2 * FITS).sum((1, 2)), rtol=1e-6)
    with pytest.raises(jax.errors.JaxRuntimeError, match="needs 5 slots"):
        mapped(X, OVERFLOWS).block_until_ready()


def test_a_fault_under_vmap_without_jit():
    with pytest.raises(ValueError, match="holds 3, but num_segments is 2"):
        jax.vmap(lambda ids: jaxpack.segment_pool(ids, ids, num_segments=2))(ints([[1], [3]]))


def test_a_fault_stops_the_run_even_if_the_result_ignores_it():
    with pytest.raises(jax.errors.JaxRuntimeError, match="capacity is 0"):
        jax.jit(lambda mask: jaxpack.plan(mask, capacity=0).indices)(FITS[0])
        jax.effects_barrier()


def test_a_callback_only_for_traced_values_that_are_checked():
    def has_callback(function, *arguments):
        return "callback" in jax.jit(function).lower(*arguments).as_text()

    def merge(x, ids, **options):
        return jaxpack.merge_multimodal_embeddings(ids, x, x[:1], 1, **options)

    assert has_callback(energy, X[0], FITS[0])
    assert has_callback(merge, X[0], ints([0, 1]))
    assert not has_callback(lambda x: energy(x, FITS[0]), X[0])
    assert not has_callback(lambda x: merge(x, ints([0, 1])), X[0])
    assert not has_callback(lambda x, ids: merge(x, ids, check=False), X[0], ints([0, 1]))
    assert not has_callback(lambda mask: jaxpack.plan(mask, capacity=4, check=False), FITS[0])


@settings(max_examples=30)
@given(masks(shapes=[(3, 5)]), st.sampled_from([(1, 4), (4, 7), (2, 6)]))
def test_an_unchecked_overflow_drops_the_tail_and_counts_it(mask, sizes):
    align, capacity = sizes
    got = jaxpack.plan(mask, align=align, capacity=capacity, check=False)
    whole = reference.plan(mask, align=align, capacity=24)
    kept = np.bincount(whole.segment_ids[:capacity], minlength=4)[1:]
    for field in ("indices", "segment_ids", "positions"):
        np.testing.assert_array_equal(getattr(got, field), getattr(whole, field)[:capacity])
    np.testing.assert_array_equal(got.seqlens, kept)
    np.testing.assert_array_equal(got.cu_seqlens[1:], kept.cumsum())
    np.testing.assert_array_equal(got.cu_seqlens_padded, whole.cu_seqlens_padded.clip(max=capacity))
    assert got.overflow == mask.sum() - kept.sum()


def test_one_compilation_for_each_bucket():
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda x, layout: jaxpack.pack(x, layout).sum(), n=2))
    x = np.ones((1, 13), np.float32)
    with compilations() as seen:
        for total in (3, 4, 5, 8):
            layout = jaxpack.plan(np.arange(13)[None] < total, capacity=jaxpack.Buckets((4, 8)))
            assert float(step(x, layout)) == total
    assert len(seen) == 2


def test_a_new_image_count_or_chunk_compiles_nothing():
    text = jax.device_put(normal(0, 7, 3))
    images = normal(1, 16, 3)
    with compilations() as seen:
        for count, valid, offset in [(1, 1, 0), (3, 9, 2), (0, 5, 5), (7, 16, 9)]:
            ids = ints(np.arange(7) < count)
            merged = jaxpack.merge_multimodal_embeddings(
                ids, text, images, 1, num_embeddings=valid, offset=offset
            )
            np.testing.assert_array_equal(np.asarray(merged)[:count], images[offset:][:count])
    assert len(seen) == 1


def test_a_donated_merge_writes_in_place():
    merge = jax.jit(jaxpack.merge_multimodal_embeddings, donate_argnums=1)
    text = jnp.zeros((2, 64, 8))
    address = text.unsafe_buffer_pointer()
    merged = merge(np.eye(2, 64, dtype=np.int32), text, np.ones((2, 8), np.float32), 1)
    assert (merged.unsafe_buffer_pointer(), merged.sum()) == (address, 16)


def test_a_bucketed_unpad_fills_labels_with_the_ignored_value():
    ids = ints([[1, 0], [2, 3]])
    got = jaxpack.unpad_input(ids, ids != 0, ids, ids, capacity=jaxpack.Buckets([4]))
    assert [np.asarray(x).tolist() for x in got] == [
        [1, 2, 3, 0],
        [0, 2, 3, 4],
        [0, 1, 3],
        2,
        [1, 2, 3, 0],
        [1, 2, 3, -100],
    ]
    assert jaxpack.preprocess_packed_seqs(ids, ids, ids != 0, 2, capacity=6)[1].tolist() == [
        [0, 1, 0, 1, 0, 0]
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: jaxpack.pack(ids, jaxpack.plan([[1, 1]])),
        lambda ids: jaxpack.pack(ids.tolist(), jaxpack.plan([[1, 1]])),
        lambda ids: jaxpack.preprocess_packed_seqs(ids, None, [[1, 1]], 1)[0][0],
        lambda ids: jaxpack.unpad_input(ids, [[1, 1]])[0],
        lambda ids: jaxpack.pad_input(ids[0], [0, 1], 1, 2)[0][0],
        lambda ids: jaxpack.flatten_bn(ids),
    ],
)
def test_64_bit_integers_stay_exact_or_raise(call):
    ids = np.array([[7, 4294967301]])
    assert call(ids % 8).tolist() == [7, 5]
    with pytest.raises(ValueError, match=r"4294967301.*enable_x64"):
        call(ids)
    with jax.enable_x64(True):
        assert call(ids).tolist() == [7, 4294967301]


def test_a_64_bit_mask_is_checked_before_it_is_narrowed():
    with pytest.raises(ValueError, match="only 0 and 1"):
        jaxpack.plan(np.array([[1, 2**32]]))


def test_a_batch_past_int32_is_refused_before_it_is_read():
    with pytest.raises(ValueError, match="the limit"):
        jaxpack.plan(np.broadcast_to(True, (2**20, 2**20)))


def test_a_layout_is_frozen_and_prints_in_any_state():
    layout = jaxpack.plan(OVERFLOWS[1], capacity=4, check=False)
    assert (
        repr(layout) == "Layout(batch=2, seq_len=4, tokens=4, capacity=4, fill=100.0%, overflow=1)"
    )
    stacked = jax.vmap(lambda mask: jaxpack.plan(mask, capacity=4))(FITS)
    assert repr(stacked) == "Layout(batch=2, seq_len=4, capacity=4)"
    with pytest.raises(ValueError, match="stack of layouts"):
        jaxpack.pack(X, stacked)
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.capacity = 8


def test_importing_starts_no_backend_and_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import jaxpack, jaxpack.data, jaxpack.nn\n"
        "from jax._src import xla_bridge\n"
        "print(xla_bridge.backends_are_initialized())\n"
        "try: import torch_bridge\n"
        "except ImportError as error: print(error)"
    )
    started, error = output_of("-c", code).splitlines()
    assert started == "False"
    assert 'pip install ".[torch]"' in error
