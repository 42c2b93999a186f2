"""`python -m jaxpack check` runs JAX's fused kernels, and finds a broken one."""

import dataclasses

import jax
import pytest

from jaxpack._cli.check import cases, on_jax
from jaxpack._core.runtime import compat
from jaxpack._jax.attention import fused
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


@pytest.mark.heavy
@needs_triton
def test_it_runs_pallas():
    with runnable("pallas"):
        result = result_of("pallas")
    assert result.speed and not result.failed, result


@needs_triton
@pytest.mark.parametrize(
    ("option", "field"), [("branches", "last_ids"), ("blocks", "block_ids"), ("cross", "key_ids")]
)
@pytest.mark.slow
def test_it_finds_a_kernel_that_misreads_a_tree_a_block_or_the_keys(option, field, monkeypatch):
    in_tiles = fused.in_tiles

    def spoiled(mask, tile):
        shifted = jax.numpy.roll(getattr(mask, field), 1)
        return in_tiles(dataclasses.replace(mask, **{field: shifted}), tile)

    monkeypatch.setattr(fused, "in_tiles", spoiled)
    with runnable("pallas"):
        found = on_jax._against_dense("pallas", "bfloat16", option)
    assert not max(found) <= cases.TOLERANCES["bfloat16"]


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
