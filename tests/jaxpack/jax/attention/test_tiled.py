"""The XLA path against the dense one, at sizes that span many tiles."""

import functools
import re
from operator import itemgetter

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpack import plan_shared, segment_attention
from jaxpack._core.attention import Mask
from jaxpack._jax.attention.mask import make_jax_mask
from jaxpack._jax.attention.ranges import key_ranges, schedule_of
from tests import reference
from tests.backends import ints, normal
from tests.compilations import compilations

IDS = ints(np.repeat([3, 0, 1, 2, 0, 7, 0], [70, 3, 130, 1, 70, 20, 7]))
Q = normal(0, 301, 4, 8)
K = normal(1, 301, 2, 8)
V = normal(2, 301, 2, 8)


def with_gradients(attend, *qkv):
    out, pull = jax.vjp(attend, *qkv)
    return out, pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))


def run(ids, *qkv, **options):
    attend = functools.partial(segment_attention, segment_ids=ids, **options)
    return jax.jit(functools.partial(with_gradients, attend))(*qkv)


@pytest.mark.parametrize("ids", [IDS, np.random.default_rng(0).permutation(IDS)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (65, 2)}, {"window": (0, 0)}])
def test_values_and_gradients(ids, options):
    with jax.numpy_rank_promotion("raise"):
        got = run(ids, Q, K, V, implementation="xla", **options)
    expected = run(ids, Q, K, V, implementation="dense", **options)
    chex.assert_trees_all_close(got, expected, atol=1e-5)
    np.testing.assert_allclose(
        got[0], reference.segment_attention(Q, K, V, ids, **options), atol=1e-5
    )


def test_one_segment_is_jax_attention_with_the_same_window():
    got = segment_attention(Q, K, V, np.ones_like(IDS), window=(5, 2))
    expected = jax.nn.dot_product_attention(Q, K, V, local_window_size=(5, 2))
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_bfloat16_accumulates_in_float32():
    v = jnp.full((2048, 1, 8), 3, jnp.bfloat16)
    out = segment_attention(0 * v, v, v, np.ones(2048, np.int32))
    assert out.dtype == jnp.bfloat16 and (out == 3).all()
    half = [jnp.asarray(x, jnp.bfloat16) for x in (Q, K, V)]
    got = run(IDS, *half)
    expected = run(IDS, *(x.astype(jnp.float32) for x in half))
    assert {x.dtype for x in jax.tree.leaves(got)} == {np.dtype(jnp.bfloat16)}
    chex.assert_trees_all_close(jax.tree.map(np.float32, got), expected, atol=0.04)


def test_large_scores_stay_finite():
    got, expected = (run(IDS, 30 * Q, 30 * K, V, implementation=i)[0] for i in ("xla", "dense"))
    np.testing.assert_allclose(got, expected, atol=2e-3)


@pytest.mark.heavy
def test_vmap_scan_and_remat_with_shared_arguments():
    def program(q, k, v, name):
        attend = jax.checkpoint(functools.partial(segment_attention, implementation=name))
        mapped = jax.vmap(attend, (0, None, None, 0))
        ids = jnp.stack([IDS, IDS[::-1]])
        return jax.lax.scan(
            lambda q, _: (mapped(q, k, v, ids), None), jnp.stack([q, -q]), length=2
        )[0]

    got, expected = (
        with_gradients(functools.partial(program, name=n), Q, K, V) for n in ("xla", "dense")
    )
    chex.assert_trees_all_close(got, expected, atol=1e-5)


def test_only_the_keys_of_a_tiles_own_segments_are_read():
    ids = ints(np.repeat([2, 1, 0, 3], [3, 5, 4, 4]))

    def ranges(*window):
        return np.transpose(key_ranges(Mask(jnp.asarray(ids), window=window), 4)).tolist()

    assert ranges(None, None) == [[0, 8], [3, 8], [16, 0], [12, 16]]
    assert ranges(0, 0) == [[0, 4], [4, 8], [16, 0], [12, 16]]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [[0], [0, 4], [0, 4, 8], [0, 4, 12], [16]]),
        ((4, 0), [[0], [0, 4], [4, 8], [4, 12], [16]]),
    ],
)
def test_other_branches_are_not_read(window, expected):
    ids = ints([[1] * 8 + [2] * 4, [1] * 8 + [3] * 4, [5] * 4 + [0] * 8])
    mask = make_jax_mask(plan_shared(ids, ids != 0).branches, None, None, True, window)
    schedule = schedule_of(mask, 4)
    visits = [schedule.visits(jax.tree.map(itemgetter(i), schedule.entries)) for i in range(5)]
    assert [[int(first_key(i)) for i in range(steps)] for steps, first_key in visits] == expected


