"""What only JAX's `plan_shared` does, and the dtypes that the parity suite cannot carry."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.compilations import compilations

IDS = np.array([[5, 6, 7], [5, 6, 8], [9, 0, 0]])


def traced(ids, mask, **options):
    return jax.jit(functools.partial(jaxpack.plan_shared, **options))(ids, mask)


@pytest.mark.parametrize("plan", [jaxpack.plan_shared, traced])
@pytest.mark.parametrize(
    ("capacity", "expected"), [(0, 0 * IDS), (3, [[5, 6, 7], [5, 6, 0], [0, 0, 0]])]
)
def test_an_unchecked_overflow_is_counted_and_becomes_padding(plan, capacity, expected):
    layout = plan(IDS, IDS != 0, capacity=capacity, check=False)
    assert layout.overflow == 5 - capacity and f"overflow={5 - capacity}" in repr(layout)
    np.testing.assert_array_equal(jaxpack.unpack(jaxpack.pack(IDS, layout), layout), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_the_host_and_jit_give_one_plan_for_long_rows_of_any_dtype(dtype):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    ids = rng.choice(
        np.array([0, limits.min, limits.max], dtype), (40, 300), p=[0.99, 0.005, 0.005]
    )
    mask = np.arange(300) < rng.integers(0, 301, (40, 1))
    with jax.enable_x64(dtype == np.int64):
        plans = [plan(ids, mask, capacity=6000) for plan in (jaxpack.plan_shared, traced)]
        chex.assert_trees_all_equal(*plans, strict=True)
        np.testing.assert_array_equal(
            jaxpack.unpack(jaxpack.pack(ids, plans[0]), plans[0]), ids * mask
        )


def test_planning_and_moving_on_the_host_compile_nothing():
    with compilations() as seen:
        layout = jaxpack.plan_shared(IDS, IDS != 0, capacity=77)
        jaxpack.unpack(np.asarray(jaxpack.pack(IDS, layout)), layout)
    assert not seen


def test_gradients_in_half_precision_add_up_past_256():
    ids = np.ones((1024, 1), np.int64)
    layout = jaxpack.plan_shared(ids, ids)
    out, pull = jax.vjp(lambda x: jaxpack.unpack(x, layout), jnp.ones(1, jnp.bfloat16))
    assert pull(out)[0] == 1024


@pytest.mark.parametrize("lengths", [(3, 0, 2, 3, 0, 0), (0, 0), (1, 0)])
def test_empty_rows_at_the_end_give_one_plan_on_the_host_and_under_jit(lengths):
    mask = np.arange(3) < np.c_[list(lengths)]
    ids = np.random.default_rng(0).integers(0, 2, mask.shape)
    plan = functools.partial(jaxpack.plan_shared, capacity=9)
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, plan(ids, mask), jax.jit(plan)(ids, mask))
