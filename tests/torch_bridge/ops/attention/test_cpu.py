"""`segment_attention` on a CPU: its kernels, its memory, and `torch.compile`."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from jaxpack._core.shared_layout import Branches
from tests.torch_bridge.ops.attention import cases
from tests.torch_bridge.ops.attention.cases import assert_matches_dense, inputs, with_gradients
from torch_bridge import plan_shared, segment_attention
from torch_bridge._interop import compat
from torch_bridge._ops.attention import choice, sdpa, tiled

X = inputs(7)[0]
IDS = torch.tensor([1, 1, 1, 0, 2, 2, 0])
whole_graphs = pytest.mark.skipif(torch.__version__ < "2.13", reason="supported from torch 2.13")


@pytest.fixture
def in_tiles(monkeypatch):
    """Send every call to the last resort, in several steps of several tiles."""
    monkeypatch.setitem(choice.KERNELS, None, (tiled.KERNEL,))
    monkeypatch.setattr(tiled, "_TILE", 16)
    monkeypatch.setattr(tiled, "_CPU_SCORES", 8000)


@pytest.mark.parametrize(("name", "match"), [("varlen", "needs CUDA"), ("npu", "needs npu")])
def test_a_kernel_asked_for_where_it_cannot_run(name, match):
    with pytest.raises(ValueError, match=match):
        segment_attention(X, X, X, IDS, implementation=name)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("other", ["key_segment_ids", "block_ids"])
def test_an_id_below_zero_is_filler_and_in_no_block(other, compiled):
    torch.compiler.reset()
    attend = segment_attention
    if compiled:
        attend = torch.compile(segment_attention, backend="aot_eager")
    others = torch.tensor([0, 0, 1, 1, 0, 2, 2])
    options = {"causal": other == "block_ids"}
    expected = segment_attention(X, X, X, IDS, **options, **{other: others})
    options[other] = others.where(others > 0, -1)
    torch.testing.assert_close(attend(X, X, X, IDS.where(IDS > 0, -1), **options), expected)


def test_dropout_drops_weights_and_keeps_their_mean():
    torch.manual_seed(0)
    v = torch.ones(400, 4, 1)
    ids = torch.arange(400) // 20 + 1
    out = segment_attention(v, v, v, ids, dropout=0.5)
    assert out.std() > 0.1 and abs(out.mean() - 1) < 0.03


@pytest.mark.parametrize("can_use", [compat.can_use_flash, compat.can_use_efficient])
def test_torch_itself_answers_whether_it_has_a_kernel(can_use):
    assert can_use(torch.device("cpu"), torch.float16, 64, True) is False


@pytest.mark.parametrize("dropout", [False, True])
def test_torch_itself_answers_whether_sdpa_is_fused(dropout):
    assert compat.sdpa_is_fused(torch.device("cpu"), torch.float32, 64, dropout, True) != dropout


class Arguments(TorchDispatchMode):
    """Keeps the arguments of the last attention operator by name, and runs none of them."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if "attention" not in operator.name():
            return operator(*args, **kwargs)
        defaults = {x.name: x.default_value for x in operator._schema.arguments}
        self.given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        return tuple(X if str(r.type) == "Tensor" else 0 for r in operator._schema.returns)


def test_the_calls_of_the_cuda_operators_fit_this_release_of_torch():
    spans = compat.Varlen(IDS, IDS, 4, 5)
    flash = compat.FlashSettings(spans, 0.25, False, 2.0, 3, None)
    efficient = compat.EfficientSettings(2.0, 1, 0.25, varlen=spans, window=3)
    for_flash = {"max_k": 5, "is_causal": False, "window_size_left": 3, "window_size_right": None}
    for_efficient = {"max_seqlen_k": 5, "custom_mask_type": 1, "window_size": 3, "bias": None}
    for call, settings, tensors, expected in (
        (compat.flash_forward, flash, 3, for_flash),
        (compat.flash_backward, flash, 6, for_flash),
        (compat.efficient_forward, efficient, 3, for_efficient | {"compute_log_sumexp": True}),
        (compat.efficient_backward, efficient, 8, for_efficient),
    ):
        with Arguments() as seen:
            call(settings, *[X] * tensors)
        expected = {**expected, "dropout_p": 0.25, "scale": 2.0}
        assert {name: seen.given[name] for name in expected} == expected


