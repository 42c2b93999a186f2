"""An operation with no rule costs only itself, if what it reads is masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_layers


def hidden(w, batch):
    return jnp.tanh(h.embedded(w, batch) @ w["q"])


def hits(pooled):
    scores, picks = lax.top_k(pooled @ pooled.T, 2)
    return scores.sum() + pooled[picks].sum()


def pooled(w, batch):
    return (hidden(w, batch) * h.on_tokens(batch)).sum(1)


def losses(w, batch):
    return hidden(w, batch).sum(-1)


def highest(w, batch):
    return (hidden(w, batch) + (1 - h.on_tokens(batch)) * -1e9).max(1)


def by_attention(w, batch):
    weights = jax.nn.softmax(jnp.where(batch["mask"] != 0, losses(w, batch), -1e9))
    return jnp.einsum("bt,btd->bd", weights, hidden(w, batch))


def printed(w, batch):
    by_row = (losses(w, batch) * batch["mask"]).sum(1)
    jax.debug.callback(lambda x: None, by_row)
    return by_row.sum()


def masked(function):
    return h.around(lambda w, batch, x: function(x * h.on_tokens(batch)))


LOSSES = {
    "top_k of means": lambda w, b: hits(pooled(w, b)),
    "top_k of first tokens": lambda w, b: hits(hidden(w, b)[:, 0]),
    "top_k of last tokens": lambda w, b: hits(hidden(w, b)[jnp.arange(4), b["mask"].sum(1) - 1]),
    "top_k of maxima": lambda w, b: hits(highest(w, b)),
    "top_k of attention's pool": lambda w, b: hits(by_attention(w, b)),
    "median": lambda w, b: jnp.median(jnp.where(b["mask"] != 0, losses(w, b), 9.0)),
    "solve": lambda w, b: jnp.linalg.slogdet(jnp.eye(4) * 9 + pooled(w, b)[:, :4])[1],
    "print": printed,
    "fft": masked(lambda x: jnp.fft.fft(x, axis=1).real),
    "while": masked(lambda x: x + test_layers.counted_up(lax.stop_gradient(x))),
    "barrier": h.around(lambda w, b, x: sum(lax.optimization_barrier((x, x * x)))),
    "device_put": h.around(lambda w, b, x: sum(jax.device_put((x, x * x)))),
    "recurrence": h.around(lambda w, b, x: lax.associative_scan(jnp.add, x, axis=1)),
}


def products_on_the_grid(loss):
    return [x for x in h.report_of(loss, width=64).unpacked if x.flops >= 2 * 40 * 64**2]


@pytest.mark.filterwarnings("error:jaxpack.packed packs")
@pytest.mark.parametrize("name", LOSSES)
def test_the_layers_before_it_are_packed(name):
    h.assert_same(LOSSES[name], [h.batch_of()], tolerance=1e-4)
    assert not products_on_the_grid(LOSSES[name])


UNMASKED = {
    "rotated": lambda w, b, x: x * jnp.cos(w["positions"])[None],
    "a mask of positions": lambda w, b, x: x * (jnp.arange(h.LENGTH) < 8)[None, :, None],
    "a weight for each row": lambda w, b, x: x * b["ids"][:, :1, None],
    "a choice of two": lambda w, b, x: jnp.where(h.on_tokens(b) != 0, x, -x),
    "a token's type": lambda w, b, x: jnp.where(b["ids"][..., None] == 3, 0, x),
    "a time step": lambda w, b, x: x * (1 + b["ids"][..., None] / 8),
    "a residual": lambda w, b, x: x * h.on_tokens(b) + x,
    "a layer after the mask": lambda w, b, x: (x * h.on_tokens(b) + 1) @ w["q"],
}


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("name", UNMASKED)
@pytest.mark.heavy
def test_what_is_not_masked_stays_padded(name):
    def layer(w, batch, x):
        return jnp.fft.fft(UNMASKED[name](w, batch, x), axis=1).real

    h.assert_same(h.around(layer), [h.batch_of()], tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.heavy
def test_the_first_token_of_an_empty_row_may_be_dropped_after_it():
    def loss(w, batch):
        solved = jnp.linalg.solve(jnp.eye(h.WIDTH) + w["k"] / 4, hidden(w, batch)[:, 0].T)
        return (solved.sum(0) * batch["mask"][:, 0]).sum()

    h.assert_same(loss, [h.batch_of("empty")], tolerance=1e-4)


@pytest.mark.parametrize("name", ["top_k of means", "solve", "print", "median"])
def test_a_mask_that_keeps_padding_is_refused(name):
    batch = h.batch_of()
    packed = jaxpack.packed(LOSSES[name], h.layout_of(batch), argnums=1)
    with pytest.raises(h.ERRORS, match=f"depends on its padding.*{__file__}"):
        jax.block_until_ready(packed(h.weights_of(), batch | {"mask": np.ones_like(batch["mask"])}))
        jax.effects_barrier()


@pytest.mark.heavy
def test_a_custom_rule_for_vmap_still_holds():
    @jax.custom_batching.custom_vmap
    def layer(x, kernel):
        return jnp.tanh(x @ kernel)

    layer.def_vmap(
        lambda size, batched, x, kernel: (2 * jnp.einsum("n...d,nde->n...e", x, kernel), True)
    )
    loss = h.around(lambda w, batch, x: layer(x, w["q"]))
    w, batch = h.weights_of(), h.batch_of()
    packed = jaxpack.packed(loss, h.layout_of(batch), argnums=1)
    h.assert_close(packed(w, batch), loss(w, batch))
    assert not h.left_padded(loss)
    several = jax.tree.map(lambda x: jnp.stack([x, -x]), w)
    h.assert_close(*(jax.jit(jax.vmap(f, (0, None)))(several, batch) for f in (packed, loss)))


def cached(w, batch):
    cache = jnp.zeros((h.ROWS, h.LENGTH + 4, h.WIDTH))
    return lax.dynamic_update_slice(cache, hidden(w, batch), (0, 0, 0))


def paged(w, batch):
    tokens = hidden(w, batch).reshape(-1, h.WIDTH)
    return jnp.zeros((64, h.WIDTH)).at[jnp.arange(40)[::-1]].set(tokens)


def one_row(w, batch):
    return hidden(w, batch)[1]


def every_layer(w, batch):
    return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel),) * 2, hidden(w, batch), w["kernel"])[1]


def log_probs(w, batch):
    found = jax.nn.log_softmax((hidden(w, batch) @ w["head"])[:, :-1])
    return jnp.take_along_axis(found, batch["ids"][:, 1:, None], -1)[..., 0]


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("function", [cached, paged, every_layer, log_probs, one_row])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_result_that_holds_padding_off_the_grid_is_computed_whole(function, is_shared):
    w, batch = h.weights_of(), h.batch_of()
    layout = jaxpack.plan_shared(batch["ids"], batch["mask"]) if is_shared else h.layout_of(batch)
    h.assert_close(jaxpack.packed(function, layout, argnums=1)(w, batch), function(w, batch))


METRICS = {
    "labels of -100": lambda picks, b: (picks == jnp.where(b["mask"] != 0, b["ids"], -100)).sum(),
    "or": lambda picks, b: ((picks == b["ids"]) | (b["mask"] == 0)).all(1),
    "implication": lambda picks, b: ((picks == b["ids"]) >= (b["mask"] != 0)).all(1),
    "maximum": lambda picks, b: jnp.maximum(jnp.int32(picks > 3), 1 - b["mask"]).sum(1),
}


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.heavy
def test_a_metric_that_is_decided_on_padding_is_not_refused(name):
    def metric(w, batch):
        return METRICS[name]((hidden(w, batch) @ w["head"]).argmax(-1), batch)

    w, batch = h.weights_of(), h.batch_of()
    h.assert_close(
        jaxpack.packed(metric, h.layout_of(batch), argnums=1)(w, batch), metric(w, batch)
    )
    assert not h.left_padded(metric)


@pytest.mark.heavy
def test_a_label_that_a_prediction_could_equal_masks_nothing():
    def metric(w, batch):
        return ((hidden(w, batch) @ w["head"]).argmax(-1) == batch["ids"] * batch["mask"]).sum()

    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jaxpack.packed(metric, h.layout_of(h.batch_of()), argnums=1)(h.weights_of(), h.batch_of())


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_jvp3"), reason="this JAX lacks the flags")
def test_the_coming_implementations_of_remat_and_custom_rules_hide_nothing():
    from jax._src import config

    loss = h.around(lambda w, batch, x: jax.checkpoint(lambda x: jax.nn.relu(x @ w["q"]))(x))
    with config.remat3(True), config.custom_vjp3(True), config.custom_jvp3(True):
        h.assert_same(loss, [h.batch_of()])
        assert not h.left_padded(loss)
