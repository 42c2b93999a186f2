import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack._core.micro_batches import Cut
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


@pytest.mark.heavy
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hundred_updates_compile_at_most_four_times(is_shared):
    rng = np.random.default_rng(0)
    traces = []

    def loss(weight, batch, layout):
        is_compiled = not jax.export.is_symbolic_dim(layout.batch)
        traces.extend([None] * is_compiled)
        return summed(weight, batch, layout)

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


@pytest.mark.heavy
def test_half_precision_is_added_up_in_float32():
    x = np.ones((600, 1), jnp.bfloat16)
    parts = jaxpack.plan_micro_batches(x, capacity=1)
    loss, gradient = jaxpack.accumulate(summed, parts)(jnp.bfloat16(2), {"x": x})
    assert (loss, loss.dtype, gradient, gradient.dtype) == (2, jnp.float32, 1, jnp.bfloat16)


def test_a_sum_past_float16_does_not_overflow():
    x = np.full((2, 64), 4096, np.float16)
    parts = jaxpack.plan_micro_batches(x > 0, capacity=64)
    assert jaxpack.accumulate(summed, parts)(jnp.float16(1), {"x": x}) == (4096, 4096)


def test_an_update_can_be_differentiated():
    x = np.ones((3, 2), np.float32)
    parts = jaxpack.plan_micro_batches(x, capacity=4)
    update = jaxpack.accumulate(lambda w, x, _: ((w**3 * x).sum(), x.sum()), parts)
    assert jax.jacrev(update)(2.0, x) == (12, 12)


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
        (lambda w, x, _: ((w * x).sum(), len(x)), ValueError, "the count 4 for a micro-batch"),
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


def test_a_term_of_no_row_is_refused_while_its_value_is_still_zero():
    x = np.ones((3, 2), np.float32)
    parts = jaxpack.plan_micro_batches(x, capacity=4)
    with pytest.raises(ValueError, match="a gradient for a micro-batch whose rows are all empty"):
        jaxpack.accumulate(lambda w, x, _: ((w * x).sum() + w, x.sum()), parts)(0.0, x)


def added_over_ranks(loss, batch, ranks, params=PARAMS, **options):
    plan = functools.partial(jaxpack.plan_micro_batches, batch["mask"], capacity=24)
    shares = (plan(num_ranks=ranks, rank=rank) for rank in range(ranks))
    found = [jaxpack.accumulate(loss, parts, **options)(params, batch) for parts in shares]
    return jax.tree.map(lambda *x: sum(x), *found)


def weighted(params, batch):
    found = log_probs(params, batch)
    weights = jax.nn.sigmoid(found + 3) * batch["scored"][:, 1:]
    return -(found * weights).sum(), weights.sum()


def weighted_by_constants(params, batch):
    total, count = weighted(params, batch)
    return total, jax.lax.stop_gradient(count)


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loss", [weighted, weighted_by_constants])
def test_a_count_may_depend_on_the_weights(loss, ranks):
    batch = rollouts(0)
    assert_close(added_over_ranks(without_padding(loss), batch, ranks), padded_step(loss, batch))


def with_metrics(params, batch):
    found = log_probs(params, batch)
    likely = (found > -3) & batch["scored"][:, 1:]
    metrics = {
        "likely": likely.sum(),
        "by_column": found.sum(0),
        "rows": batch["mask"].any(1).sum(),
    }
    return by_token(params, batch), metrics


@pytest.mark.parametrize("ranks", [1, 2])
def test_aux_is_added_up(ranks):
    batch = rollouts(0)
    (loss, aux), gradients = added_over_ranks(
        without_padding(with_metrics), batch, ranks, has_aux=True
    )
    assert_close((loss, gradients), padded_step(by_token, batch))
    assert_close(aux, jax.jit(with_metrics)(PARAMS, batch)[1])
    assert aux["likely"].dtype == jnp.int32


def test_narrow_aux_does_not_saturate():
    def loss(weight, x, _):
        return ((weight * x).sum(), x.sum()), (x.sum(), x.any(), x.sum().astype(jnp.int8))

    x = np.ones((300, 1), jnp.bfloat16)
    update = jaxpack.accumulate(loss, jaxpack.plan_micro_batches(x, capacity=1), has_aux=True)
    assert update(1.0, x)[0][1] == (300, 300, 300)


@pytest.mark.parametrize(
    ("loss", "kind", "message"),
    [
        (lambda w, x, _: ((w * x).sum(), x.sum()), TypeError, r"Return \(\(sum, count\), aux"),
        (lambda w, x, _: (((w * x).sum(), x.sum()), x), ValueError, "an entry for each row"),
    ],
)
def test_bad_aux(loss, kind, message):
    x = np.ones((3, 2), np.float32)
    with pytest.raises(kind, match=message):
        jaxpack.accumulate(loss, jaxpack.plan_micro_batches(x, capacity=4), has_aux=True)(1.0, x)


