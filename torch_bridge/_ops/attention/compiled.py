"""Attention as a pair of operators, which `torch.compile` calls without looking inside.

The segments are read only when the operators run, so a new batch compiles nothing. The flash kernel
hands its backward pass what it needs. Any other, and flash with dropout, runs again there.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_bridge._interop import compat
from torch_bridge._interop.operators import host_operator
from torch_bridge._ops.attention import flash
from torch_bridge._ops.attention.choice import KERNELS, choose, make_call, run
from torch_bridge._ops.attention.kernel import Options
from torch_bridge._ops.attention.known_ids import segments_of
from torch_bridge._ops.attention.tiled import draw_seed

_INPUTS, _TRIPLE = "Tensor q, Tensor k, Tensor v, Tensor ids", "(Tensor, Tensor, Tensor)"
_OPTIONS = "Tensor? seed, SymInt? left, SymInt? right, float? scale, float dropout"
# In place of a kernel's index: flash ran, and left its log-totals for the backward pass.
_FLASH_WITH_TOTALS = -1

Triple = tuple[Tensor, Tensor, Tensor]


def attend(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor, options: Options, implementation: str | None
) -> Tensor:
    seed = draw_seed() if options.dropout else None
    return _forward(implementation, q, k, v, ids, seed, *options[:4])[0]


@host_operator("attention", f"(str? name, {_INPUTS}, {_OPTIONS}) -> {_TRIPLE}")
def _forward(
    name: str | None, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, seed: Tensor | None, *rest: Any
) -> Triple:
    """The output, flash's log-totals, and on the CPU which kernel ran."""
    segments, options = segments_of(ids), _options(seed, *rest)
    kernel = choose(name, q, v, segments, options)
    ran, kept = KERNELS[None].index(kernel), q.new_zeros(q.shape[1::-1], dtype=torch.float32)
    if kernel is flash.KERNEL and seed is None and segments.lengths:
        call = make_call(q, segments, options)
        out, log_totals = flash.forward(call, *map(call.segments.gather, (q, k, v)))
        out = call.segments.scatter(out)
        # Older releases of torch pad the log-totals to the longest segment.
        if log_totals.ndim == 2:
            ran, kept[:, : log_totals.shape[1]] = _FLASH_WITH_TOTALS, log_totals
    else:
        with _seeded(options.seed, q.device):
            out = run(kernel, q, k, v, segments, options)
    return _own(out), kept, torch.tensor(ran, device="cpu")


@_forward.register_fake
def _forward_shapes(name: str | None, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Triple:
    return (
        q.new_empty(*q.shape[:2], v.shape[2]),
        q.new_empty(q.shape[1::-1], dtype=torch.float32),
        torch.empty((), dtype=torch.int64, device="cpu"),
    )


@host_operator("attention_backward", f"(Tensor d_out, Tensor[] saved, {_OPTIONS}) -> {_TRIPLE}")
def _backward(d_out: Tensor, saved: list[Tensor], seed: Tensor | None, *rest: Any) -> Triple:
    out, kept, ran, q, k, v, ids = saved
    segments, options = segments_of(ids), _options(seed, *rest)
    if ran == _FLASH_WITH_TOTALS:
        call = make_call(q, segments, options)
        real = map(call.segments.gather, (d_out, q, k, v, out))
        log_totals = kept[:, : call.segments.total].contiguous()
        dq, dk, dv = map(call.segments.scatter, flash.backward(call, log_totals, *real))
    else:
        with compat.autograd_inside_operator(), _seeded(options.seed, q.device):
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            out = run(KERNELS[None][int(ran)], q, k, v, segments, options)
            dq, dk, dv = torch.autograd.grad(out, (q, k, v), d_out)
    return _own(dq), _own(dk), _own(dv)


@_backward.register_fake
def _backward_shapes(d_out: Tensor, saved: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in saved[3:6])


def _save(ctx: Any, inputs: tuple[object, ...], output: Triple) -> None:
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[1:6])


def _pull(ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *saved, seed = ctx.saved_tensors
    return None, *_backward(d_out, saved, seed, *ctx.options), *[None] * 6


_forward.register_autograd(_pull, setup_context=_save)


def _own(x: Tensor) -> Tensor:
    """`x` laid out as the compiler was promised: contiguous, from the start of its memory."""
    is_plain = x.is_contiguous() and not x.storage_offset()
    return x if is_plain else x.clone(memory_format=torch.contiguous_format)


def _options(seed: Tensor | None, *rest: Any) -> Options:
    return Options(*rest)._replace(seed=None if seed is None else int(seed))


@contextlib.contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """A fused kernel draws from its device's generator, so both passes set that, and restore it."""
    with contextlib.ExitStack() as stack:
        if seed is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
