"""`to_jax`, `to_torch` and `wrap`."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch

import jaxpack
from tests.compilations import compilations
from torch_bridge import pack, plan, to_jax, to_torch, wrap

BASE = torch.arange(24.0).view(4, 6)
COMPLEX = torch.complex(BASE, -BASE)
TENSORS = {
    "sliced": BASE[1:, 1:4],
    "stepped": BASE[::2, ::2],
    "transposed": BASE.T,
    "expanded": BASE[0].expand(3, 6),
    "misaligned": BASE.flatten()[1:],
    "conjugated": COMPLEX.conj(),
    "negated": COMPLEX.conj().imag,
    "scalar": BASE[1, 1],
    "empty": BASE[:0],
    "with gradient": BASE.clone().requires_grad_(),
    "bfloat16": BASE.bfloat16(),
    "float16": BASE.half(),
    "float64": BASE.double() + 1e-12,
    "bool": BASE > 5,
    "int64": BASE.long(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_values_and_dtypes_survive(name):
    tensor = TENSORS[name]
    with jax.enable_x64(name == "float64"):
        crossed = to_torch(to_jax({"x": [tensor, "text"]}))["x"][0]
    for back in (crossed, wrap(jnp.copy, x64="64" in name)(tensor)):
        torch.testing.assert_close(back, tensor, rtol=0, atol=0)


def test_64_bit_integers_are_exact():
    ids = torch.tensor([[7, 4294967301]])
    with jax.enable_x64(True):
        assert torch.equal(to_torch(to_jax(ids)), ids)
    packed = wrap(lambda ids: jaxpack.pack(ids, jaxpack.plan(ids > 0, capacity=2)), x64=True)(ids)
    assert (packed.tolist(), packed.dtype) == ([7, 4294967301], torch.int64)
    assert not jax.config.jax_enable_x64


def test_memory_is_shared_but_a_wrapped_result_is_the_callers_own():
    tensor = torch.ones(1024)
    assert to_torch(to_jax(tensor)).data_ptr() == tensor.data_ptr()
    constant = jnp.ones(1024)
    function = wrap(lambda x: (x, (y := x * 1), y, constant))
    for result in function(tensor):
        result.add_(1)
        assert result[0] == 2
    assert tensor[0] == 1 and [x[0] for x in function(tensor)] == [1] * 4


def test_a_pinned_tensor_crosses_whatever_accelerator_it_is_pinned_for(monkeypatch):
    pinned = BASE.bfloat16()
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: x.data_ptr() == pinned.data_ptr())
    assert pinned.__dlpack_device__() != BASE.__dlpack_device__()
    assert torch.equal(to_torch(to_jax(pinned)), pinned)
    assert torch.equal(wrap(jnp.copy)(pinned), pinned)


def test_layouts_cross_both_ways():
    mask = BASE % 3 > 0
    expected = pack(BASE, plan(mask, align=3))
    assert torch.equal(pack(BASE, to_torch(jaxpack.plan(mask.numpy(), align=3))), expected)
    assert torch.equal(wrap(jaxpack.pack)(BASE, plan(mask, align=3)), expected)
    with pytest.raises(TypeError, match="layout holds JAX arrays"):
        pack(BASE, jaxpack.plan(mask.numpy()))
    with pytest.raises(TypeError, match="Use torch_bridge"):
        jaxpack.pack(TENSORS["with gradient"], jaxpack.plan(mask.numpy()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype):
    @functools.partial(wrap, x64=True)
    def function(pair, index, *, power):
        return {"y": jnp.sin(pair[0])[index] * pair[1] ** power, "count": index.sum()}

    def outputs(x, y):
        return function((x, y), torch.tensor([2, 0, 2]), power=2)["y"]

    inputs = [
        torch.randn(3, dtype=dtype, generator=torch.Generator().manual_seed(i)) for i in (0, 1)
    ]
    assert torch.autograd.gradcheck(outputs, [x.requires_grad_() for x in inputs])
    assert torch.autograd.gradgradcheck(outputs, inputs)


def test_an_unused_output_or_a_frozen_input():
    x = torch.ones(2, requires_grad=True)
    frozen = torch.full((2,), 3.0)
    wrap(lambda x, y: (x * y, x + y))(x, frozen)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_input_changed_before_the_backward_pass_is_an_error():
    x = torch.ones(2, requires_grad=True).clone()
    y = wrap(jnp.square)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_static_arguments_keep_their_type_and_compile_once():
    scale = wrap(lambda x, factor: x * factor)
    ints = torch.ones(2, dtype=torch.int32)
    with compilations() as seen:
        dtypes = [scale(ints, factor).dtype for factor in (2, 2.0, 2, 2.0)]
    assert (dtypes, len(seen)) == ([torch.int32, torch.float32] * 2, 2)


def test_a_device_that_jax_lacks_is_refused():
    for call in (to_jax, wrap(jnp.sin)):
        with pytest.raises(ValueError, match=r"no backend for a tensor on meta.*allow_host_copy"):
            call(torch.ones(2, device="meta"))
