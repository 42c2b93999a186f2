"""`packed` on the grids of `pad_to`: the loss of each example alone, from one compilation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack.data import PackedBatches, pack_stream
from tests.backends import normal

PARAMS = {"embed": normal(0, 20, 8), "places": normal(1, 12, 8)}
LENGTHS = (12, 3, 7, 3, 3, 12, 7, 3, 7, 3, 3, 7)
EXAMPLES = [
    {"input_ids": np.r_[at // 2, 1, np.random.default_rng(at).integers(1, 20, n - 2)]}
    for at, n in enumerate(LENGTHS)
]


def loss_sum(params, ids, mask):
    x = params["embed"][ids] + params["places"][None, : ids.shape[1]]
    heads = x.reshape(*ids.shape, 2, 4)
    x += jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    log_probs = jax.nn.log_softmax(x[:, :-1] @ params["embed"].T)
    return -(jnp.take_along_axis(log_probs, ids[:, 1:, None], -1)[..., 0] * mask[:, 1:]).sum()


ALONE = jax.jit(jax.value_and_grad(lambda p, ids: loss_sum(p, ids[None], jnp.ones_like(ids)[None])))
WAYS = {
    "dataset": lambda: PackedBatches(EXAMPLES, buckets=24, pad_to=12, num_epochs=2),
    "stream": lambda: pack_stream(EXAMPLES, buckets=24, pad_to=12, max_segments=6),
    "rows": lambda: PackedBatches(EXAMPLES, buckets=12, pad_to=12, rows=2),
    "shared": lambda: PackedBatches(EXAMPLES, buckets=24, pad_to=12, groups=np.arange(12) // 2),
}


@pytest.mark.parametrize(
    "way", ["dataset", *(pytest.param(x, marks=pytest.mark.heavy) for x in list(WAYS)[1:])]
)
def test_one_compilation_gives_the_loss_and_gradients_of_a_plain_loop(way):
    @jax.jit
    @chex.assert_max_traces(1)
    def step(ids, mask, layout):
        packed = jaxpack.packed(loss_sum, layout, argnums=(1, 2))
        return jax.value_and_grad(packed)(PARAMS, ids, mask)

    chex.clear_trace_counter()
    seen = set()
    for batch in WAYS[way]():
        ids, mask = (batch[name].reshape(-1, 12) for name in ("input_ids", "attention_mask"))
        if way == "shared":
            layout = jaxpack.plan_shared(ids, mask, capacity=24)
        else:
            layout = jaxpack.plan(mask, capacity=24)
        members = batch["example_ids"][batch["example_ids"] >= 0].tolist()
        alone = [ALONE(PARAMS, EXAMPLES[at]["input_ids"]) for at in members]
        expected = jax.tree.map(lambda *x: np.sum(x, 0), *alone)
        chex.assert_trees_all_close(step(ids, mask, layout), expected, rtol=1e-4, atol=1e-4)
        seen.update(members)
    assert len(seen) == len(EXAMPLES)
