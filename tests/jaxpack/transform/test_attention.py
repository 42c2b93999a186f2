"""Attention, in the ways that models write it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.harness import attention, causal, heads_of

KEY = jax.random.key(5)


def distances(batch):
    columns = jnp.arange(batch["mask"].shape[1])
    return (columns[:, None] - columns[None])[None, None]


def keys(batch):
    return batch["mask"][:, None, None] != 0


def hidden_by(seen, low=-1e30):
    return lambda w, b, x: attention(w, x, lambda s: jnp.where(seen(b), s, low))


def biased(w, batch, x):
    bias = w["relative"][distances(batch)[0, 0] + h.LENGTH].transpose(2, 0, 1)[None]
    return attention(w, x, lambda s: s + (bias + jnp.where(keys(batch), 0, -1e10)))


def by_hand(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def with_custom_rule(scores):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(scores)


def dropped(scores):
    weights = jax.nn.softmax(scores)
    return jnp.where(jax.random.bernoulli(KEY, 0.7, weights.shape), weights / 0.7, 0)


def weighed_by(weigh):
    return lambda w, b, x: attention(w, x, lambda s: jnp.where(causal(b), s, -1e30), weigh)


def grouped(w, batch, x):
    q, k, v = heads_of(w, x, 4)
    rows, length = x.shape[:2]
    scores = jnp.einsum("bthgd,bshd->bhgts", q.reshape(rows, length, 2, 2, -1), k[:, :, :2])
    scores = jnp.where(causal(batch), scores.reshape(rows, 4, length, length), -2e38)
    weights = jax.nn.softmax(scores).reshape(rows, 2, 2, length, length)
    return jnp.einsum("bhgts,bshd->bthgd", weights, v[:, :, :2]).reshape(x.shape)


def keys_first(w, batch, x):
    q, k, v = heads_of(w, x)
    scores = jnp.einsum("bkhd,bqhd->bkqh", k, q)
    weights = jax.nn.softmax(jnp.where(batch["mask"][:, :, None, None], scores, -1e9), 1)
    return jnp.einsum("bkhd,bkqh->bqhd", v, weights).reshape(x.shape)


def one_head(w, batch, x):
    scores = jnp.where(causal(batch)[:, 0], (x @ w["q"]) @ (x @ w["k"]).mT, -1e9)
    return jax.nn.softmax(scores) @ x


def of_jax(w, batch, x):
    q, k, v = heads_of(w, x, 4)
    options = {"mask": keys(batch), "is_causal": True, "local_window_size": (3, 0)}
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], **options).reshape(x.shape)


def with_sink(scores):
    return jax.nn.softmax(jnp.concatenate([scores, jnp.ones_like(scores[..., :1])], -1))[..., :-1]


def heads_in_rows(w, batch, x):
    q, k, v = (t.swapaxes(1, 2).reshape(2 * h.ROWS, h.LENGTH, -1) for t in heads_of(w, x))
    bias = jnp.repeat(jnp.where(causal(batch)[:, 0], 0, -1e9), 2, 0)
    out = jax.nn.softmax(q @ k.mT + bias) @ v
    return out.reshape(h.ROWS, 2, h.LENGTH, -1).swapaxes(1, 2).reshape(x.shape)


def in_blocks(w, batch, x):
    q, k, v = x @ w["q"], x @ w["k"], x @ w["v"]

    def step(carry, start):
        out, top, total = carry
        some_k, some_v = (lax.dynamic_slice_in_dim(t, start, 5, 1) for t in (k, v))
        seen = lax.dynamic_slice_in_dim(causal(batch)[:, 0], start, 5, 2)
        scores = jnp.where(seen, q @ some_k.mT, -1e30)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        decay = jnp.exp(top - new_top)
        total = total * decay + weights.sum(-1, keepdims=True)
        return (out * decay + weights @ some_v, new_top, total), None

    zeros = jnp.zeros_like(x[..., :1])
    (out, _, total), _ = lax.scan(step, (jnp.zeros_like(x), zeros - 1e30, zeros), jnp.array([0, 5]))
    return out / total


def divides_last(total_of=lambda weights: weights.sum(-1).transpose(0, 3, 1, 2), keep=lambda x: x):
    """With two groups of two heads, which are merged before the division."""

    def layer(w, batch, x):
        q, k, v = heads_of(w, x, 4)
        scores = jnp.einsum("bthgd,bshd->bhgts", q.reshape(*x.shape[:2], 2, 2, -1), k[:, :, :2])
        scores = jnp.where(causal(batch)[:, None], scores, -1e30)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        out = jnp.einsum("bhgts,bshd->bthgd", keep(weights), v[:, :, :2]).reshape(q.shape)
        return (out / total_of(weights).reshape(*q.shape[:3], 1)).reshape(x.shape)

    return layer


def earlier(batch):
    """The first token of a row sees nothing."""
    return keys(batch) & (distances(batch) > 0)


def with_where(w, batch, x):
    return attention(w, x, lambda s: s, lambda s: jax.nn.softmax(s, where=earlier(batch)))


def with_where_by_head(w, batch, x):
    """The first token sees nothing in one head, and itself in the other."""
    seen = keys(batch) & (distances(batch) >= jnp.arange(2)[None, :, None, None])
    return attention(w, x, lambda s: s, lambda s: jax.nn.softmax(s, where=seen))


def with_where_and_custom_rule(w, batch, x):
    with jax.softmax_custom_jvp(True):
        return with_where(w, batch, x)


def zeroed_by(factors):
    def layer(w, batch, x):
        def weigh(scores):
            return jax.nn.softmax(scores) * factors(w, batch)

        return attention(w, x, lambda s: jnp.where(earlier(batch), s, -1e9), weigh)

    return layer


SKIPPED = {
    "causal": h.causal_attention,
    "both ways": hidden_by(keys),
    "queries masked too": hidden_by(lambda b: keys(b) & keys(b).mT, np.finfo("float32").min),
    "window": hidden_by(lambda b: keys(b) & (abs(distances(b)) < 3)),
    "a window for each head": hidden_by(
        lambda b: causal(b) & (distances(b) < jnp.array([2, 6])[None, :, None, None])
    ),
    "added": lambda w, b, x: attention(w, x, lambda s: s + (1.0 - causal(b)) * -1e4),
    "capped": lambda w, b, x: attention(w, x, lambda s: jnp.where(causal(b), jnp.tanh(s), -1e9)),
    "learned bias": biased,
    "learned scale": lambda w, b, x: attention(
        w, x, lambda s: jnp.where(keys(b), s * w["bias"][None, :2, None, None] * w["a"][0, 0], -1e9)
    ),
    "softmax by hand": weighed_by(by_hand),
    "softmax with its custom rule": weighed_by(with_custom_rule),
    "dropout": weighed_by(dropped),
    "gated heads": lambda w, b, x: weighed_by(
        lambda s: jax.nn.softmax(s) * w["bias"][None, :2, None, None]
    )(w, b, x),
    "grouped": grouped,
    "keys first": keys_first,
    "one head": one_head,
    "jax's": of_jax,
    "divides last": divides_last(),
    "divides last, with dropout": divides_last(
        keep=lambda x: x * jax.random.bernoulli(KEY, 0.7, x.shape)
    ),
    "softmax with where": with_where,
    "where, by head": with_where_by_head,
    "softmax with where and its custom rule": with_where_and_custom_rule,
    "zeroed after the softmax": zeroed_by(lambda w, b: earlier(b)),
}
ON_THE_GRID = {
    "divides by another head's sum": divides_last(lambda x: x.sum(-1).transpose(0, 3, 2, 1)),
    "divides by a sum with no gradient": divides_last(
        lambda x: lax.stop_gradient(x.sum(-1)).transpose(0, 3, 1, 2)
    ),
    "sink": weighed_by(with_sink),
    "through logs": weighed_by(lambda s: jnp.exp(jax.nn.log_softmax(s))),
    "no softmax": lambda w, b, x: attention(w, x, lambda s: jnp.tanh(s) * causal(b), lambda s: s),
    "sink, with the mask added": lambda w, b, x: attention(
        w, x, lambda s: s + jnp.where(causal(b), 0, -1e9), with_sink
    ),
    "sigmoid": lambda w, b, x: attention(
        w, x, lambda s: s + jnp.where(causal(b), 0, -1e9), jax.nn.sigmoid
    ),
    "heads in rows": heads_in_rows,
    "in blocks": in_blocks,
}


@pytest.mark.parametrize("name", SKIPPED | ON_THE_GRID)
def test_attention_is_exact_under_any_padding(name):
    loss = h.around((SKIPPED | ON_THE_GRID)[name])
    h.assert_same(loss, map(h.batch_of, h.MASKS))
    assert h.left_padded(loss) == (set() if name in SKIPPED else {"dot_general"})


@pytest.mark.heavy
@pytest.mark.parametrize(
    "factors",
    [
        lambda w, b: keys(b),
        lambda w, b: earlier(b) + (w["a"][0, 0] - lax.stop_gradient(w["a"][0, 0])),
    ],
    ids=["not all zero", "a zero that has a gradient"],
)
def test_a_query_that_sees_nothing_must_be_zeroed(factors):
    batch = h.batch_of()
    step = h.packed_step(h.around(zeroed_by(factors)))
    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jax.block_until_ready(step(h.weights_of(), batch, h.layout_of(batch)))


@pytest.mark.parametrize("low", [-1e9, -jnp.inf])
def test_a_causal_model_needs_no_mask_for_padding_on_the_right(low):
    loss = h.around(hidden_by(lambda batch: causal(batch, padding=False), low))
    h.assert_same(loss, [h.batch_of("right"), h.batch_of("empty")])


@pytest.mark.heavy
def test_a_layout_may_hold_more_than_the_model_attends_to():
    everything = h.batch_of("left")["mask"] | h.batch_of("both")["mask"]
    layout = jaxpack.plan(everything)
    h.assert_same(h.language_model, [h.batch_of("left"), h.batch_of("both")], plan=lambda _: layout)


def long_batch(lengths, length=300):
    ids = np.random.default_rng(0).integers(0, h.VOCABULARY, (len(lengths), length), np.int32)
    return {"ids": ids, "mask": np.int32(np.arange(length) < np.c_[lengths])}


@pytest.mark.parametrize("name", ["causal", "both ways", "window", "dropout"])
def test_rows_that_span_several_tiles(name):
    batch = long_batch([300, 0, 7, 130, 64])
    h.assert_same(h.around(SKIPPED[name]), [batch], plan=lambda b: jaxpack.plan(b["mask"], align=8))


@pytest.mark.heavy
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere it runs as it is written")
def test_long_rows_with_no_padding_still_skip_the_hidden_pairs():
    batch = long_batch([300, 300])
    h.assert_same(h.language_model, [batch], plan=lambda b: jaxpack.plan(b["mask"]))
    assert not h.left_padded(h.language_model, batch, lambda b: jaxpack.plan(b["mask"]))


@pytest.mark.heavy
def test_the_pairs_that_a_mask_hides_are_skipped():
    batch = long_batch([1024, 8], 1024)
    flops = {
        name: h.report_of(h.around(SKIPPED[name]), batch, lambda b: jaxpack.plan(b["mask"]), 128)
        for name in ("both ways", "causal", "window")
    }
    whole, half, window = (report.flops_packed for report in flops.values())
    assert window < 0.7 * half
    assert half < 0.7 * whole
    assert whole < 0.7 * flops["both ways"].flops_padded


@pytest.mark.heavy
def test_the_queries_keys_and_values_may_be_the_arguments():
    batch = long_batch([200, 20, 50], 200)
    qkv = jax.random.normal(KEY, (3, 3, 200, 2, 16))

    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    layout = jaxpack.plan(batch["mask"])
    expected = attend(*qkv) * batch["mask"][..., None, None]
    h.assert_close(jaxpack.packed(attend, layout, argnums=(0, 1, 2))(*qkv), expected)
    assert not jaxpack.explain(attend, layout, argnums=(0, 1, 2))(*qkv).unpacked


@pytest.mark.heavy
def test_bfloat16_is_as_near_to_float32_as_the_padded_program():
    batch = h.batch_of()
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), h.weights_of())
    loss = h.around(SKIPPED["jax's"])
    exact = jax.grad(loss)(jax.tree.map(jnp.float32, narrow), batch)
    ours = h.packed_step(loss)(narrow, batch, h.layout_of(batch))[1]
    errors = [
        sum(float(jnp.abs(jnp.float32(found[name]) - exact[name]).sum()) for name in exact)
        for found in (ours, jax.jit(jax.grad(loss))(narrow, batch))
    ]
    assert errors[0] < 1.5 * errors[1]
