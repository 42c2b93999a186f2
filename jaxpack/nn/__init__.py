"""Flax layers on packed batches, with the parameters that they have on padded ones."""

from jaxpack.nn._attention import attention, enable_packing
from jaxpack.nn._dot_product import dot_product_attention
from jaxpack.nn._embed import MultimodalEmbed
from jaxpack.nn._mask import SegmentMask

__all__ = ["MultimodalEmbed", "SegmentMask", "attention", "dot_product_attention", "enable_packing"]
