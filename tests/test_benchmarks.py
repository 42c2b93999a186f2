"""The benchmarks' report, and their calls of kernels that only a GPU has."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import report
from benchmarks.batches import lengths_that_fill
from benchmarks.suites import kernels
from tests.stand_ins import STAND_IN

STEPS = lengths_that_fill(128, 20)
each_work = pytest.mark.parametrize("work", kernels.WORKS, ids=lambda work: work.name)


@each_work
@pytest.mark.skipif(STAND_IN != "gpu", reason="runs in the stand-in's process")
def test_the_bare_flash_operator_agrees_on_its_stand_in(work):
    figure = kernels.in_torch("attention", work, STEPS, "gpu", has_flash=True)
    assert figure.measure.endswith("the bare flash operator")


@each_work
def test_cudnns_packed_kernel_takes_its_arguments(work):
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in work.inputs(128)]
    step = jax.jit(partial(kernels.with_gradients, partial(kernels.cudnn, work.causal)))
    hopper = {
        "check_cudnn_version": lambda: 91_000,
        "check_compute_capability": lambda _: True,
        "is_cuda_compute_capability_equal": lambda capability: capability == "9.0",
    }
    with mock.patch.multiple(cudnn, **hopper):
        traced = step.trace(*arrays, kernels.cudnn_spans(40, STEPS[0]))
        assert "__cudnn$fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_page_shows_the_stored_figures_in_at_most_fifty_rows():
    page = (report.DOCS / "performance.md").read_text("utf-8")
    assert page.partition(report.MARKER)[2].strip() == report.tables(report.stored()).strip()
    assert "not measured" not in report.tables({"cpu": report.stored()["cpu"]})
    assert 0 < page.count("| **") <= 50
