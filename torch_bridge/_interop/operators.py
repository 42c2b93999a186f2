"""Keeping `torch.compile` out of the functions that read values on the host."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def opaque(arguments: str, shapes: Callable[..., Any]) -> Callable[[FunctionT], FunctionT]:
    """Compile a function, which returns a list of tensors, as one operator of these `shapes`.

    `arguments` is its schema, spelled out because older torch cannot infer one from `list[...]`.
    Eager calls skip the operator, whose dispatch would cost more than a small plan.
    """

    def decorate(function: FunctionT) -> FunctionT:
        @torch._disable_dynamo
        def with_own_memory(*args: Any) -> Any:
            return [tensor.clone() for tensor in function(*args)]

        operator = torch.library.custom_op(
            f"jaxpack::{function.__name__.strip('_')}",
            with_own_memory,
            mutates_args=(),
            schema=f"{arguments} -> Tensor[]",
        )
        operator.register_fake(shapes)

        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(FunctionT, call)

    return decorate


def unknown_size() -> Any:
    """In a `shapes` function, a size that only the values will tell."""
    return torch.library.get_ctx().new_dynamic_size()
