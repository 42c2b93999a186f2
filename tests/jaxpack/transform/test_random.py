"""Seeded random programs, against themselves. None may get another number."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_sharing

SIDE = 6
SHAPE = (SIDE,) * 3


def random_step(rng, axes):
    """A function of the earlier arrays, which works along any of `axes`. All sizes are alike."""
    axis = int(rng.choice(axes))
    other = int(rng.integers(3))
    by = int(rng.integers(1, 4))
    order = rng.permutation(3)
    picks = rng.integers(0, SIDE, SIDE)
    name = str(rng.choice(list("abqkvo")))
    widths = [(by, 0) if a == axis else (0, 0) for a in range(3)]
    window = [by if a == axis else 1 for a in range(3)]

    def cut(x, start, stop, stride=1):
        return lax.slice_in_dim(x, start, stop, stride, axis)

    def along(x, function):
        return jnp.moveaxis(function(jnp.moveaxis(x, axis, -1)), -1, axis)

    def loop(x, y):
        steps = lax.scan(
            lambda c, t: (jnp.sin(c + t),) * 2,
            jnp.zeros((SIDE, SIDE)),
            jnp.moveaxis(x, axis, 0),
            reverse=by == 1,
        )
        return jnp.moveaxis(steps[1], 0, axis) + y

    steps = [
        lambda w, m, x, y: x + y,
        lambda w, m, x, y: x * y,
        lambda w, m, x, y: jnp.cos(x) - jnp.maximum(y, 0.1),
        lambda w, m, x, y: jnp.where(x > 0.123, y, x / (2 + y * y)),
        lambda w, m, x, y: jax.nn.relu(x) + jax.nn.softplus(y),
        lambda w, m, x, y: x * m,
        lambda w, m, x, y: jnp.where(m, x, by - 1.0),
        lambda w, m, x, y: x * m + (1 - m) * by,
        lambda w, m, x, y: x @ w[name],
        lambda w, m, x, y: along(x, lambda x: x @ w[name]),
        lambda w, m, x, y: (x.reshape(-1, SIDE) @ w[name]).reshape(SHAPE),
        lambda w, m, x, y: (
            jnp.tanh(x.transpose(order)).reshape(SIDE, -1).reshape(SHAPE).transpose(order.argsort())
        ),
        lambda w, m, x, y: x + w[name][None],
        lambda w, m, x, y: x * jnp.expand_dims(w[name], other),
        lambda w, m, x, y: x - y.mean(axis, keepdims=True),
        lambda w, m, x, y: x + y.max(axis, keepdims=True),
        lambda w, m, x, y: x + (y * m).mean((axis, *{other} - {axis}), keepdims=True),
        lambda w, m, x, y: jax.nn.softmax(x, axis),
        lambda w, m, x, y: jax.nn.softmax(x + (1 - m) * -1e9, axis) * m,
        lambda w, m, x, y: lax.cumsum(x, axis, reverse=by == 1) / 3,
        lambda w, m, x, y: jnp.flip(x, axis),
        lambda w, m, x, y: jnp.roll(x, by, axis),
        lambda w, m, x, y: cut(jnp.pad(x, widths), 0, SIDE),
        lambda w, m, x, y: jnp.pad(cut(x, by, SIDE) * 2, widths, constant_values=by - 1),
        lambda w, m, x, y: jnp.concatenate([cut(x, 0, by), cut(y, by, SIDE)], axis),
        lambda w, m, x, y: jnp.concatenate(
            [t @ w[name] for t in jnp.split(x, [by], other % 2)], other % 2
        ),
        lambda w, m, x, y: jnp.repeat(cut(x, 0, SIDE, 2), 2, axis),
        lambda w, m, x, y: jnp.take(x, picks, axis),
        lambda w, m, x, y: along(x, lambda x: x.at[..., picks].add(1.0).at[..., by].set(0.0)),
        lambda w, m, x, y: x.at[(slice(None),) * axis + (picks,)].add(y),
        lambda w, m, x, y: jnp.take_along_axis(x, jnp.int32(y > 0.123), axis),
        lambda w, m, x, y: lax.dynamic_update_slice_in_dim(
            x, lax.dynamic_slice_in_dim(y, jnp.int32(by), 2, axis), 1, axis
        ),
        lambda w, m, x, y: lax.reduce_window(x, 0.0, lax.add, window, (1, 1, 1), "SAME"),
        lambda w, m, x, y: jnp.stack([x, y], axis).sum(axis),
        lambda w, m, x, y: along(x, lambda x: jnp.fft.fft(x).real / 3),
        lambda w, m, x, y: loop(x, y),
        lambda w, m, x, y: jax.checkpoint(lambda x: jnp.sin(x @ w[name]) * m)(x),
        lambda w, m, x, y: lax.cond(m[0, 1, 0] > 0, lambda: x @ w[name], lambda: y * m),
        lambda w, m, x, y: lax.scan(lambda x, k: (jnp.tanh(x @ k) + y, None), x, w["kernel"])[0],
        lambda w, m, x, y: h.causal_attention(w, {"mask": m[..., 0]}, x),
    ]
    return steps[rng.integers(len(steps))]


def random_program(seed, axes, is_masked=False):
    """If it `is_masked`, each step reads zeros on padding, so nothing depends on the padding."""
    rng = np.random.default_rng(seed)
    steps = [(random_step(rng, axes), rng.integers(i + 1)) for i in range(rng.integers(3, 8))]

    def loss(w, batch):
        arrays = [h.embedded(w, batch)]
        for step, earlier in steps:
            mask = h.on_tokens(batch)
            inputs = (x * mask if is_masked else x for x in (arrays[-1], arrays[earlier]))
            arrays.append(step(w, mask, *inputs))
        return h.masked_mean(w, batch, arrays[-1])

    return loss


def random_batches(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([0, 1, 2, 3, 4, 6])[:, None]
    columns = np.arange(SIDE)
    ids = np.int32(rng.integers(0, 2, (SIDE, SIDE)) * (columns > 1))
    masks = columns < lengths, columns[::-1] < lengths, rng.permuted(columns < lengths, axis=1)
    return [{"ids": ids, "mask": np.int32(mask)} for mask in masks]


def seeds(quick, total):
    return [*range(quick), *(pytest.param(i, marks=pytest.mark.slow) for i in range(quick, total))]


def plan(batch):
    return jaxpack.plan(batch["mask"], capacity=18)


def refusals(seed, axes, plan, grad_inside=False, is_masked=False):
    """For each batch, whether it was refused. All others got the padded program's numbers."""
    loss = random_program(seed, axes, is_masked)
    w = h.weights_of(SIDE, SIDE)
    packed, padded = h.packed_step(loss), jax.jit(jax.value_and_grad(loss))
    if grad_inside:
        packed = jax.jit(lambda w, b, layout: jaxpack.packed(padded, layout, argnums=1)(w, b))
    found = []
    for batch in random_batches(seed):
        try:
            with warnings.catch_warnings(action="ignore"):
                got = jax.block_until_ready(packed(w, batch, plan(batch)))
        except h.ERRORS as error:
            assert "depends on its padding" in str(error) or "share a token" in str(error)
            found.append(True)
        else:
            h.assert_close(got, padded(w, batch), 2e-4)
            found.append(False)
    return found


