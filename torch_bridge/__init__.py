"""jaxpack for PyTorch tensors, on any device. The index logic is jaxpack's own."""

import os

from jaxpack._extras import require

require("torch", "torch")
# On a GPU, JAX would otherwise take three quarters of the memory when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from torch_bridge._attention import segment_attention
from torch_bridge._exchange import to_jax, to_torch
from torch_bridge._multimodal import flatten_bn, merge_multimodal_embeddings
from torch_bridge._packed_seqs import postprocess_packed_seqs, preprocess_packed_seqs
from torch_bridge._packing import pack, plan, unpack
from torch_bridge._segments import (
    next_token_labels,
    segment_ids_from_cu_seqlens,
    segment_ids_from_positions,
    segment_mask,
    segment_pool,
    segment_positions,
)
from torch_bridge._unpadding import pad_input, unpad_input
from torch_bridge._wrap import wrap
