"""`token_log_probs`: its arguments, its derivative, and how it is split between devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxpack._core.arrays import AnyArray, is_traced
from jaxpack._core.attention import read_soft_cap
from jaxpack._core.checks import Faults, check_same_shape
from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.sizes import static_int
from jaxpack._jax import logits
from jaxpack._jax.arrays import Arrays, in_jax_dtype, integers, vary_together
from jaxpack._jax.checks import verify
from jaxpack._jax.logits import OutputLayer, Scoring
from jaxpack._jax.routes import jitted
from jaxpack._jax.shards import MeshAxes, Placement, Split, on_shards

PerToken = Float[Array, "*tokens"]


@overload
def token_log_probs(
    hidden: ArrayLike, kernel: ArrayLike, labels: ArrayLike, *, entropy: Literal[True], **_: Any
) -> tuple[Array, Array]: ...
@overload
def token_log_probs(hidden: ArrayLike, kernel: ArrayLike, labels: ArrayLike, **_: Any) -> Array: ...
def token_log_probs(  # type: ignore[misc]
    hidden: Float[ArrayLike, "*tokens width"],
    kernel: Float[ArrayLike, "width vocabulary"],
    labels: Integer[ArrayLike, "*tokens"],
    *,
    bias: Float[ArrayLike, " vocabulary"] | None = None,
    soft_cap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    ignore_index: int = IGNORED_LABEL,
    max_labels: int | None = None,
    chunk_size: int = 1024,
    check: bool = True,
) -> PerToken | tuple[PerToken, PerToken]:
    """`log_softmax(hidden @ kernel + bias)` at each label, without forming all the logits.

    The tokens and the kernel may be sharded, and each device then does its own share of the work.

    >>> jnp.exp(token_log_probs(jnp.ones((2, 3)), jnp.zeros((3, 4)), [2, -100]))
    Array([0.25, 1.  ], dtype=float32)

    Args:
        hidden: `(*tokens, width)`.
        kernel: `(width, vocabulary)`, the output layer. For tied embeddings pass `embedding.T`.
        labels: `(*tokens,)` integers.
        bias: `(vocabulary,)`.
        soft_cap: the logits become `soft_cap * tanh(logits / soft_cap)`.
        temperature: divides the logits, after the cap.
        entropy: also return the entropy of each token's distribution. It has a gradient.
        ignore_index: the label of a token that is not scored.
        max_labels: the most tokens that are scored along the last axis of `labels`. The output
            layer then runs on only this many.
        chunk_size: neither pass holds more than `(tokens, chunk_size)` logits on a device.
        check: stop on a label outside the vocabulary, or on more than `max_labels` of them.
            Unchecked, the first gives `-inf`, and a token for which there is no room gives NaN.

    Returns:
        `(*tokens,)` in float32 or wider, with 0 where the label is ignored. With `entropy`, a pair
        of those: the log-probabilities and the entropies.

    Raises:
        ValueError: if the shapes do not fit together, an option is out of range, a label is outside
            the vocabulary, or there are too many labels.
        TypeError: if `soft_cap` or `temperature` is traced.
    """
    states = in_jax_dtype("hidden", hidden)
    matrix = in_jax_dtype("kernel", kernel)
    targets = integers("labels", labels)
    if matrix.ndim != 2 or states.shape[-1:] != matrix.shape[:1] or not matrix.shape[1]:
        raise ValueError(
            f"kernel has shape {matrix.shape}, but must be (width, vocabulary) for hidden states "
            f"of shape {states.shape}. Transpose an embedding table."
        )
    vocabulary = matrix.shape[1]
    check_same_shape("labels", targets.shape, "hidden's tokens", states.shape[:-1])
    shift = None if bias is None else in_jax_dtype("bias", bias)
    if shift is not None:
        check_same_shape("bias", shift.shape, "the vocabulary", (vocabulary,))
    if is_traced(soft_cap, temperature):
        raise TypeError("soft_cap and temperature must be static.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0 and finite, got {temperature}.")
    scoring = Scoring(
        read_soft_cap(soft_cap),
        float(temperature),
        bool(entropy),
        static_int("ignore_index", ignore_index, minimum=None),
        None if max_labels is None else static_int("max_labels", max_labels, minimum=1),
        static_int("chunk_size", chunk_size, minimum=1),
        # A `default_matmul_precision` block may have ended by the time the backward pass is traced.
        jax.default_matmul_precision.value,
    )
    targets = targets.astype(np.int32) if targets.dtype.itemsize < 4 else targets
    if check:
        verify(functools.partial(_label_faults, vocabulary, scoring), targets)
    scores = _log_probs(scoring, states, targets, matrix, shift)
    return (scores[0], scores[1]) if entropy else scores[0]


def _label_faults(vocabulary: int, scoring: Scoring, labels: AnyArray) -> Faults:
    counts = labels != np.int32(scoring.ignored)
    outside = ((labels < 0) | (labels >= vocabulary)) & counts
    yield (
        outside.any(),
        lambda: (
            f"labels holds {labels[outside][0]}, but the vocabulary has {vocabulary} entries and "
            f"ignore_index is {scoring.ignored}."
        ),
    )
    if scoring.max_labels is not None and labels.ndim:
        most = counts.sum(-1).max(initial=0)
        yield (
            most > scoring.max_labels,
            lambda: f"a row has {most} labels, but max_labels is {scoring.max_labels}. Raise it.",
        )


@jitted("token_log_probs", 0)
def _log_probs(
    scoring: Scoring, hidden: AnyArray, labels: AnyArray, kernel: AnyArray, bias: AnyArray | None
) -> Arrays:
    dtype = jnp.result_type(hidden, kernel)
    arrays = jax.tree.leaves((hidden.astype(dtype), labels, kernel.astype(dtype), bias))
    return _scores(scoring, OutputLayer(*vary_together(*arrays)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(scoring: Scoring, layer: OutputLayer) -> Arrays:
    return _forward(scoring, layer)[0]


def _forward(scoring: Scoring, layer: OutputLayer) -> tuple[Arrays, tuple[OutputLayer, Arrays]]:
    top, logsumexp, *scores = _run(logits.forward, scoring, [0] * (3 + scoring.entropy), layer)
    return tuple(scores), (layer, (top, logsumexp, *scores[1:]))


def _backward(
    scoring: Scoring, saved: tuple[OutputLayer, Arrays], d_scores: Arrays
) -> tuple[OutputLayer]:
    layer, kept = saved
    like = [0, 2] if layer.bias is None else [0, 2, 3]
    d_hidden, *d_weights = _run(logits.backward, scoring, like, layer, kept, d_scores)
    return (OutputLayer(d_hidden, None, *d_weights),)  # type: ignore[arg-type]


_scores.defvjp(_forward, _backward)


def _run(
    half: Callable[..., Arrays],
    scoring: Scoring,
    like: list[int],
    layer: OutputLayer,
    *of_tokens: Arrays,
) -> Arrays:
    arrays, structure = jax.tree.flatten((layer, *of_tokens))
    tokens = [f"tokens{i}" for i in range(layer.labels.ndim)]
    weights = [["width", "vocabulary"], ["vocabulary"]][: 1 if layer.bias is None else 2]
    names = [tokens, tokens, *weights, *(tokens for _ in jax.tree.leaves(of_tokens))]

    def place(found: Placement, count: Callable[[MeshAxes], int]) -> Placement:
        # With the width split, the devices would have to add up every chunk of logits.
        columns = (*found.get("vocabulary", ()), *found.get("width", ()))
        traded = {} if layer.kernel.shape[1] % count(columns) else {"vocabulary": columns}
        return {**found, **traded, "width": ()}

    def local(placement: Placement, *shards: Array) -> Arrays:
        of_tokens = tuple(axis for name in tokens for axis in placement.get(name, ()))
        axes = logits.Axes(of_tokens, placement.get("vocabulary", ()))
        return half(scoring, axes, *jax.tree.unflatten(structure, shards))

    return on_shards(Split(local, names, like, place), *arrays)
