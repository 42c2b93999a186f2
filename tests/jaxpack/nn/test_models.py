"""A packed Flax model has the padded model's loss and every one of its gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpack
from benchmarks.ported import pack_batch, packed_loss
from jaxpack._cli.demo.model import Block, LanguageModel, padded_loss
from jaxpack.nn import MultimodalEmbed, SegmentMask, enable_packing
from tests.backends import ints, normal

RIGHT = np.arange(80) < ints([[80], [3], [0], [41], [1]])
IDS = ints(np.random.default_rng(0).integers(1, 20, RIGHT.shape))


def assert_same(model, padded, packed):
    got, expected = (nnx.jit(nnx.value_and_grad(loss))(model) for loss in (packed, padded))
    chex.assert_trees_all_close(got, expected, atol=1e-5, rtol=1e-5)
    assert optax.tree.norm(expected[1]) > 0.1


@pytest.mark.heavy
def test_decoder():
    assert_same(
        LanguageModel(20, 80, 16, rngs=nnx.Rngs(0)),
        lambda model: padded_loss(model, IDS, RIGHT),
        lambda model: packed_loss(model, *pack_batch(IDS, RIGHT, 144)),
    )


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens = MultimodalEmbed(20, 16, placeholder_token_id=99, rngs=rngs)
        self.positions = nnx.Embed(80, 16, rngs=rngs)
        self.vision = nnx.Linear(3, 16, rngs=rngs)
        self.block = enable_packing(Block(16, 2, rngs))
        self.head = nnx.Param(normal(0, 16, 20))

    def __call__(self, embeddings, positions, mask):
        return self.block(embeddings + self.positions(positions), mask)


@pytest.mark.parametrize("mask", [RIGHT, RIGHT[:, ::-1]], ids=["right", "left"])
def test_encoder_with_pooling(mask):
    def padded(model):
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        hidden = model(model.tokens(IDS), positions, mask[:, None, None, :])
        pooled = (hidden * mask[..., None]).sum(1) / np.maximum(mask.sum(1), 1)[:, None]
        return jnp.sin(pooled).mean(1).sum()

    def packed(model):
        layout = jaxpack.plan(mask, capacity=144, align=4)
        embeddings = model.tokens(jaxpack.pack(IDS, layout))
        hidden = model(embeddings, layout.positions, SegmentMask(layout.segment_ids))
        return (
            jnp.sin(jaxpack.segment_pool(hidden, layout.segment_ids, num_segments=5)).mean(1).sum()
        )

    assert_same(Encoder(nnx.Rngs(0)), padded, packed)


@pytest.mark.heavy
def test_images_with_a_loss_on_responses_by_sequence():
    ids = IDS.copy()
    patches = normal(1, 8, 3)
    ids[0, 2:6] = ids[3, :2] = 99
    response = RIGHT & (np.arange(80) >= ints([[10], [2], [0], [5], [1]]))

    def padded(model):
        text = model.tokens.embedding[...][ids % 99].at[ids == 99].set(model.vision(patches[:6]))
        hidden = model(text, np.arange(80)[None], nnx.make_causal_mask(ids))
        logits = hidden[:, :-1] @ model.head[...]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:] % 99)
        return sum(losses[row][response[row, 1:]].mean() for row in (0, 1, 3)) / 3

    def packed(model):
        layout = jaxpack.plan(RIGHT, capacity=128)
        tokens, targets = jaxpack.pack((ids, np.where(response, ids, -100)), layout)
        text = model.tokens(tokens, model.vision(patches), num_embeddings=6)
        hidden = model(text, layout.positions, SegmentMask(layout.segment_ids, causal=True))
        labels = jaxpack.next_token_labels(targets, layout.segment_ids)
        losses = -jaxpack.token_log_probs(hidden, model.head[...], labels, chunk_size=8)
        return jaxpack.mean_loss(losses, layout.segment_ids, weights=labels != -100, by="sequence")

    assert_same(Encoder(nnx.Rngs(0)), padded, packed)


def test_a_step_fed_packed_arrays_holds_no_callback():
    structure, parameters = nnx.split(LanguageModel(20, 80, 16, rngs=nnx.Rngs(0)))
    step = jax.jit(jax.grad(lambda p, *batch: packed_loss(nnx.merge(structure, p), *batch)))
    assert "callback" not in step.lower(parameters, *pack_batch(IDS, RIGHT, 144)).as_text()
