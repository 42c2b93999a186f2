"""The demo's model and the example's on packed rows, the hand-written way."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import ArrayLike

import jaxpack
from jaxpack._cli.demo.model import LanguageModel
from jaxpack.nn import SegmentMask, dot_product_attention, enable_packing


def ported(model: LanguageModel) -> LanguageModel:
    """A copy with the same weights, whose attention takes a `SegmentMask`."""
    return enable_packing(nnx.clone(model))


def packed_loss(
    model: LanguageModel, ids: jax.Array, segment_ids: jax.Array, positions: jax.Array
) -> jax.Array:
    logits = ported(model)(ids, positions, SegmentMask(segment_ids, causal=True))
    labels = jaxpack.next_token_labels(ids, segment_ids)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jaxpack.mean_loss(losses, segment_ids, weights=labels != -100)


def pack_batch(
    ids: ArrayLike, mask: ArrayLike, capacity: int | jaxpack.Buckets
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The arguments of `packed_loss`."""
    layout = jaxpack.plan(mask, capacity=capacity)
    return jaxpack.pack(ids, layout), layout.segment_ids, layout.positions


def llama_states(model: Callable[..., jax.Array], batch: dict) -> jax.Array:
    """The model needs two things: each token's position, and attention within its segment."""
    mask = SegmentMask(batch["segment_ids"])
    attention = functools.partial(dot_product_attention, mask=mask, is_causal=True)
    return model(batch["input_ids"], batch["positions"], attention)
