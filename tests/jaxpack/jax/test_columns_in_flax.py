import functools

import chex
import flax.linen as linen
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxpack
from jaxpack import Buckets
from tests.jaxpack.core.columns.backends import backend_named, padded

JAX = backend_named("jax")
SEQUENCES = [[[1], [2, 3]], [[4, 5, 6], [7]], [[8, 9], [1, 3, 5, 7, 9]]]


@pytest.fixture
def columns():
    return [JAX.text(padded(rows)) for rows in SEQUENCES]


class Encoder(nnx.Module):
    """One attention layer and mean pooling, on a padded batch or a packed one."""

    def __init__(self, rngs):
        self.tokens = nnx.Embed(10, 8, rngs=rngs)
        self.positions = nnx.Embed(16, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, features):
        x = self.tokens(features["input_ids"])
        if (segments := features.get("segment_ids")) is not None:
            x += self.positions(features["positions"])
            x += self.attention(x, mask=(segments[:, None] == segments[None])[None])
            return jaxpack.segment_pool(x, segments, num_segments=len(features["seqlens"]))
        real = features["attention_mask"] > 0
        x += self.positions(jnp.arange(real.shape[1]))[None]
        x += self.attention(x, mask=real[:, None, None])
        pooled = x.mean(axis=1, where=real[..., None])
        return {"sentence_embedding": pooled, "token_embeddings": x, "attention_mask": real}


def by_tokens(model, columns):
    embeddings, masks = jaxpack.embed_columns_padded(model, columns, 4, buckets=Buckets([8]))
    return [x.mean(1, where=real[..., None]) for x, real in zip(embeddings, masks, strict=True)]


def loss_and_gradients(embed, columns):
    def loss(model, columns):
        queries, *candidates = embed(model, columns)
        scores = queries @ jnp.concatenate(candidates).T
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(2)).mean()

    return nnx.jit(nnx.value_and_grad(loss))(Encoder(nnx.Rngs(0)), columns)


@functools.cache
def one_by_one():
    def embed(model, columns):
        return [model(column)["sentence_embedding"] for column in columns]

    return loss_and_gradients(embed, [JAX.text(padded(rows)) for rows in SEQUENCES])


@pytest.mark.parametrize(
    "embed",
    [
        jaxpack.embed_columns,
        functools.partial(jaxpack.embed_columns, separate_first=False, buckets=Buckets([4, 8])),
        functools.partial(jaxpack.embed_columns_packed, capacity=16),
        by_tokens,
    ],
    ids=["merged", "bucketed", "packed", "chunked"],
)
def test_a_jitted_flax_step_gives_the_loss_and_gradients_of_separate_passes(embed, columns):
    chex.assert_trees_all_close(loss_and_gradients(embed, columns), one_by_one(), atol=1e-5)


def test_a_bound_linen_module_is_a_model(columns):
    class Bag(linen.Module):
        @linen.compact
        def __call__(self, features):
            real = features["attention_mask"][..., None] > 0
            return linen.Embed(10, 4)(features["input_ids"]).sum(axis=1, where=real)

    bag = Bag().bind(Bag().init(jax.random.key(0), columns[0]))
    expected = [bag(column) for column in columns]
    chex.assert_trees_all_close(jaxpack.embed_columns(bag, columns), expected, atol=1e-6)
