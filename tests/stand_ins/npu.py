"""A stand-in Ascend device, `npu`, with a model of its fused attention kernel."""

import importlib.machinery
import importlib.util
import itertools
import sys
import types

import torch
from packaging.version import Version

from tests.stand_ins import device

UNSUPPORTED = {"nonzero", "masked_scatter", "masked_select", "sort", "argsort"}
# The first falls back to the CPU, and the second can wait for the device once for each index.
UNSUPPORTED |= {"scatter_reduce", "index_fill"}
ARGMAX_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64)
machine = types.SimpleNamespace(chip=220, cann="8.5.0", is_transferred=False, is_capturing=False)
"""What a test may change. `is_transferred` stands for an import of `transfer_to_npu`."""
_library = torch.library.Library("npu", "DEF")
fused_calls = []
"""The `actual_seq_qlen` of every call of the fused attention kernel."""


class NpuTensor(device.DeviceTensor):
    kind = "npu"
    is_cuda = property(lambda _: machine.is_transferred)

    @staticmethod
    def __new__(cls, data, index=0):
        assert data.dtype != torch.float64, "an NPU has no float64"
        return super().__new__(cls, data, index)

    def __dlpack__(self, **_):
        raise BufferError("JAX rejects the DLPack device type of an NPU")

    @classmethod
    def allow(cls, name, args):
        assert name.removesuffix("_") not in UNSUPPORTED, f"{name} runs badly on an NPU"
        assert not device.indexes_by_mask(name, args), "boolean indexing"
        assert name != "argmax" or args[0].dtype in ARGMAX_DTYPES, "argmax runs on the AI CPU"


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=2147483647,
    next_tockens=2147483647,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    sink=None,
):
    """The TND contract of torch_npu's documentation, with its defaults and its limits."""
    assert machine.chip // 10 in (22, 25, 26), "only A2, A3 and 950 have the operator"
    assert input_layout == "TND" and head_num == query.shape[1] <= 256
    assert key.shape[:2] == value.shape[:2]
    assert value.shape[2] <= key.shape[2] == query.shape[2] <= 768
    if sink is not None:
        assert _is_gte_cann_version("8.5.0"), "this CANN has no sink"
        assert sink.dtype == torch.float32 and sink.shape == (head_num,)
    assert query.dtype == key.dtype == value.dtype and 0 < keep_prob <= 1
    pieces = []
    for x, ends in ((query, actual_seq_qlen), (key, actual_seq_kvlen), (value, actual_seq_kvlen)):
        assert type(ends) is list and 1 <= len(ends) <= 1024 and ends[0] > 0
        assert ends[-1] == len(x) <= 2**20
        pieces.append(x.split([end - start for start, end in itertools.pairwise([0, *ends])]))
    assert (sparse_mode in (2, 3, 4)) == (atten_mask is not None)
    if atten_mask is not None:
        assert torch.equal(atten_mask.held, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    fused_calls.append(actual_seq_qlen)
    group = query.shape[1] // key.shape[1]
    outputs = []
    for q, k, v in zip(*pieces, strict=True):
        k, v = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
        ahead = torch.arange(len(k))[None] - torch.arange(len(q))[:, None]
        ahead -= (len(k) - len(q)) * (sparse_mode in (3, 4))
        band = (ahead > next_tockens) | (-ahead > pre_tockens)
        hidden = {0: torch.zeros_like(band), 2: ahead > 0, 3: ahead > 0, 4: band}[sparse_mode]
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        scores = scores.masked_fill(hidden.to("npu"), -torch.inf)
        if sink is not None:
            scores = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], 2)
        weights = scores.softmax(-1)[..., : len(k)].to(v.dtype)
        weights = torch.nn.functional.dropout(weights, 1 - keep_prob)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs), None, None, None, 0, 0, 0


def _is_gte_cann_version(version):
    return Version(machine.cann) >= Version(version)


def install():
    device.install(
        NpuTensor,
        get_soc_version=lambda: machine.chip,
        is_current_stream_capturing=lambda: machine.is_capturing,
        utils=types.SimpleNamespace(_is_gte_cann_version=_is_gte_cann_version),
    )
    _library.define("npu_fusion_attention(Tensor query, Tensor? sink=None) -> Tensor")
    # transformers and Accelerate look the module up by its spec.
    torch_npu = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torch_npu", None))
    sys.modules["torch_npu"] = torch_npu
    torch_npu.npu = torch.npu
    torch_npu.npu_fusion_attention = npu_fusion_attention
