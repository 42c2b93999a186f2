"""`dot_product_attention` against JAX's own."""

import dataclasses
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack.nn import SegmentMask, dot_product_attention
from tests.backends import normal

IDS = np.repeat([[1, 2, 0], [4, 4, 3]], [9, 5, 2], axis=1)
QKV = normal(0, 2, 16, 4, 8), normal(1, 2, 16, 2, 8), normal(2, 2, 16, 2, 8)


def with_gradients(attend, **options):
    out, pull = jax.vjp(lambda *qkv: attend(*qkv, **options) * (IDS > 0)[..., None, None], *QKV)
    return out, pull(jnp.cos(out))


def test_the_signature_is_that_of_jax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("of_mask", "options"),
    [
        ({}, {}),
        ({}, {"is_causal": True, "scale": 0.1, "implementation": "xla"}),
        ({"causal": True}, {"local_window_size": 2}),
        ({}, {"local_window_size": (3, 1)}),
        ({"window": (1, 4)}, {"local_window_size": (3, 2)}),
        ({"window": jnp.array([1, 4])}, {"local_window_size": 2}),
        ({"key_segment_ids": IDS[:, ::-1]}, {}),
    ],
)
def test_packed_equals_jax_under_a_dense_mask(of_mask, options):
    dense = jaxpack.segment_mask(IDS, **of_mask)
    expected = with_gradients(jax.nn.dot_product_attention, mask=dense, **options)
    got = jax.jit(lambda mask: with_gradients(dot_product_attention, mask=mask, **options))(
        SegmentMask(IDS, **of_mask)
    )
    chex.assert_trees_all_close(got, expected, atol=1e-5)


def test_every_field_of_the_mask_is_used():
    fields = {"causal": True, "window": (2, 0), "block_ids": IDS % 2, "soft_cap": 0.5}
    fields |= {"sinks": jnp.arange(4.0), "implementation": "dense", "key_segment_ids": None}
    assert {"segment_ids", *fields} == {field.name for field in dataclasses.fields(SegmentMask)}
    got = dot_product_attention(*QKV, mask=SegmentMask(IDS, **fields), implementation="cudnn")
    np.testing.assert_array_equal(got, jaxpack.segment_attention(*QKV, IDS, **fields))


UNPACKED = {
    "bias": normal(3, 2, 4, 16, 16),
    "query_seq_lengths": np.int32([16, 9]),
    "key_value_seq_lengths": np.int32([5, 9]),
    "return_residual": True,
}


def test_any_other_mask_goes_to_jax_with_every_argument():
    options = {"mask": jaxpack.segment_mask(IDS), "scale": 0.1, "is_causal": True, **UNPACKED}
    ours, theirs = (
        attend(*QKV, local_window_size=3, **options)
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    chex.assert_trees_all_equal(ours, theirs)


@pytest.mark.parametrize("name", UNPACKED)
def test_what_cannot_run_packed_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} cannot be used with a SegmentMask"):
        dot_product_attention(*QKV, mask=SegmentMask(IDS), **{name: UNPACKED[name]})


def test_a_traced_scale_gives_jaxs_results_and_gets_a_gradient():
    def total(scale, mask):
        x = normal(0, 6, 2, 4)
        return (dot_product_attention(x, x, x, mask=mask, scale=scale) ** 2).sum()

    ids = np.array([1, 1, 1, 1, 2, 2])
    step = jax.jit(jax.value_and_grad(total))
    expected = step(0.3, (ids[:, None] == ids)[None])
    np.testing.assert_allclose(step(0.3, SegmentMask(ids)), expected, rtol=1e-5)


def test_a_window_that_is_no_pair_is_named():
    x = normal(0, 2, 1, 4)
    mask = SegmentMask(np.ones(2, int), window=3)
    with pytest.raises((TypeError, ValueError), match="window"):
        dot_product_attention(x, x, x, mask=mask, local_window_size=2)


def test_a_traced_window_without_a_limit_leaves_the_local_window_in_force():
    def attend(window):
        v = jnp.arange(4.0).reshape(4, 1, 1)
        mask = SegmentMask(jnp.ones(4, int), window=window)
        return dot_product_attention(0 * v, 0 * v, v, mask=mask, local_window_size=(1, 0))

    assert jax.jit(attend)(jnp.array([-1, -1])).ravel().tolist() == [0, 0.5, 1.5, 2.5]
