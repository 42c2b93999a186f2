"""A jitted JAX function of positional arrays, as one step of torch's autograd."""

import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from torch import Tensor

from jaxpack._core.arrays import AnyArray
from jaxpack._core.runtime.compiling import watched_jit
from jaxpack._core.runtime.forks import refuse_after_fork
from torch_bridge._interop import compat, exchange
from torch_bridge._interop.settings import JaxSettings
from torch_bridge._interop.shapes import result_templates
from torch_bridge._interop.widths import narrowed

_PROGRAMS: "weakref.WeakValueDictionary[str, Program]" = weakref.WeakValueDictionary()
_FEWER_SHAPES = "Each new shape compiles it again, so pad its tensors to a few fixed sizes."


class Program:
    """Its derivatives and its batched form are further programs, so any order works."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        allow_host_copy: bool,
        settings: JaxSettings,
        wanted_settings: Callable[[], JaxSettings],
    ) -> None:
        """`wanted_settings` gives those that a call made now should run under."""
        self.jitted = watched_jit(function, "a wrapped function", advice=_FEWER_SHAPES)
        self.allow_host_copy = allow_host_copy
        self.settings = settings
        self.wanted_settings = wanted_settings
        self._derived: dict[Hashable, Program] = {}
        # torch caches compiled graphs on disk, so a name must never come to mean another function.
        self.name = uuid.uuid4().hex
        _PROGRAMS[self.name] = self

    def __call__(self, tensors: Sequence[Tensor]) -> PyTree:
        if not compat.may_be_transformed(tensors):
            outputs, structure = self.run(tensors)
            return structure.unflatten(outputs)
        structures: list[PyTreeDef] = []
        outputs = _EagerCall.apply(self, structures.append, *tensors)
        return structures[0].unflatten(outputs)

    def in_graph(self, tensors: list[Tensor]) -> PyTree:
        """The same call, as an operator that `torch.compile` can hold."""
        refuse_after_fork()
        for tensor in tensors:
            exchange.check_reachable(tensor, self.allow_host_copy)
        with self.settings.applied():
            templates, structure = result_templates(self.jitted, tensors)
        return structure.unflatten(_operator(self.name, tensors, templates))

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], PyTreeDef]:
        refuse_after_fork()
        if self.settings != JaxSettings.current():
            with self.settings.applied():
                return self.run(tensors)
        home = None
        for tensor in tensors:
            if not tensor.is_cpu:
                exchange.check_reachable(tensor, self.allow_host_copy)
                home = tensor.device
        if not self.settings.enable_x64:
            tensors = [narrowed(x, "wrap the function with x64=True") for x in tensors]
        if home is None and exchange.only_cpu():
            inputs = tensors
            result = self.jitted(*map(_view, tensors))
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

    def pullback(self, count: int, wanted: tuple[int, ...]) -> "Program":
        """From `count` inputs and the float outputs' gradients to those of the `wanted` inputs."""
        floats = _floats_of(self.jitted, wanted)

        def backward(*arrays: jax.Array) -> list[jax.Array]:
            _, pull = jax.vjp(floats(arrays[:count]), *(arrays[i] for i in wanted))
            # torch's complex gradients are the conjugates of JAX's.
            return [x.conj() for x in pull([x.conj() for x in arrays[count:]])]

        return self._derive(("pullback", wanted), backward)

    def pushforward(self, count: int, given: tuple[int, ...]) -> "Program":
        """From `count` inputs and the tangents of the `given` ones to the float outputs' own."""
        floats = _floats_of(self.jitted, given)

        def forward(*arrays: jax.Array) -> list[jax.Array]:
            return jax.jvp(floats(arrays[:count]), tuple(arrays[i] for i in given), arrays[count:])[
                1
            ]

        return self._derive(("pushforward", given), forward)

    def batched(self, axes: tuple[int | None, ...]) -> "Program":
        return self._derive(("batched", axes), jax.vmap(self.jitted, axes))

    def _derive(self, key: Hashable, function: Callable[..., PyTree]) -> "Program":
        if key not in self._derived:
            settings = self.settings
            derived = Program(function, self.allow_host_copy, settings, lambda: settings)
            self._derived.setdefault(key, derived)
        return self._derived[key]


