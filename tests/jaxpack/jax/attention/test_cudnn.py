"""The cuDNN kernel gives dense attention's values and gradients, on a GPU or on its stand-in."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib.mlir.passmanager import PassManager

import jaxpack
from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat
from jaxpack._jax.attention import cudnn
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.jax.attention.interpreter import assert_close, inputs, with_gradients
from tests.jaxpack.jax.attention.test_choice import shapes
from tests.jaxpack.jax.attention.test_kernels import LAYOUTS, SHORT, TOKENS, runs
from tests.processes import output_of

TOLERANCE = 6e-3
halves = functools.partial(inputs, dtype=np.float16)


@pytest.fixture(scope="module", autouse=True)
def _on_ampere():
    with cudnn_stand_in.running("8.0"):
        yield


def widened(arrays):
    return [x.astype(np.float32) for x in arrays]


def assert_matches_dense(layouts, arrays, tolerance=TOLERANCE, **options):
    fused = with_gradients("cudnn", **options)
    dense = with_gradients("dense", **options)
    for ids in layouts:
        got = fused(ids, *arrays)
        assert {x.dtype for x in got} == {arrays[0].dtype}
        assert_close(got, dense(ids, *widened(arrays)), tolerance)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (140, 0), "scale": 0.4}], ids=str
)
def test_every_layout_matches_dense(options):
    arrays = halves((TOKENS,), heads=4, key_heads=2, value_dim=20)
    assert_matches_dense(LAYOUTS.values(), arrays, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("left", [0, 126, 127, 2**31])
def test_a_window_near_the_width_of_a_grid(left):
    ids = runs([1], [128])
    assert_matches_dense([ids], halves(ids.shape), window=(left, 0))


def test_one_token_in_bfloat16():
    arrays = inputs((1,), heads=1, dim=1, value_dim=1, dtype=jnp.bfloat16)
    assert_matches_dense([np.array([1])], arrays, 2e-2)


def test_rows_share_grids_and_keep_their_own_segments(monkeypatch):
    monkeypatch.setattr(cudnn, "LARGEST_GRID", 512)
    ids = np.stack([SHORT, SHORT[::-1], 0 * SHORT, 0 * SHORT + 3, 0 * SHORT + 3])
    assert_matches_dense([ids], halves(ids.shape), causal=True)


@pytest.mark.heavy
def test_ids_that_differ_only_past_32_bits_stay_apart():
    with jax.enable_x64(True):
        ids = np.array([0, 1, 2**32 + 1, 2**32], np.int64)[SHORT]
        assert_matches_dense([ids], halves(ids.shape), window=(9, 0))


@pytest.mark.heavy
def test_sinks_under_vmap_and_remat():
    ids = np.stack([SHORT, np.roll(SHORT, 17)])

    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation, q, k, v, d_out):
        def attend(sinks, *qkv):
            options = {"sinks": sinks, "implementation": implementation}
            return jax.vmap(functools.partial(jaxpack.segment_attention, **options))(*qkv, ids)

        out, pull = jax.vjp(jax.checkpoint(attend), jnp.array([3.0, -1.0]), q, k, v)
        return widened((out, *pull(d_out)))

    arrays = halves(ids.shape)
    chex.assert_trees_all_close(
        run("cudnn", *arrays), run("dense", *widened(arrays)), atol=TOLERANCE
    )


@pytest.mark.heavy
def test_nan_in_filler_or_in_a_segment_reaches_no_other_segment():
    arrays = halves(SHORT.shape)
    run = with_gradients("cudnn")
    clean = run(SHORT, *arrays)
    poisoned = (np.where((SHORT <= 1)[:, None, None], np.nan, x) for x in arrays)
    for got, wanted in zip(run(SHORT, *poisoned), clean, strict=True):
        assert np.isnan(got[SHORT == 1]).all()
        np.testing.assert_allclose(got[SHORT != 1], wanted[SHORT != 1], atol=1e-3, equal_nan=False)


def chats(seed, capacity):
    """As many as fit, with a median of 400 tokens."""
    lengths = np.random.default_rng(seed).lognormal(6, 1, 200).astype(int).clip(8, capacity // 2)
    lengths = lengths[lengths.cumsum() <= capacity]
    ids = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return np.pad(ids, (0, capacity - len(ids)))


def test_the_grids_for_chats_hold_under_twice_the_buffers_slots_and_are_few():
    capacity = 2**14
    sizes = []

    def count(lengths, grid):
        jax.debug.callback(lambda _: sizes.append(grid.size), lengths[0])
        return (grid,)

    @jax.jit
    def copied(ids):
        return cudnn._Segments(Mask(ids[None])).map(count, [(0, ids)], [(0, 0 * ids)])[0]

    batches = [chats(seed, capacity) for seed in range(20)]
    for ids in batches:
        np.testing.assert_array_equal(copied(ids), ids)
    jax.effects_barrier()
    assert 1 < sum(sizes) / len(batches) / capacity < 1.8
    assert len(sizes) / len(batches) < 7


def test_no_array_outgrows_the_buffer_and_the_backward_pass_runs_no_forward_call():
    q, k, v, ids = shapes(tokens=(2**15,))
    traced = with_gradients(None, causal=True).trace(ids, q, k, v, q)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    # As XLA does, this drops the calls whose results nothing reads.
    PassManager.parse("builtin.module(inline,canonicalize)", module.context).run(module.operation)
    text = str(module)
    sizes = [math.prod(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]*\d)x", text)]
    assert max(sizes) == q.size
    for call in ("fmhaSoftmax", "fmhaSoftmaxBackward"):
        assert len(re.findall(rf"@__cudnn\${call}\(", text)) == len(cudnn.row_widths(2**15)) == 9


def test_an_export_gets_it_only_by_name_and_with_its_checks_waived():
    q, k, v, ids = shapes()
    calls = ("__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward")
    waived = [jax.export.DisabledSafetyCheck.custom_call(call) for call in calls]
    for name, checks in ((None, []), ("cudnn", waived)):
        export = jax.export.export(with_gradients(name), platforms=["cuda"], disabled_checks=checks)
        assert ("__cudnn" in export(ids, q, k, v, q).mlir_module()) == bool(name)


def test_a_backward_pass_that_would_ignore_the_given_results_is_refused():
    x = jnp.ones(1)
    with pytest.raises(NotImplementedError, match="no longer saves"):
        compat.cudnn_backward(lambda q, k, v: (q * k, v), (x, x + 1, x + 2), x, x, x)


@pytest.mark.heavy
@pytest.mark.parametrize("dim", [128, 256])
def test_the_widest_heads_run_on_hopper(dim):
    ids = runs([1, 2], [3, 4])
    with cudnn_stand_in.found("9.0"):
        assert_matches_dense([ids], halves(ids.shape, dim=dim, value_dim=dim), 2e-2)


@pytest.mark.heavy
def test_the_default_runs_on_several_devices():
    program = """
