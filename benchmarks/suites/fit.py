"""Keras' `fit`, with and without `trainers.enable_packing`."""

from collections.abc import Iterator

import numpy as np

from benchmarks import long_runs, zoo
from benchmarks.batches import tokens_saved
from benchmarks.harness import Figure
from jaxpack import trainers

ROWS = 16
SIZE = zoo.Size(length=128)


def _fitted(ids: np.ndarray, mask: np.ndarray, is_packed: bool) -> long_runs.LongRun:
    """With the default `compile`. The labels are those that the model's preprocessor would make."""
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    sizes = SIZE.vocabulary, SIZE.layers, SIZE.heads, SIZE.width, 4 * SIZE.width
    backbone = keras_hub.models.GPT2Backbone(*sizes, dropout=0.0, max_sequence_length=SIZE.length)
    model = keras_hub.models.GPT2CausalLM(backbone)
    if is_packed:
        trainers.enable_packing(model)
    x = {"token_ids": ids[:, :-1], "padding_mask": mask}
    weights = np.pad(mask[:, 1:], [(0, 0), (0, 1)]).astype(np.float32)
    with long_runs.recorded() as (run, end_step):

        class Clock(keras.callbacks.Callback):
            def on_train_batch_end(self, batch: int, logs: dict) -> None:
                end_step(logs["loss"])

        options = {"batch_size": ROWS, "shuffle": False, "verbose": 0, "callbacks": [Clock()]}
        model.fit(x, ids[:, 1:], sample_weight=weights, **options)
    return run


def gpt2(device: str) -> Iterator[Figure]:
    """A whole run at a fixed width, with new lengths at every step."""
    mask = long_runs.masks_of_run(ROWS, SIZE.length).reshape(-1, SIZE.length)
    ids = np.random.default_rng(1).integers(1, SIZE.vocabulary, (len(mask), SIZE.length + 1))
    # The packed run goes first, so it pays for whatever a process does only once.
    packed, stock = (_fitted(ids.astype(np.int32), mask, x) for x in (True, False))
    work = f"Keras' fit of keras-hub's GPT-2, {len(stock.losses)} steps of {ROWS} x {SIZE.length}"
    yield from long_runs.figures_of(work, stock, packed, tokens_saved(mask))


PARTS = (gpt2,)
