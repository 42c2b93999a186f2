"""`packed` with a layout from `plan_shared`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_attention, test_calls, test_layers

ROLLOUTS = {
    "right": ["123456789a", "1234567b..", "12345.....", "1234cc1..."],
    "prompts left, responses right": ["..12345678", "..1234b...", "....56....", "....56789."],
    "at other columns": ["123456....", "....1234b6", "1.2.34.5.7", ".........."],
}


def batch_of(name="right"):
    rows = ROLLOUTS[name]
    ids = np.int32([[int(x, 16) if x != "." else 0 for x in row] for row in rows])
    return {"ids": ids, "mask": np.int32(ids != 0), "advantages": np.float32([1, -2, 0.5, 3])}


def plan(batch):
    return jaxpack.plan_shared(batch["ids"], batch["mask"], capacity=16)


def policy_loss(layer):
    def loss(w, batch):
        positions = (batch["mask"].cumsum(1) - 1).clip(0)
        x = layer(w, batch, h.embedded(w, batch) + w["positions"][positions])
        log_probs = jax.nn.log_softmax((x @ w["head"])[:, :-1])
        picked = jnp.take_along_axis(log_probs, batch["ids"][:, 1:, None], -1)[..., 0]
        counts = batch["mask"][:, 1:] * batch["mask"][:, :-1]
        return (jnp.exp(picked).clip(0.02, 0.2) * batch["advantages"][:, None] * counts).sum()

    return loss


CAUSAL = {
    "attention": h.causal_attention,
    "added mask": test_attention.SKIPPED["added"],
    "grouped": test_attention.grouped,
    "scan under remat": lambda w, b, x: jax.lax.scan(
        jax.checkpoint(lambda x, _: (test_calls.block(w, b, x), None)), x, length=2
    )[0],
    "experts": test_layers.experts,
    "recurrence": test_layers.recurrence,
    "sink": test_attention.ON_THE_GRID["sink"],
    "custom product": test_calls.INSIDE["custom product"],
    "custom product first": lambda w, b, x: test_calls.product(w["embed"][b["ids"]], w["q"]),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_gets_the_padded_numbers(name):
    names = list(ROLLOUTS)[: 2 if name == "sink" else 3]
    h.assert_same(policy_loss(CAUSAL[name]), map(batch_of, names), plan=plan)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "layer", [test_attention.of_jax, test_layers.RIGHT_PADDING["causal convolution"]]
)
def test_what_counts_in_columns_needs_the_shared_tokens_in_the_same_columns(layer):
    h.assert_same(policy_loss(layer), [batch_of()], plan=plan)
    batch = batch_of("at other columns")
    with pytest.raises(h.ERRORS, match=r"share a token|depends on its padding"):
        jax.block_until_ready(h.packed_step(policy_loss(layer))(h.weights_of(), batch, plan(batch)))


def test_a_shift_by_padding_and_cutting():
    def layer(w, batch, x):
        return jnp.pad(x.cumsum(2) * h.on_tokens(batch), ((0, 0), (2, 0), (0, 0)))[:, :-2] * x

    h.assert_same(policy_loss(layer), [batch_of()], plan=plan)


def test_labels_as_one_hot_rows_differ_at_a_fork():
    def loss(w, batch):
        log_probs = jax.nn.log_softmax(h.embedded(w, batch) @ w["head"])[:, :-1]
        labels = jax.nn.one_hot(batch["ids"][:, 1:], h.VOCABULARY) * h.on_tokens(batch)[:, 1:]
        return (labels * log_probs).sum()

    h.assert_same(loss, [batch_of()], plan=plan)


def test_a_gradient_that_is_clipped_row_by_row_runs_padded():
    with pytest.warns(UserWarning, match="custom_vjp_call"):
        h.assert_same(policy_loss(test_calls.INSIDE["clipped gradient"]), [batch_of()], plan=plan)


@pytest.mark.heavy
def test_grad_inside():
    step = jax.grad(policy_loss(h.causal_attention))
    given = h.weights_of(), batch_of()
    h.assert_close(jaxpack.packed(step, plan(given[1]), argnums=1)(*given), jax.jit(step)(*given))


def unopened(weights):
    return weights - jax.lax.stop_gradient(weights)


NOT_SHARED = {
    "both ways": test_attention.SKIPPED["both ways"],
    "dropout": test_layers.ANY_PADDING["dropout"][0],
    "attention dropout": test_attention.SKIPPED["dropout"],
    "by row": lambda w, b, x: x * b["advantages"][:, None, None],
    "by row, through a gate that starts closed": lambda w, b, x: (
        x
        + b["advantages"][:, None, None]
        * (w["bias"] - jax.lax.stop_gradient(w["bias"]))[None, None]
    ),
    "a convolution that looks ahead through weights of zero": lambda w, b, x: (
        x + test_layers.convolved({"kernel": unopened(w["kernel"])}, x * h.on_tokens(b), (0, 2))
    ),
    "a weight for each row": lambda w, b, x: x + unopened(w["a"])[jnp.arange(h.ROWS)][:, None],
    "a gate for each row's heads": lambda w, b, x: test_attention.weighed_by(
        lambda s: jax.nn.softmax(s) * (1 + unopened(w["a"])[: h.ROWS, :2, None, None])
    )(w, b, x),
    "some rows frozen": lambda w, b, x: jnp.concatenate([x[:2], jax.lax.stop_gradient(x[2:])]),
    "the row's mean": lambda w, b, x: x + (x * h.on_tokens(b)).sum(1, keepdims=True),
    "recurrence backwards": test_layers.ANY_PADDING["recurrence backwards"][0],
    "a mask of its own": test_attention.hidden_by(
        lambda b: (
            h.causal(b)
            & ((jnp.arange(h.LENGTH) != 1)[None] | (b["advantages"] > 0)[:, None])[:, None, None]
        )
    ),
}


@pytest.mark.parametrize("name", NOT_SHARED)
def test_rows_that_disagree_on_a_shared_token_are_an_error(name):
    batch = batch_of()
    with pytest.raises(h.ERRORS, match=r"share a token.*test"):
        jax.block_until_ready(
            h.packed_step(policy_loss(NOT_SHARED[name]))(h.weights_of(), batch, plan(batch))
        )


@pytest.mark.parametrize(
    "first", [jnp.sin, jax.nn.relu, jax.checkpoint(jnp.sin), lambda x: x.cumsum(1)]
)
def test_an_input_that_is_differentiated_is_not_shared(first):
    batch = batch_of()
    w = h.weights_of()

    def loss(x, mask):
        return h.masked_mean(w, {"mask": mask}, first(x))

    given = w["embed"][batch["ids"]], batch["mask"]
    packed = jaxpack.packed(loss, plan(batch), argnums=(0, 1))
    h.assert_close(packed(*given), loss(*given))
    with pytest.raises(ValueError, match="share a token"):
        jax.grad(packed)(*given)


@pytest.mark.heavy
def test_each_prefix_runs_once_and_no_logits_are_formed_for_its_copies():
    rng = np.random.default_rng(0)
    ids = np.int32(np.c_[np.tile(rng.integers(1, 13, 200), (8, 1)), rng.integers(1, 13, (8, 20))])
    batch = {"ids": ids, "mask": np.ones_like(ids), "advantages": np.ones(8, np.float32)}
    w = h.weights_of(32, 220)
    w["head"] = jnp.tile(w["head"], (1, 100))
    loss = policy_loss(h.causal_attention)
    layout = jaxpack.plan_shared(ids, batch["mask"])
    report = jaxpack.explain(loss, layout, argnums=1)(w, batch)
    assert report.flops_packed < 0.27 * report.flops_padded
    steps = [
        jax.jit(jax.grad(f)).lower(w, batch).compile()
        for f in (jaxpack.packed(loss, layout, argnums=1), loss)
    ]
    packed, padded = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert packed < 0.3 * padded
    h.assert_close(*(step(w, batch) for step in steps), 2e-4)
