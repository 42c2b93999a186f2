"""A function whose result depends on its padding gets the padded result, or an error."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.harness import on_tokens


def mean_with_no_mask(w, batch, x):
    return x - x.mean(1, keepdims=True)


def batch_statistics(w, batch, x):
    return x / x.std((0, 1), keepdims=True)


def largest_of_all(w, batch, x):
    return x / jnp.abs(x).max()


def attention_with_no_mask(w, batch, x):
    return jax.nn.dot_product_attention(*h.heads_of(w, x)).reshape(x.shape)


def mask_after_the_softmax(w, batch, x):
    return (jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x)) * batch["mask"][:, None]) @ x


def mask_too_weak(w, batch, x):
    return jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x) - 9 * (1 - batch["mask"][:, None])) @ x


def mask_drowned(w, batch, x):
    return jax.nn.softmax(1e5 * x @ x.mT - 1e4 * (1 - batch["mask"][:, None])) @ x


def fill_drowned(w, batch, x):
    return jax.nn.softmax(jnp.where(batch["mask"][:, None], -x @ (1e4 * x).mT, -1e4)) @ x


def mask_capped(w, batch, x):
    return jax.nn.softmax(jnp.tanh(jnp.where(h.causal(batch)[:, 0], x @ x.mT, -1e9))) @ x


def mask_of_another_row(w, batch, x):
    return jax.nn.softmax(jnp.where(batch["mask"][::-1, None], x @ x.mT, -1e9)) @ x


def router_with_a_capacity(w, batch, x):
    return x * ((x[..., 0] > 0).ravel().cumsum() < 9).reshape(*x.shape[:2], 1)


def look_ahead(w, batch, x):
    return x + jnp.roll(x, -1, 1)


def last_column(w, batch, x):
    return x + x[:, -1:]


def gate_that_starts_closed(w, batch, x):
    return x + (
        x * (w["positions"] - lax.stop_gradient(w["positions"])).sum(-1)[None, :, None]
    ).sum(1, keepdims=True)


def branch_on_the_padding(w, batch, x):
    return lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)


def in_a_loop(w, batch, x):
    return lax.scan(
        lambda x, _: (jnp.tanh(x @ w["q"]) - x.mean(1, keepdims=True), None), x, length=2
    )[0]


@pytest.mark.parametrize(
    "layer",
    [
        mean_with_no_mask,
        batch_statistics,
        largest_of_all,
        attention_with_no_mask,
        mask_after_the_softmax,
        mask_too_weak,
        mask_drowned,
        fill_drowned,
        mask_capped,
        mask_of_another_row,
        router_with_a_capacity,
        look_ahead,
        last_column,
        gate_that_starts_closed,
        branch_on_the_padding,
        in_a_loop,
    ],
    ids=lambda layer: layer.__name__,
)
def test_the_error_names_the_line(layer):
    batch = h.batch_of()
    with pytest.raises(
        h.ERRORS, match=rf"depends on its padding.*test_dependence.py:\d+ \({layer.__name__}"
    ):
        jax.block_until_ready(
            h.packed_step(h.around(layer))(h.weights_of(), batch, h.layout_of(batch))
        )


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_the_error_comes_in_any_kind_of_call(transform):
    batch = h.batch_of()
    call = transform(jaxpack.packed(h.around(mean_with_no_mask), h.layout_of(batch), argnums=1))
    with pytest.raises(h.ERRORS, match=f":{inspect.getsourcelines(mean_with_no_mask)[1] + 1} "):
        jax.block_until_ready(call(h.weights_of(), batch))


def test_with_no_padding_there_is_nothing_to_depend_on():
    batch = h.batch_of() | {"mask": np.ones((h.ROWS, h.LENGTH), np.int32)}
    h.assert_same(h.around(batch_statistics), [batch], plan=lambda b: jaxpack.plan(b["mask"]))


def test_the_gradient_of_a_mask_depends_on_the_padding():
    batch = h.batch_of()

    def loss(mask, ids):
        return h.masked_mean(
            h.weights_of(), {"mask": mask}, h.embedded(h.weights_of(), {"ids": ids})
        )

    packed = jaxpack.packed(loss, h.layout_of(batch), argnums=(0, 1))
    given = jnp.float32(batch["mask"]), batch["ids"]
    h.assert_close(packed(*given), loss(*given))
    with pytest.raises(ValueError, match="depends on its padding"):
        jax.grad(packed)(*given)


def test_a_custom_gradient_that_reads_the_padding_is_an_error():
    @jax.custom_vjp
    def penalised(x):
        return x

    penalised.defvjp(lambda x: (x, x), lambda x, g: (g + 0.01 * x,))
    batch = h.batch_of()
    loss = jaxpack.packed(h.around(lambda w, b, x: penalised(x)), h.layout_of(batch), argnums=1)
    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jax.block_until_ready(jax.grad(loss)(h.weights_of(), batch))


def test_a_result_that_is_not_on_the_grid_keeps_its_padding():
    def shifted(w, batch):
        return h.embedded(w, batch)[:, :-1]

    given = h.weights_of(), h.batch_of()
    with pytest.warns(UserWarning, match="a result that is not on the grid holds its padding"):
        h.assert_close(
            jaxpack.packed(shifted, h.layout_of(given[1]), argnums=1)(*given), shifted(*given)
        )


def test_what_the_padding_holds_does_not_matter():
    batch = h.batch_of("holes")
    x = jnp.where(on_tokens(batch), h.embedded(h.weights_of(), batch), jnp.nan)

    def loss(w, x, mask):
        return jnp.where(mask[..., None], jnp.log((x @ w) ** 2), 0).sum()

    packed = jaxpack.packed(loss, h.layout_of(batch), argnums=(1, 2))
    w = h.weights_of()["a"]
    expected = jax.value_and_grad(loss)(w, jnp.nan_to_num(x, nan=1), batch["mask"])
    h.assert_close(jax.value_and_grad(packed)(w, x, batch["mask"]), expected, 1e-4)


def test_a_layout_that_has_lost_tokens_gives_the_error_of_plan():
    batch = h.batch_of()
    layout = jaxpack.plan(batch["mask"], capacity=12, check=False)
    with pytest.raises(ValueError, match=r"needs 20 slots \(20 tokens\), but capacity is 12"):
        jaxpack.packed(h.language_model, layout, argnums=1)(h.weights_of(), batch)


MOVED = {
    "rows sorted": lambda batch, x: x[jnp.argsort(batch["mask"].sum(1))],
    "rows rolled": lambda batch, x: jnp.roll(x, 1, 0),
    "tokens flipped": lambda batch, x: x[:, ::-1],
    "tokens picked": lambda batch, x: x[:, np.arange(h.LENGTH) * 3 % h.LENGTH],
    "tokens sorted": lambda batch, x: jnp.sort(x, 1),
}


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("name", MOVED)
def test_a_result_whose_tokens_have_moved_loses_none_to_the_mask(name):
    def moved(w, batch):
        return MOVED[name](batch, h.embedded(w, batch) * on_tokens(batch))

    given = h.weights_of(), h.batch_of()
    h.assert_close(jaxpack.packed(moved, h.layout_of(given[1]), argnums=1)(*given), moved(*given))


@pytest.mark.parametrize("after", [jnp.sort, lambda x: jnp.roll(x, 1, 1), jnp.linalg.inv])
def test_a_matrix_of_rows_by_rows_is_not_taken_for_a_square_grid(after):
    batch = {name: x[:, : h.ROWS] for name, x in h.batch_of().items()}

    def similarities(w, batch):
        pooled = (h.embedded(w, batch) * on_tokens(batch)).sum(1)
        return after(pooled @ pooled.T + jnp.eye(h.ROWS))

    packed = jaxpack.packed(similarities, jaxpack.plan(batch["mask"]), argnums=1)
    h.assert_close(packed(h.weights_of(), batch), similarities(h.weights_of(), batch))


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_rule_that_lets_gradients_through_a_mask_is_an_error(kind):
    masked = kind(lambda x, mask: x * mask)
    if kind is jax.custom_vjp:
        masked.defvjp(lambda x, mask: (x * mask, None), lambda _, g: (g, None))
    else:
        masked.defjvp(lambda given, tangents: (masked(*given), tangents[0]))
    batch = h.batch_of()

    def loss(w, batch):
        return masked(h.embedded(w, batch), on_tokens(batch)).sum()

    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jax.block_until_ready(h.packed_step(loss)(h.weights_of(), batch, h.layout_of(batch)))
