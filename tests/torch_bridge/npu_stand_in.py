"""A stand-in `npu` device backed by the CPU. `install` changes torch for good: use a subprocess."""

import contextlib
import itertools
import sys
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
UNSUPPORTED = {"nonzero", "masked_scatter", "masked_scatter_", "masked_select", "sort", "argsort"}
operators = []
"""The name of every operator that ran on the device."""
departures = []
"""Every tensor whose values went to the host."""
fused_calls = []
"""The `actual_seq_qlen` of every call of the fused attention kernel."""


class NpuTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, data):
        assert data.dtype != torch.float64, "an NPU has no float64"
        self = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device="npu:0"
        )
        self.held = data
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"NpuTensor({self.held})"

    def __dlpack__(self, **_):
        raise BufferError("JAX rejects the DLPack device type of an NPU")

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator.overloadpacket.__name__
        operators.append(name)
        assert name not in UNSUPPORTED, f"{name} runs badly on an NPU"
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "boolean indexing"
        if name not in ("copy_", "_to_copy"):
            on_host = [x for x in tree_leaves(args) if type(x) is torch.Tensor and x.ndim]
            assert not on_host, f"{name} mixes npu and cpu tensors"
        leaves = torch.device(kwargs.get("device") or "npu").type == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if (leaves and name == "_to_copy") or name == "_local_scalar_dense":
            departures.append(args[0].held)
        if name == "copy_" and not isinstance(args[0], cls):
            departures.append(args[1].held)
        held_args, held_kwargs = tree_map(lambda x: getattr(x, "held", x), (args, kwargs))
        result = operator(*held_args, **held_kwargs)
        if operator._schema.is_mutable and name.endswith("_"):
            return args[0]
        return tree_map(lambda x: cls(x) if torch.is_tensor(x) and not leaves else x, result)


@contextlib.contextmanager
def activations_stay():
    """Masks, ids and plans may go to the host. A float that is not 0 or 1 is an activation."""
    departures.clear()
    yield
    for left in departures:
        is_mask = bool(((left == 0) | (left == 1)).all())
        assert is_mask or not left.is_floating_point(), "an activation left the device"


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
):
    """The TND contract of torch_npu's documentation, with its defaults and its limits."""
    assert input_layout == "TND" and head_num == query.shape[1] and key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype and 0 < keep_prob <= 1
    assert type(actual_seq_qlen) is list and actual_seq_qlen == actual_seq_kvlen
    assert 1 <= len(actual_seq_qlen) <= 1024 and actual_seq_qlen[0] > 0
    assert actual_seq_qlen[-1] == len(query) <= 2**20
    assert (sparse_mode in (2, 3, 4)) == (atten_mask is not None)
    if atten_mask is not None:
        assert torch.equal(atten_mask.held, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    fused_calls.append(actual_seq_qlen)
    lengths = [end - start for start, end in itertools.pairwise([0, *actual_seq_qlen])]
    group = query.shape[1] // key.shape[1]
    outputs = []
    for q, k, v in zip(*(x.split(lengths) for x in (query, key, value)), strict=True):
        k, v = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
        ahead = torch.arange(len(q))[None] - torch.arange(len(q))[:, None]
        band = (ahead > next_tockens) | (-ahead > pre_tockens)
        hidden = {0: torch.zeros_like(band), 2: ahead > 0, 3: ahead > 0, 4: band}[sparse_mode]
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        weights = scores.masked_fill(hidden.to("npu"), -torch.inf).softmax(-1)
        weights = torch.nn.functional.dropout(weights, 1 - keep_prob)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs), None, None, None, 0, 0, 0


def _copy_from(source, destination, non_blocking=False):
    getattr(destination, "held", destination).copy_(getattr(source, "held", source))
    return destination


def _arange(start, end, step=1, dtype=None, **_):
    return NpuTensor(torch.arange(start, end, step, dtype=dtype))


_library = torch.library.Library("aten", "IMPL")


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(rename="npu")
    torch.autograd.set_multithreading_enabled(False)
    kernels = {
        "empty.memory_format": lambda size, dtype=None, **_: NpuTensor(
            torch.empty(size, dtype=dtype)
        ),
        "empty_strided": lambda size, stride, dtype=None, **_: NpuTensor(
            torch.empty_strided(size, stride, dtype=dtype)
        ),
        "arange.start_step": _arange,
        "arange": lambda end, **options: _arange(0, end, **options),
        "_copy_from": _copy_from,
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "PrivateUse1")
    sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    sys.modules["torch_npu"].npu_fusion_attention = npu_fusion_attention
