"""The Pallas kernels give the dense reference's values and gradients, and skip what they should."""

import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxpack
from jaxpack._core.attention import Mask
from jaxpack._jax.attention import choice, pallas, splash
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions
from tests.jaxpack.jax.attention.interpreter import (
    assert_close,
    inputs,
    needs_triton,
    runnable,
    with_gradients,
)

# Five tiles of splash's smallest size and part of a sixth, which takes two widths of its table.
TOKENS = 650


def runs(ids, lengths):
    return np.repeat(np.array(ids, np.int32), lengths)


LAYOUTS = {
    "packed": runs([1, 2, 3, 4, 0], [100, 1, 200, 249, 100]),
    "ends on tile borders": runs([1, 2, 3], [128, 256, 266]),
    "whole tiles of filler": runs([0, 1, 0, 2], [130, 60, 330, 130]),
    "a segment on both sides of filler": runs([7, 0, 3, 7], [20, 500, 100, 30]),
    "interleaved": np.random.default_rng(0).integers(0, 4, TOKENS, np.int32),
    "negative and huge ids": runs([-1, 2**31 - 1, 5, 5 + 768], [150, 150, 150, 200]),
    "one segment": runs([1], [TOKENS]),
    "one token each": np.arange(1, TOKENS + 1, dtype=np.int32),
    "all filler": runs([0], [TOKENS]),
}
SHORT = runs([1, 0, 2, 3], [40, 5, 100, 5])


@pytest.fixture(scope="module", params=["splash", pytest.param("pallas", marks=needs_triton)])
def name(request):
    with runnable(request.param), mock.patch.object(splash, "LARGEST_TILE", splash.LANES):
        yield request.param


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (140, 3), "scale": 0.7}], ids=str
)
def test_every_layout_matches_dense(name, options):
    arrays = inputs((TOKENS,), heads=4, key_heads=2, value_dim=20)
    fused = with_gradients(name, **options)
    dense = with_gradients("dense", **options)
    for ids in LAYOUTS.values():
        assert_close(fused(ids, *arrays), dense(ids, *arrays))


def test_sinks_and_the_extras_that_a_kernel_has_match_dense(name):
    *qkv, d_out = inputs(SHORT.shape)
    options = {"soft_cap": 0.7} if name == "splash" else {}

    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation):
        def attend(sinks, *qkv):
            return jaxpack.segment_attention(
                *qkv, SHORT, sinks=sinks, implementation=implementation, **options
            )

        out, pull = jax.vjp(attend, jnp.array([3.0, -1.0]), *qkv)
        return out, pull(d_out)

    chex.assert_trees_all_close(run(name), run("dense"), atol=2e-5)


@pytest.mark.heavy
def test_one_token_attends_to_itself(name):
    _, _, v, d_out = arrays = inputs((1,), heads=1, dim=1, value_dim=1)
    assert_close(with_gradients(name)(np.array([1]), *arrays), (v, 0 * v, 0 * v, d_out))


@pytest.mark.heavy
def test_half_precision_stays_close_to_float32(name):
    arrays = inputs(SHORT.shape, dtype=jnp.bfloat16)
    got = with_gradients(name, causal=True)(SHORT, *arrays)
    assert {x.dtype for x in got} == {jnp.dtype(jnp.bfloat16)}
    wide = [x.astype(np.float32) for x in arrays]
    assert_close(got, with_gradients("dense", causal=True)(SHORT, *wide), tolerance=4e-2)


@pytest.mark.heavy
def test_ids_that_differ_only_past_32_bits_stay_apart(name):
    ids = np.array([0, 1, 2**32 + 1, 2**32], np.int64)[SHORT]
    arrays = inputs(SHORT.shape)
    with jax.enable_x64(True):
        got = with_gradients(name, causal=True)(ids, *arrays)
    assert_close(got, with_gradients("dense", causal=True)(SHORT, *arrays))


