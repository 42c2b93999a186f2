"""The switch that keeps columns apart."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import jax

_DISABLED = ContextVar("jaxpack.column_merging_disabled", default=False)
_JIT_KEY = jax.make_user_context(False)


class _OpenBlocks(threading.local):
    """Holds `_JIT_KEY` while any block of this thread is open: tasks may leave in any order."""

    def __init__(self) -> None:
        self.count = 0
        self.key = contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self.count:
            self.key.enter_context(_JIT_KEY(True))
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if not self.count:
            self.key.close()


_OPEN_BLOCKS = _OpenBlocks()


@contextlib.contextmanager
def column_merging_disabled() -> Iterator[None]:
    """Give every column a forward pass of its own inside this block.

    A jitted function is traced once inside and once outside.

    A jitted function traces again inside the block. JAX keys its cache by thread, so that function
    also keeps columns apart while another task of the thread is inside a block, and may merge in a
    thread that only inherits the block's context.

    >>> column = {"input_ids": jnp.array([[5, 6]])}
    >>> with column_merging_disabled():
    ...     print(jaxpack.merge_feature_batches([column, column]))
    None

    Returns:
        A context manager. Blocks nest, and reach no other thread or task.
    """
    token = _DISABLED.set(True)
    try:
        with _OPEN_BLOCKS:
            yield
    finally:
        _DISABLED.reset(token)


def merging_disabled() -> bool:
    """Whether the caller's own task is inside a block."""
    return _DISABLED.get()


def traces_keep_columns_apart() -> bool:
    """Whether a trace made now is cached for use inside a block, whichever task makes it."""
    return _JIT_KEY.value
