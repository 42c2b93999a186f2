"""NNX modules as arguments, whose state a call changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpack
from tests.jaxpack.transform import harness as h


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(h.VOCABULARY, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, 8, dropout_rate=0.2, decode=False, deterministic=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.same_dropout = self.dropout

    def __call__(self, ids, mask):
        x = self.embed(ids)
        x = self.dropout(x + self.attention(x, mask=nnx.make_attention_mask(mask, mask)))
        return self.embed.attend(self.same_dropout(self.norm(x, mask=mask[..., None] != 0)))


def loss_fn(model, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(*batch.values()), batch["ids"])
    return losses.mean(where=batch["mask"] != 0)


def state_of(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jitted", "eager"])
@pytest.mark.parametrize("is_inside", [False, True], ids=["grad outside", "update inside"])
def test_training_follows_the_padded_run(jit, is_inside):
    def update(model, optimizer, batch, loss=loss_fn):
        value, gradients = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, gradients)
        return value

    def packed_update(model, optimizer, batch):
        layout = h.layout_of(batch)
        if is_inside:
            return jaxpack.packed(update, layout, argnums=2)(model, optimizer, batch)
        return update(model, optimizer, batch, jaxpack.packed(loss_fn, layout, argnums=1))

    runs = []
    for step in (jit(packed_update), nnx.jit(update)):
        model = Model()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        losses = [step(model, optimizer, h.batch_of(name)) for name in ("right", "right", "holes")]
        runs.append((losses, state_of(model)))
    h.assert_close(*runs)


def test_a_variable_that_the_call_adds_is_handed_back():
    def sowing(model, batch):
        value = loss_fn(model, batch)
        model.sow(nnx.Intermediate, "loss", value)
        return value

    model = Model()
    batch = h.batch_of()
    value = jaxpack.packed(sowing, h.layout_of(batch), argnums=1)(model, batch)
    assert jnp.array_equal(model.loss[0], value)


@pytest.mark.parametrize("callable_of", [lambda model: model, lambda model: model.__call__])
def test_the_module_itself_may_be_the_function(callable_of):
    batch = h.batch_of()
    ours, theirs = Model(), Model()
    got = jaxpack.packed(callable_of(ours), h.layout_of(batch), argnums=(0, 1))(*batch.values())
    expected = theirs(*batch.values()) * h.on_tokens(batch)
    h.assert_close((got, state_of(ours)), (expected, state_of(theirs)))


def test_explain_changes_no_module():
    model = Model()
    before = state_of(model)
    batch = h.batch_of()
    jaxpack.explain(loss_fn, h.layout_of(batch), argnums=1)(model, batch)
    h.assert_close(state_of(model), before, 0)


def test_a_module_that_holds_numpy_weights():
    class Model(nnx.Module):
        def __init__(self):
            self.weights = nnx.Dict(
                {k: nnx.Param(np.asarray(x)) for k, x in h.weights_of().items()}
            )

        def __call__(self, batch):
            return h.language_model({k: x.get_value() for k, x in self.weights.items()}, batch)

    batch = h.batch_of()
    packed = jaxpack.packed(Model(), h.layout_of(batch), argnums=0)
    h.assert_close(packed(batch), h.language_model(h.weights_of(), batch))


@pytest.mark.heavy
def test_a_module_may_change_its_variables_in_a_per_token_block():
    class Experts(nnx.Module):
        def __init__(self, kernel):
            self.kernel = nnx.Param(kernel)

        @functools.partial(jaxpack.per_token, argnums=1)
        def __call__(self, x):
            self.sow(nnx.Intermediate, "load", x.mean())
            return jnp.sort(x @ self.kernel[...])

    def layer(w, batch, x):
        found = (module := Experts(w["q"]))(x)
        assert len(module.load) == 1
        return found

    h.assert_same(h.around(layer), [h.batch_of()])
    assert not h.left_padded(h.around(layer))
