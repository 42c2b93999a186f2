"""cuDNN's flash attention for NVIDIA GPUs, on the segments sorted by length.

cuDNN takes padded rows with their lengths, and skips the padding. So a loop lays the longest
segments that are left into the rows of one grid, until none is left. Memory is then the same for
any number of segments. In cross-attention, a segment's queries and its keys get rows of one width,
each with its own length.

cuDNN's own packed layout would save those copies. But it needs Hopper and a static bound on the
number of segments, and XLA gives its backward pass a float32 copy of the whole of q for each one.
On JAX 0.10.2 it is also wrong with grouped heads.

A grid's rows are 128, 256, 512 and so on slots wide, and cuDNN compiles each width. Copying a grid
costs the same however few segments are left for it, and each grid waits for the host. Between those
two costs, a grid has a quarter of the buffer's slots, unless one row needs more.

A window counts slots, so with one, a batch whose segments have gaps runs on "xla", as decided at
run time.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.attention import Mask
from jaxpack._core.runtime import compat
from jaxpack._core.sizes import round_up
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention import fused
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import Kernel, KernelOptions
from jaxpack._jax.attention.tiled import TILED

EXTRAS = ("key_segment_ids",)
NARROWEST = 128
"""The narrowest row of a grid, which is one of cuDNN's tiles."""
SMALLEST_GRID = 2**12
"""The fewest slots in a grid, unless the buffer has fewer. Less work would leave cores idle."""
LARGEST_GRID = 2**16
"""The most slots in a grid, unless one row needs more. It bounds cuDNN's workspace."""
FAULTY_RELEASES = {91000: "9.10.0", 91001: "9.10.1"}
"""cuDNN's own front end refuses attention on these, but only once XLA compiles the program."""


def why_unsupported(q: Array, v: Array) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, got {q.dtype}"
    if old := fused.old_gpu():
        return old
    if (version := compat.cudnn_version()) is None:
        return "needs cuDNN, which JAX has not found"
    if version in FAULTY_RELEASES:
        return f"does not run on cuDNN {FAULTY_RELEASES[version]}: upgrade to 9.10.2 or later"
    # JAX lets 256 through on later cards too, where cuDNN then has no backward pass.
    is_hopper = {x.compute_capability for x in fused.local_devices("cuda")} == {"9.0"}
    if (dim := max(q.shape[-1], v.shape[-1])) > (256 if is_hopper else 128):
        return f"takes a head dim up to 128, or 256 on Hopper, got {dim}"
    return None


