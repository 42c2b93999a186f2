"""Calls outside `jit`: whose memory they read, and how often they compile."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.compilations import compilations

ALL = np.ones((8, 128), bool)
IDS = np.ones((8, 128), np.int32)


def aligned_buffer(dtype):
    """JAX shares the memory of an array that is aligned to 64 bytes."""
    raw = np.zeros(ALL.size + 16, dtype)
    start = -raw.ctypes.data % 64 // 4
    return raw[start : start + ALL.size].reshape(ALL.shape)


def pinned(array):
    return jax.device_put(array, jax.devices()[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxpack.pack(x, jaxpack.plan(ALL)),
        lambda x: jaxpack.pack(x, jaxpack.plan(pinned(ALL))),
        lambda x: jaxpack.unpad_input(x, pinned(ALL))[0],
        lambda x: jaxpack.preprocess_packed_seqs(jnp.asarray(IDS), x, ALL, 1)[2],
        lambda x: jaxpack.segment_pool(x, IDS, num_segments=1),
        lambda x: jaxpack.mean_loss(x, IDS, weights=None),
        lambda x: jaxpack.flatten_bn(x),
        lambda x: jaxpack.merge_multimodal_embeddings(IDS, x[..., None], [], 9),
    ],
)
def test_refilling_a_buffer_changes_no_earlier_result(call):
    buffer = aligned_buffer(np.float32)
    results = []
    for step in range(30):
        buffer[:] = step
        results.append(call(buffer))
    assert [np.unique(result).tolist() for result in results] == [[step] for step in range(30)]


def everything(convert, mask, images):
    ids = convert(np.arange(mask.size, dtype=np.int32).reshape(mask.shape))
    text = convert(np.zeros((*mask.shape, 2), np.float32))
    layout = jaxpack.plan(convert(mask), align=2)
    packed = jaxpack.pack({"ids": ids}, layout, fill=-1)["ids"]
    tokens, indices, *rest = jaxpack.unpad_input(text, convert(mask), ids[None], ids)
    row, *spans = jaxpack.preprocess_packed_seqs(ids, ids, convert(mask), 2)
    return [
        layout,
        packed,
        tokens,
        indices,
        rest[0],
        *rest[2:],
        row,
        *spans,
        jaxpack.unpack(convert(np.asarray(packed)), layout, fill=7),
        jaxpack.pad_input(convert(np.asarray(tokens)), indices, *mask.shape)[0],
        jaxpack.postprocess_packed_seqs(convert(np.asarray(row)), *spans[2:], mask.shape[1]),
        jaxpack.merge_multimodal_embeddings(convert(mask * 9), text, convert(images), 9),
    ]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("total", [0, 5, 12])
def test_numpy_arrays_compile_nothing_and_give_what_jit_gives(total, x64):
    mask = np.random.default_rng(total).permutation(12).reshape(3, 4) < total
    images = np.random.default_rng(0).normal(size=(total, 2)).astype(np.float32)
    with jax.enable_x64(x64):
        with compilations() as seen:
            on_host = everything(np.asarray, mask, images)
        assert not seen
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(on_host))
        chex.assert_trees_all_equal(on_host, everything(pinned, mask, images), strict=True)


def test_a_mask_that_jax_holds_is_planned_without_compiling():
    masks = [jax.device_put(np.arange(9)[None] < total) for total in range(9)]
    with compilations() as seen:
        assert [jaxpack.plan(mask).capacity for mask in masks] == list(range(9))
    assert not seen


def test_an_unchecked_plan_that_fits_compiles_nothing():
    with compilations() as seen:
        layout = jaxpack.plan(np.array([[2, 0, 1]]), capacity=11, check=False)
    assert (layout.seqlens.tolist(), seen) == ([2], [])


def test_results_lie_on_the_mesh_that_is_set():
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("x",))):
        assert jaxpack.pack(IDS, jaxpack.plan(ALL)).sharding.mesh == mesh


def test_compiling_again_and_again_is_warned_of(monkeypatch):
    monkeypatch.setattr("jaxpack._core.runtime.compiling.MANY_COMPILATIONS", 3)
    grid = jnp.ones((1, 77))

    def loop(**options):
        for total in range(1, 5):
            jaxpack.pack(grid, jaxpack.plan(np.arange(77)[None] < total, **options))

    with pytest.warns(UserWarning, match="pack has been compiled .*Buckets"):
        loop()
    with warnings.catch_warnings(action="error"):
        loop(capacity=jaxpack.Buckets([2, 4]))


def test_a_weight_of_zero_has_its_gradient():
    def total(weights):
        return jaxpack.loss_sum_and_count([2.0, 3.0, np.nan], [1, 1, 1], weights=weights)[0]

    assert jax.grad(total)(jnp.array([1.0, 0.0, 0.0])).tolist() == [2, 3, 0]
