"""Each kernel that `segment_attention` has on CUDA, compiled for H100s."""

import functools

import jax.numpy as jnp
import pytest

import jaxpack
from jaxpack._core.shared_layout import Branches
from tests.gpu_compile import h100
from tests.jaxpack.jax.attention.interpreter import with_gradients

pytestmark = h100.needs_plugin

TOKENS = 16384
HEADS = 8
DIM = 128
ENTRIES_OF_Q = TOKENS * HEADS * DIM
COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
# In multiples of the bytes of one card's q. One head's scores alone would take 32.
MOST_SCRATCH = {"cudnn": 6, "pallas": 0.5, "xla": 6}


def row_on_each(cards, dtype=jnp.bfloat16, dim=DIM):
    """The ids, q, k and v, with grouped heads."""
    array = functools.partial(h100.array, cards=cards)
    q, k = (array((cards, TOKENS, heads, dim), dtype, "data") for heads in (HEADS, 2))
    return array((cards, TOKENS), jnp.int32, "data"), q, k, k


@h100.on_one_and_four
@pytest.mark.parametrize("name", MOST_SCRATCH)
def test_both_passes_call_the_kernel_in_linear_memory_and_cards_do_not_talk(name, cards):
    ids, q, k, v = row_on_each(cards)
    attend = functools.partial(jaxpack.segment_attention, causal=True, implementation=name)
    forward = h100.compiled(attend, q, k, v, ids)
    both = h100.compiled(with_gradients(name, causal=True), ids, q, k, v, q)
    for program in (forward, both):
        assert program.kernels == {name} - {"xla"}
        assert program.largest() == ENTRIES_OF_Q
        assert program.scratch < MOST_SCRATCH[name] * 2 * ENTRIES_OF_Q
        assert not program.shapes(COLLECTIVES)
    if name == "cudnn":
        assert forward.calls.keys() == {"__cudnn$fmhaSoftmax"}
        assert both.calls["__cudnn$fmhaSoftmaxBackward"] == forward.calls["__cudnn$fmhaSoftmax"]
        assert both.calls["__cudnn$fmhaSoftmax"] == forward.calls["__cudnn$fmhaSoftmax"]
    if name == "pallas":
        assert (forward.calls.total(), both.calls.total()) == (1, 3)


@pytest.mark.parametrize(
    ("dtype", "dim", "options", "kernel"),
    [
        (jnp.float16, 256, {"causal": True, "window": (1023, 0)}, "cudnn"),
        (jnp.float32, 128, {"causal": True}, "pallas"),
        (jnp.bfloat16, 256, {"window": (64, 64)}, "pallas"),
    ],
    ids=["a window", "float32", "a window on both sides"],
)
def test_the_default_compiles_at_the_widest_heads(dtype, dim, options, kernel):
    ids, q, k, v = row_on_each(1, dtype, dim)
    assert h100.compiled(with_gradients(None, **options), ids, q, k, v, q).kernels == {kernel}


def test_shared_prefixes_compile_in_triton():
    ids, q, k, v = row_on_each(1)
    program = h100.compiled(with_gradients(None, causal=True), Branches(ids, ids, ids), q, k, v, q)
    assert program.kernels == {"pallas"}


def test_one_row_on_four_cards_trades_its_tokens_for_heads():
    ids = h100.array((TOKENS,), jnp.int32, "data", cards=4)
    q = h100.array((TOKENS, HEADS, DIM), jnp.bfloat16, "data", cards=4)
    program = h100.compiled(with_gradients(None, causal=True), ids, q, q, q, q)
    assert program.kernels == {"cudnn"}
    assert program.shapes("all-to-all")
    assert program.largest("all-gather") <= TOKENS
    assert program.largest() == ENTRIES_OF_Q // 4
