"""Flax layers on packed batches, with the parameters that they have on padded ones."""

from jaxpack.nn._attention import SegmentMask, attention, enable_packing
from jaxpack.nn._embed import MultimodalEmbed

__all__ = ["MultimodalEmbed", "SegmentMask", "attention", "enable_packing"]
