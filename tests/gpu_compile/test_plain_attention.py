"""A transformer with plain attention gets a fused kernel from `packed`, compiled for H100s."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxpack
from tests.gpu_compile import h100, test_packed
from tests.gpu_compile.test_packed import CAPACITY, LENGTH, ROWS, cudnn_attention, plain_attention

pytestmark = h100.needs_plugin

LAYERS = 4
WIDTH = 1024
HEADS = 8
KEY_HEADS = 2
DIM = 128
LAYER = {
    "qkv": (WIDTH, (HEADS + 2 * KEY_HEADS) * DIM),
    "out": (HEADS * DIM, WIDTH),
    "up": (WIDTH, 6 * WIDTH),
    "down": (3 * WIDTH, WIDTH),
}


def normed(x):
    return x * jax.lax.rsqrt(jnp.square(jnp.float32(x)).mean(-1, keepdims=True)).astype(x.dtype)


def loss(attend, w, ids):
    mask = ids != 0

    def layer(x, w):
        heads = (normed(x) @ w["qkv"]).reshape(ROWS, LENGTH, -1, DIM)
        qkv = jnp.split(heads, [HEADS, HEADS + KEY_HEADS], axis=2)
        x += attend(*qkv, mask).reshape(ROWS, LENGTH, -1) @ w["out"]
        gate, up = jnp.split(normed(x) @ w["up"], 2, axis=2)
        return x + (jax.nn.silu(gate) * up) @ w["down"], None

    x, _ = jax.lax.scan(jax.checkpoint(layer), w["embed"][ids], w["layers"])
    logits = jnp.float32(normed(x) @ w["embed"].T)[:, :-1]
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1)[..., 0]
    return -picked.mean(where=mask[:, 1:])


def arguments(cards):
    array = functools.partial(h100.array, dtype=jnp.bfloat16, cards=cards)
    layers = {name: array((LAYERS, *shape)) for name, shape in LAYER.items()}
    ids = h100.array((ROWS, LENGTH), jnp.int32, "data", cards=cards)
    return {"embed": array((4096, WIDTH)), "layers": layers}, ids


def packed_step(w, ids):
    layout = jaxpack.plan(ids != 0, capacity=CAPACITY)
    packed = jaxpack.packed(functools.partial(loss, plain_attention), layout, argnums=1)
    return jax.value_and_grad(packed)(w, ids)


def test_a_transformer_takes_half_the_memory_of_its_padded_step_with_cudnn():
    padded_step = jax.value_and_grad(functools.partial(loss, cudnn_attention))
    padded, packed = (h100.compiled(x, *arguments(1)) for x in (padded_step, packed_step))
    assert padded.kernels == {"cudnn"}
    assert packed.calls["__cudnn$fmhaSoftmax"]
    assert packed.calls["__cudnn$fmhaSoftmaxBackward"]
    assert packed.scratch < padded.scratch / 2


@pytest.mark.parametrize(("cards", "kernels"), [(1, {"cudnn", "pallas"}), (4, {"pallas"})])
def test_the_step_holds_the_fused_kernels(cards, kernels):
    """cuDNN has no causal mask for a row that began on another card."""
    assert test_packed.packed_step(plain_attention, cards).kernels == kernels
