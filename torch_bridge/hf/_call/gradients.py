"""The gradients of a packed call's outputs, which must be whole, and zero on padding."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_bridge._interop import compat
from torch_bridge._ops.moves import on_device_of
from torch_bridge.hf import _compat


class PaddingGuard:
    """Stops the backward pass of a loss that has read an output on padding."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._pending: dict[int, list[tuple[str, Tensor]]] = {}

    def add(self, name: str, x: Tensor, is_real: Tensor, *, is_last: bool) -> None:
        """`is_real` covers all axes of `x` but its features.

        The gradient of a last output is read at once, before the backward pass enters the model.
        Those of the layers are read together when it ends, so that no layer waits for the device.
        """
        if x.grad_fn is None:
            return
        shape = x.shape
        features = list(range(is_real.ndim, x.ndim))

        def check(gradient: Tensor | None) -> None:
            if gradient is None or not gradient.numel():
                return
            gradient = gradient.detach().reshape(shape)
            is_padding = ~on_device_of(is_real, gradient)
            high = gradient.amax(features) if features else gradient
            low = gradient.amin(features) if features else gradient
            # NaN proves nothing: a mask makes it of the infinity that a GradScaler expects.
            is_read = (((high > 0) | (low < 0)) & is_padding).any()
            if is_last or is_read.is_cpu or self._steps_during_backward():
                _refuse_if(name, is_read)
            else:
                self._put_off(name, is_read)

        # A write to a view would drop the view's own hooks.
        _compat.whole_behind(x).register_hook(check)

    def _steps_during_backward(self) -> bool:
        model = self._model()
        return model is not None and any(map(_compat.acts_on_its_gradient, model.parameters()))

    def _put_off(self, name: str, is_read: Tensor) -> None:
        number = _compat.backward_pass()
        if number not in self._pending:
            _compat.after_backward(lambda: _refuse_any(self._pending.pop(number)))
        self._pending.setdefault(number, []).append((name, is_read))


def _refuse_any(found: list[tuple[str, Tensor]]) -> None:
    flags = torch.stack([is_read.to(found[0][1].device) for _, is_read in found]).cpu()
    for (name, _), is_read in zip(found, flags, strict=True):
        _refuse_if(name, is_read)


def _refuse_if(name: str, is_read: Tensor) -> None:
    if _compat.any_in_batch(is_read):
        raise ValueError(
            f"The loss reads {name} on padding, which a packed call does not compute, so the loss "
            "and its gradients are wrong. Mask the padding out of every mean, sum and label. With "
            "padding on the left, a row's first token is predicted from padding, so set its label "
            "to -100 too. To keep this loss as it is, run the model padded (hf.disable_packing)."
        )


class _Watch:
    """Tells whether the caller has asked for a tensor's gradient, without keeping the tensor."""

    def __init__(self, x: Tensor) -> None:
        self.tensor = weakref.ref(x)
        self._hooks = _compat.gradient_hooks(x)

    def __bool__(self) -> bool:
        x = self.tensor()
        is_hooked = any(not _is_guard(hook) for hook in self._hooks.values())
        return is_hooked or (x is not None and x.retains_grad)


def _is_guard(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == __name__


def refuse_watching(name: str, source: Tensor, copy: Tensor) -> None:
    """The model goes on from `source`, so the gradient of the caller's `copy` would lack a part."""
    if source.grad_fn is None or copy.grad_fn is None:
        return
    watch = _Watch(copy)

    def check(_: object) -> None:
        if watch:
            raise ValueError(
                f"retain_grad or a hook asks for the gradient of {name}, which in this packed call "
                "is a copy that the model does not use. Run the model padded, or use "
                "hf.enable_packing in place of hf.packed_forward."
            )

    source.register_hook(check)


def through_copy(
    loss: Tensor, source: Tensor, copy: Tensor, move: Callable[[Tensor], Tensor]
) -> Tensor:
    """A `loss` that was made of `source`, as if it had been made of the caller's `copy`.

    `move` takes a tensor like `source` to the places of `copy`, with zeros elsewhere. The gradient
    makes that detour only if the caller asks for it there, since it costs a grid of logits.
    """
    if None in (loss.grad_fn, source.grad_fn, copy.grad_fn) or compat.is_inside_torch_func():
        return loss
    return _Detour.apply(loss, source, copy, move)


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, source: Tensor, copy: Tensor, move: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.watch = _Watch(copy)
        ctx.move = move
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        may_be_an_input = ctx.watch.tensor() is not None and _compat.backward_has_inputs()
        if ctx.watch or may_be_an_input:
            loss, source = (torch.autograd.graph.GradientEdge(*x) for x in ctx.next_functions[:2])
            (direct,) = torch.autograd.grad(
                [loss],
                [source],
                [gradient],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            if direct is not None:
                # `source` gets this twice, from the loss and through the copy, so one is taken off.
                return gradient, -direct, ctx.move(direct), None
        return gradient, None, None, None
