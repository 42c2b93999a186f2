"""The inputs of the check, and what a plain loop in float64 makes of them."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
"""The largest error that passes, as a share of the largest right value."""
DTYPES = tuple(TOLERANCES)

# Two rows, with gaps and tails of filler, a lone token, and a segment of many tiles.
SEGMENT_IDS = np.stack(
    [np.repeat([1, 0, 2, 3, 0], [600, 3, 1, 70, 26]), np.repeat([1, 2, 3, 4], [128, 300, 63, 209])]
).astype(np.int32)
BLOCK_IDS = np.tile(np.repeat([0, 1, 0, 2, 0], [20, 100, 330, 200, 50]), (2, 1)).astype(np.int32)
KEY_SEGMENT_IDS = SEGMENT_IDS[::-1, ::-3]
"""Fewer keys, in another order. One segment has no key, and one has no query."""
LENGTHS = (700, 200)
"""The rows whole, and cut short: torch's fallback treats long and short segments differently."""
LONE_QUERY = 65


class Masking(NamedTuple):
    causal: bool
    window: tuple[int, int] | None


MASKINGS = (
    Masking(False, None),
    Masking(True, None),
    Masking(True, (17, 0)),
    Masking(False, (9, 30)),
)


def normal(seed: int, *shape: int) -> np.ndarray:
    """float32 values that bfloat16 holds exactly, so that one answer serves both."""
    values = np.random.default_rng(seed).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def attention_inputs(segment_ids: np.ndarray) -> list[np.ndarray]:
    """q, k, v and the output's gradient, with grouped heads. Filler holds NaN."""
    arrays = (normal(i, *segment_ids.shape, heads, 64) for i, heads in enumerate((4, 2, 2, 4)))
    return [np.where(segment_ids[..., None, None] == 0, np.nan, x) for x in arrays]


@functools.cache
def attention_answer(masking: Masking, tokens: int = LENGTHS[0]) -> list[np.ndarray]:
    """The output, and the gradients of q, k and v, for the first `tokens` of `SEGMENT_IDS`."""
    segment_ids = SEGMENT_IDS[:, :tokens]
    q, k, v, d_out = (x.astype(np.float64) for x in attention_inputs(segment_ids))
    out, dq, dk, dv = results = [np.zeros_like(x) for x in (q, q, k, v)]
    left, right = masking.window or (np.inf, np.inf)
    for row, head in np.ndindex(len(q), q.shape[2]):
        for segment in set(segment_ids[row]) - {0}:
            slots = np.flatnonzero(segment_ids[row] == segment)
            own = (row, slots, head)
            shared = (row, slots, head * k.shape[2] // q.shape[2])
            ahead = slots[None] - slots[:, None]
            seen = (-left <= ahead) & (ahead <= (0 if masking.causal else right))
            weights = np.exp(q[own] @ k[shared].T / 8) * seen
            weights /= weights.sum(1, keepdims=True)
            out[own] = weights @ v[shared]
            d_weights = d_out[own] @ v[shared].T
            d_scores = weights * (d_weights - (weights * d_weights).sum(1, keepdims=True)) / 8
            dq[own] = d_scores @ k[shared]
            dk[shared] += d_scores.T @ q[own]
            dv[shared] += weights.T @ d_out[own]
    return results


ROLLOUTS = np.random.default_rng(0).integers(1, 10, (4, 300))
"""Token ids, padded with 0. The first three rows share a prompt."""
ROLLOUTS[:3, :150] = ROLLOUTS[0, :150]
ROLLOUTS[1, 151:] = ROLLOUTS[3, 40:] = 0

MASK = np.random.default_rng(0).random((6, 37)) < np.linspace(0, 1, 6)[:, None]
"""From an empty row to a full one, with holes."""
GRID = normal(0, *MASK.shape, 8)
ALIGN = 4
CAPACITY = 160


def packing_answer() -> list[np.ndarray]:
    """`GRID` packed, its segment ids, the grid unpacked again, and the gradient of `GRID`.

    The gradient is that of half the squares of the packed values.
    """
    packed = np.zeros((CAPACITY, GRID.shape[2]))
    ids = np.zeros(CAPACITY)
    slot = 0
    for row, real in enumerate(MASK):
        end = slot + real.sum()
        packed[slot:end] = GRID[row, real]
        ids[slot:end] = row + 1
        slot = end + -end % ALIGN
    return [packed, ids, *[GRID * MASK[..., None]] * 2]


def timed_mask(on_cpu: bool) -> np.ndarray:
    """A right-padded batch, about 30% real, large enough to keep the device busy."""
    rows, width = (16, 256) if on_cpu else (32, 1024)
    return np.arange(width) < width * np.linspace(0.02, 1, rows)[:, None] ** 2.5


def timed_inputs(mask: np.ndarray, on_cpu: bool) -> np.ndarray:
    return normal(0, *mask.shape, *((4, 64) if on_cpu else (8, 128)))
