"""The private interfaces that `hf` uses. Each is looked up when needed."""

import inspect
import sys
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from jaxpack._core.runtime.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ResultT = TypeVar("ResultT")
Functions = MutableMapping[Any, Callable[..., Any]]

CALL = "_call_impl"
"""The method that runs a module's hooks and its `forward`."""

REPLICATE = "_replicate_for_data_parallel"
"""The method with which `DataParallel` copies a module."""

_JOINING_MASKS = ("and_masks.<locals>.and_mask", "or_masks.<locals>.or_mask")
_MASKS_BY_DISTANCE = (
    "bidirectional_mask_function",
    "causal_mask_function",
    "sliding_window_bidirectional_overlay.<locals>.inner_mask",
    "sliding_window_overlay.<locals>.inner_mask",
)

_PAUSED: ContextVar[Any] = ContextVar("jaxpack.paused_compiler", default=None)


def uncompiled(module: object) -> object:
    """The module that `torch.compile` wrapped, or None if this is no such wrapper."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else None


def pausing_the_compiler(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """As `torch.compiler.disable`, except for what `function` runs by `resuming_the_compiler`."""
    reason = "Packing reads the mask. Compile each layer, or call hf.disable_packing(model)."
    disabled = torch.compiler.disable(function)

    def paused(*args: object) -> ResultT:
        callback = torch._C._dynamo.eval_frame.get_eval_frame_callback()
        token = _PAUSED.set(callback or _PAUSED.get())
        try:
            return disabled(*args)
        finally:
            _PAUSED.reset(token)

    return torch.compiler.disable(paused, recursive=False, reason=reason)


def resuming_the_compiler(
    function: Callable[..., ResultT], /, *args: object, **kwargs: object
) -> ResultT:
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_callback(_PAUSED.get())
    try:
        return function(*args, **kwargs)
    finally:
        set_callback(before)


def convolutions_and_batch_norms() -> tuple[type[nn.Module], ...]:
    return nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase


def module_call() -> CodeType:
    """The code that runs whenever a module is called."""
    return getattr(nn.Module, CALL).__code__


def hooks(module: nn.Module) -> tuple[Functions, Functions]:
    """The hooks before and after `forward`, each by an id of its own."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hooks() -> tuple[Functions, Functions]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def hooks_on_keywords(module: nn.Module) -> list[Callable[..., Any]]:
    return [module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs]


def gradient_hooks(x: Tensor) -> Functions:
    """The dict that holds what `x.register_hook` is given, now and later."""
    x.register_hook(id).remove()
    return x._backward_hooks  # type: ignore[return-value]


def whole_behind(x: Tensor) -> Tensor:
    """The tensor of which `x` is only a reshaped view, or else `x`."""
    base = x._base
    if base is None or base.grad_fn is None or base.numel() != x.numel():
        return x
    return base if base.is_contiguous() and x.is_contiguous() else x


def acts_on_its_gradient(weight: Tensor) -> bool:
    """Whether it has hooks, with which an optimizer may change it during the backward pass."""
    return bool(weight._post_accumulate_grad_hooks or weight._backward_hooks)


def backward_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def backward_has_inputs() -> bool:
    """Whether the running backward pass is for chosen tensors, as that of `autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def any_in_batch(flag: Tensor) -> bool:
    """`bool(flag)`, also where gradients are batched, as for a Jacobian."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(flag):
        flag = functorch.get_unwrapped(flag)
    if functorch.is_legacy_batchedtensor(flag):
        flag = torch._remove_batch_dim(flag, 1, 1, 0)
    return bool(flag.any() if flag.ndim else flag)


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds `forward`, inside the hook with which Accelerate moves weights."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def gathers_weights(module: nn.Module) -> bool:
    """Whether a call of it makes all ranks exchange weights, as under ZeRO-3 or in an FSDP unit."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(part, units) for part in module.modules()) or any(
        hasattr(weight, "ds_id") for weight in module.parameters()
    )


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, in either version, manages this module."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_sdpa_replaced() -> bool:
    """torch's context parallelism does that, to join the ranks' parts of each sequence."""
    stock = torch._C._nn.scaled_dot_product_attention
    return nn.functional.scaled_dot_product_attention is not stock


def attention_implementation(config: "PreTrainedConfig") -> str | None:
    return config._attn_implementation


class WithAttention:
    """A config that names another attention function."""

    _config: Any = None

    def __init__(self, config: "PreTrainedConfig", name: str) -> None:
        self._config = config
        self._attn_implementation = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def mask_overrides() -> Functions:
    """What `ALL_MASK_ATTENTION_FUNCTIONS[name] = function` writes to."""
    masking = require("transformers.masking_utils", "transformers")
    return masking.ALL_MASK_ATTENTION_FUNCTIONS._local_mapping


def depends_only_on_distance(rule: Any) -> bool:
    """Whether a mask function is made only of transformers' own causal and sliding rules."""
    if not inspect.isfunction(rule) or rule.__globals__["__name__"] != "transformers.masking_utils":
        return False
    if rule.__code__.co_qualname in _JOINING_MASKS:
        parts = inspect.getclosurevars(rule).nonlocals.get("mask_functions", [None])
        return all(map(depends_only_on_distance, parts))
    return rule.__code__.co_qualname in _MASKS_BY_DISTANCE


def loss_function(model: nn.Module) -> Callable[..., Any]:
    """What `model.loss_function` gives, without the message that it may log."""
    losses = require("transformers.loss.loss_utils", "transformers").LOSS_MAPPING
    stock = losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])
    return vars(model).get("_loss_function", stock)