import warnings, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
from unittest import mock
from jax.sharding import AxisType
from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.jax.attention.interpreter import assert_close, inputs, with_gradients

ids = np.array([[1, 1, 1, 2, 2, 0], [1, 2, 2, 2, 2, 2]])
arrays = inputs(ids.shape, heads=4, key_heads=2, dtype=np.float16)
wanted = with_gradients("dense", causal=True)(ids, *(x.astype(np.float32) for x in arrays))
warnings.filterwarnings("error", "segment_attention falls back")
rows, heads = jax.P("rows"), jax.P("rows", None, "heads")
for way in ("automatic", "explicit", "shard_map", "nested"):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("rows", "heads"), (kind, kind))
    run = with_gradients(None, causal=True)
    if way == "shard_map":
        run = jax.shard_map(run, in_specs=(rows, *[heads] * 4), out_specs=heads)
    if way == "nested":
        own = jax.P(None, None, "heads")
        specs = (jax.P(), *[own] * 4)
        run = jax.shard_map(run, in_specs=specs, out_specs=own, axis_names={"heads"})
        run = jax.shard_map(run, in_specs=rows, out_specs=rows, axis_names={"rows"})
    spy = mock.patch.object(compat, "cudnn_backward", wraps=compat.cudnn_backward)
    with cudnn_stand_in.running(), jax.set_mesh(mesh), spy as backward:
        got = jax.jit(run)(jax.device_put(ids, rows), *jax.device_put(arrays, heads))
        assert_close(got, wanted, 6e-3)
        assert backward.called, way
"""
    output_of("-c", program)
