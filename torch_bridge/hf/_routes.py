"""The one way into a model: a method of its class is wrapped, once, for the whole process.

A wrapper does nothing unless the call is ours. That is so if the running thread has a route for the
module, or if the call brings something of ours among its arguments. No model is changed, so another
thread can run it padded meanwhile, and gradient checkpointing can rerun a layer at any later time.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch

Handler = Callable[..., Any]
"""Called in place of a method, with that method and then its arguments."""

_ROUTES: ContextVar[Mapping[object, Handler] | None] = ContextVar("jaxpack.routes", default=None)
# The compiler cannot read a ContextVar, so it is told here that some thread has routes.
_open: list[None] = []
_lock = threading.Lock()


def wrap(owner: type, name: str, handler: Handler) -> None:
    """From now on, `owner.name(self, ...)` is `handler(usual, self, ...)`."""
    with _lock:
        if handler in getattr(getattr(owner, name), "jaxpack_handlers", ()):
            return

        def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, self), name)(*args, **kwargs)

        usual = vars(owner).get(name, inherited)

        @functools.wraps(getattr(owner, name))
        def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return handler(usual, self, *args, **kwargs)

        vars(wrapped)["jaxpack_handlers"] = (*vars(wrapped).get("jaxpack_handlers", ()), handler)
        setattr(owner, name, wrapped)


@contextlib.contextmanager
def routed(routes: Mapping[object, Handler]) -> Iterator[None]:
    """Send this thread's calls of each module to its handler, in place of any earlier routes."""
    token = _ROUTES.set(routes)
    _open.append(None)
    try:
        yield
    finally:
        _open.pop()
        _ROUTES.reset(token)


def any_routes() -> bool:
    return bool(_open)


def route(key: object) -> Handler | None:
    routes = _ROUTES.get()
    return None if routes is None else routes.get(key)


def as_usual(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return usual(*args, **kwargs)


def follow_route(usual: Callable[..., Any], module: object, /, *args: Any, **kwargs: Any) -> Any:
    """The handler of a module inside a model. What the compiler traces is left to it."""
    if torch.compiler.is_compiling():
        return usual(module, *args, **kwargs)
    return (route(module) or as_usual)(usual, module, *args, **kwargs)
