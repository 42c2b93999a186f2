"""`embed_columns_packed` on columns whose rows are sharded."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxpack
from tests.backends import normal
from tests.parallel import meshes
from tests.parallel.meshes import axis_types, mesh_of, within

pytestmark = meshes.on_eight

WEIGHTS = {"embed": normal(0, 50, 64), "mix": normal(1, 64, 64) / 8}
# The first device's rows hold most of the 295 tokens.
LENGTHS = {12: [12, 11, 1, 2, 3, 1, 2, 1], 100: [100, 90, 7, 9, 20, 5, 1, 30]}
COLUMNS = [
    {"input_ids": ids * mask, "attention_mask": mask}
    for width, lengths in LENGTHS.items()
    for ids, mask in [(np.arange(width) % 50, np.int32(np.arange(width) < np.c_[lengths]))]
]


def encoder(weights, packed):
    x = jax.nn.one_hot(packed["input_ids"], 50) @ weights["embed"]
    x += jnp.sin(packed["positions"])[:, None]
    for _ in range(8):
        x = jnp.tanh(x @ weights["mix"])
    heads = x.reshape(len(x), 4, 16)
    x += jaxpack.segment_attention(heads, heads, heads, packed["segment_ids"]).reshape(x.shape)
    count = len(packed["seqlens"])
    return jaxpack.segment_pool(x, packed["segment_ids"], num_segments=count, check=False)


def embed(capacity, weights, columns):
    model = functools.partial(encoder, weights)
    return jaxpack.embed_columns_packed(model, columns, capacity=capacity, check=False)


def step(capacity, weights, columns):
    def loss(weights):
        queries, documents = embed(capacity, weights, columns)
        return jnp.trace(jax.nn.log_softmax(queries @ documents.T / 10))

    return jax.value_and_grad(loss)(weights)


def on_four(kind, function, capacity):
    mesh = mesh_of(kind, rows=4)
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (P(), P("rows")))
    arrays = jax.device_put((WEIGHTS, COLUMNS), shardings)
    with within(mesh):
        program = jax.jit(functools.partial(function, capacity)).lower(*arrays).compile()
        return program, program(*arrays)


@axis_types
@pytest.mark.parametrize("capacity", [296, 295])
def test_the_devices_share_the_work_if_they_can_share_the_slots(kind, capacity):
    alone = jax.jit(functools.partial(step, capacity)).lower(WEIGHTS, COLUMNS).compile()
    program, got = on_four(kind, step, capacity)
    chex.assert_trees_all_close(got, alone(WEIGHTS, COLUMNS), atol=1e-4)
    assert (meshes.operations(program) < 0.3 * meshes.operations(alone)) == (capacity == 296)


@pytest.mark.parametrize("other", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_vmap_over_an_explicit_axis(other):
    def pooled(packed):
        ids = packed["input_ids"]
        segment_ids = packed["segment_ids"]
        return jaxpack.segment_pool(1.0 * ids, segment_ids, num_segments=8, check=False)

    def run(ids):
        columns = [{"input_ids": ids, "attention_mask": ids > 0}]
        return jaxpack.embed_columns_packed(pooled, columns, capacity=12, check=False)[0]

    mesh = jax.make_mesh((4, 2), ("rows", "other"), (jax.sharding.AxisType.Explicit, other))
    ids = np.arange(1, 33).reshape(4, 8, 1) * (np.arange(4) == 0)
    with within(mesh):
        got = jax.jit(jax.vmap(run))(*meshes.placed(mesh, [ids], [P("rows")]))
    np.testing.assert_array_equal(got, ids[..., 0])


@axis_types
def test_the_sequences_that_did_not_fit_are_nan(kind):
    got, expected = (np.concatenate(on_four(kind, embed, size)[1]) for size in (264, 296))
    np.testing.assert_allclose(got[:-2], expected[:-2], atol=1e-5)
    assert np.isnan(got).any(1).tolist() == [False] * 14 + [True] * 2
