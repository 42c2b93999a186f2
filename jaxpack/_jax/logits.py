"""Both passes of `token_log_probs` on one device, a chunk of the vocabulary at a time.

The device may hold only some of the tokens and some of the vocabulary. It sends nothing until its
loop has ended.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._jax.arrays import Arrays
from jaxpack._jax.shards import MeshAxes


class Scoring(NamedTuple):
    """The static arguments of `token_log_probs`."""

    soft_cap: float | None
    temperature: float
    entropy: bool
    ignored: int
    max_labels: int | None
    chunk_size: int
    precision: lax.PrecisionLike


class OutputLayer(NamedTuple):
    hidden: Array
    labels: Array
    kernel: Array
    bias: Array | None = None


class Axes(NamedTuple):
    """The mesh axes over which the rest of the tokens, and of the vocabulary, lie."""

    tokens: MeshAxes
    vocabulary: MeshAxes


class _Scored:
    """The tokens that have a label. Under `max_labels` they are moved to the front of their row."""

    def __init__(self, scoring: Scoring, labels: Array) -> None:
        self._counts = labels != np.int32(scoring.ignored)
        self._bound = scoring.max_labels
        self._are_moved = self._bound is not None and self._bound < (1, *labels.shape)[-1]

    def taken(self, x: Array) -> Array:
        x = jnp.where(self._like(self._counts, x), x, 0)
        if not self._are_moved:
            return x
        order = jnp.argsort(~self._counts, axis=-1, stable=True)[..., : self._bound]
        return jnp.take_along_axis(x, self._like(order, x), self._counts.ndim - 1, mode="clip")

    def put_back(self, x: Array) -> Array:
        """With 0 on an ignored token, and NaN on one that found no room."""
        if self._are_moved:
            ranks = self._like(self._counts.cumsum(-1, dtype=jnp.int32) - 1, x)
            x = jnp.take_along_axis(x, ranks, self._counts.ndim - 1, mode="fill")
        return jnp.where(self._like(self._counts, x), x, 0)

    @staticmethod
    def _like(of_tokens: Array, x: Array) -> Array:
        return jnp.expand_dims(of_tokens, range(of_tokens.ndim, x.ndim))


class _Chunks:
    """The logits of the scored tokens, for one device's columns of the kernel."""

    def __init__(self, scoring: Scoring, axes: Axes, layer: OutputLayer) -> None:
        self.scoring = scoring
        self.layer = layer
        self.scored = _Scored(scoring, layer.labels)
        self.hidden = self.scored.taken(layer.hidden)
        self.wide = jnp.promote_types(self.hidden.dtype, jnp.float32)
        self.dot = functools.partial(
            jnp.einsum, precision=scoring.precision, preferred_element_type=self.wide
        )
        self.columns = layer.kernel.shape[1]
        self.labels = self.scored.taken(layer.labels).astype(jnp.int32)
        if axes.vocabulary:
            self.labels -= lax.axis_index(axes.vocabulary) * self.columns
        self.size = min(scoring.chunk_size, self.columns)
        self.numbers = jnp.arange(-(-self.columns // self.size), dtype=jnp.int32)

    def read(self, x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, x.ndim - 1)

    def logits(self, i: Array) -> Arrays:
        """Chunk `i`: its first column, all its columns, their logits, and the logits' slopes."""
        soft_cap, temperature = self.scoring[:2]
        *_, kernel, bias = self.layer
        # The last chunk steps back to stay inside, and hides the columns that it would repeat.
        start = jnp.minimum(i * self.size, self.columns - self.size)
        columns = start + jnp.arange(self.size, dtype=jnp.int32)
        columns = jnp.expand_dims(columns, range(self.labels.ndim))
        is_new = columns >= i * self.size
        part = self.read(kernel, start)
        logits = self.dot("...w,wv->...v", self.hidden, part)
        slopes = is_new.astype(self.wide) / temperature
        if bias is not None:
            logits += self.read(bias, start).reshape(columns.shape).astype(self.wide)
        if soft_cap is not None:
            ratios = jnp.tanh(logits / soft_cap)
            logits = soft_cap * ratios
            slopes = slopes * (1 - ratios**2)
        return start, columns, jnp.where(is_new, logits / temperature, -jnp.inf), slopes


class _Sums(NamedTuple):
    """What is known of each token's softmax from some of the columns."""

    top: Array
    chosen: Array
    """The label's logit, or `-inf` if it is in none of them."""
    total: Array
    """The sum of `exp(logit - top)`."""
    moment: Array | None = None
    """The sum of `exp(logit - top) * (logit - top)`, for the entropy."""

    def under(self, top: Array) -> "_Sums":
        gap = self.top - top
        total = self.total * jnp.exp(gap)
        moment = None if self.moment is None else self.moment * jnp.exp(gap) + _times(total, gap)
        return _Sums(top, self.chosen, total, moment)


def _times(weights: Array, logs: Array) -> Array:
    """A weight of 0 gives 0, though its log is `-inf`."""
    return weights * jnp.where(weights == 0, 0, logs)


def forward(scoring: Scoring, axes: Axes, layer: OutputLayer) -> Arrays:
    """Each token's top logit, its log-total under that, its log-probability and any entropy."""
    chunks = _Chunks(scoring, axes, layer)

    def step(sums: _Sums, i: Array) -> tuple[_Sums, None]:
        start, _, logits, _ = chunks.logits(i)
        top, chosen, total, moment = sums.under(jnp.maximum(sums.top, logits.max(-1)))
        lowered = logits - top[..., None]
        weights = jnp.exp(lowered)
        column = chunks.labels - start
        at_label = jnp.take_along_axis(logits, column[..., None], -1, mode="clip")[..., 0]
        is_here = (chunks.labels >= i * chunks.size) & (column < chunks.size)
        if moment is not None:
            moment += _times(weights, lowered).sum(-1)
        return _Sums(
            top, jnp.where(is_here, at_label, chosen), total + weights.sum(-1), moment
        ), None

    zeros = jnp.zeros_like(chunks.labels, chunks.wide)
    lowest = zeros + jnp.finfo(chunks.wide).min
    moment = zeros if scoring.entropy else None
    sums, _ = lax.scan(step, _Sums(lowest, zeros - jnp.inf, zeros, moment), chunks.numbers)
    if axes.vocabulary:
        sums = _of_all_devices(sums, axes.vocabulary)
    logsumexp = jnp.log(sums.total)
    results = [sums.top, logsumexp, sums.chosen - sums.top - logsumexp]
    if sums.moment is not None:
        results.append(logsumexp - sums.moment / sums.total)
    return tuple(map(chunks.scored.put_back, results))


def _of_all_devices(own: _Sums, axes: MeshAxes) -> _Sums:
    each = _Sums(*lax.all_gather(jnp.stack(jax.tree.leaves(own)), axes, axis=1))
    top, chosen, total, moment = each.under(each.top.max(0, keepdims=True))
    return _Sums(top[0], chosen.max(0), total.sum(0), None if moment is None else moment.sum(0))


def backward(
    scoring: Scoring, axes: Axes, layer: OutputLayer, kept: Arrays, d_scores: Arrays
) -> Arrays:
    """The gradients of the hidden states, the kernel and any bias.

    `kept` is what `forward` gave, without the log-probabilities.
    """
    chunks = _Chunks(scoring, axes, layer)
    hidden = chunks.hidden
    top, logsumexp, *entropy = (chunks.scored.taken(x)[..., None] for x in kept)
    d_log_prob, *d_entropy = (chunks.scored.taken(x)[..., None] for x in d_scores)
    # A slot with no label kept no top logit, and the exponential of its logits could overflow.
    logsumexp = jnp.where(
        chunks.scored.taken(jnp.ones_like(kept[0]))[..., None], logsumexp, jnp.inf
    )

    def added(gradient: Array, update: Array, start: Array) -> Array:
        total = chunks.read(gradient, start) + update.astype(gradient.dtype)
        return lax.dynamic_update_slice_in_dim(gradient, total, start, gradient.ndim - 1)

    def step(gradients: Arrays, i: Array) -> tuple[Arrays, None]:
        d_hidden, d_kernel, *d_bias = gradients
        start, columns, logits, slopes = chunks.logits(i)
        logs = logits - top - logsumexp
        probabilities = jnp.exp(logs)
        is_label = columns == chunks.labels[..., None]
        d_logits = (is_label.astype(chunks.wide) - probabilities) * d_log_prob
        if scoring.entropy:
            d_logits -= _times(probabilities, logs + entropy[0]) * d_entropy[0]
        d_logits *= slopes
        narrow = d_logits.astype(hidden.dtype)
        return (
            d_hidden + chunks.dot("...v,wv->...w", narrow, chunks.read(layer.kernel, start)),
            added(d_kernel, chunks.dot("...w,...v->wv", hidden, narrow), start),
            *(added(x, d_logits.sum(tuple(range(hidden.ndim - 1))), start) for x in d_bias),
        ), None

    weights = jax.tree.leaves((layer.kernel, layer.bias))
    zeros: Arrays = jnp.zeros_like(hidden, chunks.wide), *map(jnp.zeros_like, weights)
    (d_hidden, *d_weights), _ = lax.scan(step, zeros, chunks.numbers)
    d_hidden = lax.psum(d_hidden, axes.vocabulary).astype(hidden.dtype)
    return chunks.scored.put_back(d_hidden), *lax.psum(d_weights, axes.tokens)
