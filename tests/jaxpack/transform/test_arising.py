"""Grids that arise inside the function, and loops over chunks of the grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h


def joined(pieces, axis):
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis), *pieces)


def cut(batch, *index):
    return jax.tree.map(lambda x: x[index], batch)


def strided(w, frames):
    numbers = "NWC", "WIO", "NWC"
    x = lax.conv_general_dilated(frames["x"], w["kernel"], (2,), "SAME", dimension_numbers=numbers)
    batch = {"mask": frames["mask"][:, ::2]}
    return h.masked_mean(w, batch, h.causal_attention(w, batch, x))


def one_longer(w, batch):
    logits = h.embedded(w, {"ids": batch["ids"][:, :-1]}) @ w["head"]
    return (jnp.take_along_axis(logits, batch["ids"][:, 1:, None], -1) * h.on_tokens(batch)).sum()


BATCH = h.batch_of("holes")
EVERY = slice(None)
FRAMES = np.float32(np.random.default_rng(0).normal(size=(h.ROWS, 2 * h.LENGTH, h.WIDTH)))
ARISING = {
    "prompts and completions": (
        lambda w, pieces: h.language_model(w, joined(pieces, 1)),
        [cut(BATCH, EVERY, slice(3)), cut(BATCH, EVERY, slice(3, None))],
    ),
    "chosen and rejected": (
        lambda w, pieces: h.language_model(w, joined(pieces, 0)),
        [cut(BATCH, slice(2)), cut(BATCH, slice(2, None))],
    ),
    "ids that are one longer": (
        one_longer,
        BATCH | {"ids": np.pad(BATCH["ids"], [(0, 0), (1, 0)])},
    ),
    "audio": (strided, {"x": FRAMES, "mask": BATCH["mask"].repeat(2, 1)}),
    "joined under remat": (
        lambda w, pieces: jax.checkpoint(lambda x: h.language_model(w, joined(x, 1)))(pieces),
        [cut(BATCH, EVERY, slice(6)), cut(BATCH, EVERY, slice(6, None))],
    ),
    "two grids of one layout": (
        lambda w, pieces: h.language_model(w, joined(pieces, 0)),
        [BATCH, h.batch_of("holes", 1)],
    ),
}


@pytest.mark.parametrize("name", ARISING)
def test_the_grid_is_found_where_the_data_first_has_its_shape(name):
    loss, data = ARISING[name]
    h.assert_same(loss, [data], plan=lambda _: h.layout_of(BATCH))
    assert h.left_padded(loss, data, lambda _: h.layout_of(BATCH)) <= {"conv_general_dilated"}


def test_a_result_on_a_grid_that_arises_inside_has_zeros_on_padding():
    def hidden(w, pieces):
        return h.embedded(w, joined(pieces, 1))

    given = h.weights_of(), ARISING["prompts and completions"][1]
    with_a_mask_that_is_not_read = jaxpack.packed(
        lambda w, pieces, mask: hidden(w, pieces), h.layout_of(BATCH), argnums=(1, 2)
    )
    found = with_a_mask_that_is_not_read(*given, BATCH["mask"])
    h.assert_close(found, hidden(*given) * h.on_tokens(BATCH))


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("is_text_joined", [False, True])
def test_as_many_patches_as_tokens_are_never_returned_as_padding(is_text_joined):
    def towers(w, data):
        text = joined(data["text"], 1) if is_text_joined else data["text"]
        patches = data["images"].reshape(h.ROWS, h.LENGTH, h.WIDTH)
        return h.masked_mean(w, text, h.embedded(w, text)), patches @ w["q"]

    text = ARISING["prompts and completions"][1] if is_text_joined else BATCH
    given = h.weights_of(), {"text": text, "images": FRAMES[:, :10].reshape(h.ROWS, 2, 5, -1)}
    h.assert_close(jaxpack.packed(towers, h.layout_of(BATCH), argnums=1)(*given), towers(*given))


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.heavy
def test_rows_that_are_sorted_before_the_grid_arises_lose_no_token():
    def hidden(w, batch):
        return h.embedded(w, {"ids": batch["ids"][jnp.array([3, 0, 2, 1])][:, :-1]})

    given = h.weights_of(), {"ids": ARISING["ids that are one longer"][1]["ids"]}
    h.assert_close(jaxpack.packed(hidden, h.layout_of(BATCH), argnums=1)(*given), hidden(*given))


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.heavy
def test_rows_that_are_picked_from_joined_ones_lose_no_token():
    def hidden(w, pieces):
        return h.embedded(w, joined(pieces, 0)).reshape(h.ROWS, 2, h.LENGTH, -1)[:, 0]

    given = h.weights_of(), [BATCH, BATCH]
    h.assert_close(jaxpack.packed(hidden, h.layout_of(BATCH), argnums=1)(*given), hidden(*given))


@pytest.mark.heavy
def test_joined_rows_with_more_tokens_than_the_layout_are_refused():
    loss = ARISING["two grids of one layout"][0]
    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jaxpack.packed(loss, h.layout_of(BATCH), argnums=1)(h.weights_of(), [BATCH, h.batch_of()])


def test_a_function_that_makes_no_grid_is_refused():
    with pytest.raises(ValueError, match="the function makes none"):
        jaxpack.packed(lambda x: x @ jnp.ones((3, h.LENGTH)), h.layout_of(BATCH), argnums=0)(
            jnp.ones((h.ROWS, 3))
        )


def of_chunk(w, x, ids, mask):
    log_probs = jax.nn.log_softmax(
        x @ w["head"] + w["embed"][None, :, 0].reshape(*[1] * (x.ndim - 1), -1)
    )
    return (jnp.take_along_axis(log_probs, ids[..., None], -1)[..., 0] * mask).sum()


def along_tokens(x):
    return x.reshape(h.ROWS, 5, 2, *x.shape[2:]).swapaxes(0, 1)


def chunked(step, split=along_tokens):
    def loss(w, batch):
        chunks = jax.tree.map(split, (h.embedded(w, batch), batch["ids"], batch["mask"]))
        return lax.scan(lambda total, x: (total / 2 + step(w, *x), None), 0.0, chunks)[0]

    return loss


CHUNKED = {
    "along the tokens": chunked(of_chunk),
    "flat": chunked(of_chunk, lambda x: x.reshape(8, 5, *x.shape[2:])),
    "flat, with labels that index": chunked(
        lambda w, x, ids, mask: (
            jax.nn.log_softmax(x @ w["head"])[jnp.arange(5), ids] * mask
        ).sum(),
        lambda x: x.reshape(8, 5, *x.shape[2:]),
    ),
    "row by row": chunked(of_chunk, lambda x: x),
    "under remat": chunked(jax.checkpoint(of_chunk)),
    "with an activation": chunked(lambda w, x, *rest: of_chunk(w, jax.nn.relu(x @ w["q"]), *rest)),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_a_loss_in_chunks_is_packed(name):
    h.assert_same(CHUNKED[name], map(h.batch_of, h.MASKS))
    report = h.report_of(CHUNKED[name], width=128)
    assert not report.unpacked and report.flops_padded > 1.5 * report.flops_packed


@pytest.mark.heavy
def test_chunks_that_python_cuts_cost_no_more_than_padded():
    def loss(w, batch):
        arrays = h.embedded(w, batch), batch["ids"], batch["mask"]
        return sum(of_chunk(w, *cut(arrays, EVERY, slice(i, i + 2))) for i in range(0, 10, 2))

    h.assert_same(loss, [h.batch_of("holes")])
    (left,) = h.report_of(loss).unpacked[:1]
    assert left.reason == "the packed buffer is no smaller than its grid"


@pytest.mark.heavy
def test_a_chunk_whose_tokens_meet_gets_the_padded_numbers():
    def step(w, x, ids, mask):
        return of_chunk(w, (x * mask[..., None]).cumsum(1), ids, mask)

    h.assert_same(chunked(step), [h.batch_of("holes")])


@pytest.mark.heavy
def test_a_loss_in_chunks_without_its_mask_is_refused():
    loss = chunked(lambda w, x, ids, mask: of_chunk(w, x, ids, 1))
    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jaxpack.packed(loss, h.layout_of(BATCH), argnums=1)(h.weights_of(), BATCH)