def plan_apart(batch):
    """A shared layout in which no two rows share anything."""
    ids = np.broadcast_to(np.arange(SIDE)[:, None], (SIDE, SIDE))
    return jaxpack.plan_shared(ids, batch["mask"], capacity=16)


def assert_compared(seed, axes, plans=(plan, plan), grad_inside=False):
    """A refusal compares no numbers. So a program that is always refused is tried with masks."""
    if all(refusals(seed, axes, plans[0], grad_inside)):
        assert not all(refusals(seed, axes, plans[1], grad_inside, is_masked=True))


@pytest.mark.parametrize("seed", seeds(6, 25))
def test_a_program_that_mixes_no_tokens_is_never_refused(seed):
    assert not any(refusals(seed, [2], plan))


@pytest.mark.parametrize("seed", seeds(8, 50))
def test_any_program_gets_the_padded_result_or_an_error(seed):
    assert_compared(1000 + seed, [0, 1, 1, 1, 2])


@pytest.mark.parametrize("seed", seeds(4, 25))
def test_so_does_one_that_takes_its_own_gradient(seed):
    assert_compared(3000 + seed, [0, 1, 1, 2, 2], grad_inside=True)


@pytest.mark.parametrize("seed", seeds(4, 25))
def test_so_does_one_with_shared_prefixes(seed):
    assert_compared(2000 + seed, [1, 2, 2], (test_sharing.plan, plan_apart))
