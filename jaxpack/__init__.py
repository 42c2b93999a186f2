"""Pack, unpad and merge token batches under `jit`."""

from jaxpack._buckets import Buckets

__all__ = ["Buckets"]
