"""The private interfaces of torch and of the libraries on it. Each is looked up when needed."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

ResultT = TypeVar("ResultT")
_THEIR_COLUMNS = "sentence_transformers.base.losses.merged_forward"


def pytree() -> ModuleType:
    """torch's registry of containers, which its compiler can trace."""
    return torch.utils._pytree


def is_cuda(tensor: Tensor) -> bool:
    """torch_npu's `transfer_to_npu` makes NPU tensors answer `is_cuda` too."""
    return tensor.is_cuda and tensor.device.type != "npu"


def is_inside_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def may_be_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, in either mode, or `torch.func` may be following any of these tensors."""
    return (
        (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or torch.autograd.forward_ad._current_level >= 0
        or is_inside_torch_func()
    )


def are_plain(*tensors: Tensor) -> bool:
    """Whether these are only memory of the host, which nothing traces or differentiates."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or may_be_transformed(tensors):
        return False
    is_watched = torch._C._len_torch_dispatch_stack() > 0
    return not is_watched and all(type(x) is Tensor and x.is_cpu for x in tensors)


def outside_torch_func(function: Callable[..., ResultT], *args: object) -> ResultT:
    """Call `function` as if no transformation were active, on the tensors inside the wrappers."""
    functorch = torch._C._functorch

    def plain(value: object) -> object:
        while isinstance(value, Tensor) and functorch.is_functorch_wrapped_tensor(value):
            if functorch.is_batchedtensor(value):
                raise ValueError(
                    "torch.func.vmap cannot map over a mask or segment ids, or over what pack "
                    "checks on a shared layout, because those values are read on the host. Pass "
                    "all their rows in one call, or give pack check=False."
                )
            value = functorch.get_unwrapped(value)
        return value

    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        return function(*map(plain, args))


def their_column_switch() -> Callable[[], contextlib.AbstractContextManager[None]] | None:
    """sentence-transformers' `column_merging_disabled`, if that is imported."""
    return getattr(sys.modules.get(_THEIR_COLUMNS), "column_merging_disabled", None)


def their_column_switch_is_on() -> bool:
    state = getattr(sys.modules.get(_THEIR_COLUMNS), "_MERGING_DISABLED", None)
    return state is not None and state.get()


def write_count(tensor: Tensor) -> int:
    """How often torch's operators have written to this tensor, or to a view of it."""
    return tensor._version


def assert_on_device(holds: Tensor, message: str) -> None:
    """Stop the program if `holds` turns out false, without waiting for the answer."""
    torch._assert_async(holds, message)


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """torch turns autograd off below an operator, in a way that `enable_grad` does not undo."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def can_use_flash(device: torch.device, dtype: torch.dtype, dim: int, dropout: bool) -> bool:
    """Whether torch's flash kernel is switched on, and can train such heads on this GPU."""
    cuda = torch.backends.cuda
    accepts = cuda.can_use_flash_attention
    return cuda.flash_sdp_enabled() and _ask(accepts, device, dtype, dim, dropout)


def can_use_efficient(device: torch.device, dtype: torch.dtype, dim: int, dropout: bool) -> bool:
    """Whether torch's memory-efficient kernel is switched on, and can train such heads."""
    cuda = torch.backends.cuda
    accepts = cuda.can_use_efficient_attention
    return cuda.mem_efficient_sdp_enabled() and _ask(accepts, device, dtype, dim, dropout)


@functools.cache
def _ask(
    accepts: Callable[..., bool], device: torch.device, dtype: torch.dtype, dim: int, dropout: bool
) -> bool:
    # Some limits hold only where a gradient is wanted.
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, 8, dim, dtype=dtype, device=device, requires_grad=True)
        return accepts(torch.backends.cuda.SDPAParams(x, x, x, None, dropout / 2, False, False))


