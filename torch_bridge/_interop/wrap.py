"""`wrap`: a JAX function as a differentiable torch function."""

import functools
import pkgutil
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.arrays import as_dicts
from jaxpack._core.runtime.compiling import warn_if_many
from torch_bridge._interop import compat
from torch_bridge._interop.program import Program
from torch_bridge._interop.settings import JaxSettings

_FEWER_VALUES = (
    "Each new value of an argument that is not a tensor compiles it again, so pass a number that "
    "changes as torch.tensor(number)."
)


def wrap(
    jax_fn: Callable[..., Any], *, allow_host_copy: bool = False, x64: bool = False
) -> Callable[..., Any]:
    """Make a torch function that runs `jax_fn`, jitted, on the tensors' own memory, with autograd.

    Tensors and JAX's random keys may sit anywhere in the arguments. Every other leaf is static: it
    must be hashable, and a new value or shape compiles again. The backward pass runs `jax_fn`
    again, so only the inputs are kept. Forward mode and `torch.func` work too.

    Under `torch.compile` with dynamic shapes, one graph serves every size if JAX can trace the
    function with symbolic sizes. A result whose shape depends on one exact size is an error when
    that size comes, and needs `dynamic=False`. A random key breaks the graph, and a change of JAX's
    settings after compiling is an error.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> wrap(lambda x: jnp.sum(x**2))(x).backward()
    >>> x.grad
    tensor([2., 4.])

    Args:
        jax_fn: a function of JAX arrays that `jax.jit` can trace.
        allow_host_copy: copy a tensor to the host if it is on a device that JAX lacks.
        x64: run `jax_fn` with JAX's 64-bit types on. Otherwise JAX's own setting holds, which is
            off by default: int64 tensors, such as torch's labels, then arrive as int32.

    Returns:
        A function with the same arguments that takes and returns tensors. It pickles if `jax_fn`
        does.

    Raises:
        ValueError: from that function, if a tensor is on a device that JAX lacks and
            `allow_host_copy` is not set. Or if 64-bit types are off, and a tensor is float64 or
            holds an integer past 32 bits.
    """
    if not isinstance(x64, bool):
        raise TypeError(f"x64 must be True or False, got {x64!r:.60}.")
    return _Wrapped(jax_fn, allow_host_copy, x64)


class _Static(NamedTuple):
    """A leaf that is part of the program. Its type tells 2 from 2.0."""

    kind: type
    value: Hashable


class _Passed(NamedTuple):
    """A leaf that arrives as an array: a tensor, or the bits of a key for this generator."""

    generator: Any = None


class _Wrapped:
    def __init__(self, jax_fn: Callable[..., PyTree], allow_host_copy: bool, x64: bool) -> None:
        functools.update_wrapper(self, jax_fn, updated=())
        self._jax_fn = jax_fn
        self._allow_host_copy = allow_host_copy
        self._x64 = x64
        self._programs: dict[Hashable, Program] = {}

        @torch.compiler.allow_in_graph
        def in_graph(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
            program, tensors = self._bind(args, kwargs)
            return torch.compiler.disable(program.in_graph)(tensors)

        # torch 2.7 would trace a function that is an attribute, though it is allowed in the graph.
        self._in_graph = functools.partial(in_graph)
        self._outside_graph = torch.compiler.disable(self._run)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not torch.compiler.is_compiling():
            return self._outside_graph(args, kwargs)
        if any(isinstance(leaf, jax.Array) for leaf in compat.pytree().tree_leaves((args, kwargs))):
            # A graph cannot hold a random key.
            return self._outside_graph(args, kwargs)
        return self._in_graph(args, kwargs)

    def _run(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        program, tensors = self._bind(args, kwargs)
        return program(tensors)

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., PyTree]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self, "__qualname__", "")
        named = getattr(sys.modules.get(self.__module__), name, None)
        if named is self:
            return name
        options = self._allow_host_copy, self._x64
        if named is self._jax_fn:
            # A jitted function, such as `jnp.sin`, does not pickle by its own name.
            return _wrap_named, (f"{self.__module__}:{name}", *options)
        return _Wrapped, (self._jax_fn, *options)

    def __deepcopy__(self, _: object) -> "_Wrapped":
        return self

    def _bind(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple[Program, list[Tensor]]:
        """The program for these static leaves, and the tensors to give it."""
        if not kwargs and set(map(type, args)) == {Tensor}:
            return self._program(None, self._jax_fn), list(args)
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(leaf, Mapping) for leaf in leaves):
            return self._bind(*jax.tree.unflatten(structure, as_dicts(leaves)))
        read = [_read(leaf) for leaf in leaves]
        roles = tuple(role for role, _ in read)
        bound = functools.partial(_call_with, self._jax_fn, structure, roles)
        tensors = [tensor for _, tensor in read if tensor is not None]
        return self._program((structure, roles), bound), tensors

    def _program(self, static: Hashable, function: Callable[..., PyTree]) -> Program:
        settings = JaxSettings.current(self._x64)
        if (program := self._programs.get((static, settings))) is None:
            wanted_settings = functools.partial(JaxSettings.current, self._x64)
            program = Program(function, self._allow_host_copy, settings, wanted_settings)
            program = self._programs.setdefault((static, settings), program)
            warn_if_many(len(self._programs), "a wrapped function", _FEWER_VALUES)
        return program


def _wrap_named(name: str, allow_host_copy: bool, x64: bool) -> _Wrapped:
    return _Wrapped(pkgutil.resolve_name(name), allow_host_copy, x64)


def _read(leaf: object) -> tuple[_Static | _Passed, Tensor | None]:
    if isinstance(leaf, Tensor):
        return _Passed(), leaf
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return _Passed(jax.random.key_impl(leaf)), torch.tensor(
            np.asarray(jax.random.key_data(leaf))
        )
    if isinstance(leaf, jax.Array) and leaf.dtype == np.uint32:
        # What `jax.random.PRNGKey` gives.
        return _Passed(), torch.tensor(np.asarray(leaf))
    if isinstance(leaf, np.ndarray | jax.Array):
        raise TypeError("a wrapped function takes tensors. Convert arrays with to_torch.")
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        leaf = int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)
    return _Static(type(leaf), leaf), None


def _call_with(
    jax_fn: Callable[..., PyTree],
    structure: PyTreeDef,
    roles: Sequence[_Static | _Passed],
    *arrays: jax.Array,
) -> PyTree:
    given = iter(arrays)

    def leaf(role: _Static | _Passed) -> object:
        if isinstance(role, _Static):
            return role.value
        if role.generator is None:
            return next(given)
        return jax.random.wrap_key_data(next(given), impl=role.generator)

    args, kwargs = structure.unflatten(map(leaf, roles))
    return jax_fn(*args, **kwargs)
