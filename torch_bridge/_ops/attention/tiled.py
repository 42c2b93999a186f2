"""The last resort: attention in plain operators, a few tiles at a time, on any device.

The backward pass works out each tile's weights again, so memory is linear in the tokens.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_bridge._ops.attention.kernel import AttentionCall, TorchKernel
from torch_bridge._ops.attention.tiles import TileGrid, take

_TILE = 128
# The scores held at once: few enough for a CPU's cache, and enough to keep an accelerator busy.
_CPU_SCORES = 1 << 20
DEVICE_SCORES = 1 << 26

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""q, k, v and the sinks."""


class _GridStep:
    """One grid of tiles. Its tensors are `(tiles, key_heads, rows, dim)`, in float32 or wider."""

    def __init__(
        self, call: AttentionCall, grid: TileGrid, inputs: Inputs, noise: torch.Generator | None
    ) -> None:
        q, k, v, sinks = inputs
        self.grid = grid
        self.key_heads = k.shape[1]
        self.q = self.take(q, grid.queries) * call.scale
        self.k = self.take(k, grid.keys)
        self.v = self.take(v, grid.keys)
        scores = (self.q @ self.k.mT).unflatten(2, (-1, grid.queries.shape[1]))
        if call.soft_cap is not None:
            self.bent = (scores / call.soft_cap).tanh()
            scores = self.bent * call.soft_cap
        scores.masked_fill_(grid.hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            lead = scores.logsumexp(-1, keepdim=True) - sinks.view(self.key_heads, -1, 1, 1)
            weights = weights * lead.sigmoid()
            self.sunk = (-lead).sigmoid()
        self.weights = self.kept = weights.flatten(2, 3)
        if noise is not None:
            keep = torch.empty_like(self.weights).bernoulli_(1 - call.dropout, generator=noise)
            self.kept = self.weights * keep.div_(1 - call.dropout)

    def take(self, x: Tensor, tokens: Tensor) -> Tensor:
        """The query heads that share a key head are stacked along the rows."""
        tiles = take(x, tokens).to(_wide(x)).unflatten(2, (self.key_heads, -1))
        return tiles.permute(0, 2, 3, 1, 4).flatten(2, 3)

    def add(self, total: Tensor, tokens: Tensor, tiles: Tensor) -> None:
        rows = tiles.unflatten(2, (-1, tokens.shape[1])).permute(0, 3, 1, 2, 4)
        total.index_add_(0, tokens.flatten(), rows.reshape(-1, *total.shape[1:]))

    def without_repeats(self, tiles: Tensor) -> Tensor:
        repeated = self.grid.repeated[:, None, None, :, None]
        return tiles.unflatten(2, (-1, repeated.shape[3])).masked_fill(repeated, 0).flatten(2, 3)


def _steps(call: AttentionCall, inputs: Inputs) -> Iterator[_GridStep]:
    q = inputs[0]
    is_random = call.seed is not None and not q.is_meta
    noise = torch.Generator(q.device).manual_seed(call.seed or 0) if is_random else None
    scores = (_CPU_SCORES if q.is_cpu else DEVICE_SCORES) // q.shape[1]
    for grid in call.segments.tiles(_TILE, call.left, call.right).grids(scores):
        yield _GridStep(call, grid, inputs, noise)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _zero(q: Tensor, *others: Tensor | None) -> Tensor:
    """Under `vmap`, it and its `new_zeros` are mapped if any of these tensors is."""
    zeros = [x.new_zeros((), dtype=_wide(q)) for x in (q, *others) if x is not None]
    return sum(zeros[1:], zeros[0])


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


class _Tiled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        out = _zero(q, k, v, sinks).new_zeros(*q.shape[:2], v.shape[2])
        with _without_autocast(q):
            for step in _steps(call, (q, k, v, sinks)):
                step.add(out, step.grid.queries, step.without_repeats(step.kept @ step.v))
        return out.to(q.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        zero = _zero(q, k, v, sinks, d_out)
        dq, dk, dv = (zero.new_zeros(x.shape) for x in (q, k, v))
        d_sinks = None if sinks is None else zero.new_zeros(sinks.shape)
        with _without_autocast(q):
            for step in _steps(ctx.call, (q, k, v, sinks)):
                queries = step.grid.queries
                keys = step.grid.keys
                d_tiles = step.without_repeats(step.take(d_out, queries))
                shares = step.kept * (d_tiles @ step.v.mT)
                totals = shares.sum(-1, keepdim=True)
                d_scores = shares.addcmul(step.weights, totals, value=-1)
                if ctx.call.soft_cap is not None:
                    d_scores = d_scores * (1 - step.bent.square()).flatten(2, 3)
                if d_sinks is not None:
                    d_sinks -= (step.sunk * totals.view_as(step.sunk)).sum((0, 3, 4)).flatten()
                step.add(dq, queries, d_scores @ step.k * ctx.call.scale)
                step.add(dk, keys, d_scores.mT @ step.q)
                step.add(dv, keys, step.kept.mT @ d_tiles)
        return None, dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), d_sinks


def draw_seed() -> Tensor:
    """From the CPU's generator, which is read with no wait, and which checkpointing restores."""
    return torch.randint(2**62, (), device="cpu")


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if call.dropout and call.seed is None:
        call = dataclasses.replace(call, seed=int(draw_seed()))
    sinks = None if call.sinks is None else call.sinks.to(_wide(q)).contiguous()
    return _Tiled.apply(call, q, k, v, sinks)


KERNEL = TorchKernel(lambda call, q, v: None, _attend, extras=("block_ids", "soft_cap", "sinks"))
