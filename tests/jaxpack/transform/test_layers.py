"""Correct models, whatever they are made of, get the padded program's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas

from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.harness import on_tokens

KEY = jax.random.key(3)
SHUFFLE = np.arange(h.LENGTH) * 3 % h.LENGTH


def convolved(w, x, padding):
    return lax.conv_general_dilated(
        x, w["kernel"], (1,), [padding], dimension_numbers=("NWC", "WIO", "NWC")
    )


def recurrence(w, batch, x, gated=True, reverse=False):
    def step(state, given):
        token, is_real = given
        new = jnp.tanh(state @ w["q"] + token)
        new = jnp.where(is_real != 0, new, state) if gated else new
        return new, new

    given = x.swapaxes(0, 1), on_tokens(batch).swapaxes(0, 1)
    return lax.scan(step, jnp.zeros_like(x[:, 0]), given, reverse=reverse)[1].swapaxes(0, 1)


def linear_recurrence(w, batch, x):
    def join(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return lax.associative_scan(join, (jax.nn.sigmoid(x @ w["q"]), x), axis=1)[1]


def normalised(w, batch, x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)


def experts(w, batch, x):
    flat = x.reshape(-1, h.WIDTH)
    gates, chosen = lax.top_k(jax.nn.softmax(flat @ w["q"][:, :3]), 2)
    outputs = jnp.einsum("td,edf->tef", flat, w["kernel"])
    return jnp.einsum("tk,tke,tef->tf", gates, jax.nn.one_hot(chosen, 3), outputs).reshape(x.shape)


def sorted_experts(w, batch, x):
    flat = x.reshape(-1, h.WIDTH)
    chosen = (flat @ w["q"][:, :3]).argmax(-1)
    order = jnp.argsort(chosen)
    outputs = lax.ragged_dot(flat[order], w["kernel"], jnp.bincount(chosen, length=3))
    return outputs[jnp.argsort(order)].reshape(x.shape)


def in_pallas(w, batch, x):
    def kernel(x, out):
        out[...] = jnp.cumsum(x[...], 1)

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    return x + call(lax.stop_gradient(x * on_tokens(batch)))


def with_statistics(w, batch, x):
    where = on_tokens(batch) != 0
    mean = x.mean((0, 1), keepdims=True, where=where)
    return (x - mean) * lax.rsqrt(x.var((0, 1), keepdims=True, where=where) + 1e-3)


def after_a_prefix(w, batch, x):
    x = jnp.concatenate([jnp.broadcast_to(w["q"][:3], (h.ROWS, 3, h.WIDTH)), x], 1)
    mask = jnp.pad(batch["mask"], ((0, 0), (3, 0)), constant_values=1)
    return h.causal_attention(w, {"mask": mask}, x)[:, 3:]


def cross_attention(w, batch, x):
    memory = jnp.tanh(w["embed"][batch["ids"][:, :1] + jnp.arange(3)[None]])
    return jax.nn.softmax(jnp.einsum("btd,bsd->bts", x @ w["q"], memory)) @ memory


def linear_attention(w, batch, x):
    q, k, v = h.heads_of(w, x)
    summary = jnp.einsum("bthd,bthe->bhde", k * on_tokens(batch)[..., None], v)
    return jnp.einsum("bthd,bhde->bthe", q, summary).reshape(x.shape)


def sum_so_far(w, batch, x):
    return jnp.einsum("ts,bsd->btd", jnp.tri(h.LENGTH) * (w["positions"] @ w["positions"].T), x)


def shifted(x):
    return jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]


def counted_up(x):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]


# Each has the operations that stay on the grid.
ANY_PADDING = {
    "norm": (normalised, set()),
    "relu": (lambda w, b, x: jax.nn.relu(x @ w["q"]) + jax.nn.softplus(x), set()),
    "gated": (lambda w, b, x: jnp.tile(jax.nn.glu(x @ w["q"]), (1, 1, 2)), set()),
    "positions": (lambda w, b, x: x + w["positions"][None], set()),
    "a table split around an axis of size 1": (
        lambda w, b, x: (
            x.reshape(*x.shape[:2], 2, 1, 4) * w["bias"].reshape(1, 1, 2, 1, 4)
        ).reshape(x.shape),
        set(),
    ),
    "by row": (lambda w, b, x: x * w["embed"][b["ids"][:, 0]][:, None], set()),
    "time major": (lambda w, b, x: (x.swapaxes(0, 1) @ w["q"]).swapaxes(0, 1), set()),
    "vmapped": (lambda w, b, x: jax.vmap(jax.vmap(lambda t: w["q"] @ t))(x), set()),
    "features sorted": (lambda w, b, x: jnp.sort(x).cumsum(-1)[..., ::-1], set()),
    "feature set": (lambda w, b, x: x.at[..., 2].set(1.0).at[..., 3:5].mul(2.0), set()),
    "dropout": (lambda w, b, x: jnp.where(jax.random.bernoulli(KEY, 0.6, x.shape), x, 0), set()),
    "experts": (experts, set()),
    "statistics": (with_statistics, set()),
    "prefix": (after_a_prefix, set()),
    "masked shift": (lambda w, b, x: x + shifted(x * on_tokens(b)), set()),
    "masked sums": (lambda w, b, x: (x * on_tokens(b)).cumsum(1), set()),
    "flipped": (lambda w, b, x: (x[:, ::-1] @ w["q"])[:, ::-1], {"dot_general"}),
    "there and back": (lambda w, b, x: x[:, SHUFFLE][:, SHUFFLE.argsort()], set()),
    "fft of features": (lambda w, b, x: jnp.fft.fft(x).real, set()),
    "convolution": (
        lambda w, b, x: convolved(w, (x * on_tokens(b)) @ w["q"], (1, 1)),
        {"conv_general_dilated"},
    ),
    "recurrence": (recurrence, {"scan"}),
    "recurrence backwards": (lambda w, b, x: recurrence(w, b, x, reverse=True), {"scan"}),
    "cross-attention": (cross_attention, set()),
    "linear attention": (linear_attention, {"dot_general"}),
    "fft": (lambda w, b, x: jnp.fft.fft(x, axis=1).real, {"fft", "dot_general"}),
    "sorted tokens": (lambda w, b, x: jnp.sort(x, 1), {"sort", "dot_general"}),
    "while": (lambda w, b, x: x + counted_up(lax.stop_gradient(x)), {"while", "dot_general"}),
    "pallas": (in_pallas, {"pallas_call"}),
    "sorted experts": (sorted_experts, {"sort", "ragged_dot_general", "dot_general"}),
}
# These have no mask, and only look back.
RIGHT_PADDING = {
    "causal convolution": lambda w, b, x: convolved(w, x, (2, 0)),
    "plain recurrence": lambda w, b, x: recurrence(w, b, x, gated=False),
    "associative scan": linear_recurrence,
    "shift": lambda w, b, x: x + shifted(x),
    "sums": lambda w, b, x: x.cumsum(1),
    "triangular mixing": sum_so_far,
    "pooling window": lambda w, b, x: lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), ((0, 0), (2, 0), (0, 0))
    ),
}


@pytest.mark.parametrize("name", ANY_PADDING)
def test_a_layer_is_exact_under_any_padding(name):
    layer, on_grid = ANY_PADDING[name]
    h.assert_same(h.around(layer), map(h.batch_of, h.MASKS))
    assert h.left_padded(h.around(layer)) == on_grid


@pytest.mark.parametrize("name", RIGHT_PADDING)
def test_a_layer_that_looks_back_needs_no_mask_for_padding_on_the_right(name):
    loss = h.around(RIGHT_PADDING[name])
    h.assert_same(loss, [h.batch_of("right"), h.batch_of("empty")])
    left = h.batch_of("left")
    with pytest.raises(h.ERRORS, match=r"depends on its padding.*test_layers\.py"):
        jax.block_until_ready(h.packed_step(loss)(h.weights_of(), left, h.layout_of(left)))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def flat_loss(w, batch, x):
    logits = (x @ w["head"])[:, :-1].reshape(-1, h.VOCABULARY)
    counts = (batch["mask"][:, 1:] * batch["mask"][:, :-1]).ravel() != 0
    return cross_entropy(logits, batch["ids"][:, 1:].ravel()).mean(where=counts)


def one_hot_loss(w, batch, x):
    labels = jnp.where(batch["mask"], batch["ids"], -100)
    return -(jax.nn.one_hot(labels, h.VOCABULARY) * jax.nn.log_softmax(x @ w["head"])).sum()


def last_token(w, batch, x):
    last = h.LENGTH - 1 - batch["mask"][:, ::-1].argmax(1)
    return (x[jnp.arange(h.ROWS), last].sum(-1) * batch["mask"].any(1)).sum()


def pooled_by_attention(w, batch, x):
    weights = jax.nn.softmax(x @ w["bias"] + (1 - batch["mask"]) * -1e4)
    return (jnp.einsum("bt,btd->bd", weights, x).sum(-1) * batch["mask"].any(1)).sum()


def pooled_by_max(hide):
    return lambda w, b, x: jnp.where(b["mask"].any(1)[:, None], hide(b, x).max(1), 0).sum()


def accuracy(w, batch, x):
    is_right = ((x @ w["head"]).argmax(-1) == batch["ids"]) & (batch["mask"] != 0)
    return is_right.sum() + h.masked_mean(w, batch, x)


LOSSES = {
    "next token": h.next_token_loss,
    "flat": flat_loss,
    "one hot": one_hot_loss,
    "rolled labels": lambda w, b, x: (
        cross_entropy(x @ w["head"], jnp.roll(b["ids"], -1, 1)) * b["mask"]
    ).sum(),
    "float weights": lambda w, b, x: (x.sum(-1) * (1.0 - (b["mask"] == 0))).sum(),
    "differences": lambda w, b, x: (
        (x[:, 1:] - x[:, :-1]) ** 2 * (on_tokens(b)[:, 1:] * on_tokens(b)[:, :-1])
    ).sum(),
    "first token": lambda w, b, x: (x[:, 0].sum(-1) * b["mask"][:, 0]).sum(),
    "last token": last_token,
    "attention pooling": pooled_by_attention,
    "max pooling": pooled_by_max(lambda b, x: jnp.where(on_tokens(b), x, -jnp.inf)),
    "max pooling, added": pooled_by_max(lambda b, x: x + (1 - on_tokens(b)) * -1e9),
    "ones on padding": lambda w, b, x: jnp.where(on_tokens(b), x, 1.0).sum(-1).mean(),
    "accuracy": accuracy,
    "max pooling, subtracted": pooled_by_max(lambda b, x: x - 1e9 * (1 - on_tokens(b))),
    "min pooling": lambda w, b, x: (
        (x + 1e9 * (1 - on_tokens(b))).min(1) * b["mask"].any(1)[:, None]
    ).sum(),
    "distances of neighbours": lambda w, b, x: (
        jnp.linalg.norm(jnp.diff(x + w["positions"][None], axis=1), axis=-1)
        * (b["mask"][:, 1:] * b["mask"][:, :-1])
    ).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_exact_under_any_padding(name):
    h.assert_same(lambda w, b: LOSSES[name](w, b, h.embedded(w, b)), map(h.batch_of, h.MASKS))
