"""Small padded programs, and their comparison with themselves under `packed`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxpack

ROWS = 4
LENGTH = 10
WIDTH = 8
VOCABULARY = 13
MASKS = {
    "right": ["1111111111", "1110000000", "1000000000", "1111110000"],
    "left": ["1111111111", "0000000111", "0000000001", "0000111111"],
    "both": ["0111111110", "0001110000", "0000010000", "0011111100"],
    "holes": ["1101101011", "0100100010", "0000000001", "1110000111"],
    "empty": ["0000000000", "1111100000", "0000000000", "1111111100"],
}
CAPACITY = 24
ERRORS = (ValueError, jax.errors.JaxRuntimeError)


def batch_of(padding="right", seed=0):
    mask = np.array([list(map(int, row)) for row in MASKS[padding]], np.int32)
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, mask.shape, np.int32)
    return {"ids": ids, "mask": mask}


def weights_of(width=WIDTH, length=LENGTH):
    rng = np.random.default_rng(1)
    shapes = dict.fromkeys("abqkvo", (width, width)) | {
        "embed": (VOCABULARY, width),
        "positions": (length, width),
        "head": (width, VOCABULARY),
        "bias": (width,),
        "kernel": (3, width, width),
        "relative": (2 * length, 2),
    }
    return {name: jnp.float32(rng.normal(0, 0.4, shape)) for name, shape in shapes.items()}


def embedded(w, batch):
    return jnp.tanh(w["embed"][batch["ids"]] @ w["a"] + w["bias"][None, None])


def on_tokens(batch):
    return batch["mask"][..., None]


def masked_mean(w, batch, x):
    return (jnp.sin(x @ w["b"]) * on_tokens(batch)).sum() / jnp.maximum(batch["mask"].sum(), 1)


def around(layer):
    """The loss of a model that has `layer(w, batch, x)` between two products."""
    return lambda w, batch: masked_mean(w, batch, layer(w, batch, embedded(w, batch)))


def heads_of(w, x, count=2):
    return ((x @ w[name]).reshape(*x.shape[:2], count, -1) for name in "qkv")


def causal(batch, padding=True):
    length = batch["mask"].shape[1]
    seen = jnp.tri(length, dtype=bool)[None, None]
    return seen & (batch["mask"] != 0)[:, None, None] if padding else seen


def attention(w, x, hide, weigh=jax.nn.softmax):
    q, k, v = heads_of(w, x)
    weights = weigh(hide(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2))
    return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ w["o"]


def causal_attention(w, batch, x):
    return attention(w, x, lambda scores: jnp.where(causal(batch), scores, -1e30))


def next_token_loss(w, batch, x):
    log_probs = jax.nn.log_softmax((x @ w["head"])[:, :-1])
    picked = jnp.take_along_axis(log_probs, batch["ids"][:, 1:, None], -1)[..., 0]
    counts = batch["mask"][:, 1:] * batch["mask"][:, :-1]
    return -(picked * counts).sum() / jnp.maximum(counts.sum(), 1)


def language_model(w, batch):
    return next_token_loss(w, batch, causal_attention(w, batch, embedded(w, batch)))


def layout_of(batch):
    return jaxpack.plan(batch["mask"], capacity=CAPACITY)


def assert_close(got, expected, tolerance=2e-5):
    chex.assert_tree_all_finite(expected)
    chex.assert_trees_all_equal_dtypes(got, expected)
    chex.assert_trees_all_close(got, expected, rtol=tolerance, atol=tolerance)


def packed_step(loss):
    def step(w, batch, layout):
        return jax.value_and_grad(jaxpack.packed(loss, layout, argnums=1))(w, batch)

    return jax.jit(step)


def assert_same(loss, batches, w=None, plan=layout_of, tolerance=2e-5):
    """The value and every gradient, with one compilation for all the batches."""
    w = weights_of() if w is None else w
    padded = jax.jit(jax.value_and_grad(loss))
    packed = packed_step(loss)
    for batch in batches:
        assert_close(packed(w, batch, plan(batch)), padded(w, batch), tolerance)


def report_of(loss, batch=None, plan=layout_of, width=WIDTH):
    batch = batch_of() if batch is None else batch
    return jaxpack.explain(loss, plan(batch), argnums=1)(weights_of(width), batch)


def left_padded(loss, batch=None, plan=layout_of):
    """The kinds of operation that still run on the grid."""
    return {each.operation for each in report_of(loss, batch, plan).unpacked}
