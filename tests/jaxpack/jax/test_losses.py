import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpack import loss_sum_and_count, mean_loss, token_log_probs
from tests.backends import floats, ints, normal

IDS = ints([[1, 1, 1, 0, 2, 3], [1, 1, 0, 0, 0, 0]])
LOSSES = floats([[1, 2, np.nan, np.nan, 8, 9], [3, 5, np.inf, 0, 0, 0]])
WEIGHTS = floats([[1, 3, 0, 1, 1, 0], [1, 1, np.nan, 0, 0, 0]])


@pytest.mark.parametrize(("by", "expected"), [("token", 23 / 7), ("sequence", (7 / 4 + 8 + 4) / 3)])
def test_weighted_means_ignore_filler_and_add_up_over_parts(by, expected):
    value, gradient = jax.value_and_grad(mean_loss)(LOSSES, IDS, weights=WEIGHTS, by=by)
    np.testing.assert_allclose([value, gradient.sum()], [expected, 1], rtol=1e-6)
    assert not gradient[~np.isfinite(LOSSES)].any()
    parts = [loss_sum_and_count(LOSSES[i], IDS[i], weights=WEIGHTS[i], by=by) for i in (0, 1)]
    np.testing.assert_allclose(np.divide(*np.sum(parts, axis=0)), expected, rtol=1e-6)


def test_uneven_devices():
    parts = [loss_sum_and_count(x, [1] * len(x), weights=None) for x in ([4.0], [1.0, 1.0, 1.0])]
    assert np.divide(*np.sum(parts, axis=0)) == 1.75


@pytest.mark.parametrize("by", ["token", "sequence"])
def test_nothing_to_count_gives_zero(by):
    value, gradient = jax.value_and_grad(mean_loss)(LOSSES, IDS, weights=0 * IDS, by=by)
    assert value == 0 and not gradient.any()


def test_half_precision_is_summed_in_float32():
    assert mean_loss(jnp.full(5000, 100, jnp.float16), np.ones(5000, int), weights=None) == 100


HIDDEN, KERNEL, BIAS = normal(0, 2, 3, 5), normal(1, 5, 11), normal(2, 11)
LABELS = ints([[0, 10, -100], [7, 8, 3]])


def from_full_logits(hidden, kernel, bias):
    chosen = jax.nn.one_hot(LABELS, 11) > 0
    return jnp.where(chosen, jax.nn.log_softmax(hidden @ kernel + bias[None, None]), 0).sum(-1)


def with_gradients(function, *arrays):
    out, pull = jax.vjp(function, *arrays)
    return out, pull(normal(3, 2, 3))


@pytest.mark.parametrize("chunk_size", [1, 4, 11, 1024])
def test_log_probs_match_full_logits(chunk_size):
    def chunked(hidden, kernel, bias):
        return token_log_probs(hidden, kernel, LABELS, bias=bias, chunk_size=chunk_size)

    bias = np.where(np.isin(np.arange(11), [1, 2]), -np.inf, BIAS)
    dirty = np.where(LABELS[..., None] == -100, np.nan, HIDDEN)
    got = with_gradients(chunked, dirty, KERNEL, bias)
    chex.assert_trees_all_close(
        got, with_gradients(from_full_logits, HIDDEN, KERNEL, bias), atol=1e-5
    )


def test_log_probs_in_bfloat16_are_float32():
    hidden, kernel = (jnp.asarray(x, jnp.bfloat16) for x in (HIDDEN, KERNEL))
    out, gradients = with_gradients(
        lambda *x: token_log_probs(*x, LABELS, chunk_size=4), hidden, kernel
    )
    np.testing.assert_allclose(
        out, from_full_logits(np.float32(hidden), np.float32(kernel), np.zeros(11)), atol=1e-5
    )
    assert [x.dtype for x in (out, *gradients)] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]


def test_neither_pass_holds_all_logits():
    def loss(hidden, kernel):
        return token_log_probs(hidden, kernel, np.zeros(300, int), chunk_size=100).sum()

    text = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.ones((300, 4)), jnp.ones((4, 700))).as_text()
    assert "300x100x" in text and not re.search("300x700x|700x300x|7x300x100x", text)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: mean_loss(LOSSES[0], IDS, weights=None), "losses has shape"),
        (lambda: mean_loss(LOSSES, IDS, weights=WEIGHTS[0]), "weights has shape"),
        (lambda: mean_loss(LOSSES, IDS, weights=None, by="row"), "by must be one of"),
        (lambda: token_log_probs(HIDDEN, KERNEL.T, LABELS), "Transpose"),
        (lambda: token_log_probs(HIDDEN, KERNEL, LABELS[0]), "labels has shape"),
        (lambda: token_log_probs(HIDDEN, KERNEL, LABELS, bias=BIAS[:1]), "bias has shape"),
        (lambda: token_log_probs(HIDDEN, KERNEL[:, :10], LABELS), "labels holds 10"),
        (lambda: jax.jit(token_log_probs)(HIDDEN, KERNEL, LABELS - 1).tolist(), "labels holds -1"),
    ],
)
def test_bad_input(call, match):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=match):
        call()


def test_an_unchecked_label_outside_the_vocabulary_is_loud():
    found = token_log_probs(HIDDEN[0], KERNEL, [11, -1, 0], chunk_size=4, check=False)
    assert np.isneginf(found).tolist() == [True, True, False]
