"""Keras' steps, packed. Each takes the state and a batch, and returns its outputs and the state.

The predictions are 0 on padding once they leave `packed`. So whatever reads them, such as a metric
or a step of the user's own, runs inside it, where a dependence on the padding is found.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpack._transform.attempts import Attempt
from jaxpack._transform.trace.arguments import is_array
from jaxpack.trainers._patches import cannot_enter, patched

Step = Callable[[Any, Any], tuple[Any, Any]]


def mask_reader() -> Callable[[Any], Any]:
    """The function that gives the mask which Keras has tied to an array, or None."""
    try:
        from keras.src.backend.common.masking import get_keras_mask
    except ImportError:
        cannot_enter("keras", "it has no get_keras_mask")
    return get_keras_mask


def stock_step(model: Any, kind: str) -> Step:
    if kind != "predict":
        return getattr(model, f"{kind}_step")

    def step(state: Any, data: Any) -> tuple[Any, Any]:
        outputs, non_trainable = model.predict_step(state, data)
        return outputs, (state[0], non_trainable)

    return step


def packed_step(model: Any, kind: str, attempt: Attempt) -> Step:
    import keras

    if kind == "train" and getattr(model.train_step, "__func__", None) is keras.Model.train_step:
        return functools.partial(_train_step_around_packed, model, attempt)
    step = stock_step(model, kind)
    if kind == "predict":
        return functools.partial(_run_packed, attempt, step)

    def checked(state: Any, data: Any) -> tuple[Any, Any]:
        logs, state = step(state, data)
        return (logs, _sums(logs)), state

    def whole_step(state: Any, data: Any) -> tuple[Any, Any]:
        (logs, _), state = _run_packed(attempt, checked, state, data)
        return logs, state

    return whole_step


def _train_step_around_packed(
    model: Any, attempt: Attempt, state: Any, data: Any
) -> tuple[Any, Any]:
    """Keras' own step, with its `grad` around `packed`, so attention's backward pass packs too.

    The metrics move into the loss, which hands their logs on in the place of the predictions.
    """
    compute_loss = model.compute_loss_and_updates
    update_metrics = model._update_metrics_variables
    calls = []

    def packed_loss(
        trainable: Any, non_trainable: Any, metrics: Any, *batch: Any, **options: Any
    ) -> tuple[Any, Any]:
        def with_metrics(variables: Any, batch: Any) -> tuple[Any, Any]:
            def loss_of(weights: Any) -> Any:
                return compute_loss(weights, *variables, *batch, **options)

            x, y, sample_weight = batch
            loss, (unscaled, y_pred, non_trainable, metrics) = loss_of(trainable)
            y_pred = _as_grad_returns(y_pred, loss_of, trainable)
            logs, metrics = update_metrics(metrics, unscaled, x, y, y_pred, sample_weight)
            return (loss, unscaled, logs, _sums(logs)), (non_trainable, metrics)

        calls.append("loss")
        outputs, variables = _run_packed(attempt, with_metrics, (non_trainable, metrics), batch)
        loss, unscaled, logs, _ = outputs
        return loss, (unscaled, logs, *variables)

    def updated_already(metrics: Any, loss: Any, x: Any, y: Any, logs: Any, weights: Any) -> Any:
        calls.append("metrics")
        return logs, metrics

    with patched(
        model, compute_loss_and_updates=packed_loss, _update_metrics_variables=updated_already
    ):
        result = model.train_step(state, data)
    if calls != ["loss", "metrics"]:
        cannot_enter("keras", "its train_step does not compute one loss and then the metrics")
    return result


def _as_grad_returns(y_pred: Any, loss_of: Callable[[Any], Any], weights: Any) -> Any:
    """The predictions as Keras' metrics get them in training.

    Keras ties a mask to an array by its identity. `grad` returns a new array for each prediction
    that it differentiates, so the metrics see no mask on those, but do see one on the others.
    """
    get_keras_mask = mask_reader()
    leaves, structure = jax.tree.flatten(y_pred)
    keeps_mask = [get_keras_mask(x) is not None for x in leaves]

    def try_it(weights: Any) -> None:
        _, returned, *_ = jax.vjp(loss_of, weights, has_aux=True)[2]
        keeps_mask[:] = [get_keras_mask(x) is not None for x in jax.tree.leaves(returned)]

    if any(keeps_mask):
        jax.eval_shape(try_it, weights)
    pairs = zip(leaves, keeps_mask, strict=True)
    returned = [x if keeps else jax.lax.stop_gradient(x) for x, keeps in pairs]
    return jax.tree.unflatten(structure, returned)


def _run_packed(attempt: Attempt, step: Step, state: Any, data: Any) -> tuple[Any, Any]:
    """Only the variables that change are returned through `packed`, so no frozen one is copied."""
    before, structure = jax.tree.flatten(state)

    def changes(data: Any) -> Any:
        outputs, after = step(state, data)
        pairs = zip(before, jax.tree.leaves(after), strict=True)
        changed = [None if new is old else new for old, new in pairs]
        return outputs, changed, _sums(changed)

    outputs, changed, _ = attempt.packed(changes, 0)(data)
    pairs = zip(before, changed, strict=True)
    after = [old if new is None else new for old, new in pairs]
    return outputs, jax.tree.unflatten(structure, after)


def _sums(tree: Any) -> list[Any]:
    """Results that read every entry. With them, an entry on padding is a fault, and not a 0."""
    return [x.sum() for x in jax.tree.leaves(tree) if is_array(x) and x.ndim]
