"""Tracing a call, in which only the marked arrays are arguments and all else is closed over."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpack._core.arrays import as_dicts
from jaxpack._core.runtime import compat
from jaxpack._jax.arrays import as_array, in_jax_dtype


@dataclasses.dataclass
class Traced:
    """
    Attributes:
        jaxpr: the function of `constants` and `marked`.
        finish: from its outputs to what the function returned. It updates any NNX modules.
        returned: how many of the outputs were returned. The others are the modules' new state.
    """

    jaxpr: Any
    constants: list[Any]
    marked: list[Any]
    finish: Callable[[Sequence[Any]], Any]
    returned: int


def read_argnums(argnums: object) -> tuple[int, ...]:
    try:
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        return tuple(map(operator.index, numbers))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"argnums must be an int or a tuple of ints, got {argnums!r}.") from None


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _as_under_jit(tree: Any) -> Any:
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


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: tuple[int, ...],
    grid: tuple[int, int],
) -> Traced:
    if outside := [i for i in argnums if not -len(args) <= i < len(args)]:
        raise TypeError(
            f"argnums names argument {outside[0]}, but the call has {len(args)} positional ones."
        )
    numbers = sorted({i % len(args) for i in argnums})
    leaves, structure = jax.tree.flatten({i: args[i] for i in numbers})
    found, structure = jax.tree.flatten_with_path(jax.tree.unflatten(structure, as_dicts(leaves)))
    shapes = [x.shape for _, x in found if _is_array(x)]
    if not any(shape[:2] == grid for shape in shapes):
        raise ValueError(
            f"argnums={argnums} marks no array whose shape begins with the layout's (batch, "
            f"seq_len), {grid}. It marks the shapes {shapes[:8]}. Pass the batch as an argument, "
            "not in a closure, with prompts and responses joined, and name that argument."
        )
    marked = {
        i: in_jax_dtype(f"args{jax.tree_util.keystr(path)}", x) if isinstance(x, np.ndarray) else x
        for i, (path, x) in enumerate(found)
        if _is_array(x) and x.shape[:1] == grid[:1]
    }
    owner = getattr(fn, "__self__", fn)
    nnx = compat.nnx()
    owners = [owner] if nnx and isinstance(owner, nnx.Module) else []
    unmarked = {i: _as_under_jit(x) for i, x in enumerate(args) if i not in numbers}
    modules = _Modules((unmarked, _as_under_jit(dict(kwargs)), owners))
    leaves = [None if i in marked else _as_under_jit(x) for i, (_, x) in enumerate(found)]
    results: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        given = dict(zip(marked, arrays, strict=True))
        batch = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        copy = others, keywords, owners = modules.copied()
        bound = fn if not owners else owners[0] if fn is owner else getattr(owners[0], fn.__name__)
        result = bound(*((others | batch)[i] for i in range(len(args))), **keywords)
        outputs, shape = jax.tree.flatten((result, modules.changes(copy)))
        results.extend([shape, [None if _is_array(x) else x for x in outputs]])
        results.append(sum(map(_is_array, jax.tree.leaves(result))))
        return list(filter(_is_array, outputs))

    closed = jax.make_jaxpr(flat)(*marked.values())
    shape, statics, returned = results

    def finish(outputs: Sequence[Any]) -> Any:
        arrays = iter(outputs)
        result, changes = jax.tree.unflatten(
            shape, [next(arrays) if x is None else x for x in statics]
        )
        modules.update(changes)
        return result

    return Traced(closed.jaxpr, list(closed.consts), list(marked.values()), finish, returned)


class _Modules:
    """Arguments that may hold NNX variables, which a trace can change only in a copy of its own."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.nnx: Any = compat.nnx()
        variables = self._variables(tree).items()
        self.before = {path: _as_under_jit(x.get_raw_value()) for path, x in variables}

    def _variables(self, tree: Any) -> dict[Any, Any]:
        found = self.nnx.iter_graph(tree) if self.nnx else ()
        return {path: x for path, x in found if isinstance(x, self.nnx.Variable)}

    def copied(self) -> Any:
        if not self.before:
            return self.tree
        copy = self.nnx.clone(self.tree)
        for path, variable in self._variables(copy).items():
            if variable.get_raw_value() is not self.before[path]:
                variable.set_raw_value(self.before[path])
        return copy

    def changes(self, copy: Any) -> Any:
        """The variables that the call has changed or added."""
        after = self._variables(copy).items() if self.before else ()
        changed = {k: x for k, x in after if x.get_raw_value() is not self.before.get(k)}
        return self.nnx.from_flat_state(changed) if changed else None

    def update(self, changes: Any) -> None:
        if changes is not None:
            self.nnx.update(self.tree, changes)
