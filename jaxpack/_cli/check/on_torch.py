"""The check of the bridge's kernels and routes. It uses only the bridge's public names."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxpack
import torch_bridge
from jaxpack._cli.check import cases
from jaxpack._cli.check.results import Errors, Result, errors, measure, speed_up

Attend = Callable[..., Tensor]


class KernelCase(NamedTuple):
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


FLASH = KernelCase("flash", "varlen", SDPBackend.FLASH_ATTENTION)
EFFICIENT = KernelCase("memory-efficient", "varlen", SDPBackend.EFFICIENT_ATTENTION)
FUSED = {"cuda": [FLASH, EFFICIENT], "npu": [KernelCase('"npu"', "npu")]}
EVERYWHERE = [KernelCase('"sdpa"', "sdpa"), KernelCase("in torch.compile", None, is_compiled=True)]


def sections() -> Iterator[tuple[str, Iterator[Result]]]:
    for kind in ("cuda", "npu", "xpu", "mps", "cpu"):
        if (module := vars(torch).get(kind)) is not None and module.is_available():
            # After torch_npu's transfer_to_npu, "cuda" is another name for the NPU.
            if torch.empty(0, device=kind).device.type != kind:
                continue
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
            trials = _Trials(
                kernel, device, torch.float32 if dtype == "float32" else torch.bfloat16
            )
            speed = None if kernel.is_compiled else trials.speed
            yield measure(f"attention, {kernel.name}", dtype, trials.each(), speed)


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


@dataclasses.dataclass
class _Trials:
    kernel: KernelCase
    device: torch.device
    dtype: torch.dtype

    def inputs(self, tokens: int) -> list[Tensor]:
        """q, k, v, the segment ids, and the output's gradient."""
        ids = cases.SEGMENT_IDS[:, :tokens]
        q, k, v, d_out = map(self.tensor, cases.attention_inputs(ids))
        return [q, k, v, torch.tensor(ids).to(self.device), d_out]

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self.dtype).to(self.device).requires_grad_()

    def each(self) -> Iterator[Callable[[], Errors]]:
        for masking in cases.MASKINGS[2:] if self.kernel.is_compiled else cases.MASKINGS:
            yield from (partial(self.with_gradients, masking, tokens) for tokens in cases.LENGTHS)
            yield from (partial(self.one_key_head, masking), partial(self.dropout, masking))
            # The memory-efficient kernel takes no window on branches.
            if masking.causal and not (masking.window and self.kernel is EFFICIENT):
                yield partial(self.shared, masking)
        yield self.two_buffers
        yield self.narrow_values
        if self.kernel.implementation is None:
            yield self.sinks

    def with_gradients(self, masking: cases.Masking, tokens: int) -> Errors:
        *arguments, d_out = self.inputs(tokens)
        out = self.kernel.attend(*arguments, **masking._asdict())
        got = [out, *torch.autograd.grad(out, arguments[:3], d_out)]
        return errors(_on_host(got), cases.attention_answer(masking, tokens))

    def one_key_head(self, masking: cases.Masking) -> Errors:
        """Without gradients, a kernel may take a shortcut for a last tile that holds one query."""
        q, k, v, ids, _ = self.inputs(cases.LONE_QUERY)
        with torch.no_grad():
            out = self.kernel.attend(
                q[:, :, :2], k[:, :, :1], v[:, :, :1], ids, **masking._asdict()
            )
        wanted = cases.attention_answer(masking, cases.LONE_QUERY)[0]
        return errors(_on_host([out]), [wanted[:, :, :2]])

    def shared(self, masking: cases.Masking) -> Errors:
        """Branches against the same rows packed apart, which the other trials vouch for."""
        ids = torch.tensor(cases.ROLLOUTS).to(self.device)
        tables = [self.tensor(cases.normal(i, 10, heads, 64)) for i, heads in enumerate((4, 2, 2))]

        def attend(layout: Any, segments: Any) -> list[np.ndarray]:
            tokens = torch_bridge.pack(ids, layout)
            qkv = (x.float().index_select(0, tokens).to(self.dtype) for x in tables)
            out = torch_bridge.unpack(
                self.kernel.attend(*qkv, segments, **masking._asdict()), layout
            )
            return _on_host([out, *torch.autograd.grad(out, tables, out)])

        tree = torch_bridge.plan_shared(ids, ids != 0)
        apart = torch_bridge.plan(ids != 0)
        return errors(attend(tree, tree.branches), attend(apart, apart.segment_ids))

    def two_buffers(self) -> Errors:
        """Every third query alone, against all the keys."""
        q, k, v, ids, d_out = self.inputs(cases.LENGTHS[0])
        out = self.kernel.attend(q[:, ::3], k, v, ids[:, ::3], key_segment_ids=ids)
        (dq,) = torch.autograd.grad(out, q, d_out[:, ::3])
        wanted = cases.attention_answer(cases.Masking(False, None), cases.LENGTHS[0])
        return errors(_on_host([out, dq[:, ::3]]), [x[:, ::3] for x in wanted[:2]])

    def narrow_values(self) -> Errors:
        """Half of each value gives that half of the output, and of the values' gradient."""
        q, k, v, ids, d_out = self.inputs(cases.LENGTHS[0])
        half = v.shape[-1] // 2
        out = self.kernel.attend(q, k, v[..., :half], ids)
        (dv,) = torch.autograd.grad(out, v, d_out[..., :half])
        wanted = cases.attention_answer(cases.Masking(False, None), cases.LENGTHS[0])
        return errors(_on_host([out, dv[..., :half]]), [x[..., :half] for x in wanted[::3]])

    def sinks(self) -> Errors:
        """The default kernel for sinks, which is fused on Ascend, against tiles on the CPU."""

        def run(trials: _Trials, attend: Attend) -> list[np.ndarray]:
            q, k, v, ids, d_out = trials.inputs(cases.LENGTHS[0])
            sinks = trials.tensor(np.arange(q.shape[-2]))
            out = attend(q, k, v, ids, causal=True, sinks=sinks)
            return _on_host([out, *torch.autograd.grad(out, (q, k, v, sinks), d_out)])

        exact = _Trials(self.kernel, torch.device("cpu"), torch.float64)
        return errors(run(self, self.kernel.attend), run(exact, torch_bridge.segment_attention))

    def dropout(self, masking: cases.Masking) -> Errors:
        """The output is linear in v. So these two sums agree only if both passes drop the same."""
        q, k, v, ids, _ = self.inputs(cases.LENGTHS[0])
        out = self.kernel.attend(q, k, v, ids, dropout=0.5, **masking._asdict())
        outputs, values, dv = _on_host([out, v, *torch.autograd.grad(out, v, out)])
        return 0, abs((np.nan_to_num(values) * dv).sum() / np.square(outputs).sum() - 1)

    def speed(self) -> float:
        mask = cases.timed_mask(on_cpu := self.device.type == "cpu")
        grid = self.tensor(cases.timed_inputs(mask, on_cpu)).detach()
        layout = torch_bridge.plan(torch.tensor(mask).to(self.device))

        def timed(attend: Attend, x: Tensor) -> Callable[[], float]:
            qkv = [x.clone().requires_grad_() for _ in range(3)]
            return lambda: torch.autograd.grad(attend(*qkv), qkv, x)[0][(0,) * x.ndim].item()

        padded = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
        packed = partial(self.kernel.attend, segment_ids=layout.segment_ids, causal=True)
        tokens = torch_bridge.pack(grid, layout)
        return speed_up(timed(packed, tokens), timed(padded, grid.transpose(1, 2)))
