"""`packed` on a batch that is split over eight devices."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_calls, test_kernels, test_layers
from tests.parallel import meshes
from tests.parallel.meshes import axis_types, mesh_of, within

pytestmark = meshes.on_eight

ROWS = 16
LENGTH = 48
WIDTH = 64
# The first device's rows hold a third of the tokens.
LENGTHS = [48, 48, 0, 0, 3, 20, 7, 1, 30, 9, 0, 14, 25, 40, 2, 33]
MASK = np.int32(np.arange(LENGTH) < np.c_[LENGTHS])
IDS = np.int32(np.random.default_rng(0).integers(0, 13, MASK.shape) * (np.arange(LENGTH) > 20))
BATCH = {"ids": IDS, "mask": MASK}
W = jax.tree.map(lambda x: x / 4, h.weights_of(WIDTH, LENGTH))


def embedded(w, batch):
    is_typed = jax.typeof(batch["ids"]).sharding.mesh.explicit_axes
    return w["embed"].at[batch["ids"]].get(out_sharding=P("rows") if is_typed else None) @ w["a"]


def both_ways(w, batch, x):
    return h.attention(w, x, lambda s: s + jnp.where(batch["mask"][:, None, None] != 0, 0, -1e9))


LAYERS = {
    "causal": h.causal_attention,
    "both ways": both_ways,
    "scan under remat": test_calls.scanned(jax.checkpoint),
    "sums": lambda w, b, x: x.cumsum(1) @ w["q"],
    "kernel": test_kernels.layer_of(test_kernels.declared),
    "no rule": lambda w, b, x: x + test_layers.counted_up(jax.lax.stop_gradient(x)),
}


def model(layer):
    def loss(w, batch):
        x = layer(w, batch, embedded(w, batch))
        logits = jax.nn.log_softmax(x @ w["head"])[:, :-1]
        picked = (logits * jax.nn.one_hot(batch["ids"][:, 1:], 13)).sum(-1)
        return (picked * batch["mask"][:, 1:]).sum() / batch["mask"].sum(), x * h.on_tokens(batch)

    return loss


def step_of(loss):
    def step(w, batch, layout):
        return jax.value_and_grad(jaxpack.packed(loss, layout, argnums=1), has_aux=True)(w, batch)

    return jax.jit(step)


def on_mesh(mesh, layout, specs=None):
    w = {k: jax.device_put(x, NamedSharding(mesh, (specs or {}).get(k, P()))) for k, x in W.items()}
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("rows")))
    return w, batch, jax.device_put(layout, NamedSharding(mesh, P()))


def expected_of(loss):
    return jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(W, BATCH))


def gathered_floats(compiled):
    shapes = re.findall(r"= \(?f32\[([\d,]*)\][^=]* all-gather(?:-start)?\(", compiled.as_text())
    return max((math.prod(map(int, filter(None, x.split(",")))) for x in shapes), default=0)


@axis_types
@pytest.mark.parametrize("name", LAYERS)
def test_the_work_is_split_evenly_and_no_activations_are_gathered(kind, name):
    loss = model(LAYERS[name])
    expected = expected_of(loss)
    layout = jaxpack.plan(MASK, capacity=300)
    alone = step_of(loss).lower(W, BATCH, layout).compile()
    mesh = mesh_of(kind, rows=8)
    with within(mesh):
        given = on_mesh(mesh, layout)
        compiled = step_of(loss).lower(*given).compile()
        h.assert_close(jax.device_get(compiled(*given)), expected)
    assert gathered_floats(compiled) <= ROWS * LENGTH
    assert meshes.operations(compiled) < 0.3 * meshes.operations(alone)


def test_no_mask_goes_round_a_ring():
    mesh = mesh_of(AxisType.Auto, rows=8)
    with within(mesh):
        given = on_mesh(mesh, jaxpack.plan(MASK, capacity=304))
        text = step_of(model(h.causal_attention)).lower(*given).compile().as_text()
    moved = re.findall(r"= \(?\w+\[([\d,]*)\][^=]* (?:collective-permute|all-gather)", text)
    assert moved
    assert [
        shape for shape in moved if re.fullmatch(rf"(\d+,)+{LENGTH},{LENGTH}|38,.*{LENGTH}", shape)
    ] == []


@axis_types
def test_a_mask_and_a_bias_that_are_given_whole(kind):
    def layer(w, batch, x):
        bias = w["positions"][:, :LENGTH][None, None]
        return h.attention(w, x, lambda s: jnp.where(batch["pairs"][:, None], s + bias, -1e9))

    pairs = np.tri(LENGTH, dtype=bool) & (MASK[:, None] != 0)
    loss = model(layer)
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(W, BATCH | {"pairs": pairs})
    mesh = mesh_of(kind, rows=8)
    with within(mesh):
        w, batch, layout = on_mesh(mesh, jaxpack.plan(MASK))
        batch["pairs"] = jax.device_put(pairs, NamedSharding(mesh, P("rows")))
        compiled = step_of(loss).lower(w, batch, layout).compile()
        got = compiled(w, batch, layout)
    h.assert_close(*jax.device_get((got, expected)))
    moved = re.findall(
        r"= \(?(pred|u8)\[[\d,]*,(\d+)\][^=]* collective-permute", compiled.as_text()
    )
    assert set(moved) == {("u8", str(LENGTH // 8))}


@axis_types
def test_shared_prefixes(kind):
    loss = model(h.causal_attention)
    expected = expected_of(loss)
    mesh = mesh_of(kind, rows=8)
    layout = jaxpack.plan_shared(IDS, MASK)
    with within(mesh):
        h.assert_close(jax.device_get(step_of(loss)(*on_mesh(mesh, layout))), expected)


@axis_types
def test_weights_that_are_split_too(kind):
    loss = model(
        lambda w, b, x: x + jnp.tanh(x @ w["b"]).sum(-1, keepdims=True) * both_ways(w, b, x)
    )
    expected = expected_of(loss)
    mesh = mesh_of(kind, rows=4, model=2)
    layout = jaxpack.plan(MASK)
    with within(mesh):
        got = step_of(loss)(*on_mesh(mesh, layout, {"b": P(None, "model")}))
    h.assert_close(jax.device_get(got), expected)


@axis_types
def test_a_fault_is_an_error(kind):
    mesh = mesh_of(kind, rows=8)
    unmasked = step_of(model(lambda w, b, x: x - x.mean(1, keepdims=True)))
    step = step_of(model(both_ways))
    fits = jaxpack.plan(MASK, capacity=300)
    overflows = jaxpack.plan(np.ones_like(MASK), capacity=300, check=False)
    with within(mesh):
        with pytest.raises(h.ERRORS, match=r"depends on its padding.*test_packed.py"):
            jax.block_until_ready(unmasked(*on_mesh(mesh, fits)))
        with pytest.raises(h.ERRORS, match="but capacity is 300"):
            jax.block_until_ready(step(*on_mesh(mesh, overflows)))
        got = jax.device_get(step(*on_mesh(mesh, fits)))
    h.assert_close(got, expected_of(model(both_ways)))


@axis_types
def test_a_plan_made_inside_the_step_and_explain(kind):
    loss = model(h.causal_attention)
    expected = expected_of(loss)
    mesh = mesh_of(kind, rows=8)
    layout = jaxpack.plan(MASK)

    @jax.jit
    def step(w, batch):
        mask = jax.sharding.reshard(batch["mask"], P()) if mesh.explicit_axes else batch["mask"]
        return step_of(loss)(w, batch, jaxpack.plan(mask, capacity=300))

    with within(mesh):
        w, batch, _ = on_mesh(mesh, layout)
        h.assert_close(jax.device_get(step(w, batch)), expected)
        report = jaxpack.explain(loss, layout, argnums=1)(w, batch)
    assert report.flops_packed < 0.6 * report.flops_padded


def test_each_device_on_its_own_rows_in_shard_map():
    def loss(w, batch):
        x = test_calls.scanned(jax.checkpoint)(w, batch, h.embedded(w, batch))
        return jax.lax.psum((jax.nn.relu(x @ w["b"]) * h.on_tokens(batch)).mean(), "rows")

    def packed(w, batch):
        layout = jaxpack.plan(batch["mask"], capacity=130)
        return jaxpack.packed(loss, layout, argnums=1)(w, batch)

    mesh = mesh_of(AxisType.Auto, rows=4)
    got, expected = (
        jax.jit(
            jax.value_and_grad(
                jax.shard_map(f, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())
            )
        )(W, BATCH)
        for f in (packed, loss)
    )
    h.assert_close(got, expected, 1e-4)
