"""The segments that a tensor of ids describes, found once for each batch.

Reading ids from a device means waiting for it. So on CUDA the values of ids that the bridge made
itself are remembered for as long as nothing writes to them. Other ids on a device are read at each
call: a collective can refill a buffer without torch counting a write.
"""

import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.host_segments import Segments
from jaxpack._core.segments import warn_of_negative_ids
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import to_host
from torch_bridge._ops.attention.placed import place


class _Known(NamedTuple):
    values: bytes
    writes: int
    copy: Tensor
    """On the device, to catch a write that torch does not count."""


# By storage, so that views and the detached tensors of gradient checkpointing are known too.
_KNOWN: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Known]" = weakref.WeakKeyDictionary()


def remember(ids: Tensor, values: np.ndarray) -> None:
    """Note that `ids`, a new int32 tensor, holds `values`, and upload what attention will need."""
    if ids.is_cuda and not ids.is_inference():
        data = values.astype(np.int32, copy=False).tobytes()
        _KNOWN[ids.untyped_storage()] = _Known(data, compat.write_count(ids), ids.clone())
        place(_parse(data, np.dtype(np.int32), ids.shape[-1]), ids)


def segments_of(ids: Tensor) -> Segments:
    """Equal ids give the same object, so what is uploaded for one layer serves the next."""
    known = _KNOWN.get(ids.untyped_storage()) if ids.is_cuda else None
    is_whole = known and ids.dtype == torch.int32 and ids.nbytes == len(known.values)
    if known and is_whole and ids.is_contiguous() and compat.write_count(ids) == known.writes:
        compat.assert_on_device(
            (ids == known.copy.view(ids.shape)).all(),
            "segment_ids from plan were changed behind torch's back. Clone them before writing.",
        )
        return _parse(known.values, np.dtype(np.int32), ids.shape[-1])
    values = to_host(ids)
    warn_of_negative_ids(values)
    return _parse(values.tobytes(), values.dtype, ids.shape[-1])


@functools.lru_cache(maxsize=32)
def _parse(values: bytes, dtype: np.dtype, tokens: int) -> Segments:
    return Segments.from_ids(np.frombuffer(values, dtype).reshape(-1, max(tokens, 1)))
