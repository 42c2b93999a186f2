import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.backends import normal
from tests.compilations import compilations

WIDTH = 12
PARAMS = {"embed": jnp.array(normal(0, 20, 8) / 3), "mix": jnp.array(normal(1, 8, 8) / 3)}
assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, atol=1e-5)
)


def rollouts(seed, rows=12):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 20, (rows, WIDTH))
    ids[:, :5] = ids[::4, :5].repeat(4, 0)[:rows]
    mask = np.arange(WIDTH) < rng.integers(6, WIDTH + 1, (rows, 1))
    scored = mask & (np.arange(WIDTH) >= 5)
    return {"ids": ids, "mask": mask, "scored": scored, "advantages": normal(seed, rows)}


def log_probs(params, batch):
    x = (params["embed"][batch["ids"]] @ params["mix"])[:, :, None]
    x = (x + jax.nn.dot_product_attention(x, x, x, is_causal=True))[:, :, 0]
    every = jax.nn.log_softmax(x[:, :-1] @ params["embed"].T)
    return (
        jnp.take_along_axis(every, batch["ids"][:, 1:, None], -1)[..., 0] * batch["scored"][:, 1:]
    )


def by_token(params, batch):
    return -(log_probs(params, batch) * batch["advantages"][:, None]).sum(), batch["scored"].sum()


def by_pair(params, batch):
    chosen, rejected = log_probs(params, batch).sum(1).reshape(-1, 2).T
    is_real = batch["mask"][::2].any(1)
    return -jax.nn.log_sigmoid(chosen - rejected).sum(where=is_real), is_real.sum()


@functools.cache
def without_padding(loss):
    return lambda params, batch, layout: jaxpack.packed(loss, layout, argnums=1)(params, batch)


def padded_step(loss, batch):
    return jax.jit(jax.value_and_grad(lambda x: jnp.divide(*loss(x, batch))))(PARAMS)


