"""Tracing a call, in which only the marked arrays are arguments and all else is closed over."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpack._core.arrays import as_dicts
from jaxpack._jax.arrays import in_jax_dtype
from jaxpack._transform.trace.modules import Modules, as_under_jit


@dataclasses.dataclass
class Traced:
    """
    Attributes:
        jaxpr: the function of `constants` and `marked`.
        batch: the places, among `constants` and `marked`, of all the marked arguments' arrays.
        finish: from its outputs to what the function returned. It updates any NNX modules.
        returned: how many of the outputs were returned. The others are the modules' new state.
    """

    jaxpr: Any
    constants: list[Any]
    marked: list[Any]
    batch: tuple[int, ...]
    finish: Callable[[Sequence[Any]], Any]
    returned: int


def read_argnums(argnums: object) -> tuple[int, ...]:
    try:
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        return tuple(map(operator.index, numbers))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"argnums must be an int or a tuple of ints, got {argnums!r}.") from None


def positions_of(argnums: tuple[int, ...], args: Sequence[Any]) -> list[int]:
    if outside := [i for i in argnums if not -len(args) <= i < len(args)]:
        raise TypeError(
            f"argnums names argument {outside[0]}, but the call has {len(args)} positional ones."
        )
    return sorted({i % len(args) for i in argnums})


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def arrays_in(args: Sequence[Any], argnums: tuple[int, ...]) -> list[Any]:
    leaves = jax.tree.leaves([args[i] for i in positions_of(argnums, args)])
    return list(filter(is_array, jax.tree.leaves(as_dicts(leaves))))


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: tuple[int, ...],
    rows: int,
) -> Traced:
    """A marked array with another first size than `rows` stays concrete, if it is."""
    numbers = positions_of(argnums, args)
    leaves, structure = jax.tree.flatten({i: args[i] for i in numbers})
    found, structure = jax.tree.flatten_with_path(jax.tree.unflatten(structure, as_dicts(leaves)))
    marked = {
        i: in_jax_dtype(f"args{jax.tree_util.keystr(path)}", x) if isinstance(x, np.ndarray) else x
        for i, (path, x) in enumerate(found)
        if is_array(x) and x.shape[:1] == (rows,)
    }
    unmarked = {i: as_under_jit(x) for i, x in enumerate(args) if i not in numbers}
    modules = Modules(fn, unmarked, as_under_jit(dict(kwargs)))
    leaves = [None if i in marked else as_under_jit(x) for i, (_, x) in enumerate(found)]
    results: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        given = dict(zip(marked, arrays, strict=True))
        batch = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        result, changes = modules.call(batch)
        outputs, shape = jax.tree.flatten((result, changes))
        results.extend([shape, [None if is_array(x) else x for x in outputs]])
        results.append(sum(map(is_array, jax.tree.leaves(result))))
        return list(filter(is_array, outputs))

    closed = jax.make_jaxpr(flat)(*marked.values())
    shape, statics, returned = results

    def finish(outputs: Sequence[Any]) -> Any:
        arrays = iter(outputs)
        result, changes = jax.tree.unflatten(
            shape, [next(arrays) if x is None else x for x in statics]
        )
        modules.update(changes)
        return result

    constants = list(closed.consts)
    of_batch = set(map(id, leaves))
    places = [i for i, x in enumerate(constants) if id(x) in of_batch]
    places += range(len(constants), len(constants) + len(marked))
    return Traced(closed.jaxpr, constants, list(marked.values()), tuple(places), finish, returned)
