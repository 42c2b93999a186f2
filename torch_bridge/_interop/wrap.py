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
from jaxpack._core.compiling import warn_if_many
from torch_bridge._interop import compat
from torch_bridge._interop.program import Program
from torch_bridge._interop.widths import Widths

_FEWER_VALUES = (
    "Each new value of an argument that is not a tensor compiles it again, so pass a number that "
    "changes as torch.tensor(number)."
)


def wrap(
    jax_fn: Callable[..., Any], *, allow_host_copy: bool = False, x64: bool | None = None
) -> Callable[..., Any]:
    """Make a torch function that runs `jax_fn`, jitted, on the tensors' own memory, with autograd.

    Tensors and JAX's random keys may sit anywhere in the arguments. Every other leaf is static: it
    must be hashable, and a new value or shape compiles again. The backward pass runs `jax_fn`
    again, so only the inputs are kept. Forward mode and `torch.func` work too.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> wrap(lambda x: jnp.sum(x**2), x64=False)(x).backward()
    >>> x.grad
    tensor([2., 4.])

    Args:
        jax_fn: a function of JAX arrays that `jax.jit` can trace.
        allow_host_copy: copy a tensor to the host if it is on a device that JAX lacks.
        x64: `False` runs `jax_fn` as JAX does by default, on 32-bit types: int64 tensors are
            narrowed after a check, and float64 ones are rounded. `True` runs it with 64-bit types
            on. `None` does so if any tensor is 64-bit, as torch's labels are.

    Returns:
        A function with the same arguments that takes and returns tensors. It pickles if `jax_fn`
        does.

    Raises:
        ValueError: from that function, if a tensor is on a device that JAX lacks and
            `allow_host_copy` is not set, or holds an integer that `x64=False` would change.
    """
    return _Wrapped(jax_fn, allow_host_copy, x64)


class _Static(NamedTuple):
    """A leaf that is part of the program. Its type tells 2 from 2.0."""

    kind: type
    value: Hashable


class _Passed(NamedTuple):
    """A leaf that arrives as an array: a tensor, or the bits of a key for this generator."""

    generator: Any = None


class _Wrapped:
    def __init__(
        self, jax_fn: Callable[..., PyTree], allow_host_copy: bool, x64: bool | None
    ) -> None:
        functools.update_wrapper(self, jax_fn, updated=())
        self._jax_fn, self._allow_host_copy = jax_fn, allow_host_copy
        self._widths = Widths(x64)
        self._positional = Program(jax_fn, allow_host_copy, self._widths)
        self._programs: dict[Hashable, Program] = {}

        @torch.compiler.allow_in_graph
        def in_graph(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
            program, tensors = self._bind(args, kwargs)
            return torch.compiler.disable(program.in_graph)(tensors)

        self._in_graph = in_graph

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not torch.compiler.is_compiling():
            return self._run(args, kwargs)
        if any(isinstance(leaf, jax.Array) for leaf in compat.pytree().tree_leaves((args, kwargs))):
            # A graph cannot hold a random key.
            return torch.compiler.disable(self._run)(args, kwargs)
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
        options = self._allow_host_copy, self._widths.x64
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
            return self._positional, self._widths.with_floats_narrowed(list(args))
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(leaf, Mapping) for leaf in leaves):
            return self._bind(*jax.tree.unflatten(structure, as_dicts(leaves)))
        read = [_read(leaf) for leaf in leaves]
        roles = tuple(role for role, _ in read)
        if (program := self._programs.get((structure, roles))) is None:
            bound = functools.partial(_call_with, self._jax_fn, structure, roles)
            program = Program(bound, self._allow_host_copy, self._widths)
            program = self._programs.setdefault((structure, roles), program)
            warn_if_many(len(self._programs), "a wrapped function", _FEWER_VALUES)
        tensors = [tensor for _, tensor in read if tensor is not None]
        return program, self._widths.with_floats_narrowed(tensors)


def _wrap_named(name: str, allow_host_copy: bool, x64: bool | None) -> _Wrapped:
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
