import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxpack
from jaxpack._transform.flops import count_flops
from tests.jaxpack.transform import harness as h


def with_fft(w, batch, x):
    return jnp.fft.fft(x, axis=1).real


def test_the_counts_of_one_product():
    def product(w, x):
        return x @ w

    batch = h.batch_of()
    report = jaxpack.explain(product, h.layout_of(batch), argnums=1)(
        jnp.ones((500, 300)), jnp.ones((h.ROWS, h.LENGTH, 500))
    )
    assert report.flops_padded == h.ROWS * h.LENGTH * 2 * 500 * 300
    assert report.flops_packed == pytest.approx(h.CAPACITY * 2 * 500 * 300, rel=0.04)
    assert str(report).endswith(
        f"({report.flops_padded / report.flops_packed:.2f}x).\nNo costly operation runs padded."
    )


def test_loops_and_branches_count_as_often_as_they_run():
    def program(x, rounds):
        def step(x, is_taken):
            return lax.cond(
                is_taken, lambda: lax.fori_loop(0, rounds, lambda _, x: x @ x, x), lambda: x
            ), None

        return lax.scan(step, x, jnp.array([True, False, True]))[0]

    assert count_flops(program, jnp.eye(50), 3) == pytest.approx(2 * 3 * 2 * 50**3, rel=1e-3)


def test_each_line_that_stays_padded_comes_with_its_reason():
    report = h.report_of(h.around(with_fft))
    product, fft = report.unpacked
    line = f"{__file__}:{inspect.getsourcelines(with_fft)[1] + 1} (with_fft)"
    assert (fft.line, fft.reason) == (line, "it has no rule for the tokens")
    assert product.line.endswith("(embedded)")
    assert product.reason == f"fft at {line} has no rule, and may read the padding"
    assert product.flops == h.ROWS * h.LENGTH * 2 * h.WIDTH**2
    assert f"Still padded:\n  {product}\n  {fft}" in str(report)


def test_a_loop_over_layers_that_is_kept_padded_shows_its_products():
    def layer(w, batch, x):
        return lax.scan(lambda x, kernel: (with_fft(w, batch, x @ kernel), None), x, w["kernel"])[0]

    largest = h.report_of(h.around(layer)).unpacked[0]
    assert largest.flops == 3 * h.ROWS * h.LENGTH * 2 * h.WIDTH**2
    assert largest.reason.startswith("fft at")


def test_a_line_inside_a_jitted_function_is_that_of_this_call():
    shared = jax.jit(lambda x: jnp.fft.fft(x, axis=1).real)
    h.report_of(h.around(lambda w, b, x: jnp.fft.fft(x, axis=1).real + shared(x)))
    assert h.report_of(h.around(with_fft)).unpacked[1].line.endswith("(with_fft)")
