"""From a dataset, a stream or one request to packed batches of static shape.

All of it is NumPy on the host and starts no JAX backend, so it is safe in forked workers.
"""

from jaxpack.data._balance import balance
from jaxpack.data._batches import PackedBatches
from jaxpack.data._bin_pack import bin_pack
from jaxpack.data._order.units import Counts
from jaxpack.data._selection import Fields
from jaxpack.data._sequences import pack_sequences, split_sequences
from jaxpack.data._shared import shared_lengths
from jaxpack.data._stream.api import pack_stream

__all__ = [
    "Counts",
    "Fields",
    "PackedBatches",
    "balance",
    "bin_pack",
    "pack_sequences",
    "pack_stream",
    "shared_lengths",
    "split_sequences",
]