@pytest.mark.heavy
def test_local_and_global_layers_share_one_scan():
    def program(q, k, v, scanned):
        def layer(q, left):
            return segment_attention(q, k, v, IDS, causal=True, window=(left, 0)), None

        lefts = [3, 2**31 - 1, 70]
        if scanned:
            return jax.lax.scan(layer, q, jnp.array(lefts))[0]
        return functools.reduce(lambda q, left: layer(q, left)[0], lefts, q)

    got, expected = (with_gradients(functools.partial(program, scanned=s), Q, K, V) for s in (1, 0))
    chex.assert_trees_all_close(got, expected, atol=1e-5)


@pytest.mark.parametrize("right", [300, 2**40, 2**63 - 1])
def test_a_large_fixed_side_beside_a_traced_one_does_not_wrap(right):
    def attend(left):
        return segment_attention(Q, K, V, IDS, window=(left, right))

    np.testing.assert_allclose(jax.jit(attend)(np.uint8(2)), attend(2), atol=1e-6)


def test_a_traced_window_below_zero_has_no_limit_and_a_concrete_one_is_an_error():
    def attend(window):
        return segment_attention(Q, K, V, IDS, causal=True, window=window)

    np.testing.assert_allclose(jax.jit(attend)(jnp.array([-1, -1])), attend(None), atol=1e-6)
    with pytest.raises(ValueError, match="window must be"):
        attend(jnp.array([-1, 0]))


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "soft_cap": 2.0, "sinks": np.arange(4.0)}, {"key_segment_ids": IDS[::-1]}],
)
def test_both_passes_drop_the_weights_that_dense_attention_drops(options):
    options = {"dropout": 0.3, "dropout_key": jax.random.key(1), **options}
    got, expected = (run(IDS, Q, K, V, implementation=i, **options) for i in ("xla", "dense"))
    chex.assert_trees_all_close(got, expected, atol=1e-5)


def test_dropout_differs_between_keys_rows_heads_and_slots_and_keeps_the_mean():
    def weights(key):
        v = jnp.broadcast_to(jnp.eye(100)[None, :, None], (2, 100, 2, 100))
        ids = np.ones((2, 100), np.int32)
        return segment_attention(0 * v, 0 * v, v, ids, dropout=0.25, dropout_key=key)

    found = jax.vmap(weights)(jax.random.split(jax.random.key(0)))
    np.testing.assert_allclose(np.unique(found), [0, 0.01 / 0.75], rtol=1e-5)
    kept = np.asarray(found != 0)
    assert abs(kept.mean() - 0.75) < 0.01
    for axis in range(kept.ndim):
        assert abs((kept & np.roll(kept, 1, axis)).mean() - 0.75**2) < 0.01
    with pytest.raises(ValueError, match="needs a dropout_key"):
        weights(None)


@pytest.mark.parametrize(
    "options",
    [
        lambda ids: {},
        lambda ids: {
            "segment_ids": plan_shared(ids[None], ids[None], capacity=4096).branches,
            "causal": True,
        },
        lambda ids: {"key_segment_ids": ids, "dropout": 0.1, "dropout_key": jax.random.key(0)},
        lambda ids: {"block_ids": ids, "window": ids[:2], "soft_cap": 1.0, "sinks": jnp.ones(1)},
    ],
)
def test_no_array_is_quadratic_in_the_tokens(options):
    def largest_array(name):
        x = jnp.zeros((4096, 1, 8))
        ids = jnp.ones(4096, jnp.int32)
        attend = functools.partial(segment_attention, implementation=name)
        loss = jax.grad(lambda x, ids: attend(x, x, x, **{"segment_ids": ids} | options(ids)).sum())
        shapes = re.findall(r"tensor<((?:\d+x)+)", jax.jit(loss).lower(x, ids).as_text())
        return max(np.prod([int(n) for n in shape.split("x")[:-1]]) for shape in shapes)

    assert largest_array("xla") < 4096**2 / 16 < largest_array("dense")


def test_one_compilation_serves_every_mix_of_lengths():
    with compilations() as seen:
        for shift in (0, 50, 200):
            segment_attention(Q, K, V, np.roll(IDS, shift), scale=0.123)
    assert len(seen) == 1
