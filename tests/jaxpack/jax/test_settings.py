"""Attention and log-probabilities under JAX's settings for precision and for debugging."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.backends import normal

IDS = jnp.array([1, 1, 0, 2, 0])
LABELS = jnp.array([1, 2, -100, 3, -100])
X = normal(0, 5, 2, 4)


def attention(x, **options):
    return jaxpack.segment_attention(x, x, x, IDS, **options).sum()


def log_probs(x, **options):
    kernel = x.reshape(8, 5)
    scores = jaxpack.token_log_probs(x.reshape(5, 8), kernel, LABELS, chunk_size=4, **options)
    return jnp.sum(jnp.asarray(scores))


LOSSES = {
    "attention": attention,
    "xla": functools.partial(attention, implementation="xla", sinks=jnp.ones(2)),
    "dense": functools.partial(attention, implementation="dense", key_segment_ids=IDS % 2),
    "log-probabilities": functools.partial(log_probs, entropy=True, max_labels=4),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@each_loss
@pytest.mark.parametrize(("inside", "outside"), [("highest", None), ("default", "highest")])
def test_both_passes_keep_the_precision_of_the_call(loss, inside, outside):
    def precise(x):
        with jax.default_matmul_precision(inside):
            return loss(x)

    with jax.default_matmul_precision(outside):
        program = jax.jit(jax.grad(precise)).lower(X).as_text()
    dots = [line for line in program.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in dots} == {inside == "highest"}


@pytest.mark.heavy
@each_loss
def test_filler_trips_neither_debug_nans_nor_debug_infs(loss):
    with jax.debug_nans(True), jax.debug_infs(True):
        assert np.isfinite(jax.grad(loss)(X)).all()
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(jax.grad(loss)(X)).all()
