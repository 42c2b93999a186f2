"""Attention against the bare fused kernels, in bfloat16, with new lengths at every step

A CPU has neither kernel. There the same code runs small: torch against one call for each sequence,
and JAX against a dense mask on the packed row. No side has any padding.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxpack
import torch_bridge
from benchmarks.batches import in_turn, lengths_that_fill, normal, pairs
from benchmarks.harness import Figure, race

OURS = "segment_attention"
TOLERANCE = 0.2
NOTHING_SAVED = {"tokens_saved": 1.0, "pairs_saved": 1.0}


class Work(NamedTuple):
    name: str
    median: int
    heads: int
    key_heads: int
    dim: int
    causal: bool

    def inputs(self, tokens: int) -> list[np.ndarray]:
        """q, k, v and the output's gradient."""
        heads = self.heads, self.key_heads, self.key_heads, self.heads
        return [normal(seed, tokens, n, self.dim) for seed, n in enumerate(heads)]


WORKS = (
    Work("chat lengths, 32 and 8 heads of 128", 600, 32, 8, 128, causal=True),
    Work("short lengths, 12 heads of 64", 60, 12, 12, 64, causal=False),
)


def _works(device: str) -> Iterator[tuple[str, Work, list]]:
    tokens, shrink = (16_384, 1) if device == "cuda" else (512, 8)
    for work in WORKS:
        steps = lengths_that_fill(tokens, work.median // shrink)
        yield f"attention, {tokens:,} tokens, {work.name}", work, steps


def torch_kernels(device: str) -> Iterator[Figure]:
    for title, work, steps in _works(device):
        yield in_torch(f"torch {title}", work, steps, device, has_flash=device == "cuda")


def jax_kernels(device: str) -> Iterator[Figure]:
    has_cudnn = device == "cuda" and float(jax.devices()[0].compute_capability) >= 9
    for title, work, steps in _works(device):
        yield from in_jax(f"JAX {title}", work, steps, has_cudnn)


def jax_masks(device: str) -> Iterator[Figure]:
    """The fused kernels against "xla". A CPU has only "xla", which races "dense" there."""
    tokens, other = (16_384, "xla") if device == "cuda" else (512, "dense")
    work = WORKS[0]
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in work.inputs(tokens)]

    def contender(name, causal, steps):
        def attend(q, k, v, mask):
            return jaxpack.segment_attention(q, k, v, **mask, causal=causal, implementation=name)

        return in_turn(partial(jax.jit(partial(with_gradients, attend)), *arrays), steps)

    for kind, causal, describe in MASKS:
        steps = jax.device_put([describe(x) for x in lengths_that_fill(tokens, tokens // 16)[:8]])
        contenders = {f'"{other}"': other, OURS: None}
        contenders = {label: contender(name, causal, steps) for label, name in contenders.items()}
        raced = race(f"JAX attention, {tokens:,} tokens, {kind}", contenders, tolerance=TOLERANCE)
        yield raced.speedup(OURS, f'"{other}"', tokens_saved=1.0)


def as_tree(lengths: np.ndarray) -> dict:
    """The first length is a prompt, and the others are its responses."""
    prompt, *responses = lengths
    columns = np.arange(prompt + max(responses))
    ids = np.where(columns < prompt, 0, np.arange(1, len(lengths))[:, None])
    mask = columns < prompt + np.array(responses)[:, None]
    return {"segment_ids": jaxpack.plan_shared(ids, mask, capacity=int(lengths.sum())).branches}


def with_blocks(lengths: np.ndarray) -> dict:
    """The first half of each sequence is a block."""
    blocks = np.concatenate([np.arange(n) < n // 2 for n in lengths])
    return {"segment_ids": ids_of(lengths), "block_ids": blocks.astype(np.int32)}


def in_two_buffers(lengths: np.ndarray) -> dict:
    return {"segment_ids": ids_of(lengths), "key_segment_ids": ids_of(lengths[::-1])}


MASKS = (
    ("a prefix tree", True, as_tree),
    ("blocks", True, with_blocks),
    ("cross-attention", False, in_two_buffers),
)


def ids_of(lengths: np.ndarray) -> np.ndarray:
    return np.arange(1, len(lengths) + 1, dtype=np.int32).repeat(lengths)


def in_torch(title: str, work: Work, steps: list, device: str, has_flash: bool) -> Figure:
    arrays = work.inputs(steps[0].sum())
    *qkv, d_out = (torch.tensor(x).to(device, torch.bfloat16).requires_grad_() for x in arrays)

    def ours(lengths):
        ids = torch.from_numpy(ids_of(lengths))
        return torch_bridge.segment_attention(*qkv, ids, causal=work.causal)

    def flash(lengths):
        offsets = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        offsets = offsets.to(device, non_blocking=True)
        longest = int(lengths.max())
        return torch.ops.aten._flash_attention_forward(
            *qkv,
            offsets,
            offsets,
            longest,
            longest,
            0.0,
            work.causal,
            False,
            scale=work.dim**-0.5,
        )[0]

    def each_alone(lengths):
        attend = torch.nn.functional.scaled_dot_product_attention
        parts = (x.transpose(0, 1)[None].split(lengths.tolist(), 2) for x in qkv)
        outs = [
            attend(*x, is_causal=work.causal, enable_gqa=True) for x in zip(*parts, strict=True)
        ]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    def step(attend, lengths):
        return (out := attend(lengths)), torch.autograd.grad(out, qkv, d_out)

    name, theirs = ("the bare flash operator", flash) if has_flash else ("a loop", each_alone)
    contenders = {n: in_turn(partial(step, f), steps) for n, f in ((name, theirs), (OURS, ours))}
    raced = race(title, contenders, tolerance=TOLERANCE)
    return raced.cost(OURS, name, **NOTHING_SAVED, at_most=1.05 if has_flash else None)


def in_jax(title: str, work: Work, steps: list, has_cudnn: bool) -> Iterator[Figure]:
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in work.inputs(steps[0].sum())]

    def contender(attend, describe):
        jitted = jax.jit(partial(with_gradients, attend))
        return in_turn(lambda lengths: jitted(*arrays, describe(lengths)), steps)

    def ours(name):
        attend = partial(jaxpack.segment_attention, causal=work.causal, implementation=name)
        return contender(attend, ids_of)

    if has_cudnn:
        name = "cuDNN's packed kernel"
        spans = partial(cudnn_spans, max(2, *map(len, steps)))
        contenders = {name: contender(partial(cudnn, work.causal), spans), '"xla"': ours("xla")}
    else:
        name = "a dense mask"
        contenders = {name: ours("dense")}
    raced = race(title, contenders | {OURS: ours(None)}, tolerance=TOLERANCE)
    if has_cudnn:
        yield raced.speedup(OURS, name, **NOTHING_SAVED, at_least=0.9)
        yield raced.speedup('"xla"', name, **NOTHING_SAVED)
    else:
        saved = sum(x.sum() ** 2 for x in steps) / pairs(np.concatenate(steps), work.causal)
        yield raced.speedup(OURS, name, tokens_saved=1.0, pairs_saved=saved)


def with_gradients(attend, q, k, v, d_out, segments):
    out, pull = jax.vjp(lambda *qkv: attend(*qkv, segments), q, k, v)
    return out, pull(d_out)


def cudnn_spans(most: int, lengths: np.ndarray) -> list[np.ndarray]:
    """The lengths and the offsets, filled with -1 to a static number of segments."""
    both = lengths, np.cumsum([0, *lengths])
    return [
        np.pad(x, (0, most - len(lengths)), constant_values=-1)[None].astype("i4") for x in both
    ]


def cudnn(causal: bool, q, k, v, spans):
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    if jax.__version_info__ < (0, 11, 2):
        # Before this release the kernel reads grouped keys at the wrong offsets.
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    lengths, offsets = spans
    return dot_product_attention(
        q[None],
        k[None],
        v[None],
        None,
        None,
        lengths,
        lengths,
        offsets,
        offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=MaskType.PADDING_CAUSAL if causal else MaskType.PADDING,
    )[0]


PARTS = (torch_kernels, jax_kernels, jax_masks)
