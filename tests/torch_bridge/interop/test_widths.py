"""`wrap(..., x64=)`."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

from torch_bridge import wrap

X, LABELS = torch.ones(2, 3), torch.tensor([2, 0])


def noisy(x, labels):
    return x * jax.random.normal(jax.random.key(0), (3,))[None] + jax.nn.one_hot(labels, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_false_gives_what_jax_gives(dtype, is_on, is_compiled):
    expected, pull = jax.vjp(lambda x: noisy(x, LABELS.numpy()), jnp.ones((2, 3)))
    x, narrow = (
        X.to(dtype).clone().requires_grad_(),
        pickle.loads(pickle.dumps(wrap(noisy, x64=False))),
    )
    torch.compiler.reset()
    call = torch.compile(lambda *xs: narrow(*xs), backend="aot_eager") if is_compiled else narrow
    with jax.enable_x64(is_on):
        got = call(x, LABELS)
        got.sum().backward()
    torch.testing.assert_close(got, torch.tensor(expected.tolist()))
    torch.testing.assert_close(
        x.grad, torch.tensor(pull(jnp.ones((2, 3)))[0].tolist(), dtype=dtype)
    )


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**31, torch.int64), (-(2**31) - 1, torch.int64), (2**63, torch.uint64)]
)
def test_false_refuses_an_integer_that_would_change(value, dtype):
    with pytest.raises(ValueError, match=f"holds {value}, which .*int32 cannot hold"):
        wrap(jnp.copy, x64=False)(torch.tensor([1, value], dtype=dtype))


def test_true_is_wide_for_any_arguments():
    with warnings.catch_warnings(action="error"):
        assert wrap(noisy, x64=True)(X, LABELS.int()).dtype == torch.float64
    with pytest.raises(TypeError, match="x64 must be"):
        wrap(noisy, x64="no")


def test_the_default_warns_once_where_it_widens_floats():
    function = wrap(noisy)
    with pytest.warns(UserWarning, match="x64=False") as caught:
        assert function(X, LABELS).dtype == function(X, labels=LABELS).dtype == torch.float64
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        wrap(noisy)(X.double(), LABELS)
        wrap(lambda x, labels: x[labels])(X, LABELS)
