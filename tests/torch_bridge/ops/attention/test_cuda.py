"""The CUDA route: on a real GPU if there is one, and on a stand-in in a process of its own."""

import functools

import jax.numpy as jnp
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bridge as bridge
from tests.processes import assert_suite_passes, output_of
from tests.stand_ins import STAND_IN
from tests.torch_bridge.ops.attention import cases
from tests.torch_bridge.ops.attention.cases import assert_matches_dense, inputs, with_gradients
from torch_bridge import segment_attention
from torch_bridge._interop import compat
from torch_bridge._ops.attention import efficient, flash, sdpa

DEVICE = "gpu" if STAND_IN == "gpu" else "cuda"
on_gpu = pytest.mark.skipif(
    STAND_IN != "gpu" and not torch.cuda.is_available(), reason="runs in the stand-in's process"
)
on_stand_in = pytest.mark.skipif(STAND_IN != "gpu", reason="runs in the stand-in's process")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
each_masking = pytest.mark.parametrize("masking", cases.MASKINGS)
MASK = torch.arange(9) < torch.tensor([[3], [0], [9], [5]])

if STAND_IN == "gpu":
    from tests.stand_ins.device import recording
    from tests.stand_ins.gpu import card


def kernel_calls(record):
    """The calls of attention kernels, and of the softmax that every unfused path runs."""
    names = {"flash": "_flash_attention", "efficient": "_efficient_attention"}
    calls = {
        name: tuple(record.operators[f"{operator}_{half}"] for half in ("forward", "backward"))
        for name, operator in names.items()
    }
    calls["unfused"] = any("softmax" in name for name in record.operators)
    return {name: count for name, count in calls.items() if count not in (False, (0, 0))}


def run_recorded(tensors, ids, attend=segment_attention, **options):
    with recording() as record:
        results = with_gradients(attend, tensors, ids, **options)
    assert_matches_dense(results, tensors, ids, **options)
    return kernel_calls(record)


@pytest.mark.heavy
@pytest.mark.skipif(bool(STAND_IN), reason="this process has a stand-in already")
def test_these_in_the_stand_ins_process():
    paths = __file__, "tests/torch_bridge/hf/test_step_counts.py"
    assert_suite_passes(*paths, "-k", "not (ins_process or real_gpu)", JAXPACK_STAND_IN="gpu")


@on_gpu
@each_dtype
@each_masking
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_the_fused_kernels_match_dense_attention(layout, masking, dtype):
    ids = cases.LAYOUTS[layout]
    options = cases.MASKINGS[masking]
    tensors = inputs(180, dtype, DEVICE)
    attend = functools.partial(segment_attention, implementation="varlen")
    results = with_gradients(attend, tensors, ids.to(DEVICE), **options)
    assert_matches_dense(results, tensors, ids, **options)


@on_gpu
@each_dtype
@each_masking
@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_drops_the_same_weights_in_both_passes(masking, dtype, compiled):
    attend = through_the_operators if compiled else segment_attention
    cases.assert_dropout_is_one_mask(attend, cases.GAPS, dtype, DEVICE, **cases.MASKINGS[masking])


@on_stand_in
@each_dtype
@each_masking
@pytest.mark.parametrize("layout", cases.LAYOUTS)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_default_is_one_fused_call_each_way(layout, masking, dtype, dropout):
    options = {"dropout": dropout, **cases.MASKINGS[masking]}
    with recording() as record:
        with_gradients(
            segment_attention, inputs(180, dtype, DEVICE), cases.LAYOUTS[layout], **options
        )
    needs_a_mask = layout == "scattered" and "window" in masking
    kernel = "flash" if dtype == torch.bfloat16 and not needs_a_mask else "efficient"
    assert kernel_calls(record) == {kernel: (1, 1)}


@on_gpu
@each_dtype
@pytest.mark.parametrize("kind", ["branches", "branches in a window", "cross", "blocks"])
@pytest.mark.parametrize("compiled", [False, True])
def test_every_rule_matches_dense_attention_with_and_without_dropout(kind, dtype, compiled):
    ids, options = cases.KINDS[kind](0)
    tensors = inputs(180, dtype, DEVICE)
    attend = through_the_operators if compiled else segment_attention
    assert_matches_dense(with_gradients(attend, tensors, ids, **options), tensors, ids, **options)
    cases.assert_dropout_is_one_mask(attend, ids, dtype, DEVICE, **options)


