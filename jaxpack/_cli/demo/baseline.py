"""The fastest padded program that we can write, which the demo and the benchmarks race against.

The hidden states keep every slot of the padded grid, and that is all that the padding costs:

- The rows lie along one axis, because XLA's products are slower on a CPU with a batch axis.
- Attention is told each row's length. It skips the padding, and the tiles that causality hides.
- The output layer runs on the tokens that have a label.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxpack._cli.demo.model import LanguageModel
from jaxpack._jax.attention.loop import WIDEST_DENSE
from jaxpack.nn import SegmentMask, enable_packing


def along_one_axis(is_real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The segment id and the position of every slot of a right-padded grid."""
    rows, columns = jnp.indices(is_real.shape)
    return jnp.where(is_real, rows + 1, 0).ravel(), columns.ravel()


def dense_causal_attention(
    width: int, q: jax.Array, k: jax.Array, v: jax.Array, **_: object
) -> jax.Array:
    """For right-padded rows along one axis. On a CPU it beats `jax.nn.dot_product_attention`."""
    shape = q.shape
    q, k, v = (x.reshape(-1, width, *shape[-2:]).swapaxes(1, 2) for x in (q, k, v))
    hidden = jnp.where(jnp.tri(width, dtype=bool), 0, -jnp.inf).astype(q.dtype)
    weights = jax.nn.softmax(q * shape[-1] ** -0.5 @ k.mT + hidden[None, None])
    return (weights @ v).swapaxes(1, 2).reshape(shape)


def hidden_states(model: LanguageModel, ids: jax.Array, is_real: jax.Array) -> jax.Array:
    """`(rows * width, features)`, from a right-padded batch."""
    width = ids.shape[1]
    model = enable_packing(nnx.clone(model))
    if width <= WIDEST_DENSE:
        for block in model.blocks:
            block.attention.attention_fn = functools.partial(dense_causal_attention, width)
    segment_ids, positions = along_one_axis(is_real)
    return model.hidden(ids.ravel(), positions, SegmentMask(segment_ids, causal=True))


def labelled_loss(
    head: nnx.Linear, hidden: jax.Array, labels: jax.Array, slots: jax.Array
) -> jax.Array:
    """The mean loss, with logits only at `slots`. Those past the last token count for nothing."""
    if len(slots) < len(labels):
        hidden = hidden.at[slots].get(mode="clip")
        labels = labels.at[slots].get(mode="fill", fill_value=-100)
    losses = optax.softmax_cross_entropy_with_integer_labels(head(hidden), jnp.maximum(labels, 0))
    return losses.sum(where=labels != -100) / jnp.maximum((labels != -100).sum(), 1)


def loss(model: LanguageModel, ids: jax.Array, is_real: jax.Array, slots: jax.Array) -> jax.Array:
    """The value of `padded_loss`. `slots` are from `padding.labelled_slots`."""
    following = jnp.where(is_real, ids, -100)[:, 1:]
    labels = jnp.pad(following, ((0, 0), (0, 1)), constant_values=-100)
    return labelled_loss(model.head, hidden_states(model, ids, is_real), labels.ravel(), slots)