def _floats_of(
    function: Callable[..., PyTree], chosen: tuple[int, ...]
) -> Callable[[Sequence[jax.Array]], Callable[..., list[jax.Array]]]:
    """Given all inputs, the float outputs as a function of the `chosen` inputs alone."""

    def around(inputs: Sequence[jax.Array]) -> Callable[..., list[jax.Array]]:
        def floats(*changed: jax.Array) -> list[jax.Array]:
            arrays = dict(enumerate(inputs)) | dict(zip(chosen, changed, strict=True))
            outputs = jax.tree.leaves(function(*arrays.values()))
            return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)]

        return floats

    return around


def _view(tensor: Tensor) -> AnyArray:
    """jit takes a NumPy view of a CPU tensor several times faster than it imports one."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return exchange.share(tensor)


def _float_places(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(tensors) if x.is_floating_point() or x.is_complex())


def _save(ctx: Any, program: Program, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.program = program
    ctx.floats = _float_places(outputs)
    ctx.outputs = len(outputs)
    ctx.save_for_backward(*inputs)


def _gradients(
    ctx: Any, d_outputs: Sequence[Tensor], needed: Sequence[bool], in_graph: bool
) -> list[Tensor | None]:
    inputs = list(ctx.saved_tensors)
    wanted = tuple(i for i, is_needed in enumerate(needed) if is_needed)
    pullback = ctx.program.pullback(len(inputs), wanted)
    tensors = inputs + [d_outputs[i] for i in ctx.floats]
    if in_graph:
        found = _operator(pullback.name, tensors, [inputs[i].detach() for i in wanted])
    else:
        found = pullback(tensors)
    by_input = {i: x.to(inputs[i].device) for i, x in zip(wanted, found, strict=True)}
    return [by_input.get(i) for i in range(len(inputs))]


class _EagerCall(torch.autograd.Function):
    """The eager call. Unlike an operator, it serves forward mode and `torch.func`."""

    @staticmethod
    def forward(
        program: Program, report: Callable[[PyTreeDef], None], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, structure = program.run(tensors)
        report(structure)
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[2:], output)
        ctx.save_for_forward(*inputs[2:])
        # A constant must stay one: a tangent of zeros gives NaN where its derivative is infinite.
        ctx.set_materialize_grads(False)
        ctx.templates = [(x.shape, x.dtype, x.device) for x in output]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else x
            for x, (shape, dtype, device) in zip(d_outputs, ctx.templates, strict=True)
        ]
        return None, None, *_gradients(ctx, filled, ctx.needs_input_grad[2:], in_graph=False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        given = tuple(i for i in _float_places(inputs) if tangents[2 + i] is not None)
        pushforward = ctx.program.pushforward(len(inputs), given)
        found = pushforward([*inputs, *(tangents[2 + i] for i in given)])
        by_output = dict(zip(ctx.floats, found, strict=True))
        return tuple(by_output.get(i) for i in range(ctx.outputs))

    @staticmethod
    def vmap(
        _: object,
        axes: tuple[int | None, ...],
        program: Program,
        report: Callable[[PyTreeDef], None],
        *tensors: Tensor,
    ) -> tuple[tuple[Tensor, ...], int]:
        return _EagerCall.apply(program.batched(tuple(axes[2:])), report, *tensors), 0


@torch.library.custom_op(
    "jaxpack::wrapped",
    mutates_args=(),
    schema="(str name, Tensor[] tensors, Tensor[] templates) -> Tensor[]",
)
def _operator(name: str, tensors: list[Tensor], templates: list[Tensor]) -> list[Tensor]:
    program = _PROGRAMS[name]
    if (wanted := program.wanted_settings()) != program.settings:
        raise RuntimeError(
            f"a wrapped function was compiled under JAX's {program.settings}, and is called under "
            f"{wanted}. Make these settings inside the function, or call torch.compiler.reset()."
        )
    outputs = program.run(tensors)[0]
    if (found := [(x.shape, x.dtype) for x in outputs]) != [(x.shape, x.dtype) for x in templates]:
        raise RuntimeError(
            f"a wrapped function gave {found}, which is not what it gave for symbolic sizes. "
            "It must test for one exact size, so compile with dynamic=False."
        )
    return outputs


@_operator.register_fake
def _operator_shapes(name: str, tensors: list[Tensor], templates: list[Tensor]) -> list[Tensor]:
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    return [x.new_empty(x.shape, device=device) for x in templates]


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, _PROGRAMS[inputs[0]], inputs[1], output)


def _operator_backward(ctx: Any, d_outputs: list[Tensor]) -> tuple[object, ...]:
    gradients = _gradients(ctx, d_outputs, ctx.needs_input_grad[1], in_graph=True)
    return None, gradients, [None] * ctx.outputs


_operator.register_autograd(_operator_backward, setup_context=_operator_context)
