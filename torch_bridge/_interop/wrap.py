"""`wrap`: a JAX function as a differentiable torch function."""

import functools
import operator
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.arrays import AnyArray
from jaxpack._core.forks import refuse_after_fork
from torch_bridge._interop import exchange
from torch_bridge._interop.exchange import WIDE_DTYPES

_PROGRAMS: "weakref.WeakValueDictionary[str, _Program]" = weakref.WeakValueDictionary()
_TENSOR = object()
_needs_gradient = operator.attrgetter("requires_grad")


def wrap(jax_fn: Callable[..., Any], *, allow_host_copy: bool = False) -> Callable[..., Any]:
    """Make a torch function that runs `jax_fn`, jitted, on the tensors' own memory, with autograd.

    Tensors may sit anywhere in the arguments. Every other leaf is static: it must be hashable, and
    a new value or shape compiles again. If any tensor is 64-bit, `jax_fn` runs with 64-bit types
    on. The backward pass runs `jax_fn` again, so nothing but the inputs is kept.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> wrap(lambda x: jnp.sum(x**2))(x).backward()
    >>> x.grad
    tensor([2., 4.])

    Args:
        jax_fn: a function of JAX arrays that `jax.jit` can trace.
        allow_host_copy: copy a tensor to the host if it is on a device that JAX lacks.

    Returns:
        A function with the same arguments that takes and returns tensors.

    Raises:
        ValueError: from that function, if a tensor is on a device that JAX lacks and
            `allow_host_copy` is not set.
    """
    programs: dict[Hashable, _Program] = {}
    positional = _Program(jax_fn, allow_host_copy)

    def run(args: tuple[PyTree, ...], kwargs: dict[str, PyTree], compiling: bool) -> PyTree:
        if not kwargs and set(map(type, args)) == {Tensor}:
            return positional(list(args), compiling)
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        tensors, key = [], [structure]
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                key.append(_TENSOR)
            elif isinstance(leaf, np.ndarray | jax.Array):
                raise TypeError("a wrapped function takes tensors. Convert arrays with to_torch.")
            else:
                key.append((type(leaf), leaf))
        program = programs.get(signature := tuple(key))
        if program is None:
            bound = functools.partial(_call_with, jax_fn, structure, signature[1:])
            program = programs.setdefault(signature, _Program(bound, allow_host_copy))
        return program(tensors, compiling)

    @torch.compiler.allow_in_graph
    def in_graph(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        return run(args, kwargs, True)

    @functools.wraps(jax_fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return in_graph(args, kwargs) if torch.compiler.is_compiling() else run(args, kwargs, False)

    return wrapped


def _call_with(
    jax_fn: Callable[..., PyTree], structure: PyTreeDef, leaves: Sequence[Any], *arrays: jax.Array
) -> PyTree:
    given = iter(arrays)
    args, kwargs = structure.unflatten(next(given) if x is _TENSOR else x[1] for x in leaves)
    return jax_fn(*args, **kwargs)


class _Program:
    """A jitted function of positional arrays. Its gradient is another one, so any order works."""

    def __init__(self, function: Callable[..., Any], allow_host_copy: bool) -> None:
        self.jitted, self.allow_host_copy = jax.jit(function), allow_host_copy
        self._pullbacks: dict[tuple[int, ...], _Program] = {}
        # torch caches compiled graphs on disk, so a name must never come to mean another function.
        self.name = uuid.uuid4().hex
        _PROGRAMS[self.name] = self

    def __call__(self, tensors: list[Tensor], as_operator: bool) -> PyTree:
        if as_operator or (torch.is_grad_enabled() and any(map(_needs_gradient, tensors))):
            for tensor in tensors:
                exchange.check_reachable(tensor, self.allow_host_copy)
            structure = jax.tree.structure(self.shapes(tensors))
            return jax.tree.unflatten(structure, _operator(self.name, tensors))
        outputs, structure = self.run(tensors)
        return structure.unflatten(outputs)

    def run(self, tensors: list[Tensor]) -> tuple[list[Tensor], PyTreeDef]:
        refuse_after_fork()
        home, is_wide = None, False
        for tensor in tensors:
            home = home if tensor.is_cpu else tensor.device
            is_wide |= tensor.dtype in WIDE_DTYPES
        if is_wide and not jax.enable_x64.value:
            with jax.enable_x64(True):
                return self.run(tensors)
        if home is None and exchange.only_cpu():
            inputs, result = tensors, self.jitted(*map(_view, tensors))
        else:
            inputs = [
                exchange.reachable(x if home is None else x.to(home), self.allow_host_copy)
                for x in tensors
            ]
            with jax.default_device(exchange.jax_cpu() if all(x.is_cpu for x in inputs) else None):
                result = self.jitted(*map(exchange.share, inputs))
        arrays, structure = jax.tree_util.tree_flatten(result)
        # jit hands back an unchanged input, or one result twice, without copying it.
        taken = set(map(Tensor.data_ptr, inputs))
        outputs = []
        for array in arrays:
            output = exchange.adopt(array)
            if (address := output.data_ptr()) in taken:
                output = output.clone()
            taken.add(address)
            outputs.append(output if home is None else output.to(home))
        return outputs, structure

    def shapes(self, tensors: Sequence[Tensor]) -> PyTree:
        refuse_after_fork()
        is_wide = any(x.dtype in WIDE_DTYPES for x in tensors)
        with jax.enable_x64(is_wide or jax.enable_x64.value):
            given = [
                jax.ShapeDtypeStruct(tuple(map(int, x.shape)), str(x.dtype).removeprefix("torch."))
                for x in tensors
            ]
            return self.jitted.eval_shape(*given)

    def pullback(self, count: int, wanted: tuple[int, ...]) -> "_Program":
        """From `count` inputs and the float outputs' gradients to those of the `wanted` inputs."""
        forward = self.jitted

        def backward(*arrays: jax.Array) -> list[jax.Array]:
            def floats(*chosen: jax.Array) -> list[jax.Array]:
                inputs = dict(enumerate(arrays[:count])) | dict(zip(wanted, chosen, strict=True))
                outputs = jax.tree.leaves(forward(*inputs.values()))
                return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)]

            _, pull = jax.vjp(floats, *(arrays[i] for i in wanted))
            # torch's complex gradients are the conjugates of JAX's.
            return [x.conj() for x in pull([x.conj() for x in arrays[count:]])]

        if wanted not in self._pullbacks:
            self._pullbacks.setdefault(wanted, _Program(backward, self.allow_host_copy))
        return self._pullbacks[wanted]