@on_stand_in
@each_dtype
@pytest.mark.parametrize("kind", ["branches", "cross"])
def test_branches_and_cross_attention_are_one_fused_call_or_a_few(kind, dtype, monkeypatch):
    ids, options = cases.KINDS[kind](0)
    tensors = inputs(180, dtype, DEVICE)
    kernel = "flash" if dtype == torch.bfloat16 else "efficient"
    assert run_recorded(tensors, ids, **options) == {kernel: (1, 1)}
    for module in (flash, efficient):
        monkeypatch.setattr(module, "MAX_SEGMENTS", 2)
    calls = 4 if kind == "branches" else 2
    assert run_recorded(tensors, ids, **options) == {kernel: (calls, calls)}


@on_stand_in
def test_a_layer_on_branches_from_a_plan_neither_waits_nor_uploads():
    branches = cases.tree(0, DEVICE)
    tensors = inputs(180, torch.bfloat16, DEVICE)
    with recording() as record:
        with_gradients(segment_attention, tensors, branches, causal=True)
    assert (record.waits, record.uploads) == (0, 0)


@on_gpu
@pytest.mark.parametrize(("kind", "lacking"), [("blocks", "block_ids"), ("capped", "soft_cap or")])
def test_the_fused_kernels_say_which_option_they_lack(kind, lacking):
    ids, options = cases.KINDS[kind](0)
    tensors = inputs(180, torch.bfloat16, DEVICE)
    with pytest.raises(ValueError, match=f"does not take {lacking}"):
        segment_attention(*tensors[:3], ids, implementation="varlen", **options)


@on_stand_in
@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        (torch.float16, {"dim": 20, "value_dim": 3}, {"flash": (1, 1)}),
        (torch.float32, {"dim": 5, "value_dim": 3}, {"efficient": (1, 1)}),
        (torch.float16, {"dim": 264}, {"efficient": (1, 1)}),
        (torch.float64, {}, {"unfused": True}),
    ],
)
def test_heads_of_any_size_and_dtype(dtype, shape, expected):
    assert run_recorded(inputs(180, dtype, DEVICE, **shape), cases.TAIL, causal=True) == expected


@on_stand_in
@each_dtype
def test_strides_that_the_kernels_refuse(dtype):
    q, k, v, d_out = inputs(180, dtype, DEVICE, dim=16, value_dim=9)
    odd = [q[..., ::2], k[..., 1:9], v[..., :8], d_out[:1, :1, :1].expand(180, 4, 8)]
    assert "unfused" not in run_recorded(odd, cases.PACKED)


@on_stand_in
def test_a_card_without_flash_gets_the_efficient_kernel(monkeypatch):
    monkeypatch.setattr(card, "capability", 7.5)
    monkeypatch.setattr(compat, "_ask", compat._ask.__wrapped__)
    tensors = inputs(180, torch.float16, DEVICE)
    assert run_recorded(tensors, cases.GAPS, causal=True, window=(5, 0)) == {"efficient": (1, 1)}


@on_stand_in
@pytest.mark.parametrize(("dropout", "kernel"), [(0.0, "flash"), (0.1, "efficient")])
def test_a_newer_flash_attention_is_used_unless_there_is_dropout(monkeypatch, dropout, kernel):
    monkeypatch.setattr(card, "flash_replacement", "FA3")
    with recording() as record:
        tensors = inputs(180, torch.bfloat16, DEVICE)
        with_gradients(segment_attention, tensors, cases.PACKED, dropout=dropout)
    assert kernel_calls(record) == {kernel: (1, 1)}


@on_stand_in
def test_kernels_that_the_user_switched_off_stay_off():
    tensors = inputs(180, torch.bfloat16, DEVICE)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert run_recorded(tensors, cases.PACKED) == {"unfused": True}
        with pytest.raises(ValueError, match=r"no flash kernel.*no memory-efficient kernel"):
            segment_attention(*tensors[:3], cases.PACKED, implementation="varlen")


@on_stand_in
@each_masking
@pytest.mark.parametrize("layout", ["gaps", "scattered"])
def test_a_batch_past_the_kernels_limits_takes_a_few_fused_calls(monkeypatch, layout, masking):
    monkeypatch.setattr(efficient, "_FEW_SLOTS", 100)
    monkeypatch.setattr(efficient, "_MOST_PADDING", 1)
    monkeypatch.setattr(efficient, "_SMALLEST_TILE", 1000)
    ids = cases.LAYOUTS[layout]
    tensors = inputs(180, torch.float32, DEVICE)
    assert run_recorded(tensors, ids, **cases.MASKINGS[masking]) == {"efficient": (2, 2)}


