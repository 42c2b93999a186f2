"""JAX's threads do not survive a fork, so a child that compiles would wait for ever."""

import os

from jaxpack._core.runtime import compat

_started_before_fork = False
_forked_after_start = False


def forked_after_jax_started() -> bool:
    return _forked_after_start


def refuse_after_fork() -> None:
    if _forked_after_start:
        raise RuntimeError(
            "JAX cannot run in a process forked after its parent started JAX: it would hang. "
            'Start workers with "spawn", or pack in them with jaxpack.data or torch_bridge.'
        )


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = compat.jax_has_started()


def _in_child() -> None:
    global _forked_after_start
    _forked_after_start = _started_before_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
