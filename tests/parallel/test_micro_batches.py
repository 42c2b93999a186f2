"""Micro-batches with sharded weights, and with a sharded batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxpack
from tests.backends import normal
from tests.parallel.meshes import axis_types, mesh_of, on_eight, placed, within

pytestmark = [on_eight, axis_types]
MASK = np.arange(6) < np.array([[6], [1], [4], [3], [5], [2], [6], [0]])
X = normal(0, 8, 6, 4)


def loss(weight, batch, layout=None):
    return (jnp.tanh(batch["x"] @ weight).sum(-1) * batch["mask"]).sum(), batch["mask"].sum()


def test_gradients_are_sharded_as_the_weights_are(kind):
    mesh = mesh_of(kind, data=2, model=4)
    weight = normal(1, 4, 8)
    expected = jax.grad(lambda x: jnp.divide(*loss(x, {"x": X, "mask": MASK})))(weight)
    with within(mesh):
        weight, x, mask = placed(mesh, (weight, X, MASK), (P(None, "model"), P("data"), P("data")))
        parts = jaxpack.plan_micro_batches(mask, capacity=10)
        _, got = jaxpack.accumulate(loss, parts)(weight, {"x": x, "mask": mask})
    np.testing.assert_allclose(got, expected, atol=1e-6)
    assert got.sharding.is_equivalent_to(weight.sharding, 2)


def test_join_takes_sharded_results(kind):
    mesh = mesh_of(kind, data=2, model=4)
    parts = jaxpack.plan_micro_batches(MASK, capacity=10)
    spec = P("data", None, "model")
    with within(mesh):
        (x,) = placed(mesh, [X], [spec])
        results = placed(mesh, [part.take(x) for part in parts], [spec] * len(parts))
        np.testing.assert_array_equal(parts.join(results), X)
