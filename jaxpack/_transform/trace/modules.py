"""Calling a function whose arguments may hold NNX variables. A trace can change only a copy."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import as_array


def as_under_jit(tree: Any) -> Any:
    """With its NumPy arrays as JAX arrays, which a traced array can index."""
    nnx = compat.nnx()

    def is_stateful(x: object) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    def is_numpy(x: object) -> bool:
        return isinstance(x, np.ndarray) and (x.dtype == bool or jnp.issubdtype(x.dtype, np.number))

    def converted(path: Any, x: Any) -> Any:
        return as_array(f"an argument{jax.tree_util.keystr(path)}", x) if is_numpy(x) else x

    if not any(map(is_numpy, jax.tree.leaves(tree, is_stateful))):
        return tree
    return jax.tree.map_with_path(converted, tree, is_leaf=is_stateful)


class Modules:
    """A function and the arguments that it closes over while it is traced."""

    def __init__(
        self, fn: Callable[..., Any], args: Mapping[int, Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.fn = fn
        self.nnx: Any = compat.nnx()
        owner = getattr(fn, "__self__", fn)
        owners = [owner] if self.nnx and isinstance(owner, self.nnx.Module) else []
        self.tree = dict(args), dict(kwargs), owners
        variables = self._variables(self.tree).items()
        self.before = {path: as_under_jit(x.get_raw_value()) for path, x in variables}

    def _variables(self, tree: Any) -> dict[Any, Any]:
        found = self.nnx.iter_graph(tree) if self.nnx else ()
        return {path: x for path, x in found if isinstance(x, self.nnx.Variable)}

    def call(self, given: Mapping[int, Any]) -> tuple[Any, Any]:
        """The result with these other arguments, and the variables that the call has changed."""
        copy = others, keywords, owners = self._copied()
        fn = self.fn
        if owners:
            fn = owners[0] if fn is self.tree[2][0] else getattr(owners[0], fn.__name__)
        args = others | given
        return fn(*(args[i] for i in range(len(args))), **keywords), self._changes(copy)

    def _copied(self) -> Any:
        if not self.before:
            return self.tree
        copy = self.nnx.clone(self.tree)
        for path, variable in self._variables(copy).items():
            if variable.get_raw_value() is not self.before[path]:
                variable.set_raw_value(self.before[path])
        return copy

    def _changes(self, copy: Any) -> Any:
        after = self._variables(copy).items() if self.before else ()
        changed = {k: x for k, x in after if x.get_raw_value() is not self.before.get(k)}
        return self.nnx.from_flat_state(changed) if changed else None

    def update(self, changes: Any) -> None:
        if changes is not None:
            self.nnx.update(self.tree, changes)
