import jax
import numpy as np
import pytest

import jaxpack
from tests.parity.libraries import libraries

MASK = np.arange(5) < np.array([[1], [0], [5]])


def plain(arguments):
    return {name: np.asarray(value).tolist() for name, value in arguments.items()}


@libraries
def test_megatron_fields(lib):
    assert plain(lib.plan(MASK, align=4).packed_seq_params()) == {
        "qkv_format": "thd",
        "cu_seqlens_q": [0, 1, 1, 6],
        "cu_seqlens_kv": [0, 1, 1, 6],
        "cu_seqlens_q_padded": [0, 4, 4, 12],
        "cu_seqlens_kv_padded": [0, 4, 4, 12],
        "max_seqlen_q": 8,
        "max_seqlen_kv": 8,
    }


@libraries
def test_flash_attn_arguments(lib):
    assert plain(lib.plan(MASK, align=4).flash_attn_args(causal=True)) == {
        "cu_seqlens_q": [0, 4, 4, 12],
        "cu_seqlens_k": [0, 4, 4, 12],
        "max_seqlen_q": 8,
        "max_seqlen_k": 8,
        "causal": True,
    }
    assert lib.plan(MASK, capacity=9).flash_attn_args(causal=False)["max_seqlen_k"] == 5
    with pytest.raises(ValueError, match="alignment filler"):
        lib.plan(MASK, align=4).flash_attn_args(causal=False)


@libraries
def test_a_tail_of_filler_is_one_more_sequence(lib):
    layout = lib.plan(MASK, align=4, capacity=24)
    flash = layout.flash_attn_args(causal=True)
    assert flash["cu_seqlens_q"].tolist() == flash["cu_seqlens_k"].tolist() == [0, 4, 4, 12, 24]
    assert flash["max_seqlen_q"] == flash["max_seqlen_k"] == 12
    assert flash["cu_seqlens_q"].dtype == layout.cu_seqlens.dtype
    assert plain(layout.packed_seq_params()) == {
        "qkv_format": "thd",
        "cu_seqlens_q": [0, 1, 1, 6, 18],
        "cu_seqlens_kv": [0, 1, 1, 6, 18],
        "cu_seqlens_q_padded": [0, 4, 4, 12, 24],
        "cu_seqlens_kv_padded": [0, 4, 4, 12, 24],
        "max_seqlen_q": 12,
        "max_seqlen_kv": 12,
    }
    empty = lib.plan(MASK[:0], capacity=3).flash_attn_args(causal=False)
    assert (empty["cu_seqlens_q"].tolist(), empty["max_seqlen_q"]) == ([0, 3], 3)


@libraries
def test_printing(lib):
    text = "Layout(batch=3, seq_len=5, tokens=6, capacity=8, fill=75.0%)"
    assert repr(lib.plan(MASK, capacity=8)) == text


@pytest.mark.parametrize("capacity", [None, 4])
def test_accelerate_sends_a_layout_to_the_device(capacity):
    torch = pytest.importorskip("torch")
    torch_bridge = pytest.importorskip("torch_bridge")
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    layout = torch_bridge.plan(torch.tensor([[1, 0], [1, 1]]), capacity=capacity)
    for planned in (layout, torch_bridge.to_torch(torch_bridge.to_jax(layout))):
        moved = send_to_device({"layout": planned}, "meta", non_blocking=True)["layout"]
        assert {x.device.type for x in vars(moved).values() if torch.is_tensor(x)} == {"meta"}
        assert (moved.indices.dtype, moved.capacity) == (torch.int64, layout.capacity)
        assert planned.indices.is_cpu
    with pytest.raises(TypeError):
        layout.to(torch.float16)


def test_a_layout_of_jax_arrays_goes_only_to_a_jax_device():
    layout = jaxpack.plan([[1, 0]])
    device = jax.devices()[0]
    assert all(x.committed for x in jax.tree.leaves(layout.to(device)))
    with pytest.raises(TypeError, match="to_torch first"):
        layout.to("cpu")
