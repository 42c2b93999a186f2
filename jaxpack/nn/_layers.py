"""Which of Flax's layers are right on a packed buffer, because they work on each token alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def _are_last(axes: object) -> bool:
    given = jax.tree.leaves(axes)
    return sorted(given) == list(range(-len(given), 0))


def _reduces_features(norm: Any) -> bool:
    return jax.tree.leaves(norm.reduction_axes) == [-1]


def _is_pointwise(conv: nnx.Conv) -> bool:
    steps = jax.tree.leaves((conv.kernel_size, conv.strides, conv.input_dilation))
    return set(steps) == {1} and isinstance(conv.padding, str)


_ALWAYS = (
    nnx.Module,
    nnx.Dict,
    nnx.List,
    nnx.Sequential,
    nnx.SpectralNorm,
    nnx.WeightNorm,
    nnx.Dropout,
    nnx.Einsum,
    nnx.Embed,
    nnx.Linear,
    nnx.LoRA,
    nnx.LoRALinear,
    nnx.PReLU,
    nnx.MultiHeadAttention,
)
_SOMETIMES: dict[type, Callable[[Any], bool]] = {
    nnx.Conv: _is_pointwise,
    nnx.GroupNorm: _reduces_features,
    nnx.LayerNorm: _reduces_features,
    nnx.LinearGeneral: lambda linear: _are_last(linear.axis),
    nnx.RMSNorm: _reduces_features,
}


def check_keeps_tokens_apart(model: nnx.Module) -> None:
    """Refuse each layer of Flax's that is not listed here, so that a new one is refused too."""
    for path, module in nnx.iter_modules(model):
        functions = [x for x in vars(module).values() if not isinstance(x, nnx.Module)]
        for part in (module, *functions):
            if name := _mixer(part):
                raise ValueError(
                    f"{'.'.join(map(str, ('model', *path)))} uses {name}, which may mix the tokens "
                    "of different sequences once they are packed. If it never gets the packed "
                    "buffer, call enable_packing on the parts of the model that do. Otherwise run "
                    "it between jaxpack.unpack and jaxpack.pack, and do the same."
                )


def _mixer(part: object) -> str | None:
    if not isinstance(part, nnx.Module):
        function = part.func if isinstance(part, functools.partial) else part
        is_pooling = getattr(function, "__module__", None) == nnx.avg_pool.__module__
        return "pooling" if is_pooling else None
    kind = next(kind for kind in type(part).__mro__ if kind.__module__.startswith("flax."))
    is_known = kind in _ALWAYS or (kind in _SOMETIMES and _SOMETIMES[kind](part))
    return None if is_known else kind.__name__
