"""Attention to a sequence on another grid, which may have a layout of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.test_fusing import as_cudnn, on_any_kernel, only

SOURCE_LENGTH = 70
SOURCE_MASKS = {
    "right": np.arange(SOURCE_LENGTH) < np.c_[[70, 3, 20, 9]],
    "holes": np.random.default_rng(0).random((h.ROWS, SOURCE_LENGTH)) < 0.3,
}


def sources_of(padding="right"):
    mask = np.int32(SOURCE_MASKS[padding])
    return {"ids": np.random.default_rng(1).integers(0, 13, mask.shape, np.int32), "mask": mask}


def source_layout(sources):
    return jaxpack.plan(sources["mask"], capacity=110)


def is_real(batch):
    return batch["mask"][:, None, None] != 0


def attend(w, x, memory, hide):
    q, _, _ = h.heads_of(w, x)
    _, k, v = h.heads_of(w, memory)
    weights = jax.nn.softmax(hide(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2))
    return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ w["o"]


def translation(w, sources, targets):
    memory = h.embedded(w, sources)
    memory = h.attention(w, memory, lambda s: jnp.where(is_real(sources), s, -1e9))
    seen = is_real(sources) & is_real(targets).mT
    x = h.embedded(w, targets)
    for _ in range(2):
        x = h.causal_attention(w, targets, x)
        x = jnp.tanh(attend(w, x, memory, lambda s: jnp.where(seen, s, -1e9)))
    return h.next_token_loss(w, targets, x)


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.outvars[0].aval.shape
        for inner in jaxprs_in_params(equation.params):
            yield from products(inner)


def to_sources(w, batch, x):
    """With an added mask, and a learned bias for each pair."""
    sources = sources_of("holes")
    bias = w["relative"][(jnp.arange(h.LENGTH)[:, None] - jnp.arange(SOURCE_LENGTH)[None]) % 9]
    bias = bias.transpose(2, 0, 1)[None] + jnp.where(is_real(sources), 0, -1e9)
    return attend(w, x, h.embedded(w, sources), lambda s: s + bias)


@pytest.mark.heavy
def test_one_layout_packs_the_queries():
    h.assert_same(h.around(to_sources), map(h.batch_of, h.MASKS))
    packed = jaxpack.packed(h.around(to_sources), h.layout_of(h.batch_of()), argnums=1)
    shapes = products(jax.make_jaxpr(packed)(h.weights_of(), h.batch_of()).jaxpr)
    assert not [x for x in shapes if h.LENGTH in x]


@pytest.mark.slow
def test_it_runs_on_a_fused_kernel():
    def layer(w, batch, x):
        sources = sources_of()
        return attend(w, x, h.embedded(w, sources), lambda s: jnp.where(is_real(sources), s, -1e9))

    with on_any_kernel(as_cudnn), only("kernel"):
        h.assert_same(h.around(layer), map(h.batch_of, h.MASKS))


@pytest.mark.heavy
def test_keys_that_come_from_the_padding_must_be_hidden():
    def loss(w, batch):
        x = h.embedded(w, batch)
        out = attend(w, x, x[:, ::2], lambda s: jnp.where(batch["seen"][..., ::2], s, -1e9))
        return h.masked_mean(w, batch, out)

    batch = h.batch_of()
    packed = jaxpack.packed(loss, h.layout_of(batch), argnums=1)
    given = h.weights_of(), batch | {"seen": is_real(batch)}
    h.assert_close(packed(*given), jax.jit(loss)(*given))
    with pytest.raises(ValueError, match="depends on its padding"):
        packed(h.weights_of(), batch | {"seen": np.ones_like(is_real(batch))})


@pytest.mark.slow
def test_a_source_that_is_not_masked_is_an_error_that_names_the_line():
    def loss(w, sources, targets):
        x = attend(w, h.embedded(w, targets), h.embedded(w, sources), lambda s: s)
        return h.masked_mean(w, targets, x)

    sources, targets = sources_of(), h.batch_of()
    inner = jaxpack.packed(loss, h.layout_of(targets), argnums=2)
    both = jaxpack.packed(inner, source_layout(sources), argnums=1)
    with pytest.raises(h.ERRORS, match=r"padding.*test_cross_attention.py:\d+ \(attend\)"):
        both(h.weights_of(), sources, targets)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["targets inside", "sources inside"])
def test_two_layouts_pack_both_towers(order):
    def step(w, sources, targets):
        loss = translation
        for layout, argnums in [(h.layout_of(targets), 2), (source_layout(sources), 1)][::order]:
            loss = jaxpack.packed(loss, layout, argnums=argnums)
        return jax.value_and_grad(loss)(w, sources, targets)

    w = h.weights_of()
    packed, padded = jax.jit(step), jax.jit(jax.value_and_grad(translation))
    for padding in SOURCE_MASKS:
        given = w, sources_of(padding), h.batch_of(padding)
        h.assert_close(packed(*given), padded(*given))
    shapes = products(packed.trace(*given).jaxpr.jaxpr)
    assert not {x for x in shapes if {h.LENGTH, SOURCE_LENGTH} & {*x}}