@pytest.mark.parametrize(
    ("loss", "is_shared", "groups"),
    [(by_token, False, None), (by_token, True, None), (by_pair, True, np.arange(12) // 2)],
)
def test_the_parts_give_the_padded_step(loss, is_shared, groups):
    batch = rollouts(0)
    options = {"input_ids": batch["ids"] if is_shared else None, "groups": groups}
    parts = jaxpack.plan_micro_batches(batch["mask"], capacity=24, **options)
    assert len(parts) > 2
    got = jaxpack.accumulate(without_padding(loss), parts)(PARAMS, batch)
    assert_close(got, padded_step(loss, batch))


@pytest.mark.parametrize(("rows", "ranks"), [(12, 2), (5, 6)])
def test_the_ranks_add_up_to_the_padded_step(rows, ranks):
    batch = rollouts(0, rows)
    options = {"capacity": 24, "input_ids": batch["ids"], "num_ranks": ranks}
    shares = [jaxpack.plan_micro_batches(batch["mask"], rank=x, **options) for x in range(ranks)]
    got = [jaxpack.accumulate(without_padding(by_token), x)(PARAMS, batch) for x in shares]
    assert_close(jax.tree.map(lambda *x: sum(x), *got), padded_step(by_token, batch))


def summed(weight, batch, layout):
    tokens = jaxpack.unpack(jaxpack.pack(batch["x"], layout, check=False), layout)
    return (weight * tokens).astype(jnp.float32).sum(), layout.seqlens.sum()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hundred_updates_compile_at_most_four_times(is_shared):
    rng = np.random.default_rng(0)
    traces = []

    def loss(*arguments):
        traces.append(None)
        return summed(*arguments)

    counts = set()
    for update in range(100):
        ids = rng.integers(1, 1000, (64, 256))
        ids[:, :16] = ids[::8, :16].repeat(8, 0)
        mask = np.arange(256) < 17 + rng.lognormal(2.5 + update / 50, 0.9, (64, 1))
        with compilations() as compiled:
            parts = jaxpack.plan_micro_batches(
                mask, capacity=768, input_ids=ids if is_shared else None
            )
            mean, _ = jaxpack.accumulate(loss, parts)(1.0, {"x": ids})
        assert not compiled or len(traces) not in {traced for traced, _ in counts}
        counts.add((len(traces), len(parts)))
        np.testing.assert_allclose(mean, ids[mask].mean(), rtol=1e-5)
    assert len(traces) <= 4 < len(counts)


def test_half_precision_is_added_up_in_float32():
    x = np.ones((600, 1), jnp.bfloat16)
    parts = jaxpack.plan_micro_batches(x, capacity=1)
    loss, gradient = jaxpack.accumulate(summed, parts)(jnp.bfloat16(2), {"x": x})
    assert (loss, loss.dtype, gradient, gradient.dtype) == (2, jnp.float32, 1, jnp.bfloat16)


def test_a_sum_past_float16_does_not_overflow():
    x = np.full((2, 64), 4096, np.float16)
    parts = jaxpack.plan_micro_batches(x > 0, capacity=64)
    assert jaxpack.accumulate(summed, parts)(jnp.float16(1), {"x": x}) == (4096, 4096)


def test_float64_stays():
    x = np.full((2, 1), 1 + 1e-12)
    with jax.enable_x64(True):
        parts = jaxpack.plan_micro_batches(x > 0, capacity=1)
        got = jaxpack.accumulate(lambda w, x, _: ((w * x).sum(), (x > 0).sum()), parts)(1.0, x)
    assert list(map(float, got)) == [1 + 1e-12] * 2


def test_a_batch_with_nothing_to_count_gives_zeros():
    x = np.ones((3, 2), np.float32)
    parts = jaxpack.plan_micro_batches(0 * x, capacity=4)
    assert jaxpack.accumulate(summed, parts)(1.0, {"x": x}) == (0, 0)


def test_each_row_keeps_its_random_key():
    def loss(weight, batch, _):
        noise = jax.vmap(jax.random.normal)(batch["keys"])
        return weight * noise.sum(where=batch["mask"][:, 0]), batch["mask"].sum()

    batch = {"keys": jax.random.split(jax.random.key(0), 3), "mask": np.ones((3, 1), bool)}
    parts = jaxpack.plan_micro_batches(batch["mask"], capacity=2)
    assert_close(jaxpack.accumulate(loss, parts)(1.0, batch)[1], loss(1.0, batch, None)[0] / 3)


def test_further_arguments_arrive_whole_and_may_change():
    def loss(weight, x, _, frozen, step):
        return (weight * frozen["scale"].sum() * step * x).sum(), x.sum()

    x = np.ones((3, 2), np.float32)
    update = jaxpack.accumulate(loss, jaxpack.plan_micro_batches(x, capacity=2))
    assert [update(2.0, x, {"scale": np.ones(5)}, step) for step in (1, 3)] == [(10, 5), (30, 15)]


def test_an_nnx_model_with_dropout_takes_its_key_from_the_batch():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Sequential(nnx.Linear(2, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    structure, params, others = nnx.split(model, nnx.Param, ...)

    def loss(params, batch, _, others):
        out = nnx.merge(structure, params, others)(batch["x"], rngs=nnx.Rngs(batch["keys"][0]))
        return out.sum(where=batch["x"][:, :1] > 0), batch["x"][:, 0].sum()

    x = np.ones((3, 2), np.float32)
    update = jaxpack.accumulate(loss, jaxpack.plan_micro_batches(x, capacity=2))
    keys = (jax.random.split(jax.random.key(seed), 3) for seed in (0, 0, 1))
    first, again, second = (update(params, {"x": x, "keys": k}, others)[0] for k in keys)
    assert first == again != second


def by_sequence_unguarded(weight, x, _):
    return jnp.where(x.any(1), (weight * x).sum(1) / x.sum(1), 0).sum(), x.any(1).sum()


@pytest.mark.parametrize(
    ("loss", "kind", "message"),
    [
        (lambda w, x, _: ((w * x).sum(), len(x)), ValueError, "the count 4 for a part whose"),
        (lambda w, x, _: ((w * x).sum() + w**2, x.sum()), ValueError, "the loss 9 and"),
        (lambda w, x, _: ((w * x).sum(), jnp.maximum(x.sum(), 1)), ValueError, "the count 1 for"),
        (lambda w, x, _: ((w * x).sum() / x.sum(), x.sum()), ValueError, "the loss nan and"),
        (by_sequence_unguarded, ValueError, "gradients that are not finite"),
        (lambda w, x, _: (w * x).mean(), TypeError, "two scalars"),
        (lambda w, x, _: (w * x, x), TypeError, "two scalars"),
        (lambda w, x, _: ((w * x).sum(), {"count": 1}), TypeError, "two scalars"),
    ],
)
def test_a_loss_that_depends_on_the_cut_is_refused(loss, kind, message):
    x = np.ones((3, 2), np.float32)
    step = jaxpack.accumulate(loss, jaxpack.plan_micro_batches(x, capacity=4))
    for _ in range(2):
        with pytest.raises(kind, match=message):
            step(3.0, x)


def test_parts_must_be_a_plan():
    with pytest.raises(TypeError, match=r"must come from jaxpack\.plan_micro_batches"):
        jaxpack.accumulate(summed, [])
