import inspect
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxpack
from jaxpack._transform.flops import count_flops
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_experts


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
    ratio = report.flops_padded / report.flops_packed
    assert f"({ratio:.2f}x).\nNo costly operation runs padded.\nThe tokens allow" in str(report)
    assert report.flops_allowed == report.flops_padded / 2
    assert report.gap.filler == pytest.approx(4 * 2 * 500 * 300)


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


def with_a_tower(w, batch, x):
    other = jnp.tanh(w["embed"][jnp.arange(120).reshape(h.ROWS, 30) % 13] @ w["q"]) @ w["k"]
    return x + other.mean(1, keepdims=True)


def sorting(w, batch, x):
    return test_experts.sorted_experts(w, x @ w["q"])


@pytest.mark.parametrize("layer", [with_fft, with_a_tower, sorting])
def test_the_list_adds_up_to_what_was_not_saved(layer):
    report = h.report_of(h.around(layer), width=512)
    missed = report.flops_packed - report.flops_allowed
    assert sum(report.gap) == pytest.approx(missed)
    assert report.gap.unpacked == pytest.approx(sum(x.flops for x in report.unpacked) / 2)
    assert abs(report.gap.other) < 0.05 * missed


def test_a_pass_that_is_repeated_is_not_counted_as_saved():
    def twice(w, batch):
        return h.embedded(w, batch).sum(), jnp.sort(h.embedded(w, batch), 1)

    report = h.report_of(twice, width=64)
    assert report.flops_padded == pytest.approx(report.flops_packed, rel=0.02)


@pytest.mark.parametrize(
    ("layer", "warning"),
    [
        (lambda w, b, x: with_fft(w, b, x @ w["q"]), r"packs only 3\d% of the work here: fft at"),
        (with_a_tower, r"packs only 2\d% .* does not work on the tokens of this layout"),
        (lambda w, b, x: with_fft(w, b, x) @ w["q"] @ w["k"], None),
    ],
)
def test_packed_warns_if_it_saves_under_half(layer, warning):
    batch = h.batch_of()
    packed = jaxpack.packed(h.around(layer), h.layout_of(batch), argnums=1)
    with pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error"):
        jax.eval_shape(packed, h.weights_of(64), batch)
