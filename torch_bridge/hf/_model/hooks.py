"""Keep the user's hooks from taking one packed row for the batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_bridge._interop import compat
from torch_bridge.hf import _compat
from torch_bridge.hf._model.foreign import is_known, reached
from torch_bridge.hf._model.packable import Packable
from torch_bridge.hf._patches import replaced, route

PROGRESS = "progress"
"""The key of the route that holds this thread's `Progress`."""

_DESCRIPTIONS = {
    *(getattr(Tensor, x).__get__ for x in ("device", "dtype", "ndim", "requires_grad", "shape")),
    *(getattr(Tensor, x).__get__ for x in ("is_cpu", "is_cuda")),
    *(getattr(Tensor, x) for x in ("__len__", "dim", "element_size", "numel", "size")),
    Tensor.is_floating_point,
}


class Progress(Protocol):
    """How far a packed call has come."""

    @property
    def has_packed(self) -> bool:
        """Whether a layer has got a packed row yet."""

    @property
    def is_on_grid(self) -> bool:
        """Whether the states now lie in the caller's rows and columns."""

    def guard(self, name: str, x: Tensor) -> None:
        """Let no gradient reach the padding of `x`."""


def users_hooks(target: Packable) -> Iterator[tuple[_compat.Functions, int]]:
    """Where each hook is kept that is not known to treat every token alike."""
    of_modules = (hooks for module in reached(target) for hooks in _compat.hooks(module))
    for hooks in (*_compat.global_hooks(), *of_modules):
        for key, hook in tuple(hooks.items()):
            is_guarded = isinstance(hook, functools.partial) and hook.func is _guarded
            if is_guarded or not is_known(hook):
                yield hooks, key


def guards(target: Packable) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Under these, only a checked hook may read a packed row, or change any states."""
    for hooks, key in users_hooks(target):
        if key not in target.verdict.hooks:
            yield replaced(hooks, key, lambda hook: functools.partial(_guarded, hook))


def changing_hooks(target: Packable, run: Callable[[], object]) -> set[int]:
    """The user's hooks that change a tensor in `run`, and so show in the model's outputs."""
    found = set()

    def noting(key: int, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        result, has_changed = _called(hook, module, given)
        if has_changed:
            found.add(key)
        return result

    if places := list(users_hooks(target)):
        with contextlib.ExitStack() as context:
            for hooks, key in places:
                wrap = functools.partial(functools.partial, noting, key)
                context.enter_context(replaced(hooks, key, wrap))
            run()
    return found


class _Unreadable(Tensor):
    """What a hook gets for a packed tensor. It tells its shape, and any other use is an error."""

    place = ""
    """The class of the module that the hook is on."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DESCRIPTIONS:
            given = compat.pytree().tree_leaves((args, kwargs))
            place = next((x.place for x in given if isinstance(x, cls)), "a module")
            raise ValueError(
                f"A hook on {place} changes tensors or reads them, but in a packed call they hold "
                "all sequences in one row, and not the rows of the padded batch. For the states of "
                "the layers, pass output_hidden_states=True instead. The hook may stay if "
                "hf.check_packed passes on a function that returns what it keeps, or on the model "
                "if it only changes tensors. Otherwise run the model padded."
            )
        return super().__torch_function__(func, types, args, kwargs)


def _unreadable(x: Tensor, module: nn.Module) -> Tensor:
    hidden = x.as_subclass(_Unreadable)
    hidden.place = type(module).__name__
    return hidden


def _guarded(hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    progress: Progress | None = route(PROGRESS)
    # Of a packed call, only the layers are compiled.
    if torch.compiler.is_compiling() or (progress and not progress.is_on_grid):
        result, has_changed = _called_blind(hook, module, given)
    elif progress and progress.has_packed:
        for x in _tensors(given):
            progress.guard(f"what a hook on {type(module).__name__} has kept", x)
        result, has_changed = _called(hook, module, given)
    else:
        return hook(module, *given)
    if has_changed:
        raise ValueError(
            f"A hook on {type(module).__name__} changes tensors, which there are packed, or not "
            "computed on padding. If hf.check_packed passes with that hook in place, it may stay. "
            "Otherwise run the model padded."
        )
    return result


def _called(hook: Callable[..., Any], module: nn.Module, given: Any) -> tuple[Any, bool]:
    """The hook's result, and whether it has changed a tensor."""
    before = {id(x): _mark(x) for x in _tensors(given)}
    result = hook(module, *given)
    after = _tensors((given, result))
    return result, not all(id(x) in before and _is_as(before[id(x)], x) for x in after)


def _called_blind(hook: Callable[..., Any], module: nn.Module, given: Any) -> tuple[Any, bool]:
    """The same, for a hook that gets no tensor that it can read."""
    pytree = compat.pytree()
    leaves, structure = pytree.tree_flatten(given)
    hidden = [_unreadable(x, module) if isinstance(x, Tensor) else x for x in leaves]
    shown = pytree.tree_unflatten(hidden, structure)
    result = hook(module, *shown)
    after = pytree.tree_leaves(shown)
    is_kept = len(after) == len(hidden) and all(x is y for x, y in zip(after, hidden, strict=True))
    if result is None:
        return None, not is_kept
    pairs = list(zip(hidden, leaves, strict=True))
    is_new = any(all(x is not y for y in hidden) for x in _tensors(result))
    result = pytree.tree_map(lambda x: next((real for y, real in pairs if x is y), x), result)
    return result, is_new or not is_kept


def _tensors(tree: object) -> list[Tensor]:
    return list(filter(torch.is_tensor, compat.pytree().tree_leaves(tree)))


def _mark(x: Tensor) -> Tensor | int:
    """torch does not count the writes to a tensor that was made in inference mode."""
    return x.clone() if x.is_inference() else compat.write_count(x)


def _is_as(mark: Tensor | int, x: Tensor) -> bool:
    if isinstance(mark, int):
        return mark == compat.write_count(x)
    return torch.allclose(mark, x, rtol=0, atol=0, equal_nan=True)