@pytest.mark.usefixtures("in_tiles")
@pytest.mark.parametrize("layout", cases.LAYOUTS)
@pytest.mark.parametrize("masking", cases.MASKINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_match_dense_attention(layout, masking, dtype):
    ids = cases.LAYOUTS[layout]
    options = cases.MASKINGS[masking]
    tensors = inputs(180, dtype, value_dim=3)
    results = with_gradients(segment_attention, tensors, ids, **options)
    assert_matches_dense(results, tensors, ids, **options)


@pytest.mark.usefixtures("in_tiles")
@pytest.mark.parametrize("masking", cases.MASKINGS)
def test_tiles_drop_the_same_weights_in_both_passes(masking):
    options = cases.MASKINGS[masking]
    cases.assert_dropout_is_one_mask(segment_attention, cases.GAPS, torch.float32, "cpu", **options)


@pytest.mark.usefixtures("in_tiles")
def test_tiles_keep_a_nan_in_its_sequence():
    clean = inputs(180)
    dirty = [x.masked_fill((cases.GAPS != 1)[:, None, None], torch.nan) for x in clean]
    got, expected = (with_gradients(segment_attention, x, cases.GAPS) for x in (dirty, clean))
    assert all(torch.equal(a[:140], b[:140]) for a, b in zip(got, expected, strict=True))


@pytest.mark.usefixtures("in_tiles")
def test_tiles_have_a_second_derivative():
    x = inputs(7, torch.float64, heads=2, dim=2)[0].requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: segment_attention(x, x, x, IDS, window=(1, 0)), x)


@pytest.mark.usefixtures("in_tiles")
def test_tiles_sum_in_float32_under_autocast():
    v = torch.full((600, 1, 8), 3.0)
    with torch.autocast("cpu", torch.bfloat16):
        out = segment_attention(0 * v, v, v, torch.ones(600, dtype=torch.int32))
    assert out.dtype == torch.bfloat16 and (out == 3).all()


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, {}),
        ({"window": (128, 0)}, {}),
        ({"window": (3000, 3000)}, {}),
        ({"dropout": 0.1, "causal": True}, {}),
        ({}, {"value_dim": 4}),
        ({"soft_cap": 5.0, "sinks": torch.zeros(2)}, {}),
        ({"causal": True, "block_ids": (torch.arange(4096) < 3000).int()}, {}),
        ({"key_segment_ids": torch.ones(4096, dtype=torch.int32)}, {}),
    ],
)
def test_no_tensor_made_or_kept_is_quadratic_in_a_sequence(options, shape):
    tensors = inputs(4096, heads=2, key_heads=1, **shape)
    kept = []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with Largest() as largest, keeping:
        with_gradients(segment_attention, tensors, torch.ones(4096, dtype=torch.int32), **options)
    assert max(largest.elements, sum(x.numel() for x in kept)) <= 4096**2 / 16


def test_long_branches_need_no_quadratic_mask():
    ids = torch.ones(2, 3072, dtype=torch.int64)
    ids[1, 2048:] = 2
    branches = plan_shared(ids, ids != 0).branches
    with Largest() as largest:
        with_gradients(segment_attention, inputs(4096, heads=2, key_heads=1), branches, causal=True)
    assert largest.elements <= 4096**2 / 16


