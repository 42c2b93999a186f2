"""One small training job with uneven rows, shared by the tests on many devices."""

import jax
import numpy as np

import jaxpack
from tests.backends import normal

ROWS = 8
CAPACITY = 96
LENGTHS = np.array([[40, 40, 9], [1, 0, 0], [0, 0, 0], [7, 30, 2]] * 2) // np.arange(1, 9)[:, None]
MASKS = np.arange(40) < LENGTHS[..., None]
IDS = np.random.default_rng(0).integers(11, size=MASKS.shape, dtype=np.int32)
PARAMETERS = {"table": normal(0, 11, 8), "qkv": normal(1, 3, 8, 2, 4) / 3, "head": normal(2, 8, 11)}


def pack(ids, masks, check=False):
    def one_row(ids, mask):
        layout = jaxpack.plan(mask, capacity=CAPACITY, check=check)
        return jaxpack.pack(ids, layout), layout.segment_ids, layout.overflow

    return jax.vmap(one_row)(ids, masks)


def sum_and_count(parameters, ids, segment_ids):
    x = jax.nn.one_hot(ids, 11) @ parameters["table"]
    q, k, v = (jax.numpy.einsum("...w,whd->...hd", x, w) for w in parameters["qkv"])
    x += jaxpack.segment_attention(q, k, v, segment_ids, causal=True).reshape(x.shape)
    labels = jaxpack.next_token_labels(ids, segment_ids)
    losses = -jaxpack.token_log_probs(x, parameters["head"], labels, chunk_size=4, check=False)
    return jaxpack.loss_sum_and_count(losses, segment_ids, weights=labels != -100)


def loss(parameters, ids, masks, check=False):
    ids, segment_ids, overflow = pack(ids, masks, check)
    total, count = sum_and_count(parameters, ids, segment_ids)
    return total / count, overflow.sum()


def mapped_loss(mesh, check=False):
    def local(parameters, ids, masks):
        ids, segment_ids, overflow = pack(ids, masks, check)
        sums = *sum_and_count(parameters, ids, segment_ids), overflow.sum()
        total, count, overflow = jax.lax.psum(sums, "rows")
        return total / count, overflow

    rows = jax.P("rows")
    return jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=jax.P())


def step(loss):
    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def on_one_device():
    """All the sequences in a single packed row."""

    def whole(parameters):
        layout = jaxpack.plan(MASKS.reshape(-1, 40))
        ids = jaxpack.pack(IDS.reshape(-1, 40), layout)
        total, count = sum_and_count(parameters, ids, layout.segment_ids)
        return total / count, 0

    return step(whole)(PARAMETERS)


def overflowing():
    masks = MASKS.copy()
    masks[-1] = True
    return masks, 3 * 40 - CAPACITY
