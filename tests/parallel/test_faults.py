"""A fault on one of eight devices is an error on all, and the next step runs."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.parallel import job, meshes
from tests.parallel.meshes import axis_types, mesh_of, placed, within

pytestmark = meshes.on_eight

FITS = np.arange(6) < np.array([[1], [2]] * 8)
# Only the rows of the sixth device are too long.
TOO_LONG = FITS | (np.arange(16) // 2 == 5)[:, None]
X = np.float32(np.arange(FITS.size).reshape(FITS.shape))


def assert_raises_and_goes_on(step, good, bad, expected, match):
    for _ in range(3):
        with pytest.raises(h.ERRORS, match=match):
            jax.block_until_ready(step(*bad))
        chex.assert_trees_all_close(jax.device_get(step(*good)), expected, atol=1e-5)


@axis_types
@pytest.mark.parametrize("style", ["sharded arrays", "shard_map"])
def test_a_training_step(kind, style):
    expected = jax.device_get(job.on_one_device())
    mesh = mesh_of(kind, rows=8)
    ids, masks, too_many = placed(mesh, (job.IDS, job.MASKS, job.overflowing()[0]), [P("rows")] * 3)
    is_mapped = style == "shard_map"
    loss = job.mapped_loss(mesh, True) if is_mapped else functools.partial(job.loss, check=True)
    step = functools.partial(job.step(loss), job.PARAMETERS, ids)
    with within(mesh):
        assert_raises_and_goes_on(step, [masks], [too_many], expected, "needs 120 slots")


def total(x, mask, capacity=4):
    return jaxpack.pack(x, jaxpack.plan(mask, capacity=capacity)).sum()


@pytest.mark.parametrize("sizes", [{"rows": 8}, {"model": 2, "rows": 4}], ids=str)
def test_a_mesh_that_only_in_shardings_names(sizes):
    rows = NamedSharding(mesh_of(AxisType.Auto, **sizes), P("rows"))
    step = jax.jit(functools.partial(total, capacity=24), in_shardings=(rows, rows))
    assert_raises_and_goes_on(step, (X, FITS), (X, TOO_LONG), X[FITS].sum(), "needs 33 slots")


@axis_types
@pytest.mark.parametrize("manual", [{"rows"}, {"rows", "model"}], ids=len)
def test_shard_map_over_some_or_all_axes(kind, manual):
    mesh = mesh_of(kind, rows=4, model=2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P(), axis_names=manual)
    def step(x, mask):
        return lax.psum(total(x, mask, 6), "rows")

    x, fits, too_long = placed(mesh, (X, FITS, TOO_LONG), [P("rows")] * 3)
    with within(mesh):
        assert_raises_and_goes_on(step, (x, fits), (x, too_long), X[FITS].sum(), "needs 15 slots")


def test_pmap():
    step = jax.pmap(lambda *given: lax.psum(total(*given), "rows"), "rows")
    x, fits, too_long = (each.reshape(8, 2, 6) for each in (X, FITS, TOO_LONG))
    expected = np.full(8, X[FITS].sum())
    assert_raises_and_goes_on(step, (x, fits), (x, too_long), expected, "needs 12 slots")


def positive_sum(x, mask):
    return (jnp.abs(x[..., None].repeat(2, -1) @ jnp.ones(2)) * mask).sum() / 2


def packed_total(x, mask):
    layout = jaxpack.plan(mask, capacity=4, check=False)
    return jaxpack.packed(positive_sum, layout, argnums=(0, 1))(x, mask)


def on_each_device(function):
    mesh = mesh_of(AxisType.Auto, rows=8)
    summed = jax.shard_map(
        lambda *given: lax.psum(function(*given), "rows"),
        mesh=mesh,
        in_specs=P("rows"),
        out_specs=P(),
    )
    return jax.jit(summed)


def test_a_refused_metric_is_no_answer():
    step = on_each_device(lambda x, mask: jnp.int32(packed_total(x, mask) >= 0))
    assert_raises_and_goes_on(step, (X, FITS), (X, TOO_LONG), np.int32(8), "needs 12 slots")


SOME_DEVICES = {
    "cond": lambda f, x, mask: lax.cond(x[0, 0] > 50, f, lambda x, _: 0 * x.sum(), x, mask),
    "fori_loop": lambda f, x, mask: lax.fori_loop(
        0, jnp.int32(x[0, 0] > 50), lambda _, sum_: sum_ + f(x, mask), 0 * x.sum()
    ),
}


@pytest.mark.parametrize("name", SOME_DEVICES)
def test_a_branch_that_only_some_devices_take_does_not_wait_for_the_others(name):
    step = on_each_device(functools.partial(SOME_DEVICES[name], packed_total))
    assert step(X, FITS) == X[10:][FITS[10:]].sum()
    assert np.isnan(step(X, TOO_LONG))
    checked = on_each_device(functools.partial(SOME_DEVICES[name], lambda *x: total(*x, 5)))
    with pytest.raises(ValueError, match="which some devices may not enter"):
        checked(X, FITS)


def test_a_step_with_no_fault_only_shares_a_flag():
    mesh = mesh_of(AxisType.Auto, rows=8)
    (masks,) = placed(mesh, [np.int32(job.MASKS)], [P("rows")])
    plans = jax.jit(jax.vmap(functools.partial(jaxpack.plan, capacity=job.CAPACITY)))
    _, _, main = plans.lower(masks).compile().as_text().partition("\nENTRY")
    assert not {"all-gather", "all-to-all"} & set(meshes.COLLECTIVE.findall(main))
    assert "all-reduce" in main
