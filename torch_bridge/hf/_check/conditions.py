"""The conditions under which `check_packed` runs the user's code, so that no difference hides."""

import contextlib
import dataclasses
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_bridge._interop import compat
from torch_bridge.hf import _compat
from torch_bridge.hf._check.compare import STRICT

# Weights below this are as good as zero, and would hide whatever they multiply.
_BLANK = 0.01


@dataclasses.dataclass
class Survey:
    """What one run of the user's code has shown."""

    modules: dict[nn.Module, None] = dataclasses.field(default_factory=dict)
    """Those that it called, and all inside them, the outer ones first."""
    outermost: list[nn.Module] = dataclasses.field(default_factory=list)
    dtypes: set[torch.dtype] = dataclasses.field(default_factory=set)
    autocasting: set[str] = dataclasses.field(default_factory=set)
    """The types of device on which it ran under autocast."""

    @property
    def rounding(self) -> float:
        return max((torch.finfo(x).eps for x in self.dtypes if x.itemsize > 1), default=0)

    def tolerance(self, given: float | None) -> float:
        """For a run in the code's own dtypes."""
        return max(STRICT, 8 * self.rounding) if given is None else given

    @property
    def weights(self) -> list[Tensor]:
        """The parameters and buffers that hold numbers of 16 bits or more."""
        found = dict.fromkeys(
            x for module in self.outermost for x in (*module.parameters(), *module.buffers())
        )
        return [x for x in found if x.is_floating_point() and x.itemsize > 1 and not x.is_meta]


@contextlib.contextmanager
def evaluating(code: object, run: Callable[[], object]) -> Iterator[Survey]:
    """Switch off gradients, and the training mode of every module that `run` calls.

    A function does not show its modules, so they are found by running it once.
    """
    survey = Survey()
    training = []
    thread = threading.get_ident()

    def add(outer: nn.Module) -> None:
        if outer in survey.modules:
            return
        survey.outermost.append(outer)
        for module in outer.modules():
            survey.modules[module] = None
            if module.training:
                training.append(module)
                module.training = False

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            add(module)
            for x in args:
                if isinstance(x, Tensor) and x.is_floating_point():
                    survey.dtypes.add(x.dtype)
                    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
                        survey.autocasting.add(x.device.type)
                        survey.dtypes.add(torch.get_autocast_dtype(x.device.type))

    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            if isinstance(owner := getattr(code, "__self__", code), nn.Module):
                add(owner)
            with (
                nn.modules.module.register_module_forward_pre_hook(note),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", ".*when there are global hooks")
                run()
            yield survey
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def revealing(survey: Survey) -> Iterator[None]:
    """Compute in float32, with random numbers in place of the weights that are still zero."""
    is_rounded = survey.rounding > torch.finfo(torch.float32).eps
    blank = [x for x in survey.weights if x.numel() and x.abs().max() < _BLANK]
    is_sharded = any(map(_compat.gathers_weights, survey.outermost))
    if is_sharded and (is_rounded or blank):
        raise ValueError(
            "A sharded model cannot be checked in 16 bits, or with weights that are still zero, "
            "which would hide a difference. Run hf.check_packed before you shard it."
        )
    narrow = [x for x in survey.weights if x.itemsize == 2]
    saved = {x: x.data for x in blank + narrow}
    random = torch.Generator().manual_seed(0)
    try:
        for x in narrow:
            x.data = x.data.float()
        for x in blank:
            noise = _noise(x.shape, random).to(x)
            # A buffer may be a variance.
            x.data = noise if isinstance(x, nn.Parameter) else noise.abs()
        with contextlib.ExitStack() as context:
            for device in survey.autocasting:
                context.enter_context(torch.autocast(device, enabled=False))
                context.enter_context(_WithoutAutocast(device))
            yield
    except Exception as error:
        if is_rounded:
            error.add_note("This ran in float32, since 16 bits would hide a small difference.")
        raise
    finally:
        for x, data in saved.items():
            x.data = data


def widened(inputs: dict[str, Any]) -> dict[str, Any]:
    def widen(x: Tensor) -> Tensor:
        return x.float() if x.is_floating_point() and x.itemsize == 2 else x

    return compat.pytree().tree_map_only(Tensor, widen, inputs)


def _noise(shape: torch.Size, random: torch.Generator) -> Tensor:
    """Of about the size of a fresh layer's weights, and never near zero."""
    noise = torch.randn(shape, generator=random, device="cpu")
    return (noise + noise.sign()) / (2 * math.sqrt(shape[-1] if shape else 1))


class _WithoutAutocast(TorchFunctionMode):
    """Switches autocast off again if the code switches it on, as a model under Accelerate does."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.set_autocast_enabled(self._device, False)
        return func(*args, **kwargs or {})
