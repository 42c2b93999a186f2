"""The settings of JAX that change a function's numbers.

They belong to a thread and to a `with` block. A backward pass runs outside both, and runs the
function again, so each program keeps the settings of the call that made it.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax


class JaxSettings(NamedTuple):
    """Each field is named after the context manager of `jax` that sets it."""

    enable_x64: bool
    default_matmul_precision: str | None
    default_prng_impl: str
    threefry_partitionable: bool

    @classmethod
    def current(cls, x64: bool = False) -> "JaxSettings":
        """This thread's, with 64-bit types on if `x64`."""
        return cls(
            x64 or jax.enable_x64.value,
            jax.default_matmul_precision.value,
            jax.default_prng_impl.value,
            jax.threefry_partitionable.value,
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in self._asdict().items():
                stack.enter_context(getattr(jax, name)(value))
            yield
