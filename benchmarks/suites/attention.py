"""Attention and log-probabilities, forward plus backward"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxpack
import torch_bridge
from benchmarks.batches import FILLS, normal, padded_batch, pairs, tokens_saved
from benchmarks.harness import Figure, race
from benchmarks.padded import attend_by_row
from jaxpack._cli.demo.baseline import along_one_axis, dense_causal_attention

HEADS = 4
DIM = 64
OURS = "segment_attention"
WORK = "causal attention, 16 x 512"


def in_jax(device: str) -> Iterator[Figure]:
    return (figure for fill in FILLS for figure in _against_padded(fill))


def long_rows(device: str) -> Iterator[Figure]:
    work = "65,536 tokens in sequences of about 200"
    large = _ours(_segments(65_536), causal=False)
    tenth = {"a tenth of the tokens": _ours(_segments(6_554), causal=False)}
    yield race(work, {OURS: large}, limits=tenth, min_rounds=5).cost(OURS, *tenth, at_most=12)
    yield Figure(work, f"{OURS}: peak memory", _peak_bytes(large) / 2**30, " GiB", at_most=2)


def _segments(tokens: int) -> np.ndarray:
    lengths = np.random.default_rng(0).integers(100, 301, tokens // 100)
    return np.arange(1, len(lengths) + 1, dtype=np.int32).repeat(lengths)[:tokens]


def _ours(ids, causal=True):
    return _with_gradients(partial(jaxpack.segment_attention, causal=causal), ids.shape, ids)


def _with_gradients(attend, tokens, extra, prepare=jnp.asarray):
    def both(q, k, v, d_out, extra):
        out, pull = jax.vjp(lambda *qkv: attend(*qkv, extra), q, k, v)
        return out, pull(d_out)

    arrays = [prepare(normal(seed, *tokens, HEADS, DIM)) for seed in range(4)]
    return partial(jax.jit(both), *arrays, jax.device_put(extra))


def _peak_bytes(call: partial) -> int:
    """What XLA allots to the compiled program: arguments, results and scratch."""
    memory = call.func.lower(*call.args).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def _savings(real) -> dict[str, float]:
    """Against a kernel that runs whole rows, and skips what causality hides."""
    rows, width = real.shape
    saved = pairs([width] * rows, causal=True) / pairs(real.sum(1).tolist(), causal=True)
    return {"tokens_saved": tokens_saved(real), "pairs_saved": saved}


def _against_padded(fill: float) -> Iterator[Figure]:
    """Every padded contender has its rows along one axis."""
    real = padded_batch(16, 512, fill)[1] != 0
    flat = real.ravel()
    tiled = partial(jaxpack.segment_attention, causal=True)

    def padded(attend, ids):
        return _with_gradients(
            attend, flat.shape, ids, lambda x: jnp.asarray(x * flat[:, None, None])
        )

    whole = {
        "whole rows, dense": padded(lambda q, k, v, _: dense_causal_attention(512, q, k, v), None),
        "whole rows, tiled": padded(tiled, along_one_axis(np.ones_like(real))[0]),
    }
    skipping = "padded rows of known lengths"
    ids = jaxpack.plan(real).segment_ids
    contenders = whole | {
        skipping: padded(tiled, along_one_axis(real)[0]),
        OURS: _with_gradients(tiled, flat.shape, ids, lambda x: jnp.asarray(x[flat])),
    }
    view = partial(jax.tree.map, lambda x: np.asarray(x)[flat] if len(x) == len(flat) else x)
    raced = race(WORK, contenders, view=view, tolerance=1e-3)
    saved = _savings(real)
    goals = {0.3: {"at_least": 3}, 1.0: {"at_least": 0.9, "at_most": 1.1}}.get(fill, {})
    yield raced.speedup(OURS, raced.fastest(whole), fill=fill, **saved, **goals)
    yield raced.speedup(OURS, skipping, fill=fill, **saved | {"pairs_saved": 1.0})


def in_torch(device: str) -> Iterator[Figure]:
    for fill in (0.3, 1.0):
        yield from _against_padded_torch(device, fill)


def _against_padded_torch(device: str, fill: float) -> Iterator[Figure]:
    real = torch.tensor(padded_batch(16, 512, fill)[1] != 0, device=device)
    grids = [torch.tensor(normal(i, 16, 512, HEADS, DIM), device=device) for i in range(4)]
    ids = torch_bridge.plan(real).segment_ids
    lengths = real.sum(1).tolist()

    def with_gradients(attend, tensors):
        *qkv, d_out = (x.requires_grad_() for x in tensors)
        return lambda: (out := attend(*qkv), torch.autograd.grad(out, qkv, d_out))

    def whole(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=True).transpose(1, 2)

    def by_row(*qkv):
        return attend_by_row(*(x.transpose(1, 2) for x in qkv), lengths, is_causal=True)

    packed = partial(torch_bridge.segment_attention, segment_ids=ids, causal=True)
    skipping = "SDPA on each row's real tokens"
    contenders = {
        "whole rows in SDPA": with_gradients(whole, [x * real[..., None, None] for x in grids]),
        skipping: with_gradients(by_row, [x * real[..., None, None] for x in grids]),
        "bridge": with_gradients(packed, [x[real] for x in grids]),
    }
    view = partial(jax.tree.map, lambda x: x[real] if x.ndim == 4 else x)
    raced = race(WORK, contenders, view=view, tolerance=1e-3)
    saved = _savings(real)
    goals = {"at_least": 3} if fill < 1 else {"at_least": 0.9, "at_most": 1.1}
    yield raced.speedup("bridge", "whole rows in SDPA", fill=fill, **saved, **goals)
    yield raced.speedup("bridge", skipping, fill=fill, **saved | {"pairs_saved": 1.0})


def output_layer(device: str) -> Iterator[Figure]:
    def full(hidden, kernel, labels):
        logits = hidden @ kernel
        return jnp.take_along_axis(logits, labels[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)

    def with_gradients(log_probs):
        mean = jax.value_and_grad(lambda *arrays: log_probs(*arrays).mean(), (0, 1))
        return partial(jax.jit(mean), *arrays)

    labels = np.random.default_rng(0).integers(50_000, size=4096)
    arrays = jax.device_put((normal(0, 4096, 256), normal(1, 256, 50_000) / 16, labels))
    ours = with_gradients(jaxpack.token_log_probs)
    theirs = with_gradients(full)
    work = "4,096 tokens, width 256, vocabulary 50,000"
    raced = race(
        work, {"full logits": theirs, "token_log_probs": ours}, tolerance=1e-4, min_rounds=3
    )
    yield raced.cost("token_log_probs", "full logits", tokens_saved=1.0, at_most=1.5)
    memory = _peak_bytes(ours) / _peak_bytes(theirs)
    measure = "token_log_probs: peak memory against full logits"
    yield Figure(work, measure, memory, tokens_saved=1.0, at_most=0.25)


PARTS = (in_jax, in_torch, long_rows, output_layer)
