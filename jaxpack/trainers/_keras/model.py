"""Giving one model step functions that choose, on the host, how each batch runs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxpack._transform.attempts import Attempt, Outcome
from jaxpack._transform.run.grid import AnyLayout
from jaxpack.trainers._keras.batches import tokens_of
from jaxpack.trainers._keras.steps import mask_reader, packed_step, stock_step
from jaxpack.trainers._packing import Packing
from jaxpack.trainers._patches import cannot_enter, patched, require_attributes

_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)
_STATES = {"train": _GROUPS, "test": (*_GROUPS[:2], _GROUPS[3]), "predict": _GROUPS[:2]}
"""The variables in the state of each kind of step."""
_HOOKS = (
    "_get_state_sharding_spec",
    "_jit_compile",
    "_make_function",
    "_update_metrics_variables",
    "compute_loss_and_updates",
    "jax_state_sync",
)


@contextlib.contextmanager
def packed_model(model: Any, packing: Packing) -> Iterator[None]:
    """`compile` drops the step functions, so it is the methods that make them that are replaced."""
    makers = {
        f"make_{kind}_function": functools.partial(_make_function, model, packing, kind)
        for kind in _STATES
    }
    _check(model, list(makers))
    try:
        with patched(model, **makers):
            _remake_functions(model)
            yield
    finally:
        _remake_functions(model)


def _check(model: Any, makers: list[str]) -> None:
    import keras

    if (backend := keras.config.backend()) != "jax":
        raise NotImplementedError(
            f"jaxpack packs Keras models on the JAX backend, but Keras runs on {backend}. "
            "Set KERAS_BACKEND=jax before you import keras."
        )
    if getattr(keras.config, "is_nnx_enabled", bool)():
        cannot_enter("keras", "its NNX mode is on (KERAS_NNX_ENABLED)")
    require_attributes(model, "keras", *_HOOKS, *makers)
    mask_reader()
    for name in makers:
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
            raise NotImplementedError(
                f"This {type(model).__name__} has its own {name}, which packing would replace. "
                "Override train_step, test_step or predict_step instead."
            )


def _remake_functions(model: Any) -> None:
    """They are not just dropped, since a callback may be calling from a loop that uses them."""
    for kind in _STATES:
        if getattr(model, f"{kind}_function") is not None:
            model.jax_state_sync()
            getattr(model, f"make_{kind}_function")(force=True)


def _make_function(model: Any, packing: Packing, kind: str, force: bool = False) -> None:
    if force or getattr(model, f"{kind}_function") is None:
        step = _HostStep(model, packing, kind)
        # Keras adds its loop for `steps_per_execution`, and must not trace that.
        with patched(model, _jit_compile=False):
            function = model._make_function(step, concatenate_outputs=kind == "predict")
        setattr(model, f"{kind}_function", function)


def _row_axes() -> list[str] | None:
    """The packed tokens are split over these axes alone, since the others split the weights."""
    import keras

    distribution = keras.distribution.distribution()
    return distribution and [distribution.batch_dim_name]


class _NotTraceable(Exception):
    """A step that Keras runs without `jit` may do what no trace can, such as to read a value."""


class _HostStep:
    """Stands in for one of Keras' jitted steps."""

    def __init__(self, model: Any, packing: Packing, kind: str) -> None:
        self._model = model
        self._packing = packing
        self._kind = kind
        self._is_jitted = model.jit_compile and not model.run_eagerly
        self._why_not_traceable = ""
        stock = stock_step(model, kind)
        row_axes = _row_axes()

        def padded(state: Any, data: Any) -> tuple[Any, Any]:
            packing.count_compilation(state, data)
            return stock(state, data)

        def packed(state: Any, data: Any, layout: AnyLayout) -> tuple[Any, Any]:
            packing.count_compilation(state, data)
            attempt = Attempt(layout, row_axes)
            outputs, after = packed_step(model, kind, attempt)(state, data)
            return (outputs, attempt.outcome()), attempt.undone_if_faulty(state, after)

        self._padded, self._packed = map(self._jitted, (padded, packed))

    def _jitted(self, step: Any) -> Any:
        """As Keras would."""
        import keras

        if not self._is_jitted:
            return step
        step.__name__ += f"_{self._kind}_step"
        shardings = None
        if keras.distribution.distribution() is not None:
            of_group = dict(zip(_GROUPS, self._model._get_state_sharding_spec(), strict=True))
            shardings = None, tuple(of_group[name] for name in _STATES[self._kind])
        return jax.jit(step, donate_argnums=0, out_shardings=shardings)

    def __call__(self, state: Any, data: Any) -> tuple[Any, Any]:
        # Each step uses up the state that it is given, even one that has a fault.
        def packed(layout: AnyLayout) -> tuple[Any, Outcome]:
            nonlocal state
            try:
                result, state = self._packed(state, data, layout)
            except Exception as error:
                if self._is_jitted:
                    raise
                raise _NotTraceable(type(error).__name__) from error
            return result

        def padded() -> Any:
            nonlocal state
            outputs, state = self._padded(state, data)
            return outputs

        try:
            outputs = self._run(data, packed, padded)
        except BaseException:
            self._hand_back(state)
            raise
        return outputs, state

    def _run(self, data: Any, packed: Any, padded: Any) -> Any:
        tokens = tokens_of(data, self._packing.mask)
        if not self._why_not_traceable:
            try:
                return self._packing.run(self._kind, tokens, packed, padded)
            except _NotTraceable as error:
                self._why_not_traceable = f"the model runs eagerly, and tracing it raised {error}."
        return self._packing.run_padded(self._why_not_traceable, tokens.mask.size, padded)

    def _hand_back(self, state: Any) -> None:
        """Keras empties the variables while it loops, so an error or Ctrl-C would lose them."""
        if not any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state)):
            self._model._jax_state = dict(zip(_STATES[self._kind], state, strict=True))
            self._model.jax_state_sync()