def _view(tensor: Tensor) -> AnyArray:
    """jit takes a NumPy view of a CPU tensor several times faster than it imports one."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return exchange.share(tensor)


@torch.library.custom_op(
    "jaxpack::wrapped", mutates_args=(), schema="(str name, Tensor[] tensors) -> Tensor[]"
)
def _operator(name: str, tensors: list[Tensor]) -> list[Tensor]:
    return _PROGRAMS[name].run(tensors)[0]


@_operator.register_fake
def _operator_shapes(name: str, tensors: list[Tensor]) -> list[Tensor]:
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    return [
        torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device=device)
        for x in jax.tree.leaves(_PROGRAMS[name].shapes(tensors))
    ]


def _save(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    name, tensors = inputs
    ctx.program = _PROGRAMS[name]
    ctx.wanted = tuple(i for i, x in enumerate(tensors) if x.requires_grad)
    ctx.floats = [i for i, x in enumerate(output) if x.is_floating_point() or x.is_complex()]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    inputs = list(ctx.saved_tensors)
    pullback = ctx.program.pullback(len(inputs), ctx.wanted)
    found = _operator(pullback.name, inputs + [gradients[i] for i in ctx.floats])
    by_input = {i: x.to(inputs[i].device) for i, x in zip(ctx.wanted, found, strict=True)}
    return None, [by_input.get(i) for i in range(len(inputs))]


_operator.register_autograd(_backward, setup_context=_save)
