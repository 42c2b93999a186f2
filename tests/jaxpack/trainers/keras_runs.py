"""Tiny Keras models and batches, and the comparison of a packed run with the stock one."""

import contextlib
import os

import jax
import numpy as np
import pytest

from jaxpack import trainers

os.environ.setdefault("KERAS_BACKEND", "jax")
with contextlib.suppress(ImportError):
    import keras

VOCABULARY = 40
WIDTH = 16
ROWS = 4
LENGTHS = (9, 2, 5, 3, 4, 7, 1, 6)


@pytest.fixture(autouse=True)
def as_keras_is_run():
    with jax.numpy_rank_promotion("allow"):
        yield


def text(lengths=LENGTHS, width=WIDTH):
    """The ids, with 0 on padding, and their mask."""
    mask = np.arange(width) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(1, VOCABULARY, mask.shape) * mask
    return ids.astype(np.int32), mask


def next_tokens(lengths=LENGTHS):
    """`x`, `y` and `sample_weight`, as keras-hub's preprocessor makes them."""
    ids, mask = text(lengths, WIDTH + 1)
    x = {"token_ids": ids[:, :-1], "padding_mask": mask[:, :-1]}
    return x, ids[:, 1:], mask[:, 1:].astype(np.float32)


def tagger(kind=None, dropout=0.0, last=lambda x: x, names=("token_ids", "padding_mask")):
    """A plain causal model, which is not compiled."""
    ids = keras.Input((WIDTH,), dtype="int32", name=names[0])
    mask = keras.Input((WIDTH,), dtype="bool", name=names[1])
    x = keras.layers.Embedding(VOCABULARY, 8)(ids)
    attention = keras.layers.MultiHeadAttention(2, 4, use_bias=False)
    x += attention(x, x, attention_mask=mask[:, None], use_causal_mask=True)
    x = keras.layers.Dropout(dropout)(x)
    logits = keras.layers.Dense(VOCABULARY)(last(x))
    return (kind or keras.Model)(dict(zip(names, (ids, mask), strict=True)), logits)


def compiled(model, **options):
    """Adam would turn the rounding of a gradient that should be 0 into a whole step."""
    usual = {
        "optimizer": keras.optimizers.SGD(0.5, momentum=0.5),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "weighted_metrics": ["accuracy"],
    }
    model.compile(**usual | options)
    return model


def fit(model, x, y=None, sample_weight=None, **options):
    options = {"batch_size": ROWS, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, sample_weight=sample_weight, **options).history


def variables_of(model):
    """With the seeds, the metrics and the optimizer's state."""
    optimizer = getattr(model, "optimizer", None)
    groups = model.variables, model.metrics_variables, optimizer.variables if optimizer else []
    return [np.asarray(x.value) for group in groups for x in group]


def assert_same(ours, theirs, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(
            a, b, rtol=tolerance * (np.asarray(a).dtype.kind == "f"), atol=tolerance
        )


def twins(make):
    def seeded():
        keras.utils.set_random_seed(0)
        return make()

    return seeded(), seeded()


def stats_of_same_run(make, run, tolerance=2e-5, **options):
    """Run a stock model and a packed one, and check their results and all their variables."""
    stock, model = twins(make)
    trainers.enable_packing(model, **options)
    results = []
    for each in (model, stock):
        keras.utils.set_random_seed(1)
        results.append((run(each), variables_of(each)))
    assert_same(*results, tolerance)
    return trainers.stats(model)


def assert_all_packed(stats, calls):
    assert (stats.packed, stats.padded) == (calls, {})
    assert stats.tokens < stats.slots
