"""jaxpack for PyTorch tensors, on any device. The plans come from jaxpack's own planner."""

# ruff: noqa: E402
import importlib
import os
from typing import TYPE_CHECKING, Any

from jaxpack import __version__ as __version__
from jaxpack._core.runtime.extras import require

require("torch", "torch")
# On a GPU, JAX would otherwise take three quarters of the memory when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from torch_bridge._interop.exchange import to_jax, to_torch
from torch_bridge._interop.wrap import wrap
from torch_bridge._ops.attention.api import segment_attention
from torch_bridge._ops.columns import (
    chunked_padded_forward,
    column_merging_disabled,
    embed_columns,
    embed_columns_padded,
    merge_feature_batches,
)
from torch_bridge._ops.micro_batches import plan_micro_batches
from torch_bridge._ops.multimodal import flatten_bn, merge_multimodal_embeddings
from torch_bridge._ops.packed_seqs import postprocess_packed_seqs, preprocess_packed_seqs
from torch_bridge._ops.packing import pack, plan, unpack
from torch_bridge._ops.planner import planning
from torch_bridge._ops.pooling import segment_pool
from torch_bridge._ops.prefixes import plan_shared
from torch_bridge._ops.segments import (
    next_token_labels,
    segment_ids_from_cu_seqlens,
    segment_ids_from_positions,
    segment_mask,
    segment_positions,
)
from torch_bridge._ops.unpadding import pad_input, unpad_input
from torch_bridge._ops.zigzag import zigzag_join, zigzag_split

if TYPE_CHECKING:
    from torch_bridge.hf._columns import embed_columns_packed

__all__ = [  # noqa: RUF022
    # Tensors cross to JAX.
    "to_jax",
    "to_torch",
    "wrap",
    "planning",
    # Plan once, move anything.
    "plan",
    "plan_shared",
    "plan_micro_batches",
    "pack",
    "unpack",
    # Compute on segments.
    "segment_attention",
    "segment_pool",
    "segment_positions",
    "segment_mask",
    "segment_ids_from_cu_seqlens",
    "segment_ids_from_positions",
    "next_token_labels",
    # Context parallelism.
    "zigzag_split",
    "zigzag_join",
    # Drop-ins.
    "preprocess_packed_seqs",
    "postprocess_packed_seqs",
    "unpad_input",
    "pad_input",
    "flatten_bn",
    "merge_multimodal_embeddings",
    # Columns.
    "merge_feature_batches",
    "chunked_padded_forward",
    "embed_columns",
    "embed_columns_padded",
    "embed_columns_packed",
    "column_merging_disabled",
]


def __getattr__(name: str) -> Any:
    """Import on first use what is slow to load."""
    if name == "embed_columns_packed":
        return importlib.import_module(f"{__name__}.hf._columns").embed_columns_packed
    if name in ("bert_padding", "hf", "npu"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
