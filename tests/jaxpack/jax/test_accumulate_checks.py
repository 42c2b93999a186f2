"""`accumulate` refuses a loss that couples rows, and no loss that does not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack._jax.accumulation import trials
from tests.backends import normal
from tests.jaxpack.jax.test_accumulate import (
    assert_close,
    by_pair,
    by_token,
    rollouts,
    without_padding,
)

PARAMS = {
    "embed": jnp.array(normal(0, 20, 32) / 2),
    "mix": jnp.array(normal(1, 32, 32) / 4),
    "router": jnp.array(normal(2, 32, 4)),
    "weight": jnp.zeros(()),
}
BATCH = rollouts(0) | {"keys": jax.random.split(jax.random.key(0), 12)}
PAIRS = np.arange(12) // 2
pytestmark = pytest.mark.filterwarnings("ignore:accumulate has been compiled")
refused = functools.partial(pytest.raises, ValueError, match="couples the rows")


def hidden(params, batch):
    return jnp.tanh(params["embed"][batch["ids"]] @ params["mix"])


def scores(params, x, ids):
    every = jax.nn.log_softmax((x @ params["embed"].T).astype(jnp.float32))
    return -jnp.take_along_axis(every, ids[..., None], -1)[..., 0]


def by_row(params, batch):
    return (scores(params, hidden(params, batch), batch["ids"]) * batch["mask"]).sum(1)


def plus(term, weight=1.0):
    def loss(params, batch, _=None, given=weight):
        total = by_row(params, batch).sum() + given * term(params, batch)
        return total, batch["mask"].sum()

    return loss


def balance(params, batch):
    probs = jax.nn.softmax((hidden(params, batch) @ params["router"]).astype(jnp.float32))
    both = jnp.stack([probs, jax.nn.one_hot(probs.argmax(-1), 4)], -1)
    count = batch["mask"].sum()
    means = (both * batch["mask"][..., None, None]).sum((0, 1)) / jnp.maximum(count, 1)
    return 4 * means.prod(-1).sum() * count


def negatives(params, batch):
    is_row = batch["mask"].any(1)
    pooled = (hidden(params, batch) * batch["mask"][..., None]).mean(1)
    logits = jnp.where(is_row, pooled @ pooled.T, -1e9)
    return -(jnp.diag(jax.nn.log_softmax(logits)) * is_row).sum()


def preference(split):
    def term(params, batch):
        chosen, rejected = split(by_row(params, batch))
        return jax.nn.softplus(0.1 * (chosen - rejected)).sum(where=split(batch["mask"].any(1))[0])

    return term


def by_place(params, batch):
    return (by_row(params, batch) * jnp.arange(len(batch["ids"]))).sum()


def with_dropout(term):
    def dropped(params, batch):
        is_kept = jax.random.bernoulli(batch["keys"][0], 0.5, batch["ids"].shape)
        return term(params, batch) + (hidden(params, batch)[..., 0] * is_kept * batch["mask"]).sum()

    return dropped


def only_in_gradients(params, batch):
    found = balance(params, batch)
    return found - jax.lax.stop_gradient(found)


halves = preference(lambda x: jnp.split(x, 2))
neighbours = preference(lambda x: x.reshape(-1, 2).T)


def update(loss, capacity=36, params=PARAMS, batch=BATCH, constants=(), **options):
    parts = jaxpack.plan_micro_batches(batch["mask"], capacity=capacity, **options)
    return jaxpack.accumulate(loss, parts)(params, batch, *constants)


def whole(loss, params=PARAMS, batch=BATCH):
    return jax.jit(jax.value_and_grad(lambda x: jnp.divide(*loss(x, batch))))(params)


@pytest.mark.parametrize(
    "capacity", [12, *(pytest.param(x, marks=pytest.mark.slow) for x in (36, 144))]
)
@pytest.mark.parametrize("term", [balance, negatives, halves, neighbours, by_place])
def test_a_small_term_that_couples_rows_is_refused(term, capacity):
    with refused():
        update(plus(term, 0.01), capacity)


@pytest.mark.parametrize("term", [balance, halves, by_place])
def test_groups_may_not_meet_each_other(term):
    with refused():
        update(plus(term, 0.01), 24, groups=PAIRS)


@pytest.mark.heavy
@pytest.mark.parametrize("input_ids", [None, BATCH["ids"]], ids=["apart", "shared"])
def test_coupling_is_refused_through_packed(input_ids):
    with refused():
        update(without_padding(plus(balance, 0.01)), input_ids=input_ids)


def test_coupling_is_refused_in_bfloat16():
    with refused():
        update(plus(balance, 0.01), params=jax.tree.map(jnp.bfloat16, PARAMS))


def test_coupling_is_refused_beside_dropout():
    with refused():
        update(plus(with_dropout(balance), 0.01))


def test_coupling_in_the_gradients_alone_is_refused():
    loss = plus(only_in_gradients)
    update(loss, constants=[0.0])
    with refused():
        update(loss, constants=[0.01])


@pytest.mark.heavy
def test_a_term_is_refused_in_the_step_in_which_it_begins():
    def loss(params, batch, _, step):
        return plus(balance, jnp.where(step > 5, 0.01, 0))(params, batch)

    expected = whole(plus(balance, 0))
    for step in range(1, 6):
        assert_close(update(loss, constants=[step]), expected)
    with refused():
        update(loss, constants=[6])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (only_in_gradients, "other gradients"),
        (by_place, "couples the rows"),
        (lambda params, batch: by_row(params, batch)[-1], "couples the rows"),
        (lambda params, batch: hidden(params, batch).sum(), "rows are all empty"),
        (lambda params, _: (params["mix"] ** 2).sum(), "rows are all empty"),
    ],
    ids=["gradients", "place", "last row", "no mask", "weight decay"],
)
def test_other_terms_that_begin_later_are_refused_too(term, message):
    def loss(params, batch, _, step):
        return plus(term, jnp.where(step > 2, 0.01, 0))(params, batch)

    for step in (1, 2):
        update(loss, constants=[step])
    with pytest.raises(ValueError, match=message):
        update(loss, constants=[3])


def with_one_flag(row):
    return rollouts(0, 40) | {"flags": np.arange(40) == row}


def flagged(params, batch, _):
    """Only a row with a flag meets the others."""
    found = by_row(params, batch)
    return found.sum() + (batch["flags"] * found.sum() / 100).sum(), batch["mask"].sum()


@pytest.mark.parametrize("row", [0, 17, 39])
def test_one_row_that_meets_others_is_refused_in_any_step(row):
    update(flagged, batch=with_one_flag(-1))
    with refused():
        update(flagged, batch=with_one_flag(row))


@pytest.mark.parametrize("row", [0, 17, 39])
def test_the_first_update_tries_every_row_of_a_ported_loss(row):
    def loss(weight, batch, layout):
        lengths = layout.seqlens * weight
        return lengths.sum() + (batch["flags"] * lengths.sum() / 100).sum(), layout.seqlens.sum()

    with refused():
        update(loss, params=1.0, batch=with_one_flag(row))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (by_token, {"input_ids": BATCH["ids"]}),
        (by_pair, {"groups": PAIRS}),
        (plus(with_dropout(lambda *_: 0)), {}),
    ],
    ids=["shared", "pairs", "dropout"],
)
def test_a_loss_whose_rows_stay_apart_runs_on_no_sample(loss, options, monkeypatch):
    monkeypatch.setattr(trials, "Sample", lambda *_: pytest.fail("a sample ran"))
    update(without_padding(loss), **options)


@pytest.mark.parametrize("size", [lambda x: x.batch, lambda x: len(x.seqlens)])
def test_a_loss_that_divides_by_a_size_of_the_layout_is_refused(size):
    def loss(params, batch, layout):
        return by_row(params, batch).sum() / size(layout), batch["mask"].sum()

    with pytest.raises(ValueError, match="depends on the size"):
        update(loss)


def test_a_term_whose_weight_is_a_parameter_of_zero_is_refused_at_once():
    with refused():
        update(plus(lambda params, batch: params["weight"] * balance(params, batch)), 12)


def test_a_count_that_couples_rows_is_refused():
    with refused():
        update(lambda params, batch, _: (by_row(params, batch).sum(), batch["mask"].sum(1).max()))


@pytest.mark.heavy
def test_every_rank_refuses_in_the_same_words_even_an_idle_one():
    loss = plus(balance, 0.01)
    messages = set()
    for rank in range(13):
        with refused() as error:
            update(loss, num_ranks=13, rank=rank)
        messages.add(str(error.value))
    assert len(messages) == 1


def test_a_loss_that_divides_by_the_number_of_rows_is_refused():
    with pytest.raises(ValueError, match="depends on the size"):
        update(lambda params, batch, _: (by_row(params, batch).mean(), batch["mask"].sum()))


@pytest.mark.heavy
def test_a_callers_jit_is_no_way_around_the_check():
    parts = jaxpack.plan_micro_batches(BATCH["mask"], capacity=72)
    right = plus(lambda *_: 0)
    assert_close(jax.jit(jaxpack.accumulate(right, parts))(PARAMS, BATCH), whole(right))
    with pytest.raises(jax.errors.JaxRuntimeError, match="couples the rows"):
        jax.block_until_ready(jax.jit(jaxpack.accumulate(plus(balance), parts))(PARAMS, BATCH))
        jax.effects_barrier()


def mean_times_count(params, batch, _=None):
    count = batch["mask"].sum()
    return by_row(params, batch).sum() / (count + 1e-6) * count, count


def over_the_count(params, batch, _=None):
    count = batch["mask"].sum()
    return (by_row(params, batch) / jnp.maximum(count, 1)).sum() * count, count


def balance_by_row(params, batch):
    rows = {name: batch[name][:, None] for name in ("ids", "mask")}
    return jax.vmap(balance, (None, 0))(params, rows).sum()


def in_chunks_of_eight(params, batch):
    return (by_row(params, batch).reshape(-1, 8) ** 2).sum() / 1000


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (mean_times_count, {}),
        (over_the_count, {}),
        (plus(balance_by_row), {"capacity": 12}),
        (plus(neighbours), {"groups": PAIRS, "capacity": 24}),
        (plus(lambda *_: 0), {"groups": [0, 0, 0, 1, 2, 2, 3, 4, 4, 4, 5, 5]}),
    ],
)
def test_a_right_loss_gives_the_whole_batchs_step(loss, options):
    assert_close(update(loss, **options), whole(loss))


@pytest.mark.heavy
def test_a_loss_may_need_as_many_rows_as_a_micro_batch_has():
    batch = rollouts(0, 16)
    loss = plus(in_chunks_of_eight)
    assert_close(update(loss, batch=batch), whole(loss, batch=batch))


def test_advantages_that_cancel_in_each_group_are_no_coupling():
    def loss(params, batch, _):
        found = by_row(params, batch)
        ratios = jnp.exp(found - jax.lax.stop_gradient(found))
        return (ratios * batch["advantages"]).sum(), batch["mask"].any(1).sum()

    for seed in range(10):
        advantages = np.asarray(jax.nn.standardize(normal(seed, 3, 4))).ravel()
        batch = rollouts(seed) | {"advantages": advantages}
        assert abs(update(loss, 48, batch=batch, groups=np.arange(12) // 4)[0]) < 1e-6


def ported(params, batch, layout, rate=0.0):
    """A reward model whose deep attention amplifies rounding, written for the packed buffer."""
    segments = getattr(layout, "branches", None) or layout.segment_ids
    x = params["embed"][jaxpack.pack(batch["ids"], layout)]

    def layer(x, key):
        heads = (x @ params["mix"]).reshape(-1, 2, 16)
        found = jaxpack.segment_attention(heads, heads, heads, segments, causal=True)
        found *= jax.random.bernoulli(key, 1 - rate, found.shape) if rate else 1
        return jnp.tanh(x + found.reshape(x.shape)), None

    x, _ = jax.lax.scan(layer, x, jax.random.split(batch["keys"][0], 4))
    if isinstance(layout, jaxpack.SharedLayout):
        pooled = jaxpack.unpack(x, layout).sum(1)
    else:
        pooled = jaxpack.segment_pool(x, segments, num_segments=layout.batch)
        pooled += x[layout.cu_seqlens[1:] - 1]
    is_row = layout.seqlens > 0
    return (pooled.astype(jnp.float32) ** 2).sum(where=is_row[:, None]), is_row.sum()


def long_rollouts(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 20, (12, 200))
    ids[:, :30] = ids[::4, :30].repeat(4, 0)
    return BATCH | {"ids": ids, "mask": np.arange(200) < rng.integers(40, 200, (12, 1))}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dtype", "rate", "is_shared"),
    [
        (jnp.float32, 0.5, False),
        pytest.param(jnp.bfloat16, 0.0, False, marks=pytest.mark.slow),
        pytest.param(jnp.bfloat16, 0.0, True, marks=pytest.mark.slow),
    ],
)
def test_rounding_and_dropout_in_a_ported_loss_are_no_coupling(dtype, rate, is_shared):
    loss = functools.partial(ported, rate=rate)
    params = jax.tree.map(dtype, PARAMS)
    for seed in range(5):
        batch = long_rollouts(seed)
        ids = batch["ids"] if is_shared else None
        found, _ = update(loss, 512, params, batch, input_ids=ids)
        (part,) = jaxpack.plan_micro_batches(batch["mask"], capacity=2400, input_ids=ids)
        if not seed:
            expected = jnp.divide(*jax.jit(loss)(params, part.take(batch), part.layout))
            np.testing.assert_allclose(found, expected, rtol=0.3 if rate else 0.02)


def routed(params, batch, layout, weight, is_repeated=False):
    """Rounding in its attention depends on a row's neighbours, and may change a token's expert."""
    x = params["embed"][jaxpack.pack(batch["ids"], layout)]
    heads = (x @ params["mix"]).reshape(-1, 2, 16)
    found = jaxpack.segment_attention(heads, heads, heads, layout.segment_ids, causal=True)
    logits = ((x + found.reshape(x.shape)) @ params["router"]).astype(jnp.float32)
    is_token = layout.segment_ids > 0
    count = is_token.sum()
    advantages = batch["advantages"][layout.segment_ids - 1]
    if is_repeated:
        advantages = batch["advantages"].repeat(layout.seqlens, total_repeat_length=len(x))
    total = ((logits.max(-1) + logits.argmax(-1)) * advantages).sum(where=is_token)
    loads = jax.nn.softmax(logits).sum(0, where=is_token[:, None])
    return total + weight * (loads**2).sum() / jnp.maximum(count, 1), count


@pytest.mark.heavy
@pytest.mark.parametrize("is_repeated", [False, True])
def test_rounding_that_depends_on_neighbours_is_told_from_a_small_term(is_repeated):
    loss = functools.partial(routed, is_repeated=is_repeated)
    params = jax.tree.map(jnp.bfloat16, PARAMS)
    for seed in range(40):
        update(loss, 1024, params, long_rollouts(seed), [0.0])
    if not is_repeated:
        with refused():
            update(loss, 1024, params, long_rollouts(0), [0.1])


@pytest.mark.heavy
def test_attention_across_the_rows_of_a_buffer_is_refused():
    def loss(params, batch, layout):
        x = params["embed"][jaxpack.pack(batch["ids"], layout)][:, None]
        is_token = layout.segment_ids > 0
        found = jaxpack.segment_attention(x, x, x, is_token.astype(jnp.int32), causal=True)
        return (found[:, 0, 0] ** 2).sum(where=is_token), is_token.sum()

    with refused():
        update(loss)


def test_a_sum_in_bfloat16_is_no_coupling():
    def loss(params, batch, _):
        total = by_row(params, batch).astype(jnp.bfloat16).sum()
        return total.astype(jnp.float32), batch["mask"].sum()

    for seed in range(5):
        batch = rollouts(seed)
        expected = by_row(PARAMS, batch).sum() / batch["mask"].sum()
        np.testing.assert_allclose(update(loss, batch=batch)[0], expected, rtol=0.01)
