"""Pack, unpad and merge token batches under `jit`."""

from jaxpack._buckets import Buckets
from jaxpack._layout import Layout
from jaxpack._multimodal import flatten_bn, merge_multimodal_embeddings
from jaxpack._packed_seqs import postprocess_packed_seqs, preprocess_packed_seqs
from jaxpack._packing import pack, unpack
from jaxpack._plan import plan
from jaxpack._segments import (
    next_token_labels,
    segment_ids_from_cu_seqlens,
    segment_ids_from_positions,
    segment_mask,
    segment_pool,
    segment_positions,
)
from jaxpack._unpadding import pad_input, unpad_input
