"""What a trace shows of a loss's rows. A wrong proof would let a coupled loss pass untried."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpack._jax.accumulation.meetings import Rows, follow

W = np.ones((6, 6), np.float32)


def rows_of(fn, unit=2):
    (groups,) = jax.export.symbolic_shape("groups")
    x = jax.ShapeDtypeStruct((unit * groups, 6), np.float32)
    return max(follow(jax.make_jaxpr(lambda x: fn(x).sum())(x), [Rows.APART]))


def ints(x):
    return x.astype(jnp.int32)


def attended(x):
    heads = x.reshape(-1, 3, 1, 2)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


@jax.custom_vjp
def with_own_gradient(x):
    return x


with_own_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@pytest.mark.parametrize(
    "fn",
    [
        attended,
        lambda x: jax.checkpoint(jax.nn.log_softmax)(jax.nn.relu(x @ W))[:, 1:],
        lambda x: jnp.take_along_axis(x, x.argsort(1), 1).cumsum(1).mean(1),
        lambda x: jnp.asarray(W)[ints(x)] * jax.nn.one_hot(ints(x), 6),
        lambda x: lax.top_k(x.at[:, 0].set(1.0), 2)[0],
        lambda x: jnp.pad(jnp.concatenate(jnp.split(x, 2, 1), 1), ((0, 0), (1, 0))),
        lambda x: jax.nn.softplus(x[::2] - x[1::2]),
        lambda x: x.reshape(-1, 2, 6).max(1).repeat(2, 0) * x,
        lambda x: lax.scan(lambda h, y: (jnp.tanh(h + y), h), x[:, 0], x.T)[1],
        lambda x: lax.scan(lambda total, y: (total + y.sum(), None), 0.0, x.T)[0],
        lambda x: lax.cond(W[0, 0] > 0, jnp.sum, lambda _: 0.0, x),
        lambda x: lax.conv(x[:, None], W[None, :1, :3], (1,), "SAME"),
        lambda x: (x.T @ x) * W / 3 - x.sum(0)[None],
        lambda x: x * jax.random.bernoulli(jax.random.key(ints(x)[0, 0]), 0.5, x.shape),
    ],
)
def test_rows_that_stay_apart_are_seen_to(fn):
    assert rows_of(fn) is Rows.SUMMED


@pytest.mark.parametrize(
    ("expected", "fn"),
    [
        (Rows.RATIO, lambda x: x.sum() * x.sum()),
        (Rows.RATIO, lambda x: 1 / jnp.maximum(x.sum(), 1)),
        (Rows.RATIO, lambda x: ints(x.sum())),
        (Rows.RATIO, lambda x: lax.scan(lambda c, y: (c * y.sum(), None), 1.0, x.T)[0]),
        (Rows.MET, lambda x: x.sum(0) ** 2),
        (Rows.MET, lambda x: x - x.sum(0)[None]),
        (Rows.MET, lambda x: x.max()),
        (Rows.MET, lambda x: jnp.maximum(x.sum() / (x > 0).sum(), 0.5)),
        (Rows.MET, lambda x: x @ x.T),
        (Rows.MET, lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)),
        (Rows.UNKNOWN, lambda x: x.mean()),
        (Rows.UNKNOWN, lambda x: x[0]),
        (Rows.UNKNOWN, lambda x: x[1:]),
        (Rows.UNKNOWN, lambda x: x[::-1] * x),
        (Rows.UNKNOWN, lambda x: x[ints(x[:, 0])]),
        (Rows.UNKNOWN, lambda x: x[1 + 1 * jnp.arange(x.shape[0])]),
        (Rows.UNKNOWN, lambda x: x.at[0].mul(2)),
        (Rows.UNKNOWN, lambda x: x.at[ints(x[:, 0])].add(x)),
        (Rows.UNKNOWN, lambda x: lax.dynamic_update_slice(x, W[:1], (0, 0))),
        (Rows.UNKNOWN, lambda x: lax.pad(x, 0.0, ((1, -1, 0), (0, 0, 0)))),
        (Rows.UNKNOWN, lambda x: jnp.concatenate([W, x])),
        (Rows.UNKNOWN, lambda x: x.cumsum(0)),
        (Rows.UNKNOWN, lambda x: x.sort(0)),
        (Rows.UNKNOWN, lambda x: jnp.roll(x, 1, 0)),
        (Rows.UNKNOWN, lambda x: jnp.tile(x, (2, 1))),
        (Rows.UNKNOWN, lambda x: jnp.subtract(*jnp.split(x, 2))),
        (Rows.UNKNOWN, lambda x: x.reshape(2, -1, 6).prod(0)),
        (Rows.UNKNOWN, lambda x: x.T.reshape(x.shape) * x),
        (Rows.UNKNOWN, lambda x: x.T * jnp.arange(x.shape[0])[None]),
        (Rows.UNKNOWN, lambda x: lax.scan(lambda h, y: (h + y, h), W[0], x)[1]),
        (Rows.UNKNOWN, lambda x: lax.conv(x.T[None], W[None, :, :3], (1,), "SAME")),
        (Rows.UNKNOWN, with_own_gradient),
    ],
)
def test_rows_that_meet_or_move_are_not_taken_to_stay_apart(expected, fn):
    assert rows_of(fn) is expected


def test_neighbours_are_a_group_only_if_the_plan_says_so():
    assert rows_of(lambda x: x[::2], unit=1) is Rows.UNKNOWN
