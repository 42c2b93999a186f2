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


HIDDEN = normal(0, 2, 3, 5)
KERNEL = normal(1, 5, 11)
BIAS = normal(2, 11)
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
        (lambda: token_log_probs(HIDDEN, KERNEL, LABELS, temperature=0), "temperature must be"),
        (lambda: token_log_probs(HIDDEN, KERNEL, LABELS, soft_cap=-1), "soft_cap must be"),
        (lambda: token_log_probs(HIDDEN, KERNEL, LABELS, max_labels=0), "max_labels must be"),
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


@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("chunk_size", [1, 4, 11])
def test_temperature_cap_and_entropy_match_full_logits(soft_cap, chunk_size):
    banned = np.isin(np.arange(11), [1, 2])

    def chunked(hidden, kernel, bias):
        options = {"soft_cap": soft_cap, "temperature": 0.6, "chunk_size": chunk_size}
        return token_log_probs(hidden, kernel, LABELS, bias=bias, entropy=True, **options)

    def whole(hidden, kernel, bias):
        logits = hidden @ kernel + bias[None, None]
        logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
        logs = jax.nn.log_softmax(logits / 0.6)
        entropy = jnp.where(LABELS == -100, 0, -(jnp.exp(logs) * logs).sum(-1))
        return (logs * jax.nn.one_hot(LABELS, 11)).sum(-1), entropy

    def results(function, lowest):
        out, pull = jax.vjp(function, HIDDEN, KERNEL, np.where(banned, lowest, BIAS))
        return out, pull((normal(3, 2, 3), normal(4, 2, 3)))

    chex.assert_trees_all_close(results(chunked, -np.inf), results(whole, -1e4), atol=1e-5)


def test_an_ignored_token_has_no_gradient_under_a_large_bias():
    _, gradients = with_gradients(
        lambda *x: token_log_probs(*x, LABELS, bias=BIAS + 200), HIDDEN, KERNEL
    )
    chex.assert_trees_all_close(
        gradients, with_gradients(from_full_logits, HIDDEN, KERNEL, BIAS)[1][:2], atol=1e-3
    )


SPARSE = ints([[-100, 10, -100], [7, -100, 3]])


def bounded(hidden, kernel, max_labels, **options):
    return token_log_probs(hidden, kernel, SPARSE, max_labels=max_labels, **options)


@pytest.mark.parametrize("max_labels", [2, 3, 9])
def test_a_bound_on_the_labels_changes_no_number(max_labels):
    dirty = np.where(SPARSE[..., None] == -100, np.nan, HIDDEN)
    got = with_gradients(lambda *x: bounded(*x, max_labels), dirty, KERNEL)
    expected = with_gradients(lambda *x: bounded(*x, None), HIDDEN, KERNEL)
    chex.assert_trees_all_close(got, expected, atol=1e-6)


def test_a_bound_on_the_labels_saves_their_share_of_the_work():
    def operations(max_labels):
        def loss(hidden, kernel, labels):
            return token_log_probs(hidden, kernel, labels, max_labels=max_labels, check=False).sum()

        arrays = jnp.ones((800, 64)), jnp.ones((64, 700)), jnp.ones(800, int)
        return jax.jit(jax.grad(loss, (0, 1))).lower(*arrays).cost_analysis()["flops"]

    assert operations(100) < 0.14 * operations(None)


def test_a_label_past_the_bound_is_refused_or_nan():
    with pytest.raises(ValueError, match="a row has 2 labels, but max_labels is 1"):
        bounded(HIDDEN, KERNEL, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a row has 2 labels"):
        jax.jit(lambda x: token_log_probs(HIDDEN, KERNEL, x, max_labels=1))(SPARSE).tolist()
    assert np.argwhere(np.isnan(bounded(HIDDEN, KERNEL, 1, check=False))).tolist() == [[1, 2]]


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("by", "expected"), [("token", 3), ("sequence", 4.25)])
def test_negative_ids_are_filler_and_a_segment_may_have_gaps(transform, by, expected):
    losses = np.array([0, 50, 8, 50, 0.5, 1, 50, 8, 0.5], np.float32)
    ids = np.array([7, -1, 2**31 - 1, 0, 7, 7, -1, 2**31 - 1, 7], np.int32)
    mean = transform(lambda *arrays: mean_loss(*arrays, weights=None, by=by))
    assert mean(losses, ids) == expected
