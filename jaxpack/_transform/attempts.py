"""`packed` for a caller that can run padded instead, so that a fault is a value and not an error.

An error at run time would lose the state that a training step was given to update in place.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpack._transform.program import compiled_for, graph_of
from jaxpack._transform.run import faults
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.trace.arguments import read_argnums
from jaxpack._transform.trace.graph import Op

TreeT = TypeVar("TreeT")

_LEAST_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class Fault:
    """`is_of_sharing` if the same batch may still run packed without shared prefixes."""

    cause: str
    is_of_sharing: bool


@dataclasses.dataclass(eq=False)
class _Calls:
    """The operations of each packed call. It is compared by identity, which takes no time."""

    ops: list[Sequence[Op]] = dataclasses.field(default_factory=list)
    packs_little: bool = True
    """In each call, so little of the work is packed that the rest runs better as it was written."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """How an attempt went. A jitted function may return it."""

    found: Array
    """The number of a call, and the code of its fault. A code of 0 means that no call had one."""
    calls: _Calls = dataclasses.field(metadata={"static": True})

    def fault(self) -> Fault | None:
        """It waits for the device."""
        call, code = np.asarray(self.found).tolist()
        return Fault(*faults.cause_of(self.calls.ops[call], code)) if code else None


class Attempt:
    """The packed calls of one step. Make it inside the step's `jit`, and outside its `grad`.

    `row_axes` are the axes of the mesh over which the batch's rows are split, if that is known.
    """

    def __init__(self, layout: AnyLayout, row_axes: Sequence[str] | None = None) -> None:
        self._layout = layout
        self._row_axes = row_axes
        self._calls = _Calls()
        self._found = jax.new_ref(jnp.zeros(2, jnp.int32))

    @property
    def is_used(self) -> bool:
        return bool(self._calls.ops)

    def packed(self, fn: Callable[..., Any], argnums: int | Sequence[int]) -> Callable[..., Any]:
        """As `jaxpack.packed`, but after a fault its results are meaningless."""

        def call(*args: Any, **kwargs: Any) -> Any:
            marked = read_argnums(argnums)
            traced, graph, sizes = graph_of(fn, args, kwargs, marked, self._layout, self._row_axes)
            compiled = compiled_for(traced, graph, sizes)
            values, (code, *_) = compiled.run(self._layout, traced.constants + traced.marked)
            own = jnp.array([len(self._calls.ops), code], jnp.int32)
            self._found[...] = jnp.where(code > 0, own, self._found[...])
            self._calls.ops.append(graph.ops)
            share = compiled.shortfall[0] if compiled.shortfall else 1
            self._calls.packs_little &= share < _LEAST_SHARE
            return traced.finish(values)

        return call

    def undone_if_faulty(self, before: TreeT, after: TreeT) -> TreeT:
        """The state after the step, or after a fault the state before it."""
        is_faulty = self._found[...][1] > 0

        def chosen(old: Any, new: Any) -> Any:
            if new is old:
                return new
            return jnp.where(
                is_faulty, old if old.dtype == new.dtype else old.astype(new.dtype), new
            )

        return jax.tree.map(chosen, before, after)

    def outcome(self) -> Outcome:
        return Outcome(self._found[...], self._calls)
