"""The shapes of a JAX function's results, while `torch.compile` has sizes that are symbols."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import torch
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from torch import Tensor

Size = int | torch.SymInt
# To JAX a symbol equals nothing, so it misses a branch on `size % 4 == 0`. These sizes take it.
_PROBES = (15 * 2**10, 15 * 2**10 + 1)
# All that JAX writes in a symbolic size.
_OPERATIONS: dict[object, Callable[..., Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


def result_templates(
    function: Callable[..., PyTree], tensors: Sequence[Tensor]
) -> tuple[list[Tensor], PyTreeDef]:
    """For each result, a tensor of its shape and dtype that holds no data."""
    symbols = {str(n): n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)}
    names = {text: f"size{i}" for i, text in enumerate(symbols)}
    scope = jax.export.SymbolicScope()

    def in_jax(size: Size) -> object:
        return jax.export.symbolic_shape(names.get(str(size), str(size)), scope=scope)[0]

    def holds_at(probe: int) -> bool:
        real = _results(function, tensors, lambda size: probe if str(size) in names else size)
        return _shapes(real, {}) == _shapes(results, dict.fromkeys(names.values(), probe))

    try:
        results = _results(function, tensors, in_jax)
        is_general = not symbols or all(map(holds_at, _PROBES))
    except Exception:
        is_general = False
    if not is_general:
        # The function needs real sizes. Reading them makes torch compile for each shape.
        results = _results(function, tensors, int)
    shapes = _shapes(results, {names[text]: size for text, size in symbols.items()})
    leaves, structure = jax.tree.flatten(results)
    return [
        torch.empty((), dtype=getattr(torch, leaf.dtype.name)).expand(shape)
        for leaf, shape in zip(leaves, shapes, strict=True)
    ], structure


def _shapes(results: PyTree, sizes: Mapping[str, Size]) -> list[list[Size]]:
    """JAX shows what its symbolic sizes are made of only as text."""
    return [
        [_value(ast.parse(str(n).replace("^", "**"), mode="eval").body, sizes) for n in leaf.shape]
        for leaf in jax.tree.leaves(results)
    ]


def _value(node: ast.expr, sizes: Mapping[str, Size]) -> Size:
    match node:
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(operation, operand):
            return _OPERATIONS[type(operation)](_value(operand, sizes))
        case ast.BinOp(left, operation, right):
            return _OPERATIONS[type(operation)](_value(left, sizes), _value(right, sizes))
        case ast.Call(ast.Name(name), arguments):
            return _OPERATIONS[name](*(_value(x, sizes) for x in arguments))
    return ast.literal_eval(node)


def _results(
    function: Callable[..., PyTree], tensors: Sequence[Tensor], convert: Callable[[Size], object]
) -> PyTree:
    dtypes = (jax.dtypes.canonicalize_dtype(str(x.dtype).removeprefix("torch.")) for x in tensors)
    shapes = (tuple(map(convert, x.shape)) for x in tensors)
    return jax.eval_shape(function, *map(jax.ShapeDtypeStruct, shapes, dtypes))
