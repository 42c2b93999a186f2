"""Keeping `torch.compile` out of the functions that read values on the host."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from torch_bridge._interop import compat

FunctionT = TypeVar("FunctionT", bound=Callable[..., list[Tensor]])


def host_operator(
    name: str, schema: str
) -> Callable[[Callable[..., object]], "torch.library.CustomOpDef"]:
    """Define an operator that reads values on the host, which a CUDA graph must not replay."""
    # torch 2.7 lacks the tag. There a capture is an error.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    tags = {} if unsafe is None else {"tags": (unsafe,)}
    return torch.library.custom_op(f"jaxpack::{name}", mutates_args=(), schema=schema, **tags)


def on_values(function: Callable[..., compat.ResultT], *args: object) -> compat.ResultT:
    """Call a function that reads values on the host, and has no derivative.

    It makes ordinary tensors in every mode, so that a later step can train on them.
    """
    if compat.is_inside_torch_func():
        return compat.outside_torch_func(on_values, function, *args)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return function(*args)
    return function(*args)


def opaque(
    name: str, arguments: str, shapes: Callable[..., list[Tensor]]
) -> Callable[[FunctionT], FunctionT]:
    """Compile a function, which returns a list of tensors, as one operator of these `shapes`.

    `arguments` is its schema. Eager calls skip the operator, whose dispatch would cost more than a
    small plan.
    """

    def decorate(function: FunctionT) -> FunctionT:
        @host_operator(name, f"{arguments} -> Tensor[]")
        def operator(*args: object) -> list[Tensor]:
            # After a graph break, older torch would go on compiling inside the operator.
            return [tensor.clone() for tensor in torch.compiler.disable(function)(*args)]

        def call(*args: object) -> list[Tensor]:
            return operator(*args) if torch.compiler.is_compiling() else on_values(function, *args)

        operator.register_fake(shapes)
        return cast(FunctionT, call)

    return decorate


def unknown_size() -> torch.SymInt:
    """In a `shapes` function, a size that only the values will tell."""
    return torch.library.get_ctx().new_dynamic_size()
