"""A vision-language training step in Flax: a tower and a decoder, each 2 layers of width 256"""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpack
from benchmarks.batches import tokens_saved
from benchmarks.harness import Figure, race
from jaxpack._cli.demo.baseline import along_one_axis, labelled_loss
from jaxpack._cli.demo.model import Block, training_step
from jaxpack._cli.demo.padding import labelled_slots
from jaxpack._core.sizes import round_up
from jaxpack.data import pack_sequences
from jaxpack.nn import MultimodalEmbed, SegmentMask, enable_packing

IMAGE = 256
WIDTH = 256
PATCH = 192
EXAMPLES = 12
PACKED = "packed"
PADDED = "images and text both padded"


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

    def loss(self, embeddings, positions, mask, labels, slots):
        hidden = self._layers(self.blocks[2:], embeddings, positions, mask)
        return labelled_loss(self.head, hidden, labels, slots)


def padded_loss(model, patches, is_patch, ids, is_token, labels, sources, slots):
    """`sources` is each token's flat index among the patches, worked out on the host."""
    image_ids, positions = along_one_axis(is_patch)
    seen = model.see(patches.reshape(-1, PATCH), positions, SegmentMask(image_ids))
    is_image = ids.ravel() == IMAGE
    text = nnx.Embed.__call__(model.tokens, jnp.where(is_image, 0, ids.ravel()))
    merged = jnp.where(is_image[:, None], seen[sources.ravel()], text)
    segment_ids, positions = along_one_axis(is_token)
    mask = SegmentMask(segment_ids, causal=True)
    return model.loss(merged, positions, mask, jnp.roll(labels.ravel(), -1), slots)


def packed_loss(model, batch, slots):
    ids = batch["segment_ids"]
    owners = batch["p_segment_ids"]
    seen = model.see(batch["p"], batch["p_positions"], SegmentMask(batch["p_image_ids"]))
    merged = model.tokens(batch["input_ids"], seen, segment_ids=ids, embedding_segment_ids=owners)
    labels = jaxpack.next_token_labels(batch["labels"], ids)
    return model.loss(merged, batch["positions"], SegmentMask(ids, causal=True), labels, slots)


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
    is_token = _stacked([np.ones(len(x["input_ids"]), bool) for x in examples])
    labels = _stacked([x["labels"] for x in examples], -100)
    return _stacked(images), is_patch, ids, is_token, labels, sources, _slots(labels)


def _slots(labels):
    has_label = np.atleast_2d(labels != -100)
    return labelled_slots(has_label, round_up(int(has_label.sum()), 64))


def step(device: str) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    yield _raced("vision-language step", [_example(rng) for _ in range(EXAMPLES)])


def no_padding(device: str) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    image = rng.normal(size=(192, PATCH)).astype(np.float32)
    answer = rng.integers(256, size=64).tolist()
    full = {"input_ids": [IMAGE] * 192 + answer, "labels": [-100] * 192 + answer, "p": [image]}
    yield _raced("vision-language step with no padding", [full] * 8)


def _raced(work: str, examples: list[dict]) -> Figure:
    model = Model(nnx.Rngs(0))
    padded, packed = (partial(*training_step(model, loss)) for loss in (padded_loss, packed_loss))
    _, is_patch, _, is_token, *_ = _pad(examples)
    tokens, patches = (round_up(int(x.sum()), 64) for x in (is_token, is_patch))

    def pack_and_step():
        options = {"buckets": tokens, "images": {"p": patches}, "max_segments": EXAMPLES}
        batch = pack_sequences(examples, ragged="p", **options)
        return packed(batch, _slots(batch["labels"]))

    contenders = {PADDED: lambda: padded(*_pad(examples)), PACKED: pack_and_step}
    raced = race(work, contenders, view=lambda r: r[1], tolerance=1e-4)
    # The tower and the decoder are equally large, so a patch is as much work as a token.
    saved = tokens_saved(is_patch, is_token)
    goals = {"at_least": 0.8 * saved} if saved > 1 else {"at_least": 0.9, "at_most": 1.1}
    return raced.speedup(PACKED, PADDED, tokens_saved=saved, **goals)


PARTS = (step, no_padding)