def test_a_prefix_is_kept_once_for_all_its_branches():
    ids = torch.ones(32, 132, dtype=torch.int64)
    ids[:, 128:] = 2 + torch.arange(32)[:, None]
    q, k, v = (x.requires_grad_() for x in inputs(256, heads=2, key_heads=2)[:3])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        out = segment_attention(q, k, v, plan_shared(ids, ids != 0).branches, causal=True)
    assert sum(x.numel() for x in kept) < 5 * q.numel()
    out.mul_(2).sum().backward()
    torch.testing.assert_close(v.grad.sum(), torch.tensor(2.0 * v.numel()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_trees_that_fork_everywhere_in_several_rows(dtype, seed):
    grids = torch.randint(2, (2, 12, 9), generator=torch.Generator().manual_seed(seed))
    trees = [vars(plan_shared(x, x >= 0, capacity=90).branches).values() for x in grids]
    branches = Branches(*map(torch.stack, zip(*trees, strict=True)))
    q, k, v, d_out = (x.unflatten(0, (2, 90)) for x in inputs(180))
    results = with_gradients(
        segment_attention, [x.to(dtype) for x in (q, k, v, d_out)], branches, causal=True
    )
    assert {x.dtype for x in results} == {dtype}
    with mock.patch.dict(choice.KERNELS, {None: (tiled.KERNEL,)}):
        expected = with_gradients(segment_attention, (q, k, v, d_out), branches, causal=True)
    tolerance = 0.1 if dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=0, check_dtype=False)


@whole_graphs
@pytest.mark.parametrize("kind", cases.KINDS)
def test_every_option_compiles_whole_and_once(kind):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    tensors = inputs(180)
    compiled = torch.compile(segment_attention, fullgraph=True, backend=counter)
    for seed in range(2):
        ids, options = cases.KINDS[kind](seed)
        got, expected = (
            with_gradients(attend, tensors, ids, **options)
            for attend in (compiled, segment_attention)
        )
        torch.testing.assert_close(got, expected)
    assert counter.frame_count == 1


@whole_graphs
def test_compiled_sinks_get_their_gradient():
    def gradient(attend):
        sinks = torch.arange(4.0, requires_grad=True)
        return torch.autograd.grad(attend(X, X, X, IDS, sinks=sinks).square().sum(), sinks)

    compiled = torch.compile(segment_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradient(compiled), gradient(segment_attention))


@pytest.mark.usefixtures("in_tiles")
@pytest.mark.parametrize("kind", ["branches", "branches in a window", "cross", "blocks"])
def test_tiles_take_every_rule_with_and_without_dropout(kind):
    ids, options = cases.KINDS[kind](0)
    tensors = inputs(180)
    results = with_gradients(segment_attention, tensors, ids, **options)
    assert_matches_dense(results, tensors, ids, **options)
    cases.assert_dropout_is_one_mask(segment_attention, ids, torch.float32, "cpu", **options)


def test_the_work_of_a_window_is_tokens_times_window():
    def work(tokens):
        with FlopCounterMode(display=False) as counter:
            ids = torch.ones(tokens, dtype=torch.int32)
            with_gradients(segment_attention, inputs(tokens), ids, window=(128, 0))
        return counter.get_total_flops()

    assert 0 < work(8 * 1024) <= 8 * work(1024)


def test_a_short_sequence_with_a_window_stays_with_sdpa():
    ids = torch.ones(sdpa.MAX_UNFUSED_LENGTH, dtype=torch.int32)
    with torch.profiler.profile() as profile:
        segment_attention(*inputs(len(ids))[:3], ids, window=(3, 3))
    assert "aten::scaled_dot_product_attention" in {event.name for event in profile.events()}


def test_tiles_work_under_vmap_and_on_meta_tensors():
    x = inputs(600)[0]
    ids = torch.ones(600, dtype=torch.int32)

    def attend(x, **options):
        return segment_attention(x, x, x, ids, window=(2, 0), **options)

    torch.testing.assert_close(torch.vmap(attend)(torch.stack([-x, x]))[1], attend(x))
    assert attend(x.to("meta"), dropout=0.1).shape == x.shape


@pytest.mark.parametrize("mapped", range(4), ids=["q", "k", "v", "sinks"])
@whole_graphs
def test_tiles_and_their_gradients_map_over_any_one_input(mapped):
    tensors = [*inputs(7)[:3], torch.arange(4.0)]

    @functools.partial(torch.func.grad_and_value, argnums=(0, 1, 2, 3))
    def run(q, k, v, sinks):
        return segment_attention(q, k, v, IDS, sinks=sinks, soft_cap=2.0).sum()

    def with_one(x):
        return run(*tensors[:mapped], x, *tensors[mapped + 1 :])

    got = torch.vmap(with_one)(torch.stack([-tensors[mapped], tensors[mapped]]))
    torch.testing.assert_close([x[1] for x in tree_leaves(got)], tree_leaves(run(*tensors)))


def test_a_call_on_fake_tensors_leaves_nothing_behind_for_a_real_one():
    ids = torch.tensor([1, 0, 1, 0, 3, 3, 9])
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = mode.from_tensor(X)
        segment_attention(fake, fake, fake, ids)
    assert type(segment_attention(X, X, X, ids)) is torch.Tensor


def test_ids_that_are_refilled_behind_torchs_back_are_read_again():
    ids = cases.PACKED.clone()
    tensors = inputs(180)
    with_gradients(segment_attention, tensors, ids)
    ids.numpy()[:] = cases.GAPS
    assert_matches_dense(with_gradients(segment_attention, tensors, ids), tensors, cases.GAPS)


@whole_graphs
@pytest.mark.parametrize("masking", ["causal", "window"])
def test_new_batches_compile_nothing(masking):
    torch.compiler.reset()
    options = cases.MASKINGS[masking]
    counter = CompileCounterWithBackend("aot_eager")
    attend = functools.partial(segment_attention, **options)
    compiled = torch.compile(lambda *x: attend(*x), fullgraph=True, backend=counter)
    longer = [cases.runs([1, 2], [n, 3]) for n in (9, 30, 600)]
    for number, ids in enumerate([*cases.LAYOUTS.values(), 0 * cases.PACKED, *longer]):
        tensors = inputs(len(ids))
        assert_matches_dense(with_gradients(compiled, tensors, ids), tensors, ids, **options)
        assert counter.frame_count == (1 if number < 5 else 2), "one more, for a dynamic size"


@whole_graphs
def test_the_default_compiler_takes_it_whole():
    def layer(q, k, v, ids):
        return segment_attention(q.transpose(0, 1), k, v, ids, causal=True)

    torch.compiler.reset()
    q, *rest = tensors = inputs(180)
    heads_first = [q.transpose(0, 1).contiguous(), *rest]
    out, dq, *others = with_gradients(torch.compile(layer, fullgraph=True), heads_first, cases.GAPS)
    assert_matches_dense([out, dq.transpose(0, 1), *others], tensors, cases.GAPS, causal=True)


@whole_graphs
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_dropout_drops_the_same_weights_in_both_passes(checkpointed):
    def layer(*arguments, **options):
        if checkpointed:
            return checkpoint(segment_attention, *arguments, use_reentrant=False, **options)
        return segment_attention(*arguments, **options)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    cases.assert_dropout_is_one_mask(compiled, cases.GAPS, torch.float32, "cpu", causal=True)


@whole_graphs
def test_compiled_dropout_is_not_upset_by_other_users_of_the_generator():
    class Drawing(TorchDispatchMode):
        """Draws between operators, as another thread might."""

        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            torch.rand(next(counts))
            if operator.namespace != "jaxpack":
                return operator(*args, **kwargs or {})
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)

    def attend(q, k, v, ids, dropout):
        arguments = None, q, k, v, None, seed, ids, *[None] * 6, dropout, None
        return torch.ops.jaxpack.attention(*arguments)[0]

    counts = itertools.count(1)
    seed = torch.tensor(5)
    with Drawing():
        cases.assert_dropout_is_one_mask(attend, cases.GAPS, torch.float32, "cpu")


@whole_graphs
def test_compiled_dropout_differs_between_layers_and_steps():
    def layers(x):
        return [segment_attention(x, x, x, IDS, dropout=0.5) for _ in range(2)]

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    outputs = [*compiled(X), *compiled(X)]
    assert len({out.sum().item() for out in outputs}) == 4


@whole_graphs
def test_the_operator_keeps_torchs_rules():
    q, k, v = (x.requires_grad_() for x in inputs(180)[:3])
    arguments = None, q, k, v, None, None, cases.GAPS, None, None, None, 5, 0, None, 0.0, None
    torch.library.opcheck(torch.ops.jaxpack.attention.default, arguments)