@on_stand_in
@pytest.mark.parametrize("compiled", [False, True])
def test_many_short_sequences_take_no_more_scratch_space_than_a_few(monkeypatch, compiled):
    monkeypatch.setattr(card, "scratch_slots", 0)
    monkeypatch.setattr(flash, "_FEW_SEGMENTS", 20)
    ids = torch.arange(180) // 3 + 1
    attend = through_the_operators if compiled else segment_attention
    calls = run_recorded(inputs(180, torch.bfloat16, DEVICE), ids, attend, causal=True)
    assert calls == {"flash": (6 if compiled else 3, 3)}
    assert card.scratch_slots == 60 + 128 * 20


@on_stand_in
def test_many_long_sequences_stay_one_call(monkeypatch):
    monkeypatch.setattr(flash, "_FEW_SEGMENTS", 1)
    ids = torch.arange(384) // 128 + 1
    assert run_recorded(inputs(384, torch.bfloat16, DEVICE), ids) == {"flash": (1, 1)}


@on_stand_in
@each_masking
@pytest.mark.parametrize("release", ["2.11.0", "2.12.0"])
@pytest.mark.parametrize("compiled", [False, True])
def test_flash_attention_4_gets_a_window_only_where_torch_passes_it_on(
    monkeypatch, release, masking, compiled
):
    monkeypatch.setattr(card, "flash_replacement", "FA4")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release))
    attend = through_the_operators if compiled else segment_attention
    tensors = inputs(180, torch.bfloat16, DEVICE)
    calls = run_recorded(tensors, cases.PACKED, attend, **cases.MASKINGS[masking])
    assert list(calls) == ["efficient" if "window" in masking and release == "2.11.0" else "flash"]


@on_stand_in
@pytest.mark.parametrize("backend", ["mps", "xpu"])
def test_other_gpus_pack_attend_and_unpack(monkeypatch, backend):
    def step(device):
        grid = inputs(36)[0].view(4, 9, 4, 8).to(device).requires_grad_()
        layout = bridge.plan(MASK.to(device), align=2)
        x = bridge.pack(grid, layout)
        out = bridge.unpack(segment_attention(x, x, x, layout.segment_ids, soft_cap=2.0), layout)
        return [y.cpu() for y in (out, *torch.autograd.grad(out, grid, out))]

    monkeypatch.setattr(card, "backend", backend)
    torch.testing.assert_close(step(DEVICE), step("cpu"))


@on_stand_in
@pytest.mark.parametrize("backend", ["mps", "xpu"])
@pytest.mark.parametrize(
    ("trains", "dropout", "is_torchs"),
    [(False, 0.0, True), (True, 0.0, False), (False, 0.1, False)],
)
def test_other_gpus_get_torchs_kernel_for_a_long_sequence_where_it_keeps_no_scores(
    monkeypatch, backend, trains, dropout, is_torchs
):
    monkeypatch.setattr(card, "backend", backend)
    monkeypatch.setattr(sdpa, "MAX_UNFUSED_LENGTH", 100)
    with recording() as record, torch.set_grad_enabled(trains):
        segment_attention(*inputs(180, device=DEVICE)[:3], cases.PACKED, dropout=dropout)
    is_tiled = "index_add_" in record.operators
    assert is_tiled != is_torchs


@on_stand_in
def test_mps_gets_tiles_where_the_scores_would_be_many(monkeypatch):
    monkeypatch.setattr(card, "backend", "mps")
    monkeypatch.setattr(sdpa, "MAX_UNFUSED_LENGTH", 100)
    monkeypatch.setattr(sdpa, "DEVICE_SCORES", 4 * 150**2 - 1)
    with recording() as record, torch.no_grad():
        segment_attention(*inputs(180, device=DEVICE)[:3], cases.PACKED)
    assert "index_add_" in record.operators


@on_stand_in
def test_dropout_past_32_bits_falls_back_and_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(efficient, "INT32_MAX", 150**2)
    qkv = inputs(180, device=DEVICE)[:3]
    with recording() as record:
        segment_attention(*qkv, cases.PACKED, dropout=0.1)
    assert kernel_calls(record) == {"unfused": True}
    with pytest.raises(ValueError, match="scores of 150 tokens in 32 bits"):
        segment_attention(*qkv, cases.PACKED, dropout=0.1, implementation="varlen")