@pytest.mark.heavy
def test_float8_state_is_that_of_the_whole_batch():
    linen = pytest.importorskip("flax.linen")
    layer = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    mask = rollouts(0)["mask"]
    batch = {"x": normal(0, 12, WIDTH, 4) * mask[..., None], "mask": mask}

    def loss(variables, batch, _=None):
        found = layer.apply(variables, batch["x"])
        return (jnp.square(found).sum(-1) * batch["mask"]).sum(), batch["mask"].sum()

    variables = layer.init(jax.random.key(0), batch["x"])
    step = jax.jit(jax.value_and_grad(lambda x: jnp.divide(*loss(x, batch))))
    for _ in range(3):
        expected = step(variables)
        assert_close(added_over_ranks(loss, batch, 1, variables), expected)
        variables = expected[1] | {"params": variables["params"]}
    with pytest.raises(ValueError, match="Plan with one rank"):
        added_over_ranks(loss, batch, 2, variables)

    def renamed(variables, batch, _):
        return loss(dict(zip(sorted(expected[1]), variables, strict=True)), batch)

    with pytest.raises(ValueError, match="must lie under the key"):
        added_over_ranks(renamed, batch, 1, [variables[key] for key in sorted(variables)])


def by_pad_id(params, batch):
    ids = batch["labels"]
    is_scored = (batch["ids"][:, :-1] != 19) & (ids != 19)
    every = jax.nn.log_softmax(params["embed"][batch["ids"][:, :-1]] @ params["embed"].T)
    return jnp.take_along_axis(every, ids[..., None], -1)[..., 0].sum(
        where=is_scored
    ), is_scored.sum()


@pytest.mark.parametrize("padding", ["right", "left", "holes"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_mask_may_come_from_any_pad_id(padding, ranks):
    batch = rollouts(0)
    mask = {
        "right": batch["mask"],
        "left": batch["mask"][:, ::-1],
        "holes": np.broadcast_to(np.arange(WIDTH) // 3 != 1, (12, WIDTH)),
    }[padding]
    ids = np.where(mask, batch["ids"] % 19, 19)
    batch = {"ids": jnp.array(ids), "labels": ids[:, 1:], "mask": mask}
    found = added_over_ranks(without_padding(by_pad_id), batch, ranks)
    assert_close(found, padded_step(by_pad_id, batch))


@pytest.mark.parametrize("loss", [without_padding(by_token), None], ids=["packed", "ported"])
def test_a_rank_plans_and_runs_no_more_among_many(loss, monkeypatch):
    def ported(params, batch, layout):
        scored = jaxpack.pack(batch["scored"], layout)
        return (params["mix"].sum() * scored).sum(), scored.sum()

    made = []
    part_of = Cut.part_of
    monkeypatch.setattr(Cut, "part_of", lambda *given: made.append(None) or part_of(*given))
    counts = []
    for ranks in (1, 1, 64):
        batch = jax.tree.map(lambda x, ranks=ranks: np.concatenate([x] * ranks), rollouts(0))
        parts = jaxpack.plan_micro_batches(batch["mask"], capacity=24, num_ranks=ranks)
        made.clear()
        jaxpack.accumulate(loss or ported, parts)(PARAMS, batch)
        counts.append(len(made))
    assert counts[1] == counts[2]


class Trainer:
    def __init__(self):
        self.scale = jnp.ones((1, 2))
        self.traces = 0

    def loss(self, weight, x, layout):
        self.traces += 1
        return jaxpack.packed(self.padded, layout, argnums=1)(weight, x)

    __call__ = loss

    def padded(self, weight, x):
        return (weight * x * self.scale).sum(), x.sum()


@pytest.mark.heavy
@pytest.mark.parametrize("function_of", [lambda x: x, lambda x: x.loss], ids=["object", "method"])
def test_a_function_compiles_once_and_is_not_kept_alive(function_of):
    x = np.ones((3, 2), np.float32)
    parts = jaxpack.plan_micro_batches(x, capacity=4)
    trainer = Trainer()
    jaxpack.accumulate(function_of(trainer), parts)(1.0, x)
    traces = trainer.traces
    update = jaxpack.accumulate(function_of(trainer), parts)
    assert update(1.0, x) == (1, 1)
    assert trainer.traces == traces
    watched = weakref.ref(trainer), weakref.ref(trainer.scale)
    del trainer, update
    for _ in range(3):
        gc.collect()
    assert [ref() for ref in watched] == [None, None]


def test_parts_must_be_a_plan():
    with pytest.raises(TypeError, match=r"must come from jaxpack\.plan_micro_batches"):
        jaxpack.accumulate(summed, [])
