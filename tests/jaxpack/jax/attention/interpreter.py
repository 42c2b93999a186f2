"""Running the Pallas kernels: on their own hardware if it is here, else in interpret mode."""

import contextlib
import importlib.util
from unittest import mock

import jax
import numpy as np
import pytest

import jaxpack
from jaxpack._jax.attention import choice, fused, mosaic, pallas, splash

HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="this JAX has no Triton backend")


@contextlib.contextmanager
def runnable(name):
    if fused.local_devices(choice.PLATFORMS[name]):
        yield
        return
    # From JAX 0.12.2 on, splash finds Pallas under another name.
    pl = {"splash": splash.splash, "pallas": pallas}[name].pl
    compiled = pl.pallas_call

    def interpreted(*args, **kwargs):
        return compiled(*args, **{**kwargs, "interpret": True})

    jax.clear_caches()
    with (
        mock.patch.object(pl, "pallas_call", interpreted),
        mock.patch.object(mosaic.pl, "pallas_call", interpreted),
        mock.patch.dict(choice.PLATFORMS, {name: "cpu"}),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
    jax.clear_caches()


def inputs(shape, heads=2, key_heads=1, dim=8, value_dim=8, dtype=np.float32):
    """`q, k, v, d_out` for segment ids of `shape`."""
    rng = np.random.default_rng(0)
    tails = (heads, dim), (key_heads, dim), (key_heads, value_dim), (heads, value_dim)
    return [rng.normal(size=(*shape, *tail)).astype(dtype) for tail in tails]


def with_gradients(implementation, **options):
    """`(ids, q, k, v, d_out) -> (out, dq, dk, dv)`"""

    def run(ids, q, k, v, d_out):
        def attend(*qkv):
            return jaxpack.segment_attention(*qkv, ids, implementation=implementation, **options)

        out, pull = jax.vjp(attend, q, k, v)
        return out, *pull(d_out)

    return jax.jit(run)


def assert_close(got, wanted, tolerance=2e-5):
    for name, a, b in zip(("out", "dq", "dk", "dv"), got, wanted, strict=True):
        np.testing.assert_allclose(
            np.asarray(a, np.float32), b, tolerance, tolerance, equal_nan=False, err_msg=name
        )