@on_gpu
@each_dtype
def test_the_output_is_contiguous_and_the_callers_to_change(dtype):
    def doubled(q, k, v, ids):
        out = segment_attention(q.transpose(0, 1).contiguous().transpose(0, 1), k, v, ids)
        assert out.is_contiguous()
        return out.mul_(2) / 2

    tensors = inputs(180, dtype, DEVICE)
    assert_matches_dense(with_gradients(doubled, tensors, cases.PACKED), tensors, cases.PACKED)


@on_stand_in
def test_capture_in_a_cuda_graph_is_refused(monkeypatch):
    monkeypatch.setattr(card, "is_capturing", True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        segment_attention(*inputs(180, device=DEVICE)[:3], cases.PACKED)


@on_stand_in
def test_a_write_to_a_plans_ids_that_torch_does_not_count_stops_the_program():
    ids = bridge.plan(MASK.to(DEVICE)).segment_ids
    ids.held.numpy()[:2] = 0
    with pytest.raises(RuntimeError, match="behind torch's back"):
        segment_attention(*inputs(len(ids), device=DEVICE)[:3], ids)


@on_gpu
def test_the_fallback_runs_with_cudnn_off_and_heads_of_their_own(monkeypatch):
    attend = sdpa.scaled_dot_product_attention
    seen = []

    def watch(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        assert all(x.stride(1) for x in args[:3]), "expanded heads can get another query's mask"
        return attend(*args, **kwargs)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watch)
    torch.backends.cuda.enable_cudnn_sdp(True)
    segment_attention(
        *inputs(180, device=DEVICE, key_heads=1)[:3], cases.PACKED, implementation="sdpa"
    )
    assert seen == [False] * 3 and torch.backends.cuda.cudnn_sdp_enabled()


def through_the_operators(*arguments, **options):
    """The call as `torch.compile` makes it. The stand-in's tensors cannot be traced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", iter([True, *[False] * 99]).__next__)
        return segment_attention(*arguments, **options)


@on_stand_in
@pytest.mark.parametrize("layout", ["packed", "tail", "gaps"])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, {"flash": (1, 1)}), (torch.float32, {"efficient": (2, 1)})],
)
def test_compiled_flash_does_not_run_its_forward_pass_again(layout, dtype, expected):
    tensors = inputs(180, dtype, DEVICE, value_dim=3)
    ids = cases.LAYOUTS[layout]
    assert run_recorded(tensors, ids, through_the_operators, causal=True) == expected


def layers(x, ids, attend=segment_attention):
    """The waits and uploads of three layers, forward and backward."""
    with recording() as record:
        y = x
        for _ in range(3):
            y = attend(y, y, y, ids)
        if y.requires_grad:
            y.sum().backward()
    return record.waits, record.uploads


def hidden(tokens, dtype=torch.bfloat16):
    return inputs(tokens, dtype, DEVICE)[0].requires_grad_()


@on_stand_in
@each_dtype
@pytest.mark.parametrize("route", ["numpy", "jit"])
@pytest.mark.parametrize("options", [{}, {"capacity": 32}, {"align": 4}])
@pytest.mark.parametrize(
    "attend",
    [
        segment_attention,
        through_the_operators,
        lambda q, k, v, ids: segment_attention(q[None], k[None], v[None], ids[None])[0],
        functools.partial(checkpoint, segment_attention, use_reentrant=True),
    ],
    ids=["eager", "compiled", "a view", "checkpointed"],
)
def test_a_layer_given_a_plans_ids_neither_waits_nor_uploads(attend, options, route, dtype):
    with bridge.planning(route):
        layout = bridge.plan(MASK.to(DEVICE), **options)
    assert layers(hidden(layout.capacity, dtype), layout.segment_ids, attend) == (0, 0)


@on_stand_in
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nor_does_one_given_a_plan_that_was_moved_from_the_host(mode):
    with mode():
        layout = bridge.plan(MASK, capacity=20).to(DEVICE, non_blocking=True)
    assert layers(hidden(20), layout.segment_ids) == (0, 0)
    packed = bridge.pack(MASK.to(DEVICE), layout)
    assert torch.equal(bridge.unpack(packed.cpu(), layout.to("cpu")), MASK)


@on_stand_in
def test_nor_does_one_in_inference_mode_or_given_other_ids_that_the_bridge_made():
    with torch.inference_mode():
        assert layers(hidden(17), bridge.plan(MASK.to(DEVICE)).segment_ids) == (0, 0)
    positions, offsets = (torch.tensor(x).to(DEVICE) for x in ([0, 1, 0, 1, 2], [0, 1, 3]))
    assert layers(hidden(5), bridge.segment_ids_from_positions(positions)) == (0, 0)
    assert layers(hidden(5), bridge.segment_ids_from_cu_seqlens(offsets, capacity=5)) == (0, 0)


@on_stand_in
def test_ids_from_elsewhere_are_uploaded_once_and_waited_for_only_on_the_device():
    assert layers(hidden(6), torch.tensor([1, 1, 1, 1, 2, 2])) == (0, 1)
    assert layers(hidden(6), torch.tensor([1, 2, 2, 2, 2, 2]).to(DEVICE)) == (3, 1)


@on_gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plans_ids_are_read_again_once_written_to(mode):
    with mode():
        ids = bridge.plan(MASK.to(DEVICE)).segment_ids
        ids[:2] = 0
    tensors = inputs(len(ids), device=DEVICE)
    assert_matches_dense(with_gradients(segment_attention, tensors, ids), tensors, ids)


@on_stand_in
def test_planning_waits_once():
    mask = MASK.to(DEVICE)
    with recording() as record:
        bridge.plan(mask, align=2)
        assert record.waits == 1
        bridge.preprocess_packed_seqs(mask, mask.long(), mask, 2)
    assert record.waits == 2


@on_stand_in
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_a_tensor_on_any_gpu_and_at_any_address_crosses(index, start):
    x = torch.arange(5.0).to(f"gpu:{index}")[start:]
    assert bridge.to_jax(x).tolist() == x.tolist()
    y = bridge.wrap(jnp.square)(x)
    assert (y.device, y.tolist()) == (x.device, x.square().tolist())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_second_real_gpu_crosses():
    x = torch.arange(5.0, device="cuda:1")[1:]
    assert torch.equal(bridge.wrap(jnp.square)(x), x.square())


@on_stand_in
def test_the_default_route_starts_no_jax():
    program = """
import torch, torch_bridge as bridge, tests.stand_ins
from jax._src import xla_bridge
mask = torch.ones(2048, 1024, dtype=torch.int64).to("gpu")
bridge.preprocess_packed_seqs(mask, mask, mask, 2)
ids = bridge.plan(mask[:2, :3]).segment_ids
x = torch.ones(6, 1, 8).to("gpu")
bridge.segment_pool(bridge.segment_attention(x, x, x, ids), ids, num_segments=2)
bridge.next_token_labels(bridge.segment_positions(ids), ids)
bridge.merge_multimodal_embeddings(ids, x[:, 0], x[:3, 0].clone(), 2)
print(xla_bridge.backends_are_initialized())
with bridge.planning("jit"):
    bridge.plan(mask[:2, :3])
print(xla_bridge.backends_are_initialized())
"""
    assert output_of("-c", program).split() == ["False", "True"]


@on_stand_in
def test_the_stand_in_has_the_faults_of_the_real_kernels():
    q = inputs(8, torch.bfloat16, DEVICE)[0].requires_grad_()
    offsets = torch.tensor([0, 6], dtype=torch.int32).to(DEVICE)
    spans = offsets, offsets, 6, 6
    out = torch.ops.aten._flash_attention_forward(q, q, q, *spans, 0.0, True, False, scale=1.0)[0]
    (gradient,) = torch.autograd.grad(out[:6].sum(), q)
    assert out[6:].isnan().all() and gradient[6:].isnan().all() and gradient[:6].isfinite().all()
    with pytest.raises(AssertionError, match="half precision"):
        torch.ops.aten._flash_attention_forward(*[q.float()] * 3, *spans, 0.0, True, False)

    x = q.detach().float()[None, :6]
    for dropout, window, is_right in ((0.0, None, True), (0.5, None, False), (0.0, 2, False)):
        v = x.clone().requires_grad_()
        out = torch.ops.aten._efficient_attention_forward(
            x / 9, x, v, None, *spans, dropout, 1, True, scale=1.0, window_size=window
        )[0]
        # The output is linear in v, so a right gradient gives the same sum.
        gap = (torch.autograd.grad(out, v, x)[0] * v).sum() - (out * x).sum()
        assert (abs(gap.item()) < 1e-3) == is_right
