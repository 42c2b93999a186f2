"""The Ascend route: on a real NPU if there is one, else on a stand-in in a process of its own."""

import sys

import pytest
import torch

import torch_bridge as bridge
from tests.backends import PRODUCT, normal
from tests.processes import assert_suite_passes
from tests.stand_ins import STAND_IN
from tests.torch_bridge.ops.attention import cases
from torch_bridge.npu import fusion_attention_args

HAS_NPU = any(backend.name == "torch-npu" for backend in PRODUCT)
on_npu = pytest.mark.skipif(not HAS_NPU, reason="runs in the stand-in's process")
on_stand_in = pytest.mark.skipif(STAND_IN != "npu", reason="runs in the stand-in's process")
MASK = torch.arange(5) < torch.tensor([[3], [0], [5]])

if STAND_IN == "npu":
    from tests.stand_ins.device import activations_stay, recording
    from tests.stand_ins.npu import fused_calls, machine


@pytest.mark.skipif(HAS_NPU, reason="this process has the device already")
def test_these_in_the_stand_ins_process():
    assert_suite_passes(__file__, "-k", "not (ins_process or not_imported)", JAXPACK_STAND_IN="npu")


@pytest.mark.skipif(HAS_NPU, reason="the device's module is loaded")
def test_torch_npu_is_not_imported_for_other_tensors():
    fusion_attention_args(bridge.plan(MASK), causal=True)
    bridge.segment_attention(*[torch.ones(3, 5, 1, 2)] * 3, MASK.int())
    assert "torch_npu" not in sys.modules


def test_arguments():
    layout = bridge.plan(MASK, align=2, capacity=12)
    found = fusion_attention_args(layout, causal=True)
    hidden = found.pop("atten_mask")
    ends = {"actual_seq_qlen": [4, 10, 12], "actual_seq_kvlen": [4, 10, 12]}
    assert found == {"input_layout": "TND", "sparse_mode": 3, **ends}
    assert hidden.shape == (2048, 2048) and hidden[:2, :2].tolist() == [[0, 1], [0, 0]]
    band = fusion_attention_args(layout, causal=True, window=(2, 1))
    assert (band["sparse_mode"], band["pre_tockens"], band["next_tockens"]) == (4, 2, 0)


@pytest.mark.parametrize(
    ("layout", "match"),
    [
        (lambda: bridge.plan(MASK, align=2), "alignment filler"),
        (lambda: bridge.plan(torch.ones(1001, 1)), "has 1001 and 1001"),
        (lambda: bridge.plan(MASK, capacity=1_000_001), "has 3 and 1000001"),
        (lambda: bridge.plan(torch.zeros(2, 2)), "has 0 and 0"),
    ],
)
def test_a_layout_that_the_kernel_cannot_take(layout, match):
    with pytest.raises(ValueError, match=match):
        fusion_attention_args(layout())


@on_npu
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (1, 2)}])
def test_the_arguments_give_segment_attention(options):
    import torch_npu

    layout = bridge.plan(MASK.to("npu"), capacity=10)
    x = torch.tensor(normal(0, 10, 2, 16))
    arguments = fusion_attention_args(layout, **options)
    got = torch_npu.npu_fusion_attention(*[x.to("npu")] * 3, 2, scale=0.25, **arguments)[0]
    expected = bridge.segment_attention(x, x, x, layout.segment_ids.cpu(), **options)
    torch.testing.assert_close(got.cpu()[:8], expected[:8], atol=1e-4, rtol=0)


@on_stand_in
@pytest.mark.parametrize(
    ("limit", "value", "calls"),
    [("MAX_SEQUENCES", 2, [[3, 4], [2]]), ("MAX_TOKENS", 3, [[3], [1, 3]]), ("MAX_TOKENS", 2, [])],
)
def test_attention_splits_at_the_kernels_limits(monkeypatch, limit, value, calls):
    monkeypatch.setattr(f"torch_bridge._ops.attention.npu.{limit}", value)
    x = torch.tensor(normal(0, 7, 2, 4))
    ids = torch.tensor([1, 1, 1, 0, 2, 3, 3])
    fused_calls.clear()
    got = bridge.segment_attention(*[x.to("npu")] * 3, ids.to("npu"), causal=True)
    torch.testing.assert_close(got.cpu(), bridge.segment_attention(x, x, x, ids, causal=True))
    assert fused_calls == calls


def attend(device, implementation=None, has_sinks=False, **shape):
    """The output and every gradient, on the host."""
    *leaves, d_out = cases.inputs(180, device=device, **shape)
    options = {"causal": True, "implementation": implementation}
    if has_sinks:
        options["sinks"] = torch.arange(4.0).half().to(device)
        leaves.append(options["sinks"])
    leaves = [x.requires_grad_() for x in leaves]
    out = bridge.segment_attention(*leaves[:3], cases.GAPS.to(device), **options)
    return [x.cpu() for x in (out, *torch.autograd.grad(out, leaves, d_out))]


