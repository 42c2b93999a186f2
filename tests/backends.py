"""One way to run a program, `program(lib, *arrays)`, on every backend: NumPy in, NumPy out."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests import reference
from tests.absent import ABSENT
from tests.stand_ins import STAND_IN

if "torch" not in ABSENT:
    import torch

    import torch_bridge


def _each(function, tree, kind):
    return jax.tree.map(lambda x: function(x) if isinstance(x, kind) else x, tree)


class Backend:
    is_traced = False

    def __init__(self, name):
        self.name = name

    def sized(self, capacity):
        """The keyword that a traced mask needs, and that the torch drop-ins do not take."""
        return {"capacity": int(capacity)} if self.is_traced else {}

    def call(self, function, *args, **kwargs):
        """Run one function. NumPy arrays among the arguments become the backend's arrays."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

        def program(lib, arrays):
            args, kwargs = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            return getattr(lib, function)(*args, **kwargs)

        return self.run(program, arrays)

    @contextlib.contextmanager
    def raises(self, match):
        """Every backend must raise a `ValueError`, or the type of a `(type, match)` pair."""
        kind, match = match if isinstance(match, tuple) else (ValueError, match)
        at_run_time = (jax.errors.JaxRuntimeError,) if self.is_traced else ()
        with pytest.raises((kind, *at_run_time), match=match) as caught:
            yield
        # A fault in traced values arrives inside JAX's error, which names the original.
        assert caught.type is kind or f"{kind.__name__}: " in str(caught.value)


class Reference(Backend):
    def run(self, program, *arrays):
        return program(reference, *arrays)

    def gradients(self, program, floats, others, d_out):
        """Central differences in float64."""
        floats = [x.astype(np.float64) for x in floats]
        found = [np.zeros(x.shape, np.float32) for x in floats]
        for x, gradient in zip(floats, found, strict=True):
            for at in np.ndindex(x.shape):
                middle = x[at]
                sides = []
                for step in (1e-6, -1e-6):
                    x[at] = middle + step
                    sides.append((self.run(program, *floats, *others) * d_out).sum())
                x[at] = middle
                gradient[at] = (sides[0] - sides[1]) / 2e-6
        return found


class Jax(Backend):
    def __init__(self, name, is_traced):
        self.name = name
        self.is_traced = is_traced

    def _apply(self, function, *arrays):
        result = (jax.jit(function) if self.is_traced else function)(
            *_each(jnp.asarray, arrays, np.ndarray)
        )
        return _each(np.asarray, result, jax.Array)

    def run(self, program, *arrays):
        return self._apply(functools.partial(program, jaxpack), *arrays)

    def gradients(self, program, floats, others, d_out):
        def pull(floats, others, d_out):
            return jax.vjp(lambda x: program(jaxpack, *x, *others), floats)[1](d_out)[0]

        return self._apply(pull, list(floats), others, d_out)


class Torch(Backend):
    def __init__(self, name, device="cpu", route="numpy"):
        self.name = name
        self.device = device
        self.route = route

    def _tensors(self, tree):
        return _each(lambda x: torch.tensor(x).to(self.device), tree, np.ndarray)

    def _apply(self, program, *tensors):
        with torch_bridge.planning(self.route):
            return program(torch_bridge, *tensors)

    def _arrays(self, tree):
        def to_numpy(x):
            assert x.device.type == self.device
            return x.detach().cpu().numpy()

        return _each(to_numpy, tree, torch.Tensor)

    def run(self, program, *arrays):
        return self._arrays(self._apply(program, *self._tensors(arrays)))

    def gradients(self, program, floats, others, d_out):
        floats = [x.requires_grad_() for x in self._tensors(floats)]
        out = self._apply(program, *(x.clone() for x in floats), *self._tensors(others))
        return self._arrays(list(torch.autograd.grad(out, floats, self._tensors(d_out))))


class Wrapped(Torch):
    is_traced = True

    def _apply(self, program, *tensors):
        wide = (torch.int64, torch.uint64, torch.float64, torch.complex128)
        x64 = any(torch.is_tensor(x) and x.dtype in wide for x in jax.tree.leaves(tensors))
        return torch_bridge.wrap(functools.partial(program, jaxpack), x64=x64)(*tensors)


class StandIn(Torch):
    """Fails if a float tensor leaves the device. The stand-in itself refuses slow operators."""

    def _apply(self, program, *tensors):
        from tests.stand_ins.device import activations_stay

        with activations_stay():
            return super()._apply(program, *tensors)


def _both_routes(kind, device):
    name = "torch" if device == "cpu" else f"torch-{device}"
    return [kind(name, device), kind(f"{name}-jit", device, "jit")]


def _in_torch():
    if "torch" in ABSENT:
        return
    yield from _both_routes(Torch, "cpu")
    yield Wrapped("wrap")
    if torch.cuda.is_available():
        yield from _both_routes(Torch, "cuda")
    if hasattr(torch, "npu") and torch.npu.is_available():
        yield from _both_routes(Torch, "npu")


REFERENCE = Reference("reference")
if STAND_IN:
    PRODUCT = _both_routes(StandIn, STAND_IN)
else:
    PRODUCT = [Jax("eager", is_traced=False), Jax("jit", is_traced=True), *_in_torch()]


def _over(backends):
    return pytest.mark.parametrize("backend", backends, ids=lambda backend: backend.name)


every_backend = _over([REFERENCE, *PRODUCT])
product_backends = _over(PRODUCT)


def ints(values):
    return np.array(values, np.int32)


def floats(values):
    return np.array(values, np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_matches_along_a_direction(backend, program, floats, *others, reference=None):
    """Values, and each gradient along one random direction, for inputs too large to check whole."""
    reference = reference or program
    wide = [x.astype(np.float64) for x in floats]
    expected = REFERENCE.run(reference, *wide, *others)
    np.testing.assert_allclose(backend.run(program, *floats, *others), expected, atol=1e-5)
    d_out = normal(9, *expected.shape)
    for at, gradient in enumerate(backend.gradients(program, floats, others, d_out)):
        step = 1e-6 * normal(10 + at, *gradient.shape).astype(np.float64)
        moved = REFERENCE.run(reference, *wide[:at], wide[at] + step, *wide[at + 1 :], *others)
        change = ((moved - expected) * d_out).sum()
        np.testing.assert_allclose((gradient * step).sum(), change, rtol=1e-3, atol=1e-9)


def assert_gradients_match(backend, program, floats, *others):
    d_out = normal(9, *REFERENCE.run(program, *floats, *others).shape)
    expected = REFERENCE.gradients(program, floats, others, d_out)
    for got, wanted in zip(
        backend.gradients(program, floats, others, d_out), expected, strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
