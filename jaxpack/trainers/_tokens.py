"""Bringing a batch's mask and ids to the host, where every process gets those of all the rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpack._core import masks
from jaxpack._core.checks import raise_first
from jaxpack._transform.trace.arguments import is_array

_MIXER = np.uint32(2654435761)


class BatchTokens(NamedTuple):
    """The arrays may be on any devices.

    Attributes:
        mask: `(batch, seq_len)`, the tokens that the layers must run on.
        ids: rows share a prefix as far as all of these that are integers on the grid agree.
    """

    mask: Any
    ids: Sequence[Any]


def mask_on_host(tokens: BatchTokens) -> np.ndarray:
    if not is_array(tokens.mask):
        raise TypeError(f"the mask must be an array, got {type(tokens.mask).__name__}.")
    mask = _fetched(tokens.mask)
    masks.check_grid("the mask", mask.shape, 1)
    raise_first(masks.mask_faults("the mask", mask))
    return mask.astype(bool)


def ids_on_host(tokens: BatchTokens) -> np.ndarray | None:
    """One number for each token. If two differing tokens get the same, `packed` finds the fault."""
    on_grid = [x for x in tokens.ids if is_array(x) and x.shape == tokens.mask.shape]
    mixed = None
    for array in (_fetched(x).astype(np.uint32) for x in on_grid if x.dtype.kind in "iu"):
        mixed = array if mixed is None else mixed * _MIXER + array
    return mixed


def _fetched(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
