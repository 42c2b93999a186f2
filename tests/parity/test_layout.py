import numpy as np
import pytest

import jaxpack
import torch_bridge

MASK = np.arange(5) < np.array([[1], [0], [5]])
libraries = pytest.mark.parametrize("lib", [jaxpack, torch_bridge])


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
def test_printing(lib):
    text = "Layout(batch=3, seq_len=5, tokens=6, capacity=8, fill=75.0%)"
    assert repr(lib.plan(MASK, capacity=8)) == text
