"""The segments that tensors of ids describe, found once for each batch.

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

from jaxpack._core.shared_layout import Branches
from torch_bridge._interop import compat
from torch_bridge._interop.exchange import to_host
from torch_bridge._ops.attention.host_segments import Segments
from torch_bridge._ops.attention.placed import place


class _Values(NamedTuple):
    """Ids on the host, in a form that can be hashed."""

    data: bytes
    dtype: np.dtype
    tokens: int

    def rows(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(-1, max(self.tokens, 1))


class _Known(NamedTuple):
    values: _Values
    writes: int
    copy: Tensor
    """On the device, to catch a write that torch does not count."""


# By storage, so that views and the detached tensors of gradient checkpointing are known too.
_KNOWN: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Known]" = weakref.WeakKeyDictionary()


def remember(ids: Tensor, values: np.ndarray) -> None:
    """Note that `ids`, a new int32 tensor, holds `values`, and upload what attention will need."""
    if compat.is_cuda(ids) and not ids.is_inference():
        place(_parse(_note(ids, values), None, None, None), ids)


def remember_branches(branches: Branches[Tensor], values: Branches[np.ndarray]) -> None:
    if compat.is_cuda(branches.ids) and not branches.ids.is_inference():
        ids = _note(branches.ids, values.ids)
        last_ids = _note(branches.last_ids, values.last_ids)
        place(_parse(ids, None, last_ids, None), branches.ids)


def _note(ids: Tensor, values: np.ndarray) -> _Values:
    data = values.astype(np.int32, copy=False).tobytes()
    noted = _Values(data, np.dtype(np.int32), ids.shape[-1])
    _KNOWN[ids.untyped_storage()] = _Known(noted, compat.write_count(ids), ids.clone())
    return noted


def segments_of(
    ids: Tensor, key_ids: Tensor | None, last_ids: Tensor | None, block_ids: Tensor | None
) -> Segments:
    """Equal ids give the same object, so what is uploaded for one layer serves the next."""
    others = (None if x is None else _read(x) for x in (key_ids, last_ids, block_ids))
    return _parse(_read(ids), *others)


def _read(ids: Tensor) -> _Values:
    known = _KNOWN.get(ids.untyped_storage()) if compat.is_cuda(ids) else None
    is_whole = known and ids.dtype == torch.int32 and ids.nbytes == len(known.values.data)
    if known and is_whole and ids.is_contiguous() and compat.write_count(ids) == known.writes:
        compat.assert_on_device(
            (ids == known.copy.view(ids.shape)).all(),
            "segment_ids from plan were changed behind torch's back. Clone them before writing.",
        )
        return known.values._replace(tokens=ids.shape[-1])
    values = np.maximum(to_host(ids), 0)
    return _Values(values.tobytes(), values.dtype, ids.shape[-1])


@functools.lru_cache(maxsize=32)
def _parse(
    ids: _Values, key_ids: _Values | None, last_ids: _Values | None, block_ids: _Values | None
) -> Segments:
    if key_ids is not None:
        return Segments.from_two_buffers(ids.rows(), key_ids.rows())
    if last_ids is not None:
        return Segments.from_branches(ids.rows(), last_ids.rows())
    if block_ids is not None:
        return Segments.from_blocks(ids.rows(), block_ids.rows())
    return Segments.from_ids(ids.rows())
