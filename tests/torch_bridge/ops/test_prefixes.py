"""What only torch's `plan_shared` does, and the dtypes that the parity suite cannot carry."""

import jax
import numpy as np
import pytest
import torch

import jaxpack
import torch_bridge

IDS = np.array([[5, 6, 7], [5, 6, 8], [9, 0, 0]])


def test_gradients_in_half_precision_add_up_past_256():
    ids = np.ones((1024, 1), np.int64)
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
