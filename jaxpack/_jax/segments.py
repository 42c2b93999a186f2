"""Positions, labels, masks and pooling from segment ids of shape `(..., tokens)`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Integer, Shaped

from jaxpack._core import segments as core
from jaxpack._core.arrays import AnyArray
from jaxpack._core.checks import check_same_shape
from jaxpack._core.fills import IGNORED_LABEL, Scalar, fill_for
from jaxpack._core.masks import fixed_capacity
from jaxpack._core.segments import PoolMode
from jaxpack._jax.arrays import in_jax_dtype, integers
from jaxpack._jax.checks import verify
from jaxpack._jax.explicit import across_shards
from jaxpack._jax.moves import take_rows
from jaxpack._jax.routes import jitted, on_host_or_jitted

_ranks = on_host_or_jitted("segment_positions")(core.ranks)
_ids_from_positions = on_host_or_jitted("segment_ids_from_positions")(core.ids_from_positions)
_ids_from_cu_seqlens = jitted("segment_ids_from_cu_seqlens", 1)(core.ids_from_cu_seqlens)


def _integers_by_token(name: str, value: object) -> AnyArray:
    values = integers(name, value)
    core.check_tokens_axis(name, values.shape)
    return values


def read_ids(value: object, name: str = "segment_ids") -> AnyArray:
    """Segment ids with 0 on all filler."""
    return core.with_zero_filler(_integers_by_token(name, value))


def segment_positions(
    segment_ids: Integer[ArrayLike, "*rows tokens"],
) -> Int[Array, "*rows tokens"]:
    """Each token's rank in its segment, to use as position ids.

    >>> segment_positions([1, 1, 1, 0, 2, 2])
    Array([0, 1, 2, 0, 0, 1], dtype=int32)

    Args:
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.

    Returns:
        `(*rows, tokens)` int32, with 0 on filler.

    Raises:
        TypeError: if `segment_ids` does not hold integers.
    """
    ids = read_ids(segment_ids)
    return across_shards(_ranks, [ids], ids.ndim - 1, kept=ids.ndim)


def next_token_labels(
    tokens: Shaped[ArrayLike, "*rows tokens"],
    segment_ids: Integer[ArrayLike, "*rows tokens"],
    *,
    ignore_index: Scalar = IGNORED_LABEL,
) -> Shaped[Array, "*rows tokens"]:
    """Each token's successor in its segment, as labels for a language model.

    >>> next_token_labels([1, 2, 3, 0, 4, 5], [1, 1, 1, 0, 2, 2])
    Array([   2,    3, -100, -100,    5, -100], dtype=int32)

    Args:
        tokens: `(*rows, tokens)`.
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.
        ignore_index: the label of a segment's last token, and of filler.

    Returns:
        An array with the shape and dtype of `tokens`.

    Raises:
        ValueError: if the shapes differ, or the dtype cannot hold `ignore_index`.
    """
    values = in_jax_dtype("tokens", tokens)
    ids = read_ids(segment_ids)
    check_same_shape("tokens", values.shape, "segment_ids", ids.shape)
    arrays = values, ids, fill_for("ignore_index", ignore_index, values.dtype)
    return across_shards(_shift, arrays, ids.ndim - 1, kept=ids.ndim)


@jitted("next_token_labels")
def _shift(tokens: Array, segment_ids: Array, ignored: Array) -> Array:
    following = core.successors(segment_ids)
    return jnp.where(following > 0, jnp.take_along_axis(tokens, following, -1, "clip"), ignored)


def segment_ids_from_positions(
    positions: Integer[ArrayLike, "*rows tokens"],
) -> Int[Array, "*rows tokens"]:
    """Start a new segment wherever a position is not the one before it plus 1.

    A negative position marks filler. A 0 starts a segment, so a tail of zeros becomes segments of
    one token each.

    >>> segment_ids_from_positions([2, 3, 4, 2, 3])
    Array([1, 1, 1, 2, 2], dtype=int32)

    Args:
        positions: `(*rows, tokens)` integers, as a flattening collator gives them.

    Returns:
        `(*rows, tokens)` int32 segment ids, from 1.

    Raises:
        TypeError: if `positions` does not hold integers.
    """
    values = _integers_by_token("positions", positions)
    return across_shards(_ids_from_positions, [values], values.ndim - 1, kept=values.ndim)


def segment_ids_from_cu_seqlens(
    cu_seqlens: Integer[ArrayLike, " offsets"], *, capacity: int, check: bool = True
) -> Int[Array, " capacity"]:
    """Segment ids from the running totals of lengths that flash-attn uses.

    >>> segment_ids_from_cu_seqlens([0, 3, 5], capacity=6)
    Array([1, 1, 1, 2, 2, 0], dtype=int32)

    Args:
        cu_seqlens: `(segments + 1,)` integers that start at 0 and never fall.
        capacity: the length of the result. Slots past the last total are filler.
        check: stop on those faults in the values.

    Returns:
        `(capacity,)` int32 segment ids.

    Raises:
        ValueError: if the totals do not start at 0, fall, or end past `capacity`.
    """
    offsets = integers("cu_seqlens", cu_seqlens)
    capacity = fixed_capacity(capacity)
    core.check_cu_seqlens_shape(offsets.shape)
    if check:
        verify(functools.partial(core.cu_seqlens_faults, capacity), offsets)
    return _ids_from_cu_seqlens(offsets.astype(jnp.int32), capacity)


def segment_pool(
    x: Shaped[ArrayLike, "..."],
    segment_ids: Integer[ArrayLike, "*rows tokens"],
    *,
    num_segments: int,
    mode: PoolMode = "mean",
    check: bool = True,
) -> Shaped[Array, "..."]:
    """Reduce each segment to one vector. Half precision is summed in float32.

    >>> segment_pool([2.0, 4.0, 6.0, 9.0], [1, 1, 3, 0], num_segments=3)
    Array([3., 0., 6.], dtype=float32)

    Args:
        x: `(*rows, tokens, *features)`.
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.
        num_segments: the rows of the result, which may be more than there are segments.
        mode: `"sum"`, `"mean"`, `"max"`, `"first"` or `"last"`.
        check: stop on an id above `num_segments`. Unchecked, its tokens are left out.

    Returns:
        `(*rows, num_segments, *features)`, where row `i` is segment `i + 1`. An empty segment gives
        zeros.

    Raises:
        ValueError: if the shapes differ, `mode` is unknown, or an id is above `num_segments`.
    """
    values = in_jax_dtype("x", x)
    ids = _integers_by_token("segment_ids", segment_ids)
    num_segments = core.check_pooling(values, ids, num_segments, mode)
    if check:
        verify(functools.partial(core.segment_count_faults, num_segments), ids)
    rows = ids.ndim - 1
    return across_shards(lambda *x: _pool(*x, num_segments, mode), (values, ids), rows, kept=rows)


@jitted("segment_pool", (2, 3))
def _pool(x: Array, segment_ids: Array, size: int, mode: PoolMode) -> Array:
    if segment_ids.ndim > 1:
        return jax.vmap(lambda x, ids: _pool(x, ids, size, mode))(x, segment_ids)
    targets = core.pool_targets(segment_ids, size)
    if mode in ("first", "last"):
        return take_rows(x, core.end_tokens(targets, size, last=mode == "last"))
    counts = jax.ops.segment_sum(jnp.ones_like(targets), targets, size)
    counts = jnp.expand_dims(counts, range(1, x.ndim))
    if mode == "mean" and not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(jnp.float32)
    inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    wide = x.astype(jnp.float32 if inexact else int) if x.dtype.itemsize < 4 else x
    if mode == "max":
        # Widened for the gradient, which counts the tokens that tie.
        return _maximum(wide, targets, size).astype(x.dtype)
    total = jax.ops.segment_sum(wide, targets, size)
    if mode == "mean":
        total = total / jnp.maximum(counts, 1)
    return total.astype(x.dtype) if inexact else total


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _maximum(x: Array, targets: Array, size: int) -> Array:
    """As `jax.ops.segment_max`, whose infinities on empty rows and filler trip `jax.debug_infs`."""
    firsts = take_rows(x, core.end_tokens(targets, size, last=False))
    return firsts.at[targets].max(x, mode="drop")


@_maximum.defjvp
def _maximum_jvp(
    size: int, primals: tuple[Array, Array], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    """The tokens that tie share the derivative."""
    x, targets = primals
    largest = _maximum(x, targets, size)
    wins = (x == take_rows(largest, targets)) | jnp.isnan(x)
    ties = jax.ops.segment_sum(wins.astype(x.dtype), targets, size)
    total = jax.ops.segment_sum(jnp.where(wins, tangents[0], 0), targets, size)
    return largest, total / jnp.maximum(ties, 1)
