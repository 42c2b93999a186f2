"""Mixtures of experts, and blocks that are declared `per_token`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_sharing


def scattered_gates(w, batch, x, pick=lax.top_k):
    gates, experts = pick(x @ w["q"], 2)
    cells = jnp.arange(h.ROWS)[:, None, None], jnp.arange(h.LENGTH)[:, None], experts
    return x * (jnp.zeros(x.shape).at[cells].set(gates) @ w["k"])


def scaled_gates(w, batch, x):
    cells = jnp.arange(h.ROWS)[:, None], jnp.arange(h.LENGTH)[None], (x @ w["q"]).argmax(-1)
    return x.at[cells].multiply(x[..., 0], unique_indices=True)


def gathered_gates(w, batch, x):
    cells = jnp.arange(h.ROWS)[:, None], jnp.arange(h.LENGTH)[None], (x @ w["q"]).argmax(-1)
    return x * (x @ w["k"])[cells][..., None]


def gates_of_other_rows(w, batch, x):
    cells = jnp.arange(h.ROWS)[::-1, None], jnp.arange(h.LENGTH)[None], batch["ids"] % h.WIDTH
    return x * (x @ w["k"] * h.on_tokens(batch))[cells][..., None]


def sorted_experts(w, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, experts = lax.top_k(jax.nn.softmax(tokens @ w["q"][:, :3]), 1)
    order = jnp.argsort(experts[:, 0])
    out = lax.ragged_dot(tokens[order], w["kernel"], jnp.bincount(experts[:, 0], length=3))
    return x + (out[jnp.argsort(order)] * gates).reshape(x.shape)


experts = jaxpack.per_token(sorted_experts, argnums=1)


def in_tiles(w, x):
    if x.size % (32 * h.WIDTH) and x.shape[1] != h.LENGTH:
        raise ValueError("this kernel takes whole tiles")
    return sorted_experts(w, x)


def with_gates(w, batch, x):
    block = jaxpack.per_token(lambda pair: sorted_experts(w, pair[0] * pair[1][..., None]))
    return block((x, batch["ids"] / 8))


def scanned(w, batch, x):
    return lax.scan(jax.checkpoint(lambda x, _: (experts(w, x), None)), x, length=2)[0]


LAYERS = {
    "scattered gates": scattered_gates,
    "approximate gates": lambda w, b, x: scattered_gates(w, b, x, lax.approx_max_k),
    "scaled gates": scaled_gates,
    "gathered gates": gathered_gates,
    "gates of other rows": gates_of_other_rows,
    "sorted": lambda w, b, x: experts(w, x),
    "sorted, with flat rows": lambda w, b, x: experts(w, x.reshape(-1, h.WIDTH)).reshape(x.shape),
    "sorted, under vmap": lambda w, b, x: jax.vmap(
        jaxpack.per_token(lambda x: jnp.sort(x @ w["q"]))
    )(x),
    "sorted, in whole tiles": lambda w, b, x: jaxpack.per_token(in_tiles, argnums=1)(w, x),
    "sorted, with two arrays": with_gates,
    "sorted, under scan and remat": scanned,
}


@pytest.mark.parametrize("name", LAYERS)
def test_experts_are_packed(name):
    h.assert_same(h.around(LAYERS[name]), map(h.batch_of, h.MASKS))
    assert not h.left_padded(h.around(LAYERS[name]))


@pytest.mark.heavy
def test_experts_run_a_shared_prompt_once():
    loss = test_sharing.policy_loss(LAYERS["sorted"])
    h.assert_same(loss, map(test_sharing.batch_of, test_sharing.ROLLOUTS), plan=test_sharing.plan)
    assert not h.left_padded(loss, test_sharing.batch_of(), test_sharing.plan)


@pytest.mark.heavy
def test_experts_that_an_exact_array_chooses_cost_only_themselves():
    def by_id(w, batch, x):
        kinds = batch["ids"].ravel() % 3
        order = jnp.argsort(kinds)
        sizes = jnp.bincount(kinds, length=3)
        out = lax.ragged_dot(x.reshape(-1, h.WIDTH)[order], w["kernel"], sizes)
        return x + out[jnp.argsort(order)].reshape(x.shape)

    h.assert_same(h.around(by_id), map(h.batch_of, h.MASKS))
    (left,) = h.report_of(h.around(by_id)).unpacked[:1]
    assert (left.operation, left.flops) == ("ragged_dot_general", 2 * 40 * h.WIDTH**2)
    assert "dot_general" not in h.left_padded(h.around(by_id))


def test_a_block_shrinks_with_the_buffer_and_is_listed():
    def block(w, x):
        return jaxpack.per_token(lambda x: jnp.sort(x) @ w)(x)

    layout = h.layout_of(h.batch_of())
    given = jnp.ones((200, 300)), jnp.ones((h.ROWS, h.LENGTH, 200))
    report = jaxpack.explain(jax.jit(block), layout, argnums=1)(*given)
    assert report.flops_padded / report.flops_packed == pytest.approx(40 / h.CAPACITY, rel=0.05)
    assert [x.rpartition(": ")[2] for x in report.promises] == ["per_token"]
    assert "per_token" not in str(jax.make_jaxpr(block)(*given))


@pytest.mark.heavy
def test_a_statistic_of_a_block_depends_on_the_padding():
    def loss(w, batch, weight):
        x, load = jaxpack.per_token(lambda x: (x @ w["q"], x.mean((0, 1))))(h.embedded(w, batch))
        return h.masked_mean(w, batch, x) + (load.sum() if weight else 0)

    given = h.weights_of(), h.batch_of()
    packed = jaxpack.packed(loss, h.layout_of(given[1]), argnums=1)
    h.assert_close(packed(*given, False), loss(*given, False))
    with pytest.raises(h.ERRORS, match=rf"per_token at {__file__}.* reads it"):
        packed(*given, True)


def test_a_block_that_takes_new_weights_in_each_call_is_refused():
    def layer(w, batch, x):
        weights = iter([w[name] for name in "qkvoab"])
        return jaxpack.per_token(lambda x: x @ next(weights))(x)

    with pytest.raises(ValueError, match="a second call is not like the first"):
        h.report_of(h.around(layer))


STAY_PADDED = {
    "dropout": lambda w, b, x: jaxpack.per_token(
        lambda x: x @ w["q"] * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
    )(x),
    "an array for each row": lambda w, b, x: jaxpack.per_token(
        lambda x: x @ w["q"] * b["ids"][:, :1, None]
    )(x),
    "tokens on another axis": lambda w, b, x: (
        jaxpack.per_token(
            lambda x: jnp.sort(x, 1),
        )(x.mT).mT
    ),
}


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("name", STAY_PADDED)
@pytest.mark.heavy
def test_a_block_that_would_change_at_another_size_stays_padded(name):
    h.assert_same(h.around(STAY_PADDED[name]), [h.batch_of()])
    assert "per_token" in h.left_padded(h.around(STAY_PADDED[name]))
