"""Plain Keras models, each compared with its stock run."""

import copy
import pickle
import zipfile

import numpy as np
import pytest

import jaxpack
from jaxpack import trainers
from tests.jaxpack.trainers import keras_runs as k

keras = pytest.importorskip("keras")
as_keras_is_run = k.as_keras_is_run
pytestmark = pytest.mark.filterwarnings("error:.*(runs padded|packed packs|not shared)")
DATA = X, Y, WEIGHTS = k.next_tokens()


def tagger(**options):
    return k.compiled(k.tagger(dropout=0.25), **options)


def fitted(model):
    return k.fit(model, *DATA)


def assert_none_packed(make, run=fitted, reason="depends on the padding", **options):
    with pytest.warns(UserWarning, match=f"runs padded.*{reason}"):
        stats = k.stats_of_same_run(make, run, **options)
    assert stats.packed == 0 < stats.padded.total()


def test_fit_with_validation_and_a_last_batch_of_one_row():
    data = k.next_tokens([*k.LENGTHS, 3])
    stats = k.stats_of_same_run(
        tagger, lambda model: k.fit(model, *data, epochs=2, shuffle=True, validation_data=DATA)
    )
    k.assert_all_packed(stats, 10)


def test_the_methods_for_one_batch():
    def run(model):
        logits = model.predict_on_batch(X) * X["padding_mask"][..., None]
        return logits, model.train_on_batch(*DATA), model.test_on_batch(*DATA)

    k.assert_all_packed(k.stats_of_same_run(tagger, run), 3)


def test_predict_gives_0_on_padding():
    stock, model = k.twins(lambda: tagger(steps_per_execution=2))
    trainers.enable_packing(model)
    got, expected = (x.predict(X, batch_size=2, verbose=0) for x in (model, stock))
    k.assert_same(got, expected * X["padding_mask"][..., None])
    k.assert_all_packed(trainers.stats(model), 4)


