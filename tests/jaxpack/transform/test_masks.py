"""Masks and biases are evaluated a tile at a time: the same numbers, and no array of all pairs."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from jaxpack._transform import flops
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_attention, test_sharing
from tests.jaxpack.transform.test_attention import distances, hidden_by, keys

LENGTH = 150
"""Two blocks of keys, and a third that overlaps the second."""


def width_of(batch):
    return batch["mask"].shape[1]


def by_sums(batch):
    """As Keras makes its causal mask."""
    ones = jnp.ones((1, 1, width_of(batch), width_of(batch)), jnp.int32)
    return (ones.cumsum(2) >= ones.cumsum(3)) & keys(batch)


def cut_from_a_larger(batch):
    return jnp.tri(width_of(batch) + 9, dtype=bool)[None, None, 9:, 4:-5] & keys(batch)


def with_a_prefix(batch):
    """Everyone sees the first five tokens."""
    rest = jnp.pad(h.causal(batch)[..., 5:, 5:], [(0, 0), (0, 0), (5, 0), (0, 0)])
    return jnp.concatenate([jnp.ones_like(rest, shape=(*rest.shape[:3], 5)), rest], 3) & keys(batch)


def documents(batch):
    ids = (batch["ids"] == 0).cumsum(1) // 3
    return (ids[:, None, :, None] == ids[:, None, None]) & keys(batch)


def outer_product(batch):
    mask = jnp.float32(batch["mask"])
    return jnp.einsum("bq,bk->bqk", mask, mask)[:, None] > 0


def wrapping(batch):
    """Only the wrapping of unsigned numbers hides the later keys."""
    columns = jnp.arange(width_of(batch), dtype=jnp.uint32)
    return (columns[:, None] - columns[None] < 70)[None, None] & keys(batch)


def added(bias):
    def layer(w, batch, x):
        return h.attention(w, x, lambda s: s + bias(w, batch) + jnp.where(keys(batch), 0, -1e9))

    return layer


def relative(w, batch):
    buckets = (distances(batch)[0, 0] // 7).clip(-9, 9) + 9
    return w["relative"][buckets].transpose(2, 0, 1)[None]


def relative_by_one_hot(w, batch):
    one_hot = jax.nn.one_hot(distances(batch)[0, 0] % 5, 5)
    return jnp.einsum("qkn,nh->hqk", one_hot, w["relative"][:5])[None]


def gates(w, batch):
    """Learned for each token, as in forgetting attention."""
    sums = (w["embed"][batch["ids"]][..., :2] / 9).cumsum(1).swapaxes(1, 2)
    return sums[..., None] - sums[..., None, :]


def ages(batch):
    """From 0 up within a row, but far below that between two rows."""
    times = (batch["ids"] / 9).cumsum(1) + 1e3 * jnp.arange(len(batch["ids"]))[:, None]
    return jnp.where(distances(batch) >= 0, times[:, None, :, None] - times[:, None, None], 0)


def decayed(w, batch, x):
    def weigh(scores):
        return jax.nn.softmax(scores) * jnp.exp(-ages(batch) * w["a"][0, 0] ** 2)

    return test_attention.weighed_by(weigh)(w, batch, x)


def in_a_scan(w, batch, x):
    seen = h.causal(batch)
    step = jax.checkpoint(lambda x, _: (hidden_by(lambda _: seen)(w, batch, x), None))
    return lax.scan(step, x, length=2)[0]


MADE_INSIDE = {
    "causal": h.causal_attention,
    "window": hidden_by(lambda b: keys(b) & (abs(distances(b)) < 70)),
    "a window for each row": hidden_by(
        lambda b: h.causal(b) & (distances(b) < 2 + b["mask"].sum(1)[:, None, None, None] // 2)
    ),
    "not itself": hidden_by(lambda b: keys(b) & (distances(b) != 0)),
    "dilated": hidden_by(lambda b: keys(b) & (distances(b) % 3 == 0)),
    "by sums": hidden_by(by_sums),
    "cut from a larger": hidden_by(cut_from_a_larger),
    "with a prefix": hidden_by(with_a_prefix),
    "documents": hidden_by(documents),
    "outer product": hidden_by(outer_product),
    "wrapping": hidden_by(wrapping),
    "tiled": hidden_by(lambda b: jnp.tile(h.causal(b, False), (len(b["mask"]), 2, 1, 1)) & keys(b)),
    "jax's": test_attention.of_jax,
    "slopes": added(lambda w, b: distances(b) * jnp.array([-0.1, 9.0])[None, :, None, None]),
    "relative": added(relative),
    "relative by one hot": added(relative_by_one_hot),
    "log of ages": added(lambda w, b: w["a"][0, 0] * jnp.log1p(ages(b))),
    "decayed by age": decayed,
    "gates": added(gates),
    "divides last": test_attention.divides_last(),
    "softmax with where": test_attention.with_where,
    "in a scan under remat": in_a_scan,
}
GIVEN_WHOLE = {
    "a constant": hidden_by(lambda b: np.tri(LENGTH, dtype=bool)[None, None] & keys(b)),
    "a long chain": hidden_by(
        lambda b: (
            functools.reduce(lambda x, n: x | (distances(b) == 2 * n), range(400), False) & keys(b)
        )
    ),
    "an argument": hidden_by(lambda b: b["pairs"][:, None]),
    "a learned table": added(lambda w, b: w["table"][None, None]),
    "a learned table for each row": added(lambda w, b: (w["table"][None] * b["pairs"])[:, None]),
}


def batch_of(side):
    batch = test_attention.long_batch([LENGTH, 0, 9, 131, 64], LENGTH)
    rng = np.random.default_rng(0)
    mask = batch["mask"]
    mask = {"right": mask, "left": mask[:, ::-1], "holes": rng.permuted(mask, axis=1)}[side]
    pairs = (rng.random((len(mask), LENGTH, LENGTH)) < 0.8) & (mask[:, None] != 0)
    return batch | {"mask": mask, "pairs": pairs}


def plan(batch):
    return jaxpack.plan(batch["mask"], capacity=400)


@pytest.mark.parametrize("name", MADE_INSIDE | GIVEN_WHOLE)
def test_rows_of_several_blocks_get_the_padded_numbers(name):
    w = h.weights_of() | {"table": jax.random.normal(jax.random.key(0), (LENGTH, LENGTH))}
    loss = h.around((MADE_INSIDE | GIVEN_WHOLE)[name])
    batches = list(map(batch_of, ("right", "left", "holes")))
    h.assert_same(loss, batches, w, plan, 1e-4)
    assert not jaxpack.explain(loss, plan(batches[0]), argnums=1)(w, batches[0]).unpacked


def lowered(layer, rows, width, length):
    mask = np.int32(np.arange(width) < np.full((rows, 1), length))
    given = h.weights_of(32), {"ids": mask, "mask": mask}, jaxpack.plan(mask)
    return h.packed_step(h.around(layer)).trace(*given).lower()


def largest_array(text):
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@pytest.mark.parametrize("name", MADE_INSIDE)
def test_no_array_has_an_entry_for_each_pair(name):
    width = 8192
    assert largest_array(lowered(MADE_INSIDE[name], 4, width, 64).as_text()) < width * width / 32


@pytest.mark.heavy
def test_memory_follows_the_tokens():
    narrow, wide = (
        lowered(h.causal_attention, 4, width, 512).compile().memory_analysis().temp_size_in_bytes
        for width in (1024, 16384)
    )
    assert wide < 2 * narrow


@pytest.mark.parametrize("name", ["causal", "window", "documents", "with a prefix", "slopes"])
def test_the_work_follows_the_tokens(name):
    def count(width):
        batch = test_attention.long_batch([256, 256], width)
        layout = jaxpack.plan(batch["mask"])
        report = jaxpack.explain(h.around(MADE_INSIDE[name]), layout, argnums=1)
        return report(h.weights_of(64), batch).flops_packed

    assert count(8192) < 1.3 * count(512)


@pytest.mark.heavy
def test_explain_holds_no_activations(monkeypatch):
    held = []
    jit = jax.jit

    def measured(function, **options):
        def call(*args):
            held.append(jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes)
            return jit(function)(*args)

        return call if function.__name__ == "count" else jit(function, **options)

    monkeypatch.setattr(flops.jax, "jit", measured)
    batch = test_attention.long_batch([500] * 8, 2048)
    jaxpack.explain(h.language_model, jaxpack.plan(batch["mask"]), argnums=1)(
        h.weights_of(512), batch
    )
    assert len(held) == 2
    assert max(held) < 4000 * 512 * 4 / 4


@pytest.mark.parametrize(("platform", "size"), [("cpu", 64), ("cuda", 512), ("tpu", 512)])
def test_tiles_have_the_size_for_the_platform_that_is_lowered_for(platform, size):
    mask = np.int32(np.arange(2048) < np.c_[[700, 900]])
    given = h.weights_of(), {"ids": mask, "mask": mask}, jaxpack.plan(mask)
    ids = jnp.ones(1600, jnp.int32)
    programs = {
        h.packed_step(h.language_model): given,
        jax.jit(lambda x: jaxpack.segment_attention(x, x, x, ids, implementation="xla")): [
            jnp.ones((1600, 2, 4))
        ],
    }
    for function, arguments in programs.items():
        text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
        assert set(re.findall(r"tensor<2x(\d+)x\1xf32>", text)) == {str(size)}


def twice(seen):
    layer = hidden_by(seen)
    return h.around(lambda w, batch, x: layer(w, batch, layer(w, batch, x)))


def test_a_tainted_key_that_a_mask_hides_taints_nothing():
    # The layout holds the holes too. Their queries see nothing, so they average the padding.
    batch = batch_of("holes")
    batch["mask"][:, 140:] = 0
    layout = jaxpack.plan(np.arange(LENGTH) < np.full((5, 1), 140))
    h.assert_same(twice(lambda b: keys(b) & keys(b).mT), [batch], plan=lambda _: layout)


def test_a_tainted_key_taints_only_the_queries_that_see_it():
    def loss(w, batch, counted):
        x = h.embedded(w, batch)
        x = hidden_by(lambda b: h.causal(b) & (distances(b) % 2 == 0))(
            w, batch, x + jnp.roll(x, 1, 1)
        )
        return h.masked_mean(w, {"mask": batch["mask"] * counted}, x)

    # Only the first token of a row reads the padding, at the row's other end.
    given = h.weights_of(), batch_of("right")
    packed = jaxpack.packed(loss, plan(given[1]), argnums=(1, 2))
    odd = np.int32(np.arange(LENGTH) % 2 * np.ones((5, 1)))
    h.assert_close(packed(*given, odd), loss(*given, odd))
    with pytest.raises(ValueError, match="depends on its padding"):
        packed(*given, np.int32(np.arange(LENGTH) == np.full((5, 1), 130)))


def rollouts():
    """A prompt of 100 tokens, which begins at another place in each row."""
    rng = np.random.default_rng(0)
    ids = np.zeros((4, LENGTH), np.int32)
    prompt = rng.integers(1, 13, 100)
    for row, (start, length) in enumerate([(0, 50), (7, 20), (30, 1), (45, 5)]):
        ids[row, start : start + 100 + length] = np.r_[prompt, rng.integers(1, 13, length)]
    return {"ids": ids, "mask": np.int32(ids != 0), "advantages": np.float32([1, -2, 0.5, 3])}


@pytest.mark.parametrize(
    "layer",
    [
        h.causal_attention,
        hidden_by(lambda b: h.causal(b) & (distances(b) < 70)),
        added(lambda w, b: relative(w, b) + jnp.where(distances(b) < 0, -1e9, 0)),
        test_attention.with_where,
    ],
)
def test_shared_prompts_of_several_blocks(layer):
    w = h.weights_of(length=LENGTH)
    loss = test_sharing.policy_loss(layer)
    h.assert_same(loss, [rollouts()], w, lambda b: jaxpack.plan_shared(b["ids"], b["mask"]), 1e-4)


def test_one_pair_on_which_rows_disagree_is_an_error():
    def bias(w, batch):
        columns = jnp.arange(LENGTH)
        is_odd_one = (columns[:, None] == 90)[None] & (columns[None] == 20)[None]
        differs = is_odd_one & (batch["advantages"] < 0)[:, None, None]
        return differs[:, None] * 1e-3 + jnp.where(distances(batch) < 0, -1e9, 0)

    batch = rollouts()
    layout = jaxpack.plan_shared(batch["ids"], batch["mask"])
    packed = jaxpack.packed(test_sharing.policy_loss(added(bias)), layout, argnums=1)
    with pytest.raises(ValueError, match="share a token"):
        packed(h.weights_of(length=LENGTH), batch)
