"""A small language model of stock Flax layers, which knows nothing of packing, and its loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PyTree

_ADAMW = optax.adamw(1e-3)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: Any) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    def __init__(self, vocabulary: int, max_length: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(max_length, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, 4, rngs) for _ in range(2)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, ids: jax.Array, positions: jax.Array, mask: Any) -> jax.Array:
        return self.head(self.hidden(ids, positions, mask))

    def hidden(self, ids: jax.Array, positions: jax.Array, mask: Any) -> jax.Array:
        x = self.tokens(ids) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


def padded_loss(model: LanguageModel, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """A causal mask already hides padding on the right."""
    logits = model(ids, jnp.arange(ids.shape[1])[None], nnx.make_causal_mask(ids[:1], dtype=bool))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, axis=1))
    return (losses[:, :-1] * mask[:, 1:]).sum() / jnp.maximum(mask[:, 1:].sum(), 1)


def training_step(
    model: nnx.Module, loss: Callable[..., jax.Array]
) -> tuple[Callable[..., tuple[PyTree, jax.Array]], PyTree]:
    """An AdamW step, `(state, *batch) -> (state, loss)`, and its first state."""
    structure, parameters = nnx.split(model)

    @jax.jit
    @jax.value_and_grad
    def with_gradients(parameters: PyTree, *batch: jax.Array) -> jax.Array:
        return loss(nnx.merge(structure, parameters), *batch)

    def step(state: PyTree, *batch: jax.Array) -> tuple[PyTree, jax.Array]:
        value, gradients = with_gradients(state[0], *batch)
        return _update(*state, gradients), value

    return step, (parameters, _ADAMW.init(parameters))


@jax.jit
def _update(parameters: PyTree, moments: PyTree, gradients: PyTree) -> PyTree:
    """Jitted apart, so that it does not compile again for each shape of batch."""
    updates, moments = _ADAMW.update(gradients, moments, parameters)
    return optax.apply_updates(parameters, updates), moments
