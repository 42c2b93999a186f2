"""What the adapters share, under the smallest trainer that there could be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack import trainers
from jaxpack._transform.attempts import Attempt
from jaxpack.trainers._packing import NO_BUCKET, PACKS_LITTLE, TOO_FULL, Packing
from jaxpack.trainers._tokens import BatchTokens
from tests.backends import normal
from tests.processes import output_of

WEIGHTS = {"table": normal(0, 9, 8), "mix": normal(1, 8, 8)}


def loss(weights, batch):
    x = jnp.tanh((weights["table"][batch["ids"]] + batch["noise"][..., None]) @ weights["mix"])
    return (x.sum(-1) * batch["counts"]).sum()


def updated(weights, batch, loss=loss):
    return jax.tree.map(lambda x, g: x - 0.01 * g, weights, jax.grad(loss)(weights, batch))


def batch_of(lengths, counted=None, noise=0.0):
    """Its rows begin alike. The loss reads `counted` tokens of each."""
    mask = np.arange(16) < np.c_[lengths]
    ids = np.tile(np.arange(16, dtype=np.int32) % 9, (len(mask), 1))
    counts = np.float32(np.arange(16) < np.c_[counted or lengths])
    return {"ids": ids, "mask": mask, "counts": counts, "noise": noise * normal(2, *mask.shape)}


def train(batches, buckets=None, share_prefixes=False, loss=loss):
    """The stats, and how many attempts were made. The weights must be the padded run's."""
    packing = Packing(buckets, share_prefixes, None)
    weights = jax.tree.map(jnp.array, WEIGHTS)
    expected = WEIGHTS
    attempts = 0

    @jax.jit(donate_argnums=0)
    def step(weights, batch, layout):
        packing.count_compilation(batch)
        attempt = Attempt(layout)
        new = updated(weights, batch, attempt.packed(loss, 1))
        return attempt.undone_if_faulty(weights, new), attempt.outcome()

    def packed(layout):
        nonlocal weights, attempts
        attempts += 1
        weights, outcome = step(weights, batch, layout)
        return weights, outcome

    def padded():
        return updated(weights, batch, loss)

    for batch in batches:
        tokens = BatchTokens(batch["mask"], [batch["ids"]])
        weights = packing.run("step", tokens, packed, padded)
        expected = updated(expected, batch, loss)
    for name in WEIGHTS:
        np.testing.assert_allclose(weights[name], expected[name], atol=1e-5)
    return packing.stats(), attempts


def test_the_stats_count_each_batch_with_its_reason():
    batches = [batch_of([5, 2]), batch_of([16, 15]), batch_of([3, 3]), batch_of([9, 9])]
    with pytest.warns(UserWarning, match="runs padded: it fits no bucket") as said:
        stats, _ = train(batches, jaxpack.Buckets([8]))
    assert len(said) == 1
    assert stats == trainers.TrainerStats(2, {TOO_FULL: 1, NO_BUCKET: 1}, 8 + 32 + 8 + 32, 128, 1)
    assert str(stats).startswith("calls: 2 packed, 2 padded\n")
    assert str(stats).endswith("\ncompilations: 1")


def test_a_batch_whose_loss_reads_padding_runs_padded_from_the_same_state():
    batches = [batch_of([5, 2]), batch_of([5, 2], [5, 3]), batch_of([4, 2])]
    with pytest.warns(UserWarning, match=r"depends on the padding, .*test_packing.py:\d+ \(loss\)"):
        stats, attempts = train(batches)
    assert (stats.packed, stats.padded.total(), attempts) == (2, 1, 3)


def test_a_loss_that_always_reads_padding_is_tried_ever_more_rarely():
    with pytest.warns(UserWarning, match="depends on the padding"):
        stats, attempts = train([batch_of([5, 2], [5, 3])] * 40)
    assert (stats.packed, stats.padded.total(), attempts) == (0, 40, 6)


def test_rows_that_differ_in_what_they_share_are_packed_without_sharing():
    buckets = jaxpack.Buckets([6, 12])
    assert train([batch_of([6, 6])], buckets, share_prefixes=True)[0].tokens == 6
    with pytest.warns(UserWarning, match="Prefixes are not shared from now on"):
        stats, attempts = train([batch_of([6, 6], noise=1.0)] * 2, buckets, share_prefixes=True)
    assert (stats.packed, stats.tokens, attempts) == (2, 24, 3)


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
def test_a_model_that_hardly_packs_runs_padded_once_that_is_known():
    def recurrent(weights, batch):
        def step(state, x):
            state = jnp.tanh((state + x) @ weights["mix"])
            return state, state.sum(-1)

        x = weights["table"][batch["ids"]].swapaxes(0, 1)
        return (jax.lax.scan(step, jnp.zeros_like(x[0]), x)[1].T * batch["counts"]).sum()

    with pytest.warns(UserWarning, match="hardly any"):
        stats, attempts = train([batch_of([5, 2])] * 3, loss=recurrent)
    assert (stats.padded, attempts) == ({PACKS_LITTLE: 2}, 1)


def test_a_batch_with_no_token_at_all():
    assert train([batch_of([0, 0])], share_prefixes=True)[0].packed == 1


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (None, TypeError, "must be an array, got NoneType"),
        (np.ones((2, 4, 4)), ValueError, r"the mask .*\(2, 4, 4\)"),
        (np.array([[1, 7]]), ValueError, "the mask .*7"),
    ],
)
def test_a_bad_mask_is_refused_before_the_step(mask, error, message):
    with pytest.raises(error, match=message):
        Packing(None, False, None).run("step", BatchTokens(mask, []), None, None)


def test_another_kind_of_target_is_refused():
    with pytest.raises(TypeError, match="tunix trainer or learner, or a Keras model, but got dict"):
        trainers.enable_packing({})
    with pytest.raises(ValueError, match="not enabled on this dict"):
        trainers.stats({})
    assert trainers.disable_packing({}) == {}


def test_the_import_loads_neither_tunix_nor_keras():
    code = "import sys, jaxpack.trainers; print({'tunix', 'keras', 'flax'} & {*sys.modules})"
    assert output_of("-c", code) == "set()\n"
