"""`wrap` gives the function's own numbers, and no 64-bit value is narrowed in silence."""

import contextlib
import pickle

import jax
import jax.numpy as jnp
import pytest
import torch

from torch_bridge import to_jax, wrap

X = torch.ones(2, 3)
LABELS = torch.tensor([2, 0])
CONTEXTS = {
    "none": contextlib.nullcontext,
    "64 bits": lambda: jax.enable_x64(True),
    "another generator": lambda: jax.default_prng_impl("rbg"),
    "older random bits": lambda: jax.threefry_partitionable(False),
}


def noisy(x, labels):
    return x * jax.random.normal(jax.random.key(0), (3,))[None] + jax.nn.one_hot(labels, 3)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda *xs: function(*xs), backend="aot_eager")


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_both_passes_give_what_jax_gives_where_the_call_was_made(context, is_compiled):
    x = X.clone().requires_grad_()
    function = pickle.loads(pickle.dumps(wrap(noisy)))
    function(x, LABELS)
    with CONTEXTS[context]():
        expected, pull = jax.vjp(lambda x: noisy(x, LABELS.numpy()), jnp.asarray(X.numpy()))
        (gradient,) = pull(jnp.ones_like(expected))
        got = (compiled(function) if is_compiled else function)(x, LABELS)
    got.sum().backward()
    torch.testing.assert_close(got, torch.from_dlpack(expected))
    torch.testing.assert_close(x.grad, torch.from_dlpack(gradient))


def test_the_backward_pass_keeps_the_matmul_precision():
    def reveal(x):
        return x * (2.0 if jax.default_matmul_precision.value == "bfloat16" else 1.0)

    x = torch.ones((), requires_grad=True)
    with jax.default_matmul_precision("bfloat16"):
        y = wrap(reveal)(x)
    assert torch.autograd.grad(y, x) == (2,)


def test_a_compiled_call_under_other_settings_is_refused():
    function = compiled(wrap(noisy))
    function(X, LABELS)
    with CONTEXTS["another generator"](), pytest.raises(RuntimeError, match="compiled under"):
        function(X, LABELS)


@pytest.mark.parametrize(
    ("value", "dtype", "match"),
    [
        (2**31, torch.int64, "holds 2147483648, which torch.int32 cannot"),
        (-(2**31) - 1, torch.int64, "holds -2147483649, which torch.int32 cannot"),
        (2**63, torch.uint64, f"holds {2**63}, which torch.uint32 cannot"),
        (0.1, torch.float64, "is torch.float64, which JAX would round"),
        (0.1j, torch.complex128, "is torch.complex128, which JAX would round"),
    ],
)
def test_a_value_that_needs_64_bits_is_exact_or_refused(value, dtype, match):
    x = torch.tensor([1, value], dtype=dtype)
    copy = wrap(jnp.copy)
    for call in (copy, lambda x: copy(a=x), compiled(copy), to_jax):
        with pytest.raises(ValueError, match=f"{match}.*x64"):
            call(x)
    assert wrap(jnp.copy, x64=True)(x).tolist() == x.tolist()
    with jax.enable_x64(True):
        assert copy(x).tolist() == jnp.copy(to_jax(x)).tolist() == x.tolist()


def test_true_is_wide_for_any_arguments():
    assert wrap(noisy, x64=True)(X, LABELS.int()).dtype == torch.float64


@pytest.mark.parametrize("x64", [None, "no"])
def test_x64_is_true_or_false(x64):
    with pytest.raises(TypeError, match="x64 must be True or False"):
        wrap(noisy, x64=x64)
