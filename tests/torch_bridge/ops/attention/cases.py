"""What the tests of torch's attention kernels share."""

import numpy as np
import torch

import torch_bridge
from tests.backends import normal


def runs(ids, lengths):
    return torch.tensor(np.repeat(ids, lengths), dtype=torch.int32)


PACKED = runs([1, 2, 3], [150, 1, 29])
TAIL = runs([1, 2, 0], [150, 23, 7])
GAPS = runs([1, 0, 2, 3, 0], [140, 3, 1, 30, 6])
SCATTERED = torch.tensor(np.random.default_rng(0).integers(0, 3, 180), dtype=torch.int32)
LAYOUTS = {"packed": PACKED, "tail": TAIL, "gaps": GAPS, "scattered": SCATTERED}
MASKINGS = {
    "full": {},
    "causal": {"causal": True},
    "causal window": {"causal": True, "window": (5, 0)},
    "window": {"window": (3, 20)},
}


def tree(seed, device="cpu"):
    """Two prompts with three responses each, in a buffer of 180."""
    ids = torch.tensor(np.random.default_rng(seed).integers(1, 99, (6, 50)))
    ids[:3, : 30 + seed] = ids[0, : 30 + seed].clone()
    ids[3:, :35] = 7
    return torch_bridge.plan_shared(ids.to(device), (ids != 0).to(device), capacity=180).branches


KINDS = {
    "branches": lambda seed: (tree(seed), {"causal": True}),
    "branches in a window": lambda seed: (tree(seed), {"causal": True, "window": (25, 0)}),
    "cross": lambda seed: (GAPS, {"key_segment_ids": runs([3, 1, 2], [99, 70 + seed, 11 - seed])}),
    "blocks": lambda seed: (GAPS, {"causal": True, "block_ids": SCATTERED.roll(seed)}),
    "capped": lambda seed: (GAPS.roll(seed), {"soft_cap": 2.0, "sinks": torch.arange(4.0)}),
}
"""`seed -> (ids, options)`, for 180 slots."""


def inputs(tokens, dtype=torch.float32, device="cpu", heads=4, key_heads=2, dim=8, value_dim=8):
    """`q, k, v, d_out`"""
    shapes = (heads, dim), (key_heads, dim), (key_heads, value_dim), (heads, value_dim)
    made = (torch.tensor(normal(seed, tokens, *shape)) for seed, shape in enumerate(shapes))
    return [x.to(dtype).to(device) for x in made]


def with_gradients(attend, tensors, ids, **options):
    """`out, dq, dk, dv`"""
    *qkv, d_out = tensors
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = attend(*qkv, ids, **options)
    return [out.detach(), *torch.autograd.grad(out, qkv, d_out)]


def dense(q, k, v, ids, **options):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    is_real = getattr(ids, "ids", ids) != 0
    seen = torch_bridge.segment_mask(ids, **options) | ~is_real[:, None]
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v) * is_real[:, None, None]


def assert_matches_dense(results, tensors, ids, **options):
    expected = with_gradients(dense, [x.cpu().double() for x in tensors], ids.to("cpu"), **options)
    tolerance = max(2e-5, 4 * torch.finfo(tensors[0].dtype).eps)
    assert {x.dtype for x in results} == {tensors[0].dtype}
    got = [x.cpu().double() for x in results]
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def assert_dropout_is_one_mask(attend, ids, dtype, device, **options):
    """With v the identity, the output is the weights that dropout left. Gradients must follow."""
    tokens = ids.shape[0]
    torch_dtype = {"dtype": dtype, "device": device}
    q, k, _, d_out = inputs(tokens, heads=2, key_heads=2, value_dim=tokens, **torch_dtype)
    v = torch.eye(tokens)[:, None].repeat(1, 2, 1).to(dtype).to(device)
    got = with_gradients(attend, (q, k, v, d_out), ids.to(device), dropout=0.25, **options)
    got, wide = ([x.cpu().double() for x in tensors] for tensors in (got, (q, k, v, d_out)))
    is_kept = got[0] != 0
    is_seen = dense(*wide[:3], ids, **options) != 0
    assert 0.68 < is_kept.sum() / is_seen.sum() < 0.82

    def dropped(q, k, v, ids):
        weights = dense(q, k, wide[2], ids, **options) * is_kept / 0.75
        return torch.einsum("qhk,khd->qhd", weights, v)

    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(
        got, with_gradients(dropped, wide, ids), atol=tolerance, rtol=tolerance
    )
