"""A CPU plans runs of tokens by a shortcut, and an accelerator never does. Both give one plan."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests import reference

SHAPE = (5, 7)
COLUMNS = np.arange(SHAPE[1])


def masks():
    """Runs, also empty and full ones, then those with a hole in one row, then holes anywhere."""
    random = np.random.default_rng(0)
    yield from (np.full(SHAPE, value) for value in (False, True))
    for _ in range(20):
        first, end = np.sort(random.integers(0, SHAPE[1] + 1, (2, SHAPE[0], 1)), axis=0)
        runs = (first <= COLUMNS) & (end > COLUMNS)
        yield runs
        yield np.where(np.arange(SHAPE[0])[:, None] == random.integers(5), COLUMNS != 3, runs)
        yield random.random(SHAPE) < 0.5


@pytest.fixture(params=["cpu", "default"])
def branch(request):
    """Run what would be compiled for a CPU, or for any other platform."""
    jax.clear_caches()
    with mock.patch.object(lax, "platform_dependent", lambda **ways: ways[request.param]()):
        yield
    jax.clear_caches()


@pytest.mark.parametrize(("capacity", "align"), [(40, 1), (17, 1), (48, 4), (22, 3), (5, 8)])
def test_each_way_gives_the_plain_loops_plan(branch, capacity, align):
    options = {"capacity": capacity, "align": align}
    plan = jax.jit(functools.partial(jaxpack.plan, **options, check=False))
    for mask in masks():
        got, expected = plan(mask), reference.plan(mask, **options)
        for name in ("indices", "segment_ids", "positions"):
            np.testing.assert_array_equal(getattr(got, name), getattr(expected, name)[:capacity])
        assert got.overflow == mask.sum() - np.count_nonzero(got.segment_ids)


CALLS = {
    "plan": lambda x, **options: jaxpack.plan(x, align=4, **options),
    "unpad_input": lambda x, **options: jaxpack.unpad_input(x, x, **options),
    "preprocess": lambda x, **options: jaxpack.preprocess_packed_seqs(x, x, x, 8, **options),
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CALLS)
def test_an_accelerator_gets_no_loop_and_no_choice(name, platform):
    traced = jax.jit(functools.partial(CALLS[name], capacity=64, check=False)).trace(
        np.ones(SHAPE, np.int32)
    )

    def control_flow(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        # A branch converts its flag. The choice of a platform is a constant, which XLA removes.
        return set(re.findall(r"stablehlo\.(while|convert(?= .*\(tensor<i1>\)))", text))

    assert control_flow("cpu") == {"while", "convert"}
    assert not control_flow(platform)
