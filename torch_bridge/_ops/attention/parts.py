"""Running a kernel on a few runs of segments, where one call cannot take the whole batch."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_bridge._ops.attention.kernel import Attend, AttentionCall
from torch_bridge._ops.attention.placed import PlacedSegments

Fits = Callable[[int, int, int], bool]
"""`(segments, tokens, max_seqlen) ->` whether one call of the kernel can take so much."""


def is_one_call(segments: PlacedSegments, fits: Fits) -> bool:
    return all(fits(len(x.lengths), x.total, x.max_seqlen) for x in (segments, segments.keys))


def attend_in_parts(
    attend: Attend, fits: Fits, call: AttentionCall, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    if is_one_call(call.segments, fits):
        return attend(call, q, k, v)
    parts = list(_parts(call.segments, fits))
    calls = [dataclasses.replace(call, segments=part) for part in parts]
    queries = q.split_with_sizes([part.total for part in parts])
    keys, values = (x.split_with_sizes([part.keys.total for part in parts]) for x in (k, v))
    return torch.cat(list(map(attend, calls, queries, keys, values)))


def _parts(segments: PlacedSegments, fits: Fits) -> Iterator[PlacedSegments]:
    """Runs of segments, each as long as one call can take."""
    start = tokens = max_seqlen = 0
    for at, length in enumerate(map(max, segments.lengths, segments.keys.lengths)):
        tokens += length
        max_seqlen = max(max_seqlen, length)
        if at > start and not fits(at + 1 - start, tokens, max_seqlen):
            yield segments.part(start, at)
            start = at
            tokens = max_seqlen = length
    yield segments.part(start, len(segments.lengths))
