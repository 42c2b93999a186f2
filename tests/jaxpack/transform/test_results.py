"""Each entry of a result is the padded function's, or a 0 on padding that was not computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.harness import LENGTH, ROWS, on_tokens

pytestmark = pytest.mark.filterwarnings("ignore:jaxpack.packed packs")

W = h.weights_of()
BATCH = h.batch_of() | {"perm": np.array([2, 3, 1, 0])}
BATCH["order"] = np.argsort(BATCH["mask"], 1, kind="stable")
REAL = BATCH["mask"] != 0


def packed(fn, batch=BATCH, w=W, layout=None):
    return jaxpack.packed(fn, layout or h.layout_of(batch), argnums=1)(w, batch)


def scores(w, batch):
    return h.embedded(w, batch) @ w["bias"]


def named(cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases)


def striped(x):
    return x.reshape(ROWS, -1, 2, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


@named(
    {
        "a fill": lambda w, b: jnp.where(b["mask"] != 0, scores(w, b), -1e9),
        "a fill by arithmetic": lambda w, b: scores(w, b) * b["mask"] + (1 - b["mask"]) * -1e4,
        "a fill under a learned test": lambda w, b: jnp.where(
            (b["mask"] != 0) & (scores(w, b) > 0), scores(w, b), -7.0
        ),
        "an added mask": lambda w, b: scores(w, b) + (1 - b["mask"]) * -1e9,
        "an added mask on features": lambda w, b: (
            h.embedded(w, b) + jnp.where(on_tokens(b), 0, jnp.finfo(jnp.float32).min)
        ),
        "a softmax over tokens": lambda w, b: jax.nn.log_softmax(
            scores(w, b) + (1 - b["mask"]) * -1e9
        ),
        "labels": lambda w, b: (
            jnp.where(b["mask"] != 0, b["ids"], -100),
            jnp.where(b["mask"] != 0, h.embedded(w, b).argmax(-1), -100),
            b["mask"] == 0,
        ),
        "a bias after the mask": lambda w, b: (h.embedded(w, b) * on_tokens(b)) @ w["b"] + 3,
        "an exact match": lambda w, b: ((scores(w, b) > -99) | (b["mask"] == 0)).all(1),
        "a lookup": lambda w, b: (w["embed"][b["ids"]], (scores(w, b) * b["mask"]).sum()),
        "rows picked": lambda w, b: (scores(w, b) * b["mask"])[b["perm"]],
        "tokens picked": lambda w, b: jnp.take_along_axis(scores(w, b) * b["mask"], b["order"], 1),
        "tokens striped": lambda w, b: striped(scores(w, b) * b["mask"]),
    }
)
def test_an_entry_that_is_known_comes_back_as_it_is(fn):
    h.assert_close(packed(fn), fn(W, BATCH))
    assert "dot_general" not in h.left_padded(fn, BATCH)


MOVES = {
    "rows picked": lambda b, x: x[b["perm"]],
    "tokens picked": lambda b, x: jnp.take_along_axis(x, b["order"], 1),
    "tokens striped": lambda b, x: striped(x),
    "rows scattered": lambda b, x: x.at[b["perm"]].set(x),
    "rows flipped in a loop": lambda b, x: lax.scan(lambda x, _: (x[::-1], None), x, length=1)[0],
}


@pytest.mark.parametrize("name", MOVES)
def test_tokens_that_moved_before_the_model_are_not_packed_by_their_old_places(name):
    def fn(w, batch):
        ids = MOVES[name](batch, jnp.asarray(batch["ids"]))
        return h.embedded(w, {"ids": ids}) @ w["b"]

    h.assert_close(packed(fn), fn(W, BATCH))


def test_padding_that_moved_to_a_real_place_is_an_error():
    with pytest.raises(ValueError, match="depends on its padding"):
        packed(lambda w, b: scores(w, b)[b["perm"]])


@named(
    {
        "hidden states": h.embedded,
        "after a loop": lambda w, b: lax.scan(
            lambda x, k: (jnp.tanh(x @ k), None), h.embedded(w, b), w["kernel"]
        )[0],
        "picked by three indices": lambda w, b: (h.embedded(w, b) @ w["head"])[
            np.arange(ROWS)[:, None], np.arange(LENGTH), b["ids"]
        ],
        "in chunks": lambda w, b: (
            lax.map(jnp.sin, scores(w, b).reshape(ROWS, 2, -1).swapaxes(0, 1))
            .swapaxes(0, 1)
            .reshape(ROWS, LENGTH)
        ),
        "weighed by row": lambda w, b: scores(w, b) * (b["perm"] > 1)[:, None],
        "weighed by token": lambda w, b: scores(w, b) * (b["perm"][:, None] * (b["ids"] + 2)),
        "with an expert for some tokens": lambda w, b: (
            h.embedded(w, b) + (h.embedded(w, b) @ w["b"]) * (b["ids"] > 5)[..., None]
        ),
    }
)
def test_an_entry_on_padding_that_is_not_computed_is_zero(fn):
    got, expected = packed(fn), fn(W, BATCH)
    h.assert_close(got[REAL], expected[REAL])
    assert not got[~REAL].any() and expected[~REAL].any()


def test_a_state_whose_size_is_the_length_keeps_its_features():
    def final_state(w, batch):
        def step(state, given):
            return jnp.where(given[1][:, None], jnp.tanh(state + given[0]), state), None

        x = h.embedded(w, batch) @ w["positions"].T
        return lax.scan(step, batch["state"], (x.swapaxes(0, 1), batch["mask"].T != 0))[0]

    batch = BATCH | {"state": np.ones((ROWS, LENGTH), np.float32)}
    h.assert_close(packed(final_state, batch), final_state(W, batch))


def test_a_step_on_one_row_keeps_a_weight_that_has_the_grids_shape():
    def loss(w, batch):
        return h.masked_mean(w, batch, w["embed"][batch["ids"]] + w["positions"])

    def step(w, batch):
        return jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, batch))

    w = W | {"positions": W["positions"][None]}
    batch = {name: BATCH[name][1:2] for name in ("ids", "mask")}
    h.assert_close(packed(step, batch, w, jaxpack.plan(batch["mask"])), step(w, batch))


def test_an_added_mask_that_would_not_hide_the_padding_is_an_error():
    with pytest.raises(ValueError, match=r"test_results.py.* adds a mask that is too small"):
        packed(lambda w, b: scores(w, b) + (1 - b["mask"]) * -1e4)


MASKED = {
    "a product": lambda w, b: scores(w, b) * b["mask"],
    "a float mask": lambda w, b: h.embedded(w, b) * jnp.float32(on_tokens(b)),
    "a selection": lambda w, b: jnp.where(b["mask"] != 0, scores(w, b), -1e9),
    "a selection of features": lambda w, b: jnp.where(on_tokens(b) != 0, h.embedded(w, b), 0),
    "a second factor": lambda w, b: scores(w, b) * b["mask"] * jnp.exp(scores(w, b)),
    "a sum of two": lambda w, b: scores(w, b) * b["mask"] + jnp.sin(scores(w, b)) * b["mask"],
    "a test": lambda w, b: (scores(w, b) > 0) & (b["mask"] != 0),
    "under remat": jax.checkpoint(lambda w, b: scores(w, b) * b["mask"]),
    "shifted": lambda w, b: jnp.pad(scores(w, b)[:, 1:] * b["mask"][:, 1:], ((0, 0), (1, 0))),
}
ONLY_WITH_PADDING = {
    "weights": lambda w, b: scores(w, b) * (b["mask"] / b["mask"].sum()),
    "an added mask": lambda w, b: scores(w, b) + (1 - b["mask"]) * -1e9,
}


@pytest.mark.parametrize("name", MASKED | ONLY_WITH_PADDING)
def test_a_masked_result_with_another_batchs_layout_is_an_error(name):
    fn = (MASKED | ONLY_WITH_PADDING)[name]
    h.assert_close(packed(fn), fn(W, BATCH))
    masks = [BATCH["mask"][::-1]]
    if name in MASKED:
        masks.append(np.ones_like(BATCH["mask"]))
    for mask in masks:
        with pytest.raises(ValueError, match="keeps tokens which the layout does not hold"):
            packed(fn, BATCH | {"mask": mask}, layout=h.layout_of(BATCH))


def test_numpy_arrays_may_be_indexed_as_under_jit():
    expected = h.language_model(W, BATCH)
    w = jax.tree.map(np.asarray, W)
    layout = h.layout_of(BATCH)
    h.assert_close(packed(h.language_model, w=w), expected)
    by_keyword = jaxpack.packed(lambda batch, w: h.language_model(w, batch), layout, argnums=0)
    h.assert_close(by_keyword(BATCH, w=w), expected)
    together = jaxpack.packed(lambda both: h.language_model(*both), layout, argnums=0)
    h.assert_close(together((w, BATCH)), expected)


def exported(fn):
    def run(batch, mask):
        return packed(fn, batch, layout=jaxpack.plan(mask, capacity=h.CAPACITY, check=False))

    return jax.export.export(jax.jit(run))(BATCH, BATCH["mask"])


def test_an_export_gives_nan_for_a_fault_and_keeps_what_no_fault_can_change():
    def fn(w, batch):
        return h.language_model(w, batch), batch["mask"].sum()

    program = exported(fn)
    h.assert_close(program.call(BATCH, BATCH["mask"]), fn(W, jax.device_put(BATCH)))
    loss, count = program.call(BATCH, h.batch_of("holes")["mask"])
    assert jnp.isnan(loss) and count == BATCH["mask"].sum()


@pytest.mark.parametrize("convert", [lambda x: x > 0, jnp.int32], ids=["bool", "int"])
def test_an_export_whose_result_could_not_show_a_fault_is_refused(convert):
    with pytest.raises(ValueError, match=r"exported program.*an integer or a boolean cannot hold"):
        exported(lambda w, batch: convert(h.language_model(w, batch)))
