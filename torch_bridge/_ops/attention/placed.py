"""A batch's segments on a device. What the kernels need of them is uploaded once."""

import functools

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.primitives import int32_offsets
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import upload
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.tiles import Tiles, cut
from torch_bridge._ops.moves import repeat_rows, scatter_rows


class PlacedSegments:
    """The fields of `Segments`, with the tensors that go with them. Make one with `place`."""

    def __init__(self, segments: Segments, device: torch.device, on_cuda: bool) -> None:
        self.on_host = segments
        self.device = device
        self._upload = functools.partial(upload, device=device, non_blocking=on_cuda)
        self.lengths = segments.lengths
        self.tokens = segments.tokens
        self.adjacent = segments.adjacent
        self.total = sum(self.lengths)
        self.max_seqlen = max(self.lengths, default=0)
        self._cu_seqlens = int32_offsets(np.array(self.lengths, np.int32))
        self.order = None if segments.order is None else self._upload(segments.order)
        self.cu_seqlens = self._upload(self._cu_seqlens)
        self.blocks = None if segments.blocks is None else self._upload(segments.blocks)
        keys = segments.keys
        self._keys = None if keys is None else PlacedSegments(keys, device, on_cuda)
        self._on_cuda = on_cuda
        self.part = functools.cache(self._part)
        self.tiles = functools.cache(self._tiles)

    @property
    def has_other_keys(self) -> bool:
        return self._keys is not None

    @property
    def keys(self) -> "PlacedSegments":
        return self._keys or self

    def gather_keys(self, x: Tensor) -> Tensor:
        """As `gather`, for k and v. A shared prefix comes once for each branch."""
        if self._keys is not None and self._keys.order is not None:
            return repeat_rows(x, self._keys.order)
        return self.keys.gather(x)

    def gather(self, x: Tensor) -> Tensor:
        """From the buffer's slots to one segment after another, without filler."""
        if self.order is not None:
            return x.index_select(0, self.order)
        return x if self.total == self.tokens else x[: self.total]

    def scatter(self, x: Tensor) -> Tensor:
        """The inverse of `gather`, with zeros on filler."""
        if self.order is not None:
            return scatter_rows(x, self.order, (self.tokens,))
        if self.total == self.tokens:
            return x
        return torch.cat([x, x.new_zeros(self.tokens - self.total, *x.shape[1:])])

    def _part(self, start: int, stop: int) -> "PlacedSegments":
        """Segments `start` to `stop`, for a kernel that takes them apart once they are gathered."""
        order = self.on_host.order
        first, end = self._cu_seqlens[[start, stop]]
        slots = None if order is None or self.adjacent else order[first:end]
        keys = None if self._keys is None else Segments.from_lengths(self._keys.lengths[start:stop])
        segments = Segments(self.lengths[start:stop], self.tokens, slots, self.adjacent, keys)
        return PlacedSegments(segments, self.device, self._on_cuda)

    def _tiles(self, size: int, left: int | None, right: int | None) -> Tiles:
        """Each segment in tiles of at most `size` queries, with the keys that they may see."""
        spans = cut(self._cu_seqlens, self.keys._cu_seqlens, self.on_host.blocks, size, left, right)
        slots = None if self.adjacent else self.order
        return Tiles(spans, self._upload(spans), slots, self.blocks, left, right)


def place(segments: Segments, like: Tensor) -> PlacedSegments:
    """`segments` on the device of `like`. Every layer of a step gets the same object."""
    if _is_capturing(like):
        raise RuntimeError(
            "segment_attention cannot be captured in a CUDA or NPU graph: each replay would use "
            "the lengths of this batch. Leave it out of the graph, as torch.compile does."
        )
    # An upload does not block, so only the stream that made it may count on it.
    stream = torch.cuda.current_stream(like.device) if compat.is_cuda(like) else None
    return _placed(segments, like.device, stream, getattr(like, "fake_mode", None))


def _is_capturing(like: Tensor) -> bool:
    if like.device.type == "npu":
        return torch.get_device_module("npu").is_current_stream_capturing()
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=32)
def _placed(segments: Segments, device: torch.device, stream: object, _: object) -> PlacedSegments:
    return PlacedSegments(segments, device, on_cuda=stream is not None)
