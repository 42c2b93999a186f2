"""What only JAX's `plan_shared` does, and the dtypes that the parity suite cannot carry."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpack
import torch_bridge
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
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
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
    v = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    torch_bridge.unpack(v, torch_bridge.plan_shared(ids, ids)).sum().backward()
    assert v.grad == 1024


@pytest.mark.skipif(torch.__version__ < "2.13", reason="supported from torch 2.13")
@pytest.mark.parametrize("capacity", [None, 8])
def test_torch_compiles_a_plan_and_its_moves(capacity):
    def round_trip(ids):
        layout = torch_bridge.plan_shared(ids, ids != 0, capacity=capacity)
        return torch_bridge.unpack(torch_bridge.pack(ids, layout), layout)

    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor(IDS)).tolist() == IDS.tolist()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bool, torch.uint16, torch.complex64])
def test_torch_packs_any_dtype_by_any_layout(dtype):
    x = torch.tensor(IDS).to(dtype)
    for layout in (
        jaxpack.plan(IDS != 0, capacity=9),
        jaxpack.plan_shared(IDS, IDS != 0, capacity=9),
    ):
        layout = torch_bridge.to_torch(layout)
        expected = [[*x.flatten().tolist(), 0][at] for at in layout.indices.tolist()]
        assert torch_bridge.pack(x, layout).tolist() == expected


def test_a_layout_crosses_the_bridge_both_ways():
    layout = torch_bridge.to_torch(jaxpack.plan_shared(IDS, IDS != 0))
    assert torch_bridge.unpack(torch_bridge.pack(IDS, layout), layout).tolist() == IDS.tolist()
    layout = torch_bridge.to_jax(layout).to(jax.devices()[0])
    assert jaxpack.pack(IDS, layout).tolist() == [5, 6, 7, 8, 9]
