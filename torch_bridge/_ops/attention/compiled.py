"""Attention as a pair of operators, which `torch.compile` calls without looking inside.

The segments are read only when the operators run, so a new batch compiles nothing. The flash kernel
hands its backward pass what it needs. Any other runs again there, and so does flash with dropout,
with keys that are not the queries, or in several parts.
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
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.kernel import AttentionOptions
from torch_bridge._ops.attention.known_ids import segments_of
from torch_bridge._ops.attention.tiled import draw_seed

_IDS = "Tensor ids, Tensor? key_ids, Tensor? last_ids, Tensor? block_ids"
_INPUTS = f"Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? seed, {_IDS}"
_OPTIONS = "SymInt? left, SymInt? right, float? scale, float dropout, float? soft_cap"
_RESULTS = "Tensor out, Tensor kept, Tensor ran"
# In place of a kernel's index: flash ran, and left its logsumexp for the backward pass.
_FLASH_WITH_LOGSUMEXP = -1

Triple = tuple[Tensor, Tensor, Tensor]
Ids = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def attend(
    q: Tensor, k: Tensor, v: Tensor, ids: Ids, options: AttentionOptions, implementation: str | None
) -> Tensor:
    seed = draw_seed() if options.dropout else None
    numbers = options.left, options.right, options.scale, options.dropout, options.soft_cap
    return _forward(implementation, q, k, v, options.sinks, seed, *ids, *numbers)[0]


def _read(
    sinks: Tensor | None, seed: Tensor | None, *rest: Any
) -> tuple[Segments, AttentionOptions]:
    """From the arguments that follow q, k and v."""
    options = AttentionOptions(*rest[4:])._replace(
        sinks=sinks, seed=None if seed is None else int(seed)
    )
    return segments_of(*rest[:4]), options


@host_operator("attention", f"(str? name, {_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
def _forward(name: str | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Triple:
    """The output, flash's logsumexp, and on the CPU which kernel ran."""
    segments, options = _read(*rest)
    # The backward pass may run this kernel again, so it must be one that can train.
    with torch.enable_grad():
        kernel = choose(name, q, v, segments, options)
    ran = KERNELS[None].index(kernel)
    kept = q.new_zeros(q.shape[1::-1], dtype=torch.float32)
    call = make_call(q, segments, options)
    is_plain = segments.lengths and segments.keys is None and not options.dropout
    if kernel is flash.KERNEL and is_plain and flash.takes_whole(call):
        out, logsumexp = flash.forward(call, *map(call.segments.gather, (q, k, v)))
        out = call.segments.scatter(out)
        ran = _FLASH_WITH_LOGSUMEXP
        kept[:, : call.segments.total] = logsumexp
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


@host_operator(
    "attention_backward", f"(Tensor d_out, {_RESULTS}, {_INPUTS}, {_OPTIONS}) -> Tensor[]"
)
def _backward(d_out: Tensor, out: Tensor, kept: Tensor, ran: Tensor, *inputs: Any) -> list[Tensor]:
    """The gradients of q, k and v, and of the sinks if there are any."""
    segments, options = _read(*inputs[3:])
    if ran == _FLASH_WITH_LOGSUMEXP:
        call = make_call(inputs[0], segments, options)
        real = map(call.segments.gather, (d_out, *inputs[:3], out))
        logsumexp = kept[:, : call.segments.total].contiguous()
        return [_own(call.segments.scatter(x)) for x in flash.backward(call, logsumexp, *real)]
    with compat.autograd_inside_operator(), _seeded(options.seed, d_out.device):
        q, k, v, *sinks = (x.detach().requires_grad_() for x in inputs[:4] if x is not None)
        options = options._replace(sinks=next(iter(sinks), None))
        out = run(KERNELS[None][int(ran)], q, k, v, segments, options)
        gradients = torch.autograd.grad(out, (q, k, v, *sinks), d_out)
    return list(map(_own, gradients))


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4:8] if x is not None]


def _save(ctx: Any, inputs: tuple[object, ...], output: Triple) -> None:
    ctx.options = inputs[10:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[1:10])


def _pull(ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(d_out, *ctx.saved_tensors, *ctx.options)
    return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


_forward.register_autograd(_pull, setup_context=_save)


def _own(x: Tensor) -> Tensor:
    """`x` laid out as the compiler was promised: contiguous, from the start of its memory."""
    is_plain = x.is_contiguous() and not x.storage_offset()
    return x if is_plain else x.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """A fused kernel draws from its device's generator, so both passes set that, and restore it."""
    with contextlib.ExitStack() as stack:
        if seed is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
