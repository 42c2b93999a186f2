"""`python -m jaxpack check` passes on this machine, and fails on a broken kernel."""

from dataclasses import replace

import jax
import pytest
import torch

import torch_bridge
from jaxpack.__main__ import main
from jaxpack._cli.check import cases, on_jax, on_torch
from jaxpack._core import attention
from tests.processes import output_of
from tests.stand_ins import STAND_IN
from torch_bridge._ops.attention import sdpa
from torch_bridge._ops.attention import tiled as torch_tiled

on_stand_in = pytest.mark.skipif(not STAND_IN, reason="runs in the stand-ins' processes")


@pytest.fixture
def brief(monkeypatch):
    """One window, in float32, with no timing."""
    monkeypatch.setattr(cases, "MASKINGS", cases.MASKINGS[2:3])
    monkeypatch.setattr(cases, "DTYPES", ["float32"])
    monkeypatch.setattr(on_torch, "EVERYWHERE", on_torch.EVERYWHERE[:1])
    monkeypatch.setattr(on_jax, "_speed", lambda *_: 1.0)
    monkeypatch.setattr(on_torch._Trials, "speed", lambda _: 1.0)


def failures(results):
    return [result.name for result in results if result.failed]


@pytest.mark.slow
def test_the_command_passes_and_names_the_machine():
    output = output_of("-m", "jaxpack", "check", XLA_FLAGS="", JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    assert f"JAX {jax.__version__} on " in output and f"torch {torch.__version__} on " in output
    assert output.count("x\n") >= 4 and output.endswith("checks passed.\n")


@pytest.mark.heavy
@pytest.mark.usefixtures("brief")
def test_a_window_that_is_off_by_one_makes_the_command_fail(monkeypatch, capsys):
    masking = attention.in_window

    def narrower(queries, keys, left, *rest):
        return masking(queries, keys, left and left - 1, *rest)

    monkeypatch.setattr(attention, "in_window", narrower)
    jax.clear_caches()
    with pytest.raises(SystemExit, match=r"jaxpack: \d of \d+ checks failed"):
        main(["check"])
    jax.clear_caches()
    wrong = [line for line in capsys.readouterr().out.splitlines() if line.endswith("WRONG")]
    assert wrong and all("attention" in line for line in wrong)


def half_gradient(attend):
    return lambda *args, **kwargs: (out := attend(*args, **kwargs)) / 2 + out.detach() / 2


def forgetful(steps):
    return lambda call, *qkv: steps(
        replace(call, seed=call.seed and int(torch_tiled.draw_seed())), *qkv
    )


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize(
    ("module", "name", "spoil"),
    [
        (sdpa, "scaled_dot_product_attention", half_gradient),
        (sdpa, "scaled_dot_product_attention", lambda _: lambda q, *_, **__: q * torch.nan),
        (sdpa, "scaled_dot_product_attention", lambda _: None),
        (torch_tiled, "_steps", forgetful),
    ],
    ids=["gradients", "nan", "a crash", "another dropout mask"],
)
def test_a_broken_torch_kernel_is_found(monkeypatch, module, name, spoil):
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    assert failures(on_torch.results(torch.device("cpu"))) == ['attention, "sdpa"']


@pytest.mark.usefixtures("brief")
def test_a_broken_route_is_found(monkeypatch):
    unpack = torch_bridge.unpack
    monkeypatch.setattr(torch_bridge, "unpack", lambda *args: unpack(*args, fill=1))
    assert len(failures(on_torch.results(torch.device("cpu")))) == 2


@on_stand_in
def test_the_devices_kernels_pass_on_its_stand_in(monkeypatch):
    monkeypatch.setitem(on_torch.FUSED, "gpu", on_torch.FUSED["cuda"])
    monkeypatch.setattr(on_torch, "EVERYWHERE", [])
    monkeypatch.setattr(cases, "timed_mask", lambda on_cpu: cases.MASK)
    results = list(on_torch.results(torch.device(STAND_IN)))
    assert not failures(results), "\n".join(map(str, results))
    assert len([result for result in results if result.speed]) == {"gpu": 3, "npu": 2}[STAND_IN]