def sdpa_is_fused(
    device: torch.device, dtype: torch.dtype, dim: int, dropout: bool, trains: bool
) -> bool:
    """Whether `scaled_dot_product_attention` would run such heads without forming their scores."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, 8, dim, dtype=dtype, device=device, requires_grad=trains)
        choice = torch._fused_sdp_choice(x, x, x, dropout_p=dropout / 2)
    return choice != torch.nn.attention.SDPBackend.MATH.value


def npu_has_sinks(torch_npu: ModuleType) -> bool:
    """Both the operator's binding and the CANN behind it must have them."""
    arguments = torch.ops.npu.npu_fusion_attention.default._schema.arguments
    is_bound = any(argument.name == "sink" for argument in arguments)
    return is_bound and torch_npu.npu.utils._is_gte_cann_version("8.5.0")


def flash_has_windows() -> bool:
    """Before torch 2.12, the backward pass of FlashAttention 4 raises on any window."""
    return replacement_of_flash() != "FA4" or torch.__version__ >= "2.12"


def replacement_of_flash() -> str | None:
    """The name of the FlashAttention that the user has put behind torch's operator, if any."""
    # torch has such replacements from 2.10 on.
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return current and current()


class Varlen(NamedTuple):
    """Where the sequences lie, in the order that both CUDA operators take."""

    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen: int | None = None
    max_seqlen_k: int | None = None


class FlashSettings(NamedTuple):
    varlen: Varlen
    dropout: float
    is_causal: bool
    scale: float
    left: int | None
    right: int | None

    def arguments(self) -> tuple[object, ...]:
        return *self.varlen, self.dropout, self.is_causal

    def keywords(self) -> dict[str, float | None]:
        # FlashAttention 4 on torch 2.10 and 2.11 takes -1 for a window, so no window is None.
        return {"scale": self.scale, "window_size_left": self.left, "window_size_right": self.right}


def flash_forward(settings: FlashSettings, *qkv: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp."""
    operator = torch.ops.aten._flash_attention_forward.default
    return operator(*qkv, *settings.arguments(), False, **settings.keywords())[:2]


def flash_backward(
    settings: FlashSettings, logsumexp: Tensor, *tensors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From `d_out, q, k, v, out` to three gradients. Without dropout the seeds are not read."""
    seeds = [logsumexp.new_empty(2, dtype=torch.uint64)] * 2
    operator = torch.ops.aten._flash_attention_backward.default
    return operator(*tensors, logsumexp, *settings.arguments(), *seeds, **settings.keywords())


class EfficientSettings(NamedTuple):
    scale: float
    mask_type: int
    """0 for none. A causal one is 1 from the first query and key, or 2 from the last."""
    dropout: float = 0.0
    bias: Tensor | None = None
    varlen: Varlen = Varlen()
    window: int | None = None
    """The keys that a causal query sees, its own included."""


def efficient_forward(settings: EfficientSettings, *qkv: Tensor) -> tuple[Tensor, ...]:
    """The output, and three tensors for the backward pass, from `(batch, tokens, heads, dim)`."""
    scale, mask_type, dropout, bias, varlen, window = settings
    return torch.ops.aten._efficient_attention_forward.default(
        *qkv,
        bias,
        *varlen,
        dropout,
        mask_type,
        True,
        scale=scale,
        window_size=window,
    )[:4]


def efficient_backward(settings: EfficientSettings, *tensors: Tensor) -> tuple[Tensor, ...]:
    """From `d_out, q, k, v` and the results of `efficient_forward` to three gradients."""
    scale, mask_type, dropout, bias, varlen, window = settings
    d_out, q, k, v, out, logsumexp, *seeds = tensors
    return torch.ops.aten._efficient_attention_backward.default(
        d_out,
        q,
        k,
        v,
        bias,
        out,
        varlen.cu_seqlens,
        varlen.cu_seqlens_k,
        varlen.max_seqlen or q.shape[1],
        varlen.max_seqlen_k or k.shape[1],
        logsumexp,
        dropout,
        *seeds,
        mask_type,
        False,
        scale=scale,
        window_size=window,
    )[:3]


def cpu_flash_attention() -> tuple[
    Callable[..., Sequence[Tensor]], Callable[..., Sequence[Tensor]]
]:
    """The two passes behind SDPA on a CPU, of which the first also gives the logsumexp."""
    return (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
    )
