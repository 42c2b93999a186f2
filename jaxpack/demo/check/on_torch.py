"""The check of the bridge's kernels and routes. It uses only the bridge's public names."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxpack
import torch_bridge
from jaxpack.demo.check import cases
from jaxpack.demo.check.results import Errors, Result, errors, measure, speed_up

Attend = Callable[..., Tensor]


class Kernel(NamedTuple):
    """A way to call `segment_attention` that reaches one kernel."""

    name: str
    implementation: Literal["sdpa", "varlen", "npu"] | None
    only: SDPBackend | None = None
    is_compiled: bool = False

    def attend(self, *tensors: Tensor, **options: object) -> Tensor:
        attend: Attend = partial(torch_bridge.segment_attention, implementation=self.implementation)
        if self.is_compiled:
            torch.compiler.reset()
            attend = torch.compile(attend, backend="aot_eager")
        with sdpa_kernel(self.only) if self.only else contextlib.nullcontext():
            return attend(*tensors, **options)


FLASH = Kernel("flash", "varlen", SDPBackend.FLASH_ATTENTION)
EFFICIENT = Kernel("memory-efficient", "varlen", SDPBackend.EFFICIENT_ATTENTION)
FUSED = {"cuda": [FLASH, EFFICIENT], "npu": [Kernel('"npu"', "npu")]}
EVERYWHERE = [Kernel('"sdpa"', "sdpa"), Kernel("in torch.compile", None, is_compiled=True)]


def sections() -> Iterator[tuple[str, Iterator[Result]]]:
    for kind in ("cuda", "npu", "xpu", "mps", "cpu"):
        if (module := vars(torch).get(kind)) is not None and module.is_available():
            name = module.get_device_name() if hasattr(module, "get_device_name") else kind
            yield f"torch {torch.__version__} on {name}", results(torch.device(kind))


def results(device: torch.device) -> Iterator[Result]:
    for route in ("numpy", "jit"):
        yield measure(
            f'plan, pack, unpack, "{route}"', "float32", [partial(_packing, device, route)]
        )
    yield measure("wrap, to_jax, to_torch", "float32", [partial(_wrapped, device)])
    for kernel in (*FUSED.get(device.type, ()), *EVERYWHERE):
        for dtype in ["bfloat16"] if kernel is FLASH else cases.DTYPES:
            given = kernel, device, {"float32": torch.float32, "bfloat16": torch.bfloat16}[dtype]
            reaches = cases.REACHES[2:] if kernel.is_compiled else cases.REACHES
            trials = [
                partial(f, *given, reach)
                for f in (_attention, _one_key_head, _dropout)
                for reach in reaches
            ]
            speed = None if kernel.is_compiled else partial(_speed, *given)
            yield measure(f"attention, {kernel.name}", dtype, trials, speed)


def _on_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [x.detach().cpu().double().numpy() for x in tensors]


def _packing(device: torch.device, route: Literal["numpy", "jit"]) -> Errors:
    grid, mask = (torch.tensor(x).to(device) for x in (cases.GRID, cases.MASK))
    with torch_bridge.planning(route):
        layout = torch_bridge.plan(mask, capacity=cases.CAPACITY, align=cases.ALIGN)
    packed = torch_bridge.pack(grid.requires_grad_(), layout)
    got = [packed, layout.segment_ids, torch_bridge.unpack(packed, layout)]
    got += torch.autograd.grad(packed, grid, packed)
    return errors(_on_host(got), cases.packing_answer(), values=3)


def _wrapped(device: torch.device) -> Errors:
    def program(grid: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        layout = jaxpack.plan(mask, capacity=cases.CAPACITY, align=cases.ALIGN)
        return jaxpack.pack(grid, layout), layout.segment_ids

    grid, mask = (torch.tensor(x).to(device) for x in (cases.GRID, cases.MASK))
    packed, ids = torch_bridge.wrap(program, allow_host_copy=True)(grid.requires_grad_(), mask)
    crossed = torch_bridge.to_torch(
        torch_bridge.to_jax(grid * mask[..., None], allow_host_copy=True)
    )
    got = [packed, ids, crossed, *torch.autograd.grad(packed, grid, packed)]
    return errors(_on_host(got), cases.packing_answer(), values=3)


def _inputs(device: torch.device, dtype: torch.dtype, tokens: int) -> list[Tensor]:
    """q, k, v, the segment ids, and the output's gradient."""
    ids = cases.SEGMENT_IDS[:, :tokens]
    *qkv, d_out = (torch.tensor(x, dtype=dtype).to(device) for x in cases.attention_inputs(ids))
    return [*(x.requires_grad_() for x in qkv), torch.tensor(ids).to(device), d_out]


def _attention(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, reach: cases.Reach
) -> Errors:
    found = []
    for tokens in cases.LENGTHS:
        *arguments, d_out = _inputs(device, dtype, tokens)
        out = kernel.attend(*arguments, **reach._asdict())
        got = [out, *torch.autograd.grad(out, arguments[:3], d_out)]
        found.append(errors(_on_host(got), cases.attention_answer(reach, tokens)))
    values, gradients = np.max(found, axis=0)
    return values, gradients


def _one_key_head(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, reach: cases.Reach
) -> Errors:
    """Without gradients, a kernel may take a shortcut for a last tile that holds one query."""
    tokens = cases.LONE_QUERY
    q, k, v, ids, _ = _inputs(device, dtype, tokens)
    with torch.no_grad():
        out = kernel.attend(q[:, :, :2], k[:, :, :1], v[:, :, :1], ids, **reach._asdict())
    wanted = cases.attention_answer(reach, tokens)[0][:, :, :2]
    return errors(_on_host([out]), [wanted])


def _dropout(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, reach: cases.Reach
) -> Errors:
    """The output is linear in v. So these two sums agree only if both passes drop the same."""
    q, k, v, ids, _ = _inputs(device, dtype, cases.LENGTHS[0])
    out = kernel.attend(q, k, v, ids, dropout=0.5, **reach._asdict())
    outputs, values, dv = _on_host([out, v, *torch.autograd.grad(out, v, out)])
    return 0, abs((np.nan_to_num(values) * dv).sum() / np.square(outputs).sum() - 1)


def _speed(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> float:
    mask = cases.timed_mask(device.type == "cpu")
    grid = torch.tensor(cases.timed_inputs(mask, device.type == "cpu"), dtype=dtype).to(device)
    layout = torch_bridge.plan(torch.tensor(mask).to(device))

    def timed(attend: Attend, x: Tensor) -> Callable[[], float]:
        qkv = [x.clone().requires_grad_() for _ in range(3)]
        return lambda: torch.autograd.grad(attend(*qkv), qkv, x)[0][(0,) * x.ndim].item()

    padded = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    packed = partial(kernel.attend, segment_ids=layout.segment_ids, causal=True)
    return speed_up(
        timed(packed, torch_bridge.pack(grid, layout)), timed(padded, grid.transpose(1, 2))
    )
