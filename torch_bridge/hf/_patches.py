"""Patches on a model: attributes of its instances, which shadow those of their classes.

No class is changed. What a call puts on a model stays only while some call needs it, and does
nothing for a thread that has no route for it. So another thread can run the model padded meanwhile.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from torch_bridge.hf._compat import REPLICATE

Handler = Callable[..., Any]
"""Called in place of a module's `forward`, with the module, that `forward` and its arguments."""

_ROUTES: ContextVar[Mapping[object, Any]] = ContextVar("jaxpack.routes")


@contextlib.contextmanager
def routed(routes: Mapping[Any, Any]) -> Iterator[None]:
    """Add to this thread's routes, which say what to do at each module."""
    token = _ROUTES.set({**_ROUTES.get({}), **routes})
    try:
        yield
    finally:
        _ROUTES.reset(token)


def route(key: object) -> Any:
    """The compiler cannot read the routes, so what it traces has none."""
    return None if torch.compiler.is_compiling() else _ROUTES.get({}).get(key)


@dataclasses.dataclass
class _Loan:
    previous: Any
    value: Any
    users: int = 0


_loans: dict[tuple[int, object], _Loan] = {}
# The garbage collector may end a loan while this thread holds the lock.
_lock = threading.RLock()


@contextlib.contextmanager
def replaced(
    mapping: MutableMapping[Any, Any], key: object, make: Callable[[Any], Any]
) -> Iterator[None]:
    """Put `make(previous or None)` under `key`, until the last of overlapping users has left."""
    with _lock:
        loan = _loans.get((id(mapping), key))
        if loan is None or mapping.get(key) is not loan.value:
            previous = mapping.get(key)
            loan = _loans[id(mapping), key] = _Loan(previous, make(previous))
            mapping[key] = loan.value
        loan.users += 1
    try:
        yield
    finally:
        with _lock:
            loan.users -= 1
            if not loan.users:
                if _loans.get((id(mapping), key)) is loan:
                    del _loans[id(mapping), key]
                if mapping.get(key) is loan.value:
                    restore(mapping, key, loan.previous)


def restore(mapping: MutableMapping[Any, Any], key: object, previous: Any) -> None:
    if previous is None:
        del mapping[key]
    else:
        mapping[key] = previous


class Method:
    """A method of one module, kept among its attributes.

    It refers to the module weakly, or else the module would outlive its last use. Unlike a closure,
    it follows `deepcopy` and pickle.
    """

    def __init__(
        self, module: nn.Module, handler: Handler, previous: Handler | None = None
    ) -> None:
        self._module = weakref.ref(module)
        self.handler = handler
        self.previous = previous

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError(
                "The model of this method has been deleted. Keep the model, not only its forward."
            )
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.handler, self.previous)

    def of(self, module: nn.Module) -> "Method":
        previous = self.previous.of(module) if isinstance(self.previous, Method) else self.previous
        return type(self)(module, self.handler, previous)


def copying_methods(module: nn.Module) -> dict[str, Method]:
    """The attributes with which a shallow copy, or a replica in `DataParallel`, runs as itself."""
    return {"__reduce_ex__": Method(module, _reduce), REPLICATE: Method(module, _replicate)}


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    make, args, *rest = recipe
    return _blank, (make, args), *rest


def _blank(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    module = make(*args)
    vars(module)["__setstate__"] = Method(module, _set_state)
    return module


def _set_state(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    _adopt_methods(module)


def _replicate(module: nn.Module) -> nn.Module:
    return _adopt_methods(getattr(type(module), REPLICATE)(module))


def _adopt_methods(module: nn.Module) -> nn.Module:
    attributes = vars(module)
    attributes |= {name: x.of(module) for name, x in attributes.items() if isinstance(x, Method)}
    return module


class PatchedForward(Method):
    """The `forward` of one module."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.module, self._forward, *args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __func__(self) -> Handler:
        """Accelerate binds this to the model again, so that a copy of it runs its own weights."""
        handler = self.handler
        previous = self.previous
        unbound = getattr(previous, "__func__", None)

        @functools.wraps(unbound or previous or type(self.module).forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            inner = previous if unbound is None else types.MethodType(unbound, module)
            return PatchedForward(module, handler, inner)(*args, **kwargs)

        return forward

    @property
    def __wrapped__(self) -> Handler:
        return self.previous or types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads it."""
        return inspect.unwrap(type(self.module).forward).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it, to choose the columns of a dataset."""
        return inspect.signature(self.__wrapped__)


def patch_forward(
    module: nn.Module, handler: Handler, slot: str = "forward"
) -> contextlib.AbstractContextManager[None]:
    return replaced(vars(module), slot, lambda previous: PatchedForward(module, handler, previous))


class Redirected:
    """Stands for a module in all but its call, which goes to `call`."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module = module
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)


class _RoutedList(nn.ModuleList):
    def __getitem__(self, index: Any) -> Any:
        return _redirected(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(_redirected, super().__iter__())


def _redirected(module: nn.Module) -> Any:
    call = route(module)
    return module if call is None else Redirected(module, call)


def routed_list(owner: nn.Module, name: str) -> contextlib.AbstractContextManager[None]:
    """Have the owner's list of layers hand out each layer's route in its place.

    A patched `forward` would be inside the layer's hooks, its compiled code and, in some releases
    of transformers, its checkpoint. This is outside them all, so they see only packed rows.
    """

    def view(_: None) -> nn.ModuleList:
        layers = object.__new__(_RoutedList)
        layers.__dict__ = vars(getattr(owner, name))
        return layers

    return replaced(vars(owner), name, view)