def row_widths(tokens: int) -> list[int]:
    """Each is twice the one before, and the last holds `tokens`."""
    return [NARROWEST << n for n in range(((tokens - 1) // NARROWEST).bit_length() + 1)]


class _Side(NamedTuple):
    """The queries or the keys of each segment, as a stretch of `_Segments.slots`."""

    starts: Array
    lengths: Array


_QUERIES = 0
_KEYS = 1
Sided = Sequence[tuple[int, Array]]
"""Arrays that start with the slots, each after the side that it belongs to."""


class _Segments:
    """The segments of all rows, the longest first. A slot is an index into the rows end to end.

    A segment that lacks either queries or keys is left out.
    """

    def __init__(self, mask: Mask[Array]) -> None:
        buffers = [mask.ids] if mask.key_ids is None else [mask.ids, mask.key_ids]
        ids = jnp.concatenate(buffers, axis=1)
        rows, tokens = ids.shape
        ranks = jnp.arange(ids.size, dtype=jnp.int32)
        # The sort is stable, so each segment's queries come before its keys.
        ids, order = lax.sort_key_val(ids, ranks.reshape(ids.shape), is_stable=True)
        ids = ids.ravel()
        order = order.ravel()
        slots = [jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape) for x in buffers]
        self.slots = jnp.concatenate(slots, axis=1).ravel()[order]
        is_first = (ids != jnp.roll(ids, 1)) | (ranks % tokens == 0)
        is_last = jnp.roll(is_first, -1)
        ends = lax.cummin(jnp.where(is_last, ranks + 1, ids.size), reverse=True)
        queries = keys = _Side(ranks, ends - ranks)
        if mask.key_ids is not None:
            is_key = order % tokens >= mask.ids.shape[1]
            middles = lax.cummin(jnp.where(is_key, ranks, ends), reverse=True)
            queries = _Side(ranks, middles - ranks)
            keys = _Side(middles, ends - middles)
        counts = is_first & (ids != 0) & (queries.lengths > 0) & (keys.lengths > 0)
        lengths = jnp.where(counts, jnp.maximum(queries.lengths, keys.lengths), 0)
        by_length = jnp.argsort(lengths, descending=True).astype(jnp.int32)
        self.lengths = lengths[by_length]
        self.sides = [
            _Side(side.starts[by_length], jnp.where(counts, side.lengths, 0)[by_length])
            for side in (queries, keys)
        ]
        is_adjacent = self.slots == jnp.roll(self.slots, 1) + 1
        self.have_gaps = ~(is_adjacent | is_first | (ids == 0)).all()
        self.widths = row_widths(max(x.shape[1] for x in buffers))
        whole = rows * self.widths[-1]
        self.grid_size = min(whole, max(whole // 4, SMALLEST_GRID), LARGEST_GRID)

    def slots_of_grid(self, side: _Side, segments: Array, width: int) -> Array:
        """The slot that each place holds, in a grid with a row for each of `segments`."""
        places = jnp.arange(len(segments) * width, dtype=jnp.int32).reshape(-1, width)
        columns = places[:1]
        slots = _take(self.slots, _take(side.starts, segments)[:, None] + columns)
        is_token = columns < _take(side.lengths, segments)[:, None]
        return jnp.where(is_token, slots, len(self.slots) + places)

    def map(self, function: Callable[..., Arrays], arrays: Sided, results: Sided) -> Arrays:
        """Write `function(lengths, *grids)` over `results`. There are lengths for each side."""

        def step(width: int, state: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
            first, written = state
            segments = first + jnp.arange(max(1, self.grid_size // width), dtype=jnp.int32)
            slots = [self.slots_of_grid(side, segments, width) for side in self.sides]
            # A spare row attends to one token of zeros, so that no softmax is empty.
            lengths = tuple(jnp.maximum(_take(side.lengths, segments), 1) for side in self.sides)
            found = function(lengths, *(_take(x, slots[side]) for side, x in arrays))
            # This drops the padding, which cuDNN may leave unwritten.
            written = tuple(
                x.at[slots[side]].set(new, mode="drop", unique_indices=True)
                for (side, _), x, new in zip(results, written, found, strict=True)
            )
            return first + len(segments), written

        def is_longer(length: int, state: tuple[Array, Arrays]) -> Array:
            return _take(self.lengths, state[0]) > length

        state = jnp.int32(0), tuple(x for _, x in results)
        for narrower, width in reversed(list(itertools.pairwise([0, *self.widths]))):
            needs_width = functools.partial(is_longer, narrower)
            state = lax.while_loop(needs_width, functools.partial(step, width), state)
        return state[1]


def _take(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _by_slot(inputs: Inputs, *arrays: Array) -> Arrays:
    """As `(slots, heads, dim)`, with one dim for all that is a multiple of 8."""
    dim = round_up(max(inputs.q.shape[-1], inputs.v.shape[-1]), 8)
    flat = (x.reshape(len(x) * x.shape[1], -1, x.shape[-1]) for x in arrays)
    return tuple(jnp.pad(x, [(0, 0), (0, 0), (0, dim - x.shape[-1])]) for x in flat)


def _by_row(x: Array, shape: Sequence[int]) -> Array:
    return x[..., : shape[-1]].reshape(shape)


def _operator(
    options: KernelOptions, inputs: Inputs, lengths: Arrays, q: Array
) -> Callable[..., Arrays]:
    left, right = inputs.mask.window
    window = None if left is None or left + 1 >= q.shape[1] else left + 1
    return compat.cudnn_attention(lengths, options.scale, right == 0, window)


def _forward(segments: _Segments, options: KernelOptions, inputs: Inputs) -> Arrays:
    def attend(lengths: Arrays, q: Array, k: Array, v: Array) -> Arrays:
        out, logsumexp = _operator(options, inputs, lengths, q)(q, k, v)
        return out, logsumexp.mT

    q, k, v = _by_slot(inputs, *inputs[:3])
    zeros = jnp.zeros_like(q), jnp.zeros(q.shape[:2], jnp.float32)
    arrays = (_QUERIES, q), (_KEYS, k), (_KEYS, v)
    out, logsumexp = segments.map(attend, arrays, [(_QUERIES, x) for x in zeros])
    heads = inputs.q.shape[:-1]
    return _by_row(out, (*heads, inputs.v.shape[-1])), logsumexp.reshape(heads)


def _backward(
    segments: _Segments,
    options: KernelOptions,
    inputs: Inputs,
    out: Array,
    logsumexp: Array,
    d_out: Array,
) -> Arrays:
    def pull(lengths: Arrays, *grids: Array) -> Arrays:
        q, k, v, out, d_out, logsumexp = grids
        operator = _operator(options, inputs, lengths, q)
        return compat.cudnn_backward(operator, (q, k, v), out, logsumexp.mT, d_out)

    q, k, v, out, d_out = _by_slot(inputs, *inputs[:3], out, d_out)
    qkv = (_QUERIES, q), (_KEYS, k), (_KEYS, v)
    others = [(_QUERIES, x) for x in (out, d_out, logsumexp.reshape(q.shape[:2]))]
    gradients = segments.map(pull, [*qkv, *others], [(side, jnp.zeros_like(x)) for side, x in qkv])
    return tuple(_by_row(d, x.shape) for d, x in zip(gradients, inputs[:3], strict=True))


def _where_exact(
    half: Callable[..., Arrays],
    otherwise: Callable[..., Arrays],
    options: KernelOptions,
    inputs: Inputs,
    *saved: Array,
) -> Arrays:
    """A window counts slots, so a segment with a gap would get another one in a grid."""
    segments = _Segments(inputs.mask)
    on_grids = functools.partial(half, segments, options)
    if inputs.mask.window[0] is None:
        return on_grids(inputs, *saved)
    in_place = functools.partial(otherwise, options)
    return lax.cond(segments.have_gaps, in_place, on_grids, inputs, *saved)


KERNEL = Kernel(
    functools.partial(_where_exact, _forward, TILED.forward),
    functools.partial(_where_exact, _backward, TILED.backward),
)