OPTIONS = {
    "steps_per_execution": lambda: {"steps_per_execution": 3},
    "no jit": lambda: {"jit_compile": False},
    "eager": lambda: {"run_eagerly": True},
    "accumulation": lambda: {"optimizer": keras.optimizers.SGD(0.5, gradient_accumulation_steps=2)},
    "loss scaling": lambda: {
        "optimizer": keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(0.5), dynamic_growth_steps=2
        )
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_options_of_a_later_compile(name):
    def run(model):
        return k.fit(k.compiled(model, **OPTIONS[name]()), *k.next_tokens(k.LENGTHS * 2))

    k.assert_all_packed(k.stats_of_same_run(lambda: k.tagger(dropout=0.25), run), 4)


def test_empty_rows_and_weights_past_the_mask():
    x, y, _ = k.next_tokens([5, 0, 3, 1, 0, 0, 0, 0])
    weights = np.float32(k.text([6, 0, 4, 2, 0, 0, 0, 0])[1])
    k.assert_all_packed(k.stats_of_same_run(tagger, lambda model: k.fit(model, x, y, weights)), 2)


def test_a_full_batch_runs_padded_between_packed_ones():
    data = k.next_tokens([3, 4, 5, 6, 17, 17, 17, 17, 6, 5, 4, 3])
    stats = k.stats_of_same_run(tagger, lambda model: k.fit(model, *data))
    assert (stats.packed, stats.padded.total(), stats.compilations) == (2, 1, 2)


def test_a_metric_that_counts_the_padding_runs_padded():
    def run(model):
        return fitted(model), model.evaluate(*DATA[:2], sample_weight=WEIGHTS, verbose=0)

    assert_none_packed(lambda: tagger(metrics=["accuracy"], weighted_metrics=None), run)


def test_a_variable_that_keeps_the_padding_runs_padded():
    class Memory(keras.layers.Layer):
        def build(self, shape):
            self.last = self.add_weight((k.ROWS, *shape[1:]), "zeros", trainable=False)

        def call(self, x):
            self.last.assign(x)
            return x

        def compute_output_shape(self, shape):
            return shape

    assert_none_packed(lambda: k.compiled(k.tagger(last=Memory())))


class OwnStep(keras.Model):
    """It logs the mean logit, of the real tokens or of all."""

    counts_padding = False

    def train_step(self, state, data):
        x, *_ = data
        logits, _ = self.stateless_call(*state[:2], x)
        logs, state = super().train_step(state, data)
        where = None if self.counts_padding else x["padding_mask"]
        mean = logits.mean(-1).mean(where=where)
        return logs | {"logit": mean}, state


class CarelessStep(OwnStep):
    counts_padding = True


def logs_of_a_batch(model):
    return model.train_on_batch(*DATA, return_dict=True)


def test_a_train_step_of_ones_own_is_packed():
    stats = k.stats_of_same_run(lambda: k.compiled(k.tagger(OwnStep)), logs_of_a_batch)
    k.assert_all_packed(stats, 1)


def test_a_train_step_that_reads_the_padding_runs_padded():
    assert_none_packed(lambda: k.compiled(k.tagger(CarelessStep)), logs_of_a_batch)


def test_an_eager_model_that_reads_its_values_runs_padded():
    class OnTheHost(keras.Model):
        def test_step(self, state, data):
            logs, state = super().test_step(state, data)
            return logs | {"rounded": round(float(logs["loss"]), 2)}, state

    assert_none_packed(
        lambda: k.compiled(k.tagger(OnTheHost), run_eagerly=True),
        lambda model: model.evaluate(X, Y, sample_weight=WEIGHTS, batch_size=k.ROWS, verbose=0),
        "runs eagerly",
    )


def masking_zeros(name="tagger"):
    layers = (
        keras.layers.Embedding(k.VOCABULARY, 8, mask_zero=True),
        keras.layers.Dense(k.VOCABULARY),
    )
    return keras.Sequential([keras.Input((k.WIDTH,), dtype="int32"), *layers], name=name)


def fitted_on_ids(model):
    return k.fit(model, X["token_ids"], Y, validation_data=(X["token_ids"], Y))


def test_the_mask_of_an_embedding_weighs_the_loss():
    def make():
        return k.compiled(masking_zeros(), weighted_metrics=None)

    k.assert_all_packed(k.stats_of_same_run(make, fitted_on_ids, mask=lambda x: x != 0), 4)


def test_the_mask_of_an_embedding_reaches_the_metrics_only_where_it_does_in_keras():
    with pytest.warns(UserWarning, match="runs padded"):
        stats = k.stats_of_same_run(
            lambda: k.compiled(masking_zeros()), fitted_on_ids, mask=lambda x: x != 0
        )
    assert (stats.packed, stats.padded.total()) == (2, 2)


def test_a_frozen_output_keeps_its_mask_for_the_metrics():
    def make():
        ids = keras.Input((k.WIDTH,), dtype="int32")
        frozen = masking_zeros("frozen")
        frozen.trainable = False
        model = keras.Model(ids, [masking_zeros()(ids), frozen(ids)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return k.compiled(model, loss=[loss, loss], weighted_metrics=[None, "accuracy"])

    stats = k.stats_of_same_run(
        make, lambda model: k.fit(model, X["token_ids"], [Y, Y]), mask=lambda x: x != 0
    )
    k.assert_all_packed(stats, 2)


def test_the_grids_of_packed_batches():
    examples = [{"input_ids": ids[mask]} for ids, mask in zip(*k.text(k.LENGTHS * 2), strict=True)]
    grids = list(jaxpack.data.PackedBatches(examples, buckets=32, pad_to=k.WIDTH))

    def batches():
        for grid in grids:
            x = {name: grid[name] for name in ("input_ids", "attention_mask")}
            yield x, grid["input_ids"], grid["attention_mask"]

    stats = k.stats_of_same_run(
        lambda: k.compiled(k.tagger(names=("input_ids", "attention_mask"))),
        lambda model: k.fit(model, batches(), batch_size=None, steps_per_epoch=len(grids)),
    )
    k.assert_all_packed(stats, len(grids))


def test_dropout_ends_the_sharing_of_prefixes_but_not_the_packing():
    x, y, weights = k.next_tokens([9, 8, 7, 8] * 2)
    x["token_ids"][:, :6] = x["token_ids"][0, :6]
    with pytest.warns(UserWarning, match="not shared"):
        stats = k.stats_of_same_run(
            tagger, lambda model: k.fit(model, x, y, weights), share_prefixes=True
        )
    k.assert_all_packed(stats, 2)


def test_what_is_saved_holds_no_trace_of_packing(tmp_path):
    def make():
        return k.compiled(masking_zeros(), weighted_metrics=None)

    def saved(name):
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
        with zipfile.ZipFile(tmp_path / f"{name}.keras") as archive:
            files = [archive.read(x) for x in ("config.json", "model.weights.h5")]
        return files, (tmp_path / f"{name}.weights.h5").read_bytes()

    model = trainers.enable_packing(make(), mask=lambda x: x != 0)
    fitted_on_ids(model)
    packed = saved("packed")
    model.load_weights(tmp_path / "packed.weights.h5")
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        k.assert_same(other.get_weights(), model.get_weights())
        with pytest.raises(ValueError, match="not enabled"):
            trainers.stats(other)
    trainers.disable_packing(model)
    assert packed == saved("stock")


def test_packing_may_begin_and_end_in_the_middle_of_a_run():
    stock, model = k.twins(tagger)
    seen = []

    class Switch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 0:
                trainers.enable_packing(self.model)
            elif epoch == 1:
                seen.append(trainers.stats(self.model))
                trainers.disable_packing(self.model)

    got = k.fit(model, *DATA, epochs=3, callbacks=[Switch()])
    k.assert_same(got, k.fit(stock, *DATA, epochs=3))
    k.assert_same(k.variables_of(model), k.variables_of(stock))
    k.assert_all_packed(*seen, 2)
    assert vars(model).keys() == vars(stock).keys()


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (None, r"int32\[4, 16\].*padding_mask.*mask=lambda"),
        (
            lambda batch: batch[0] != 0,
            r"mask= function gets the model's inputs.*returned bool\[16\]",
        ),
        (lambda batch: batch["mask"], "mask= function gets the model's inputs.*it raised"),
        (lambda x: x, "the mask"),
    ],
)
def test_a_missing_or_wrong_mask_is_an_error_that_leaves_the_weights(mask, words):
    model = trainers.enable_packing(k.compiled(masking_zeros()), mask=mask)
    before = model.get_weights()
    with pytest.raises(ValueError, match=words):
        fitted_on_ids(model)
    k.assert_same(model.get_weights(), before)


def test_an_interruption_leaves_the_weights_of_the_step(monkeypatch):
    def interrupt(outcome):
        raise KeyboardInterrupt

    stock, model = k.twins(tagger)
    monkeypatch.setattr("jaxpack._transform.attempts.Outcome.fault", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted(trainers.enable_packing(model))
    k.fit(stock, *DATA, steps_per_epoch=1)
    k.assert_same(model.get_weights(), stock.get_weights())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda patch: patch.setattr(keras.config, "backend", lambda: "torch"),
            "KERAS_BACKEND=jax",
        ),
        (lambda patch: patch.delattr("keras.src.backend.common.masking.get_keras_mask"), "no get_"),
        (lambda patch: patch.setattr(keras.config, "is_nnx_enabled", lambda: True), "NNX mode"),
        (
            lambda patch: patch.delattr(owner_of("_make_function"), "_make_function"),
            "_make_function",
        ),
    ],
)
def test_a_keras_that_cannot_be_entered_is_an_error(monkeypatch, change, words):
    model = masking_zeros()
    names = set(vars(model))
    change(monkeypatch)
    with pytest.raises(NotImplementedError, match=words):
        trainers.enable_packing(model)
    assert set(vars(model)) == names


def owner_of(name):
    return next(kind for kind in keras.Model.__mro__ if name in vars(kind))


def test_a_model_that_makes_its_own_step_function_is_an_error():
    class OwnMaker(keras.Model):
        def make_train_function(self, force=False):
            super().make_train_function(force)

    with pytest.raises(NotImplementedError, match="its own make_train_function"):
        trainers.enable_packing(k.tagger(OwnMaker))