@pytest.mark.heavy
def test_nan_reaches_nothing_from_filler_and_no_other_output_from_a_segment(name):
    arrays = inputs(SHORT.shape)
    run = with_gradients(name)
    clean = run(SHORT, *arrays)

    def poisoned(segment):
        return run(SHORT, *(np.where((segment == SHORT)[:, None, None], np.nan, x) for x in arrays))

    assert_close(poisoned(0), clean, tolerance=0)
    out = poisoned(1)[0]
    assert np.isnan(out[SHORT == 1]).all()
    np.testing.assert_array_equal(out[SHORT != 1], clean[0][SHORT != 1])


@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "d_out"])
def test_one_nan_reaches_its_own_segment_as_in_dense_attention(name, which):
    arrays = inputs(SHORT.shape)
    arrays[which][20, 0, 0] = np.nan
    got, wanted = (with_gradients(kernel)(SHORT, *arrays) for kernel in (name, "dense"))
    np.testing.assert_allclose(got[0], wanted[0], atol=2e-5)
    assert all(np.isnan(gradient[SHORT == 1]).any() for gradient in got[1:3])
    assert np.isnan(got[3][SHORT == 1]).any() or which == 2
    assert not any(np.any(result[SHORT == 0]) for result in got)


@pytest.mark.heavy
def test_leading_axes_vmap_and_remat(name):
    ids = np.stack([np.roll(SHORT, 17 * i) for i in range(4)]).reshape(2, 2, -1)
    arrays = inputs(ids.shape)

    @jax.jit
    def run(q, k, v, d_out):
        attend = jax.vmap(functools.partial(jaxpack.segment_attention, implementation=name))
        out, pull = jax.vjp(jax.checkpoint(lambda *qkv: attend(*qkv, ids)), q, k, v)
        return out, *pull(d_out)

    assert_close(run(*arrays), with_gradients("dense")(ids, *arrays))


@pytest.mark.heavy
def test_under_shard_map(name):
    ids = SHORT[None]
    arrays = inputs((1, len(SHORT)))
    devices = jax.devices(choice.PLATFORMS[name])[:1]
    mesh = jax.make_mesh((1,), ("rows",), (AxisType.Auto,), devices=devices)
    rows = PartitionSpec("rows")
    run = jax.shard_map(with_gradients(name), mesh=mesh, in_specs=rows, out_specs=rows)
    assert_close(jax.jit(run)(ids, *arrays), with_gradients("dense")(ids, *arrays))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ids", "window"),
    [(runs([1, 2, 3], [128, 128, 128]), None), (runs([1], [384]), 0)],
    ids=["other segments", "outside the window"],
)
def test_hidden_tiles_are_never_read(name, ids, window, monkeypatch):
    """A kernel that only masked them would multiply their NaN by a weight of 0."""
    monkeypatch.setattr(
        pallas,
        "_carefully_if_needed",
        lambda loop, step, start: loop(functools.partial(step, False), start),
    )
    monkeypatch.setattr("jaxpack._jax.attention.filler.cleaned", lambda inputs: inputs)
    kernel = choice._module(name).KERNEL
    options = KernelOptions(1.0)
    middle = np.arange(384) // 128 == 1
    q, k, v, d_out = (np.where(middle[:, None, None], x, np.nan) for x in inputs(ids.shape))

    @jax.jit
    def run(q, k, v, d_out):
        given = Inputs(q, k, v, Mask(jnp.asarray(ids)[None], window=(window, window)))
        out, logsumexp = kernel.forward(options, given)
        return out, *kernel.backward(options, given, out, logsumexp, d_out)

    for (result,) in run(q[None, :, None], k[None], v[None], d_out[None, :, None]):
        assert np.isfinite(result[middle]).all()
        assert np.isnan(result[~middle]).all()


@pytest.mark.parametrize(
    ("tiles", "widths"), [(1, [1]), (4, [4]), (5, [4, 5]), (256, [4, 16, 64, 256])]
)
def test_splash_has_a_narrow_table_for_short_segments_and_a_full_one(tiles, widths):
    assert splash.table_widths(tiles) == widths
