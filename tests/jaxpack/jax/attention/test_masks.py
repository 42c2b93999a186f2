"""Trees, blocks, cross-attention and traced windows in the fused kernels, against "dense"."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, PartitionSpec

import jaxpack
from jaxpack._jax.attention import choice, fused, pallas, splash
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions
from jaxpack._jax.attention.mask import make_jax_mask
from jaxpack._jax.attention.ranges import reads_of
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.jax.attention.interpreter import assert_close, inputs, needs_triton, runnable
from tests.jaxpack.jax.attention.test_kernels import runs

TOKENS = 600
KEYS = 300


def stacked(*rows):
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def tree(*rows, capacity=TOKENS):
    """Each row is the tokens of its runs, and their lengths."""
    rows = [runs(*row) for row in rows]
    ids = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return jax.tree.map(np.asarray, jaxpack.plan_shared(ids, ids != 0, capacity=capacity).branches)


def scattered(seed, tokens, high=4):
    return np.random.default_rng(seed).integers(0, high, tokens, np.int32)


@functools.cache
def masks():
    """The arguments that say who sees whom, for three rows each."""
    trees = stacked(
        tree(
            ([1, 2], [70, 270]), ([1, 3, 4], [70, 60, 40]), ([1, 3, 5], [70, 60, 90]), ([6], [50])
        ),
        tree(*((scattered(seed, 6, 2) + 1, [15] * 6) for seed in range(8))),
        tree(([1], [128]), ([1], [128]), ([1, 2], [128, 1])),
    )
    ids = stacked(runs([1, 0, 2, 0], [400, 10, 150, 40]), scattered(0, TOKENS), runs([3], [TOKENS]))
    blocks = stacked(
        runs([0, 1, 0, 2, 0], [20, 280, 50, 150, 100]),
        scattered(1, TOKENS),
        runs([-5, 0, 2**31 - 1, -5], [30, 300, 200, 70]),
    )
    # Segment 4 has no key and 9 no query, the keys come in another order, and one row has none.
    queries = stacked(runs([1, 4, 2, 0, 3], [100, 170, 200, 30, 100]), ids[1], ids[2])
    keys = stacked(
        runs([3, 9, 0, 2, 1], [130, 20, 10, 139, 1]), scattered(2, KEYS, 3), runs([0], [KEYS])
    )
    return {
        "branches": {"segment_ids": trees},
        "branches in a window": {"segment_ids": trees, "window": np.array([80, 0])},
        "blocks": {"segment_ids": ids, "block_ids": blocks},
        "blocks in a window": {
            "segment_ids": ids,
            "block_ids": blocks,
            "window": np.array([50, 0]),
        },
        "fewer keys": {"segment_ids": queries, "key_segment_ids": keys},
        "more keys": {"segment_ids": keys, "key_segment_ids": queries},
    }


KINDS = ["branches", "blocks", "fewer keys"]
EVERY_KIND = [*KINDS, "branches in a window", "blocks in a window", "more keys"]


def ids_of(mask):
    ids = getattr(mask["segment_ids"], "ids", mask["segment_ids"])
    return ids, mask.get("key_segment_ids", ids)


def inputs_for(mask, **sizes):
    """`q, k, v, d_out`, with NaN on filler."""
    ids, key_ids = ids_of(mask)
    q, _, _, d_out = inputs(ids.shape, **sizes)
    _, k, v, _ = inputs(key_ids.shape, **sizes)
    sides = (q, ids), (k, key_ids), (v, key_ids), (d_out, ids)
    return [np.where(x[..., None, None] == 0, a.dtype.type("nan"), a) for a, x in sides]


@functools.partial(jax.jit, static_argnums=0, static_argnames="soft_cap")
def run(implementation, mask, q, k, v, d_out, **options):
    """The window, if `mask` has one, is traced."""
    options |= {"causal": "key_segment_ids" not in mask, "implementation": implementation}
    attend = functools.partial(jaxpack.segment_attention, **mask, **options)
    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(d_out)


def both_passes(kernel, branches, window, *arrays):
    """What `run` gives, from the bare kernel, for one row with one key head."""
    mask = make_jax_mask(branches[None], None, None, True, window)

    @jax.jit
    def passes(q, k, v, d_out):
        options = KernelOptions(q.shape[-1] ** -0.5)
        given = Inputs(q[:, :, None], k, v, mask)
        out, logsumexp = kernel.forward(options, given)
        dq, dk, dv = kernel.backward(options, given, out, logsumexp, d_out[:, :, None])
        return out[0, :, 0], dq[0, :, 0], dk[0], dv[0]

    return jax.block_until_ready(passes(*(x[None] for x in arrays)))


SIZES = {"heads": 4, "key_heads": 2, "value_dim": 20}


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_tiles_that_are_read_hold_every_pair_and_are_the_same_from_both_sides(kind):
    @jax.jit
    def tables(given):
        options = {"key_segment_ids": None, "block_ids": None, "window": None} | given
        mask = make_jax_mask(**options, causal="key_segment_ids" not in given)

        def of_row(mask):
            mask = fused.in_tiles(mask, 16)
            seen = mask.dense_mask(jnp.arange)[0] & (mask.ids != 0)[:, None]
            needed = seen.reshape(len(seen) // 16, 16, -1, 16).any((1, 3))
            reads = reads_of(mask, 16)
            tiles, others = needed.shape
            return needed, reads.listed(others), reads.reversed(others).listed(tiles)

        return jax.vmap(of_row)(mask)

    def as_flags(listed, counts):
        return (np.arange(listed.shape[-1]) == listed[..., None]).any(-2) & (counts > 0)[..., None]

    needed, by_query, by_key = jax.tree.map(np.asarray, tables(masks()[kind]))
    read = as_flags(*by_query)
    assert (read >= needed).all()
    np.testing.assert_array_equal(as_flags(*by_key).swapaxes(1, 2), read)
    np.testing.assert_array_equal(read.sum(-1), by_query[1])
    assert read[0].sum() <= 1.25 * needed[0].sum()


class TestInPallas:
    @pytest.fixture(scope="class", params=["splash", pytest.param("pallas", marks=needs_triton)])
    @staticmethod
    def name(request):
        with (
            runnable(request.param),
            mock.patch.object(splash, "LARGEST_TILE", splash.LANES),
            mock.patch.object(pallas, "LOOKAHEAD", 4),
        ):
            yield request.param

    @pytest.mark.parametrize("kind", EVERY_KIND)
    def test_values_and_gradients_match_dense(self, name, kind):
        mask = masks()[kind]
        arrays = inputs_for(mask, **SIZES)
        assert_close(run(name, mask, *arrays), run("dense", mask, *arrays))

    @pytest.mark.heavy
    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("which", [1, 2], ids=["k", "v"])
    def test_a_nan_reaches_only_the_outputs_that_see_it(self, name, kind, which):
        mask = masks()[kind]
        arrays = inputs_for(mask, **SIZES)
        arrays[which][0, 200] = np.nan
        out, *gradients = run(name, mask, *arrays)
        assert np.isnan(out[0]).any()
        np.testing.assert_allclose(out, run("dense", mask, *arrays)[0], atol=2e-5)
        for gradient, side in zip(gradients, (0, 1, 1), strict=True):
            assert not np.any(gradient[ids_of(mask)[side] == 0])

    @pytest.mark.heavy
    @pytest.mark.parametrize("kind", ["blocks", "fewer keys"])
    def test_wide_ids_sinks_and_a_cap_in_bfloat16_under_vmap_and_shard_map(self, name, kind):
        mask = jax.tree.map(lambda x: x[:2, None, ::4] % 10, masks()[kind])
        arrays = inputs_for(mask, dtype=jnp.bfloat16)
        options = {"sinks": np.float32([1, -1]), "soft_cap": 0.7 if name == "splash" else None}
        wanted = run("dense", mask, *(x.astype(np.float32) for x in arrays), **options)
        devices = jax.devices(choice.PLATFORMS[name])[:1]
        mesh = jax.make_mesh((1,), ("rows",), (AxisType.Auto,), devices=devices)
        rows = PartitionSpec("rows")
        mapped = jax.vmap(functools.partial(run, name, **options))
        with jax.enable_x64(True):
            wide = jax.tree.map(lambda x: x.astype(np.int64) << 32, mask)
            sharded = jax.shard_map(mapped, mesh=mesh, in_specs=rows, out_specs=rows)
            assert_close(jax.jit(sharded)(wide, *arrays), wanted, tolerance=4e-2)

    @pytest.mark.heavy
    def test_the_tiles_of_other_branches_are_never_read(self, name, monkeypatch):
        """A kernel that only masked them would multiply their NaN by a weight of 0."""
        monkeypatch.setattr(
            pallas,
            "_carefully_if_needed",
            lambda loop, step, start: loop(functools.partial(step, False), start),
        )
        monkeypatch.setattr("jaxpack._jax.attention.filler.cleaned", lambda inputs: inputs)
        branches = tree(*(([1, token], [128, 128]) for token in (2, 3, 4)), capacity=512)
        tiles = np.arange(512) // 128
        arrays = (np.where(tiles[:, None, None] % 2, np.nan, x) for x in inputs((512,)))
        for result in both_passes(choice._module(name).KERNEL, branches, None, *arrays):
            assert np.isfinite(result[tiles == 2]).all()
            assert np.isnan(result[tiles % 2 == 1]).all()


@pytest.mark.heavy
def test_the_tpu_kernels_read_no_memory_that_they_have_not_written(monkeypatch):
    """The TPU's own interpreter fills fresh memory with NaN, and checks each block's bounds."""
    monkeypatch.setattr(splash, "LARGEST_TILE", splash.LANES)
    branches = tree(([1, 2], [20, 120]), ([1, 3], [20, 30]), capacity=300)
    arrays = inputs_for({"segment_ids": branches})
    with pltpu.force_tpu_interpret_mode():
        got = both_passes(splash.KERNEL, branches, (30, 0), *arrays)
    mask = {"segment_ids": branches, "window": np.array([30, 0])}
    assert_close(got, run("dense", mask, *arrays))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["fewer keys", "more keys"])
def test_cross_attention_in_cudnn_matches_dense_and_keeps_a_nan_in_its_segment(kind):
    mask = masks()[kind]
    arrays = inputs_for(mask, **SIZES, dtype=np.float16)
    wanted = run("dense", mask, *(x.astype(np.float32) for x in arrays))
    ids, key_ids = ids_of(mask)
    sides = ids, key_ids, key_ids, ids
    # Segments 4 and 9 lie in only one of the two buffers.
    poisoned = [
        np.where(side[..., None, None] > 3, np.float16("nan"), x)
        for side, x in zip(sides, arrays, strict=True)
    ]
    with cudnn_stand_in.running("8.0"):
        assert_close(run("cudnn", mask, *poisoned), wanted, 6e-3)
