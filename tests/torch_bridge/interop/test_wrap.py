"""`wrap` under torch's transformations, its compiler and pickle."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from torch_bridge import to_jax, wrap

X = torch.randn(3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@functools.partial(wrap, x64=True)
def decorated(x, index):
    return {"y": jnp.sin(x)[index] * x.sum(), "count": index.sum()}


def in_jax(x):
    return decorated(x, torch.tensor([1, 0, 1]))["y"]


def in_torch(x):
    return x.sin()[[1, 0, 1]] * x.sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_forward_mode(dtype):
    x = X.to(dtype).clone().requires_grad_()
    assert torch.autograd.gradcheck(in_jax, x, check_forward_ad=True)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum())),
    ],
)
def test_torch_func(transform):
    torch.testing.assert_close(transform(in_jax)(X), transform(in_torch)(X))


def test_forward_mode_leaves_a_constant_alone():
    power = wrap(jnp.power)
    x = torch.tensor([-1.0, -2.0])
    got = torch.func.jacfwd(lambda x: power(x, torch.tensor(2.0)))(x)
    torch.testing.assert_close(got, torch.diag(2 * x))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_random_key_is_an_argument_like_a_tensor(make):
    def noisy(x, key):
        return x * jax.random.normal(key, x.shape, jnp.float32)

    function = wrap(noisy)
    x = torch.ones(3, requires_grad=True)
    for seed in (0, 1):
        (gradient,) = torch.autograd.grad(function(x, make(seed)).sum(), x)
        assert gradient.tolist() == pytest.approx(noisy(jnp.ones(3), make(seed)).tolist())
    torch.compiler.reset()
    compiled = torch.compile(lambda x, key: function(x, key) * 2, backend="aot_eager")
    for key in map(make, (0, 1)):
        torch.testing.assert_close(compiled(x, key), function(x, key) * 2)


def test_any_other_array_is_refused():
    with pytest.raises(TypeError, match="takes tensors"):
        wrap(jnp.add)(X, jnp.ones(2))


def test_what_a_tokenizer_returns():
    batch = pytest.importorskip("transformers").BatchEncoding({"ids": torch.tensor([1, 2])})
    assert wrap(lambda batch: batch["ids"] * 2)(batch).tolist() == [2, 4]
    assert isinstance(to_jax(batch)["ids"], jax.Array)


def test_it_pickles_and_copies():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    sine = wrap(jnp.sin, x64=True)
    for again in (pickle.loads(pickle.dumps(sine)), copy.deepcopy(sine)):
        torch.testing.assert_close(again(X), X.sin())


def test_it_binds_as_a_method():
    class Scaler:
        factor = 3

        @wrap
        def scale(self, x):
            return x * self.factor

    assert Scaler().scale(torch.ones(1)).item() == 3


def test_a_new_number_or_shape_at_each_call_is_warned_of(monkeypatch):
    monkeypatch.setattr("jaxpack._core.runtime.compiling.MANY_COMPILATIONS", 3)
    with pytest.warns(UserWarning, match=r"torch.tensor\(number\)"):
        list(map(wrap(jnp.multiply, x64=True), [X] * 3, [0.1, 0.2, 0.3]))
    with pytest.warns(UserWarning, match="few fixed sizes"):
        list(map(wrap(jnp.sin, x64=True), [X[:1], X[:2], X]))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="whole graphs are supported from 2.13")
class TestDynamicShapes:
    def run(self, function, expected):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        wrapped = wrap(function)
        compiled = torch.compile(
            lambda x: wrapped(x.cos()), backend=counter, fullgraph=True, dynamic=True
        )
        for rows in (4, 5, 7):
            x = torch.randn(rows, 3, requires_grad=True)
            results = compiled(x), expected(x.cos())
            torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))
        return counter.frame_count

    def test_one_graph_serves_every_size(self):
        assert self.run(lambda x: jnp.tile(x, 2).ravel(), lambda x: x.tile(2).ravel()) == 1

    def test_a_function_that_needs_real_sizes_gets_a_graph_for_each(self):
        assert self.run(lambda x: jnp.stack(list(x)), torch.clone) == 3

    def test_so_does_one_that_branches_on_a_remainder(self):
        def cut(x):
            return x if x.shape[0] % 4 == 0 else x[1:]

        assert self.run(cut, cut) == 3

    def test_a_shape_that_branches_on_one_exact_size_is_refused(self):
        with pytest.raises(RuntimeError, match="dynamic=False"):
            self.run(lambda x: x[:1] if x.shape[0] == 4 else x, lambda x: x[:1])
