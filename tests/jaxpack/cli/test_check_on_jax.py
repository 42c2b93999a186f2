"""`python -m jaxpack check` runs JAX's fused kernels, and finds a broken one."""

import jax
import pytest

from jaxpack._cli.check import cases, on_jax
from jaxpack._core.runtime import compat
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.jax.attention.interpreter import needs_triton, runnable


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """One window, in bfloat16, with no timing."""
    monkeypatch.setattr(cases, "MASKINGS", cases.MASKINGS[2:3])
    monkeypatch.setattr(cases, "DTYPES", ["bfloat16"])
    monkeypatch.setattr(on_jax, "_speed", lambda *_: 1.0)


def result_of(name):
    results = on_jax.results(jax.devices()[0])
    return next(result for result in results if result.name == f'attention, "{name}"')


@needs_triton
def test_it_runs_pallas():
    with runnable("pallas"):
        result = result_of("pallas")
    assert result.speed and not result.failed, result


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.slow
def test_it_runs_cudnn_and_finds_a_window_that_is_off_by_one(is_broken, monkeypatch):
    attention = compat.cudnn_attention

    def spoiled(lengths, scale, causal, window):
        return attention(lengths, scale, causal, window and window - is_broken)

    monkeypatch.setattr(compat, "cudnn_attention", spoiled)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(on_jax, "PLATFORMS", {"cudnn": "cpu"})
    with cudnn_stand_in.running():
        result = result_of("cudnn")
    assert result.speed and result.failed == is_broken, result
