"""`segment_pool` on tensors, with operators that an NPU runs on the device."""

import math

import numpy as np
import torch
from torch import Tensor

from jaxpack._core import segments as core
from jaxpack._core.checks import raise_first
from jaxpack._core.primitives import int32_offsets
from jaxpack._core.segments import PoolMode
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._interop.operators import opaque
from torch_bridge._ops.arrays import tensor
from torch_bridge._ops.moves import filled_unless, scatter_rows, take_rows
from torch_bridge._ops.segments import read_ids

_TILE = 8


def segment_pool(
    x: Tensor,
    segment_ids: Tensor,
    *,
    num_segments: int,
    mode: PoolMode = "mean",
    check: bool = True,
) -> Tensor:
    """Reduce each segment to one vector. Half precision is summed in float32.

    >>> segment_pool(torch.tensor([2.0, 4.0, 6.0]), torch.tensor([1, 1, 3]), num_segments=3)
    tensor([3., 0., 6.])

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
    x = tensor("x", x)
    ids = read_ids(segment_ids)
    num_segments = core.check_pooling(x, ids, num_segments, mode)
    features = x.shape[ids.ndim :]
    indices, counts = _pool_plan(ids, num_segments, mode, check)
    counts = counts.to(x.device).view(-1, *[1] * len(features))
    pooled = _reduce(x.flatten(0, ids.ndim - 1), indices, counts, mode)
    return pooled.view(*ids.shape[:-1], num_segments, *features)


def _reduce(x: Tensor, on_host: Tensor, counts: Tensor, mode: PoolMode) -> Tensor:
    indices = on_host.to(x.device)
    size = counts.shape[0]
    if mode in ("first", "last"):
        return filled_unless(counts != 0, take_rows(x, indices), 0)
    inexact = x.dtype.is_floating_point or x.dtype.is_complex
    if mode == "mean" and not inexact:
        x = x.float()
        inexact = True
    wide = x.to(torch.float32 if inexact else torch.int64) if x.itemsize < 4 else x

    def totals(values: Tensor) -> Tensor:
        return values.new_zeros(size + 1, *x.shape[1:]).index_add(0, indices, values)[:-1]

    if mode == "max":
        find = _largest_in_graph if torch.compiler.is_compiling() else _largest
        (largest,) = find(wide.detach(), on_host, size)
        if not inexact:
            return largest[:-1].to(x.dtype)
        # The mean of the tokens that tie shares out the derivative. From `base`, it is exact.
        wins = (wide == take_rows(largest, indices)) | wide.isnan()
        base = largest.where(largest.isfinite(), 0)
        excess = totals((wide - take_rows(base, indices)).where(wins, 0))
        return (base[:-1] + excess / totals(wins.to(wide.dtype)).clamp(min=1)).to(x.dtype)
    total = totals(wide) / counts.clamp(min=1) if mode == "mean" else totals(wide)
    return total.to(x.dtype) if inexact else total


def _largest(x: Tensor, targets: Tensor, size: int) -> list[Tensor]:
    """The maximum of each of `size` rows and one spare, by tiles, until one tile a row is left.

    `scatter_reduce` would do it in one call, but Ascend runs that on the CPU.
    """
    rows = to_host(targets)
    counts = np.bincount(rows, minlength=size)[:size]
    sources = np.argsort(rows, kind="stable")[: counts.sum()]
    lengths = counts[counts > 0]
    while (longest := lengths.max(initial=1)) > 1:
        width = min(_TILE, longest)
        tiles = -(-lengths // width)
        ends = lengths.cumsum()
        numbers = np.arange(tiles.sum()) - int32_offsets(tiles)[:-1].repeat(tiles)
        firsts = (ends - lengths).repeat(tiles) + width * numbers
        # A segment's last tile repeats its last token, which changes no maximum.
        grid = np.minimum(firsts[:, None] + np.arange(width), ends.repeat(tiles)[:, None] - 1)
        x = take_rows(x, from_host(sources[grid].ravel(), x)).unflatten(0, grid.shape).amax(1)
        sources = np.arange(len(grid))
        lengths = tiles
    found = take_rows(x, from_host(sources, x))
    return [scatter_rows(found, from_host(np.flatnonzero(counts), x), (size + 1,))]


_largest_in_graph = opaque(
    "largest",
    "(Tensor x, Tensor targets, SymInt size)",
    lambda x, _, size: [x.new_empty(size + 1, *x.shape[1:])],
)(_largest)


def _pool_shapes(ids: Tensor, num_segments: int, mode: str, check: bool) -> list[Tensor]:
    size = math.prod(ids.shape[:-1]) * num_segments
    sizes = (size if mode in ("first", "last") else ids.numel(), size)
    return [ids.new_empty(n, dtype=torch.int64, device="cpu") for n in sizes]


@opaque("pool_plan", "(Tensor ids, SymInt num_segments, str mode, bool check)", _pool_shapes)
def _pool_plan(ids: Tensor, num_segments: int, mode: str, check: bool) -> list[Tensor]:
    """Each token's pooled row (each row's token, for first and last), and each row's count."""
    values = to_host(ids)
    if check:
        raise_first(core.segment_count_faults(num_segments, values))
    size = math.prod(ids.shape[:-1]) * num_segments
    indices = core.pool_targets(values, num_segments)
    counts = np.bincount(indices, minlength=size)[:size]
    if mode in ("first", "last"):
        indices = np.where(counts, core.end_tokens(indices, size, last=mode == "last"), 0)
    return [torch.from_numpy(part.astype(np.int64)) for part in (indices, counts)]
