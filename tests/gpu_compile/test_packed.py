"""A training step under `packed`, compiled for H100s. The capacity is a quarter of the grid."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest

import jaxpack
from tests.gpu_compile import h100

pytestmark = h100.needs_plugin

ROWS = 8
LENGTH = 16384
CAPACITY = ROWS * LENGTH // 4
HEADS = 8
WIDTH = 1024
WEIGHTS = {
    "embed": (1000, WIDTH),
    "qkv": (WIDTH, 3 * WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def plain_attention(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None], is_causal=True)


def cudnn_attention(q, k, v, mask):
    lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), mask.sum(1))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn", **lengths)


def loss(attend, w, ids):
    mask = ids != 0
    x = w["embed"][ids]
    qkv = jnp.split((x @ w["qkv"]).reshape(ROWS, LENGTH, 3 * HEADS, -1), 3, axis=2)
    x += attend(*qkv, mask).reshape(x.shape)
    x += jax.nn.gelu(x @ w["up"]) @ w["down"]
    return jnp.square(x.astype(jnp.float32)).sum(-1).mean(where=mask)


def arguments(cards):
    w = {name: h100.array(shape, jnp.bfloat16, cards=cards) for name, shape in WEIGHTS.items()}
    return w, h100.array((ROWS, LENGTH), jnp.int32, "data", cards=cards)


@functools.cache
def padded_step(attend, cards):
    return h100.compiled(jax.value_and_grad(functools.partial(loss, attend)), *arguments(cards))


@functools.cache
def packed_step(attend, cards):
    def step(w, ids):
        layout = jaxpack.plan(ids != 0, capacity=CAPACITY)
        packed = jaxpack.packed(functools.partial(loss, attend), layout, argnums=1)
        return jax.value_and_grad(packed)(w, ids)

    return h100.compiled(step, *arguments(cards))


@h100.on_one_and_four
def test_no_array_holds_the_pairs_of_a_row_and_the_layers_get_a_share_of_the_buffer(cards):
    program = packed_step(plain_attention, cards)
    assert program.largest() < LENGTH * LENGTH
    tokens = {math.prod(x) // (4 * WIDTH) for x in program.shapes() if 4 * WIDTH in x}
    assert max(tokens) == CAPACITY // cards


@pytest.mark.parametrize(("cards", "share"), [(1, 0.5), (4, 0.7)])
def test_it_needs_less_memory_than_the_padded_step_with_cudnn(cards, share):
    """One card's rows may hold all the tokens, so attention's arrays do not shrink with four."""
    padded = padded_step(cudnn_attention, cards)
    assert padded.kernels == {"cudnn"}
    assert packed_step(plain_attention, cards).scratch < share * padded.scratch


def test_four_cards_gather_no_activations():
    assert 0 < packed_step(plain_attention, 4).largest("all-gather") <= ROWS * LENGTH


@h100.on_one_and_four
def test_the_checks_are_compiled_into_the_step(cards):
    assert any("python_gpu_callback" in x for x in packed_step(plain_attention, cards).calls)
