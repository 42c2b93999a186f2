"""Declaring tunix's experts with `per_token`, on the copy of a model that `packed` traces."""

import functools
from typing import Any

from flax import nnx

from jaxpack._transform.trace.promises import per_token

# They sort their tokens by expert and drop none. A subclass might, so it does not count.
_TOKEN_BY_TOKEN = {
    ("tunix.models.qwen3.model", "MoELayer"),
    ("tunix.models.gemma4.moe", "MoERagged"),
}


def declare_experts(model: Any) -> None:
    """`model` is changed in place, so it must be a copy."""
    for _, layer in nnx.iter_graph(model):
        kind: Any = type(layer)
        if (kind.__module__, kind.__name__) in _TOKEN_BY_TOKEN:
            object.__setattr__(layer, "__class__", _declared(kind))


@functools.cache
def _declared(kind: Any) -> type:
    """A subclass, all of whose array arguments hold tokens."""

    def on_tokens(layer: Any, args: Any, kwargs: Any) -> Any:
        return kind.__call__(layer, *args, **kwargs)

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return per_token(on_tokens, argnums=(1, 2))(layer, args, kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": __name__})
