"""JAX's threads do not survive a fork, so a child that compiles would wait for ever."""

import os

from jax._src import xla_bridge

_started_before_fork = False
_stranded = False


def is_stranded() -> bool:
    """Whether this process was forked from one that had started JAX."""
    return _stranded


def refuse_after_fork() -> None:
    if _stranded:
        raise RuntimeError(
            "JAX cannot run in a process forked after its parent started JAX: it would hang. "
            'Start workers with "spawn", or pack in them with jaxpack.data or torch_bridge.'
        )


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = xla_bridge.backends_are_initialized()


def _in_child() -> None:
    global _stranded
    _stranded = _started_before_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
