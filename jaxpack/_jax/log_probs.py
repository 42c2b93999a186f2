"""Log-probabilities of labels, a chunk of the vocabulary at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxpack._core.arrays import AnyArray
from jaxpack._core.checks import Faults, check_same_shape
from jaxpack._core.fills import IGNORED_LABEL
from jaxpack._core.sizes import static_int
from jaxpack._jax.arrays import Arrays, in_jax_dtype, integers, vary_together
from jaxpack._jax.checks import verify
from jaxpack._jax.routes import jitted


def token_log_probs(
    hidden: Float[ArrayLike, "*tokens width"],
    kernel: Float[ArrayLike, "width vocabulary"],
    labels: Integer[ArrayLike, "*tokens"],
    *,
    bias: Float[ArrayLike, " vocabulary"] | None = None,
    ignore_index: int = IGNORED_LABEL,
    chunk_size: int = 1024,
    check: bool = True,
) -> Float[Array, "*tokens"]:
    """`log_softmax(hidden @ kernel + bias)` at each label, without forming all the logits.

    >>> jnp.exp(token_log_probs(jnp.ones((2, 3)), jnp.zeros((3, 4)), [2, -100]))
    Array([0.25, 1.  ], dtype=float32)

    Args:
        hidden: `(*tokens, width)`.
        kernel: `(width, vocabulary)`, the output layer. For tied embeddings pass `embedding.T`.
        labels: `(*tokens,)` integers.
        bias: `(vocabulary,)`.
        ignore_index: the label of a token that is not scored.
        chunk_size: neither pass holds more than `(tokens, chunk_size)` logits.
        check: stop on a label outside the vocabulary. Unchecked, it gives `-inf`.

    Returns:
        `(*tokens,)` in float32 or wider, with 0 where the label is ignored.

    Raises:
        ValueError: if the shapes do not fit together, or a label is outside the vocabulary.
    """
    states, matrix = in_jax_dtype("hidden", hidden), in_jax_dtype("kernel", kernel)
    targets = integers("labels", labels)
    if matrix.ndim != 2 or states.shape[-1:] != matrix.shape[:1] or not matrix.shape[1]:
        raise ValueError(
            f"kernel has shape {matrix.shape}, but must be (width, vocabulary) for hidden states "
            f"of shape {states.shape}. Transpose an embedding table."
        )
    vocabulary = matrix.shape[1]
    check_same_shape("labels", targets.shape, "hidden's tokens", states.shape[:-1])
    shift = np.zeros(vocabulary, matrix.dtype) if bias is None else in_jax_dtype("bias", bias)
    check_same_shape("bias", shift.shape, "the vocabulary", (vocabulary,))
    ignored = static_int("ignore_index", ignore_index, minimum=None)
    size = min(static_int("chunk_size", chunk_size, minimum=1), vocabulary)
    targets = targets.astype(np.int32) if targets.dtype.itemsize < 4 else targets
    if check:
        verify(functools.partial(_label_faults, vocabulary, ignored), targets)
    return _log_probs(states, matrix, shift, targets, ignored, size)


def _label_faults(vocabulary: int, ignored: int, labels: AnyArray) -> Faults:
    outside = ((labels < 0) | (labels >= vocabulary)) & (labels != np.int32(ignored))
    yield (
        outside.any(),
        lambda: (
            f"labels holds {labels[outside][0]}, but the vocabulary has {vocabulary} entries and "
            f"ignore_index is {ignored}."
        ),
    )


@jitted("token_log_probs", (4, 5))
def _log_probs(
    hidden: Array, kernel: Array, bias: Array, labels: Array, ignored: int, size: int
) -> Array:
    counts = labels != np.int32(ignored)
    dtype = jnp.result_type(hidden, kernel)
    hidden = jnp.where(counts[..., None], hidden.astype(dtype), 0)
    labels = jnp.where(counts, labels, 0).astype(jnp.int32)
    found = _chunked(size, *vary_together(hidden, kernel.astype(dtype), bias, labels))
    return jnp.where(counts, found, 0)


def _wide(array: Array) -> np.dtype:
    return jnp.promote_types(array.dtype, jnp.float32)


def _chunk(i: Array, size: int, hidden: Array, kernel: Array, bias: Array) -> Arrays:
    """Chunk `i`: its first column, its part of the kernel, its columns, and their logits."""
    # The last chunk steps back to stay inside, and hides the columns that it would repeat.
    start = jnp.minimum(i * size, kernel.shape[1] - size)
    columns = jnp.expand_dims(start + jnp.arange(size, dtype=jnp.int32), range(hidden.ndim - 1))
    part = lax.dynamic_slice_in_dim(kernel, start, size, 1)
    shift = lax.dynamic_slice_in_dim(bias, start, size).reshape(columns.shape)
    logits = jnp.einsum("...w,wv->...v", hidden, part, preferred_element_type=_wide(hidden))
    is_new = columns >= i * size
    logits += jnp.where(is_new, shift.astype(logits.dtype), -jnp.inf)
    return start, part, jnp.where(is_new, columns, IGNORED_LABEL), logits


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(size: int, hidden: Array, kernel: Array, bias: Array, labels: Array) -> Array:
    return _forward(size, hidden, kernel, bias, labels)[0]


def _forward(
    size: int, hidden: Array, kernel: Array, bias: Array, labels: Array
) -> tuple[Array, Arrays]:
    def step(carry: Arrays, i: Array) -> tuple[Arrays, None]:
        top, total, chosen = carry
        start, _, _, logits = _chunk(i, size, hidden, kernel, bias)
        new_top = jnp.maximum(top, logits.max(-1))
        total = total * jnp.exp(top - new_top) + jnp.exp(logits - new_top[..., None]).sum(-1)
        at_label = jnp.take_along_axis(logits, (labels - start)[..., None], -1, mode="clip")[..., 0]
        is_here = (labels >= i * size) & (labels < start + size)
        return (new_top, total, jnp.where(is_here, at_label, chosen)), None

    zeros = jnp.zeros_like(hidden[..., 0], _wide(hidden))
    start: Arrays = zeros + jnp.finfo(zeros.dtype).min, zeros, zeros - jnp.inf
    (top, total, chosen), _ = lax.scan(step, start, _chunks(size, kernel))
    return chosen - top - jnp.log(total), (hidden, kernel, bias, labels, top, total)


def _backward(size: int, saved: Arrays, d_out: Array) -> tuple[Array | None, ...]:
    hidden, kernel, bias, labels, top, total = saved
    tokens = tuple(range(labels.ndim))
    sharding = jax.typeof(kernel).sharding
    placement = sharding if sharding.mesh.explicit_axes else None

    def add(gradient: Array, update: Array, start: Array) -> Array:
        axis = gradient.ndim - 1
        update = lax.dynamic_slice_in_dim(gradient, start, size, axis) + update.astype(
            gradient.dtype
        )
        return lax.dynamic_update_slice_in_dim(gradient, update, start, axis)

    def step(carry: Arrays, i: Array) -> tuple[Arrays, None]:
        d_hidden, d_kernel, d_bias = carry
        start, part, columns, logits = _chunk(i, size, hidden, kernel, bias)
        probabilities = jnp.exp(logits - top[..., None]) / total[..., None]
        is_label = (columns == labels[..., None]).astype(logits.dtype)
        d_logits = (is_label - probabilities) * d_out[..., None]
        narrow = d_logits.astype(hidden.dtype)
        dot = functools.partial(jnp.einsum, preferred_element_type=logits.dtype)
        return (
            d_hidden + dot("...v,wv->...w", narrow, part),
            add(d_kernel, dot("...w,...v->wv", hidden, narrow, out_sharding=placement), start),
            add(d_bias, d_logits.sum(tokens), start),
        ), None

    zeros: Arrays = jnp.zeros_like(hidden, _wide(hidden)), *map(jnp.zeros_like, (kernel, bias))
    (d_hidden, d_kernel, d_bias), _ = lax.scan(step, zeros, _chunks(size, kernel))
    return d_hidden.astype(hidden.dtype), d_kernel, d_bias, None


def _chunks(size: int, kernel: Array) -> Array:
    return jnp.arange(-(-kernel.shape[1] // size), dtype=jnp.int32)


_chunked.defvjp(_forward, _backward)
