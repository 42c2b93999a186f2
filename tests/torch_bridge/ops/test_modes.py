"""The bridge under torch's dtypes, strides, modes, threads, workers and compiler."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader

import jaxpack
import torch_bridge as bridge
from tests.compilations import compilations

MASK = torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0], [1, 0, 1, 0]])
X = torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(0))
DOUBLE = bridge.wrap(lambda x: x + x, x64=True)


def through_pack(x, mask):
    layout = bridge.plan(mask, align=2)
    return bridge.unpack(bridge.pack({"x": x}, layout)["x"], layout)


def through_unpad(x, mask):
    tokens, indices = bridge.unpad_input(x, mask)[:2]
    return bridge.pad_input(tokens, indices, mask.shape[0], mask.shape[1])[0]


def through_preprocess(x, mask):
    _, _, packed, *spans = bridge.preprocess_packed_seqs(mask, x[..., 0], mask, 2)
    return bridge.postprocess_packed_seqs(packed, *spans, mask.shape[1])


def through_merge(x, mask):
    return bridge.merge_multimodal_embeddings(mask, x.clone(), [x[0], x[1, :2]], [1])


def through_segments(x, mask):
    ids = bridge.segment_ids_from_positions(bridge.segment_positions(mask))
    labels = bridge.next_token_labels(x[..., 0], ids, ignore_index=0)
    return bridge.segment_pool(x, ids, num_segments=4) + labels[..., None]


def through_attention(x, mask):
    return bridge.segment_attention(*[x[:, :, None]] * 3, mask, causal=True)


def through_wrap(x, mask):
    return DOUBLE(x)


MOVES = [through_pack, through_unpad, through_preprocess, through_merge]
ALL = [*MOVES, through_segments, through_attention, through_wrap]


@pytest.mark.parametrize("program", ALL)
def test_gradcheck(program):
    assert torch.autograd.gradcheck(program, (X.double().requires_grad_(), MASK))


@pytest.mark.parametrize("program", MOVES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.int64])
def test_moves_are_exact_in_any_dtype(program, dtype):
    x = (X * 2**40).long() + 1 if dtype == torch.int64 else X.relu().to(dtype)
    sources = program(torch.arange(1, 25).view(3, 4, 2), MASK)
    expected = torch.cat([x.new_zeros(1), x.flatten()])[sources]
    torch.testing.assert_close(program(x, MASK.to(dtype)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("program", ALL)
def test_odd_strides(program):
    def stepped(x):
        return x.repeat_interleave(2, dim=1)[:, ::2]

    def transposed(x):
        return x.transpose(0, 1).contiguous().transpose(0, 1)

    for odd in (stepped, transposed):
        torch.testing.assert_close(program(odd(X), odd(MASK)), program(X, MASK))
    expanded = X[:1].expand(3, 4, 2), torch.tensor([[0, 1, 1, 0]]).expand(3, 4)
    torch.testing.assert_close(program(*expanded), program(*(x.contiguous() for x in expanded)))


@pytest.mark.parametrize("program", ALL)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(program, mode):
    x = X.clone().requires_grad_()
    with mode():
        quiet = program(x, MASK.clone())
    assert not quiet.requires_grad and torch.equal(quiet, program(x, MASK))


@pytest.mark.parametrize("program", ALL)
def test_autocast(program):
    weight = torch.eye(2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = program(X @ weight, MASK)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and weight.grad.any()
    torch.testing.assert_close(out.float(), program(X, MASK), atol=0.05, rtol=0.02)


def test_threads():
    def jitted(job):
        with bridge.planning("jit"):
            return job[0](job[1], MASK)

    jobs = [
        (p, X.to(dtype) + i)
        for i in range(6)
        for p in ALL
        for dtype in (torch.float32, torch.float64)
    ]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(jitted, jobs))
    torch.testing.assert_close(got, [program(x, MASK) for program, x in jobs])


@pytest.mark.parametrize("program", ALL)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_inside_a_compiled_model(program, fullgraph):
    if fullgraph and torch.__version__ < "2.13":
        pytest.skip("whole graphs are supported from torch 2.13")

    def model(x, mask):
        return program(x.sin(), mask).cos()

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    for mask in (MASK, torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 1]])):
        x = X.clone().requires_grad_()
        results = [
            (y, torch.autograd.grad(y.sum(), x)) for y in (compiled(x, mask), model(x, mask))
        ]
        torch.testing.assert_close(*results)


def test_planning_nests_and_is_local_to_its_thread():
    def compiles(width):
        with compilations() as seen:
            bridge.plan(torch.ones(2, width), align=7)
        return bool(seen)

    with bridge.planning("jit"), ThreadPoolExecutor(1) as pool:
        with bridge.planning("numpy"):
            assert not compiles(2)
        assert compiles(4) and not pool.submit(compiles, 8).result()
    with pytest.raises(ValueError, match="route must be one of"), bridge.planning("jax"):
        pass
    assert not compiles(16)


def test_a_new_width_at_each_call_compiles_little():
    random = torch.Generator().manual_seed(0)
    with compilations() as seen, bridge.planning("jit"):
        for width in torch.randperm(801, generator=random)[:300].add(200).tolist():
            mask = torch.arange(width) < torch.randint(width * 2 // 3, (32, 1), generator=random)
            ids = torch.arange(mask.numel()).view(mask.shape)
            assert torch.equal(bridge.preprocess_packed_seqs(ids, None, mask, 1)[0][0], ids[mask])
    assert 1 <= len(seen) <= 16


@pytest.mark.parametrize("route", ["numpy", "jit"])
def test_writing_to_one_result_changes_no_other(route):
    def results():
        with bridge.planning(route):
            return bridge.preprocess_packed_seqs(MASK, MASK, MASK.bool(), 1)

    expected = [x.clone() for x in results()]
    for _ in range(2):
        for got, wanted in zip(results(), expected, strict=True):
            assert torch.equal(got, wanted)
            got.fill_(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_are_moved_bit_for_bit(dtype):
    x = torch.randint(256, (3, 4, 4096), dtype=torch.uint8).view(dtype)
    expected = torch.where(MASK[..., None] > 0, x.view(torch.uint8), 0)
    assert torch.equal(through_unpad(x, MASK).view(torch.uint8), expected)


@pytest.mark.parametrize(
    "embeds", [X.clone(), X.transpose(0, 1).contiguous().transpose(0, 1), X.clone()[..., :1]]
)
def test_the_merge_writes_in_place_and_only_if_all_is_well(embeds):
    before = embeds.clone()
    rows = torch.full((6, embeds.shape[-1]), 7.0)
    with pytest.raises(ValueError, match="to 6 placeholders"):
        bridge.merge_multimodal_embeddings(MASK, embeds, {1: rows, 0: rows[:5]})
    assert torch.equal(embeds, before)
    assert bridge.merge_multimodal_embeddings(MASK, embeds, rows, 1) is embeds
    assert torch.equal(embeds, torch.where(MASK[..., None] > 0, 7, before))


def test_the_merge_refuses_an_expanded_destination():
    with pytest.raises(ValueError, match="expanded"):
        bridge.merge_multimodal_embeddings(MASK, X[:1].expand(3, 4, 2), torch.ones(6, 2), 1)


def in_worker(_):
    mask = torch.ones(2048, 1024, dtype=torch.int64)
    errors = []
    for call in (lambda: DOUBLE(X), lambda: jaxpack.plan([[1, 1, 0]])):
        with pytest.raises(RuntimeError, match="forked") as caught:
            call()
        errors.append(str(caught.value))
    with bridge.planning("jit"):
        return bridge.preprocess_packed_seqs(mask, None, mask, 8)[0].sum(), errors


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_packs_and_never_hangs():
    jnp.ones(2).block_until_ready()
    loader = DataLoader(
        [0], collate_fn=in_worker, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    ((total, errors),) = loader
    assert (total, len(errors)) == (2048 * 1024, 2)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older vmap refuses int32 indices")
@pytest.mark.parametrize("program", ALL)
@pytest.mark.parametrize("route", ["numpy", "jit"])
def test_torch_func(program, route):
    def loss(x, mask):
        return program(x, mask).sin().sum()

    batch = torch.stack([X, 2 * X]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(loss(x, MASK) for x in batch), batch)
    with bridge.planning(route):
        got = torch.func.vmap(torch.func.grad(loss), (0, None))(batch.detach(), MASK)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "first", "last"])
def test_torch_func_maps_over_pooled_values(mode):
    def loss(x):
        return bridge.segment_pool(x, MASK, num_segments=2, mode=mode).square().sum()

    batch = torch.stack([X, -X]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(loss, batch)), batch)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(batch.detach()), expected)


def test_torch_func_maps_over_a_dense_mask():
    assert torch.equal(torch.func.vmap(bridge.segment_mask)(MASK), bridge.segment_mask(MASK))


def test_a_maximum_that_overflowed_keeps_its_gradient():
    x = torch.tensor([1, torch.inf, -torch.inf, 2, torch.nan, torch.nan], requires_grad=True)
    pooled = bridge.segment_pool(x, [1, 1, 2, 3, 3, 0], num_segments=3, mode="max")
    torch.testing.assert_close(pooled, x[[1, 2, 4]], equal_nan=True)
    assert torch.autograd.grad(pooled.sum(), x)[0].tolist() == [0, 1, 1, 0, 1, 0]


def test_torch_func_cannot_map_over_ids():
    with pytest.raises(ValueError, match="cannot map over a mask or segment ids"):
        torch.func.vmap(bridge.segment_positions)(MASK)


@pytest.mark.parametrize("route", ["numpy", "jit"])
def test_a_plan_from_inference_mode_serves_a_training_step(route):
    with torch.inference_mode(), bridge.planning(route):
        layout = bridge.plan(MASK.clone(), capacity=8)
        indices = bridge.unpad_input(X, MASK)[1]
    x = X.clone().requires_grad_()
    table = torch.nn.Embedding(4, 2)
    packed = bridge.pack(x, layout) + table(layout.positions)
    (
        bridge.unpack(packed, layout) + bridge.pad_input(packed[:6], indices, 3, 4)[0]
    ).sum().backward()
    assert torch.equal(x.grad[..., 0], 2.0 * MASK)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="whole graphs are supported from 2.13")
@pytest.mark.parametrize("options", [{}, {"capacity": 8}, {"capacity": jaxpack.Buckets([4, 8])}])
def test_a_whole_graph_plans(options):
    def program(x, mask):
        layout = bridge.plan(mask, **options)
        return layout.segment_ids, bridge.unpack(bridge.pack(x, layout), layout)

    torch.compiler.reset()
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    for mask in (MASK, MASK.triu()):
        torch.testing.assert_close(compiled(X, mask), program(X, mask))


def test_a_learned_scale_gets_its_gradient():
    q = X.double()[:, :, None]
    scale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def attend(scale):
        return bridge.segment_attention(q, q, q, MASK, scale=scale)

    torch.testing.assert_close(attend(scale), attend(0.7))
    assert torch.autograd.gradcheck(attend, scale)
    with pytest.raises(ValueError, match="scale must be one number"):
        attend(torch.ones(2))


def test_a_learned_fill_is_refused():
    with pytest.raises(TypeError, match="needs a gradient"):
        bridge.pack(X, bridge.plan(MASK, align=2), fill=torch.nn.Parameter(torch.tensor(1.0)))


def test_refilling_a_numpy_array_changes_no_gradient():
    x = torch.ones(2, requires_grad=True)
    indices = torch.tensor([0, 1]).numpy()
    padded = bridge.pad_input(x, indices, 1, 4)[0]
    indices[:] = 2, 3
    (padded * torch.arange(4)).sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("program", "match"),
    [
        (lambda x: bridge.pack(x, bridge.plan_shared(MASK, MASK)), "differs between rows"),
        (lambda x: bridge.pad_input(x[0], torch.tensor([0, 1, 2, -2]), 3, 4), "indices holds -2"),
        (lambda x: bridge.unpad_input(x, MASK, 1 - MASK)[0], "unused_mask"),
        (
            lambda x: bridge.merge_multimodal_embeddings(MASK, x, X, 1, num_embeddings=6),
            "one number",
        ),
    ],
)
def test_a_compiled_model_keeps_the_checks(program, match):
    torch.compiler.reset()
    with pytest.raises(ValueError, match=match):
        torch.compile(program, backend="aot_eager")(X.clone())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "fx"])
def test_a_trace_does_not_keep_the_ids_that_it_was_made_with(trace):
    mask = torch.tensor([[True, False], [True, True]])
    ids = torch.tensor([[5, 0], [6, 7]])
    traced = trace(lambda x: bridge.preprocess_packed_seqs(x, None, mask, 2)[0], ids)
    assert traced(ids + 1).tolist() == [[6, 0, 7, 8]]
