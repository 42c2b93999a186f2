"""Filler and empty segments make no NaN or infinity, so JAX's switches find only a model's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack

IDS = np.array([[5, 9, 7, 0], [0, 0, 0, 0], [0, 5, 9, 0]], np.int32)
SEGMENTS = np.array([[1, 1, 3, 0], [0, 0, 0, 0], [-1, 2, 0, 2]], np.int32)


def round_trip(x, layout):
    return jaxpack.unpack(jaxpack.pack(x, layout), layout)


def through_zigzag(x):
    layout = jaxpack.plan(IDS != 0, capacity=12, align=4)
    shards = jaxpack.zigzag_split(jaxpack.pack(x, layout), layout, parts=2)
    return jaxpack.zigzag_join(shards, layout, parts=2)


def through_unpad(x):
    tokens, indices, *_ = jaxpack.unpad_input(x, IDS != 0, capacity=12)
    return jaxpack.pad_input(tokens, indices, 3, 4)[0]


def through_preprocess(x):
    _, _, packed, *spans = jaxpack.preprocess_packed_seqs(IDS, x, IDS != 0, 2, capacity=12)
    return jaxpack.postprocess_packed_seqs(packed, *spans, 4, 2)


def pool(x, mode):
    return jaxpack.segment_pool(x, SEGMENTS, num_segments=4, mode=mode)


def merge(x, **options):
    embeddings = x[..., None] if np.ndim(options["num_embeddings"]) else x.reshape(-1, 1)
    return jaxpack.merge_multimodal_embeddings(IDS, x[..., None], embeddings, 9, **options)


PROGRAMS = {
    "pack": lambda x: round_trip(x, jaxpack.plan(IDS != 0, capacity=12)),
    "shared": lambda x: round_trip(x, jaxpack.plan_shared(IDS, IDS != 0, capacity=12)),
    "zigzag": through_zigzag,
    "unpad": through_unpad,
    "preprocess": through_preprocess,
    "labels": lambda x: jaxpack.next_token_labels(x, SEGMENTS),
    "by token": lambda x: jaxpack.mean_loss(x, SEGMENTS, weights=x),
    "by sequence": lambda x: jaxpack.mean_loss(x, SEGMENTS, weights=x, by="sequence"),
    "no token": lambda x: jaxpack.mean_loss(x, 0 * SEGMENTS, weights=x, by="sequence"),
    "merge": functools.partial(merge, num_embeddings=3, offset=1),
    "merge by row": functools.partial(merge, num_embeddings=[1, 0, 1]),
    **{x: functools.partial(pool, mode=x) for x in ("sum", "mean", "max", "first", "last")},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_operation_makes_a_nan_or_an_infinity(name):
    """Without `jit` the switches see every operation, as when JAX looks for a NaN's source."""
    run = jax.value_and_grad(lambda x: PROGRAMS[name](x).sum())
    x = jnp.asarray(IDS, jnp.float32)
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        value, gradient = run(x)
    assert np.isfinite(value) and np.isfinite(gradient).all()


def test_a_maximum_that_overflowed_keeps_its_gradient():
    x = jnp.array([1, np.inf, -np.inf, 2, np.nan, np.nan])
    pooled, pull = jax.vjp(
        lambda x: jaxpack.segment_pool(x, [1, 1, 2, 3, 3, 0], num_segments=3, mode="max"), x
    )
    np.testing.assert_array_equal(pooled, [np.inf, -np.inf, np.nan])
    assert pull(jnp.ones(3))[0].tolist() == [0, 1, 1, 0, 1, 0]
