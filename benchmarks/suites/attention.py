"""Attention and log-probabilities, forward plus backward"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxpack
import torch_bridge
from benchmarks.batches import FILLS, normal, padded_batch
from benchmarks.harness import Figure, race

HEADS, DIM = 4, 64
OURS, DENSE, PADDED = "segment_attention", "dense attention", "padded attention"


def run(device: str) -> Iterator[Figure]:
    ids = _segments(8192)
    mask = jaxpack.segment_mask(ids)
    contenders = {DENSE: _with_gradients(_dense, ids.shape, mask), OURS: _ours(ids, causal=False)}
    raced = race("8,192 tokens in sequences of about 200", contenders, tolerance=1e-3, min_rounds=3)
    yield raced.speedup(OURS, DENSE, at_least=10)

    ids = np.ones(2048, np.int32)
    contenders = {
        DENSE: _with_gradients(partial(_dense, is_causal=True), ids.shape, None),
        OURS: _ours(ids),
    }
    raced = race("one causal sequence of 2,048", contenders, tolerance=1e-3)
    yield raced.speedup(OURS, DENSE, at_least=1)

    large, work = _ours(_segments(65_536), False), "65,536 tokens in sequences of about 200"
    tenth = {"a tenth of the tokens": _ours(_segments(6_554), False)}
    yield race(work, {OURS: large}, limits=tenth, min_rounds=5).cost(OURS, *tenth, at_most=12)
    yield Figure(work, f"{OURS}: peak memory", _peak_bytes(large) / 2**30, " GiB", at_most=2)

    for fill in FILLS:
        yield _against_padded(fill)
    yield _against_padded_torch(device)
    yield from _log_probs()


def _segments(tokens: int) -> np.ndarray:
    lengths = np.random.default_rng(0).integers(100, 301, tokens // 100)
    return np.arange(1, len(lengths) + 1, dtype=np.int32).repeat(lengths)[:tokens]


def _dense(q, k, v, mask, **options):
    return jax.nn.dot_product_attention(q, k, v, mask=mask, **options)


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


def _against_padded(fill: float) -> Figure:
    real = padded_batch(16, 512, fill)[1] != 0
    layout = jaxpack.plan(real)
    padded = partial(_dense, is_causal=True)
    packed = partial(jaxpack.segment_attention, causal=True)
    contenders = {
        PADDED: _with_gradients(
            padded, real.shape, None, lambda x: jnp.asarray(x * real[..., None, None])
        ),
        OURS: _with_gradients(
            packed, real.shape, layout.segment_ids, lambda x: jnp.asarray(x[real])
        ),
    }
    view = partial(jax.tree.map, lambda x: np.asarray(x)[real] if x.ndim == 4 else x)
    raced = race("causal attention, 16 x 512", contenders, view=view, tolerance=1e-3)
    return raced.speedup(OURS, PADDED, fill=fill, at_least=3 if fill == 0.3 else None)


def _against_padded_torch(device: str) -> Figure:
    real = torch.tensor(padded_batch(16, 512, 0.3)[1] != 0, device=device)
    grids = [torch.tensor(normal(i, 16, 512, HEADS, DIM), device=device) for i in range(4)]
    ids = torch_bridge.plan(real).segment_ids

    def with_gradients(attend, tensors):
        *qkv, d_out = (x.requires_grad_() for x in tensors)
        return lambda: (out := attend(*qkv), torch.autograd.grad(out, qkv, d_out))

    def padded(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=True).transpose(1, 2)

    packed = partial(torch_bridge.segment_attention, segment_ids=ids, causal=True)
    contenders = {
        "padded SDPA": with_gradients(padded, [x * real[..., None, None] for x in grids]),
        "bridge": with_gradients(packed, [x[real] for x in grids]),
    }
    view = partial(jax.tree.map, lambda x: x[real] if x.ndim == 4 else x)
    raced = race("causal attention, 16 x 512, 30% real", contenders, view=view, tolerance=1e-3)
    return raced.speedup("bridge", "padded SDPA", at_least=3)


def _log_probs() -> Iterator[Figure]:
    def full(hidden, kernel, labels):
        logits = hidden @ kernel
        return jnp.take_along_axis(logits, labels[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)

    def with_gradients(log_probs):
        mean = jax.value_and_grad(lambda *arrays: log_probs(*arrays).mean(), (0, 1))
        return partial(jax.jit(mean), *arrays)

    labels = np.random.default_rng(0).integers(50_000, size=4096)
    arrays = jax.device_put((normal(0, 4096, 256), normal(1, 256, 50_000) / 16, labels))
    ours, theirs = with_gradients(jaxpack.token_log_probs), with_gradients(full)
    work = "4,096 tokens, width 256, vocabulary 50,000"
    raced = race(
        work, {"full logits": theirs, "token_log_probs": ours}, tolerance=1e-4, min_rounds=3
    )
    yield raced.cost("token_log_probs", "full logits", at_most=1.5)
    memory = _peak_bytes(ours) / _peak_bytes(theirs)
    yield Figure(work, "token_log_probs: peak memory against full logits", memory, at_most=0.25)
