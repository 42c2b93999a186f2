"""A vision-language training step in Flax: a tower and a decoder, each 2 layers of width 256"""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpack
from benchmarks.harness import Figure, race
from jaxpack._core.sizes import round_up
from jaxpack.data import pack_sequences
from jaxpack.demo.model import Block, training_step
from jaxpack.nn import MultimodalEmbed, SegmentMask, enable_packing

IMAGE, WIDTH, PATCH, EXAMPLES = 256, 256, 192, 12
PACKED, PADDED = "packed", "images and text both padded"


class Model(nnx.Module):
    def __init__(self, rngs):
        self.patches = nnx.Linear(PATCH, WIDTH, rngs=rngs)
        self.tokens = MultimodalEmbed(256, WIDTH, placeholder_token_id=IMAGE, rngs=rngs)
        self.positions = nnx.Embed(1024, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(WIDTH, 4, rngs) for _ in range(4)])
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)
        enable_packing(self)

    def _layers(self, blocks, x, positions, mask):
        x += self.positions(positions)
        for block in blocks:
            x = block(x, mask)
        return x

    def see(self, patches, positions, mask):
        return self._layers(self.blocks[:2], self.patches(patches), positions, mask)

    def losses(self, embeddings, positions, mask, labels):
        logits = self.head(self._layers(self.blocks[2:], embeddings, positions, mask))
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))


def padded_loss(model, patches, is_patch, ids, labels, sources):
    """`sources` is each token's flat index among the patches, worked out on the host."""
    seen = model.see(patches, jnp.arange(patches.shape[1])[None], is_patch[:, None, None])
    is_image = ids == IMAGE
    text = nnx.Embed.__call__(model.tokens, jnp.where(is_image, 0, ids))
    merged = jnp.where(is_image[..., None], seen.reshape(-1, WIDTH)[sources], text)
    causal, labels = nnx.make_causal_mask(ids[:1], dtype=bool), jnp.roll(labels, -1, axis=1)
    losses = model.losses(merged, jnp.arange(ids.shape[1])[None], causal, labels)
    return losses.mean(where=labels != -100)


def packed_loss(model, batch):
    ids, owners = batch["segment_ids"], batch["p_segment_ids"]
    seen = model.see(batch["p"], batch["p_positions"], SegmentMask(batch["p_image_ids"]))
    merged = model.tokens(batch["input_ids"], seen, segment_ids=ids, embedding_segment_ids=owners)
    labels = jaxpack.next_token_labels(batch["labels"], ids)
    losses = model.losses(merged, batch["positions"], SegmentMask(ids, causal=True), labels)
    return jaxpack.mean_loss(losses, ids, weights=labels != -100)


def _example(rng):
    """Up to three images of 16 to 256 patches, mostly small, then a question and an answer."""
    sizes = rng.lognormal(4, 0.8, rng.integers(4)).clip(16, 256).astype(int)
    question, answer = (rng.integers(256, size=rng.integers(8, 64)).tolist() for _ in range(2))
    prompt = [IMAGE] * sizes.sum() + question
    images = [rng.normal(size=(size, PATCH)).astype(np.float32) for size in sizes]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "p": images}


def _stacked(rows, fill=0):
    width = max(map(len, rows))
    grid = np.full((len(rows), width, *np.shape(rows[0])[1:]), fill, np.asarray(rows[0]).dtype)
    for target, row in zip(grid, rows, strict=True):
        target[: len(row)] = row
    return grid


def _pad(examples):
    images = [image for example in examples for image in example["p"]]
    is_patch = _stacked([np.ones(len(image), bool) for image in images])
    ids = _stacked([example["input_ids"] for example in examples])
    sources = np.zeros(ids.shape, np.int32)
    sources[ids == IMAGE] = np.flatnonzero(is_patch)
    return _stacked(images), is_patch, ids, _stacked([x["labels"] for x in examples], -100), sources


def run(device: str) -> Iterator[Figure]:
    rng, model = np.random.default_rng(0), Model(nnx.Rngs(0))
    examples = [_example(rng) for _ in range(EXAMPLES)]
    padded, packed = (partial(*training_step(model, loss)) for loss in (padded_loss, packed_loss))
    _, is_patch, ids, *_ = _pad(examples)
    tokens, patches = sum(len(x["input_ids"]) for x in examples), int(is_patch.sum())
    options = {"buckets": round_up(tokens, 64), "images": {"p": round_up(patches, 64)}}
    contenders = {
        PADDED: lambda: padded(*_pad(examples)),
        PACKED: lambda: packed(pack_sequences(examples, max_segments=EXAMPLES, **options)),
    }
    # The tower and the decoder are equally large, so a patch is as much work as a token.
    real = (tokens + patches) / (ids.size + is_patch.size)
    raced = race("vision-language step", contenders, view=lambda r: r[1], tolerance=1e-4)
    yield raced.speedup(PACKED, PADDED, fill=real, at_least=0.9 / real)