@on_stand_in
@pytest.mark.parametrize("most", [1000, 2], ids=["one call", "two calls"])
@pytest.mark.parametrize(
    "options", [{"value_dim": 3}, {"has_sinks": True}, {"dim": 768, "value_dim": 768}], ids=str
)
def test_the_kernel_takes_narrow_values_sinks_and_wide_heads(monkeypatch, options, most):
    monkeypatch.setattr("torch_bridge._ops.attention.npu.MAX_SEQUENCES", most)
    got = attend("npu", "npu", **options)
    torch.testing.assert_close(got, attend("cpu", **options), atol=1e-4, rtol=2e-3)


@on_stand_in
@pytest.mark.parametrize(
    ("changes", "options", "match"),
    [
        ({"chip": 104}, {}, "Atlas A2"),
        ({"chip": 202}, {}, "Atlas A2"),
        ({"chip": 240}, {}, "Atlas A2"),
        ({"cann": "8.3.RC1"}, {"has_sinks": True}, "CANN 8.5"),
        ({}, {"value_dim": 9}, "wider than the keys"),
        ({}, {"dim": 769}, "768"),
        ({}, {"heads": 258}, "256 heads"),
    ],
)
def test_what_the_kernel_lacks_runs_without_it(monkeypatch, changes, options, match):
    for name, value in changes.items():
        monkeypatch.setattr(machine, name, value)
    got = attend("npu", **options)
    torch.testing.assert_close(got, attend("cpu", **options), atol=1e-4, rtol=2e-3)
    with pytest.raises(ValueError, match=match):
        attend("npu", "npu", **options)


@on_stand_in
@pytest.mark.parametrize("is_transferred", [False, True])
def test_the_kernels_output_and_gradients_are_not_copied(monkeypatch, is_transferred):
    monkeypatch.setattr(machine, "is_transferred", is_transferred)
    monkeypatch.setattr("torch_npu.npu_fusion_attention", lambda q, k, v, *_, **__: [q + k + v])
    tensors = cases.inputs(180, device="npu", key_heads=4)
    with recording() as record:
        cases.with_gradients(bridge.segment_attention, tensors, cases.PACKED)
    assert record.operators["add"] == 2
    assert not {"clone", "cat", "_to_copy"} & set(record.operators)


@on_stand_in
def test_transfer_to_npu_changes_nothing(monkeypatch):
    def step():
        x = torch.tensor(normal(0, 3, 5, 2, 4)).to("npu")
        layout = bridge.plan(MASK.to("npu"))
        x = bridge.pack(x, layout)
        fused_calls.clear()
        with recording() as record:
            out = bridge.segment_attention(x, x, x, layout.segment_ids)
            bridge.plan(MASK.to("npu"))
        assert fused_calls == [[3, 8]]
        return out.tolist(), record.waits, record.operators

    step()
    expected = step()
    monkeypatch.setattr(machine, "is_transferred", True)
    # JAX's CUDA build cannot read an NPU's memory either.
    monkeypatch.setattr("torch_bridge._interop.exchange._jax_platform", lambda: "gpu")
    assert step() == expected
    with pytest.raises(ValueError, match="no backend for a tensor on npu"):
        bridge.to_jax(MASK.to("npu"))


@on_stand_in
def test_capture_in_a_graph_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "is_capturing", True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        attend("npu")


@on_stand_in
def test_only_the_mask_leaves_the_device():
    x = torch.tensor(normal(0, 3, 5, 4)).to("npu").requires_grad_()
    mask = MASK.to("npu")
    with activations_stay() as record:
        layout = bridge.plan(mask, align=2)
        bridge.unpack(bridge.pack(x, layout), layout).sum().backward()
        bridge.merge_multimodal_embeddings(mask.long(), x.detach(), x.new_ones(8, 4), 1)
    assert [(left.dtype, left.shape) for left in record.departures] == [(torch.bool, (3, 5))] * 2


@on_stand_in
def test_the_stand_in_catches_what_it_should():
    x = torch.tensor([0.5, 2.0]).to("npu")
    slow = x.nonzero, x.double, x.byte().argmax, lambda: x[x > 1]
    for fault in (x.cpu, x.tolist, x[0].item, *slow):
        with pytest.raises(AssertionError), activations_stay():
            fault()


@on_npu
def test_wrap_copies_to_the_host_only_when_allowed():
    x = torch.tensor([1.0, 2.0]).to("npu").requires_grad_()
    with pytest.raises(ValueError, match="no backend for a tensor on npu"):
        bridge.wrap(lambda x: x**2)(x)
    y = bridge.wrap(lambda x: x**2, allow_host_copy=True)(x)
    y.sum().backward()
    assert (y.device.type, y.tolist(), x.grad.tolist()) == ("npu", [1, 4], [2, 4])
